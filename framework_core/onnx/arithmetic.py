"""The ONNX operators that compute."""

import functools
import math
from collections.abc import Callable
from typing import Any

from device_sdk import UnsupportedError, dtypes
from device_sdk.layout import normalise_axis
from framework_core.onnx import reader
from framework_core.onnx.call import Call, Operator, Value, namespace

# Operators that are one catalogue op, and those that fold a binary op over their inputs.
_DIRECT = {
    "Abs": "abs", "Acos": "acos", "Asin": "asin", "Atan": "atan", "BitwiseNot": "bitwise_invert",
    "Ceil": "ceil", "Cos": "cos", "Erf": "erf", "Exp": "exp", "Floor": "floor", "IsNaN": "isnan",
    "Log": "log", "Neg": "negative", "Not": "bitwise_invert", "Relu": "relu", "Round": "round",
    "Sigmoid": "sigmoid", "Sign": "sign", "Sin": "sin", "Sqrt": "sqrt", "Tanh": "tanh",
    "Where": "where",
}  # fmt: skip
_FOLDED = {
    "Add": "add", "And": "bitwise_and", "BitwiseAnd": "bitwise_and", "BitwiseOr": "bitwise_or",
    "BitwiseXor": "bitwise_xor", "Equal": "equal", "Greater": "greater",
    "GreaterOrEqual": "greater_equal", "Less": "less", "LessOrEqual": "less_equal",
    "MatMul": "matmul", "Max": "maximum", "Min": "minimum", "Mul": "multiply", "Or": "bitwise_or",
    "Sub": "subtract", "Sum": "add", "Xor": "bitwise_xor",
}  # fmt: skip


def _direct(name: str) -> Callable[..., Any]:
    return lambda call, *inputs: call.op(name, *inputs)


def _folded(name: str) -> Callable[..., Any]:
    return lambda call, *inputs: functools.reduce(functools.partial(call.op, name), inputs)


def _div(call: Call, a: Value, b: Any) -> Any:
    if a.dtype not in dtypes.INTEGERS:
        return call.op("divide", a, b)
    # ONNX truncates, so an inexact negative quotient is one above the floor.
    floor = call.op("floor_divide", a, b)
    inexact = call.op("not_equal", call.op("remainder", a, b), 0)
    low = call.op("bitwise_and", inexact, call.op("less", floor, 0))
    return call.op("add", floor, call.cast(low, a.dtype))


def _pow(call: Call, base: Value, exponent: Value) -> Any:
    if base.dtype in dtypes.FLOATS and exponent.dtype in dtypes.INTEGERS:
        exponent = call.cast(exponent, base.dtype if base.dtype.itemsize > 2 else dtypes.float32)
    return call.cast(call.op("pow", base, exponent), base.dtype)


def _clip(call: Call, x: Value, low: Any = None, high: Any = None) -> Any:
    low = call.get("min") if low is None else low
    high = call.get("max") if high is None else high
    x = x if low is None else call.op("maximum", x, low)
    return x if high is None else call.op("minimum", x, high)


def _gemm(call: Call, a: Any, b: Any, c: Any = None) -> Any:
    y = call.op("matmul", a.mT if call.get("transA") else a, b.mT if call.get("transB") else b)
    alpha, beta = call.get("alpha", 1), call.get("beta", 1)
    y = y if alpha == 1 else call.op("multiply", y, alpha)
    if c is not None and beta != 0:
        y = call.op("add", y, c if beta == 1 else call.op("multiply", c, beta))
    return call.cast(y, a.dtype)


