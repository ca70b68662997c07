"""Reading and writing at the places that a tensor names."""

from collections.abc import Sequence
from typing import Any

import framework_core as fc
from device_sdk.host import Layout, dtypes
from framework_core.bridges.paddle.kernels.common import dense, number
from framework_core.bridges.paddle.kernels.table import Table, lower_all, lowers
from framework_core.core.formula import reshaped
from framework_core.core.tensor import Tensor, op
from framework_core.lowering import indexing
from framework_core.lowering.basics import at_least_1d, cast, iota, merged, trailing
from framework_core.lowering.padding import padded


def _take(x: Tensor, indices: Tensor, axis: int) -> Any:
    return op.take(at_least_1d(x), merged(indices), axis=axis)


def _take_grad(x: Tensor, indices: Tensor, g: Tensor, axis: int) -> Any:
    return indexing.take_grad(g, indices, x.shape or (1,), axis)


@lowers("index_add", dtypes.REAL_NUMBERS)
def _add_slices(x: Tensor, indices: Tensor, updates: Tensor, axis: int) -> Any:
    return indexing.scatter_slices(op.scatter_add, x, indices, updates, axis)


@lowers("scatter_nd_add", dtypes.REAL_NUMBERS)
def _scatter_nd_add(x: Tensor, indices: Tensor, updates: Tensor) -> Any:
    return indexing.scatter_nd(op.scatter_add, x, indices, updates)


@lowers("scatter", dtypes.REAL_NUMBERS)
def _scatter(x: Tensor, indices: Tensor, updates: Tensor, overwrite: bool) -> Any:
    places = reshaped(indices, (indices.size, *[1] * (x.ndim - 1)))
    updates = updates[: indices.size] if updates.ndim == x.ndim else updates[None]
    if overwrite:
        return op.scatter(x, places, updates, axis=0)
    return op.scatter_add(op.scatter(x, places, 0, axis=0), places, updates, axis=0)


@lowers("take_along_axis_grad")
def _take_along_axis_grad(x: Tensor, indices: Tensor, g: Tensor, axis: int) -> Any:
    result = fc.zeros_like(x)
    part = indexing.corner(result, indices, axis)
    op.scatter_add(part, indices, g, axis=axis, out=part)
    return result


@lowers("put_along_axis", dtypes.REAL_NUMBERS)
def _put_along_axis(
    x: Tensor, indices: Tensor, values: Tensor, axis: int, reduce: str, include_self: bool
) -> Any:
    if reduce not in ("assign", "add") or not include_self:
        return f"it reduces by {reduce}{'' if include_self else ' without the input'}"
    result = op.copy(x)
    part, put = (
        indexing.corner(result, indices, axis),
        op.scatter_add if reduce == "add" else op.scatter,
    )
    put(part, indices, values[tuple(map(slice, indices.shape))], axis=axis, out=part)
    return result


@lowers("embedding")
def _embedding(ids: Tensor, weight: Tensor, padding: int) -> Any:
    return indexing.without_padding(
        op.take(weight, indexing.nonnegative(ids, len(weight)), axis=0), ids, padding
    )


@lowers("embedding_grad")
def _embedding_grad(ids: Tensor, weight: Tensor, g: Tensor, padding: int) -> Any:
    return _take_grad(
        weight, indexing.nonnegative(ids, len(weight)), indexing.without_padding(g, ids, padding), 0
    )


def _own_rows(ids: Tensor, weight: Tensor, first: int) -> tuple[Tensor, Tensor]:
    """For a part of a table, which starts at row `first`: rows of it, and which are the ids'."""
    rows = cast(ids, dtypes.int64) - first
    is_own = (rows >= 0) & (rows < len(weight))
    return op.where(is_own, rows, 0), is_own[..., None]


@lowers("c_embedding")
def _split_embedding(weight: Tensor, ids: Tensor, first: int, words: int) -> Any:
    if words >= 0:  # an id that no rank has is an error, and not a row of zeros
        ids = op.take(iota(words, ids), indexing.nonnegative(ids, words))
    rows, is_own = _own_rows(ids, weight, first)
    return op.where(is_own, op.take(weight, rows, axis=0), 0.0)


@lowers("c_embedding_grad")
def _split_embedding_grad(weight: Tensor, ids: Tensor, g: Tensor, first: int) -> Any:
    rows, is_own = _own_rows(ids, weight, first)
    return _take_grad(weight, rows, op.where(is_own, g, 0.0), 0)


