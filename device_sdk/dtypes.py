"""The dtypes that a device can hold, and how they promote."""

from collections.abc import Iterable
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from device_sdk.errors import DTypeError

DType: TypeAlias = np.dtype[Any]
HostArray: TypeAlias = np.ndarray[Any, Any]
Shape: TypeAlias = tuple[int, ...]


def _named(names: str) -> tuple[DType, ...]:
    return tuple(np.dtype(name) for name in names.split())


bfloat16: DType = np.dtype(ml_dtypes.bfloat16)
bool_, int32, int64, uint32, uint64 = _named("bool int32 int64 uint32 uint64")
float16, float32, float64 = _named("float16 float32 float64")

SIGNED = _named("int8 int16 int32 int64")
UNSIGNED = _named("uint8 uint16 uint32 uint64")
INTEGERS = SIGNED + UNSIGNED
BYTES = _named("int8 uint8")
HALVES = (float16, bfloat16)
FLOATS = (*HALVES, float32, float64)
COMPLEX = _named("complex64 complex128")
INEXACT = FLOATS + COMPLEX
REAL_NUMBERS = INTEGERS + FLOATS
NUMBERS = REAL_NUMBERS + COMPLEX
BITS = (bool_, *INTEGERS)
REAL = (bool_, *REAL_NUMBERS)
ALL = REAL + COMPLEX

#: What takes the place of each double-precision dtype as a default, on a device without float64.
SINGLE = {float64: float32, COMPLEX[1]: COMPLEX[0]}

#: The type code of each dtype in the ABI.
CODES: dict[DType, int] = {
    dtype: 4 if dtype == bfloat16 else {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}[dtype.kind]
    for dtype in ALL
}
PACKED_CODES = {dtype: code << 8 | dtype.itemsize * 8 for dtype, code in CODES.items()}
BY_CODE = {(code, dtype.itemsize * 8): dtype for dtype, code in CODES.items()}


def to_abi(dtype: DType) -> tuple[int, int, int]:
    """The fields of a dsdk_dtype: code, bits and lanes."""
    return CODES[dtype], dtype.itemsize * 8, 1


def as_dtype(value: Any) -> DType:
    """The supported dtype that `value` names, in native byte order."""
    try:
        dtype: DType = np.dtype(value)
    except TypeError as error:
        raise DTypeError(f"{value!r} is not a dtype") from error
    if not dtype.isnative:
        dtype = dtype.newbyteorder("=")
    if dtype not in CODES:
        raise DTypeError(f"dtype {dtype} is not supported; use one of {', '.join(map(str, ALL))}")
    return dtype


def promote(operands: Iterable[DType | type]) -> DType:
    """NumPy's result type. `bool`, `int`, `float` and `complex` stand for weak Python scalars.

    bfloat16 promotes as float16 does, and the two together give float32.
    """
    items = list(operands)
    strong = [item for item in items if isinstance(item, np.dtype)]
    weak = [item(0) for item in items if not isinstance(item, np.dtype)]
    if bfloat16 not in strong:
        return np.result_type(*strong, *weak)
    result = np.result_type(*(float16 if item == bfloat16 else item for item in strong), *weak)
    if result != float16:
        return result
    return float32 if float16 in strong else bfloat16


def in_single_precision(dtype: DType, operands: Iterable[DType | type] = ()) -> DType:
    """A default or promoted dtype on a device without float64, unless an operand is as precise."""
    asked = any(isinstance(item, np.dtype) and item in SINGLE for item in operands)
    return dtype if asked else SINGLE.get(dtype, dtype)


def finfo(dtype: DType) -> Any:
    """`numpy.finfo`, for bfloat16 too."""
    return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]


def widen(array: HostArray) -> HostArray:
    """The array in double precision if it is inexact, else as it is."""
    if array.dtype not in INEXACT:
        return array
    with np.errstate(invalid="ignore"):
        return array.astype(np.complex128 if array.dtype in COMPLEX else float64, copy=False)


def convert(array: HostArray, dtype: DType) -> HostArray:
    """`astype` without warnings. A complex number made real loses its imaginary part."""
    if array.dtype in COMPLEX and dtype in REAL_NUMBERS:
        array = array.real
    if array.dtype == bfloat16 and dtype != bfloat16:
        array = array.astype(float32)
    with np.errstate(all="ignore"):
        return array.astype(dtype, copy=False)
