"""Elementwise functions and matmul. Most are the catalogue's native ops themselves."""

from device_sdk import dtypes
from framework_core.creation import full
from framework_core.tensor import Tensor, ops

abs = ops.abs
acos = ops.acos
add = ops.add
asin = ops.asin
atan = ops.atan
atan2 = ops.atan2
bitwise_and = ops.bitwise_and
bitwise_invert = ops.bitwise_invert
bitwise_left_shift = ops.bitwise_left_shift
bitwise_or = ops.bitwise_or
bitwise_right_shift = ops.bitwise_right_shift
bitwise_xor = ops.bitwise_xor
cos = ops.cos
divide = ops.divide
equal = ops.equal
erf = ops.erf
exp = ops.exp
expm1 = ops.expm1
floor_divide = ops.floor_divide
greater = ops.greater
greater_equal = ops.greater_equal
less = ops.less
less_equal = ops.less_equal
log = ops.log
log1p = ops.log1p
matmul = ops.matmul
maximum = ops.maximum
minimum = ops.minimum
multiply = ops.multiply
negative = ops.negative
not_equal = ops.not_equal
pow = ops.pow
remainder = ops.remainder
sign = ops.sign
sin = ops.sin
sqrt = ops.sqrt
subtract = ops.subtract
tanh = ops.tanh
where = ops.where


def _rounded(name: str, x: Tensor) -> Tensor:
    result: Tensor = ops.copy(x) if x.dtype in dtypes.BITS else getattr(ops, name)(x)
    return result


def floor(x: Tensor, /) -> Tensor:
    return _rounded("floor", x)


def ceil(x: Tensor, /) -> Tensor:
    return _rounded("ceil", x)


def round(x: Tensor, /) -> Tensor:
    return _rounded("round", x)


def trunc(x: Tensor, /) -> Tensor:
    return _rounded("trunc", x)


def isnan(x: Tensor, /) -> Tensor:
    result: Tensor = (
        full(x.shape, False, device=x.device) if x.dtype in dtypes.BITS else ops.isnan(x)
    )
    return result


def clip(
    x: Tensor, /, min: Tensor | float | None = None, max: Tensor | float | None = None
) -> Tensor:
    if min is None:
        result: Tensor = ops.copy(x) if max is None else ops.minimum(x, max)
    else:
        result = ops.maximum(x, min) if max is None else ops.clip(x, min, max)
    return result
