"""Reading and writing by indices."""

import functools
import math
from typing import Any

import framework_core as fc
from device_sdk.host import DTypeError, InvalidArgumentError, dtypes
from device_sdk.host.views import with_extent
from framework_core.array_api.manipulation import along
from framework_core.bridges.torch.ops.rules import (
    as_mask,
    axis_of,
    fitted,
    floating,
    promoted,
    same_dtype,
)
from framework_core.bridges.torch.ops.table import LOWERINGS, Declined, lowers, writer
from framework_core.core.formula import widened
from framework_core.core.tensor import Tensor, op
from framework_core.lowering import indexing
from framework_core.lowering.basics import at_least_1d, cast, filled, iota, trailing
from framework_core.lowering.checks import require
from framework_core.lowering.reductions import p_norm

_ALL = slice(None)
_COMBINATIONS = {
    "amax": op.maximum,
    "amin": op.minimum,
    "prod": op.multiply,
    "multiply": op.multiply,
}


def _unsigned(indices: Tensor, extent: int) -> Tensor:
    if indices.size and indices.dtype not in (dtypes.int32, dtypes.int64):
        raise DTypeError("indices are int32 or int64")
    return indexing.nonnegative(indices, extent)


def _key(indices: list[Tensor | None]) -> tuple[Any, ...]:
    byte = dtypes.UNSIGNED[0]
    if {x.dtype for x in indices if x is not None} - {
        dtypes.int32,
        dtypes.int64,
        dtypes.bool_,
        byte,
    }:
        raise DTypeError("indices are int32 or int64, and masks hold bools or bytes")
    return tuple(_ALL if x is None else x != 0 if x.dtype == byte else x for x in indices)


@lowers("index.Tensor _unsafe_index.Tensor", takes_cpu_indices=True)
def _index(x: Tensor, indices: list[Tensor | None]) -> Any:
    return x[_key(indices)]


@writer("index_put _index_put_impl _unsafe_index_put", takes_cpu_indices=True)
def _index_put(x: Tensor, indices: list[Any], values: Any, accumulate: bool, *_: Any) -> None:
    if isinstance(values, Tensor) and values.shape:
        same_dtype(x, values)
    values = cast(values, x.dtype)
    if not accumulate:
        x[_key(indices)] = values
        return
    if not x._layout.contiguous:
        raise Declined("it accumulates only into contiguous memory")
    positions = fc.reshape(iota(x.size, x), x.shape)[_key(indices)]
    if isinstance(values, Tensor):
        while values.ndim > positions.ndim and values.shape[0] == 1:
            values = values[0]
        values = fc.reshape(fc.broadcast_to(values, positions.shape), positions.size)
    flat = fc.reshape(x, x.size)
    op.scatter_add(flat, fc.reshape(positions, positions.size), values, out=flat)


@lowers("index_select")
def _index_select(x: Tensor, dim: int, indices: Tensor) -> Any:
    if indices.ndim > 1 or (not x.shape and indices.size != 1):
        raise InvalidArgumentError("the indices must be a vector")
    axis, source = axis_of(x, dim), at_least_1d(x)
    result = op.take(source, _unsigned(at_least_1d(indices), source.shape[axis]), axis=axis)
    return result if x.shape else result[0]


@writer("index_add")
def _index_add(x: Tensor, dim: int, indices: Tensor, source: Tensor, alpha: Any) -> None:
    same_dtype(x, source)
    axis, target, source = axis_of(x, dim), at_least_1d(x), at_least_1d(source)
    if indices.ndim > 1 or source.shape != with_extent(target.shape, axis, indices.size):
        raise InvalidArgumentError("the source must have a slice for each index")
    total = target
    if alpha != 1:
        total, source = widened(target), widened(source) * cast(alpha, x.dtype)
    add = functools.partial(op.scatter_add, out=total)
    indexing.scatter_slices(add, total, _unsigned(indices, target.shape[axis]), source, axis)
    if total is not target:
        op.cast(total, dtype=x.dtype, out=target)


@writer("index_copy")
def _index_copy(x: Tensor, dim: int, indices: Tensor, source: Tensor) -> None:
    same_dtype(x, source)
    axis, target, source = axis_of(x, dim), at_least_1d(x), at_least_1d(source)
    fits = indices.ndim <= 1 and source.shape == with_extent(target.shape, axis, indices.size)
    if not fits or indices.dtype != dtypes.int64:
        raise InvalidArgumentError("the source must have a slice for each index, which is int64")
    key = [*[None] * axis, _unsigned(at_least_1d(indices), target.shape[axis])]
    _index_put(target, key, source, False)


