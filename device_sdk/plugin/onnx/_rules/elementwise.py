"""Elementwise ops, and those that create elements."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from device_sdk import dtypes
from device_sdk.errors import UnsupportedError
from device_sdk.plugin.onnx._builder import Builder, Wire
from device_sdk.plugin.onnx._extents import Extent
from device_sdk.plugin.onnx._rules.rule import (
    COMMON,
    SINGLE,
    UNCHANGED,
    Rule,
    as_number,
    is_float,
    operator,
)

_GELU_OPSET = 20
_LOW_WORD = 0xFFFFFFFF


def _differs(o: Builder, a: Wire, b: Any) -> Wire:
    return o.Not(o.Equal(a, b))


def _comparison(name: str, order: int = 1) -> Rule:
    """Some compilers take Greater for the negation of LessOrEqual, which NaN shows it is not."""
    return Rule(lambda o, *x: getattr(o, name)(*(as_number(o, each) for each in x[::order])))


def _cast(o: Builder, x: Wire) -> Wire:
    """Some compilers reach a bool through a byte."""
    if o.results[0].dtype != dtypes.bool_:
        return x
    return _differs(o, o.cast(x, COMMON.get(x.dtype, x.dtype)), 0)


def _logical(for_bools: str, otherwise: str) -> Rule:
    def emit(o: Builder, *operands: Wire) -> Any:
        return getattr(o, for_bools if operands[0].dtype == dtypes.bool_ else otherwise)(*operands)

    return Rule(emit)


def _near_identity(formula: Callable[[Builder, Wire], Wire]) -> Rule:
    """expm1 and log1p, which ONNX lacks. In float64 their plain formulas have digits to spare."""

    def emit(o: Builder, x: Wire) -> Wire:
        if x.dtype == dtypes.float64:
            raise UnsupportedError("ONNX has no such operator, and no wider dtype to compute it in")
        wide = o.cast(x, dtypes.float64)
        return o.Where(o.Less(1e-8, o.Abs(x)), o.cast(formula(o, wide), x.dtype), x)

    return Rule(emit, SINGLE)


def _rounds_up(o: Builder, rest: Wire, b: Wire) -> Wire:
    """Whether a division that truncates, and leaves `rest`, is above the floor."""
    return o.And(_differs(o, rest, 0), o.Xor(o.Less(rest, 0), o.Less(b, 0)))


def _harmless(o: Builder, b: Wire) -> Wire:
    """1 in place of the divisors at which a processor may trap."""
    traps = o.Equal(b, 0) if b.dtype.kind == "u" else o.Or(o.Equal(b, 0), o.Equal(b, -1))
    return o.Where(traps, 1, b)


def _remainder(o: Builder, a: Wire, b: Wire) -> Wire:
    if not is_float(a):
        return o.Mod(a, _harmless(o, b))
    rest = o.Mod(a, b, fmod=1)
    return o.Mul(o.Abs(o.Where(_rounds_up(o, rest, b), o.Add(rest, b), rest)), o.Sign(b))


def _floor_divide(o: Builder, a: Wire, b: Wire) -> Wire:
    if is_float(a):
        rest, plain = o.Mod(a, b, fmod=1), o.Div(a, b)
        whole = o.Sub(o.Div(o.Sub(a, rest), b), o.cast(_rounds_up(o, rest, b), a.dtype))
        infinite = o.Or(o.Equal(o.Abs(a), math.inf), o.Equal(o.Abs(b), math.inf))
        result = o.Where(o.Or(o.Equal(b, 0), infinite), plain, o.Round(whole))
        return o.Where(_differs(o, result, 0), result, o.Mul(plain, 0))
    divisor = _harmless(o, b)
    whole = o.Div(a, divisor)
    if a.dtype.kind == "i":
        rest = o.Sub(a, o.Mul(whole, divisor))
        whole = o.Sub(whole, o.cast(_rounds_up(o, rest, divisor), a.dtype))
    return o.Where(o.Equal(divisor, b), whole, o.Mul(a, b))  # which is right for 0 and for -1


def _pow(o: Builder, a: Wire, b: Wire) -> Wire:
    if is_float(a):
        return o.Pow(a, b)
    # ONNX does not say that Pow wraps, so this squares and multiplies. Odd powers repeat within
    # the width, and even ones vanish, so a negative exponent needs only its own test.
    bits, result, square = o.results[0].dtype.itemsize * 8, o.constant(1, a.dtype), a
    for bit in range(bits - (o.results[0].dtype.kind == "i")):
        result = o.Where(o.Equal(o.BitwiseAnd(b, 1 << bit), 0), result, o.Mul(result, square))
        square = o.Mul(square, square)
    if a.dtype.kind == "u":
        return result
    return o.Where(o.And(o.Less(b, 0), _differs(o, o.Abs(a), 1)), 0, result)


def _shift(direction: str) -> Rule:
    """BitShift takes only unsigned integers, and only counts below their width."""

    def emit(o: Builder, a: Wire, b: Wire) -> Wire:
        unsigned, bits = np.dtype(f"u{a.dtype.itemsize}"), o.results[0].dtype.itemsize * 8
        valid = o.And(o.LessOrEqual(0, b), o.Less(b, bits))
        count = o.cast(o.Where(valid, b, 0), unsigned)
        keeps_sign = direction == "RIGHT" and a.dtype.kind == "i"
        sign = o.Neg(o.cast(o.Less(a, 0), a.dtype)) if keeps_sign else None
        moved = o.cast(o.BitwiseXor(a, sign) if sign else a, unsigned)
        moved = o.Where(valid, o.cast(o.BitShift(moved, count, direction=direction), a.dtype), 0)
        return o.BitwiseXor(moved, sign) if sign else moved

    return Rule(emit)


def _where(o: Builder, condition: Wire, a: Wire, b: Wire) -> Wire:
    if a.dtype == dtypes.bool_:
        return o.Or(o.And(condition, a), o.And(o.Not(condition), b))
    return o.Where(condition, a, b)


def _clip(o: Builder, x: Wire, low: Wire, high: Wire) -> Wire:
    """Clip takes single limits, and does not say what NaN in one does."""
    limits = [t.array for t in (low, high) if t.array is not None and t.array.size == 1]
    if len(limits) == 2 and limits[0] <= limits[1]:
        return o.Clip(x, *(limit.item() for limit in limits))
    return o.Min(o.Max(x, low), high)


def _has_gelu(o: Builder, x: Wire) -> bool:
    """The operator's constants are float32."""
    return o.dialect.opset >= _GELU_OPSET and x.dtype != dtypes.float64


