"""Elementwise ops. Operands are promoted to one dtype and broadcast to the output's shape."""

import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from device_sdk import dtypes
from device_sdk import layout as views
from device_sdk._native import Layout, apply_erf
from device_sdk.dtypes import (
    BITS,
    FLOATS,
    INEXACT,
    INTEGERS,
    NUMBERS,
    REAL,
    REAL_NUMBERS,
    DType,
    HostArray,
)
from device_sdk.errors import DTypeError
from device_sdk.ops import rules
from device_sdk.ops.bounds import EXACT, EXACT_BUT_FOR_ZEROS, MOVED, Bound, Precision, underflow
from device_sdk.ops.definition import Input, OpDef, Operand, Signature
from device_sdk.ops.sampling import Draw, Sample


def _same(dtype: DType) -> DType:
    return dtype


def _truth(dtype: DType) -> DType:
    return dtypes.bool_


def _real_part(dtype: DType) -> DType:
    return np.dtype(dtypes.finfo(dtype).dtype) if dtype in dtypes.COMPLEX else dtype


def _op(
    name: str, operands: str, allowed: tuple[DType, ...], reference: Callable[..., Any], doc: str,
    bound: Bound = EXACT, decomposition: Callable[..., Any] | None = None, *,
    result: Callable[[DType], DType] = _same, host: bool = False,
) -> OpDef:  # fmt: skip
    names = operands.split()

    def rule(*given: Operand) -> Signature:
        dtype = rules.common_dtype(given, allowed)
        if name == "divide" and rules.common_dtype(given, dtypes.ALL) in BITS:
            dtype = dtypes.float64  # as in NumPy, however narrow the integers
        shape = views.broadcast_shapes(*map(rules.shape_of, given))
        inputs = [rules.view(x, dtype, shape) for x in given]
        return Signature(inputs, [Layout(result(dtype), shape)])

    def sample(draw: Draw, dtype: DType) -> Sample:
        shape = draw.shape()
        arrays = [draw.array(shape, dtype) for _ in names]
        if len(arrays) == 2 and draw.values != "plain":  # ties are too rare by chance
            arrays[1] = np.where(draw.rng.random(shape) < 0.1, *arrays)
        return Sample(arrays)

    kind: Literal["primitive", "composite", "host"]
    kind = "host" if host else "composite" if decomposition else "primitive"
    inputs = tuple(Input(operand, scalar=len(names) > 1, in_place=True) for operand in names)
    return OpDef(name, kind, doc, inputs, allowed, rule, reference, sample, bound, decomposition)


def _erf(x: HostArray, complement: bool = False) -> HostArray:
    values = np.array(x, np.float64, order="C")
    apply_erf(values.reshape(-1), complement)
    return values


def _power(a: HostArray, b: HostArray) -> Any:
    if a.dtype.kind in "fc":
        # NumPy takes a square root where the exponent is one broadcast 0.5, which differs at -0
        # and at minus infinity. Appending makes both operands dense, and longer than one.
        return np.power(np.append(a, 1), np.append(b, 1))[:-1].reshape(a.shape)
    negative = b < 0
    powers = np.power(a, np.where(negative, b & 1, b))
    return np.where(negative & (np.abs(a) != 1), 0, powers)


def _floor_divide(a: HostArray, b: HostArray) -> Any:
    """At infinities the Array API prefers floor(a / b) to Python's answer, which NumPy gives."""
    return np.where(np.isinf(a) | np.isinf(b), a / b, a // b) if a.dtype.kind == "f" else a // b


def _expm1(x: HostArray) -> Any:
    """NumPy's formula for complex numbers turns the standard's special cases into NaN."""
    return np.where(np.isfinite(x) & (x.real < 700), np.expm1(x), np.exp(x) - 1)


def _complex_error(p: Precision, result: HostArray, *inputs: HostArray) -> Any:
    """Complex functions are built from several real ones, whose errors the arguments amplify."""
    if inputs[0].dtype.kind != "c":
        return 0.0
    reach = 1 + sum(np.abs(x) for x in inputs)
    return 8 * p.compute * (1 + np.abs(result)) ** 2 * reach


def _ulps(count: float) -> Bound:
    return Bound(count, _complex_error)


def sigmoid(x: HostArray) -> Any:
    return np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x)))


def gelu(x: HostArray) -> Any:
    return x / 2 * _erf(-x / math.sqrt(2), complement=True)


def gelu_tanh(x: HostArray) -> Any:
    return x * sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))


def _gelu_tanh_parts(o: Any, x: Any) -> Any:
    polynomial = o.add(o.multiply(o.multiply(x, x), 0.044715), 1.0)
    inner = o.multiply(o.multiply(x, math.sqrt(2 / math.pi)), polynomial)
    return o.multiply(o.multiply(x, 0.5), o.add(o.tanh(inner), 1.0))


