"""Serves `Kernel` objects as a dsdk_kernel_table."""

from collections.abc import Sequence
from typing import Any, NamedTuple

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


class _Prepared(NamedTuple):
    executable: Executable
    inputs: tuple[tuple[int, int], ...]  # each operand's position, and what to read of it
    outputs: tuple[tuple[int, int], ...]


_prepared = Handles[_Prepared]("dsdk_executable *")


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
        prepared.executable = _prepared.add(_Prepared(executable, *reads))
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


def _reads(tensors: Sequence[Tensor | None]) -> tuple[tuple[int, int], ...]:
    def read(tensor: Tensor | None) -> int:
        if tensor is None or tensor.size == 0:
            return _NOTHING
        return tensor.dtype.itemsize if tensor.is_scalar else _MEMORY

    return tuple(enumerate(map(read, tensors)))


def _operands(tensors: Any, reads: tuple[tuple[int, int], ...]) -> list[Operand[Any]]:
    operands = []
    for position, read in reads:
        if read == _MEMORY:
            tensor = tensors[position]
            # A named tuple's own constructor takes twice as long.
            operand = tuple.__new__(Operand, (allocations[tensor.memory], tensor.offset, None))
        elif read == _NOTHING:
            operand = _ABSENT
        else:
            operand = Operand(None, 0, ffi.buffer(tensors[position].scalar, read)[:])
        operands.append(operand)
    return operands


def launch(device: Any, call: Any, sink: Any) -> int:
    executable, input_reads, output_reads = _prepared[call.executable]
    workspace = _ABSENT
    if executable.workspace_size:
        workspace = Operand(allocations[call.workspace], call.workspace_offset, None)
    inputs, outputs = _operands(call.inputs, input_reads), _operands(call.outputs, output_reads)
    stream = streams.get(call.stream)
    executable.launch(Launch(stream, sink.correlation_id, inputs, outputs, workspace))
    return OK


def release(device: Any, handle: Any) -> None:
    executable = _prepared.pop(handle).executable
    if executable.release is not None:
        executable.release()
