"""The interpolations that PyTorch cannot decompose, with gradients, and sampling of volumes.

In nearest interpolation, which element a position on a boundary takes depends on rounding, and
PyTorch's CPU rounds in several ways, by the sizes and the memory format. So it is asked, once for
each shape: it resizes one line of numbered elements for each axis. The values stay on the device.
"""

import functools
from typing import Any

import numpy as np
import torch

import framework_core as fc
from device_sdk.host import HostArray, InvalidArgumentError, Shape, dtypes
from device_sdk.host.views import with_extent
from framework_core.bridges.torch import memory_order
from framework_core.bridges.torch.ops.rules import floating, same_dtype
from framework_core.bridges.torch.ops.table import Function, lowers
from framework_core.core.formula import widened
from framework_core.core.tensor import Tensor
from framework_core.lowering.basics import cast
from framework_core.lowering.checks import require
from framework_core.lowering.indexing import take_grad
from framework_core.lowering.resampling import filter_taps, grid_sample, resampled, resampled_grad

#: With at least this many channels last, or at most this height plus width, the CPU has a kernel
#: that rounds differently.
_CHANNELS, _SMALL = 4, 128


@functools.lru_cache(maxsize=64)
def _sources(
    name: str, axis: int, extent: int, sizes: Shape, scales: Any, vectorised: bool, double: bool
) -> HostArray:
    """For each position along an axis of the resized picture, where its element comes from."""
    one = (1, _CHANNELS if vectorised else 1, *[1] * len(sizes))
    small = with_extent(one, 2 + axis, extent)
    others = tuple(min(n, _SMALL) if len(sizes) == 2 else 1 for n in sizes)
    sizes = with_extent(others, axis, sizes[axis])
    dtype = torch.float64 if double or extent > 2**24 else torch.float32
    order = memory_order.CHANNELS_LAST[len(one)] if vectorised else tuple(range(len(one)))

    def zeros(shape: Shape) -> Any:
        strides = memory_order.dense_strides(shape, order)
        return torch.empty_strided(shape, strides, dtype=dtype, device="cpu").zero_()

    line = (0, 0, *(slice(None) if a == axis else 0 for a in range(len(sizes))))
    resize = getattr(torch.ops.aten, name).default
    if name.endswith("_backward"):
        gradient = zeros((*one[:2], *sizes))
        gradient[line] = 1
        counts = resize(gradient, sizes, small, *scales)[line]
        return np.repeat(np.arange(extent), counts.long().numpy())
    numbered = zeros(small)
    numbered[line] = torch.arange(extent, device="cpu")
    return np.array(resize(numbered, sizes, *scales)[line].long().numpy())


def _positions(name: str, x: Tensor, extents: Shape, sizes: Shape, scales: Any) -> list[HostArray]:
    if not x.ndim - 2 == len(extents) == len(sizes) == len(scales) or 0 in x.shape[1:]:
        raise InvalidArgumentError("the rank is wrong, or an axis is empty")
    if min(*extents, *sizes) < 1:
        raise InvalidArgumentError("the sizes must be positive")
    strides = x._layout.strides
    vectorised = x.ndim > 3 and x.shape[1] >= _CHANNELS and strides[1] == 1
    how = (sizes, scales, vectorised, x.dtype == dtypes.float64)
    return [_sources(name, axis, extent, *how) for axis, extent in enumerate(extents)]


def _nearest(name: str) -> Function:
    def lowered(x: Tensor, sizes: list[int], *scales: float | None) -> Any:
        for axis, sources in enumerate(_positions(name, x, x.shape[2:], tuple(sizes), scales), 2):
            x = resampled(x, axis, sources)
        return x

    return lowered


def _nearest_backward(name: str) -> Function:
    def lowered(g: Tensor, sizes: list[int], shape: list[int], *scales: float | None) -> Any:
        require(list(g.shape) == shape[:2] + sizes, "the gradient has another shape")
        total = widened(floating(g))
        for axis, targets in enumerate(_positions(name, g, (*shape[2:],), (*sizes,), scales), 2):
            source = with_extent(total.shape, axis, shape[axis])
            total = take_grad(total, fc.asarray(targets, device=g.device), source, axis)
        return cast(total, g.dtype)

    return lowered


for _kind in ("upsample_nearest", "_upsample_nearest_exact"):
    for _name in (f"{_kind}{count}d" for count in (1, 2, 3)):
        lowers(_name)(_nearest(_name))
        lowers(f"{_name}_backward")(_nearest_backward(f"{_name}_backward"))


def _filters(name: str, shape: Any, sizes: list[int], corners: bool, *scales: Any) -> Any:
    """Each axis that changes, with its taps and their weights."""
    fits = len(shape) - 2 == len(sizes) == len(scales) and min(*shape[1:], *sizes) > 0
    require(fits, "the rank or an extent is wrong")
    smooths, cubic = "_aa" in name, "cubic" in name
    for axis, (n, m, scale) in enumerate(zip(shape[2:], sizes, scales, strict=True), 2):
        step = (n - 1) / max(m - 1, 1) * (m > 1) if corners else 1 / scale if scale else n / m
        if n != m or (cubic and not smooths and step != 1):
            half = 0.0 if corners and not smooths else 0.5
            centres, zoom = (np.arange(m) + half) * step - half, 1 / max(step * smooths, 1)
            coefficient = (-0.5 if smooths else -0.75) if cubic else None
            yield axis, *filter_taps(centres, n, zoom, coefficient, only_inside=smooths)


def _filtered(name: str, x: Tensor, *how: Any) -> Any:
    y = widened(floating(x))
    for axis, taps, weights in _filters(name, x.shape, *how):
        y = resampled(y, axis, taps, weights)
    return cast(y, x.dtype)


def _filtered_backward(name: str, g: Tensor, sizes: list[int], shape: list[int], *how: Any) -> Any:
    require(list(g.shape) == shape[:2] + sizes, "the gradient has another shape")
    total = widened(floating(g))
    for axis, taps, weights in _filters(name, shape, sizes, *how):
        total = resampled_grad(total, axis, shape[axis], taps, weights)
    return cast(total, g.dtype)


_ANTIALIASED = "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"
_PLAIN = "upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"
for _name in _ANTIALIASED:
    lowers(_name)(functools.partial(_filtered, _name))
for _name in _ANTIALIASED + _PLAIN:
    lowers(f"{_name}_backward")(functools.partial(_filtered_backward, _name))


@functools.cache
def _has_tricubic() -> bool:
    """Later releases of PyTorch have this mode."""
    point = torch.zeros(1, 1, 1, 1, 3, device="cpu")
    try:
        torch.grid_sampler_3d(point, point, 2, 0, False)
    except RuntimeError:
        return False
    return True


@lowers("grid_sampler_3d")
def _sample_volume(x: Tensor, grid: Tensor, mode: int, padding: int, corners: bool) -> Any:
    same_dtype(floating(x), grid)
    modes, paddings = ("linear", "nearest", "cubic"), ("zeros", "border", "reflection")
    fits = x.ndim == 5 and 0 not in x.shape[2:] and padding in (0, 1, 2)
    require(
        fits and (mode in (0, 1) or (mode == 2 and _has_tricubic())),
        "the volume or a mode is wrong",
    )
    return grid_sample(x, grid, modes[mode], paddings[padding], bool(corners))
