"""Functions that rearrange a tensor. They give views wherever strides can express the result."""

import math
from collections.abc import Iterable, Sequence

from device_sdk.host import DTypeError, InvalidArgumentError, Layout, Shape, dtypes, views
from device_sdk.host.views import with_extent
from framework_core.array_api.data_types import result_type
from framework_core.core.arguments import Axes, ShapeLike, checked, require_tensor
from framework_core.core.tensor import Tensor, op

_ALL = slice(None)


def along(x: Tensor, axis: int, key: int | slice) -> Tensor:
    """`x` indexed on one axis, which is not negative."""
    return x._view(*views.index(x._layout, (*[_ALL] * axis, key)))


def _listed(arrays: Iterable[Tensor]) -> list[Tensor]:
    if not isinstance(arrays, Iterable):
        raise DTypeError(f"it takes a sequence of tensors, not {type(arrays).__name__}")
    listed = list(arrays)
    for x in listed:
        require_tensor(x)
    return listed


@checked
def reshape(x: Tensor, /, shape: ShapeLike, *, copy: bool | None = None) -> Tensor:
    shape = views.resolve_shape(x._layout, views.as_shape(shape))
    layout = None if copy else views.reshape(x._layout, shape)
    if layout is not None:
        return x._view(layout)
    if copy is False:
        raise InvalidArgumentError(f"this view cannot be reshaped to {shape} without a copy")
    return op.copy(x)._view(Layout(x.dtype, shape))


@checked
def permute_dims(x: Tensor, /, axes: Sequence[int]) -> Tensor:
    return x._view(views.permute(x._layout, views.as_shape(axes)))


@checked
def moveaxis(x: Tensor, source: ShapeLike, destination: ShapeLike, /) -> Tensor:
    sources, targets = (views.normalize_axes(axes, x.ndim) for axes in (source, destination))
    if len(sources) != len(targets):
        raise InvalidArgumentError(f"axes {source} and {destination} differ in number")
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for target, axis in sorted(zip(targets, sources, strict=True)):
        order.insert(target, axis)
    return permute_dims(x, order)


@checked
def broadcast_shapes(*shapes: ShapeLike) -> Shape:
    extents = [views.as_shape(shape) for shape in shapes]
    if any(n < 0 for shape in extents for n in shape):
        raise InvalidArgumentError(f"an extent in {shapes} is negative")
    return views.broadcast_shapes(*extents)


@checked
def broadcast_to(x: Tensor, /, shape: ShapeLike) -> Tensor:
    return x._view(views.broadcast_to(x._layout, views.as_shape(shape)))


@checked
def broadcast_arrays(*arrays: Tensor) -> tuple[Tensor, ...]:
    shape = views.broadcast_shapes(*(x.shape for x in _listed(arrays)))
    return tuple(broadcast_to(x, shape) for x in arrays)


@checked
def expand_dims(x: Tensor, /, axis: int | Sequence[int] = 0) -> Tensor:
    rank = x.ndim + (len(axis) if isinstance(axis, Sequence) else 1)
    new = views.normalize_axes(views.as_shape(axis), rank)
    return x[tuple(None if a in new else _ALL for a in range(rank))]


@checked
def squeeze(x: Tensor, /, axis: int | Sequence[int]) -> Tensor:
    axes = views.normalize_axes(axis, x.ndim)
    if any(x.shape[a] != 1 for a in axes):
        raise InvalidArgumentError(f"cannot squeeze axis {axis}, whose extent is not 1")
    return x[tuple(0 if a in axes else _ALL for a in range(x.ndim))]


@checked
def flip(x: Tensor, /, *, axis: Axes = None) -> Tensor:
    axes = views.normalize_axes(axis, x.ndim)
    return x[tuple(slice(None, None, -1) if a in axes else _ALL for a in range(x.ndim))]


