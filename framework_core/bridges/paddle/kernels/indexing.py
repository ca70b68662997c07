"""Reading and writing at the places that a tensor names."""

import math
from collections.abc import Sequence
from typing import Any

import framework_core as fc
from device_sdk.host import Layout, dtypes
from framework_core.bridges.paddle.kernels.table import (
    Ints,
    at_least_1d,
    backward,
    cast,
    filled,
    lower_all,
    lowers,
    number,
    unwrapped,
)
from framework_core.core.formula import reshaped
from framework_core.core.tensor import Tensor
from framework_core.core.tensor import ops as o


def _flat(x: Tensor) -> Tensor:
    return reshaped(x, (x.size,))


def _take(x: Tensor, indices: Tensor, axis: int) -> Any:
    return o.take(at_least_1d(x), _flat(indices), axis=axis)


def _take_grad(x: Tensor, indices: Tensor, g: Tensor, axis: int) -> Any:
    return backward("take", g, [at_least_1d(x), _flat(indices)], axis=axis)


def _as_rows(x: Tensor, indices: Tensor) -> tuple[Ints, Tensor]:
    """For indices[..., k]: x's shape with its first k axes merged, and the positions in that."""
    depth = indices.shape[-1]
    positions = filled(indices, 0, indices.shape[:-1])
    shape = (math.prod(x.shape[:depth]), *x.shape[depth:])
    valid = positions == 0
    for axis, extent in enumerate(x.shape[:depth]):
        index = o.where(indices[..., axis] < 0, indices[..., axis] + extent, indices[..., axis])
        valid = valid & (index >= 0) & (index < extent)
        positions = positions * extent + index
    return shape, o.where(valid, positions, shape[0])


def _gather_nd(x: Tensor, indices: Tensor) -> Any:
    shape, positions = _as_rows(x, indices)
    return o.take(reshaped(x, shape), positions, axis=0)


def _add_slices(x: Tensor, indices: Tensor, updates: Tensor, axis: int) -> Any:
    spread = [indices.size if a == axis % x.ndim else 1 for a in range(x.ndim)]
    shape = [indices.size if a == axis % x.ndim else n for a, n in enumerate(x.shape)]
    return o.scatter_add(
        x, reshaped(indices, tuple(spread)), reshaped(updates, tuple(shape)), axis=axis
    )


def _scatter_nd_add(x: Tensor, indices: Tensor, updates: Tensor) -> Any:
    shape, positions = _as_rows(x, indices)
    return reshaped(_add_slices(reshaped(x, shape), positions, updates, 0), x.shape)


@lowers("scatter", dtypes.REAL_NUMBERS)
def _scatter(x: Tensor, indices: Tensor, updates: Tensor, overwrite: bool) -> Any:
    places = reshaped(indices, (indices.size, *[1] * (x.ndim - 1)))
    updates = updates[: indices.size] if updates.ndim == x.ndim else updates[None]
    if overwrite:
        return o.scatter(x, places, updates, axis=0)
    return o.scatter_add(o.scatter(x, places, 0, axis=0), places, updates, axis=0)