def _reduce(name: str) -> Callable[..., Any]:
    def run(call: Call, x: Value, axes: Value | None = None) -> Any:
        listed = call.ints(axes, "axes") or (() if call.get("noop_with_empty_axes") else None)
        keywords = {"axes": listed, "keepdims": bool(call.get("keepdims", 1))}
        if name in ("max", "min") and not x.size:
            raise UnsupportedError("the extreme of no elements is not supported")
        if name == "mean" and x.dtype in dtypes.INTEGERS:
            total = call.op("sum", x, **keywords)
            return _div(call, total, x.size // max(total.size, 1))
        return call.op(name, x, **keywords)

    return run


def _from_axis(x: Value, axis: int) -> Any:
    """With all axes from `axis` on merged into one."""
    axis = normalise_axis(axis, x.ndim)
    return namespace(x).reshape(x, (*x.shape[:axis], math.prod(x.shape[axis:])))


def _softmax(call: Call, x: Value, axis: int) -> Any:
    return call.op("softmax", x, axis=axis)


def _log_softmax(call: Call, x: Value, axis: int) -> Any:
    """ONNX wants a log probability near 0 to full relative precision, which the catalogue's op
    does not promise. So one maximum's term of 1 is kept out of the sum, for log1p."""
    if not x.size:
        return x
    over = {"axes": axis, "keepdims": True}
    wide = call.cast(x, dtypes.float32) if x.dtype in dtypes.HALVES else x
    shifted = call.op("subtract", wide, call.op("max", wide, **over))
    peaks = call.cast(call.op("equal", shifted, 0), wide.dtype)
    others = call.op("sum", call.op("subtract", call.op("exp", shifted), peaks), **over)
    ties = call.op("subtract", call.op("sum", peaks, **over), 1)
    logarithm = call.op("log1p", call.op("add", others, ties))
    return call.cast(call.op("subtract", shifted, logarithm), x.dtype)


def _along_axis(function: Callable[[Call, Value, int], Any]) -> Callable[..., Any]:
    def run(call: Call, x: Value) -> Any:
        if call.opset >= 13:
            return function(call, x, call.get("axis", -1))
        y = function(call, _from_axis(x, call.get("axis", 1)), -1)
        return namespace(y).reshape(y, x.shape)

    return run


def _layer_normalization(call: Call, x: Value, scale: Value, bias: Value | None = None) -> Any:
    rows, epsilon = _from_axis(x, call.get("axis", -1)), call.get("epsilon", 1e-5)
    if rows.shape == x.shape and all(t is None or t.ndim == 1 for t in (scale, bias)):
        y = call.op("layer_norm", x, scale, bias, epsilon=epsilon)
    else:
        y = call.op("layer_norm", rows, epsilon=epsilon)
        y = call.op("multiply", namespace(y).reshape(y, x.shape), scale)
        y = y if bias is None else call.op("add", y, bias)
    if call.output_count == 1:
        return y
    over = {"axes": tuple(range(rows.ndim - 1, x.ndim)), "keepdims": True}
    wide = call.cast(x, reader.dtype_of(call.get("stash_type", 1), "the statistics"))
    mean = call.op("mean", wide, **over)
    centred = call.op("subtract", wide, mean)
    variance = call.op("mean", call.op("multiply", centred, centred), **over)
    return y, mean, call.op("rsqrt", call.op("add", variance, epsilon))


def _gelu(call: Call, x: Value) -> Any:
    return call.op("gelu_tanh" if call.get("approximate") == "tanh" else "gelu", x)


OPERATORS: dict[str, Operator] = {
    **{kind: _direct(name) for kind, name in _DIRECT.items()},
    **{kind: _folded(name) for kind, name in _FOLDED.items()},
    **{f"Reduce{name.title()}": _reduce(name) for name in ("max", "mean", "min", "prod", "sum")},
    "Cast": lambda call, x: call.cast(x, reader.dtype_of(call.get("to"), "the result")),
    "CastLike": lambda call, x, like: call.cast(x, like.dtype),
    "Clip": _clip,
    "Div": _div,
    "Gelu": _gelu,
    "Gemm": _gemm,
    "LayerNormalization": _layer_normalization,
    "LogSoftmax": _along_axis(_log_softmax),
    "Pow": _pow,
    "Reciprocal": lambda call, x: call.op("divide", 1.0, x),
    "Softmax": _along_axis(_softmax),
}
