"""Reductions, scans and sorting."""

import math
from typing import Any

import framework_core as fc
from device_sdk.host import InvalidArgumentError, dtypes
from framework_core.array_api.manipulation import along
from framework_core.array_api.statistics import product, running_product
from framework_core.bridges.torch.ops.rules import axes_of, axis_of, floating, promoted
from framework_core.bridges.torch.ops.table import Function, lower_all, lowers
from framework_core.core.formula import widened
from framework_core.core.tensor import Tensor, op
from framework_core.lowering.basics import at_least_1d, cast, iota, working
from framework_core.lowering.checks import require
from framework_core.lowering.reductions import top_k


def _accumulated(x: Tensor, dtype: Any) -> Any:
    if dtype is None:
        dtype = dtypes.int64 if x.dtype in dtypes.BITS else x.dtype
    return cast(x, dtype)


def _reduced(reduce: Function, x: Tensor, dims: Any = None, keep: bool = False) -> Any:
    return reduce(x, axes=axes_of(x, dims), keepdims=bool(keep))


def _total(reduce: Function) -> Function:
    return lambda x, dims, keep, dtype: _reduced(reduce, _accumulated(x, dtype), dims, keep)


def _mean(x: Tensor, dims: Any, keep: bool, dtype: Any) -> Any:
    if dtype is None or dtype == x.dtype:
        return _reduced(op.mean, floating(x), dims, keep)
    return cast(_reduced(op.mean, floating(cast(x, working(dtype))), dims, keep), dtype)


def _truth(reduce: Function) -> Function:
    def lowered(x: Tensor, dims: Any = None, keep: bool = False) -> Any:
        truths = cast(x, dtypes.bool_)
        result = truths if dims == [] else _reduced(reduce, truths, dims, keep)
        return cast(result, x.dtype) if x.dtype == dtypes.UNSIGNED[0] else result

    return lowered


def _position(find: Function) -> Function:
    def lowered(x: Tensor, dim: int | None, keep: bool) -> Any:
        if dim is not None:
            axis_of(x, dim)
        return find(x, axis=dim if x.shape else None, keepdims=bool(keep))

    return lowered


def _extreme(reduce: Function, find: Function) -> Function:
    return lambda x, dim, keep: (_reduced(reduce, x, dim, keep), _position(find)(x, dim, keep))


def _variance(x: Tensor, dims: Any, correction: float | None, keep: bool) -> tuple[Any, Any]:
    """With the mean. Both are in the working dtype."""
    x, axes = widened(floating(x)), axes_of(x, dims)
    mean = op.mean(x, axes=axes, keepdims=True)
    centred = x - mean
    freedom = math.prod(x.shape[a] for a in axes) - (1 if correction is None else correction)
    variance = op.sum(centred * centred, axes=axes, keepdims=keep) / max(freedom, 0)
    return variance, fc.reshape(mean, variance.shape)


def _spread(*, root: bool, with_mean: bool) -> Function:
    def lowered(x: Tensor, *how: Any) -> Any:
        variance, mean = _variance(x, *how)
        spread = cast(op.sqrt(variance) if root else variance, x.dtype)
        return (spread, cast(mean, x.dtype)) if with_mean else spread

    return lowered


def _running_product(x: Tensor, axis: int, dtype: Any) -> Tensor:
    """The CPU accumulates float32 in float64, and so comes back from beyond the range."""
    return running_product(cast(x, dtype), axis=axis, recovers=dtype == dtypes.float32)


def _scan(scan: Function) -> Function:
    return lambda x, dim, dtype: fc.reshape(
        scan(at_least_1d(x), axis=axis_of(x, dim), dtype=_accumulated(x[None][:0], dtype).dtype),
        x.shape,
    )


_REDUCTIONS: dict[str, Function] = {
    "sum.dim_IntList": _total(op.sum),
    "prod.dim_int": _total(product),
    "mean.dim": _mean,
    "sum": lambda x, dtype: _total(op.sum)(x, None, False, dtype),
    "prod": lambda x, dtype: _total(product)(x, None, False, dtype),
    "mean": lambda x, dtype: _mean(x, None, False, dtype),
    "amax max": lambda x, *how: _reduced(op.max, x, *how),
    "amin min": lambda x, *how: _reduced(op.min, x, *how),
    "any any.dim any.dims": _truth(op.any),
    "all all.dim all.dims": _truth(op.all),
    "argmax": _position(fc.argmax),
    "argmin": _position(fc.argmin),
    "max.dim": _extreme(op.max, fc.argmax),
    "min.dim": _extreme(op.min, fc.argmin),
    "var.correction": _spread(root=False, with_mean=False),
    "std.correction": _spread(root=True, with_mean=False),
    "var_mean.correction": _spread(root=False, with_mean=True),
    "std_mean.correction": _spread(root=True, with_mean=True),
    "cumsum": _scan(fc.cumulative_sum),
    "cumprod": _scan(_running_product),
    "_local_scalar_dense": lambda x: x[(0,) * x.ndim].item(),
}
lower_all(_REDUCTIONS)


@lowers("equal")
def _equal(a: Tensor, b: Tensor) -> bool:
    dtype = promoted([at_least_1d(a), at_least_1d(b)])
    return a.shape == b.shape and bool(op.all(cast(a, dtype) == cast(b, dtype)))


@lowers("_assert_async _assert_async.msg")
def _assert(x: Tensor, message: str = "Expected a tensor with one nonzero value") -> None:
    if not x.item():
        raise RuntimeError(message)


def _ordered(x: Tensor, dim: int, descending: bool, count: int | None) -> tuple[Tensor, Tensor]:
    values, order = top_k(at_least_1d(x), count, dim, largest=bool(descending))
    return (values, order) if x.shape else (values[0], order[0])


lowers("sort")(lambda x, dim, descending: _ordered(x, dim, descending, None))
lowers("sort.stable")(lambda x, stable, dim, descending: _ordered(x, dim, descending, None))


@lowers("topk")
def _topk(x: Tensor, k: int, dim: int, largest: bool, in_order: bool) -> Any:
    if not (0 if x.shape else 1) <= k <= at_least_1d(x).shape[axis_of(x, dim)]:
        raise InvalidArgumentError("k is out of range")
    return _ordered(x, dim, largest, k)


@lowers("_logcumsumexp")
def _logcumsumexp(x: Tensor, dim: int) -> Any:
    """Each pass doubles the number of terms in an element."""
    axis, result, reach = axis_of(x, dim), widened(at_least_1d(floating(x))), 1
    while reach < result.shape[axis]:
        later, earlier = (along(result, axis, s) for s in (slice(reach, None), slice(-reach)))
        joined = op.logaddexp(later, earlier)
        result = fc.concat([along(result, axis, slice(reach)), joined], axis=axis)
        reach *= 2
    return fc.reshape(cast(result, x.dtype), x.shape)


@lowers("repeat_interleave.Tensor")
def _repeat_interleave(counts: Tensor, size: int | None) -> Any:
    require(counts.ndim == 1, "the counts must be 1-d")
    result = fc.repeat(iota(counts.size, counts), counts)
    require(size in (None, result.size), "output_size is not the sum of the counts")
    return cast(result, counts.dtype)