@checked
def unstack(x: Tensor, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    axis = views.normalize_axis(axis, x.ndim)
    return tuple(along(x, axis, position) for position in range(x.shape[axis]))


@checked
def concat(arrays: Sequence[Tensor], /, *, axis: int | None = 0) -> Tensor:
    arrays = _listed(arrays)
    if axis is None:
        return concat([reshape(x, -1) for x in arrays])
    if not arrays:
        raise InvalidArgumentError("it needs at least one tensor")
    first = arrays[0]
    axis = views.normalize_axis(axis, first.ndim)
    rest = with_extent(first.shape, axis, 0)
    if any(x.ndim != first.ndim or with_extent(x.shape, axis, 0) != rest for x in arrays):
        raise InvalidArgumentError(f"the shapes may differ only on axis {axis}")
    shape = with_extent(rest, axis, sum(x.shape[axis] for x in arrays))
    dtype = result_type(first, *{x.dtype for x in arrays})
    result = next((x for x in arrays if x._is_sharded), first)._blank(Layout(dtype, shape))
    start = 0
    for x in arrays:
        op.copy(x, dtype=dtype, out=along(result, axis, slice(start, start + x.shape[axis])))
        start += x.shape[axis]
    return result


@checked
def stack(arrays: Sequence[Tensor], /, *, axis: int = 0) -> Tensor:
    arrays = _listed(arrays)
    if any(x.shape != arrays[0].shape for x in arrays):
        raise InvalidArgumentError("the shapes must be equal")
    return concat([expand_dims(x, axis) for x in arrays], axis=axis)


@checked
def roll(x: Tensor, /, shift: int | Sequence[int], *, axis: Axes = None) -> Tensor:
    shifts = views.as_shape(shift)
    if axis is None:
        return reshape(roll(reshape(x, -1), sum(shifts), axis=0), x.shape)
    axes = [views.normalize_axis(a, x.ndim) for a in views.as_shape(axis)]
    if len(shifts) not in (1, len(axes)):
        raise InvalidArgumentError(f"shift {shift} and axis {axis} differ in length")
    for a, count in zip(axes, shifts * len(axes), strict=False):
        cut = -count % max(x.shape[a], 1)
        x = concat([along(x, a, slice(cut, None)), along(x, a, slice(cut))], axis=a)
    return x if axes else op.copy(x)


def _repeated(x: Tensor, axis: int, count: int, *, each: bool) -> Tensor:
    """A copy with each slice along `axis`, or else the whole axis, repeated."""
    if count < 0:
        raise InvalidArgumentError(f"cannot repeat {count} times")
    outer, inner = math.prod(x.shape[: axis + each]), math.prod(x.shape[axis + each :])
    copies = op.copy(reshape(x, (outer, 1, inner)), shape=(outer, count, inner))
    return reshape(copies, with_extent(x.shape, axis, x.shape[axis] * count))


@checked
def tile(x: Tensor, repetitions: ShapeLike, /) -> Tensor:
    counts = views.as_shape(repetitions)
    result = padded = x[(None,) * (len(counts) - x.ndim)]
    for axis, count in enumerate(counts, padded.ndim - len(counts)):
        if count != 1:
            result = _repeated(result, axis, count, each=False)
    return op.copy(result) if result is padded else result


@checked
def repeat(x: Tensor, repeats: int | Tensor, /, *, axis: int | None = None) -> Tensor:
    """With a tensor of counts, it waits for their sum."""
    if axis is None:
        x, axis = reshape(x, -1), 0
    axis = views.normalize_axis(axis, x.ndim)
    if not isinstance(repeats, Tensor):
        return _repeated(x, axis, views.as_int(repeats, "repeats"), each=True)
    if repeats.dtype not in dtypes.INTEGERS:
        raise DTypeError("repeats must be integers")
    counts = op.copy(repeats, shape=(x.shape[axis],), dtype=dtypes.int64)
    if op.any(counts < 0):
        raise InvalidArgumentError("a count is negative")
    # The source of an output slice is the number of runs that have ended before it.
    ended = op.copy(0, shape=(int(op.sum(counts)) + 1,), device=x.device)
    op.scatter_add(ended, op.cumsum(counts), 1, out=ended)
    return op.take(x, op.cumsum(ended[:-1]), axis=axis)
