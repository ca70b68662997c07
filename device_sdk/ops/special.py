"""Rare elementwise functions. Their bounds are what the decompositions make of the primitives'."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from device_sdk import dtypes
from device_sdk._native import Layout
from device_sdk.dtypes import COMPLEX, FLOATS, INEXACT, HostArray
from device_sdk.ops.bounds import Precision, conditioned, underflow
from device_sdk.ops.definition import OpDef, Operand, Signature
from device_sdk.ops.elementwise import binary, predicate, sensitive, unary

_LN2 = math.log(2)
_LARGE = 2.0**28  # past this, x * x + 1 is x * x even in float64
_HYPOT = "sqrt(a^2 + b^2), without overflow on the way. Infinite if an operand is, even beside NaN."


@unary("tan", INEXACT, np.tan, "The tangent.", 20).made_of
def _tan(o: Any, x: Any) -> Any:
    return o.divide(o.sin(x), o.cos(x))


@predicate("signbit", FLOATS, np.signbit, "The sign bit, of zeros and NaN too, as bool.").made_of
def _signbit(o: Any, x: Any) -> Any:
    bits = Layout(np.dtype(f"i{x.dtype.itemsize}"), x.shape, x.layout.strides)
    return o.less(x.viewed(bits), 0)


@sensitive("cosh", INEXACT, np.cosh, "The hyperbolic cosine.", 16).made_of
def _cosh(o: Any, x: Any) -> Any:
    root = o.exp(o.multiply(x if x.dtype in COMPLEX else o.abs(x), 0.5))  # exp(x) overflows early
    result = o.add(o.multiply(o.multiply(root, 0.5), root), o.divide(o.divide(0.5, root), root))
    return result if x.dtype in COMPLEX else o.maximum(result, 1.0)


@sensitive("sinh", INEXACT, np.sinh, "The hyperbolic sine.", 16).made_of
def _sinh(o: Any, x: Any) -> Any:
    near = o.multiply(o.subtract(o.expm1(x), o.expm1(o.negative(x))), 0.5)
    if x.dtype in COMPLEX:
        return near
    return o.where(o.less(o.abs(x), 32.0), near, o.multiply(o.cosh(x), o.sign(x)))


@unary("asinh", INEXACT, np.arcsinh, "The inverse hyperbolic sine.", 12).made_of
def _asinh(o: Any, x: Any) -> Any:
    square = o.multiply(x, x)
    root = o.sqrt(o.add(square, 1.0))
    if x.dtype in COMPLEX:
        return o.log(o.add(x, root))
    size = o.abs(x)
    near = o.log1p(o.add(size, o.divide(square, o.add(root, 1.0))))
    result = o.where(o.less(size, _LARGE), near, o.add(o.log(size), _LN2))
    return o.where(o.equal(x, 0), x, o.multiply(result, o.sign(x)))


@unary("acosh", INEXACT, np.arccosh, "The inverse hyperbolic cosine. NaN below 1.", 16).made_of
def _acosh(o: Any, x: Any) -> Any:
    excess = o.subtract(x, 1.0)
    near = o.log1p(o.add(excess, o.multiply(o.sqrt(excess), o.sqrt(o.add(x, 1.0)))))
    return near if x.dtype in COMPLEX else o.where(o.less(x, _LARGE), near, o.add(o.log(x), _LN2))


@unary(
    "atanh", INEXACT, np.arctanh, "The inverse hyperbolic tangent. NaN past 1 and -1.", 5
).made_of
def _atanh(o: Any, x: Any) -> Any:
    return o.multiply(o.subtract(o.log1p(x), o.log1p(o.negative(x))), 0.5)


def _near(o: Any, a: Any, b: Any, places: int) -> Any:
    slack = o.multiply(o.abs(b), places * float(dtypes.finfo(b.dtype).eps))
    return o.less_equal(o.abs(o.subtract(a, b)), slack)


def _logarithm(base: int, reference: Callable[..., Any], power_ulps: int) -> OpDef:
    """`power_ulps` is how far `pow` is expected to miss a whole power of the base."""

    def parts(o: Any, x: Any) -> Any:
        result = o.multiply(o.log(x), 1 / math.log(base))
        if x.dtype in COMPLEX:
            return result
        # People take the floor of a logarithm, so a power of the base must give a whole number.
        whole = o.round(result)
        is_power = _near(o, o.pow(float(base), whole), x, power_ulps)
        return o.where(o.bitwise_and(_near(o, result, whole, 4), is_power), whole, result)

    doc = f"The logarithm to base {base}. NaN below 0."
    return sensitive(f"log{base}", INEXACT, reference, doc, 16).made_of(parts)


@binary("hypot", FLOATS, np.hypot, _HYPOT, 10).made_of
def _hypot(o: Any, a: Any, b: Any) -> Any:
    a, b = o.abs(a), o.abs(b)
    larger = o.maximum(a, b)
    ratio = o.where(o.equal(larger, 0), 0.0, o.divide(o.minimum(a, b), larger))
    result = o.multiply(larger, o.sqrt(o.add(o.multiply(ratio, ratio), 1.0)))
    return o.where(o.bitwise_or(o.equal(a, math.inf), o.equal(b, math.inf)), math.inf, result)


def _logaddexp_error(p: Precision, result: HostArray, a: HostArray, b: HostArray) -> Any:
    gap = np.abs(a - b)
    return p.compute * (6 + gap) * np.exp(-gap) + underflow(p)


@binary(
    "logaddexp",
    FLOATS,
    np.logaddexp,
    "log(exp(a) + exp(b)), without overflow on the way.",
    conditioned(1, _logaddexp_error, "(6 + d) eps exp(-d), d = |a - b|, + the smallest normal"),
).made_of
def _logaddexp(o: Any, a: Any, b: Any) -> Any:
    larger = o.maximum(a, b)
    gap = o.where(o.equal(a, b), 0.0, o.subtract(o.minimum(a, b), larger))
    return o.add(larger, o.log1p(o.exp(gap)))


def _nextafter() -> OpDef:
    def reference(a: HostArray, b: HostArray, *, format: str) -> Any:
        return dtypes.widen(np.asarray(np.nextafter(a.astype(format), b.astype(format))))

    doc = "The neighbour of a in the direction of b. format names the operands' dtype."
    plain = binary("nextafter", FLOATS, reference, doc, kind="host")

    def rule(a: Operand, b: Operand) -> Signature:
        signature = plain.rule(a, b)
        attributes = {"format": signature.outputs[0].dtype.name}
        return dataclasses.replace(signature, attributes=attributes)

    return dataclasses.replace(plain, rule=rule, attributes={"format": "string"})


_LOGARITHMS = (_logarithm(2, np.log2, 0), _logarithm(10, np.log10, 2))
OPS = (
    _tan,
    _sinh,
    _cosh,
    _asinh,
    _acosh,
    _atanh,
    *_LOGARITHMS,
    _hypot,
    _logaddexp,
    _signbit,
    _nextafter(),
)