def _cropped(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """Off the axis, the indices may cover only a corner of x."""
    ends = (None if a == axis % x.ndim else n for a, n in enumerate(indices.shape))
    return x[tuple(map(slice, ends))]


@lowers("take_along_axis_grad")
def _take_along_axis_grad(x: Tensor, indices: Tensor, g: Tensor, axis: int) -> Any:
    result = filled(x)
    corner = _cropped(result, indices, axis)
    o.scatter_add(corner, indices, g, axis=axis, out=corner)
    return result


@lowers("put_along_axis", dtypes.REAL_NUMBERS)
def _put_along_axis(
    x: Tensor, indices: Tensor, values: Tensor, axis: int, reduce: str, include_self: bool
) -> Any:
    if reduce not in ("assign", "add") or not include_self:
        return f"it reduces by {reduce}{'' if include_self else ' without the input'}"
    result = o.copy(x)
    corner, put = _cropped(result, indices, axis), o.scatter_add if reduce == "add" else o.scatter
    put(corner, indices, values[tuple(map(slice, indices.shape))], axis=axis, out=corner)
    return result


@lowers("embedding")
def _embedding(ids: Tensor, weight: Tensor, padding: int) -> Any:
    rows = o.take(weight, unwrapped(ids, len(weight)), axis=0)
    return rows if padding == -1 else o.where((ids == padding)[..., None], 0.0, rows)


@lowers("embedding_grad")
def _embedding_grad(ids: Tensor, weight: Tensor, g: Tensor, padding: int) -> Any:
    if padding != -1:
        g = o.where((ids == padding)[..., None], 0.0, g)
    return _take_grad(weight, unwrapped(ids, len(weight)), g, 0)


@lowers("one_hot", dtypes.SIGNED)
def _one_hot(ids: Tensor, classes: int) -> Any:
    blank = fc.zeros((*ids.shape, classes), dtype=dtypes.float32, device=ids.device)
    return o.scatter(blank, unwrapped(ids, classes)[..., None], 1.0, axis=-1)


@lowers("masked_select_grad")
def _masked_select_grad(x: Tensor, mask: Tensor, g: Tensor) -> Any:
    if x.shape != mask.shape:
        return "it broadcasts"
    result = filled(x)
    _flat(result)[_flat(mask)] = g
    return result


def _masked_select(x: Tensor, mask: Tensor) -> Any:
    x, mask = fc.broadcast_arrays(x, mask)
    return _flat(x)[_flat(mask)]


def _span(x: Tensor) -> Tensor:
    """Every element from the view's lowest address to its highest."""
    layout = x._layout
    return x._view(Layout(x.dtype, ((layout.high - layout.low) // x.dtype.itemsize,)), layout.low)


def _places(x: Tensor, indices: Sequence[Tensor], *selection: Any) -> Any:
    """Where in `_span(x)` the elements are that Paddle's advanced indexing selects.

    The selection is a strided view of x plus, for each index, a multiple of a step in bytes.
    `extents` has the extent that each index ranges over, and then the indices' shapes, each after
    a -1. An index out of range gives a place out of range.
    """
    shape, strides, extents, steps, offset = selection[:5]
    size, rank = x.dtype.itemsize, len(shape)
    places = o.copy((offset - x._layout.low) // size, dtype=dtypes.int64, device=x.device)
    valid = places >= 0
    for k, (index, step) in enumerate(zip(indices, steps, strict=True)):
        first = len(indices) + k * (rank + 1) + 1
        index = reshaped(cast(index, dtypes.int64), extents[first : first + rank])
        index = o.where(index < 0, index + extents[k], index)
        valid = valid & (index >= 0) & (index < extents[k])
        places = places + index * (step // size)
    for axis, (extent, stride) in enumerate(zip(shape, strides, strict=True)):
        if stride:
            line = o.iota(length=extent, dtype=dtypes.int64, device=x.device) * stride
            places = places + reshaped(line, (extent, *[1] * (rank - axis - 1)))
    return fc.broadcast_to(o.where(valid, places, _span(x).size), shape)


def _get_grad(x: Tensor, indices: Sequence[Tensor], g: Tensor, *selection: Any) -> Any:
    result = filled(x)
    places = _flat(_places(result, indices, *selection))
    o.scatter_add(_span(result), places, _flat(g), axis=0, out=_span(result))
    return result


@lowers("index_elementwise_put index_elementwise_put_with_tensor", dtypes.ALL, takes_views=True)
def _put(x: Tensor, indices: Sequence[Tensor], value: Any, *selection: Any, in_place: bool) -> Any:
    """The selection is in terms of x's own strides, so this must be given the view."""
    places = _places(x, indices, *selection)
    if isinstance(value, Tensor):
        value = _flat(fc.broadcast_to(cast(value, x.dtype), places.shape))
    else:
        value = number(value, x.dtype)
    span = o.scatter(_span(x), _flat(places), value, axis=0, out=_span(x) if in_place else None)
    return None if in_place and x.size else span._view(x._layout, -x._layout.low)


@lowers("index_put", dtypes.REAL)
def _index_put(x: Tensor, indices: Sequence[Tensor], value: Tensor, accumulate: bool) -> Any:
    if accumulate:
        return "it accumulates"
    result = o.copy(x)
    result[tuple(indices)] = cast(value, x.dtype)
    return result


@lowers("scatter_grad")
def _scatter_grad(indices: Tensor, updates: Tensor, g: Tensor, overwrite: bool) -> Any:
    places = reshaped(indices, (indices.size, *[1] * (g.ndim - 1)))
    rows = _take(g, indices, 0)
    if rows.size != updates.size:
        return "it has more updates than indices"
    return o.scatter(g, places, 0.0, axis=0), rows


# fmt: off
lower_all(dtypes.REAL, {
    "gather index_select": _take,
    "gather_nd": _gather_nd,
    "index_sample": lambda x, indices: o.gather(x, unwrapped(indices, x.shape[1]), axis=1),
    "repeat_interleave": lambda x, count, axis, size: fc.repeat(x, count, axis=axis),
    "index_elementwise_get": lambda x, indices, *selection: o.take(
        _span(x), _places(x, indices, *selection), axis=0),
    "take_along_axis": lambda x, indices, axis: o.gather(
        _cropped(x, indices, axis), indices, axis=axis),
    "masked_select": _masked_select,
    "nonzero": lambda x: (
        cast(fc.stack(fc.nonzero(x), axis=1), dtypes.int64) if x.ndim else "its input is 0-d"),
})
lower_all(dtypes.REAL_NUMBERS, {"scatter_nd_add": _scatter_nd_add, "index_add": _add_slices})
lower_all(dtypes.FLOATS, {
    "gather_grad index_select_grad": _take_grad,
    "index_elementwise_get_grad": _get_grad,
    "index_sample_grad": lambda x, indices, g: _take_along_axis_grad(x, indices, g, 1),
    "repeat_interleave_grad": lambda x, g, count, axis, size: o.sum(
        reshaped(g, (*x.shape[: axis % x.ndim + 1], count, *x.shape[axis % x.ndim + 1 :])),
        axes=axis % x.ndim + 1),
    "gather_nd_grad": lambda x, indices, g: _scatter_nd_add(filled(x), indices, g),
})
# fmt: on