def _gelu(o: Builder, x: Wire) -> Wire:
    if _has_gelu(o, x):
        return o.Gelu(x)
    return o.Mul(o.Mul(x, o.Add(o.Erf(o.Div(x, math.sqrt(2))), 1)), 0.5)


def _gelu_tanh(o: Builder, x: Wire) -> Wire:
    if _has_gelu(o, x):
        return o.Gelu(x, approximate="tanh")
    inner = o.Mul(o.Add(x, o.Mul(o.Pow(x, 3), 0.044715)), math.sqrt(2 / math.pi))
    return o.Mul(o.Mul(x, 0.5), o.Add(o.Tanh(inner), 1))


ACTIVATIONS: dict[str, Callable[[Builder, Wire], Wire]] = {
    "none": lambda o, x: x,
    "relu": lambda o, x: o.Relu(x) if is_float(x) else o.Max(x, 0),
    "silu": lambda o, x: o.Mul(x, o.Sigmoid(x)),
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
}


def _atan2(o: Builder, y: Wire, x: Wire) -> Wire:
    def is_negative(t: Wire) -> Wire:
        return o.Or(o.Less(t, 0), o.Less(o.Reciprocal(t), 0))

    rise, run = o.Abs(y), o.Abs(x)
    slope = o.Where(o.Equal(rise, run), o.Sign(rise), o.Div(rise, run))
    angle = o.Where(is_negative(x), o.Sub(math.pi, o.Atan(slope)), o.Atan(slope))
    return o.Mul(angle, o.Where(is_negative(y), o.constant(-1, y.dtype), 1))