@lowers("max_unpool2d max_unpool3d")
def _max_unpool(x: Tensor, indices: Tensor, size: list[int], *steps: list[int]) -> Any:
    count = 3 if steps else 2
    fits = len(size) == count and x.ndim - count in (1, 2) and indices.shape == x.shape
    if not fits or indices.dtype != dtypes.int64 or not x.size or min(size) < 1:
        raise InvalidArgumentError("the shapes do not fit, or the indices are not int64")
    if steps and (any(len(each) != count for each in steps) or min(steps[0]) < 1):
        raise InvalidArgumentError("the stride or the padding is wrong")
    planes, area = x.shape[:-count], math.prod(size)
    positions, values = (fc.reshape(y, (*planes, -1)) for y in (indices, x))
    result = op.scatter(filled(0, (*planes, area), x), _unsigned(positions, area), values, axis=-1)
    return fc.reshape(result, (*planes, *size))


@writer("index_fill.int_Scalar index_fill.int_Tensor")
def _index_fill(x: Tensor, dim: int, indices: Tensor, value: Any) -> None:
    is_one = not (isinstance(value, Tensor) and value.shape)
    if indices.ndim > 1 or indices.dtype != dtypes.int64 or not is_one:
        raise InvalidArgumentError("it takes a vector of int64 and one value")
    key = [*[None] * axis_of(x, dim), at_least_1d(indices)]
    _index_put(at_least_1d(x), key, fitted(value, x.dtype), False)


@lowers("embedding")
def _embedding(weight: Tensor, indices: Tensor, *_: Any) -> Any:
    require(weight.ndim == 2, "the weight must be 2-d")
    return op.take(weight, _unsigned(indices, weight.shape[0]), axis=0)


@lowers("embedding_dense_backward")
def _embedding_backward(g: Tensor, indices: Tensor, count: int, padding: int, scaled: bool) -> Any:
    if scaled:
        raise Declined("it scales by frequency")
    g = indexing.without_padding(fc.reshape(g, (*indices.shape, g.shape[-1])), indices, padding)
    return indexing.take_grad(g, indices, (count, g.shape[-1]), 0)


