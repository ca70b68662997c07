"""Ops that take positions from a tensor: gather.cl and scatter_add.cl."""

import math
from collections.abc import Sequence

import pyopencl as cl

from device_sdk import UnsupportedError
from device_sdk.plugin import Call, Executable, Launch, Tensor
from device_sdk_opencl_gpu.kernels import movement, sources, steps
from device_sdk_opencl_gpu.kernels.space import Axis, Space, axes_of, broadcast, ceil_div, simplify
from device_sdk_opencl_gpu.kernels.steps import FAULT, OUT, WORKSPACE, Step
from device_sdk_opencl_gpu.runtime.device import OpenCLDevice

_GATHER = sources.Source(("indices.cl", "gather.cl"))
_SCATTER_ADD = sources.Source(("indices.cl", "scatter_add.cl"))

_X, _INDICES, _UPDATES = range(3)


def _walk(
    plain: Tensor, indexed: Tensor, indices: Tensor, axis: int
) -> tuple[list[Axis], list[int]]:
    """The axes of the walk over `plain`, and the fields of an IndexedAxis."""
    axes = axes_of(plain.shape, plain, indexed, indices)
    extent, (plain_stride, stride, index_stride, _) = axes[axis]
    axes[axis] = Axis(extent, (plain_stride, 0, index_stride, 0))
    return axes, [indexed.shape[axis], stride, indices.dtype.itemsize == 8]


def _space(axes: Sequence[Axis], width: int) -> Space:
    """A run can be longer than one element only if its elements share an index."""
    simple = simplify(axes)
    return Space(simple, width if simple[0].strides[2] == 0 else 1)


def _moving_step(
    device: OpenCLDevice, call: Call, name: str, tensors: Sequence[Tensor], operands: Sequence[int]
) -> Step:
    plain, indexed, indices = movement.as_words(*tensors)
    program = sources.program(device, _GATHER, plain.dtype, call)
    axes, indexed_axis = _walk(plain, indexed, indices, call.attributes["axis"])
    space = _space(axes, program.width)
    plan = space.fields() + indexed_axis
    return steps.independent(device, program, name, space.runs, (*operands, _INDICES, FAULT), plan)


def _gather(device: OpenCLDevice, call: Call) -> Executable:
    (x, indices), out = steps.required(call, 2), call.outputs[0]
    if steps.op_name(call) == "take":
        indices = broadcast(indices, out.shape, call.attributes["axis"])
    return steps.executable(
        device, call, [_moving_step(device, call, "gather", (out, x, indices), (OUT, _X))]
    )


def _on_a_copy(device: OpenCLDevice, call: Call, update: Step | None) -> Executable:
    """Copies x to the output, unless it is the output, and then updates that."""
    (x,), out = steps.required(call, 1), call.outputs[0]
    updates = [update] if update else []
    in_place = steps.launcher(device, call, updates)
    copying = steps.launcher(
        device, call, [movement.copy_step(device, call, out, x, (OUT, _X)), *updates]
    )

    def launch(operands: Launch[cl.Buffer]) -> None:
        source, target = operands.inputs[_X], operands.outputs[0]
        same = source.memory is target.memory and source.offset == target.offset
        (in_place if same else copying)(operands)

    return Executable(launch)


def _scatter(device: OpenCLDevice, call: Call) -> Executable:
    (_, indices, updates), out = steps.required(call, 3), call.outputs[0]
    if out.dtype.itemsize > 8:
        raise UnsupportedError("duplicate indices could mix the halves of two complex128 values")
    if indices.size == 0:
        return _on_a_copy(device, call, None)
    step = _moving_step(device, call, "scatter", (updates, out, indices), (_UPDATES, OUT))
    return _on_a_copy(device, call, step)


def _adding_step(device: OpenCLDevice, call: Call, sums: Tensor, operand: int) -> Step:
    (_, indices, updates), axis = steps.required(call, 3), call.attributes["axis"]
    program = sources.program(device, _SCATTER_ADD, sources.wrapping(updates.dtype), call)
    axes, indexed_axis = _walk(updates, sums, indices, axis)
    count, (update_stride, _, index_stride, _) = axes.pop(axis)
    columns = _space(axes, program.width)
    # Every owner reads all the indices of its columns, so more than fill the device are waste.
    owners = max(1, device.profile.parallelism // 4 // columns.runs)
    share = ceil_div(sums.shape[axis], owners)
    items = columns.runs * ceil_div(sums.shape[axis], share)
    plan = [*columns.fields(), *indexed_axis, count, update_stride, index_stride, share]
    operands = (_UPDATES, operand, _INDICES, FAULT)
    return steps.step(device, program, "scatter_add", items, operands, plan)


def _scatter_add(device: OpenCLDevice, call: Call) -> Executable:
    (x, indices), out = steps.required(call, 2), call.outputs[0]
    if indices.size == 0:
        return _on_a_copy(device, call, None)
    dtype = sources.computed(out.dtype)
    if dtype == out.dtype:
        return _on_a_copy(device, call, _adding_step(device, call, out, OUT))
    strides = tuple(math.prod(out.shape[axis + 1 :]) for axis in range(len(out.shape)))
    sums = Tensor(dtype, out.shape, strides, dtype.itemsize)
    widened = [
        movement.cast_step(device, call, sums, x, (WORKSPACE, _X)),
        _adding_step(device, call, sums, WORKSPACE),
        movement.cast_step(device, call, out, sums, (OUT, WORKSPACE)),
    ]
    return steps.executable(device, call, widened, sums.size * dtype.itemsize)


KERNELS = [
    *steps.kernels(["gather", "take"], _gather),
    *steps.kernels(["scatter"], _scatter),
    *steps.kernels(["scatter_add"], _scatter_add),
]
