"""Rare elementwise functions. Their bounds are what the decompositions make of the primitives'."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from device_sdk import dtypes
from device_sdk._native import Layout
from device_sdk.dtypes import COMPLEX, FLOATS, INEXACT, HostArray
from device_sdk.ops.bounds import EXACT, Bound, Precision, conditioned, underflow
from device_sdk.ops.definition import OpDef, Operand, Signature
from device_sdk.ops.elementwise import binary, predicate, sensitive, ulps, unary
from device_sdk.ops.rules import in_float32

_LN2 = math.log(2)
_LARGE = 2.0**28  # past this, x * x + 1 is x * x even in float64


def _signbit_parts(o: Any, x: Any) -> Any:
    bits = Layout(np.dtype(f"i{x.dtype.itemsize}"), x.shape, x.layout.strides)
    return o.less(x.viewed(bits), 0)


@in_float32
def _cosh_parts(o: Any, x: Any) -> Any:
    root = o.exp(o.multiply(x if x.dtype in COMPLEX else o.abs(x), 0.5))  # exp(x) overflows early
    result = o.add(o.multiply(o.multiply(root, 0.5), root), o.divide(o.divide(0.5, root), root))
    return result if x.dtype in COMPLEX else o.maximum(result, 1.0)


@in_float32
def _sinh_parts(o: Any, x: Any) -> Any:
    near = o.multiply(o.subtract(o.expm1(x), o.expm1(o.negative(x))), 0.5)
    if x.dtype in COMPLEX:
        return near
    return o.where(o.less(o.abs(x), 32.0), near, o.multiply(o.cosh(x), o.sign(x)))


@in_float32
def _asinh_parts(o: Any, x: Any) -> Any:
    square = o.multiply(x, x)
    root = o.sqrt(o.add(square, 1.0))
    if x.dtype in COMPLEX:
        return o.log(o.add(x, root))
    size = o.abs(x)
    near = o.log1p(o.add(size, o.divide(square, o.add(root, 1.0))))
    result = o.where(o.less(size, _LARGE), near, o.add(o.log(size), _LN2))
    return o.where(o.equal(x, 0), x, o.multiply(result, o.sign(x)))


@in_float32
def _acosh_parts(o: Any, x: Any) -> Any:
    excess = o.subtract(x, 1.0)
    near = o.log1p(o.add(excess, o.multiply(o.sqrt(excess), o.sqrt(o.add(x, 1.0)))))
    return near if x.dtype in COMPLEX else o.where(o.less(x, _LARGE), near, o.add(o.log(x), _LN2))


@in_float32
def _atanh_parts(o: Any, x: Any) -> Any:
    return o.multiply(o.subtract(o.log1p(x), o.log1p(o.negative(x))), 0.5)


def _near(o: Any, a: Any, b: Any, places: int) -> Any:
    slack = o.multiply(o.abs(b), places * float(dtypes.finfo(b.dtype).eps))
    return o.less_equal(o.abs(o.subtract(a, b)), slack)


def _logarithm_parts(base: float, power_ulps: int) -> Callable[..., Any]:
    """`power_ulps` is how far `pow` is expected to miss a whole power of the base."""

    @in_float32
    def parts(o: Any, x: Any) -> Any:
        result = o.multiply(o.log(x), 1 / math.log(base))
        if x.dtype in COMPLEX:
            return result
        # People take the floor of a logarithm, so a power of the base must give a whole number.
        whole = o.round(result)
        is_power = _near(o, o.pow(base, whole), x, power_ulps)
        return o.where(o.bitwise_and(_near(o, result, whole, 4), is_power), whole, result)

    return parts


@in_float32
def _hypot_parts(o: Any, a: Any, b: Any) -> Any:
    a, b = o.abs(a), o.abs(b)
    larger = o.maximum(a, b)
    ratio = o.where(o.equal(larger, 0), 0.0, o.divide(o.minimum(a, b), larger))
    result = o.multiply(larger, o.sqrt(o.add(o.multiply(ratio, ratio), 1.0)))
    return o.where(o.bitwise_or(o.equal(a, math.inf), o.equal(b, math.inf)), math.inf, result)


@in_float32
def _logaddexp_parts(o: Any, a: Any, b: Any) -> Any:
    larger = o.maximum(a, b)
    gap = o.where(o.equal(a, b), 0.0, o.subtract(o.minimum(a, b), larger))
    return o.add(larger, o.log1p(o.exp(gap)))


def _logaddexp_error(p: Precision, result: HostArray, a: HostArray, b: HostArray) -> Any:
    gap = np.abs(a - b)
    return p.compute * (6 + gap) * np.exp(-gap) + underflow(p)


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


_LOGADDEXP = conditioned(
    1, _logaddexp_error, "(6 + d) eps exp(-d), d = |a - b|, + the smallest normal"
)
_tan_parts = in_float32(lambda o, x: o.divide(o.sin(x), o.cos(x)))
_log2_parts, _log10_parts = _logarithm_parts(2.0, 0), _logarithm_parts(10.0, 2)

OPS = (
    unary("tan", INEXACT, np.tan, "The tangent.", ulps(20), _tan_parts),
    sensitive("sinh", INEXACT, np.sinh, "The hyperbolic sine.", ulps(16), _sinh_parts),
    sensitive("cosh", INEXACT, np.cosh, "The hyperbolic cosine.", ulps(16), _cosh_parts),
    unary("asinh", INEXACT, np.arcsinh, "The inverse hyperbolic sine.", ulps(12), _asinh_parts),
    unary(
        "acosh",
        INEXACT,
        np.arccosh,
        "The inverse hyperbolic cosine. NaN below 1.",
        ulps(16),
        _acosh_parts,
    ),
    unary(
        "atanh",
        INEXACT,
        np.arctanh,
        "The inverse hyperbolic tangent. NaN past 1 and -1.",
        ulps(5),
        _atanh_parts,
    ),
    sensitive(
        "log2", INEXACT, np.log2, "The logarithm to base 2. NaN below 0.", ulps(16), _log2_parts
    ),
    sensitive(
        "log10", INEXACT, np.log10, "The logarithm to base 10. NaN below 0.", ulps(16), _log10_parts
    ),
    binary(
        "hypot",
        FLOATS,
        np.hypot,
        "sqrt(a^2 + b^2), without overflow on the way. Infinite if an operand is, even beside NaN.",
        Bound(10),
        _hypot_parts,
    ),
    binary(
        "logaddexp",
        FLOATS,
        np.logaddexp,
        "log(exp(a) + exp(b)), without overflow on the way.",
        _LOGADDEXP,
        _logaddexp_parts,
    ),
    predicate(
        "signbit",
        FLOATS,
        np.signbit,
        "The sign bit, of zeros and NaN too, as bool.",
        EXACT,
        _signbit_parts,
    ),
    _nextafter(),
)
