"""An executable is a list of kernel launches, with all but their operands worked out."""

import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from device_sdk.plugin import Call, Executable, Launch, Operand, Tensor, TraceKind
from device_sdk_opencl_gpu.kernels.space import Space, axes_of, ceil_div, simplify
from device_sdk_opencl_gpu.runtime import bursts, limits
from device_sdk_opencl_gpu.runtime.device import OpenCLDevice, Program
from device_sdk_opencl_gpu.runtime.reports import error_of_call

# A step names each of its operands by an input's position, or by one of these. Output N is OUT - N.
OUT, WORKSPACE, ABSENT, FAULT = -4, -3, -2, -1

Ints = Sequence[int]


class Step(NamedTuple):
    kernel: cl.Kernel
    global_size: tuple[int]
    local_size: tuple[int]
    operands: Sequence[int]
    plan: cl.Buffer


def op_name(call: Call) -> str:
    return call.op.removeprefix("dsdk.")


def required(call: Call, count: int) -> list[Tensor]:
    """The first inputs, which are not optional."""
    return [x for x in call.inputs[:count] if x is not None]


def step(program: Program, name: str, items: int, operands: Ints, plan: Ints) -> Step:
    """Runs at least `items` work-items. `plan` has the fields of the kernel's last argument."""
    flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
    try:
        buffer = cl.Buffer(program.context, flags, hostbuf=np.array(plan, program.index_dtype))
    except cl.Error as error:
        raise error_of_call(error) from None
    size = ceil_div(items, program.group) * program.group
    return Step(program.kernels[name], (size,), (program.group,), operands, buffer)


def independent(program: Program, name: str, runs: int, operands: Ints, plan: Ints) -> Step:
    """A step of a kernel that loops with FOR_RUNS."""
    return step(program, name, ceil_div(runs, program.profile.stint), operands, plan)


def per_element(
    program: Program, name: str, tensors: Sequence[Tensor | None], operands: Ints, plan: Ints = ()
) -> Step:
    """A step over the elements of the first tensor. `plan` follows the Space of all of them."""
    assert tensors[0] is not None
    space = Space(simplify(axes_of(tensors[0].shape, *tensors)), program.width)
    return independent(program, name, space.runs, operands, [*space.fields(), *plan])


def launcher(
    device: OpenCLDevice, call: Call, steps: Sequence[Step]
) -> Callable[[Launch[cl.Buffer]], None]:
    """A launch joins its operands' triples into one tuple, from which each step picks its own."""
    limits.require_room()  # PoCL compiles again at a kernel's first launch of each size
    scalars = [i for i, x in enumerate(call.inputs) if x is not None and x.is_scalar]
    checks_indices = any(FAULT in step.operands for step in steps)
    fixed = (*(step.plan for step in steps), None, 0, None)
    outputs = range(OUT, OUT - len(call.outputs), -1)
    order = [ABSENT, WORKSPACE, *outputs, *range(len(call.inputs)), *[FAULT] * checks_indices]

    def picker(number: int) -> Callable[[tuple[Any, ...]], Any]:
        places: list[int] = []
        for operand in steps[number].operands:
            start = len(steps) + 3 * order.index(operand)
            places += start, -1 - scalars.index(operand) if operand in scalars else start + 1
        return operator.itemgetter(*places, number)

    prepared = [(s.kernel, s.global_size, s.local_size, picker(i)) for i, s in enumerate(steps)]
    largest = max(x.size for x in (*call.inputs, *call.outputs) if x is not None)
    batched = device.is_cpu and largest <= bursts.SMALL
    enqueue, kind = cl.enqueue_nd_range_kernel, TraceKind.KERNEL

    def launch(given: Launch[cl.Buffer]) -> None:
        stream, inputs = given.stream, given.inputs
        joined: tuple[Any, ...] = sum(inputs, sum(given.outputs, fixed + given.workspace))
        with stream.lock:
            queue = stream.queue
            if batched:
                stream.batcher.before_small_launch()
            else:
                stream.batcher.end_burst()
            if checks_indices:
                joined += (stream.faults, stream.fault_offset(given.correlation_id), None)
            if scalars:
                joined += tuple(_bits(inputs[position]) for position in reversed(scalars))
            for kernel, global_size, local_size, pick in prepared:
                kernel.set_args(*pick(joined))
                stream.last = None
                try:
                    event = enqueue(queue, kernel, global_size, local_size)
                except cl.Error as error:
                    raise error_of_call(error) from None
                stream.note(event, kind, given.correlation_id)
            queue.flush()

    return launch


def part(
    given: Launch[cl.Buffer], inputs: Sequence[Operand[cl.Buffer]], out: Operand[cl.Buffer]
) -> Launch[cl.Buffer]:
    """The launch of an executable that does a part of another's work."""
    return Launch(given.stream, given.correlation_id, inputs, [out], given.workspace)


def _bits(operand: Operand[cl.Buffer]) -> int:
    return int.from_bytes(operand.scalar or b"", sys.byteorder)


def executable(
    device: OpenCLDevice, call: Call, steps: Sequence[Step], workspace_size: int = 0
) -> Executable:
    return Executable(launcher(device, call, steps), workspace_size=workspace_size)
