"""Reductions, scans and sorting."""

import math
from typing import Any

import framework_core as fc
from device_sdk.host import DType, InvalidArgumentError, dtypes
from framework_core.array_api.statistics import product
from framework_core.bridges.paddle.kernels.table import (
    Function,
    Ints,
    along,
    at_least_1d,
    backward,
    cast,
    filled,
    lower_all,
    lowers,
)
from framework_core.core.formula import reshaped
from framework_core.core.tensor import Tensor
from framework_core.core.tensor import ops as o


def _over(x: Tensor, axes: Ints, everything: bool = False) -> Ints:
    """No axes mean all."""
    if everything or not axes or not x.ndim:
        return tuple(range(x.ndim))
    return tuple(axis % x.ndim for axis in axes)


def _kept(y: Tensor, x: Tensor, over: Ints) -> Tensor:
    return reshaped(y, tuple(1 if axis in over else n for axis, n in enumerate(x.shape)))


def _reduce(op: Function, x: Tensor, axes: Ints, keep: bool, everything: bool = False) -> Any:
    return op(x, axes=_over(x, axes, everything), keepdims=keep)


def _of_nothing(x: Tensor, over: Ints, value: float) -> Any:
    """What Paddle gives for an empty tensor, where the catalogue has no element to choose."""
    return filled(x, value, tuple(1 if axis in over else n for axis, n in enumerate(x.shape)))


def _extreme(op: Function) -> Function:
    return lambda x, axes, keep: (
        _reduce(op, x, axes, keep) if x.size else _of_nothing(x, _over(x, axes), 0)
    )


def _sum(x: Tensor, axes: Ints, dtype: DType | None, keep: bool) -> Any:
    dtype = dtype or (dtypes.int64 if x.dtype in (dtypes.bool_, dtypes.int32) else x.dtype)
    return cast(_reduce(o.sum, cast(x, dtype), axes, keep), dtype)


def _grad(name: str, x: Tensor, out: Any, g: Tensor, axes: Ints, everything: bool) -> Any:
    return backward(name, g, [x], out=out, axes=_over(x, axes, everything))


def _shared_grad(name: str) -> Function:
    return lambda x, out, g, axes, keep, everything: (
        _grad(name, x, out, g, axes, everything) if x.size else filled(x)
    )


def _position(op: Function, loser: float) -> Function:
    def lowered(x: Tensor, axis: int, keep: bool, flatten: bool, dtype: DType | None) -> Any:
        if flatten or not x.ndim:
            x, axis = reshaped(x, (x.size,)), 0
        if x.dtype in dtypes.FLOATS:  # Paddle passes over NaN
            x = o.where(o.isnan(x), loser, x)
        return cast(op(x, axis=axis) if x.size else _of_nothing(x, _over(x, (axis,)), 0), dtype)

    return lowered


def _cumsum(x: Tensor, axis: int, flatten: bool, exclusive: bool, reverse: bool) -> Any:
    if flatten or not x.ndim:
        x, axis = reshaped(x, (x.size,)), 0
    order = along(axis, x.ndim, slice(None, None, -1 if reverse else 1))
    x = x[order]
    if exclusive:
        shifted = filled(x)
        shifted[along(axis, x.ndim, slice(1, None))] = x[along(axis, x.ndim, slice(None, -1))]
        x = shifted
    return cast(o.cumsum(x, axis=axis), x.dtype)[order]


@lowers("logsumexp", wide=True)
def _logsumexp(x: Tensor, axes: Ints, keep: bool, everything: bool) -> Any:
    if not x.size:
        return _of_nothing(x, _over(x, axes, everything), -math.inf)
    top = _reduce(o.max, x, axes, True, everything)
    top = o.where(o.abs(top) == math.inf, 0.0, top)
    return o.log(_reduce(o.sum, o.exp(x - top), axes, True, everything)) + top


