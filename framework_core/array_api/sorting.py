"""Sorting, searching and sets. Only the sort itself is a host op."""

from typing import NamedTuple

from device_sdk.host import InvalidArgumentError, dtypes, views
from device_sdk.host.arguments import one_of
from framework_core.array_api.conversion import astype
from framework_core.array_api.creation import empty, full, promoted, zeros
from framework_core.array_api.elementwise import imag, real
from framework_core.array_api.indexing import flat_nonzero
from framework_core.array_api.manipulation import concat, flip, reshape
from framework_core.array_api.statistics import diff
from framework_core.core.arguments import checked
from framework_core.core.tensor import Tensor, op

#: Up to this many candidates, `isin` compares with each of them instead of sorting.
_FEW = 32


class UniqueAll(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCounts(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


@checked
def argsort(
    x: Tensor, /, *, axis: int = -1, descending: bool = False, stable: bool = True
) -> Tensor:
    """Always stable. NaN counts as the largest value."""
    if not descending:
        return op.argsort(x, axis=axis)
    last = x.shape[views.normalize_axis(axis, x.ndim)] - 1
    return last - flip(op.argsort(flip(x, axis=axis), axis=axis), axis=axis)


@checked
def sort(x: Tensor, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Tensor:
    """NaN counts as the largest value."""
    if stable and x.dtype in dtypes.FLOATS:  # the order of equal values shows only in 0 and -0
        return op.gather(x, argsort(x, axis=axis, descending=descending), axis=axis)
    result = op.sort(x, axis=axis)
    return op.copy(flip(result, axis=axis)) if descending else result


def _sorts_before(a: Tensor, b: Tensor) -> Tensor:
    return ~(a >= b) & ~op.isnan(a) if a.dtype in dtypes.FLOATS else a < b


@checked
def searchsorted(
    x1: Tensor, x2: Tensor | float, /, *, side: str = "left", sorter: Tensor | None = None
) -> Tensor:
    """A binary search for all of `x2` at once, in log2(len(x1)) passes."""
    left = one_of(side, ("left", "right"), "side") == "left"
    if x1.ndim != 1 or getattr(sorter, "shape", x1.shape) != x1.shape:
        raise InvalidArgumentError("x1 must have one dimension, and sorter the same shape")
    table, values = promoted(x1 if sorter is None else op.take(x1, sorter), x2)
    found = zeros(values.shape, dtype=dtypes.int64, device=x1.device)
    remaining = table.size  # the answer lies in [found, found + remaining]
    while remaining:
        step = (remaining + 1) // 2
        probe = op.take(table, found + (step - 1))
        passed = _sorts_before(probe, values) if left else ~_sorts_before(values, probe)
        found = op.where(passed, found + step, found)
        remaining -= step
    return found


def _runs(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The flattened `x` in order, that order, and where each run of equal values starts."""
    flat = reshape(x, -1)
    if x.dtype in dtypes.COMPLEX:
        order = op.argsort(imag(flat))
        order = op.take(order, op.argsort(op.take(real(flat), order)))
    else:
        order = op.argsort(flat)
    ordered = op.take(flat, order)
    starts = full(x.size, True, device=x.device)
    op.not_equal(ordered[1:], ordered[:-1], out=starts[1:])
    return ordered, order, starts


def _run_numbers(order: Tensor, starts: Tensor) -> Tensor:
    """For each element, in the order before sorting, the number of its run."""
    numbers = op.cumsum(astype(starts, dtypes.int64)) - 1
    return op.scatter(empty(order.shape, dtype=dtypes.int64, device=order.device), order, numbers)


@checked
def unique_all(x: Tensor, /) -> UniqueAll:
    """The values ascend, and each NaN is a value of its own. It waits for their number."""
    ordered, order, starts = _runs(x)
    first = flat_nonzero(starts)
    inverse = reshape(_run_numbers(order, starts), x.shape)
    counts = diff(first, append=x.size)
    return UniqueAll(op.take(ordered, first), op.take(order, first), inverse, counts)


@checked
def unique_counts(x: Tensor, /) -> UniqueCounts:
    found = unique_all(x)
    return UniqueCounts(found.values, found.counts)


@checked
def unique_inverse(x: Tensor, /) -> UniqueInverse:
    found = unique_all(x)
    return UniqueInverse(found.values, found.inverse_indices)


@checked
def unique_values(x: Tensor, /) -> Tensor:
    ordered, _, starts = _runs(x)
    return ordered[starts]


@checked
def isin(x1: Tensor | complex, x2: Tensor | complex, /, *, invert: bool = False) -> Tensor:
    """Whether each element of `x1` equals any of `x2`."""
    values, candidates = promoted(x1, x2)
    flat, candidates = reshape(values, -1), reshape(candidates, -1)
    if candidates.size <= _FEW:
        found = op.any(candidates[:, None] == flat, axes=0)
    else:
        runs = _run_numbers(*_runs(concat([flat, candidates]))[1:])
        wanted = zeros(runs.size, dtype=dtypes.bool_, device=runs.device)
        found = op.take(op.scatter(wanted, runs[flat.size :], True), runs[: flat.size])
    return reshape(~found if invert else found, values.shape)
