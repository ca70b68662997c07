"""Arithmetic, comparisons and activations."""

import functools
import math
import operator
from typing import Any

import numpy as np

import framework_core as fc
from device_sdk.host import InvalidArgumentError, dtypes
from device_sdk.host.ops import Check
from framework_core.bridges.paddle.kernels.common import backward, number
from framework_core.bridges.paddle.kernels.table import Function, Outs, Table, lower_all, lowers
from framework_core.core.formula import sum_to
from framework_core.core.tensor import Tensor, op
from framework_core.lowering import activations
from framework_core.lowering.arithmetic import floor_divide
from framework_core.lowering.basics import cast
from framework_core.lowering.checks import guarded


def _same(names: str) -> dict[str, Function]:
    """The kernels that are catalogue ops of the same name."""
    return {name: getattr(op, name) for name in names.split()}


def _from_input(name: str) -> Function:
    return lambda x, g: backward(name, g, [x])


def _from_output(name: str) -> Function:
    return lambda out, g: backward(name, g, [out], out=out)


def _binary_grad(name: str) -> Function:
    return lambda x, y, g, *, outs: backward(name, g, [x, y], outs)


def _aligned_grad(name: str) -> Function:
    def lowered(x: Tensor, y: Tensor, g: Tensor, axis: int, *, outs: Outs) -> Any:
        if axis not in (-1, abs(x.ndim - y.ndim)):
            return "it broadcasts from an inner axis"
        return backward(name, g, [x, y], outs)

    return lowered


def _compared(function: Function) -> Function:
    """In `x.equal_(x)` Paddle relabels the second operand as bool. Its CPU kernel then raises."""
    return lambda x, y: function(x, y) if x.dtype == y.dtype else "its operands differ in dtype"


def _logical(function: Function) -> Function:
    return _compared(lambda x, y: function(cast(x, dtypes.bool_), cast(y, dtypes.bool_)))


def _dividing(divide: Function) -> Function:
    """The catalogue gives 0 for an integer that is divided by zero, and Paddle raises."""

    def lowered(x: Tensor, y: Tensor) -> Any:
        result = divide(x, y)
        return guarded(result, y != 0, Check.DIVISOR) if y.dtype in dtypes.INTEGERS else result

    return lowered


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
    return op.clip(x, low, high)


def _within(x: Tensor, low: float, high: float, g: Tensor) -> Any:
    return op.where((x > low) & (x < high), g, 0.0)


def _softplus(x: Tensor, beta: float, threshold: float) -> Any:
    return op.where(x * beta > threshold, x, op.log1p(op.exp(x * beta)) / beta)


def _gelu(approximate: bool) -> str:
    return "gelu_tanh" if approximate else "gelu"


_BY_INPUT = "sin cos asin acos atan sinh cosh asinh acosh atanh log log2 log10 log1p erf"
_BY_OUTPUT = "exp sqrt rsqrt tanh sigmoid"

