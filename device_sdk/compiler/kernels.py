"""What a kernel or a compiler accepts, and its answers to calls."""

import enum
import functools
import struct
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

from device_sdk import status
from device_sdk._native import Executable, Layout
from device_sdk.compiler.steps import KernelCall
from device_sdk.ops.definition import AttributeValue, OpDef
from device_sdk.ops.values import Value
from device_sdk.runtime.device import Device
from device_sdk.runtime.tables import Compiler, Kernel
from device_sdk.symbolic.integers import SymInt, example, simplified
from device_sdk.symbolic.recipes import Deferred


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


TENSOR_SCALAR, _TENSOR_CONSTANT = 1, 2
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
    flags = TENSOR_SCALAR * value.is_scalar | _TENSOR_CONSTANT * value.constant
    return value.layout, min(value.alignment or cap, cap), flags


def typed_attributes(op: OpDef, attributes: Mapping[str, AttributeValue]) -> tuple[Any, ...]:
    """At their examples."""
    kinds = op.attributes.items()
    return tuple((name, ATTRIBUTE_TYPES[kind], _packed(attributes[name])) for name, kind in kinds)


def integers_of(attribute: AttributeValue) -> tuple[Any, ...]:
    """An attribute's integers if any of them is symbolic, and otherwise none."""
    listed = tuple(map(simplified, attribute if type(attribute) is tuple else (attribute,)))
    return listed if any(type(n) is SymInt for n in listed) else ()


def deferred_attributes(op: OpDef, attributes: Mapping[str, AttributeValue]) -> tuple[Any, ...]:
    """As `typed_attributes`, for a recipe."""

    def deferred(value: Any) -> Any:
        is_list = type(value) is tuple
        return Deferred(struct.Struct(f"{len(value)}q").pack, *value) if is_list else value

    return tuple(
        (name, kind, deferred(attributes[name]) if integers_of(attributes[name]) else fixed)
        for name, kind, fixed in typed_attributes(op, attributes)
    )


def quoted(reason: str) -> str:
    return f'"{reason}"' if reason else "it declined without a reason"


class Request(NamedTuple):
    """A call as the plugin is told of it."""

    input_count: int
    operands: tuple[Any, ...]
    attributes: tuple[Any, ...]
    bits: str  # the attributes' repr, by which a cache tells 0.0 from -0.0

    def executable(self, label: int) -> Executable:
        return Executable(label, self.input_count, self.operands, self.attributes)


def _request(device: Device, call: KernelCall) -> Request | None:
    """None if the device's indices are too narrow."""
    values = (*call.inputs, *call.outputs)
    if device.info.index_bits < 64 and any(v and _needs_wide_indices(v) for v in values):
        return None
    operands = tuple(v and (v.layout.example, *operand(device, v)[1:]) for v in values)
    typed = typed_attributes(call.op, call.signature.attributes)
    return Request(len(call.inputs), operands, typed, repr(typed))


def prepare(device: Device, kernel: Kernel, call: KernelCall) -> Executable | Deferred | str:
    """The executable for this call, or the reason why there is none."""
    if (request := _request(device, call)) is None:
        return _NARROW
    key = (device, kernel.position, request.operands, request.bits)
    executable = _executables.get(key)
    if executable is None:
        executable = request.executable(status.label_of(call.op.name))
        if (reason := executable.prepare(device, kernel.position)) is not None:
            return quoted(reason)
        executable.checks_indices = checks_indices(kernel, call.op)
        _executables[key] = executable
    values, attributes = (*call.inputs, *call.outputs), call.signature.attributes
    if any(v and v.layout.is_symbolic for v in values) or any(
        map(integers_of, attributes.values())
    ):
        operands = tuple(v and operand(device, v) for v in values)
        typed = deferred_attributes(call.op, attributes)
        return Deferred(Executable.resized, executable, device, operands, typed)
    return executable


def claim(device: Device, call: KernelCall) -> int | str:
    """The group in which the compiler wants this call, or the reason why it does not."""
    request = _request(device, call)
    return (
        claim_request(device, call.op.qualified_name, call.op.version, request)
        if request
        else _NARROW
    )


@functools.lru_cache(maxsize=4096)
def claim_request(device: Device, op: str, version: int, request: Request) -> int | str:
    answer = request.executable(0).claim(device, op, version)
    return quoted(answer) if isinstance(answer, str) else answer


def _packed(value: AttributeValue) -> int | float | str | bytes:
    if isinstance(value, tuple):
        return struct.pack(f"{len(value)}q", *map(example, value))
    fixed: int | float | str = example(value)
    return fixed
