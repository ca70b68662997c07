"""Operators that work on each element by itself."""

import functools
import math
from typing import Any

from device_sdk.host import Layout, dtypes
from device_sdk.host.ops import Check
from framework_core.core.tensor import Tensor, op
from framework_core.onnx.context import Context, Lowering, Value, require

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
    return lambda ctx, *inputs: ctx.op(name, *inputs)


def _folded(name: str) -> Lowering:
    return lambda ctx, *inputs: functools.reduce(functools.partial(ctx.op, name), inputs)


def _floors_lower(ctx: Context, a: Value, remainder: Value) -> Any:
    """Where an integer quotient's floor is not its truncation."""
    signs_differ = ctx.op("not_equal", ctx.op("less", a, 0), ctx.op("less", remainder, 0))
    return ctx.op("bitwise_and", ctx.op("not_equal", remainder, 0), signs_differ)


def _divisor(ctx: Context, a: Value, b: Value) -> Any:
    return ctx.checked(b, ctx.op("not_equal", b, 0), Check.DIVISOR) if a.size else b


def _divide(ctx: Context, a: Value, b: Value) -> Any:
    """Integers are truncated."""
    if a.dtype not in dtypes.INTEGERS:
        return ctx.op("divide", a, b)
    b = _divisor(ctx, a, b)
    low = _floors_lower(ctx, a, ctx.op("remainder", a, b))
    return ctx.op("add", ctx.op("floor_divide", a, b), ctx.cast(low, a.dtype))


def _mod(ctx: Context, a: Value, b: Value) -> Any:
    b = _divisor(ctx, a, b) if a.dtype in dtypes.INTEGERS else b
    if not ctx["fmod"]:
        return ctx.op("remainder", a, b)
    if a.dtype in dtypes.INTEGERS:
        rest = ctx.op("remainder", a, b)
        return ctx.op("where", _floors_lower(ctx, a, rest), ctx.op("subtract", rest, b), rest)
    rest = ctx.op("remainder", ctx.op("abs", a), ctx.op("abs", b))
    return ctx.op("where", ctx.op("signbit", a), ctx.op("negative", rest), rest)


def _pow(ctx: Context, base: Value, exponent: Value) -> Any:
    if base.dtype in dtypes.FLOATS and exponent.dtype in dtypes.INTEGERS:
        exponent = ctx.cast(exponent, base.dtype if base.dtype.itemsize > 2 else dtypes.float32)
    elif base.dtype in dtypes.INTEGERS and exponent.dtype in dtypes.FLOATS:
        exponent = ctx.cast(exponent, dtypes.float64)  # whatever the device's default is
    return ctx.cast(ctx.op("pow", base, exponent), base.dtype)


def _clip(ctx: Context, x: Value, low: Any = None, high: Any = None) -> Any:
    low = ctx.get("min") if low is None else low
    high = ctx.get("max") if high is None else high
    if low is not None and high is not None:
        return ctx.op("clip", x, low, high)
    x = x if low is None else ctx.op("maximum", x, low)
    return x if high is None else ctx.op("minimum", x, high)


def _mean(ctx: Context, *inputs: Value) -> Any:
    return ctx.op("divide", _folded("add")(ctx, *inputs), float(len(inputs)))


def _shift(ctx: Context, x: Value, count: Value) -> Any:
    return ctx.op(f"bitwise_{ctx.choice('direction', 'LEFT', 'RIGHT').lower()}_shift", x, count)


def _is_inf(ctx: Context, x: Tensor) -> Tensor:
    # Nothing equals NaN.
    low = -math.inf if ctx["detect_negative"] else math.nan
    high = math.inf if ctx["detect_positive"] else math.nan
    return (x == low) | (x == high)


def _bit_cast(ctx: Context, x: Tensor) -> Tensor:
    dtype = ctx["to"]
    require(dtype.itemsize == x.dtype.itemsize, f"{x.dtype} and {dtype} differ in width")
    if dtypes.bool_ in (dtype, x.dtype):  # a bool must be 0 or 1
        return op.cast(x, dtype=dtype)
    return x._view(Layout(dtype, x.shape, x._layout.strides))


def _gelu(ctx: Context, x: Value) -> Any:
    return ctx.op("gelu_tanh" if ctx.choice("approximate", "none", "tanh") == "tanh" else "gelu", x)


def _shrink(ctx: Context, x: Tensor) -> Any:
    """The standard's function would truncate the threshold and the bias to an integer's type."""
    wide = ctx.cast(x, dtypes.float64) if x.dtype in dtypes.INTEGERS else ctx.widened(x)
    limit, bias = ctx["lambd"], ctx["bias"]
    y = op.where(wide < -limit, wide + bias, op.where(wide > limit, wide - bias, 0.0))
    return ctx.cast(y, x.dtype)


def _leaky(ctx: Context, x: Value, slope: Any) -> Any:
    return ctx.op("where", ctx.op("less", x, 0), ctx.op("multiply", x, slope), x)


LOWERINGS: dict[str, Lowering] = {
    **{kind: _direct(name) for kind, name in _DIRECT.items()},
    **{kind: _folded(name) for kind, name in _FOLDED.items()},
    "BitCast": _bit_cast,
    "BitShift": _shift,
    "Cast": lambda ctx, x: ctx.cast(x, ctx["to"]),
    "CastLike": lambda ctx, x, like: ctx.cast(x, like.dtype),
    "Clip": _clip,
    "Div": _divide,
    "Gelu": _gelu,
    "IsInf": _is_inf,
    "LeakyRelu": lambda ctx, x: _leaky(ctx, x, ctx["alpha"]),
    "Mean": _mean,
    "Mod": _mod,
    "PRelu": _leaky,
    "Pow": _pow,
    "Reciprocal": lambda ctx, x: ctx.op("divide", 1.0, x),
    "Shrink": _shrink,
    "Softplus": lambda ctx, x: ctx.op("logaddexp", x, 0.0),
}
