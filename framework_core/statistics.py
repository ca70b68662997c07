"""Reductions, with the Array API's keywords and result dtypes."""

from collections.abc import Sequence
from typing import Any

from device_sdk import dtypes
from framework_core.creation import astype
from framework_core.manipulation import reshape
from framework_core.tensor import Tensor, ops

Axes = int | Sequence[int] | None


def _accumulated(x: Tensor, dtype: Any) -> Tensor:
    """The operand in the dtype of its sum: integers and bools widen to 64 bits."""
    if dtype is None and x.dtype in dtypes.BITS:
        dtype = dtypes.uint64 if x.dtype in dtypes.UNSIGNED else dtypes.int64
    return x if dtype is None else astype(x, dtype, copy=False)


def _reduce(op: Any, x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    result: Tensor = op(x, axes=axis, keepdims=keepdims)
    return result


def sum(x: Tensor, /, *, axis: Axes = None, dtype: Any = None, keepdims: bool = False) -> Tensor:
    return _reduce(ops.sum, _accumulated(x, dtype), axis, keepdims)


def prod(x: Tensor, /, *, axis: Axes = None, dtype: Any = None, keepdims: bool = False) -> Tensor:
    return _reduce(ops.prod, _accumulated(x, dtype), axis, keepdims)


def mean(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    x = astype(x, dtypes.float64) if x.dtype in dtypes.BITS else x
    return _reduce(ops.mean, x, axis, keepdims)


def max(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return _reduce(ops.max, x, axis, keepdims)


def min(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return _reduce(ops.min, x, axis, keepdims)


def any(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return _reduce(ops.any, x, axis, keepdims)


def all(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return _reduce(ops.all, x, axis, keepdims)


def _position(op: Any, x: Tensor, axis: int | None, keepdims: bool) -> Tensor:
    if axis is None:
        return reshape(op(reshape(x, -1)), (1,) * x.ndim if keepdims else ())
    result: Tensor = op(x, axis=axis, keepdims=keepdims)
    return result


def argmax(x: Tensor, /, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    return _position(ops.argmax, x, axis, keepdims)


def argmin(x: Tensor, /, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    return _position(ops.argmin, x, axis, keepdims)


def cumulative_sum(x: Tensor, /, *, axis: int | None = None, dtype: Any = None) -> Tensor:
    if axis is None:
        x, axis = reshape(x, -1), 0
    result: Tensor = ops.cumsum(_accumulated(x, dtype), axis=axis)
    return result
