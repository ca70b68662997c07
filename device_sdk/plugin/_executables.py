"""Serves the `Executable` of a kernel or of a graph."""

from collections.abc import Callable, Sequence
from typing import Any

from device_sdk.abi import ffi
from device_sdk.plugin._callbacks import Handles
from device_sdk.plugin._graphs import Graph
from device_sdk.plugin._kernels import Call, Executable, Launch, Operand, Tensor
from device_sdk.plugin._objects import OK, allocations, streams
from device_sdk.symbolic.integers import example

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


def reads_of(described: Call | Graph) -> tuple[_Reads, _Reads]:
    return _reads(described.inputs), _reads(described.outputs)


def add(executable: Executable, reads: tuple[_Reads, _Reads], prepared: Any) -> None:
    """Fills in a dsdk_prepared."""
    prepared.workspace_bytes = executable.workspace_size
    prepared.executable = _prepared.add(
        (executable.launch, executable.workspace_size > 0, *reads, executable.release)
    )


def function_of(handle: Any) -> Callable[..., object]:
    return _prepared[handle][0]


def _reads(tensors: Sequence[Tensor | None]) -> _Reads:
    def read(tensor: Tensor | None) -> int:
        if tensor is None or 0 in map(example, tensor.shape):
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