def _sign_parts(o: Any, x: Any) -> Any:
    positive = o.where(o.less(0, x), 1, x)
    return positive if x.dtype in dtypes.UNSIGNED else o.where(o.less(x, 0), -1, positive)


def _all_ones(dtype: DType) -> int:
    return True if dtype == dtypes.bool_ else -1 if dtype.kind == "i" else int(np.iinfo(dtype).max)


def _where_rule(condition: Operand, a: Operand, b: Operand) -> Signature:
    if not isinstance(condition, Layout) or condition.dtype != dtypes.bool_:
        raise DTypeError("the condition must be a bool tensor")
    dtype = rules.common_dtype((a, b), dtypes.ALL)
    shape = views.broadcast_shapes(*map(rules.shape_of, (condition, a, b)))
    inputs = [views.broadcast_to(condition, shape), *(rules.view(x, dtype, shape) for x in (a, b))]
    return Signature(inputs, [Layout(dtype, shape)])


def _where_sample(draw: Draw, dtype: DType) -> Sample:
    shape = draw.shape()
    return Sample([draw.array(shape, d) for d in (dtypes.bool_, dtype, dtype)])


_ROUNDED = Bound(0, _complex_error)
_GELU = Bound(4, lambda p, y, x: 12 * p.compute * np.abs(x), "12 eps |x|", signed_zeros=False)
_SIGMOID = Bound(8, lambda p, y, x: underflow(p), "the smallest normal", signed_zeros=False)
_WRAPS = " Integers wrap."
_NAN = " NaN propagates. Of two zeros, either may be chosen."

