"""Reductions, scans and sorting."""

import math
from typing import Any

import framework_core as fc
from device_sdk.host import DType, InvalidArgumentError, dtypes
from framework_core.array_api.statistics import product
from framework_core.bridges.paddle.kernels.common import Ints, backward
from framework_core.bridges.paddle.kernels.table import Function, Table, lower_all, lowers
from framework_core.core.formula import reshaped
from framework_core.core.tensor import Tensor, op
from framework_core.lowering.basics import at_least_1d, cast, filled, merged
from framework_core.lowering.reductions import log_sum_exp, scanned, top_k


def _over(x: Tensor, axes: Ints, everything: bool = False) -> Ints:
    """No axes mean all."""
    if everything or not axes or not x.ndim:
        return tuple(range(x.ndim))
    return tuple(axis % x.ndim for axis in axes)


def _kept_shape(x: Tensor, axes: Ints, everything: bool = False) -> Ints:
    over = _over(x, axes, everything)
    return tuple(1 if axis in over else n for axis, n in enumerate(x.shape))


def _of_nothing(x: Tensor, axes: Ints) -> Any:
    """What Paddle gives for an empty tensor, where the catalogue has no element to choose."""
    return filled(0, _kept_shape(x, axes), x)


def _reduce(function: Function, x: Tensor, axes: Ints, keep: bool, everything: bool = False) -> Any:
    return function(x, axes=_over(x, axes, everything), keepdims=keep)


def _extreme(function: Function) -> Function:
    return lambda x, axes, keep: (
        _reduce(function, x, axes, keep) if x.size else _of_nothing(x, axes)
    )


def _sum(x: Tensor, axes: Ints, dtype: DType | None, keep: bool) -> Any:
    dtype = dtype or (dtypes.int64 if x.dtype in (dtypes.bool_, dtypes.int32) else x.dtype)
    return cast(_reduce(op.sum, cast(x, dtype), axes, keep), dtype)


def _grad(name: str, x: Tensor, out: Any, g: Tensor, axes: Ints, everything: bool) -> Any:
    return backward(name, g, [x], out=out, axes=_over(x, axes, everything))


def _shared_grad(name: str) -> Function:
    return lambda x, out, g, axes, keep, everything: (
        _grad(name, x, out, g, axes, everything) if x.size else fc.zeros_like(x)
    )


def _position(function: Function, loser: float) -> Function:
    def lowered(x: Tensor, axis: int, keep: bool, flatten: bool, dtype: DType | None) -> Any:
        if flatten or not x.ndim:
            x, axis = merged(x), 0
        if x.dtype in dtypes.FLOATS:  # Paddle passes over NaN
            x = op.where(op.isnan(x), loser, x)
        return cast(function(x, axis=axis) if x.size else _of_nothing(x, (axis,)), dtype)

    return lowered


def _cumsum(x: Tensor, axis: int, flatten: bool, exclusive: bool, reverse: bool) -> Any:
    if flatten or not x.ndim:
        x, axis = merged(x), 0
    return scanned(fc.cumulative_sum, x, axis, exclusive=exclusive, reverse=reverse)


@lowers("logsumexp", wide=True)
def _logsumexp(x: Tensor, axes: Ints, keep: bool, everything: bool) -> Any:
    return _reduce(log_sum_exp, x, axes, True, everything)


@lowers("logsumexp_grad", wide=True)
def _logsumexp_grad(x: Tensor, out: Tensor, g: Tensor, axes: Ints, keep: bool, whole: bool) -> Any:
    kept = _kept_shape(x, axes, whole)
    return reshaped(g, kept) * op.exp(x - reshaped(out, kept))


@lowers("p_norm", wide=True)
def _p_norm(x: Tensor, p: float, axis: int, epsilon: float, keep: bool, whole: bool) -> Any:
    if p not in (1, 2):
        return f"its order is {p}"
    total = _reduce(op.sum, op.abs(x) if p == 1 else x * x, (axis,), keep, whole)
    return total if p == 1 else op.sqrt(total)


@lowers("p_norm_grad", wide=True)
def _p_norm_grad(
    x: Tensor, out: Tensor, g: Tensor, p: float, axis: int, epsilon: float, keep: bool, whole: bool
) -> Any:
    if p not in (1, 2):
        return f"its order is {p}"
    g, out = (reshaped(y, _kept_shape(x, (axis,), whole)) for y in (g, out))
    return g * (op.sign(x) if p == 1 else op.where(out == 0, 0.0, x / out))


def _topk(x: Tensor, count: int, axis: int, largest: bool, ordered: bool) -> Any:
    extent = at_least_1d(x).shape[axis]
    if x.size and count > extent:
        raise InvalidArgumentError(f"topk: k is {count}, but the axis has {extent} elements")
    return top_k(at_least_1d(x), count, axis, largest=largest)


def _unsorted(x: Tensor, order: Tensor, g: Tensor, axis: int) -> Any:
    return backward("gather", at_least_1d(g), [at_least_1d(x), at_least_1d(order)], axis=axis)


_OF_REALS: Table = {
    "sum": _sum,
    "any": lambda x, axes, keep: _reduce(op.any, cast(x, dtypes.bool_), axes, keep),
    "all": lambda x, axes, keep: _reduce(op.all, cast(x, dtypes.bool_), axes, keep),
}
lower_all(_OF_REALS, dtypes.REAL)
_OF_NUMBERS: Table = {
    "max amax": _extreme(op.max),
    "min amin": _extreme(op.min),
    "prod": lambda x, axes, keep, whole: cast(_reduce(product, x, axes, keep, whole), x.dtype),
    "argmax": _position(op.argmax, -math.inf),
    "argmin": _position(op.argmin, math.inf),
    "cumsum": _cumsum,
    "argsort": lambda x, axis, descending, stable: top_k(
        at_least_1d(x), None, axis, largest=descending
    ),
    "topk": _topk,
}
lower_all(_OF_NUMBERS, dtypes.REAL_NUMBERS)
lowers("squared_l2_norm", wide=True)(lambda x: op.sum(x * x))
lowers("squared_l2_norm_grad", wide=True)(lambda x, g: x * (reshaped(g, ()) * 2))
_OF_FLOATS: Table = {
    "mean": lambda x, axes, keep: _reduce(op.mean, x, axes, keep),
    "mean_all": lambda x: op.mean(x),
    "sum_grad": lambda x, g, axes, keep, whole: _grad("sum", x, None, g, axes, whole),
    "mean_grad": lambda x, g, axes, keep, whole: _grad("mean", x, None, g, axes, whole),
    "mean_all_grad": lambda x, g: _grad("mean", x, None, g, (), True),
    "prod_grad": _shared_grad("prod"),
    "max_grad amax_grad": _shared_grad("max"),
    "min_grad amin_grad": _shared_grad("min"),
    "cumsum_grad": lambda x, g, axis, flatten, exclusive, reverse: reshaped(
        _cumsum(g, axis, flatten, exclusive, not reverse), x.shape
    ),
    "argsort_grad": lambda order, x, g, axis, descending, stable: _unsorted(x, order, g, axis),
    "topk_grad": lambda x, order, g, count, axis, largest, ordered: _unsorted(x, order, g, axis),
}
lower_all(_OF_FLOATS, dtypes.FLOATS)