@lowers("one_hot", dtypes.SIGNED)
def _one_hot(ids: Tensor, classes: int) -> Any:
    blank = fc.zeros((*ids.shape, classes), dtype=dtypes.float32, device=ids.device)
    return op.scatter(blank, indexing.nonnegative(ids, classes)[..., None], 1.0, axis=-1)


@lowers("masked_select_grad")
def _masked_select_grad(x: Tensor, mask: Tensor, g: Tensor) -> Any:
    if x.shape != mask.shape:
        return "it broadcasts"
    result = fc.zeros_like(x)
    merged(result)[merged(mask)] = g
    return result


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
    places = op.copy((offset - x._layout.low) // size, dtype=dtypes.int64, device=x.device)
    valid = places >= 0
    for k, (index, step) in enumerate(zip(indices, steps, strict=True)):
        first = len(indices) + k * (rank + 1) + 1
        position, inside = indexing.wrapped(
            reshaped(index, extents[first : first + rank]), extents[k]
        )
        places, valid = places + position * (step // size), valid & inside
    for axis, (extent, stride) in enumerate(zip(shape, strides, strict=True)):
        if stride:
            places = places + trailing(iota(extent, x) * stride, rank - axis - 1)
    return fc.broadcast_to(op.where(valid, places, _span(x).size), shape)


def _get(x: Tensor, indices: Sequence[Tensor], *selection: Any) -> Any:
    x = dense(x)
    return op.take(_span(x), _places(x, indices, *selection), axis=0)


def _get_grad(x: Tensor, indices: Sequence[Tensor], g: Tensor, *selection: Any) -> Any:
    result = fc.zeros_like(x)
    places = merged(_places(result, indices, *selection))
    op.scatter_add(_span(result), places, merged(g), axis=0, out=_span(result))
    return result


@lowers("index_elementwise_put index_elementwise_put_with_tensor", dtypes.ALL, takes_views=True)
def _put(x: Tensor, indices: Sequence[Tensor], value: Any, *selection: Any, in_place: bool) -> Any:
    """The selection is in terms of x's own strides, so this must be given the view."""
    places = _places(x, indices, *selection)
    if isinstance(value, Tensor):
        value = merged(fc.broadcast_to(cast(value, x.dtype), places.shape))
    else:
        value = number(value, x.dtype)
    span = op.scatter(_span(x), merged(places), value, axis=0, out=_span(x) if in_place else None)
    return None if in_place and x.size else span._view(x._layout, -x._layout.low)


@lowers("index_put", dtypes.REAL)
def _index_put(x: Tensor, indices: Sequence[Tensor], value: Tensor, accumulate: bool) -> Any:
    if accumulate:
        return "it accumulates"
    result = op.copy(x)
    result[tuple(indices)] = cast(value, x.dtype)
    return result


@lowers("scatter_grad")
def _scatter_grad(indices: Tensor, updates: Tensor, g: Tensor, overwrite: bool) -> Any:
    places = reshaped(indices, (indices.size, *[1] * (g.ndim - 1)))
    rows = _take(g, indices, 0)
    if updates.ndim == g.ndim:  # it may have more rows than there are indices
        rows = padded(rows, {0: (0, len(updates) - indices.size)})
    return op.scatter(g, places, 0.0, axis=0), rows


_OF_REALS: Table = {
    "gather index_select": _take,
    "gather_nd": lambda x, indices: indexing.gather_nd(x, indices),
    "index_sample": lambda x, indices: op.gather(
        x, indexing.nonnegative(indices, x.shape[1]), axis=1
    ),
    "repeat_interleave": lambda x, count, axis, size: fc.repeat(x, count, axis=axis),
    "index_elementwise_get": _get,
    "take_along_axis": indexing.gather_elements,
    "masked_select": indexing.masked_select,
    "nonzero": lambda x: (
        cast(fc.stack(fc.nonzero(x), axis=1), dtypes.int64) if x.ndim else "its input is 0-d"
    ),
}
lower_all(_OF_REALS, dtypes.REAL)
_OF_FLOATS: Table = {
    "gather_grad index_select_grad": _take_grad,
    "index_elementwise_get_grad": _get_grad,
    "index_sample_grad": lambda x, indices, g: _take_along_axis_grad(x, indices, g, 1),
    "repeat_interleave_grad": lambda x, g, count, axis, size: op.sum(
        reshaped(g, (*x.shape[: axis % x.ndim + 1], count, *x.shape[axis % x.ndim + 1 :])),
        axes=axis % x.ndim + 1,
    ),
    "gather_nd_grad": lambda x, indices, g: _scatter_nd_add(fc.zeros_like(x), indices, g),
}
lower_all(_OF_FLOATS, dtypes.FLOATS)
