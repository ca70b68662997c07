"""Operators that work on each element by itself."""

import functools
import math
from typing import Any

from device_sdk.host import Layout, dtypes
from device_sdk.host.ops import Check
from framework_core.core.tensor import Tensor, op
from framework_core.lowering.activations import leaky_relu
from framework_core.lowering.arithmetic import clamp, fmod, truncated_divide
from framework_core.lowering.checks import require
from framework_core.onnx.context import Context, Lowering, Value

# Operators that are one catalogue op, and those that fold a binary op over their inputs.
_SAME_NAME = """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Expm1 Floor IsNaN Log
    Log1p Relu Round Sigmoid Sign Sin Sinh Sqrt Tan Tanh Where"""
_DIRECT = {kind: kind.lower() for kind in _SAME_NAME.split()}
_DIRECT |= {"BitwiseNot": "bitwise_invert", "Neg": "negative", "Not": "bitwise_invert"}
_FOLDED = {
    **{kind: kind.lower() for kind in ("Add", "Equal", "Greater", "Less")},
    **{kind: f"bitwise_{kind.lower()}" for kind in ("And", "Or", "Xor")},
    **{f"Bitwise{kind}": f"bitwise_{kind.lower()}" for kind in ("And", "Or", "Xor")},
    **{f"{kind}OrEqual": f"{kind.lower()}_equal" for kind in ("Greater", "Less")},
    "Max": "maximum",
    "Min": "minimum",
    "Mul": "multiply",
    "Sub": "subtract",
    "Sum": "add",
}


def _direct(name: str) -> Lowering:
    return lambda ctx, *inputs: ctx.op(name, *inputs)


def _folded(name: str) -> Lowering:
    return lambda ctx, *inputs: functools.reduce(functools.partial(ctx.op, name), inputs)


def _divisor(ctx: Context, a: Value, b: Value) -> Any:
    return ctx.checked(b, ctx.op("not_equal", b, 0), Check.DIVISOR) if a.size else b


def _divide(ctx: Context, a: Value, b: Value) -> Any:
    """Integers are truncated."""
    if a.dtype not in dtypes.INTEGERS:
        return ctx.op("divide", a, b)
    return truncated_divide(a, _divisor(ctx, a, b), ctx.op)


def _mod(ctx: Context, a: Value, b: Value) -> Any:
    b = _divisor(ctx, a, b) if a.dtype in dtypes.INTEGERS else b
    return fmod(a, b, ctx.op) if ctx["fmod"] else ctx.op("remainder", a, b)


def _pow(ctx: Context, base: Value, exponent: Value) -> Any:
    if base.dtype in dtypes.FLOATS and exponent.dtype in dtypes.INTEGERS:
        exponent = ctx.cast(exponent, base.dtype if base.dtype.itemsize > 2 else dtypes.float32)
    elif base.dtype in dtypes.INTEGERS and exponent.dtype in dtypes.FLOATS:
        exponent = ctx.cast(exponent, dtypes.float64)  # whatever the device's default is
    return ctx.cast(ctx.op("pow", base, exponent), base.dtype)


def _clip(ctx: Context, x: Value, low: Any = None, high: Any = None) -> Any:
    low = ctx.get("min") if low is None else low
    high = ctx.get("max") if high is None else high
    return clamp(x, low, high, ctx.op)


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
    "LeakyRelu": lambda ctx, x: leaky_relu(ctx.tensor(x), ctx["alpha"]),
    "Mean": _mean,
    "Mod": _mod,
    "PRelu": lambda ctx, x, slope: leaky_relu(ctx.tensor(x), ctx.tensor(slope)),
    "Pow": _pow,
    "Reciprocal": lambda ctx, x: ctx.op("divide", 1.0, x),
    "Shrink": _shrink,
    "Softplus": lambda ctx, x: ctx.op("logaddexp", x, 0.0),
}
