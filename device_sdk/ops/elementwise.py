"""Elementwise ops. Operands are promoted to one dtype and broadcast to the output's shape."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from device_sdk import dtypes
from device_sdk import layout as views
from device_sdk._native import Layout, apply_erf
from device_sdk.dtypes import (
    ALL,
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
from device_sdk.ops import rules, sample_values
from device_sdk.ops.bounds import (
    EXACT,
    EXACT_BUT_FOR_ZEROS,
    MOVED,
    Bound,
    Precision,
    conditioned,
    underflow,
)
from device_sdk.ops.definition import OpDef, Operand, Signature, named
from device_sdk.ops.sampling import Draw, Sample

#: Most ops are monotone in each operand on either side of 0. The others state their own `turns`.
ZEROS = (-0.0, 0.0)


def _real_part(dtype: DType) -> DType:
    return np.dtype(dtypes.finfo(dtype).dtype) if dtype in dtypes.COMPLEX else dtype


def _complex_error(p: Precision, result: HostArray, *inputs: HostArray) -> Any:
    """Complex functions are built from several real ones, whose errors the arguments amplify."""
    if inputs[0].dtype.kind != "c":
        return 0.0
    reach = 1 + sum(np.abs(x) for x in inputs)
    return 8 * p.compute * (1 + np.abs(result)) ** 2 * reach


class Elementwise(OpDef):
    def made_of(self, parts: Callable[..., Any]) -> OpDef:
        """The composite with this decomposition. If that rounds, half types run in float32."""
        parts = rules.in_float32(parts) if self.bound.ulps else parts
        return replace(self, kind="composite", decomposition=parts)


def _entry(
    operands: str,
    name: str,
    allowed: tuple[DType, ...],
    reference: Callable[..., Any],
    doc: str,
    bound: Bound | float = EXACT,
    result: Callable[[DType], DType] = lambda dtype: dtype,
    **traits: Any,
) -> Elementwise:
    """A number as the bound counts ULPs, and allows complex operands some more."""
    count = len(operands.split())
    if not isinstance(bound, Bound):
        bound = Bound(bound, _complex_error if dtypes.COMPLEX[0] in allowed else None)

    def rule(*given: Operand) -> Signature:
        dtype = rules.common_dtype(given, allowed)
        if name == "divide" and rules.common_dtype(given, ALL) in BITS:
            dtype = dtypes.float64  # as in NumPy, however narrow the integers
        shape = views.broadcast_shapes(*map(rules.shape_of, given))
        inputs = [rules.view(x, dtype, shape) for x in given]
        return Signature(inputs, [Layout(result(dtype), shape)])

    def sample(draw: Draw, dtype: DType) -> Sample:
        shape = draw.shape()
        arrays = [draw.array(shape, dtype) for _ in range(count)]
        if count == 2 and draw.values != "plain":  # ties are too rare by chance
            arrays[1] = np.where(draw.rng.random(shape) < 0.1, *arrays)
        if count == 2 and draw.values == "sweep":
            arrays[1] = sample_values.related(draw.rng, *arrays)
        return Sample(arrays)

    return Elementwise(
        name=name,
        doc=doc,
        inputs=named(operands, in_place=operands, scalar=operands if count > 1 else ""),
        dtypes=allowed,
        rule=rule,
        reference=reference,
        sample=sample,
        bound=bound,
        elementwise=True,
        **{"kind": "primitive", "turns": ZEROS, **traits},
    )


unary, binary = partial(_entry, "x"), partial(_entry, "a b")
sensitive = partial(unary, precision="float32")  # to the range or precision of a half type
predicate = partial(unary, result=lambda _: dtypes.bool_, zero_gradient=True)
_comparison = partial(binary, **predicate.keywords)
_equality = partial(_comparison, commutative=True)
_step = partial(unary, zero_gradient=True, jumps=True)
_bitwise = partial(binary, zero_gradient=True, turns=None)
_extreme = partial(binary, bound=EXACT_BUT_FOR_ZEROS, commutative=True)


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


def _clip(x: HostArray, low: HostArray, high: HostArray) -> Any:
    return np.minimum(np.maximum(x, low), high)


def relu(x: HostArray) -> Any:
    return np.maximum(x, 0)


def sigmoid(x: HostArray) -> Any:
    return np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x)))


def silu(x: HostArray) -> Any:
    return x * sigmoid(x)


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


def _invert_parts(o: Any, x: Any) -> Any:
    kind = x.dtype.kind
    return o.bitwise_xor(x, True if kind == "b" else -1 if kind == "i" else np.iinfo(x.dtype).max)


def _where_rule(condition: Operand, a: Operand, b: Operand) -> Signature:
    if not isinstance(condition, Layout) or condition.dtype != dtypes.bool_:
        raise DTypeError("the condition must be a bool tensor")
    dtype = rules.common_dtype((a, b), ALL)
    shape = views.broadcast_shapes(*map(rules.shape_of, (condition, a, b)))
    inputs = [views.broadcast_to(condition, shape), *(rules.view(x, dtype, shape) for x in (a, b))]
    return Signature(inputs, [Layout(dtype, shape)])


def _where_sample(draw: Draw, dtype: DType) -> Sample:
    shape = draw.shape()
    return Sample([draw.array(shape, d) for d in (dtypes.bool_, dtype, dtype)])


def _gelu(name: str, reference: Callable[..., Any], doc: str, lowest_at: float) -> Elementwise:
    bound = conditioned(4, lambda p, y, x: 12 * p.compute * np.abs(x), "12 eps |x|")
    doc += " NaN at minus infinity."
    return unary(name, FLOATS, reference, doc, bound, turns=(lowest_at,))


_SIGMOID = conditioned(8, lambda p, y, x: underflow(p), "the smallest normal")
_SILU = conditioned(10, lambda p, y, x: underflow(p) * (1 + np.abs(x)), "the smallest normal |x|")
_WRAPS = " Integers wrap."
_NAN = " NaN propagates. Of two zeros, either may be chosen."
_SHIFT = " A count that is negative, or the width or more, gives 0"
_RIGHT_SHIFT = f"a >> b, keeping the sign.{_SHIFT}, or -1 for a negative a."
_FLOOR_DIVIDE = (
    "Python's a // b. An integer divided by 0 is 0, and the lowest divided by -1 wraps. For "
    "floats it is a / b where b is 0 or an operand is infinite, else (a - remainder(a, b)) / b "
    "rounded to a whole number, with the sign of a / b."
)
_REMAINDER = (
    "Python's a % b, with the sign of b. Where b is 0 it is 0 for integers, NaN for floats."
)
_POW = (
    "a to the b, with the special cases of C's pow. Integers wrap; with a negative exponent "
    "they give 0, unless a is 1 or -1."
)
_CLIP = "minimum(maximum(x, low), high). NaN in any operand propagates."
_GELU_TANH = "x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 x^3)))."
_ATAN2 = "The angle of the point (x, y)."

# The ULP bounds are those that OpenCL's full profile demands of its built-in functions.
OPS = (
    unary("negative", NUMBERS, np.negative, "-x." + _WRAPS, linear=(0,)),
    unary("abs", NUMBERS, np.abs, "|x|." + _WRAPS, 0, result=_real_part),
    sensitive("exp", INEXACT, np.exp, "e to the x.", 3),
    sensitive("expm1", INEXACT, _expm1, "exp(x) - 1, accurate near 0.", 3),
    sensitive("log", INEXACT, np.log, "The natural logarithm. NaN below 0.", 3),
    sensitive("log1p", INEXACT, np.log1p, "log(1 + x), accurate near 0.", 2),
    unary("sqrt", INEXACT, np.sqrt, "The square root. NaN below 0.", 3),
    unary("sin", INEXACT, np.sin, "The sine, over the whole range.", 4),
    unary("cos", INEXACT, np.cos, "The cosine, over the whole range.", 4),
    unary("tanh", INEXACT, np.tanh, "The hyperbolic tangent.", 5),
    unary("erf", FLOATS, _erf, "The error function.", 16),
    _step("floor", FLOATS, np.floor, "Rounds towards minus infinity."),
    _step("round", FLOATS, np.rint, "Rounds to the nearest whole number, ties to even."),
    binary("add", NUMBERS, np.add, "a + b." + _WRAPS, commutative=True, linear=(0, 1)),
    binary("subtract", NUMBERS, np.subtract, "a - b." + _WRAPS, linear=(0, 1)),
    binary("multiply", NUMBERS, np.multiply, "a * b." + _WRAPS, 0, commutative=True),
    binary("divide", INEXACT, np.divide, "a / b.", 2.5),
    binary("floor_divide", REAL_NUMBERS, _floor_divide, _FLOOR_DIVIDE, 4, **_step.keywords),
    binary("remainder", REAL_NUMBERS, np.remainder, _REMAINDER, 1, jumps=True),
    binary("pow", NUMBERS, _power, _POW, 16, precision="float32"),
    _extreme("maximum", REAL, np.maximum, "The larger." + _NAN),
    _extreme("minimum", REAL, np.minimum, "The smaller." + _NAN),
    _bitwise("bitwise_and", BITS, np.bitwise_and, "a & b.", commutative=True),
    _bitwise("bitwise_or", BITS, np.bitwise_or, "a | b.", commutative=True),
    _bitwise("bitwise_xor", BITS, np.bitwise_xor, "a ^ b.", commutative=True),
    _bitwise("bitwise_left_shift", INTEGERS, np.left_shift, f"a << b.{_SHIFT}."),
    _bitwise("bitwise_right_shift", INTEGERS, np.right_shift, _RIGHT_SHIFT),
    _equality("equal", ALL, np.equal, "a == b, as bool. False for NaN."),
    _comparison("less", REAL, np.less, "a < b, as bool. False for NaN."),
    _comparison("less_equal", REAL, np.less_equal, "a <= b, as bool. False for NaN."),
    OpDef(
        name="where",
        doc="a where the bool condition holds, else b.",
        kind="primitive",
        inputs=named("condition a b", scalar="a b", in_place="a b"),
        dtypes=ALL,
        rule=_where_rule,
        reference=np.where,
        sample=_where_sample,
        bound=MOVED,
        elementwise=True,
        turns=(),
    ),
    _equality("not_equal", ALL, np.not_equal, "a != b, as bool. True for NaN.").made_of(
        lambda o, a, b: o.bitwise_xor(o.equal(a, b), True)
    ),
    _comparison("greater", REAL, np.greater, "a > b, as bool. False for NaN.").made_of(
        lambda o, a, b: o.less(b, a)
    ),
    _comparison("greater_equal", REAL, np.greater_equal, "a >= b, as bool. False for NaN.").made_of(
        lambda o, a, b: o.less_equal(b, a)
    ),
    predicate("isnan", INEXACT, np.isnan, "Whether x is NaN, as bool.").made_of(
        lambda o, x: o.not_equal(x, x)
    ),
    unary("bitwise_invert", BITS, np.invert, "~x; for a bool, not x.", zero_gradient=True).made_of(
        _invert_parts
    ),
    _step("ceil", FLOATS, np.ceil, "Rounds towards infinity.").made_of(
        lambda o, x: o.negative(o.floor(o.negative(x)))
    ),
    _step("trunc", FLOATS, np.trunc, "Rounds towards zero.").made_of(
        lambda o, x: o.where(o.less(x, 0), o.ceil(x), o.floor(x))
    ),
    _step(
        "sign", REAL_NUMBERS, np.sign, "-1, 0 or 1. NaN propagates.", EXACT_BUT_FOR_ZEROS
    ).made_of(_sign_parts),
    _entry("x low high", "clip", REAL_NUMBERS, _clip, _CLIP, EXACT_BUT_FOR_ZEROS).made_of(
        lambda o, x, low, high: o.minimum(o.maximum(x, low), high)
    ),
    unary(
        "relu", REAL_NUMBERS, relu, "maximum(x, 0). NaN propagates.", EXACT_BUT_FOR_ZEROS
    ).made_of(lambda o, x: o.maximum(x, 0)),
    sensitive("rsqrt", FLOATS, lambda x: 1 / np.sqrt(x), "1 / sqrt(x).", 9).made_of(
        lambda o, x: o.divide(1.0, o.sqrt(x))
    ),
    unary("sigmoid", FLOATS, sigmoid, "1 / (1 + exp(-x)).", _SIGMOID).made_of(
        lambda o, x: o.divide(1.0, o.add(o.exp(o.negative(x)), 1.0))
    ),
    _gelu("gelu", gelu, "x / 2 * (1 + erf(x / sqrt(2))).", lowest_at=-0.75179152).made_of(
        lambda o, x: o.multiply(o.multiply(x, 0.5), o.add(o.erf(o.multiply(x, 0.5**0.5)), 1.0))
    ),
    _gelu("gelu_tanh", gelu_tanh, _GELU_TANH, lowest_at=-0.75246142).made_of(_gelu_tanh_parts),
    unary(
        "silu", FLOATS, silu, "x * sigmoid(x). NaN at minus infinity.", _SILU, turns=(-1.27846454,)
    ).made_of(lambda o, x: o.multiply(x, o.sigmoid(x))),
    unary("asin", INEXACT, np.arcsin, "The inverse sine.", 4, kind="host"),
    unary("acos", INEXACT, np.arccos, "The inverse cosine.", 4, kind="host"),
    unary("atan", INEXACT, np.arctan, "The inverse tangent.", 5, kind="host"),
    _entry("y x", "atan2", FLOATS, np.arctan2, _ATAN2, 6, kind="host", jumps=True),
)
