"""Convolution and pooling. One spatial axis is handled as two, of which the first has extent 1."""

import math
from typing import Any

import framework_core as fc
from device_sdk.host import InvalidArgumentError, Layout
from framework_core.bridges.torch.ops.shapes import padded
from framework_core.bridges.torch.ops.table import (
    Declined,
    Function,
    cast,
    filled,
    floating,
    iota,
    lower_all,
    lowers,
    same_dtype,
    wide,
)
from framework_core.core.tensor import Tensor, op


def _each(values: list[int], count: int) -> tuple[int, ...]:
    if len(values) not in (1, count):
        raise InvalidArgumentError(f"it takes one value or {count}")
    return tuple(values) * (count // len(values))


def _planar(x: Tensor) -> Tensor:
    if x.ndim not in (3, 4):
        raise Declined("the catalogue convolves over one or two axes")
    return x if x.ndim == 4 else x[:, :, None]


def _steps(x: Tensor, stride: Any, padding: Any, dilation: Any, groups: int) -> dict[str, Any]:
    def pair(values: list[int], neutral: int) -> tuple[int, ...]:
        return (neutral, *_each(values, x.ndim - 2))[-2:]

    steps = {"stride": pair(stride, 1), "padding": pair(padding, 0), "dilation": pair(dilation, 1)}
    return steps | {"groups": groups}


@lowers("convolution _convolution")
def _convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any, dilation: Any,
    transposed: bool, extra: Any, groups: int, *_: Any,
) -> Any:  # fmt: skip
    same_dtype(floating(x), weight, bias)
    if x.ndim != weight.ndim:
        raise InvalidArgumentError("the input and the weight differ in rank")
    image, kernel = _planar(x), _planar(weight)
    steps = _steps(x, stride, padding, dilation, groups)
    if transposed:
        parts = (steps[name] for name in ("stride", "padding", "dilation"))
        more = (0, *_each(extra, x.ndim - 2))[-2:]
        axes = zip(image.shape[2:], kernel.shape[2:], *parts, more, strict=True)
        size = tuple((n - 1) * s - 2 * p + d * (k - 1) + 1 + e for n, k, s, p, d, e in axes)
        if bias is not None:
            image, kernel = wide(image), wide(kernel)
        result = op.conv2d_input_grad(image, kernel, input_size=size, **steps)
        result = result if bias is None else cast(result + wide(bias)[:, None, None], x.dtype)
    else:
        result = op.conv2d(image, kernel, bias, **steps)
    return result if x.ndim == 4 else result[:, :, 0]


@lowers("convolution_backward")
def _convolution_backward(
    g: Tensor, x: Tensor, weight: Tensor, _: Any, stride: Any, padding: Any, dilation: Any,
    transposed: bool, extra: Any, groups: int, wanted: list[bool],
) -> Any:  # fmt: skip
    g, image, kernel = _planar(g), _planar(x), _planar(weight)
    steps = _steps(x, stride, padding, dilation, groups)
    of_x = of_weight = None
    if wanted[0]:
        if transposed:
            of_x = op.conv2d(g, kernel, **steps)
        else:
            of_x = op.conv2d_input_grad(g, kernel, input_size=image.shape[2:], **steps)
        of_x = fc.reshape(of_x, x.shape)
    if wanted[1]:
        pair = (g, image) if transposed else (image, g)
        of_weight = op.conv2d_weight_grad(*pair, kernel_size=kernel.shape[2:], **steps)
        of_weight = fc.reshape(of_weight, weight.shape)
    return of_x, of_weight, op.sum(g, axes=(0, 2, 3)) if wanted[2] else None