# The ULP bounds are those that OpenCL's full profile demands of its built-in functions.
# fmt: off
OPS = (
    _op("negative", "x", NUMBERS, np.negative, "-x." + _WRAPS),
    _op("abs", "x", NUMBERS, np.abs, "|x|." + _WRAPS, _ROUNDED, result=_real_part),
    _op("exp", "x", INEXACT, np.exp, "e to the x.", _ulps(3)),
    _op("expm1", "x", INEXACT, _expm1, "exp(x) - 1, accurate near 0.", _ulps(3)),
    _op("log", "x", INEXACT, np.log, "The natural logarithm. NaN below 0.", _ulps(3)),
    _op("log1p", "x", INEXACT, np.log1p, "log(1 + x), accurate near 0.", _ulps(2)),
    _op("sqrt", "x", INEXACT, np.sqrt, "The square root. NaN below 0.", _ulps(3)),
    _op("sin", "x", INEXACT, np.sin, "The sine, over the whole range.", _ulps(4)),
    _op("cos", "x", INEXACT, np.cos, "The cosine, over the whole range.", _ulps(4)),
    _op("tanh", "x", INEXACT, np.tanh, "The hyperbolic tangent.", _ulps(5)),
    _op("erf", "x", FLOATS, _erf, "The error function.", Bound(16)),
    _op("floor", "x", FLOATS, np.floor, "Rounds towards minus infinity."),
    _op("round", "x", FLOATS, np.rint, "Rounds to the nearest whole number, ties to even."),
    _op("add", "a b", NUMBERS, np.add, "a + b." + _WRAPS),
    _op("subtract", "a b", NUMBERS, np.subtract, "a - b." + _WRAPS),
    _op("multiply", "a b", NUMBERS, np.multiply, "a * b." + _WRAPS, _ROUNDED),
    _op("divide", "a b", INEXACT, np.divide, "a / b.", _ulps(2.5)),
    _op("floor_divide", "a b", REAL_NUMBERS, _floor_divide,
        "Python's a // b. An integer divided by 0 is 0, and the lowest divided by -1 wraps. For "
        "floats it is a / b where b is 0 or an operand is infinite, else (a - remainder(a, b)) / b "
        "rounded to a whole number, with the sign of a / b.", Bound(4)),
    _op("remainder", "a b", REAL_NUMBERS, np.remainder,
        "Python's a % b, with the sign of b. Where b is 0 it is 0 for integers, NaN for floats.",
        Bound(1)),
    _op("pow", "a b", NUMBERS, _power,
        "a to the b, with the special cases of C's pow. Integers wrap; with a negative exponent "
        "they give 0, unless a is 1 or -1.", _ulps(16)),
    _op("maximum", "a b", REAL, np.maximum, "The larger." + _NAN, EXACT_BUT_FOR_ZEROS),
    _op("minimum", "a b", REAL, np.minimum, "The smaller." + _NAN, EXACT_BUT_FOR_ZEROS),
    _op("bitwise_and", "a b", BITS, np.bitwise_and, "a & b."),
    _op("bitwise_or", "a b", BITS, np.bitwise_or, "a | b."),
    _op("bitwise_xor", "a b", BITS, np.bitwise_xor, "a ^ b."),
    _op("bitwise_left_shift", "a b", INTEGERS, np.left_shift,
        "a << b. A count that is negative, or the width or more, gives 0."),
    _op("bitwise_right_shift", "a b", INTEGERS, np.right_shift,
        "a >> b, keeping the sign. A count that is negative, or the width or more, gives 0, or "
        "-1 for a negative a."),
    _op("equal", "a b", dtypes.ALL, np.equal, "a == b, as bool. False for NaN.", result=_truth),
    _op("less", "a b", REAL, np.less, "a < b, as bool. False for NaN.", result=_truth),
    _op("less_equal", "a b", REAL, np.less_equal, "a <= b, as bool. False for NaN.", result=_truth),
    OpDef("where", "primitive", "a where the bool condition holds, else b.",
          (Input("condition"), *(Input(name, scalar=True, in_place=True) for name in "ab")),
          dtypes.ALL, _where_rule, np.where, _where_sample, MOVED),

    _op("not_equal", "a b", dtypes.ALL, np.not_equal, "a != b, as bool. True for NaN.", EXACT,
        lambda o, a, b: o.bitwise_xor(o.equal(a, b), True), result=_truth),
    _op("greater", "a b", REAL, np.greater, "a > b, as bool. False for NaN.", EXACT,
        lambda o, a, b: o.less(b, a), result=_truth),
    _op("greater_equal", "a b", REAL, np.greater_equal, "a >= b, as bool. False for NaN.", EXACT,
        lambda o, a, b: o.less_equal(b, a), result=_truth),
    _op("isnan", "x", INEXACT, np.isnan, "Whether x is NaN, as bool.", EXACT,
        lambda o, x: o.not_equal(x, x), result=_truth),
    _op("bitwise_invert", "x", BITS, np.invert, "~x; for a bool, not x.", EXACT,
        lambda o, x: o.bitwise_xor(x, _all_ones(x.dtype))),
    _op("ceil", "x", FLOATS, np.ceil, "Rounds towards infinity.", EXACT,
        lambda o, x: o.negative(o.floor(o.negative(x)))),
    _op("trunc", "x", FLOATS, np.trunc, "Rounds towards zero.", EXACT,
        lambda o, x: o.where(o.less(x, 0), o.ceil(x), o.floor(x))),
    _op("sign", "x", REAL_NUMBERS, np.sign, "-1, 0 or 1. NaN propagates.", EXACT_BUT_FOR_ZEROS,
        _sign_parts),
    _op("clip", "x low high", REAL_NUMBERS, lambda x, lo, hi: np.minimum(np.maximum(x, lo), hi),
        "minimum(maximum(x, low), high). NaN in any operand propagates.", EXACT_BUT_FOR_ZEROS,
        lambda o, x, low, high: o.minimum(o.maximum(x, low), high)),
    _op("relu", "x", REAL_NUMBERS, lambda x: np.maximum(x, 0), "maximum(x, 0). NaN propagates.",
        EXACT_BUT_FOR_ZEROS, lambda o, x: o.maximum(x, 0)),
    _op("rsqrt", "x", FLOATS, lambda x: 1 / np.sqrt(x), "1 / sqrt(x).", Bound(9),
        rules.in_float32(lambda o, x: o.divide(1.0, o.sqrt(x)))),
    _op("sigmoid", "x", FLOATS, sigmoid, "1 / (1 + exp(-x)).", _SIGMOID,
        rules.in_float32(lambda o, x: o.divide(1.0, o.add(o.exp(o.negative(x)), 1.0)))),
    _op("gelu", "x", FLOATS, gelu, "x / 2 * (1 + erf(x / sqrt(2))). NaN at minus infinity.", _GELU,
        rules.in_float32(lambda o, x: o.multiply(
            o.multiply(x, 0.5), o.add(o.erf(o.multiply(x, math.sqrt(0.5))), 1.0)))),
    _op("gelu_tanh", "x", FLOATS, gelu_tanh,
        "x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 x^3))). NaN at minus infinity.", _GELU,
        rules.in_float32(_gelu_tanh_parts)),

    _op("asin", "x", INEXACT, np.arcsin, "The inverse sine.", _ulps(4), host=True),
    _op("acos", "x", INEXACT, np.arccos, "The inverse cosine.", _ulps(4), host=True),
    _op("atan", "x", INEXACT, np.arctan, "The inverse tangent.", _ulps(5), host=True),
    _op("atan2", "y x", FLOATS, np.arctan2, "The angle of the point (x, y).", Bound(6), host=True),
)
# fmt: on
