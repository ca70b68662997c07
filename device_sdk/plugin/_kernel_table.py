"""Serves `Kernel` objects as a dsdk_kernel_table."""

from collections.abc import Callable, Sequence
from typing import Any

from device_sdk import dtypes
from device_sdk.abi import C, ffi
from device_sdk.errors import UnsupportedError
from device_sdk.plugin._callbacks import Arena, Handles, text_of
from device_sdk.plugin._kernels import Call, Executable, Kernel, Launch, Operand, Tensor
from device_sdk.plugin._objects import OK, allocations, checked, devices, streams
from device_sdk.plugin._plugins import Plugin

_DTYPES = {(code, dtype.itemsize * 8): dtype for dtype, code in dtypes.CODES.items()}
_ABSENT: Operand[Any] = Operand(None, 0, None)

# What a launch reads of an operand. A positive number is the size of a host scalar.
_MEMORY, _NOTHING = 0, -1
_Reads = tuple[tuple[int, int], ...]  # each operand's position, and what to read of it

# A launch takes a few microseconds, in which these classes' own constructors would be felt.
_new_tuple, _new_object = tuple.__new__, object.__new__

#: An executable's launch, whether it has a workspace, its inputs, its outputs and its release.
_prepared = Handles[
    tuple[Callable[..., object], bool, _Reads, _Reads, Callable[[], object] | None]
]("dsdk_executable *")


def table(plugin: Plugin, arena: Arena) -> Any:
    kernels = list(plugin.kernels)
    if not kernels:
        return None

    def prepare(device: Any, call: Any, prepared: Any, sink: Any) -> int:
        kernel = kernels[int(ffi.cast("uintptr_t", call.kernel_data))]
        described = _call(kernel, call)
        executable = checked(kernel.prepare(devices[device], described), Executable, "prepare")
        prepared.workspace_bytes = executable.workspace_size
        reads = (_reads(described.inputs), _reads(described.outputs))
        prepared.executable = _prepared.add(
            (executable.launch, executable.workspace_size > 0, *reads, executable.release)
        )
        return OK

    shared = arena.struct("dsdk_kernel", prepare=prepare, launch=launch, release=release)
    entries = []
    for position, kernel in enumerate(kernels):
        if not isinstance(kernel, Kernel):
            raise TypeError(f"kernels must hold Kernel objects, not {kernel!r}")
        entry = arena.new("dsdk_kernel *", shared[0])
        entry.op, entry.op_version = arena.string(kernel.op), kernel.op_version
        entry.accepts, entry.alignment = kernel.accepts.value, kernel.alignment
        entry.data = ffi.cast("void *", position)
        entries.append(entry)
    pointers = arena.new("dsdk_kernel *[]", entries)
    return arena.struct("dsdk_kernel_table", kernel_count=len(entries), kernels=pointers)


def _call(kernel: Kernel, call: Any) -> Call:
    inputs = (call.inputs[i] for i in range(call.input_count))
    attributes = (call.attributes[i] for i in range(call.attribute_count))
    return Call(
        kernel.op,
        tuple(_tensor(x) if x else None for x in inputs),
        tuple(_tensor(call.outputs[i]) for i in range(call.output_count)),
        {text_of(attribute.name): _value(attribute) for attribute in attributes},
    )


def _ints(pointer: Any, count: int) -> tuple[int, ...]:
    return tuple(ffi.unpack(pointer, count)) if count else ()


def _tensor(tensor: Any) -> Tensor:
    code, bits, lanes = tensor.dtype.code, tensor.dtype.bits, tensor.dtype.lanes
    if (code, bits) not in _DTYPES or lanes != 1:
        raise UnsupportedError(f"the dtype with code {code}, {bits} bits, {lanes} lanes is unknown")
    return Tensor(
        _DTYPES[code, bits],
        _ints(tensor.shape, tensor.rank),
        _ints(tensor.strides, tensor.rank),
        tensor.alignment,
        is_scalar=bool(tensor.flags & C.DSDK_TENSOR_SCALAR),
        is_constant=bool(tensor.flags & C.DSDK_TENSOR_CONSTANT),
    )


def _value(attribute: Any) -> Any:
    if attribute.type == C.DSDK_ATTRIBUTE_INT:
        return attribute.int_value
    if attribute.type == C.DSDK_ATTRIBUTE_FLOAT:
        return attribute.float_value
    if attribute.type == C.DSDK_ATTRIBUTE_STRING:
        return text_of(attribute.string_value)
    if attribute.type == C.DSDK_ATTRIBUTE_INTS:
        return _ints(attribute.ints, attribute.int_count)
    raise UnsupportedError(f"the attribute {text_of(attribute.name)} has an unknown type")


def _reads(tensors: Sequence[Tensor | None]) -> _Reads:
    def read(tensor: Tensor | None) -> int:
        if tensor is None or tensor.size == 0:
            return _NOTHING
        return tensor.dtype.itemsize if tensor.is_scalar else _MEMORY

    return tuple(enumerate(map(read, tensors)))


def _operands(tensors: Any, reads: _Reads) -> list[Operand[Any]]:
    operands = []
    for position, read in reads:
        if not read:
            tensor = tensors[position]
            operand = allocations[tensor.memory]
            if offset := tensor.offset:
                operand = _new_tuple(Operand, (operand[0], offset, None))
        elif read == _NOTHING:
            operand = _ABSENT
        else:
            operand = _new_tuple(Operand, (None, 0, ffi.buffer(tensors[position].scalar, read)[:]))
        operands.append(operand)
    return operands


def launch(device: Any, call: Any, sink: Any) -> int:
    run, has_workspace, input_reads, output_reads, _ = _prepared[call.executable]
    filled = _new_object(Launch)
    filled.stream = streams.get(call.stream)
    filled.correlation_id = sink.correlation_id
    filled.inputs = _operands(call.inputs, input_reads)
    filled.outputs = _operands(call.outputs, output_reads)
    filled.workspace = _ABSENT
    if has_workspace:
        filled.workspace = Operand(allocations[call.workspace].memory, call.workspace_offset, None)
    run(filled)
    return OK


def release(device: Any, handle: Any) -> None:
    *_, on_release = _prepared.pop(handle)
    if on_release is not None:
        on_release()
