"""Operators that work on each element by itself."""

import functools
import math
from typing import Any

from device_sdk.host import Layout, dtypes
from device_sdk.host.ops import Check
from framework_core.core.tensor import Tensor, op
from framework_core.onnx.context import Call, Lowering, Value, require

# Operators that are one catalogue op, and those that fold a binary op over their inputs.
_DIRECT = {
    "Abs": "abs", "Acos": "acos", "Acosh": "acosh", "Asin": "asin", "Asinh": "asinh",
    "Atan": "atan", "Atanh": "atanh", "BitwiseNot": "bitwise_invert", "Ceil": "ceil", "Cos": "cos",
    "Cosh": "cosh", "Erf": "erf", "Exp": "exp", "Expm1": "expm1", "Floor": "floor",
    "IsNaN": "isnan", "Log": "log", "Log1p": "log1p", "Neg": "negative", "Not": "bitwise_invert",
    "Relu": "relu", "Round": "round", "Sigmoid": "sigmoid", "Sign": "sign", "Sin": "sin",
    "Sinh": "sinh", "Sqrt": "sqrt", "Tan": "tan", "Tanh": "tanh", "Where": "where",
}  # fmt: skip
_FOLDED = {
    "Add": "add", "And": "bitwise_and", "BitwiseAnd": "bitwise_and", "BitwiseOr": "bitwise_or",
    "BitwiseXor": "bitwise_xor", "Equal": "equal", "Greater": "greater",
    "GreaterOrEqual": "greater_equal", "Less": "less", "LessOrEqual": "less_equal",
    "Max": "maximum", "Min": "minimum", "Mul": "multiply", "Or": "bitwise_or", "Sub": "subtract",
    "Sum": "add", "Xor": "bitwise_xor",
}  # fmt: skip


def _direct(name: str) -> Lowering:
    return lambda call, *inputs: call.op(name, *inputs)


def _folded(name: str) -> Lowering:
    return lambda call, *inputs: functools.reduce(functools.partial(call.op, name), inputs)


def _floors_lower(call: Call, a: Value, remainder: Value) -> Any:
    """Where an integer quotient's floor is not its truncation."""
    signs_differ = call.op("not_equal", call.op("less", a, 0), call.op("less", remainder, 0))
    return call.op("bitwise_and", call.op("not_equal", remainder, 0), signs_differ)


def _divisor(call: Call, a: Value, b: Value) -> Any:
    return call.checked(b, call.op("not_equal", b, 0), Check.DIVISOR) if a.size else b


def _divide(call: Call, a: Value, b: Value) -> Any:
    """Integers are truncated."""
    if a.dtype not in dtypes.INTEGERS:
        return call.op("divide", a, b)
    b = _divisor(call, a, b)
    low = _floors_lower(call, a, call.op("remainder", a, b))
    return call.op("add", call.op("floor_divide", a, b), call.cast(low, a.dtype))


def _mod(call: Call, a: Value, b: Value) -> Any:
    b = _divisor(call, a, b) if a.dtype in dtypes.INTEGERS else b
    if not call["fmod"]:
        return call.op("remainder", a, b)
    if a.dtype in dtypes.INTEGERS:
        rest = call.op("remainder", a, b)
        return call.op("where", _floors_lower(call, a, rest), call.op("subtract", rest, b), rest)
    rest = call.op("remainder", call.op("abs", a), call.op("abs", b))
    return call.op("where", call.op("signbit", a), call.op("negative", rest), rest)


def _pow(call: Call, base: Value, exponent: Value) -> Any:
    if base.dtype in dtypes.FLOATS and exponent.dtype in dtypes.INTEGERS:
        exponent = call.cast(exponent, base.dtype if base.dtype.itemsize > 2 else dtypes.float32)
    elif base.dtype in dtypes.INTEGERS and exponent.dtype in dtypes.FLOATS:
        exponent = call.cast(exponent, dtypes.float64)  # whatever the device's default is
    return call.cast(call.op("pow", base, exponent), base.dtype)


def _clip(call: Call, x: Value, low: Any = None, high: Any = None) -> Any:
    low = call.get("min") if low is None else low
    high = call.get("max") if high is None else high
    if low is not None and high is not None:
        return call.op("clip", x, low, high)
    x = x if low is None else call.op("maximum", x, low)
    return x if high is None else call.op("minimum", x, high)


def _mean(call: Call, *inputs: Value) -> Any:
    return call.op("divide", _folded("add")(call, *inputs), float(len(inputs)))


def _shift(call: Call, x: Value, count: Value) -> Any:
    return call.op(f"bitwise_{call.choice('direction', 'LEFT', 'RIGHT').lower()}_shift", x, count)


def _is_inf(call: Call, x: Tensor) -> Tensor:
    # Nothing equals NaN.
    low = -math.inf if call["detect_negative"] else math.nan
    high = math.inf if call["detect_positive"] else math.nan
    return (x == low) | (x == high)


def _bit_cast(call: Call, x: Tensor) -> Tensor:
    dtype = call["to"]
    require(dtype.itemsize == x.dtype.itemsize, f"{x.dtype} and {dtype} differ in width")
    if dtypes.bool_ in (dtype, x.dtype):  # a bool must be 0 or 1
        return op.cast(x, dtype=dtype)
    return x._view(Layout(dtype, x.shape, x._layout.strides))


def _gelu(call: Call, x: Value) -> Any:
    return call.op(
        "gelu_tanh" if call.choice("approximate", "none", "tanh") == "tanh" else "gelu", x
    )


def _shrink(call: Call, x: Tensor) -> Any:
    """The standard's function would truncate the threshold and the bias to an integer's type."""
    wide = call.cast(x, dtypes.float64) if x.dtype in dtypes.INTEGERS else call.widened(x)
    limit, bias = call["lambd"], call["bias"]
    y = op.where(wide < -limit, wide + bias, op.where(wide > limit, wide - bias, 0.0))
    return call.cast(y, x.dtype)


def _leaky(call: Call, x: Value, slope: Any) -> Any:
    return call.op("where", call.op("less", x, 0), call.op("multiply", x, slope), x)


LOWERINGS: dict[str, Lowering] = {
    **{kind: _direct(name) for kind, name in _DIRECT.items()},
    **{kind: _folded(name) for kind, name in _FOLDED.items()},
    "BitCast": _bit_cast,
    "BitShift": _shift,
    "Cast": lambda call, x: call.cast(x, call["to"]),
    "CastLike": lambda call, x, like: call.cast(x, like.dtype),
    "Clip": _clip,
    "Div": _divide,
    "Gelu": _gelu,
    "IsInf": _is_inf,
    "LeakyRelu": lambda call, x: _leaky(call, x, call["alpha"]),
    "Mean": _mean,
    "Mod": _mod,
    "PRelu": _leaky,
    "Pow": _pow,
    "Reciprocal": lambda call, x: call.op("divide", 1.0, x),
    "Shrink": _shrink,
    "Softplus": lambda call, x: call.op("logaddexp", x, 0.0),
}
