"""What a kernel accepts, and the executables that it has prepared."""

import enum
import struct
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from device_sdk import status
from device_sdk._native import Executable
from device_sdk.ops.definition import AttributeValue, OpDef
from device_sdk.runtime.device import Device
from device_sdk.runtime.plugin import Kernel
from device_sdk.runtime.values import Value


class Accepts(enum.IntEnum):
    """The header's DSDK_ACCEPTS_ flags."""

    STRIDES = 1
    NEGATIVE_STRIDES = 2
    OFFSETS = 4
    ALIASING = 8
    EMPTY = 16
    SCALARS = 32
    BAD_INDICES = 64


_TENSOR_SCALAR, _TENSOR_CONSTANT = 1, 2
ATTRIBUTE_TYPES = {"int": 0, "float": 1, "string": 2, "ints": 3}

# An executable lives as long as a cached program uses it, so that cache bounds this one.
_executables: weakref.WeakValueDictionary[Any, Executable] = weakref.WeakValueDictionary()


def takes_as_it_is(kernel: Kernel, value: Value) -> bool:
    """Whether the kernel accepts the strides and the offset of a tensor in device memory."""
    if not value.layout.contiguous:
        needed = Accepts.STRIDES | (Accepts.NEGATIVE_STRIDES if value.layout.low < 0 else 0)
        if kernel.accepts & needed != needed:
            return False
    alignment = value.alignment if value.layout.size else 0
    return not alignment or (
        bool(kernel.accepts & Accepts.OFFSETS) and alignment >= kernel.alignment
    )


def _needs_wide_indices(value: Value) -> bool:
    layout = value.layout
    return max(layout.size, (layout.high - layout.low) // layout.dtype.itemsize) >= 2**31


def prepare(
    device: Device, kernel: Kernel, op: OpDef, inputs: Sequence[Value | None],
    outputs: Sequence[Value], attributes: Mapping[str, AttributeValue],
) -> Executable | str:  # fmt: skip
    """The executable for this call, or the reason why there is none."""
    values = (*inputs, *outputs)
    if device.info.index_bits < 64 and any(v and _needs_wide_indices(v) for v in values):
        return "it indexes with 32 bits"
    cap = device._alignment_cap
    operands = tuple(
        v and (v.layout, min(v.alignment or cap, cap), _flags(v))  #
        for v in values
    )
    typed = tuple(
        (name, ATTRIBUTE_TYPES[kind], _packed(attributes[name]))
        for name, kind in op.attributes.items()
    )
    key = (device, kernel.position, operands, repr(typed))  # repr tells 0.0 from -0.0
    executable: Executable | str | None = _executables.get(key)
    if executable is None:
        label = status.label_of(op.name)
        executable = Executable.prepare(
            device, kernel.position, label, len(inputs), operands, typed
        )
        if isinstance(executable, str):
            return f'"{executable}"' if executable else "it declined without a reason"
        _executables[key] = executable
    return executable


def _flags(value: Value) -> int:
    return _TENSOR_SCALAR * value.is_scalar | _TENSOR_CONSTANT * value.constant


def _packed(value: AttributeValue) -> int | float | str | bytes:
    return struct.pack(f"{len(value)}q", *value) if isinstance(value, tuple) else value
