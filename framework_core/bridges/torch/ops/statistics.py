"""Order statistics, running extremes, searching, counting and distances."""

import functools
import math
from typing import Any

import framework_core as fc
from device_sdk.host import dtypes
from device_sdk.host.views import with_extent
from framework_core.array_api.indexing import flat_nonzero
from framework_core.array_api.manipulation import along
from framework_core.bridges.torch.ops.rules import axis_of, floating, promoted, same_dtype
from framework_core.bridges.torch.ops.table import Declined, Function, lowers
from framework_core.core.formula import widened
from framework_core.core.tensor import Tensor, op
from framework_core.lowering.basics import at_least_1d, cast, filled, iota, merged, trailing
from framework_core.lowering.checks import require
from framework_core.lowering.indexing import nonnegative
from framework_core.lowering.reductions import p_norm, top_k

#: The most differences that a distance matrix holds at once.
_DIFFERENCES = 1 << 24
#: `unique` along a dimension sorts once for each element of a slice.
_WIDEST_SLICE = 256


def _running_extreme(wins: Function, x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Of equal values the last counts, and so does the last NaN. Each pass doubles the reach."""
    axis, values, reach = axis_of(x, dim), op.copy(at_least_1d(x)), 1
    numbers = trailing(iota(values.shape[axis], x), values.ndim - 1 - axis)
    places = op.copy(numbers, shape=values.shape)
    while reach < values.shape[axis]:
        pairs = [
            [along(y, axis, s) for s in (slice(reach, None), slice(-reach))]
            for y in (values, places)
        ]
        stays = wins(*pairs[0]) | fc.isnan(pairs[0][0])
        for later, earlier in pairs:
            later[...] = op.where(stays, later, earlier)
        reach *= 2
    return fc.reshape(values, x.shape), fc.reshape(places, x.shape)


lowers("cummax")(functools.partial(_running_extreme, op.greater_equal))
lowers("cummin")(functools.partial(_running_extreme, op.less_equal))


def _by_rank(rank: Function, x: Tensor, dim: int, keep: bool) -> tuple[Tensor, Tensor]:
    """The element whose place among the sorted ones `rank` gives, and its index."""
    require(x.size and x.dtype != dtypes.bool_, "it is empty, or holds bools")
    axis = axis_of(x, dim)
    values, order = top_k(at_least_1d(x), None, axis, largest=False)
    place, shape = rank(values, axis), with_extent(values.shape, axis, 1)
    place = place if isinstance(place, Tensor) else filled(place, shape, order)
    found = op.gather(values, place, axis=axis), op.gather(order, place, axis=axis)
    return found if keep and x.ndim else (along(found[0], axis, 0), along(found[1], axis, 0))


def _middle(values: Tensor, axis: int, *, skips_nan: bool) -> Any:
    n = values.shape[axis]
    if values.dtype not in dtypes.FLOATS:
        return (n - 1) // 2
    numbers = op.sum(cast(~op.isnan(values), dtypes.int64), axes=axis, keepdims=True)
    if skips_nan:
        return (op.where(numbers == 0, n, numbers) - 1) // 2
    return op.where(numbers < n, numbers, (n - 1) // 2)


def _end_of_longest_run(values: Tensor, axis: int) -> Tensor:
    numbers = trailing(iota(values.shape[axis], values), values.ndim - 1 - axis)
    starts = op.where(values != fc.roll(values, 1, axis=axis), numbers, 0)
    lengths = numbers - _running_extreme(op.greater_equal, starts, axis)[0]
    return op.argmax(lengths, axis=axis, keepdims=True)


def _median(name: str, rank: Function) -> None:
    lowers(f"{name}.dim")(functools.partial(_by_rank, rank))
    lowers(name)(lambda x: _by_rank(rank, fc.reshape(x, x.size), 0, False)[0])


_median("median", functools.partial(_middle, skips_nan=False))
_median("nanmedian", functools.partial(_middle, skips_nan=True))
lowers("mode")(functools.partial(_by_rank, _end_of_longest_run))


@lowers("kthvalue")
def _kth(x: Tensor, k: int, dim: int, keep: bool) -> Any:
    require(1 <= k <= at_least_1d(x).shape[axis_of(x, dim)], "k is out of range")
    return _by_rank(lambda *_: k - 1, x, dim, keep)


@lowers("searchsorted.Tensor searchsorted.Scalar")
def _search(table: Tensor, x: Any, narrow: bool, right: bool, side: Any, sorter: Any) -> Any:
    require(side in (None, "right") or (side == "left" and not right), "the side is unclear")
    dtype = promoted([at_least_1d(table), x])
    x = cast(x, dtype) if isinstance(x, Tensor) else filled(x, (), table, dtype)
    fits = table.ndim == 1 or (table.ndim > 1 and table.shape[:-1] == x.shape[:-1])
    require(fits, "all but the last dimension must agree")
    if sorter is not None:
        require(sorter.shape == table.shape and sorter.dtype == dtypes.int64, "the sorter is wrong")
        table = op.gather(table, nonnegative(sorter, table.shape[-1]), axis=-1)
    table, values = cast(table, dtype), merged(at_least_1d(x)) if table.ndim == 1 else x
    found, remaining = filled(0, values.shape, x, dtypes.int64), table.shape[-1]
    while remaining:  # the answer lies in [found, found + remaining]
        step = (remaining + 1) // 2
        probe = op.gather(table, found + (step - 1), axis=-1)
        stops = probe > values if right or side == "right" else probe >= values
        found, remaining = op.where(stops, found, found + step), remaining - step
    return fc.reshape(cast(found, dtypes.int32 if narrow else None), x.shape)


def _distinct(x: Tensor, dim: int | None, inverse: bool, counts: bool, *, sorts: bool) -> Any:
    """The distinct elements or slices, where each of `x` went, and how many went to each."""
    runs: Tensor | None
    if not x.size:
        require(dim is None or (x.shape.count(0) == 1 and not x.shape[dim]), "a slice is empty")
        nothing = filled(0, (0,), x, dtypes.int64)
        runs = fc.reshape(nothing, x.shape) if inverse and dim is None else nothing
        return fc.reshape(x, 0) if dim is None else x, runs, nothing
    slices = fc.reshape(x, x.size) if dim is None else fc.moveaxis(x, dim, 0)
    rows, order = fc.reshape(slices, (len(slices), -1)), iota(len(slices), x)
    if sorts and rows.shape[1] > _WIDEST_SLICE:
        raise Declined(f"the slices have more than {_WIDEST_SLICE} elements")
    for column in reversed(range(rows.shape[1] if sorts else 0)):
        order = op.take(order, op.argsort(op.take(rows[:, column], order)))
    rows, starts = op.take(rows, order, axis=0), filled(True, order.shape, x, dtypes.bool_)
    starts[1:] = op.any(rows[1:] != rows[:-1], axes=1)
    first, nothing = flat_nonzero(starts), filled(0, (0,), order)
    values = op.take(slices, op.take(order, first), axis=0)
    runs = op.scatter(order, order, op.cumsum(cast(starts, dtypes.int64)) - 1) if inverse else None
    return (
        values if dim is None else fc.moveaxis(values, 0, dim),
        nothing if runs is None else fc.reshape(runs, x.shape) if dim is None else runs,
        fc.diff(first, append=len(rows)) if counts else nothing,
    )


lowers("_unique2")(lambda x, _, *wanted: _distinct(x, None, *wanted, sorts=True))
lowers("unique_dim")(lambda x, dim, *_: _distinct(x, dim, True, True, sorts=True))
lowers("unique_consecutive")(lambda x, a, b, dim: _distinct(x, dim, a, b, sorts=False))


@lowers("bincount")
def _bincount(x: Tensor, weights: Tensor | None, least: int) -> Any:
    fits = x.ndim == 1 and x.size and x.dtype in dtypes.INTEGERS and least >= 0
    require(fits and op.min(x).item() >= 0, "it takes a vector of natural numbers")
    x, shape = cast(x, dtypes.int64), (max(int(op.max(x)) + 1, least),)
    if weights is None:
        return op.scatter_add(filled(0, shape, x), x, 1)
    require(weights.shape == x.shape, "the weights have another shape")
    weights = cast(weights, None if weights.dtype == dtypes.float32 else dtypes.float64)
    return op.scatter_add(filled(0, shape, weights), x, weights)


@lowers("histc")
def _histc(x: Tensor, bins: int, low: float, high: float) -> Any:
    values = fc.reshape(widened(floating(x)), x.size)
    if low == high and x.size:
        low, high = float(op.min(values)), float(op.max(values))
    low, high = (low - 1, high + 1) if low == high else (low, high)
    require(bins > 0 and -math.inf < low < high < math.inf, "the bins or the range are wrong")
    inside = (values >= low) & (values <= high)
    places = op.where(inside, (values - low) * bins / (high - low), 0.0)
    places = op.minimum(cast(places, dtypes.int64), bins - 1)
    return cast(
        op.scatter_add(filled(0, (bins,), places), places, cast(inside, places.dtype)), x.dtype
    )


@lowers("_cdist_forward")
def _distances(a: Tensor, b: Tensor, p: float, *_: Any) -> Any:
    same_dtype(floating(a), b)
    fits = min(a.ndim, b.ndim) >= 2 and a.shape[-1] == b.shape[-1] and p >= 0
    require(fits, "the shapes do not fit, or p is negative")
    batch = fc.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    result = filled(0, (*batch, a.shape[-2], b.shape[-2]), a)
    rows, columns = widened(a)[..., None, :], widened(b)[..., None, :, :]
    if each := math.prod((*batch, *b.shape[-2:])):
        for start in range(0, a.shape[-2], step := max(_DIFFERENCES // each, 1)):
            part = p_norm(rows[..., start : start + step, :, :] - columns, p)
            result[..., start : start + step, :] = cast(part, a.dtype)
    return result


@lowers("_pdist_forward")
def _pairwise_distances(x: Tensor, p: float) -> Any:
    require(x.ndim == 2, "it takes a matrix")
    numbers = iota(len(x), x)
    return _distances(x, x, p)[numbers[:, None] < numbers]