@lowers("logsumexp_grad", wide=True)
def _logsumexp_grad(x: Tensor, out: Tensor, g: Tensor, axes: Ints, keep: bool, whole: bool) -> Any:
    over = _over(x, axes, whole)
    return _kept(g, x, over) * o.exp(x - _kept(out, x, over))


@lowers("p_norm", wide=True)
def _p_norm(x: Tensor, p: float, axis: int, epsilon: float, keep: bool, whole: bool) -> Any:
    if p not in (1, 2):
        return f"its order is {p}"
    total = _reduce(o.sum, o.abs(x) if p == 1 else x * x, (axis,), keep, whole)
    return total if p == 1 else o.sqrt(total)


@lowers("p_norm_grad", wide=True)
def _p_norm_grad(
    x: Tensor, out: Tensor, g: Tensor, p: float, axis: int, epsilon: float, keep: bool, whole: bool
) -> Any:
    if p not in (1, 2):
        return f"its order is {p}"
    g, out = (_kept(y, x, _over(x, (axis,), whole)) for y in (g, out))
    return g * (o.sign(x) if p == 1 else o.where(out == 0, 0.0, x / out))


def _sorted(x: Tensor, axis: int, descending: bool, count: int | None = None) -> Any:
    x = at_least_1d(x)
    order = fc.argsort(x, axis=axis, descending=descending)[along(axis, x.ndim, slice(count))]
    return o.gather(x, order, axis=axis), order


def _topk(x: Tensor, count: int, axis: int, largest: bool, ordered: bool) -> Any:
    extent = at_least_1d(x).shape[axis]
    if x.size and count > extent:
        raise InvalidArgumentError(f"topk: k is {count}, but the axis has {extent} elements")
    return _sorted(x, axis, largest, count)


def _unsorted(x: Tensor, order: Tensor, g: Tensor, axis: int) -> Any:
    return backward("gather", at_least_1d(g), [at_least_1d(x), at_least_1d(order)], axis=axis)


# fmt: off
lower_all(dtypes.REAL, {
    "sum": _sum,
    "any": lambda x, axes, keep: _reduce(o.any, cast(x, dtypes.bool_), axes, keep),
    "all": lambda x, axes, keep: _reduce(o.all, cast(x, dtypes.bool_), axes, keep),
})
lower_all(dtypes.REAL_NUMBERS, {
    "max amax": _extreme(o.max),
    "min amin": _extreme(o.min),
    "prod": lambda x, axes, keep, whole: cast(_reduce(product, x, axes, keep, whole), x.dtype),
    "argmax": _position(o.argmax, -math.inf),
    "argmin": _position(o.argmin, math.inf),
    "cumsum": _cumsum,
    "argsort": lambda x, axis, descending, stable: _sorted(x, axis, descending),
    "topk": _topk,
})
lower_all(dtypes.FLOATS, {
    "squared_l2_norm": lambda x: o.sum(x * x),
    "squared_l2_norm_grad": lambda x, g: x * (reshaped(g, ()) * 2),
}, wide=True)
lower_all(dtypes.FLOATS, {
    "mean": lambda x, axes, keep: _reduce(o.mean, x, axes, keep),
    "mean_all": lambda x: o.mean(x),
    "sum_grad": lambda x, g, axes, keep, whole: _grad("sum", x, None, g, axes, whole),
    "mean_grad": lambda x, g, axes, keep, whole: _grad("mean", x, None, g, axes, whole),
    "mean_all_grad": lambda x, g: _grad("mean", x, None, g, (), True),
    "prod_grad": _shared_grad("prod"),
    "max_grad amax_grad": _shared_grad("max"),
    "min_grad amin_grad": _shared_grad("min"),
    "cumsum_grad": lambda x, g, axis, flatten, exclusive, reverse: reshaped(
        _cumsum(g, axis, flatten, exclusive, not reverse), x.shape),
    "argsort_grad": lambda order, x, g, axis, descending, stable: _unsorted(x, order, g, axis),
    "topk_grad": lambda x, order, g, count, axis, largest, ordered: _unsorted(x, order, g, axis),
})
# fmt: on
