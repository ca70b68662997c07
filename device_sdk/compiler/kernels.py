"""What a kernel or a compiler accepts, and its answers to calls."""

import enum
import functools
import struct
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from device_sdk import status
from device_sdk._native import Executable, Layout
from device_sdk.ops.definition import AttributeValue, OpDef
from device_sdk.ops.values import Value
from device_sdk.runtime.device import Device
from device_sdk.runtime.plugin import Compiler, Kernel


class Accepts(enum.IntEnum):
    """The header's DSDK_ACCEPTS_ flags."""

    STRIDES = 1
    NEGATIVE_STRIDES = 2
    OFFSETS = 4
    ALIASING = 8
    EMPTY = 16
    SCALARS = 32
    BAD_INDICES = 64
    CHANNELS_LAST = 128


_TENSOR_SCALAR, _TENSOR_CONSTANT = 1, 2
_NARROW = "it indexes with 32 bits"
ATTRIBUTE_TYPES = {"int": 0, "float": 1, "string": 2, "ints": 3}

# An executable lives as long as a cached program uses it, so that cache bounds this one.
_executables: weakref.WeakValueDictionary[Any, Executable] = weakref.WeakValueDictionary()


def takes_as_it_is(kernel: Kernel | Compiler, value: Value) -> bool:
    """Whether the kernel accepts the strides and the offset of a tensor in device memory."""
    if not value.layout.contiguous:
        needed = Accepts.STRIDES | (Accepts.NEGATIVE_STRIDES if value.layout.low < 0 else 0)
        if kernel.accepts & needed != needed:
            return False
    alignment = value.alignment if value.layout.size else 0
    return not alignment or (
        bool(kernel.accepts & Accepts.OFFSETS) and alignment >= kernel.alignment
    )


def checks_indices(kernel: Kernel | Compiler, op: OpDef) -> bool:
    """Whether a launch may fail for the values that it is given."""
    has_indices = op.kind == "custom" or any(spec.indexes for spec in op.inputs)
    return has_indices and bool(kernel.accepts & Accepts.BAD_INDICES)


def _needs_wide_indices(value: Value) -> bool:
    layout = value.layout
    return max(layout.size, (layout.high - layout.low) // layout.dtype.itemsize) >= 2**31


def operand(device: Device, value: Value) -> tuple[Layout, int, int]:
    """A value's layout, alignment and flags, as the plugin is told of them."""
    cap = device._alignment_cap
    flags = _TENSOR_SCALAR * value.is_scalar | _TENSOR_CONSTANT * value.constant
    return value.layout, min(value.alignment or cap, cap), flags


def typed_attributes(op: OpDef, attributes: Mapping[str, AttributeValue]) -> tuple[Any, ...]:
    kinds = op.attributes.items()
    return tuple((name, ATTRIBUTE_TYPES[kind], _packed(attributes[name])) for name, kind in kinds)


def quoted(reason: str) -> str:
    return f'"{reason}"' if reason else "it declined without a reason"


def _described(device: Device, values: Sequence[Value | None]) -> tuple[Any, ...] | None:
    if device.info.index_bits < 64 and any(v and _needs_wide_indices(v) for v in values):
        return None
    return tuple(v and operand(device, v) for v in values)


def prepare(
    device: Device, kernel: Kernel, op: OpDef, inputs: Sequence[Value | None],
    outputs: Sequence[Value], attributes: Mapping[str, AttributeValue],
) -> Executable | str:  # fmt: skip
    """The executable for this call, or the reason why there is none."""
    if (operands := _described(device, (*inputs, *outputs))) is None:
        return _NARROW
    typed = typed_attributes(op, attributes)
    key = (device, kernel.position, operands, repr(typed))  # repr tells 0.0 from -0.0
    executable = _executables.get(key)
    if executable is None:
        executable = Executable(status.label_of(op.name), len(inputs), operands, typed)
        if (reason := executable.prepare(device, kernel.position)) is not None:
            return quoted(reason)
        executable.checks_indices = checks_indices(kernel, op)
        _executables[key] = executable
    return executable


def claim(
    device: Device, op: OpDef, inputs: Sequence[Value | None], outputs: Sequence[Value],
    attributes: Mapping[str, AttributeValue],
) -> int | str:  # fmt: skip
    """The group in which the compiler wants this call, or the reason why it does not."""
    if (operands := _described(device, (*inputs, *outputs))) is None:
        return _NARROW
    typed = typed_attributes(op, attributes)
    return _claim(device, op.qualified_name, op.version, len(inputs), operands, typed, repr(typed))


@functools.lru_cache(maxsize=4096)
def _claim(
    device: Device, op: str, version: int, input_count: int, operands: tuple[Any, ...],
    attributes: tuple[Any, ...], bits: str,
) -> int | str:  # fmt: skip
    answer = Executable(0, input_count, operands, attributes).claim(device, op, version)
    return quoted(answer) if isinstance(answer, str) else answer


def _packed(value: AttributeValue) -> int | float | str | bytes:
    return struct.pack(f"{len(value)}q", *value) if isinstance(value, tuple) else value