class _Windows:
    """Where a pool's windows lie on the last `count` axes of `x`."""

    def __init__(
        self, x: Tensor, count: int, size: Any, stride: Any, padding: Any, dilation: Any, ceil: bool
    ) -> None:
        self.size, self.stride = _each(size, count), _each(stride or size, count)
        self.before, self.dilation = _each(padding, count), _each(dilation, count)
        self.extents, self.axes = x.shape[-count:], tuple(range(-count, 0))
        if x.ndim - count not in (1, 2) or min(*self.size, *self.stride, *self.dilation) < 1:
            raise InvalidArgumentError("the rank or a step is wrong")
        self.counts, self.after = list[int](), list[int]()
        steps = (self.size, self.stride, self.before, self.dilation)
        for n, k, s, p, d in zip(self.extents, *steps, strict=True):
            reach = d * (k - 1) + 1
            windows = (n + 2 * p - reach + (s - 1) * bool(ceil)) // s + 1
            windows -= bool(ceil) and (windows - 1) * s >= n + p
            if windows < 1 or not n or not 0 <= p <= k // 2:
                raise InvalidArgumentError("the windows do not fit")
            self.counts.append(windows)
            self.after.append(max((windows - 1) * s + reach - n - p, 0))

    @property
    def keywords(self) -> dict[str, Any]:
        padding = (*self.before, *self.after)
        return {"kernel_size": self.size, "stride": self.stride, "padding": padding}

    def of(self, x: Tensor, outside: Any) -> Tensor:
        """A view with an axis for each spatial one, and then one for each of the window's."""
        pairs = zip(self.before[::-1], self.after[::-1], strict=True)
        x = padded(x, [width for pair in pairs for width in pair], outside)
        split = x.ndim - len(self.size)
        outer, inner = x._layout.strides[:split], x._layout.strides[split:]
        steps = zip((*self.stride, *self.dilation), inner * 2, strict=True)
        shape = (*x.shape[:split], *self.counts, *self.size)
        return x._view(Layout(x.dtype, shape, (*outer, *(a * b for a, b in steps))))

    def positions(self, like: Tensor) -> Tensor:
        """Of each window's elements in the flattened image. The padding has one past the end."""
        total = math.prod(self.extents)
        return self.of(fc.reshape(iota(total, like), self.extents), total)


def _batched(pool: Function, x: Tensor, **keywords: Any) -> Any:
    return pool(x, **keywords) if x.ndim == 4 else pool(x[None], **keywords)[0]


def _max_pool(count: int) -> Function:
    def lowered(x: Tensor, *how: Any) -> Any:
        windows = _Windows(floating(x), count, *how)
        if not x.shape[-count - 1]:
            raise InvalidArgumentError("there are no channels")
        seen = windows.of(x, -math.inf)
        if count == 2:
            largest = _batched(op.max_pool2d, x, dilation=windows.dilation, **windows.keywords)
        else:
            largest = op.max(seen, axes=windows.axes)
        positions, wins = windows.positions(x), seen == largest[(..., *[None] * count)]
        # The first of the largest is chosen, but the last NaN, and so those count from the end.
        found = op.where(wins, positions, math.prod(windows.extents))
        found = op.min(op.where(op.isnan(seen), -1 - positions, found), axes=windows.axes)
        return largest, op.maximum(found, -1 - found)

    return lowered


def _max_pool_backward(count: int) -> Function:
    def lowered(g: Tensor, x: Tensor, *rest: Any) -> Any:
        def flat(y: Tensor) -> Tensor:
            return fc.reshape(y, (math.prod(y.shape[:-count]), math.prod(y.shape[-count:])))

        zeros = filled(0, (flat(g).shape[0], math.prod(x.shape[-count:])), g)
        return fc.reshape(op.scatter_add(zeros, flat(rest[-1]), flat(g), axis=1), x.shape)

    return lowered


def _divisors(windows: _Windows, x: Tensor, with_padding: bool, given: int | None) -> Any:
    if given == 0:
        raise InvalidArgumentError("the divisor is 0")
    if given is not None:
        return given
    result: Any = 1
    steps = (windows.extents, windows.counts, windows.size, windows.stride, windows.before)
    for axis, n, count, k, s, p in zip(windows.axes, *steps, strict=True):
        starts, margin = iota(count, x) * s - p, p * bool(with_padding)
        inside = op.minimum(starts + k, n + margin) - op.maximum(starts, -margin)
        result = result * inside[(..., *[None] * (-1 - axis))]
    return cast(result, x.dtype)


