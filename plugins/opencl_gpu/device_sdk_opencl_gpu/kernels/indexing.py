"""Ops that take positions from a tensor: gather.cl and scatter_add*.cl."""

import math
from collections.abc import Iterator, Sequence

import pyopencl as cl

from device_sdk import UnsupportedError
from device_sdk.plugin import Call, Executable, Launch, Tensor
from device_sdk_opencl_gpu.kernels import movement, shares, sources, steps
from device_sdk_opencl_gpu.kernels.space import Axis, Space, axes_of, broadcast, ceil_div, simplify
from device_sdk_opencl_gpu.kernels.steps import FAULT, OUT, WORKSPACE, Step
from device_sdk_opencl_gpu.runtime.device import OpenCLDevice, Program

_GATHER = sources.Source(("indices.cl", "gather.cl"))
_SCATTER_ADD = sources.Source(("indices.cl", "scatter_add.cl"))
_RADIX, _STRETCH = 64, 16
_SORTED = sources.Source(
    ("indices.cl", "merging.cl", "scatter_add_sorted.cl"), {"RADIX": _RADIX, "STRETCH": _STRETCH}
)
_WIDEST_VECTOR = 32  # bytes, in the gpu variant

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
    return steps.independent(program, name, space.runs, (*operands, _INDICES, FAULT), plan)


def _gather(device: OpenCLDevice, call: Call) -> Executable:
    (x, indices), out = steps.required(call, 2), call.outputs[0]
    if steps.op_name(call) == "take":
        indices = broadcast(indices, out.shape, call.attributes["axis"])
    step = _moving_step(device, call, "gather", (out, x, indices), (OUT, _X))
    return steps.executable(device, call, [step])


def _on_a_copy(
    device: OpenCLDevice, call: Call, updates: Sequence[Step], workspace_size: int = 0
) -> Executable:
    """Copies x to the output, unless it is the output, and then updates that."""
    (x,), out = steps.required(call, 1), call.outputs[0]
    in_place = steps.launcher(device, call, updates)
    copying = steps.launcher(
        device, call, [movement.copy_step(device, call, out, x, (OUT, _X)), *updates]
    )

    def launch(operands: Launch[cl.Buffer]) -> None:
        source, target = operands.inputs[_X], operands.outputs[0]
        same = source.memory is target.memory and source.offset == target.offset
        (in_place if same else copying)(operands)

    return Executable(launch, workspace_size=workspace_size)


def _scatter(device: OpenCLDevice, call: Call) -> Executable:
    (_, indices, updates), out = steps.required(call, 3), call.outputs[0]
    if out.dtype.itemsize > 8:
        raise UnsupportedError("duplicate indices could mix the halves of two complex128 values")
    if indices.size == 0:
        return _on_a_copy(device, call, [])
    step = _moving_step(device, call, "scatter", (updates, out, indices), (_UPDATES, OUT))
    return _on_a_copy(device, call, [step])


def _adding_steps(
    device: OpenCLDevice, call: Call, sums: Tensor, operand: int, start: int
) -> tuple[list[Step], int]:
    """The steps, and the size of the workspace, whose first `start` bytes are taken."""
    (_, indices, updates), axis = steps.required(call, 3), call.attributes["axis"]
    dtype = sources.wrapping(updates.dtype)
    axes, indexed_axis = _walk(updates, sums, indices, axis)
    count, (update_stride, _, index_stride, _) = axes.pop(axis)
    fields = [*indexed_axis, count, update_stride, index_stride]
    columns = _space(axes, device.profile.width(sources.computed(dtype).itemsize))
    if shares.serializes(device.profile, columns.runs, count):
        program = sources.program(device, _SORTED, dtype, call)
        return _sorting_steps(device, program, axes, count, fields, operand, start)

    program = sources.program(device, _SCATTER_ADD, dtype, call)
    # Every owner reads all the indices of its columns, so more than fill the device are waste.
    owners = max(1, device.profile.parallelism // 4 // columns.runs)
    share = ceil_div(sums.shape[axis], owners)
    items = columns.runs * ceil_div(sums.shape[axis], share)
    operands, plan = (_UPDATES, operand, _INDICES, FAULT), [*columns.fields(), *fields, share]
    return [steps.step(program, "scatter_add", items, operands, plan)], start


def _sorting_steps(
    device: OpenCLDevice,
    program: Program,
    axes: Sequence[Axis],
    count: int,
    fields: Sequence[int],
    sums: int,
    start: int,
) -> tuple[list[Step], int]:
    """Columns that differ only where the indices are broadcast share one line of indices."""
    numbered: list[Axis] = []
    lines: list[Axis] = []
    for extent, strides in simplify(axes):
        number = math.prod(axis.extent for axis in lines) if strides[2] else 0
        numbered.append(Axis(extent, (*strides[:3], number)))
        lines += [numbered[-1]] if number else []
    listed, columns = Space(lines or simplify([]), 1), _space(numbered, program.width)
    start = ceil_div(start, _WIDEST_VECTOR)
    made, bank = [], 0

    def add(name: str, runs: int, block: int, *operands: int) -> None:
        plan = [*listed.fields(), *columns.fields(), *fields, start, bank, block]
        made.append(steps.independent(program, name, runs, operands, plan))

    add("list_entries", listed.runs * count, 0, _INDICES, WORKSPACE, FAULT)
    for block in _powers(2, 1, count - 1):
        stretches = ceil_div(count, min(2 * block, _STRETCH))
        add("merge_entries", listed.runs * stretches, block, WORKSPACE)
        bank = 1 - bank
    totals = 0
    for block in _powers(_RADIX, _RADIX, count):
        add("total_blocks", count // block * columns.runs, block, _UPDATES, WORKSPACE)
        totals += count // block * columns.runs
    add("add_segments", count * columns.runs, 0, _UPDATES, sums, WORKSPACE)
    lists = ceil_div(4 * listed.runs * count * program.index_dtype().itemsize, _WIDEST_VECTOR)
    return made, (start + lists + totals) * _WIDEST_VECTOR


def _powers(base: int, first: int, last: int) -> Iterator[int]:
    while first <= last:
        yield first
        first *= base


def _scatter_add(device: OpenCLDevice, call: Call) -> Executable:
    (x, indices), out = steps.required(call, 2), call.outputs[0]
    if indices.size == 0:
        return _on_a_copy(device, call, [])
    dtype = sources.computed(out.dtype)
    if dtype == out.dtype:
        return _on_a_copy(device, call, *_adding_steps(device, call, out, OUT, 0))
    strides = tuple(math.prod(out.shape[axis + 1 :]) for axis in range(len(out.shape)))
    sums = Tensor(dtype, out.shape, strides, dtype.itemsize)
    adding, size = _adding_steps(device, call, sums, WORKSPACE, sums.size * dtype.itemsize)
    widened = [
        movement.cast_step(device, call, sums, x, (WORKSPACE, _X)),
        *adding,
        movement.cast_step(device, call, out, sums, (OUT, WORKSPACE)),
    ]
    return steps.executable(device, call, widened, size)


KERNELS = {"gather": _gather, "take": _gather, "scatter": _scatter, "scatter_add": _scatter_add}
