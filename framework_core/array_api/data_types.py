"""Questions about dtypes. A dtype is NumPy's object, and promotes as NumPy's does."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from device_sdk.host import Device, DType, DTypeError, InvalidArgumentError, dtypes
from device_sdk.host.arguments import suggestion
from framework_core.core.arguments import checked
from framework_core.core.tensor import Tensor

_KINDS = {
    "bool": (dtypes.bool_,),
    "signed integer": dtypes.SIGNED,
    "unsigned integer": dtypes.UNSIGNED,
    "integral": dtypes.INTEGERS,
    "real floating": dtypes.FLOATS,
    "complex floating": dtypes.COMPLEX,
    "numeric": dtypes.NUMBERS,
}


@dataclass(frozen=True)
class FloatInfo:
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


@dataclass(frozen=True)
class IntegerInfo:
    bits: int
    max: int
    min: int
    dtype: DType


def _dtype_of(value: Any) -> DType:
    if value is None:  # which NumPy would read as float64
        raise DTypeError("None is not a dtype")
    return dtypes.as_dtype(value.dtype if isinstance(value, Tensor | np.ndarray) else value)


@checked
def finfo(type: Any, /) -> FloatInfo:
    """The limits of a floating dtype; for a complex one, of its parts."""
    if (dtype := _dtype_of(type)) not in dtypes.INEXACT:
        raise DTypeError(f"{dtype} is not a floating dtype")
    info = dtypes.finfo(dtype)
    eps, largest, smallest = float(info.eps), float(info.max), float(info.smallest_normal)
    return FloatInfo(info.bits, eps, largest, -largest, smallest, np.dtype(info.dtype))


@checked
def iinfo(type: Any, /) -> IntegerInfo:
    if (dtype := _dtype_of(type)) not in dtypes.INTEGERS:
        raise DTypeError(f"{dtype} is not an integer dtype")
    info = np.iinfo(dtype)
    return IntegerInfo(info.bits, info.max, info.min, dtype)


@checked
def isdtype(dtype: Any, kind: Any) -> bool:
    """`kind` is a dtype, the name of a kind such as "real floating", or a tuple of either."""
    if isinstance(kind, tuple):
        return True in [isdtype(dtype, one) for one in kind]
    if isinstance(kind, str) and kind not in _KINDS:
        raise InvalidArgumentError(f"{kind!r} is not a kind of dtype. {suggestion(kind, _KINDS)}")
    return _dtype_of(dtype) in (_KINDS[kind] if isinstance(kind, str) else (_dtype_of(kind),))


@checked
def result_type(*arrays_and_dtypes: Any) -> DType:
    """The dtype that tensors, dtypes and Python scalars promote to."""
    if not arrays_and_dtypes:
        raise InvalidArgumentError("it needs at least one tensor or dtype")
    items = [
        x.__class__ if x.__class__ in (bool, int, float, complex) else _dtype_of(x)
        for x in arrays_and_dtypes
    ]
    dtype = dtypes.promote(items)
    if all(x.device.info.has_float64 for x in arrays_and_dtypes if isinstance(x, Tensor)):
        return dtype
    return dtypes.in_single_precision(dtype, items)


def default_dtype(kind: Any, device: Device) -> DType:
    """What `int`, `float` or `complex` gives on the device."""
    dtype = dtypes.as_dtype(kind)
    return dtype if device.info.has_float64 else dtypes.in_single_precision(dtype)


@checked
def can_cast(from_: Any, to: Any, /) -> bool:
    """Whether promotion leads from one dtype to the other."""
    target = _dtype_of(to)
    return bool(dtypes.promote([_dtype_of(from_), target]) == target)
