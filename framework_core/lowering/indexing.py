"""The gather and scatter families. An index out of range is an error."""

import math
import operator
from collections.abc import Callable
from typing import Any

from device_sdk.host import Shape, dtypes
from device_sdk.host.ops import Check
from device_sdk.host.views import normalize_axis, with_extent
from framework_core.array_api.manipulation import broadcast_arrays, broadcast_to, reshape, unstack
from framework_core.core.formula import reshaped, widened, zeros
from framework_core.core.tensor import Tensor, op
from framework_core.lowering.basics import at_least_1d, cast, iota, trailing
from framework_core.lowering.checks import require


def as_indices(x: Tensor) -> Tensor:
    return x if x.dtype in (dtypes.int32, dtypes.int64) else cast(x, dtypes.int64)


def nonnegative(indices: Tensor, extent: int) -> Tensor:
    """A negative index becomes an error, where the catalogue would count it from the end."""
    indices = as_indices(indices)
    return op.where(indices < 0, min(Check.POSITION.index, -1 - extent), indices)


def wrapped(indices: Tensor, extent: int) -> tuple[Tensor, Tensor]:
    """The indices as int64, with negative ones counted from the end, and which are in range."""
    x = cast(indices, dtypes.int64)
    return op.where(x < 0, x + extent, x), (x >= -extent) & (x < extent)


def corner(x: Tensor, indices: Tensor, axis: int | None) -> Tensor:
    """The part of `x` that `indices` reaches across: all of `axis`, and the start of the others."""
    require(x.ndim == indices.ndim, "data and indices must have the same rank")
    extents = indices.shape
    if axis is not None:
        extents = with_extent(extents, normalize_axis(axis, x.ndim), x.shape[axis])
    require(all(map(operator.le, extents, x.shape)), "indices is longer than data on another axis")
    return x[tuple(map(slice, extents))]


def gather_elements(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    return op.gather(corner(x, indices, axis), indices, axis=axis)


def scatter_slices(
    scatter: Callable[..., Tensor], x: Tensor, indices: Tensor, updates: Tensor, axis: int
) -> Tensor:
    """The reverse of `take`: `updates` has a slice of `x` for each index."""
    axis = normalize_axis(axis, x.ndim)
    column = reshaped(indices, with_extent((1,) * x.ndim, axis, indices.size))
    return scatter(x, column, reshape(updates, with_extent(x.shape, axis, indices.size)), axis=axis)


def take_grad(g: Tensor, indices: Tensor, shape: Shape, axis: int) -> Tensor:
    """That of a tensor of this shape. Half types are added up in float32."""
    wide = widened(g)
    return cast(scatter_slices(op.scatter_add, zeros(shape, wide), indices, wide, axis), g.dtype)


def without_padding(vectors: Tensor, indices: Tensor, padding: int) -> Tensor:
    """An embedding's vectors, with zeros at the index `padding`, unless that is negative."""
    return vectors if padding < 0 else op.where((indices == padding)[..., None], 0.0, vectors)


def flattened_nd(x: Tensor, indices: Tensor, batch: int = 0) -> tuple[Tensor, Tensor]:
    """`x` with the axes that a tuple indices[..., k] covers as one, and the positions along that.

    The first `batch` axes of both correspond. A bad coordinate gives a bad position, instead of
    landing on another element.
    """
    require(0 <= batch < indices.ndim, "indices needs an axis after those of the batch")
    depth = batch + indices.shape[-1]
    require(depth <= x.ndim, f"{indices.shape[-1]} indices do not fit the shape {x.shape}")
    leading = [trailing(iota(indices.shape[a], x), indices.ndim - 2 - a) for a in range(batch)]
    coordinates = [*leading, *unstack(cast(indices, dtypes.int64), axis=-1)] or [iota(1, x)[0]]
    positions, count = coordinates[0], math.prod(x.shape[:depth])
    if depth > 1:
        positions, valid = wrapped(positions, x.shape[0])
        for coordinate, extent in zip(coordinates[1:], x.shape[1:], strict=False):
            position, inside = wrapped(coordinate, extent)
            positions, valid = positions * extent + position, valid & inside
        positions = op.where(valid, positions, count)
    return reshaped(x, (count, *x.shape[depth:])), broadcast_to(positions, indices.shape[:-1])


def gather_nd(x: Tensor, indices: Tensor, batch: int = 0) -> Tensor:
    return op.take(*flattened_nd(x, indices, batch), axis=0)


def scatter_nd(scatter: Callable[..., Tensor], x: Tensor, indices: Tensor, updates: Any) -> Tensor:
    slices, positions = flattened_nd(x, indices)
    expected = (*positions.shape, *slices.shape[1:])
    require(updates.shape == expected, f"updates must have the shape {expected}")
    return reshaped(scatter_slices(scatter, slices, positions, updates, 0), x.shape)


def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = broadcast_arrays(at_least_1d(x), mask)
    return x[mask]
