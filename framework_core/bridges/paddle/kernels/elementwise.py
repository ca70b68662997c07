"""Arithmetic, comparisons and activations."""

import functools
import math
import operator
from typing import Any

import numpy as np

import framework_core as fc
from device_sdk.host import InvalidArgumentError, dtypes
from framework_core.bridges.paddle.kernels.checks import Refusal, checked
from framework_core.bridges.paddle.kernels.table import (
    Function,
    Outs,
    backward,
    cast,
    filled,
    lower_all,
    lowers,
    number,
)
from framework_core.core.formula import sum_to
from framework_core.core.tensor import Tensor
from framework_core.core.tensor import ops as o


def _same(names: str) -> dict[str, Function]:
    """The kernels that are catalogue ops of the same name."""
    return {name: getattr(o, name) for name in names.split()}


def _from_input(name: str) -> Function:
    return lambda x, g: backward(name, g, [x])


def _from_output(name: str) -> Function:
    return lambda out, g: backward(name, g, [out], out=out)


def _binary_grad(name: str) -> Function:
    return lambda x, y, g, *, outs: backward(name, g, [x, y], outs)


def _aligned_grad(name: str, x: Tensor, y: Tensor, g: Tensor, axis: int, outs: Outs) -> Any:
    if axis not in (-1, abs(x.ndim - y.ndim)):
        return "it broadcasts from an inner axis"
    return backward(name, g, [x, y], outs)


def _compared(op: Function) -> Function:
    """In `x.equal_(x)` Paddle relabels the second operand as bool. Its CPU kernel then raises."""
    return lambda x, y: op(x, y) if x.dtype == y.dtype else "its operands differ in dtype"


def _logical(op: Function) -> Function:
    return _compared(lambda x, y: op(cast(x, dtypes.bool_), cast(y, dtypes.bool_)))


def _remainder(x: Tensor, y: Tensor) -> Any:
    result = o.remainder(x, y)
    return checked(result, y != 0, Refusal.DIVISOR) if y.dtype in dtypes.INTEGERS else result


def _floor_divide(x: Tensor, y: Tensor) -> Any:
    """With an infinite operand Paddle follows Python, and the catalogue the array API."""
    result = o.floor_divide(x, y)
    if y.dtype in dtypes.INTEGERS:
        return checked(result, y != 0, Refusal.DIVISOR)
    result = o.where(fc.isinf(y) & (x * y < 0), -1.0, result)
    return o.where(fc.isinf(x) & (y != 0), math.nan, result)


def _scale(x: Tensor, scale: Any, bias: Any, bias_after: bool) -> Any:
    scale, bias = number(scale, x.dtype), number(bias, x.dtype)
    if bias == 0:
        return x * scale
    if scale == 1:
        return x + bias
    return x * scale + bias if bias_after else (x + bias) * scale


def _clip(x: Tensor, low: Any, high: Any) -> Any:
    if not low <= high:
        raise InvalidArgumentError(f"clip: max ({high}) is below min ({low}), or one is NaN")
    if x.dtype in dtypes.INTEGERS:  # a bound that was left out is far beyond the type's range
        limits = np.iinfo(x.dtype)
        low, high = (int(min(max(bound, limits.min), limits.max)) for bound in (low, high))
    return o.clip(x, low, high)


def _within(x: Tensor, low: float, high: float, g: Tensor) -> Any:
    return o.where((x > low) & (x < high), g, 0.0)


def _softplus(x: Tensor, beta: float, threshold: float) -> Any:
    return o.where(x * beta > threshold, x, o.log1p(o.exp(x * beta)) / beta)


def _silu_grad(x: Tensor, g: Tensor) -> Any:
    gate = o.sigmoid(x)
    return g * gate * (x * (1 - gate) + 1)


def _gelu(approximate: bool) -> str:
    return "gelu_tanh" if approximate else "gelu"


_BY_INPUT = "sin cos asin acos atan sinh cosh asinh acosh atanh log log2 log10 log1p erf"
_BY_OUTPUT = "exp sqrt rsqrt tanh sigmoid"

