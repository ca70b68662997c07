"""Pieces that the ops' rules and decompositions share."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from device_sdk import dtypes
from device_sdk import layout as views
from device_sdk._native import Layout
from device_sdk.dtypes import DType, Shape
from device_sdk.errors import DTypeError, InvalidArgumentError
from device_sdk.ops.definition import Operand, Signature


def common_dtype(operands: Sequence[Operand], allowed: tuple[DType, ...]) -> DType:
    """The dtype in which an op computes. Integers become floats for ops that have no integers."""
    dtype = dtypes.promote(x.dtype if isinstance(x, Layout) else x for x in operands if x)
    if dtype in dtypes.BITS and dtypes.int64 not in allowed and dtypes.float64 in allowed:
        return dtypes.promote([dtype, dtypes.float16])
    if dtype not in allowed:
        raise DTypeError(f"it is not defined for {dtype}")
    return dtype


def shape_of(operand: Operand) -> Shape:
    return operand.shape if isinstance(operand, Layout) else ()


def view(operand: Operand, dtype: DType, shape: Shape | None = None) -> Layout:
    """The operand in `dtype`, broadcast to `shape`."""
    if not isinstance(operand, Layout) or operand.dtype != dtype:
        operand = Layout(dtype, shape_of(operand))
    return operand if shape is None else views.broadcast_to(operand, shape)


def optional_view(operand: Operand, dtype: DType, shape: Shape) -> Layout | None:
    return None if operand is None else view(operand, dtype, shape)


def flattened(layout: Layout, shape: Shape, position: int) -> tuple[Layout, tuple[int, ...]]:
    """The operand reshaped, and its position if that takes a dense copy first."""
    reshaped = views.reshape(layout, shape)
    return (reshaped, ()) if reshaped else (Layout(layout.dtype, shape), (position,))


def one_of(value: Any, choices: Sequence[str], what: str) -> str:
    if value not in choices:
        raise InvalidArgumentError(f"{what} must be one of {', '.join(choices)}, not {value!r}")
    return str(value)


def keeping_shape(allowed: tuple[DType, ...], result: DType | None = None) -> Callable[..., Any]:
    """The rule of an op that works along one axis, and whose result has its operand's shape."""

    def rule(x: Layout, *, axis: int = -1) -> Signature:
        dtype = common_dtype([x], allowed)
        out = Layout(dtype if result is None else result, x.shape)
        attributes = {"axis": views.normalize_axis(axis, len(x.shape))}
        return Signature([view(x, dtype)], [out], attributes)

    return rule


def in_float32(decomposition: Callable[..., Any]) -> Callable[..., Any]:
    """Runs a decomposition in float32 for the half types, so that it rounds only once."""

    @functools.wraps(decomposition)
    def widened(o: Any, *operands: Any, **attributes: Any) -> Any:
        dtype = operands[0].dtype
        if dtype not in dtypes.HALVES:
            return decomposition(o, *operands, **attributes)
        wide = (
            o.cast(x, dtype=dtypes.float32) if x and x.dtype in dtypes.HALVES else x
            for x in operands
        )
        return o.cast(decomposition(o, *wide, **attributes), dtype=dtype)

    return widened
