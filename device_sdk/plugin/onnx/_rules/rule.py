"""What an entry of the table is made of."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from device_sdk import dtypes
from device_sdk.dtypes import DType
from device_sdk.plugin.onnx._builder import Builder, Wire

#: Few operators are defined for these dtypes. The wider one holds them, and wraps as they do.
COMMON: Mapping[DType, DType] = {
    **dict.fromkeys(map(np.dtype, ("int8", "int16", "uint8", "uint16")), dtypes.int32),
    dtypes.uint32: dtypes.int64,
    dtypes.bfloat16: dtypes.float32,
}
#: For sums, and for formulas of several operators, which in float16 would round at every step.
SINGLE: Mapping[DType, DType] = {**COMMON, dtypes.float16: dtypes.float32}
UNCHANGED: Mapping[DType, DType] = {}


class Rule(NamedTuple):
    """`emit(o, *operands, **attributes)` gives an op's results, which are then cast to fit."""

    emit: Callable[..., Any]
    widens: Mapping[DType, DType] = COMMON  # the operands
    # For some operands, how many of the last axes must have their full extent. The others may be
    # left at 1 where they are broadcast. An elementwise op needs none, and any other op all.
    full_axes: Mapping[int, int] = {}


def operator(name: str, widens: Mapping[DType, DType] = COMMON, **attributes: Any) -> Rule:
    """An op that is one ONNX operator."""
    return Rule(lambda o, *operands: getattr(o, name)(*operands, **attributes), widens)


def is_float(x: Wire) -> bool:
    return x.dtype in dtypes.FLOATS


def as_number(o: Builder, x: Wire) -> Wire:
    """ONNX does not order bools."""
    return o.cast(x, dtypes.int32) if x.dtype == dtypes.bool_ else x


def plus(o: Builder, x: Wire, addend: Wire | None) -> Wire:
    return x if addend is None else o.Add(x, addend)