def _philox(o: Builder, key: Wire, counter: Wire, *, length: Extent) -> Wire:
    def words(x: Wire) -> tuple[Wire, Wire]:
        return o.BitwiseAnd(x, _LOW_WORD), o.BitShift(x, 32, direction="RIGHT")

    blocks = o.Add(o.cast(o.iota((length + 3) // 4), dtypes.uint64), counter)
    (a, b), (key0, key1) = words(blocks), words(key)
    c = d = o.BitwiseAnd(blocks, 0)
    for _ in range(10):
        (low0, high0), (low1, high1) = words(o.Mul(a, 0xD2511F53)), words(o.Mul(c, 0xCD9E8D57))
        a, c = (o.BitwiseXor(o.BitwiseXor(*x), k) for *x, k in ((high1, b, key0), (high0, d, key1)))
        b, d = low1, low0
        key0, key1 = words(o.Add(key0, 0x9E3779B9))[0], words(o.Add(key1, 0xBB67AE85))[0]
    rows = o.Concat(*(o.Unsqueeze(x, (1,)) for x in (a, b, c, d)), axis=1)
    return o.Slice(o.Flatten(rows, axis=0), (0,), (length,), (1,))


_SAME_NAME = "abs exp log sqrt sin cos tan tanh erf floor ceil round sigmoid sinh cosh"
_INVERSES = "asin acos atan asinh acosh atanh"

RULES: dict[str, Rule] = {
    **{name: operator(name.capitalize()) for name in f"{_SAME_NAME} {_INVERSES}".split()},
    **{name: Rule(ACTIVATIONS[name]) for name in ("relu", "gelu", "gelu_tanh")},
    "silu": Rule(ACTIVATIONS["silu"], SINGLE),
    "copy": Rule(lambda o, x: x, UNCHANGED),
    "cast": Rule(_cast, UNCHANGED),
    "iota": Rule(lambda o, length: o.iota(o.results[0].shape[0])),
    "random_bits": Rule(lambda o, *x, length: o.Squeeze(_philox(o, *x, length=length), (0,))),
    "negative": Rule(lambda o, x: o.Sub(0, x) if x.dtype.kind == "u" else o.Neg(x)),
    "expm1": _near_identity(lambda o, x: o.Sub(o.Exp(x), 1)),
    "log1p": _near_identity(lambda o, x: o.Log(o.Add(x, 1))),
    "rsqrt": Rule(lambda o, x: o.Reciprocal(o.Sqrt(x)), SINGLE),
    "trunc": Rule(lambda o, x: o.Where(o.Less(0, x), o.Floor(x), o.Ceil(x))),
    "sign": operator("Sign", SINGLE),
    "isnan": operator("IsNaN"),
    "add": operator("Add"),
    "subtract": operator("Sub"),
    "multiply": operator("Mul"),
    "divide": operator("Div"),
    "floor_divide": Rule(_floor_divide, SINGLE),
    "remainder": Rule(_remainder, SINGLE),
    "pow": Rule(_pow),
    "atan2": Rule(_atan2, SINGLE),
    "maximum": _logical("Or", "Max"),
    "minimum": _logical("And", "Min"),
    "bitwise_and": _logical("And", "BitwiseAnd"),
    "bitwise_or": _logical("Or", "BitwiseOr"),
    "bitwise_xor": _logical("Xor", "BitwiseXor"),
    "bitwise_invert": _logical("Not", "BitwiseNot"),
    "bitwise_left_shift": _shift("LEFT"),
    "bitwise_right_shift": _shift("RIGHT"),
    "equal": operator("Equal"),
    "not_equal": Rule(_differs),
    "less": _comparison("Less"),
    "less_equal": _comparison("LessOrEqual"),
    "greater": _comparison("Less", -1),
    "greater_equal": _comparison("LessOrEqual", -1),
    "where": Rule(_where),
    "clip": Rule(_clip),
}
