"""An executable is a list of kernel launches, with all but their operands worked out."""

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from device_sdk import OutOfMemoryError
from device_sdk.plugin import Accepts, Call, Executable, Kernel, Launch, Operand, Tensor
from device_sdk_opencl_gpu.kernels.space import ceil_div
from device_sdk_opencl_gpu.runtime.device import OpenCLDevice, Program

# A step names each of its operands by an input's position, or by one of these.
OUT, WORKSPACE, ABSENT, FAULT = -4, -3, -2, -1

_ABSENT = (None, 0, None)
_EVERYTHING = ~Accepts.DENSE


class Step(NamedTuple):
    kernel: cl.Kernel
    global_size: tuple[int]
    local_size: tuple[int]
    operands: Sequence[int]
    plan: cl.Buffer


def kernels(
    ops: Iterable[str], prepare: Callable[[OpenCLDevice, Call], Executable]
) -> list[Kernel]:
    return [Kernel(f"dsdk.{op}", prepare, accepts=_EVERYTHING) for op in ops]


def op_name(call: Call) -> str:
    return call.op.removeprefix("dsdk.")


def required(call: Call, count: int) -> list[Tensor]:
    """The first inputs, which are not optional."""
    return [x for x in call.inputs[:count] if x is not None]


def step(
    device: OpenCLDevice, program: Program, name: str, items: int, operands: Sequence[int],
    plan: Sequence[int],
) -> Step:  # fmt: skip
    """Runs at least `items` work-items. `plan` has the fields of the kernel's last argument."""
    flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
    try:
        buffer = cl.Buffer(device.context, flags, hostbuf=np.array(plan, program.index_dtype))
    except cl.MemoryError as error:
        raise OutOfMemoryError(str(error)) from None
    size = ceil_div(items, program.group) * program.group
    return Step(program.kernels[name], (size,), (program.group,), operands, buffer)


def independent(
    device: OpenCLDevice, program: Program, name: str, runs: int, operands: Sequence[int],
    plan: Sequence[int],
) -> Step:  # fmt: skip
    """A step of a kernel that loops with FOR_RUNS."""
    return step(device, program, name, ceil_div(runs, device.profile.stint), operands, plan)


def launcher(steps: Sequence[Step]) -> Callable[[Launch[cl.Buffer]], None]:
    checks_indices = any(FAULT in step.operands for step in steps)

    def launch(call: Launch[cl.Buffer]) -> None:
        stream = call.stream
        fault = (stream.faults, call.correlation_id, None)
        table: tuple[Operand[cl.Buffer] | tuple[Any, int, None], ...]
        table = (*call.inputs, call.outputs[0], call.workspace, _ABSENT, fault)
        with stream.lock:
            if checks_indices:
                stream.may_have_fault = True
            for kernel, global_size, local_size, operands, plan in steps:
                arguments: list[Any] = [stream.queue, global_size, local_size]
                for operand in operands:
                    memory, offset, scalar = table[operand]
                    arguments += memory, int.from_bytes(scalar, sys.byteorder) if scalar else offset
                stream.last = None
                try:
                    stream.last = kernel(*arguments, plan)
                except cl.MemoryError as error:
                    raise OutOfMemoryError(str(error)) from None
            stream.queue.flush()

    return launch


def executable(steps: Sequence[Step], workspace_size: int = 0) -> Executable:
    return Executable(launcher(steps), workspace_size=workspace_size)
