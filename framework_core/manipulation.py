"""Functions that rearrange a tensor. They give views wherever strides can express the result."""

from collections.abc import Sequence

from device_sdk import InvalidArgumentError, dtypes
from device_sdk import layout as views
from device_sdk._native import Layout
from device_sdk.ops.rules import with_extent
from device_sdk.runtime import dispatch
from framework_core.tensor import Tensor, ops


def reshape(x: Tensor, /, shape: int | Sequence[int], *, copy: bool | None = None) -> Tensor:
    shape = views.resolve_shape(x._layout, views.as_shape(shape))
    layout = None if copy else views.reshape(x._layout, shape)
    if layout is not None:
        return x._view(layout)
    if copy is False:
        raise InvalidArgumentError(f"this view cannot be reshaped to {shape} without a copy")
    dense: Tensor = ops.copy(x)
    return dense._view(Layout(x.dtype, shape))


def permute_dims(x: Tensor, /, axes: Sequence[int]) -> Tensor:
    return x._view(views.permute(x._layout, axes))


def broadcast_to(x: Tensor, /, shape: int | Sequence[int]) -> Tensor:
    return x._view(views.broadcast_to(x._layout, views.as_shape(shape)))


def expand_dims(x: Tensor, /, axis: int | Sequence[int] = 0) -> Tensor:
    rank = x.ndim + (len(axis) if isinstance(axis, Sequence) else 1)
    new = views.normalise_axes(axis, rank)
    return x[tuple(None if a in new else slice(None) for a in range(rank))]


def squeeze(x: Tensor, /, axis: int | Sequence[int]) -> Tensor:
    axes = views.normalise_axes(axis, x.ndim)
    if any(x.shape[a] != 1 for a in axes):
        raise InvalidArgumentError(f"cannot squeeze axis {axis} of {views.describe(x._layout)}")
    return x[tuple(0 if a in axes else slice(None) for a in range(x.ndim))]


def concat(arrays: Sequence[Tensor], /, *, axis: int | None = 0) -> Tensor:
    if axis is None:
        return concat([reshape(x, -1) for x in arrays])
    if not arrays:
        raise InvalidArgumentError("concat needs at least one tensor")
    first = arrays[0]
    axis = views.normalise_axis(axis, first.ndim)
    rest = with_extent(first.shape, axis, 0)
    if any(x.ndim != first.ndim or with_extent(x.shape, axis, 0) != rest for x in arrays):
        shapes = ", ".join(views.describe(x._layout) for x in arrays)
        raise InvalidArgumentError(f"concat({shapes}): the shapes may differ only on axis {axis}")
    shape = with_extent(rest, axis, sum(x.shape[axis] for x in arrays))
    result = Tensor._allocate(first.device, Layout(dtypes.promote(x.dtype for x in arrays), shape))
    start = 0
    for x in arrays:
        result[(*[slice(None)] * axis, slice(start, start + x.shape[axis]))] = x
        start += x.shape[axis]
    return result


def stack(arrays: Sequence[Tensor], /, *, axis: int = 0) -> Tensor:
    return concat([expand_dims(x, axis) for x in arrays], axis=axis)


def take(x: Tensor, indices: Tensor, /, *, axis: int | None = None) -> Tensor:
    """An index out of range raises `IndexError`, at the latest when the stream is waited for."""
    if axis is None:
        x, axis = reshape(x, -1), 0
    result: Tensor = ops.take(x, indices, axis=axis)
    return result


def take_along_axis(x: Tensor, indices: Tensor, /, *, axis: int = -1) -> Tensor:
    result: Tensor = ops.gather(x, indices, axis=axis)
    return result


def nonzero(x: Tensor, /) -> tuple[Tensor, ...]:
    """The coordinates of the elements that are not zero. It waits for their number."""
    if not x.shape:
        raise InvalidArgumentError("nonzero is not defined for a 0-d tensor")
    positions = dispatch.trim(*ops.nonzero(x))
    coordinates = []
    for extent in x.shape[:0:-1]:
        coordinates.append(positions % extent)
        positions = positions // extent
    return positions, *coordinates[::-1]
