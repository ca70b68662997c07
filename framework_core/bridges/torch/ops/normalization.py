"""Softmax and the norms."""

import math
from typing import Any

import framework_core as fc
from device_sdk.host import InvalidArgumentError, dtypes
from framework_core.bridges.torch.ops.table import (
    Declined,
    Function,
    axes_of,
    axis_of,
    cast,
    filled,
    floating,
    lifted,
    lower_all,
    lowers,
    wide,
)
from framework_core.core.tensor import Tensor, op


def _along(function: Function) -> Function:
    def lowered(x: Tensor, dim: int, to_float: bool = False) -> Any:
        given = lifted(wide(floating(x)) if to_float else floating(x))
        result = function(given, axis=axis_of(x, dim))
        return result if x.shape else result[0]

    return lowered


def _backward(formula: Function) -> Function:
    def lowered(g: Tensor, y: Tensor, dim: int, dtype: Any) -> Any:
        axes = axes_of(g, dim)
        return cast(formula(wide(g), wide(y), lambda x: op.sum(x, axes=axes, keepdims=True)), dtype)

    return lowered


lower_all(
    {
        "_softmax": _along(op.softmax),
        "_log_softmax": _along(op.log_softmax),
        "_softmax_backward_data": _backward(lambda g, y, total: y * (g - total(g * y))),
        "_log_softmax_backward_data": _backward(lambda g, y, total: g - op.exp(y) * total(g)),
    }
)


def _rows(x: Tensor, shape: list[int]) -> Tensor:
    """With the normalised axes as one."""
    if not shape or list(x.shape[-len(shape) :]) != shape:
        raise InvalidArgumentError("the normalised shape is not that of the last axes")
    return x if len(shape) == 1 else fc.reshape(x, (*x.shape[: -len(shape)], math.prod(shape)))


def _row_mean(x: Tensor) -> Tensor:
    return op.mean(x, axes=-1, keepdims=True)


@lowers("native_layer_norm")
def _layer_norm(x: Tensor, shape: list[int], weight: Any, bias: Any, epsilon: float) -> Any:
    if not x.size or any(p is not None and list(p.shape) != shape for p in (weight, bias)):
        raise InvalidArgumentError("it is empty, or a parameter has another shape")
    flat = _rows(floating(x), shape)
    factors = [None if p is None else _rows(p, shape) for p in (weight, bias)]
    result = cast(op.layer_norm(flat, *factors, epsilon=float(epsilon)), x.dtype)
    flat = wide(flat)
    mean = _row_mean(flat)
    centred = flat - mean
    inverse = op.rsqrt(_row_mean(centred * centred) + epsilon)
    kept = (*x.shape[: -len(shape)], *[1] * len(shape))
    return fc.reshape(result, x.shape), fc.reshape(mean, kept), fc.reshape(inverse, kept)


@lowers("native_layer_norm_backward")
def _layer_norm_backward(
    g: Tensor, x: Tensor, shape: list[int], mean: Tensor, inverse: Tensor, weight: Any, bias: Any,
    wanted: list[bool],
) -> Any:  # fmt: skip
    g, flat = wide(_rows(g, shape)), wide(_rows(x, shape))
    mean, inverse = (wide(fc.reshape(s, (*flat.shape[:-1], 1))) for s in (mean, inverse))
    normal = (flat - mean) * inverse
    of_x = None
    if wanted[0]:
        h = g if weight is None else g * wide(_rows(weight, shape))
        of_x = (h - _row_mean(h) - normal * _row_mean(h * normal)) * inverse
        of_x = fc.reshape(cast(of_x, x.dtype), x.shape)

    def total(terms: Tensor, like: Tensor) -> Tensor:
        return fc.reshape(cast(op.sum(terms, axes=tuple(range(g.ndim - 1))), like.dtype), shape)

    of_weight = total(g * normal, weight) if wanted[1] and weight is not None else None
    return of_x, of_weight, total(g, bias) if wanted[2] and bias is not None else None


@lowers("_native_batch_norm_legit_no_training")
def _batch_norm_of(
    x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, momentum: float, epsilon: float
) -> Any:
    result = op.batch_norm(floating(x), mean, variance, weight, bias, epsilon=float(epsilon))
    dtype = dtypes.float32 if mean.dtype != x.dtype else x.dtype
    return cast(result, x.dtype), filled(0, (0,), x, dtype), filled(0, (0,), x, dtype)


@lowers("native_batch_norm _native_batch_norm_legit")
def _batch_norm(
    x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *rest: float
) -> Any:
    if training:
        raise Declined("it is training")
    return _batch_norm_of(x, weight, bias, mean, variance, *rest)
