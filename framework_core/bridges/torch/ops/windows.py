"""Convolution and pooling."""

import functools
import math
from typing import Any

import framework_core as fc
from device_sdk.host.views import with_extent
from framework_core.bridges.torch.ops.rules import floating, same_dtype
from framework_core.bridges.torch.ops.table import Declined, Function, lowers
from framework_core.core.formula import zeros
from framework_core.core.tensor import Tensor, op
from framework_core.lowering import pooling
from framework_core.lowering.basics import channel_sum, iota, merged
from framework_core.lowering.checks import require
from framework_core.lowering.convolution import Convolution
from framework_core.lowering.windows import Axis, sliding


def _each(values: list[int], count: int) -> tuple[int, ...]:
    require(len(values) in (1, count), f"it takes one value or {count}")
    return tuple(values) * (count // len(values))


def _axes(x: Tensor, kernel: Any, stride: Any, padding: Any, dilation: Any) -> list[Axis]:
    fields = (kernel, stride, dilation, padding, padding)
    return sliding(x.shape[2:], *(_each(values, x.ndim - 2) for values in fields))


def _described(x: Tensor, weight: Tensor, *how: Any) -> Convolution:
    stride, padding, dilation, transposed, extra, groups = how[:6]
    require(x.ndim == weight.ndim and x.ndim in (3, 4, 5), "the ranks differ, or are not 3 to 5")
    axes = _axes(x, weight.shape[2:], stride, padding, dilation)
    if transposed:
        pairs = list(zip(axes, _each(extra, len(axes)), strict=True))
        fits = all(a.extent and 0 <= more < max(a.stride, a.dilation) for a, more in pairs)
        require(fits, "an axis is empty, or the output padding is out of range")
        axes = [axis.transposed(more) for axis, more in pairs]
    return Convolution(axes, groups)


@lowers("convolution _convolution")
def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *how: Any) -> Any:
    same_dtype(floating(x), weight, bias)
    convolution, transposed = _described(x, weight, *how), how[3]
    if transposed:
        return convolution.transposed(x, weight, bias)
    return convolution.forward(x, weight, bias, using=op.conv2d)


@lowers("convolution_backward")
def _convolution_backward(g: Tensor, x: Tensor, weight: Tensor, _: Any, *how: Any) -> Any:
    convolution, transposed, wanted = _described(x, weight, *how), how[3], how[6]
    if tuple(axis.windows for axis in convolution.axes) != (x if transposed else g).shape[2:]:
        raise Declined("its output padding reaches the stride, or the gradient has another shape")
    gradients = convolution.gradients(g, x, weight, wanted, transposed=transposed)
    return *gradients, channel_sum(g) if wanted[2] else None


def _batched(x: Tensor, count: int) -> Tensor:
    require(x.ndim - count in (1, 2), "the rank is wrong")
    return x if x.ndim - count == 2 else x[None]


def _unbatched(y: Tensor, like: Tensor) -> Tensor:
    return y if y.ndim == like.ndim else y[0]


def _pool_axes(x: Tensor, size: Any, stride: Any, padding: Any, dilation: Any, ceil: bool) -> Any:
    axes = [a.ceiled() if ceil else a for a in _axes(x, size, stride or size, padding, dilation)]
    fits = all(a.windows > 0 and a.extent and a.before <= a.kernel // 2 for a in axes)
    require(fits, "the windows do not fit")
    return axes


def _max_pool(count: int) -> Function:
    def lowered(x: Tensor, *how: Any) -> Any:
        images = _batched(floating(x), count)
        require(images.shape[1], "there are no channels")
        axes = _pool_axes(images, *how)
        largest = pooling.max_pool(images, axes)
        positions = pooling.max_pool_positions(images, axes, largest)
        return _unbatched(largest, x), _unbatched(positions, x)

    return lowered


def _adaptive_max_pool(count: int, x: Tensor, sizes: list[int]) -> Any:
    """The windows are made equally long by repeating the last pixel of the shorter ones."""
    extents = _batched(floating(x), count).shape[2:]
    require(len(sizes) == count and min(*sizes, *x.shape[-count - 1 :]) > 0, "an extent is wrong")
    taps: Any = 0
    for axis, (n, m) in enumerate(zip(extents, sizes, strict=True)):
        width = max(-(-(i + 1) * n // m) - i * n // m for i in range(m))
        numbers = iota(m, x)[:, None]
        pixels = op.minimum(numbers * n // m + iota(width, x), ((numbers + 1) * n - 1) // m)
        shape = with_extent(with_extent((1,) * 2 * count, axis, m), count + axis, width)
        taps = taps * n + fc.reshape(pixels, shape)
    taps = merged(taps, count)
    windows = op.take(merged(x, x.ndim - count), taps, axis=-1)
    chosen = op.argmax(windows, axis=-1, keepdims=True)
    pair = windows, fc.broadcast_to(taps, windows.shape)
    return tuple(op.gather(y, chosen, axis=-1)[..., 0] for y in pair)


def _max_pool_backward(count: int) -> Function:
    def lowered(g: Tensor, x: Tensor, *rest: Any) -> Any:
        positions, g = (merged(y, y.ndim - count) for y in (rest[-1], g))
        total = zeros((*g.shape[:-1], math.prod(x.shape[-count:])), g)
        return fc.reshape(op.scatter_add(total, positions, g, axis=-1), x.shape)

    return lowered


def _averaged(function: Function, count: int, y: Tensor, x: Tensor, *how: Any) -> Tensor:
    """`function` of `y`, for the windows on `x`."""
    size, stride, padding, ceil, with_padding, divisor = how
    require(divisor != 0, "the divisor is 0")
    axes = _pool_axes(_batched(floating(x), count), size, stride, padding, [1], ceil)
    counts = tuple(axis.windows for axis in axes)
    require(y is x or y.shape == (*x.shape[:-count], *counts), "the gradient has another shape")
    return _unbatched(function(_batched(y, count), axes, bool(with_padding), divisor), x)


def _average_pool(count: int) -> Function:
    return lambda x, *how: _averaged(pooling.average_pool, count, x, x, *how)


@lowers("_adaptive_avg_pool3d")
def _adaptive_average(x: Tensor, counts: list[int]) -> Any:
    require(
        x.ndim in (4, 5) and 0 not in x.shape[-4:] and min(counts) > 0,
        "the rank or an extent is wrong",
    )
    return pooling.adaptive_average_pool(floating(x), tuple(counts))


@lowers("_adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward")
def _adaptive_average_backward(g: Tensor, x: Tensor) -> Any:
    return pooling.adaptive_average_pool_grad(g, x.shape)


for _n in (2, 3):
    lowers(f"max_pool{_n}d_with_indices")(_max_pool(_n))
    lowers(f"max_pool{_n}d_with_indices_backward")(_max_pool_backward(_n))
    lowers(f"adaptive_max_pool{_n}d")(functools.partial(_adaptive_max_pool, _n))
    lowers(f"adaptive_max_pool{_n}d_backward")(_max_pool_backward(_n))
    lowers(f"avg_pool{_n}d")(_average_pool(_n))
    lowers(f"avg_pool{_n}d_backward")(functools.partial(_averaged, pooling.average_pool_grad, _n))
