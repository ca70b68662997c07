"""Special functions in float32, from elementary ones.

Each polynomial interpolates the function of Python's standard library, when it is first needed.
"""

import functools
import math
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np

from device_sdk.host import dtypes
from framework_core.bridges import programs
from framework_core.bridges.torch.ops.pointwise import pointwise
from framework_core.bridges.torch.ops.table import Declined, lowers
from framework_core.core.tensor import Tensor, op

_ROOT2 = math.sqrt(2)


@functools.cache
def _coefficients(function: Any, low: float, high: float, degree: int) -> list[float]:
    """Of the powers of a variable that runs from -1 to 1, the highest first."""
    fit = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, [low, high])
    return [float(c) for c in np.polynomial.chebyshev.cheb2poly(fit.coef)[::-1]]


def _fitted(function: Any, x: Tensor, low: float, high: float, degree: int) -> Tensor:
    t = (x - (low + high) / 2) * (2 / (high - low))
    first, second, *rest = _coefficients(function, low, high, degree)
    return functools.reduce(lambda y, c: y * t + c, rest, t * first + second)


def _scaled_tail(u: float) -> float:
    """erfcx(x) / u, where u is 2 / (x + 2)."""
    x = 2 / u - 2
    if x < 25:
        return math.erfc(x) * math.exp(x * x) / u
    return (1 - 0.5 / x**2 + 0.75 / x**4) / (x * math.sqrt(math.pi) * u)


def _erfcx_of_size(x: Tensor) -> Tensor:
    u = 2 / (abs(x) + 2)
    return u * _fitted(_scaled_tail, u, 0, 1, 11)


def _exp_of_square(x: Tensor, sign: int) -> Tensor:
    """The square's rounding would show in the result, so its exact part goes first."""
    x = op.minimum(abs(x), 11.0)
    head = op.floor(x * 64) / 64
    return op.exp(head * head * sign) * op.exp((x - head) * (x + head) * sign)


def _erfc(x: Tensor) -> Tensor:
    tail = _erfcx_of_size(x) * _exp_of_square(x, -1)
    return op.where(abs(x) < 0.5, 1 - op.erf(x), op.where(x < 0, 2 - tail, tail))


def _erfcx(x: Tensor) -> Tensor:
    tail = _erfcx_of_size(x)
    return op.where(x < 0, 2 * _exp_of_square(x, 1) - tail, tail)


def _log_ndtr(x: Tensor) -> Tensor:
    t = x / _ROOT2
    tail = _erfcx_of_size(t) / 2
    return op.where(x < 0, op.log(tail) - t * t, op.log1p(-tail * _exp_of_square(t, -1)))


def _inverse_ratio(w: float) -> float:
    """erfinv(y) / y, where w is -log(1 - y * y)."""
    y = math.sqrt(-math.expm1(-w))
    return -statistics.NormalDist().inv_cdf(math.exp(-w) / (1 + y) / 2) / (_ROOT2 * y)


def _far_inverse_ratio(r: float) -> float:
    return _inverse_ratio(r**-2) * r


def _inverse(y: Tensor, product: Tensor) -> Tensor:
    """erfinv(y), given 1 - y * y without cancellation."""
    w = -op.log(product)
    far = _fitted(_far_inverse_ratio, op.rsqrt(w), 104**-0.5, 5**-0.5, 10) * op.sqrt(w)
    ratio = op.where(w < 5, _fitted(_inverse_ratio, w, 0, 5, 9), far)
    return y * op.where(product == 0, math.inf, ratio)


def _lgamma_ratio(x: float) -> float:
    return math.lgamma(x) / ((x - 1) * (x - 2))


def _lgamma(x: Tensor) -> Tensor:
    size = abs(x)
    is_small = size < 1
    roots = op.where(is_small, size, size - 2) * (size - 1)
    near = roots * _fitted(_lgamma_ratio, op.where(is_small, size + 1, size), 1, 3, 13)
    logarithm, r = op.log(size), 1 / size
    series = r * (1 / 12 + r * r * (-1 / 360 + r * r * (1 / 1260 - r * r / 1680)))
    far = (size - 0.5) * (logarithm - 1) + (math.log(2 * math.pi) - 1) / 2 + series
    result = op.where(size < 3, op.where(is_small, near - logarithm, near), far)
    sine = abs(op.sin((x - op.round(x)) * math.pi))
    result = op.where(x < 0, -op.log(sine / math.pi) - logarithm - result, result)
    return op.where(size == math.inf, math.inf, result)


def _digamma(x: Tensor) -> Tensor:
    y = op.where(x < 0, 1 - x, x)
    r = 1 / (y + 5)
    result = op.log(y + 5) - r * (0.5 + r * (1 / 12 - r * r * (1 / 120 - r * r / 252)))
    result = result - sum((1 / (y + k) for k in (4, 3, 2, 1)), 0.0) - 1 / y
    angle = (x - op.round(x)) * math.pi
    reflected = op.where(angle == 0, math.nan, result - math.pi * op.cos(angle) / op.sin(angle))
    return op.where(x < 0, reflected, result)


_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "erfc": _erfc,
    "special_erfcx": _erfcx,
    "special_log_ndtr": _log_ndtr,
    "erfinv": lambda y: _inverse(y, (1 - y) * (1 + y)),
    "special_ndtri": lambda p: _inverse(2 * p - 1, 4 * p * (1 - p)) * _ROOT2,
    "lgamma": _lgamma,
    "digamma": _digamma,
}


def _formula(name: str, x: Tensor) -> list[Tensor]:
    return [_FUNCTIONS[name](x)]


def _evaluated(name: str, x: Tensor) -> Tensor:
    """As a program, of which a plugin's compiler can make one pass."""
    if x.dtype != dtypes.float32:
        raise Declined("the bridge has it only in the precision of float32")
    return programs.run(_formula, name, x)[0] if x.size else x


for _name in _FUNCTIONS:
    lowers(_name, is_pointwise=True)(pointwise(functools.partial(_evaluated, _name), 1, "to float"))
