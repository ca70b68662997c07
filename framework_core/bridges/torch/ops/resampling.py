"""Nearest interpolation.

Which element a position on a boundary takes depends on rounding, and PyTorch's CPU rounds in
several ways, by the sizes and the memory format. So it is asked, once for each shape: it resizes
one line of numbered elements for each axis. The values stay on the device.
"""

import functools
from typing import Any

import numpy as np
import torch

import framework_core as fc
from device_sdk.host import HostArray, InvalidArgumentError, Shape, dtypes
from device_sdk.host.views import with_extent
from framework_core.bridges.torch import memory_order
from framework_core.bridges.torch.ops.rules import floating
from framework_core.bridges.torch.ops.table import Function, lowers
from framework_core.core.formula import widened
from framework_core.core.tensor import Tensor
from framework_core.lowering.basics import cast
from framework_core.lowering.checks import require
from framework_core.lowering.indexing import take_grad
from framework_core.lowering.resampling import resampled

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