def _is_plain(windows: _Windows, given: int | None) -> bool:
    """Whether the catalogue's average pool divides as PyTorch's does."""
    within = all(a <= b for a, b in zip(windows.after, windows.before, strict=True))
    return len(windows.size) == 2 and given is None and within


def _average_pool(count: int) -> Function:
    def lowered(x: Tensor, size: Any, stride: Any, padding: Any, ceil: bool, *how: Any) -> Any:
        windows = _Windows(floating(x), count, size, stride, padding, [1], ceil)
        if _is_plain(windows, how[1]):
            return _batched(op.avg_pool2d, x, count_include_pad=bool(how[0]), **windows.keywords)
        sums = op.sum(windows.of(wide(x), 0), axes=windows.axes)
        return cast(sums / _divisors(windows, sums, *how), x.dtype)

    return lowered


def _average_pool_backward(count: int) -> Function:
    def lowered(g: Tensor, x: Tensor, size: Any, stride: Any, padding: Any, *how: Any) -> Any:
        windows = _Windows(x, count, size, stride, padding, [1], how[0])
        if _is_plain(windows, how[2]):
            keywords = {"input_size": windows.extents, "count_include_pad": bool(how[1])}
            return _batched(op.avg_pool2d_grad, g, **keywords, **windows.keywords)
        shares = wide(g) / _divisors(windows, wide(g), *how[1:])
        shares = fc.broadcast_to(shares[(..., *[None] * count)], (*g.shape, *windows.size))
        positions, planes = windows.positions(g), math.prod(x.shape[:-count])
        sums = op.scatter_add(
            filled(0, (planes, math.prod(windows.extents) + 1), shares),
            fc.reshape(positions, (1, positions.size)),
            fc.reshape(shares, (planes, positions.size)),
            axis=1,
        )
        return cast(fc.reshape(sums[:, :-1], x.shape), x.dtype)

    return lowered


def _bins(x: Tensor, extent: int, count: int) -> Tensor:
    """[extent, count]: the share that each element has in each of an adaptive pool's bins."""
    bins, elements = iota(count, x), iota(extent, x)[:, None]
    start, end = bins * extent // count, ((bins + 1) * extent + count - 1) // count
    return op.divide(
        cast((start <= elements) & (elements < end), x.dtype), cast(end - start, x.dtype)
    )


@lowers("_adaptive_avg_pool3d")
def _adaptive_average(x: Tensor, counts: list[int]) -> Any:
    if x.ndim not in (4, 5) or not x.size or min(counts) < 1:
        raise InvalidArgumentError("the rank or an extent is wrong")
    result = wide(floating(x))
    for axis, count in enumerate(counts, -3):
        shares, last = _bins(result, x.shape[axis], count), fc.moveaxis(result, axis, -1)
        terms = op.where(shares > 0, last[..., None] * shares, 0.0)  # NaN stays in its bins
        result = fc.moveaxis(op.sum(terms, axes=-2), -1, axis)
    return op.copy(result, dtype=x.dtype)


@lowers("_adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward")
def _adaptive_average_backward(g: Tensor, x: Tensor) -> Any:
    result = wide(g)
    for axis, (extent, count) in enumerate(zip(x.shape, g.shape, strict=True)):
        if extent != count:
            spread = fc.moveaxis(result, axis, -1) @ _bins(result, extent, count).mT
            result = fc.moveaxis(spread, -1, axis)
    return op.copy(result, dtype=g.dtype)


for _count in (2, 3):
    lower_all(
        {
            f"max_pool{_count}d_with_indices": _max_pool(_count),
            f"max_pool{_count}d_with_indices_backward": _max_pool_backward(_count),
            f"adaptive_max_pool{_count}d_backward": _max_pool_backward(_count),
            f"avg_pool{_count}d": _average_pool(_count),
            f"avg_pool{_count}d_backward": _average_pool_backward(_count),
        }
    )
