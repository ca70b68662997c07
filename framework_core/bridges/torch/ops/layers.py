"""Softmax, the norms, and the loss whose decomposition does not do what PyTorch's kernel does."""

from typing import Any

import framework_core as fc
from device_sdk.host import InvalidArgumentError, dtypes
from device_sdk.host.ops import Check
from framework_core.bridges.torch.ops.rules import axes_of, axis_of, floating, same_dtype
from framework_core.bridges.torch.ops.table import Declined, Function, lowers
from framework_core.core.formula import widened
from framework_core.core.tensor import Tensor, op
from framework_core.lowering.activations import log_softmax_grad, softmax_grad
from framework_core.lowering.basics import at_least_1d, cast, filled, like_operands, merged, working
from framework_core.lowering.checks import guarded, is_probability, require
from framework_core.lowering.losses import binary_cross_entropy
from framework_core.lowering.normalization import (
    inverse_rms,
    layer_norm,
    layer_norm_grad,
    layer_statistics,
    rms_norm,
    rms_norm_grad,
)

_MEAN, _SUM = 1, 2


def _along(function: Function) -> Function:
    def lowered(x: Tensor, dim: int, to_float: bool = False) -> Any:
        given = at_least_1d(widened(floating(x)) if to_float else floating(x))
        result = function(given, axis=axis_of(x, dim))
        return result if x.shape else result[0]

    return lowered


def _backward(formula: Function) -> Function:
    return lambda g, y, dim, dtype: cast(formula(widened(g), widened(y), axes_of(g, dim)), dtype)


lowers("_softmax")(_along(op.softmax))
lowers("_log_softmax")(_along(op.log_softmax))
lowers("_softmax_backward_data")(_backward(softmax_grad))
lowers("_log_softmax_backward_data")(_backward(log_softmax_grad))


def _first_axis(x: Tensor, shape: list[int]) -> int:
    fits = shape and list(x.shape[-len(shape) :]) == shape
    require(fits, "the normalised shape is not that of the last axes")
    return x.ndim - len(shape)


def _check_parameters(x: Tensor, *parameters: Tensor | None) -> None:
    fits = all(p is None or p.dtype in (x.dtype, working(x.dtype)) for p in parameters)
    require(fits, "a parameter has another dtype")


@lowers("native_layer_norm")
def _layer_norm(x: Tensor, shape: list[int], weight: Any, bias: Any, epsilon: float) -> Any:
    if 0 in shape or any(p is not None and list(p.shape) != shape for p in (weight, bias)):
        raise InvalidArgumentError("its rows are empty, or a parameter has another shape")
    _check_parameters(x, weight, bias)
    first, epsilon = _first_axis(floating(x), shape), float(epsilon)
    return layer_norm(x, first, weight, bias, epsilon), *layer_statistics(x, first, epsilon)


@lowers("native_layer_norm_backward")
def _layer_norm_backward(g: Tensor, x: Tensor, shape: list[int], *rest: Any) -> Any:
    *statistics, weight, bias, wanted = rest
    rows = [merged(y, _first_axis(y, shape)) for y in (g, x)]
    statistics = [fc.reshape(s, rows[1].shape[:-1]) for s in statistics]
    found = layer_norm_grad(rows[0], rows[1], weight, statistics, wanted)
    return like_operands(found, (x, weight, bias))


@lowers("_fused_rms_norm")
def _rms_norm(x: Tensor, shape: list[int], weight: Any, epsilon: float | None) -> Any:
    require(weight is None or list(weight.shape) == shape, "the weight has another shape")
    same_dtype(floating(x), weight)
    first = _first_axis(x, shape)
    epsilon = float(dtypes.finfo(working(x.dtype)).eps if epsilon is None else epsilon)
    return rms_norm(x, first, weight, epsilon), inverse_rms(x, first, epsilon)


@lowers("_fused_rms_norm_backward")
def _rms_norm_backward(g: Tensor, x: Tensor, shape: list[int], *rest: Any) -> Any:
    inverse, weight, wanted = rest
    rows = [merged(y, _first_axis(y, shape)) for y in (g, x)]
    return like_operands(rms_norm_grad(rows[0], rows[1], weight, inverse, wanted), (x, weight))


@lowers("_weight_norm_interface_backward")
def _weight_norm_backward(g: Tensor, v: Tensor, gain: Tensor, norms: Tensor, dim: int) -> Any:
    axes = tuple(axis for axis in range(v.ndim) if axis != axis_of(v, dim))
    g, wide, inverse = widened(g), widened(v), 1 / widened(norms)
    of_gain = op.sum(g * wide, axes=axes, keepdims=True) * inverse
    of_v = (g - wide * (of_gain * inverse)) * (widened(gain) * inverse)
    return like_operands((of_v, of_gain), (v, gain))


@lowers("_native_batch_norm_legit_no_training")
def _batch_norm_of(
    x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, momentum: float, epsilon: float
) -> Any:
    _check_parameters(x, weight, bias, mean, variance)
    result = op.batch_norm(floating(x), mean, variance, weight, bias, epsilon=float(epsilon))
    dtype = dtypes.float32 if mean.dtype != x.dtype else x.dtype
    return cast(result, x.dtype), filled(0, (0,), x, dtype), filled(0, (0,), x, dtype)


@lowers("native_batch_norm _native_batch_norm_legit")
def _batch_norm(
    x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *rest: float
) -> Any:
    require((mean is None) == (variance is None), "it has only one of the running statistics")
    if training:
        _check_parameters(x, weight, bias)
        raise Declined("it is training")
    return _batch_norm_of(x, weight, bias, mean, variance, *rest)


@lowers("binary_cross_entropy")
def _binary_cross_entropy(x: Tensor, target: Tensor, weight: Any, reduction: int) -> Any:
    same_dtype(floating(x), target)
    require(x.shape == target.shape, "the shapes differ")
    p, t = (
        guarded(widened(y), is_probability(y), check)
        for y, check in ((x, Check.BCE_INPUT), (target, Check.BCE_TARGET))
    )
    loss = binary_cross_entropy(p, t)
    if weight is not None:
        loss = loss * cast(weight, loss.dtype)
    if reduction in (_MEAN, _SUM):
        loss = op.mean(loss) if reduction == _MEAN else op.sum(loss)
    return cast(loss, x.dtype)