_OF_FLOATS: Table = {
    **_same(f"{_BY_INPUT} {_BY_OUTPUT} tan expm1 floor ceil trunc divide atan2"),
    "abs_grad": _from_input("abs"),
    **{f"{x}_grad": _binary_grad(x) for x in ("maximum", "minimum")},
    "elementwise_pow": op.pow,
    "add_grad": _aligned_grad("add"),
    "subtract_grad": _aligned_grad("subtract"),
    "round": lambda x, decimals: "it rounds to decimals" if decimals else op.round(x),
    "floor_grad ceil_grad round_grad trunc_grad": lambda g: fc.zeros_like(g),
    "reciprocal": lambda x: 1.0 / x,
    "clip_grad": lambda x, g, low, high: backward("clip", g, [x, low, high]),
    "where_grad": lambda condition, x, y, g, *, outs: backward(
        "where", g, [condition, x, y], (False, *outs)
    )[1:],
    "gelu": lambda x, approximate: getattr(op, _gelu(approximate))(x),
    "relu": lambda x: op.where(x > 0, x, 0.0),  # Paddle makes 0 of NaN, and the catalogue does not
    "relu_grad": lambda out, g: activations.relu_grad(g, out),
    "relu6": lambda x: op.clip(x, 0.0, 6.0),
    "relu6_grad": lambda out, g: _within(out, 0, 6, g),
    "hardtanh": op.clip,
    "hardtanh_grad": lambda x, g, low, high: _within(x, low, high, g),
}
lower_all(_OF_FLOATS, dtypes.FLOATS)
_OF_FLOATS_WIDENED: Table = {
    **{f"{name}_grad": _from_input(name) for name in _BY_INPUT.split()},
    **{f"{name}_grad": _from_output(name) for name in _BY_OUTPUT.split()},
    **{f"{x}_grad": _binary_grad(x) for x in ("atan2", "remainder")},
    "elementwise_pow_grad": lambda x, y, g, *, outs: backward(
        "pow", g, [x, y], outs, out=None if outs[1] is False else x**y
    ),
    "pow_grad": lambda x, g, exponent: backward("pow", g, [x, exponent]),
    "multiply_grad": _aligned_grad("multiply"),
    "tan_grad": lambda x, g: backward("tan", g, [x], out=op.tan(x)),
    "expm1_grad": lambda out, g: g * (out + 1),
    "div_scale": lambda x, divisor: x / divisor,
    "reciprocal_grad": lambda out, g: -g * out * out,
    "square_grad": lambda x, g: g * x * 2,
    "gelu_grad": lambda x, g, approximate: backward(_gelu(approximate), g, [x]),
    "silu swish": activations.silu,
    "silu_grad": lambda x, out, g: activations.silu_grad(g, x),
    "swish_grad": lambda x, g: activations.silu_grad(g, x),
    "leaky_relu": activations.leaky_relu,
    "leaky_relu_grad": lambda x, g, slope: op.where(x < 0, g * slope, g),
    "hardsigmoid": activations.hard_sigmoid,
    "hardsigmoid_grad": lambda out, g, slope, offset: _within(out, 0, 1, g * slope),
    "hardswish": lambda x: x * op.clip(x + 3, 0.0, 6.0) / 6,
    "hardswish_grad": lambda x, g: op.where(x < 3, _within(x, -3, 3, g * (x / 3 + 0.5)), g),
    "elu": activations.elu,
    "elu_grad": lambda x, out, g, alpha: op.where(x > 0, g, g * (out + alpha)),
    "softplus": _softplus,
    "softplus_grad": lambda x, g, beta, limit: op.where(
        x * beta > limit, g, g * op.sigmoid(x * beta)
    ),
    "logsigmoid": lambda x: -op.logaddexp(-x, 0.0),
    "logsigmoid_grad": lambda x, g: g * op.sigmoid(-x),
}
lower_all(_OF_FLOATS_WIDENED, dtypes.FLOATS, wide=True)
_OF_NUMBERS_WIDENED: Table = {
    "scale": _scale,
    "add_n": lambda xs: functools.reduce(operator.add, xs),
    "increment": lambda x, step: x + number(step, x.dtype),
}
lower_all(_OF_NUMBERS_WIDENED, dtypes.REAL_NUMBERS, wide=True)
_OF_NUMBERS: Table = {
    **_same("add subtract multiply maximum minimum abs sign"),
    "remainder": _dividing(op.remainder),
    "floor_divide": _dividing(floor_divide),
    "square": lambda x: x * x,
    "clip": _clip,
    "isnan": fc.isnan,
    "isinf": fc.isinf,
    "isfinite": fc.isfinite,
}
lower_all(_OF_NUMBERS, dtypes.REAL_NUMBERS)
_OF_REALS: Table = {
    **{x: _compared(f) for x, f in _same("equal not_equal less_equal greater_equal").items()},
    "less_than": _compared(op.less),
    "greater_than": _compared(op.greater),
    "where": op.where,
    "logical_and": _logical(op.bitwise_and),
    "logical_or": _logical(op.bitwise_or),
    "logical_xor": _logical(op.bitwise_xor),
    "logical_not": lambda x: ~cast(x, dtypes.bool_),
    "masked_fill": lambda x, mask, value: op.where(mask, cast(value, x.dtype), x),
}
lower_all(_OF_REALS, dtypes.REAL)
lower_all(_same("bitwise_and bitwise_or bitwise_xor"), dtypes.BITS)
lowers("bitwise_not", dtypes.BITS)(op.bitwise_invert)


@lowers("pow", dtypes.REAL_NUMBERS, wide=True)
def _pow(x: Tensor, exponent: float) -> Any:
    if x.dtype in dtypes.INTEGERS:
        if exponent < 0 or exponent % 1:
            return "it raises integers to a negative or a fractional power"
        exponent = int(exponent)
    return x * x if exponent == 2 else x**exponent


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
    finite = (op.all(op.abs(x) < math.inf) for x in xs)
    return [x * inverse for x in xs], ~functools.reduce(operator.and_, finite)
