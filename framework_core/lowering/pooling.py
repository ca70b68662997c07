"""Pooling of any rank, by the catalogue's ops where they fit."""

import functools
import math

import numpy as np

from device_sdk.host import Shape, dtypes
from framework_core.array_api.conversion import asarray
from framework_core.array_api.manipulation import broadcast_to, moveaxis
from framework_core.core.formula import reshaped, widened
from framework_core.core.tensor import Tensor, op
from framework_core.lowering.basics import cast, extreme_value, iota, merged, trailing
from framework_core.lowering.checks import require
from framework_core.lowering.windows import Axes, Axis, folded, on_planes, planar, unfolded


def all_hold_pixels(axes: Axes) -> bool:
    return all(map(Axis.always_holds_pixels, axes))


def _contenders(x: Tensor, axes: Axes) -> Tensor:
    return unfolded(x, axes, extreme_value(x.dtype, highest=False))


def max_pool(x: Tensor, axes: Axes) -> Tensor:
    require(all_hold_pixels(axes), "a window holds only padding")
    if len(axes) <= 2 and x.dtype in dtypes.FLOATS:
        return on_planes(op.max_pool2d, [x], **planar(axes, "kernel_size", "dilation"))
    if len(axes) <= 2 and x.dtype in dtypes.BYTES:  # exact, and much faster
        return cast(max_pool(cast(x, dtypes.float32), axes), x.dtype)
    y = op.max(_contenders(x, axes), axes=tuple(range(-len(axes), 0)))
    if x.requires_grad:  # as with the catalogue's op, one of equal pixels gets all the gradient
        positions = max_pool_positions(x.detach(), axes, y.detach())
        y = reshaped(op.gather(merged(x, 2), merged(positions, 2), axis=2), y.shape)
    return y


def max_pool_positions(x: Tensor, axes: Axes, largest: Tensor) -> Tensor:
    """Where in its flattened image each window has its first maximum, or else its last NaN."""
    seen, size = _contenders(x, axes), x.shape[2:]
    beyond = math.prod(size)
    positions = unfolded(reshaped(iota(beyond, x), size), axes, beyond, first=0)
    found = op.where(seen == trailing(largest, len(axes)), positions, beyond)
    if x.dtype in dtypes.FLOATS:  # counted from the end, so that the least is the last
        found = op.where(op.isnan(seen), -1 - positions, found)
    found = op.min(found, axes=tuple(range(-len(axes), 0)))
    return op.maximum(found, -1 - found)


def sum_pool(x: Tensor, axes: Axes) -> Tensor:
    for position, axis in enumerate(axes, 2):
        x = op.sum(unfolded(x, [axis], first=position), axes=-1)
    return x


def _catalogue_averages(axes: Axes, with_padding: bool, divisor: int | None) -> bool:
    """The catalogue's op has no dilation, and would count an overhang as padding."""
    plain = not any(a.dilation > 1 or (with_padding and a.overhang) for a in axes)
    return len(axes) <= 2 and divisor is None and plain and all_hold_pixels(axes)


def _divided(x: Tensor, axes: Axes, with_padding: bool, divisor: int | None) -> Tensor:
    if divisor is not None:
        return x / divisor
    counted = (a.taps() < a.extent + a.after if with_padding else a.inside() for a in axes)
    counts = functools.reduce(np.multiply.outer, (taps.sum(1) for taps in counted))
    return x / asarray(counts.astype(x.dtype), device=x.device)


def average_pool(x: Tensor, axes: Axes, with_padding: bool, divisor: int | None = None) -> Tensor:
    """A window's pixels count, and its padding may. An overhang never does."""
    if _catalogue_averages(axes, with_padding, divisor):
        keywords = planar(axes, "kernel_size")
        return on_planes(op.avg_pool2d, [x], count_include_pad=with_padding, **keywords)
    return cast(_divided(sum_pool(widened(x), axes), axes, with_padding, divisor), x.dtype)


def average_pool_grad(
    g: Tensor, axes: Axes, with_padding: bool, divisor: int | None = None
) -> Tensor:
    if _catalogue_averages(axes, with_padding, divisor):
        keywords = planar(axes, "kernel_size", "input_size")
        return on_planes(op.avg_pool2d_grad, [g], count_include_pad=with_padding, **keywords)
    shares = _divided(widened(g), axes, with_padding, divisor)
    for axis in axes:  # each in turn goes last, which in the end restores their order
        shares = moveaxis(shares, 2, -1)
        shares = folded(broadcast_to(shares[..., None], (*shares.shape, axis.kernel)), axis)
    return cast(shares, g.dtype)


def _bins(x: Tensor, extent: int, count: int) -> Tensor:
    """[extent, count]: the share that each element has in each of an adaptive pool's bins."""
    bins, elements = iota(count, x), iota(extent, x)[:, None]
    start, end = bins * extent // count, ((bins + 1) * extent + count - 1) // count
    return cast((start <= elements) & (elements < end), x.dtype) / cast(end - start, x.dtype)


def adaptive_average_pool(x: Tensor, counts: Shape) -> Tensor:
    """The last axes get these extents."""
    result = widened(x)
    for axis, count in enumerate(counts, -len(counts)):
        shares, last = _bins(result, x.shape[axis], count), moveaxis(result, axis, -1)
        terms = op.where(shares > 0, last[..., None] * shares, 0.0)  # NaN stays in its bins
        result = moveaxis(op.sum(terms, axes=-2), -1, axis)
    return op.copy(result, dtype=x.dtype)


def adaptive_average_pool_grad(g: Tensor, shape: Shape) -> Tensor:
    result = widened(g)
    for axis, (extent, count) in enumerate(zip(shape, g.shape, strict=True)):
        if extent != count:
            spread = moveaxis(result, axis, -1) @ _bins(result, extent, count).mT
            result = moveaxis(spread, -1, axis)
    return op.copy(result, dtype=g.dtype)
