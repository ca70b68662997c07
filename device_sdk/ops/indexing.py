"""Ops that take positions from a tensor, or produce them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from device_sdk import dtypes
from device_sdk import layout as views
from device_sdk._native import Layout
from device_sdk.dtypes import DType, HostArray, Shape
from device_sdk.errors import DTypeError, InvalidArgumentError, OutOfRangeError
from device_sdk.ops import rules
from device_sdk.ops.bounds import EXACT, EXACT_BUT_FOR_ZEROS, MOVED, Precision, conditioned
from device_sdk.ops.definition import OpDef, Operand, Signature, named
from device_sdk.ops.labels import Labels, all_but, along_axis
from device_sdk.ops.sampling import Draw, Sample
from device_sdk.value_checks import explained


def check_indices(indices: HostArray, extent: int) -> None:
    """Raises unless every index lies in [-extent, extent)."""
    if indices.size and (int(indices.min()) < -extent or int(indices.max()) >= extent):
        bad = indices[(indices < -extent) | (indices >= extent)]
        raise OutOfRangeError(explained(f"index {bad[0]} is out of range for an axis of {extent}"))


def _index_view(indices: Layout, shape: Shape, extent: int) -> Layout:
    if indices.dtype not in dtypes.INTEGERS:
        raise DTypeError("indices must be integers")
    dtype = dtypes.int32 if indices.dtype == dtypes.int32 else dtypes.int64
    result = rules.view(indices, dtype, shape)
    if extent == 0 and result.size:
        raise OutOfRangeError("every index is out of range for an axis of 0")
    return result


def _checked_axis(x: Layout, indices: Layout, axis: int) -> int:
    if len(indices.shape) != len(x.shape):
        raise InvalidArgumentError("x and indices must have the same rank")
    return views.normalize_axis(axis, len(x.shape))


def _gather_rule(x: Layout, indices: Layout, *, axis: int = -1) -> Signature:
    axis = _checked_axis(x, indices, axis)
    rest = views.broadcast_shapes(*(views.with_extent(t.shape, axis, 1) for t in (x, indices)))
    shape = views.with_extent(rest, axis, indices.shape[axis])
    source = views.broadcast_to(x, views.with_extent(rest, axis, x.shape[axis]))
    inputs = [source, _index_view(indices, shape, x.shape[axis])]
    return Signature(inputs, [Layout(x.dtype, shape)], {"axis": axis})


def _draw_indexed(draw: Draw) -> tuple[Shape, int, Shape]:
    """The shape of the indices, their axis, and the shape that they point into."""
    shape = draw.shape(1)
    axis = draw.axis(shape)
    return shape, axis, views.with_extent(shape, axis, draw.extent((3, 1, 19, shape[axis] + 1)))


def _gather_sample(draw: Draw, dtype: DType) -> Sample:
    shape, axis, source = _draw_indexed(draw)
    return Sample([draw.array(source, dtype), draw.indices(shape, source[axis])], {"axis": axis})


def _gather_labels(ranks: Sequence[int], rank: int, axis: int = -1) -> Labels:
    return Labels([all_but(rank, axis), range(rank)], range(rank))


def _scatter_rule(allowed: tuple[DType, ...]) -> Callable[..., Signature]:
    def rule(x: Layout, indices: Layout, updates: Operand, *, axis: int = -1) -> Signature:
        axis = _checked_axis(x, indices, axis)
        dtype = rules.common_dtype([x], allowed)
        shape = views.with_extent(x.shape, axis, indices.shape[axis])
        inputs = [x, _index_view(indices, shape, x.shape[axis]), rules.view(updates, dtype, shape)]
        return Signature(inputs, [Layout(dtype, x.shape)], {"axis": axis})

    return rule


def _positions(indices: HostArray, axis: int) -> tuple[HostArray, ...]:
    grid: list[HostArray] = list(np.indices(indices.shape, sparse=True))
    grid[axis] = indices
    return tuple(grid)


def _scatter(x: HostArray, indices: HostArray, updates: HostArray, *, axis: int) -> HostArray:
    out = x.copy()
    out[_positions(indices, axis)] = updates
    return out


def _scatter_add(x: HostArray, indices: HostArray, updates: HostArray, *, axis: int) -> HostArray:
    out = x.copy()
    np.add.at(out, _positions(indices, axis), updates)
    return out


def _scatter_sample(draw: Draw, dtype: DType) -> Sample:
    """Without duplicate indices, whose winner is unspecified."""
    shape = draw.shape(1)
    axis = draw.axis(shape)
    target = views.with_extent(shape, axis, shape[axis] + draw.extent((1, 2, 5)) - 1)
    indices = draw.indices(shape, 1)  # 0 or -1: whether to count from the end
    order = draw.distinct(shape, axis, target[axis])
    indices = (order + indices * target[axis]).astype(indices.dtype)
    return Sample([draw.array(target, dtype), indices, draw.array(shape, dtype)], {"axis": axis})


def _scatter_add_sample(draw: Draw, dtype: DType) -> Sample:
    shape, axis, target = _draw_indexed(draw)
    x, updates = (draw.array(s, dtype, tame=True) for s in (target, shape))
    return Sample([x, draw.indices(shape, target[axis]), updates], {"axis": axis})


def _scatter_add_error(
    p: Precision, result: HostArray, x: HostArray, indices: HostArray, updates: HostArray, axis: int
) -> Any:
    magnitude = _scatter_add(np.abs(x), indices, np.abs(updates), axis=axis)
    return p.summing(indices.shape[axis] + 1) * magnitude


def _scatter_add_labels(ranks: Sequence[int], rank: int, axis: int = -1) -> Labels:
    updates = all_but(rank, axis, "updates")
    return Labels([all_but(rank, axis), updates, updates], all_but(rank, axis), added=[0])


def _take_rule(x: Layout, indices: Layout, *, axis: int = 0) -> Signature:
    axis = views.normalize_axis(axis, len(x.shape))
    shape = views.with_extent(x.shape, axis, indices.size)
    checked = _index_view(indices, indices.shape, x.shape[axis])
    flat, dense = rules.flattened(checked, (indices.size,), 1)
    result = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    return Signature([x, flat], [Layout(x.dtype, shape)], {"axis": axis}, result, dense)


def _take_sample(draw: Draw, dtype: DType) -> Sample:
    shape, axis, source = _draw_indexed(draw)
    indices = draw.indices((shape[axis],), source[axis])
    return Sample([draw.array(source, dtype), indices], {"axis": axis})


def _take_parts(o: Any, x: Any, indices: Any, *, axis: int) -> Any:
    shape = views.with_extent((1,) * len(x.shape), axis, indices.shape[0])
    return o.gather(x, indices.reshape(shape), axis=axis)


def _take_labels(ranks: Sequence[int], rank: int, axis: int = 0) -> Labels:
    axis %= ranks[0]
    picks = [f"index {a}" for a in range(ranks[1])]
    return Labels([range(ranks[0]), picks], [*range(axis), *picks, *range(axis + 1, ranks[0])])


def _nonzero_rule(x: Layout) -> Signature:
    flat, dense = rules.flattened(rules.view(x, dtypes.bool_), (x.size,), 0)
    outputs = [Layout(dtypes.int64, (x.size,)), Layout(dtypes.int64, ())]
    return Signature([flat], outputs, dense=dense)


def _nonzero(x: HostArray) -> tuple[HostArray, int]:
    found = np.flatnonzero(x)
    return np.pad(found, (0, x.size - found.size)), found.size


def _nonzero_parts(o: Any, x: Any) -> Any:
    (length,) = x.shape
    ones = o.cast(x, dtype=dtypes.int64)
    # The k-th true element goes to slot k, counted from 1, and every false one to slot 0.
    slots = o.multiply(o.cumsum(ones, axis=0), ones)
    empty = o.copy(0, shape=(length + 1,), dtype=dtypes.int64)
    placed = o.scatter(empty, slots, o.iota(length=length, dtype=dtypes.int64), axis=0)
    return placed[1:], o.sum(ones)


def _sorting(name: str, doc: str, *, positions: bool) -> OpDef:
    def sample(draw: Draw, dtype: DType) -> Sample:
        shape = draw.shape(1)
        return Sample([draw.array(shape, dtype)], {"axis": draw.axis(shape)})

    return OpDef(
        name=name,
        doc=doc,
        kind="host",
        inputs=named("x"),
        attributes={"axis": "int"},
        dtypes=dtypes.REAL,
        rule=rules.keeping_shape(dtypes.REAL, dtypes.int64 if positions else None),
        reference=partial(np.argsort, kind="stable") if positions else np.sort,
        sample=sample,
        bound=EXACT if positions else EXACT_BUT_FOR_ZEROS,
        monotone=not positions,
        labels=along_axis,
        zero_gradient=positions,
    )


def _top_k_rule(x: Layout, *, k: int = 1, axis: int = -1, largest: bool = True) -> Signature:
    axis, k = views.normalize_axis(axis, len(x.shape)), views.as_int(k, "k")
    if not 0 <= k <= x.shape[axis]:
        raise InvalidArgumentError(f"k is {k}, but the axis has {x.shape[axis]} elements")
    out = Layout(dtypes.int64, (*x.shape[:axis], k, *x.shape[axis + 1 :]))
    attributes = {"axis": axis, "k": k, "largest": int(bool(largest))}
    return Signature([rules.view(x, rules.common_dtype([x], dtypes.REAL))], [out], attributes)


def _top_k(x: HostArray, *, axis: int, k: int, largest: int) -> HostArray:
    order = np.argsort(np.flip(x, axis) if largest else x, axis, kind="stable")
    order = x.shape[axis] - 1 - np.flip(order, axis) if largest else order
    return order.take(range(k), axis)


def _top_k_sample(draw: Draw, dtype: DType) -> Sample:
    shape = draw.shape(1)
    axis = draw.axis(shape)
    k = min(draw.choice((1, 2, 5, 50, shape[axis] // 2, shape[axis])), shape[axis])
    return Sample([draw.array(shape, dtype)], {"axis": axis, "k": k, "largest": draw.flag()})


_INDEXED = named("x indices", indexes="indices")
_SCATTERED = named("x indices updates", in_place="x", indexes="indices", scalar="updates")
_moving = partial(OpDef, attributes={"axis": "int"}, dtypes=dtypes.ALL, bound=MOVED)
_primitive = partial(_moving, kind="primitive", monotone=True)
_RANGE = " Indices are int32 or int64 in [-n, n), and count from the end if negative."

OPS = (
    _primitive(
        name="gather",
        doc="out[.., i, ..] = x[.., indices[.., i, ..], ..] along axis. indices has the output's "
        "shape, and so has x but for the axis." + _RANGE,
        inputs=_INDEXED,
        rule=_gather_rule,
        reference=np.take_along_axis,
        sample=_gather_sample,
        labels=_gather_labels,
    ),
    _primitive(
        name="scatter",
        doc="x, with out[.., indices[.., i, ..], ..] = updates[.., i, ..] along axis. indices and "
        "updates have x's shape but for the axis. Of duplicates, any one wins." + _RANGE,
        inputs=_SCATTERED,
        rule=_scatter_rule(dtypes.ALL),
        reference=_scatter,
        sample=_scatter_sample,
        labels=along_axis,
    ),
    _primitive(
        name="scatter_add",
        doc="As scatter, but adding, so that every duplicate counts. Half types accumulate in "
        "float32.",
        inputs=_SCATTERED,
        dtypes=dtypes.NUMBERS,
        rule=_scatter_rule(dtypes.NUMBERS),
        reference=_scatter_add,
        sample=_scatter_add_sample,
        bound=conditioned(1, _scatter_add_error, "S(n) sum |terms|"),
        labels=_scatter_add_labels,
    ),
    _moving(
        name="take",
        doc="The slices of x along axis that the 1-d indices name." + _RANGE,
        inputs=_INDEXED,
        rule=_take_rule,
        reference=np.take,
        sample=_take_sample,
        decomposition=_take_parts,
        labels=_take_labels,
    ),
    OpDef(
        name="nonzero",
        doc="The ascending int64 positions of the true elements of the 1-d x, and their number as "
        "a 0-d int64. positions is as long as x, and unspecified past count.",
        inputs=named("x"),
        outputs=("positions", "count"),
        dtypes=(dtypes.bool_,),
        rule=_nonzero_rule,
        reference=_nonzero,
        sample=lambda draw, dtype: Sample([draw.array(draw.extents(1), dtype)]),
        decomposition=_nonzero_parts,
        zero_gradient=True,
    ),
    _sorting("sort", "x in ascending order along axis, NaN last.", positions=False),
    _sorting(
        "argsort", "The int64 positions that sort x along axis, stably, NaN last.", positions=True
    ),
    OpDef(
        name="top_k",
        doc="The int64 positions along axis of the k largest elements of x, from the largest "
        "down, or else of the k smallest, from the smallest up. Of equal elements the earlier "
        "comes first. NaN is the largest value. Without it, the frameworks use argsort.",
        kind="host",
        inputs=named("x"),
        outputs=("positions",),
        attributes={"axis": "int", "k": "int", "largest": "int"},
        dtypes=dtypes.REAL,
        rule=_top_k_rule,
        reference=_top_k,
        sample=_top_k_sample,
        labels=lambda ranks, rank, axis=-1, **_: along_axis(ranks, rank, axis),
        zero_gradient=True,
    ),
)
