"""The elementwise functions that are more than one op of the catalogue."""

import math
from typing import Any

import numpy as np

from device_sdk.host import DTypeError, Layout, dtypes
from framework_core.array_api.conversion import astype
from framework_core.array_api.creation import full_like, promoted, zeros_like
from framework_core.array_api.data_types import result_type
from framework_core.core.arguments import checked
from framework_core.core.tensor import Tensor, op


def _part(x: Tensor, which: int) -> Tensor:
    """The real (0) or imaginary (1) parts of a complex tensor, as a view."""
    dtype = np.dtype(f"f{x.dtype.itemsize // 2}")
    layout = Layout(dtype, x.shape, tuple(2 * stride for stride in x._layout.strides))
    return x._view(layout, which * dtype.itemsize)


def _complex_like(x: Tensor, real_part: Tensor, imaginary_part: Tensor) -> Tensor:
    result = x._blank(Layout(x.dtype, x.shape))
    op.copy(real_part, out=_part(result, 0))
    op.copy(imaginary_part, out=_part(result, 1))
    return result


@checked
def real(x: Tensor, /) -> Tensor:
    """A view."""
    return _part(x, 0) if x.dtype in dtypes.COMPLEX else x[...]


@checked
def imag(x: Tensor, /) -> Tensor:
    """A view, if `x` is complex."""
    return _part(x, 1) if x.dtype in dtypes.COMPLEX else zeros_like(x)


@checked
def conj(x: Tensor, /) -> Tensor:
    return _complex_like(x, real(x), -imag(x)) if x.dtype in dtypes.COMPLEX else op.copy(x)


@checked
def positive(x: Tensor, /) -> Tensor:
    return op.copy(x)


@checked
def square(x: Tensor, /) -> Tensor:
    return op.multiply(x, x)


@checked
def reciprocal(x: Tensor, /) -> Tensor:
    return op.divide(1.0, x)


@checked
def sign(x: Tensor, /) -> Tensor:
    """-1, 0 or 1; for a complex number other than 0, `x / abs(x)`."""
    if x.dtype not in dtypes.COMPLEX:
        return op.sign(x) + 0 if x.dtype in dtypes.FLOATS else op.sign(x)  # a kernel may keep -0
    # Scaled first, because the magnitude of a finite number may overflow.
    larger = op.maximum(op.abs(real(x)), op.abs(imag(x)))
    a, b = real(x) / larger, imag(x) / larger
    size = op.hypot(a, b)
    return _complex_like(x, *(op.where(larger == 0, 0.0, part / size) for part in (a, b)))


@checked
def copysign(x1: Tensor | float, x2: Tensor | float, /) -> Tensor:
    a, b = promoted(x1, x2)
    if a.dtype in dtypes.BITS:
        a = astype(a, result_type(a, dtypes.float16))
    return op.where(op.signbit(a) == op.signbit(b), a, -a)


@checked
def floor(x: Tensor, /) -> Tensor:
    return op.copy(x) if x.dtype in dtypes.BITS else op.floor(x)


@checked
def ceil(x: Tensor, /) -> Tensor:
    return op.copy(x) if x.dtype in dtypes.BITS else op.ceil(x)


@checked
def trunc(x: Tensor, /) -> Tensor:
    return op.copy(x) if x.dtype in dtypes.BITS else op.trunc(x)


@checked
def round(x: Tensor, /) -> Tensor:
    if x.dtype in dtypes.COMPLEX:
        return _complex_like(x, op.round(real(x)), op.round(imag(x)))
    return op.copy(x) if x.dtype in dtypes.BITS else op.round(x)


@checked
def isnan(x: Tensor, /) -> Tensor:
    if x.dtype in dtypes.COMPLEX:
        return isnan(real(x)) | isnan(imag(x))
    return zeros_like(x, dtype=bool) if x.dtype in dtypes.BITS else op.isnan(x)


@checked
def isinf(x: Tensor, /) -> Tensor:
    if x.dtype in dtypes.COMPLEX:
        return isinf(real(x)) | isinf(imag(x))
    return zeros_like(x, dtype=bool) if x.dtype in dtypes.BITS else op.abs(x) == math.inf


@checked
def isfinite(x: Tensor, /) -> Tensor:
    if x.dtype in dtypes.COMPLEX:
        return isfinite(real(x)) & isfinite(imag(x))
    return full_like(x, True, dtype=bool) if x.dtype in dtypes.BITS else op.abs(x) < math.inf


def _truth(x: Any) -> Tensor | bool:
    if isinstance(x, Tensor):
        return astype(x, dtypes.bool_, copy=False)
    if not isinstance(x, int | float | complex | np.number | np.bool_):
        raise DTypeError(f"{type(x).__name__} is neither a tensor nor a number; use asarray")
    return bool(x)


@checked
def logical_and(x1: Tensor | bool, x2: Tensor | bool, /) -> Tensor:
    return op.bitwise_and(_truth(x1), _truth(x2))


@checked
def logical_or(x1: Tensor | bool, x2: Tensor | bool, /) -> Tensor:
    return op.bitwise_or(_truth(x1), _truth(x2))


@checked
def logical_xor(x1: Tensor | bool, x2: Tensor | bool, /) -> Tensor:
    return op.bitwise_xor(_truth(x1), _truth(x2))


@checked
def logical_not(x: Tensor, /) -> Tensor:
    return op.bitwise_invert(_truth(x))


@checked
def clip(
    x: Tensor, /, min: Tensor | float | None = None, max: Tensor | float | None = None
) -> Tensor:
    """The result has the dtype of `x`, unless that is an integer and a bound is a float."""
    if x.dtype in dtypes.INTEGERS:  # a bound that no element can pass need not fit the dtype
        limits = np.iinfo(x.dtype)
        min = None if isinstance(min, int) and min <= limits.min else min
        max = None if isinstance(max, int) and max >= limits.max else max
    if min is None:
        result = op.copy(x) if max is None else op.minimum(x, max)
    else:
        result = op.maximum(x, min) if max is None else op.clip(x, min, max)
    same_kind = (result.dtype in dtypes.FLOATS) == (x.dtype in dtypes.FLOATS)
    return astype(result, x.dtype, copy=False) if same_kind else result