# fmt: off
lower_all(dtypes.FLOATS, {
    **_same(f"{_BY_INPUT} {_BY_OUTPUT} tan expm1 floor ceil trunc divide atan2"),
    "abs_grad": _from_input("abs"),
    **{f"{x}_grad": _binary_grad(x) for x in ("maximum", "minimum")},
    "elementwise_pow": o.pow,
    "add_grad": lambda x, y, g, axis, *, outs: _aligned_grad("add", x, y, g, axis, outs),
    "subtract_grad": lambda x, y, g, axis, *, outs: _aligned_grad("subtract", x, y, g, axis, outs),
    "round": lambda x, decimals: "it rounds to decimals" if decimals else o.round(x),
    "floor_grad ceil_grad round_grad trunc_grad": lambda g: filled(g),
    "reciprocal": lambda x: 1.0 / x,
    "clip_grad": lambda x, g, low, high: backward("clip", g, [x, low, high]),
    "where_grad": lambda condition, x, y, g, *, outs: backward(
        "where", g, [condition, x, y], (False, *outs))[1:],

    "gelu": lambda x, approximate: getattr(o, _gelu(approximate))(x),
    "relu": lambda x: o.where(x > 0, x, 0.0),  # Paddle makes 0 of NaN, and the catalogue does not
    "relu_grad": lambda out, g: backward("relu", g, [out], out=out),
    "relu6": lambda x: o.clip(x, 0.0, 6.0),
    "relu6_grad": lambda out, g: _within(out, 0, 6, g),
    "hardtanh": o.clip,
    "hardtanh_grad": lambda x, g, low, high: _within(x, low, high, g),
})
lower_all(dtypes.FLOATS, {
    **{f"{name}_grad": _from_input(name) for name in _BY_INPUT.split()},
    **{f"{name}_grad": _from_output(name) for name in _BY_OUTPUT.split()},
    **{f"{x}_grad": _binary_grad(x) for x in ("atan2", "remainder")},
    "elementwise_pow_grad": lambda x, y, g, *, outs: backward(
        "pow", g, [x, y], outs, out=None if outs[1] is False else x**y),
    "pow": lambda x, exponent: x * x if exponent == 2 else x**exponent,
    "pow_grad": lambda x, g, exponent: backward("pow", g, [x, exponent]),
    "multiply_grad": lambda x, y, g, axis, *, outs: _aligned_grad("multiply", x, y, g, axis, outs),
    "tan_grad": lambda x, g: backward("tan", g, [x], out=o.tan(x)),
    "expm1_grad": lambda out, g: g * (out + 1),
    "div_scale": lambda x, divisor: x / divisor,
    "reciprocal_grad": lambda out, g: -g * out * out,
    "square_grad": lambda x, g: g * x * 2,

    "gelu_grad": lambda x, g, approximate: backward(_gelu(approximate), g, [x]),
    "silu swish": lambda x: x * o.sigmoid(x),
    "silu_grad": lambda x, out, g: _silu_grad(x, g),
    "swish_grad": _silu_grad,
    "leaky_relu": lambda x, slope: o.where(x > 0, x, x * slope),
    "leaky_relu_grad": lambda x, g, slope: o.where(x < 0, g * slope, g),
    "hardsigmoid": lambda x, slope, offset: o.clip(x * slope + offset, 0.0, 1.0),
    "hardsigmoid_grad": lambda out, g, slope, offset: _within(out, 0, 1, g * slope),
    "hardswish": lambda x: x * o.clip(x + 3, 0.0, 6.0) / 6,
    "hardswish_grad": lambda x, g: o.where(x < 3, _within(x, -3, 3, g * (x / 3 + 0.5)), g),
    "elu": lambda x, alpha: o.where(x > 0, x, o.expm1(x) * alpha),
    "elu_grad": lambda x, out, g, alpha: o.where(x > 0, g, g * (out + alpha)),
    "softplus": _softplus,
    "softplus_grad": lambda x, g, beta, limit: o.where(
        x * beta > limit, g, g * o.sigmoid(x * beta)),
    "logsigmoid": lambda x: -o.logaddexp(-x, 0.0),
    "logsigmoid_grad": lambda x, g: g * o.sigmoid(-x),
}, wide=True)
lower_all(dtypes.REAL_NUMBERS, {
    "scale": _scale,
    "add_n": lambda xs: functools.reduce(operator.add, xs),
    "increment": lambda x, step: x + number(step, x.dtype),
}, wide=True)
lower_all(dtypes.REAL_NUMBERS, {
    **_same("add subtract multiply maximum minimum abs sign"),
    "remainder": _remainder,
    "floor_divide": _floor_divide,
    "square": lambda x: x * x,
    "clip": _clip,
    "isnan": fc.isnan,
    "isinf": fc.isinf,
    "isfinite": fc.isfinite,
})
lower_all(dtypes.REAL, {
    **{x: _compared(op) for x, op in _same("equal not_equal less_equal greater_equal").items()},
    "less_than": _compared(o.less),
    "greater_than": _compared(o.greater),
    "where": o.where,
    "logical_and": _logical(o.bitwise_and),
    "logical_or": _logical(o.bitwise_or),
    "logical_xor": _logical(o.bitwise_xor),
    "logical_not": lambda x: ~cast(x, dtypes.bool_),
    "masked_fill": lambda x, mask, value: o.where(mask, cast(value, x.dtype), x),
})
lower_all(dtypes.BITS, _same("bitwise_and bitwise_or bitwise_xor"))
lowers("bitwise_not", dtypes.BITS)(o.bitwise_invert)
# fmt: on


@lowers("divide_grad", wide=True)
def _divide_grad(x: Tensor, y: Tensor, out: Tensor, g: Tensor, axis: int, *, outs: Outs) -> Any:
    """From the result, since after an op in place that is what x holds."""
    if axis not in (-1, abs(x.ndim - y.ndim)):
        return "it broadcasts from an inner axis"
    share = g / y
    return [
        None if outs[0] is False else sum_to(share, x.shape),
        None if outs[1] is False else sum_to(-share * out, y.shape),
    ]


@lowers("masked_fill_grad")
def _masked_fill_grad(x: Tensor, mask: Tensor, value: Tensor, g: Tensor, *, outs: Outs) -> Any:
    return backward("where", g, [mask, value, x], (False, outs[1], outs[0]))[:0:-1]


@lowers("check_finite_and_unscale", wide=True)
def _check_finite_and_unscale(xs: tuple[Tensor, ...], scale: Tensor) -> Any:
    inverse = 1.0 / fc.reshape(scale, ())
    finite = (o.all(o.abs(x) < math.inf) for x in xs)
    return [x * inverse for x in xs], ~functools.reduce(operator.and_, finite)