@lowers("replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward")
def _replication_backward(g: Tensor, x: Tensor, widths: list[int]) -> Any:
    require(g.ndim == x.ndim > len(widths) // 2, "the ranks are wrong")
    total = widened(g)
    for back, (before, after) in enumerate(zip(widths[::2], widths[1::2], strict=True), 1):
        axis, n = x.ndim - back, x.shape[-back]
        require(g.shape[axis] == before + n + after, "the gradient has another shape")
        sources = op.clip(iota(g.shape[axis], g) - before, 0, n - 1)
        total = indexing.take_grad(total, sources, with_extent(total.shape, axis, n), axis)
    return cast(total, g.dtype)


@lowers("gather")
def _gather(x: Tensor, dim: int, indices: Tensor, *_: Any) -> Any:
    axis = axis_of(x, dim)
    if not indices.size:
        return filled(0, indices.shape, x)
    source = indexing.corner(at_least_1d(x), at_least_1d(indices), axis)
    result = op.gather(source, _unsigned(at_least_1d(indices), source.shape[axis]), axis=axis)
    return fc.reshape(result, indices.shape)


def _scatter_into(scatter: Any, x: Tensor, dim: int, indices: Tensor, source: Any) -> None:
    axis, indices = axis_of(x, dim), at_least_1d(indices)
    if not indices.size:
        return
    if isinstance(source, Tensor):
        same_dtype(x, source)
        source = indexing.corner(at_least_1d(source), indices, None)
    part, source = (
        indexing.corner(at_least_1d(x), indices, axis),
        cast(fitted(source, x.dtype), x.dtype),
    )
    scatter(part, _unsigned(indices, part.shape[axis]), source, axis=axis, out=part)


writer("scatter.src scatter.value")(functools.partial(_scatter_into, op.scatter))
writer("scatter_add")(functools.partial(_scatter_into, op.scatter_add))
_scatter, _scatter_add = LOWERINGS["scatter.src"].function, LOWERINGS["scatter_add"].function


def _scatter_by(
    combine: Any, x: Tensor, dim: int, indices: Tensor, source: Any, with_self: bool
) -> Tensor:
    """The catalogue's scatter only adds. So the values are sorted by target, and each run of them
    is combined into its last, in passes that double their reach."""
    axis, indices, count = axis_of(x, dim), at_least_1d(indices), indices.size
    if not count:
        return x
    if not isinstance(source, Tensor):
        source = filled(fitted(source, x.dtype), indices.shape, x)
    same_dtype(x, source)
    numbers = indexing.corner(at_least_1d(fc.reshape(iota(x.size, x), x.shape)), indices, axis)
    targets = op.gather(numbers, _unsigned(indices, numbers.shape[axis]), axis=axis)
    order = op.argsort(targets := fc.reshape(targets, count))
    source = widened(indexing.corner(at_least_1d(source), indices, None))
    targets, values = op.take(targets, order), op.take(fc.reshape(source, count), order)
    for reach in (1 << n for n in range(int(count - 1).bit_length())):
        joined = combine(values[:-reach], values[reach:])
        values[reach:] = op.where(targets[:-reach] == targets[reach:], joined, values[reach:])
    flat = fc.concat([fc.reshape(x, x.size), filled(0, (1,), x)])  # the last is for what is dropped
    if with_self:
        values = combine(widened(op.take(flat, targets)), values)
    targets[:-1] = op.where(targets[:-1] == targets[1:], x.size, targets[:-1])
    return fc.reshape(op.scatter(flat, targets, cast(values, x.dtype))[:-1], x.shape)


@lowers("scatter.reduce scatter.value_reduce scatter_reduce.two")
def _scatter_reduce(
    x: Tensor, dim: int, indices: Tensor, source: Any, how: str, with_self: bool = True
) -> Any:
    if how in _COMBINATIONS:
        return _scatter_by(_COMBINATIONS[how], x, dim, indices, source, with_self)
    if how not in ("add", "sum", "mean") or (how == "mean" and x.dtype not in dtypes.FLOATS):
        raise Declined(f"the bridge has no scatter of {x.dtype} by {how}")
    if how == "mean" and x.dtype in dtypes.HALVES:
        same_dtype(x, source)
        return cast(
            _scatter_reduce(widened(x), dim, indices, widened(source), how, with_self), x.dtype
        )
    total = _scatter_add(x if with_self else _scatter(x, dim, indices, 0), dim, indices, source)
    if how != "mean":
        return total
    counts = _scatter_add(filled(int(with_self), x.shape, x, dtypes.int64), dim, indices, 1)
    return total / cast(op.maximum(counts, 1), x.dtype)


@lowers("index_reduce")
def _index_reduce(x: Tensor, dim: int, indices: Tensor, source: Tensor, *how: Any) -> Any:
    axis, source = axis_of(x, dim), at_least_1d(source)
    fits = indices.ndim <= 1 and source.shape == with_extent(
        at_least_1d(x).shape, axis, indices.size
    )
    require(
        fits and how[0] in ("prod", "mean", "amax", "amin"), "the source or the reduction is wrong"
    )
    column = trailing(at_least_1d(indices), source.ndim - 1 - axis)
    return _scatter_reduce(x, dim, fc.broadcast_to(column, source.shape), source, *how)


@lowers("put")
def _put(x: Tensor, indices: Tensor, source: Tensor, accumulate: bool) -> Any:
    same_dtype(x, source)
    require(indices.size == source.size and indices.dtype == dtypes.int64, "the indices are wrong")
    scatter = op.scatter_add if accumulate else op.scatter
    return fc.reshape(scatter(*(fc.reshape(y, y.size) for y in (x, indices, source))), x.shape)


@writer("embedding_renorm")
def _renorm(weight: Tensor, indices: Tensor, most: float, p: float) -> None:
    require(
        weight.ndim == 2 and indices.dtype in (dtypes.int32, dtypes.int64),
        "it takes a matrix and indices",
    )
    indices = fc.reshape(indices, indices.size)
    rows = widened(op.take(floating(weight), indices, axis=0))
    norms = p_norm(rows, p)[:, None]
    weight[indices] = cast(
        op.where(norms > most, rows * (most / (norms + 1e-7)), rows), weight.dtype
    )


@lowers("nonzero_static")
def _nonzero_static(x: Tensor, size: int, fill: int) -> Any:
    require(size >= 0, "the size is negative")
    is_set = fc.reshape(cast(x, dtypes.bool_), x.size)
    ranks = op.cumsum(cast(is_set, dtypes.int64)) - 1
    rows = op.where(is_set & (ranks < size), ranks, size)  # the last is for what is dropped
    places = op.scatter(filled(-1, (size + 1,), ranks), rows, iota(x.size, x))[:size]
    result, rest = filled(fill, (size, x.ndim), ranks), places
    for axis in reversed(range(x.ndim if x.size else 0)):
        result[:, axis], rest = (
            op.where(places < 0, fill, rest % x.shape[axis]),
            rest // x.shape[axis],
        )
    return result


@lowers("nonzero")
def _nonzero(x: Tensor) -> Any:
    found = fc.stack(fc.nonzero(at_least_1d(x)), axis=1) if x.size else filled(0, (0, x.ndim), x)
    return cast(along(found, 1, slice(x.ndim)), dtypes.int64)


@lowers("masked_select")
def _masked_select(x: Tensor, mask: Tensor) -> Any:
    return indexing.masked_select(x, as_mask(mask))


@lowers("masked_scatter")
def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Any:
    same_dtype(x, source)
    x, mask = fc.broadcast_arrays(x, as_mask(mask))
    flat = fc.reshape(mask, mask.size)
    # Position 0 is for the elements that stay. Too short a source is an index out of range.
    padded = fc.concat([filled(0, (1,), x), fc.reshape(source, source.size)])
    taken = op.take(padded, op.where(flat, fc.cumulative_sum(flat), 0))
    return op.where(mask, fc.reshape(taken, x.shape), x)


@lowers("isin.Tensor_Tensor isin.Tensor_Scalar isin.Scalar_Tensor")
def _isin(x: Any, candidates: Any, unique: bool, invert: bool) -> Any:
    dtype = promoted([x, candidates])
    return fc.isin(cast(x, dtype), cast(candidates, dtype), invert=bool(invert))
