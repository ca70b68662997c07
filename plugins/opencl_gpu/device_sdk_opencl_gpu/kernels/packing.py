"""Packs a product's constant operand once, in panels that each tile reads from end to end."""

import dataclasses
from collections.abc import Callable

import pyopencl as cl

from device_sdk.plugin import Call, Executable, Launch, Operand, Tensor
from device_sdk_opencl_gpu.kernels import movement, steps
from device_sdk_opencl_gpu.kernels.space import ceil_div
from device_sdk_opencl_gpu.runtime.device import OpenCLDevice


def is_packable(b: Tensor, columns: int) -> bool:
    """Whether it is one constant matrix, at least a panel wide."""
    batch = zip(b.shape[:-2], b.strides, strict=False)
    is_single = all(extent == 1 or stride == 0 for extent, stride in batch)
    return b.is_constant and is_single and b.size > 0 and b.shape[-1] >= columns


def with_packed(
    device: OpenCLDevice, b: Tensor, columns: int, packed: Executable, plain: Executable
) -> Executable:
    """Launches `packed` with a copy of the second input, laid out as [panel, k, columns].

    Where the device has no room for the copy, it launches `plain`.
    """
    (k, n), (k_stride, n_stride), itemsize = b.shape[-2:], b.strides[-2:], b.dtype.itemsize
    layout = (itemsize, k, n, k_stride, n_stride, columns)
    size = ceil_div(n, columns) * k * columns * itemsize

    def copier(panels: int, width: int) -> Callable[[Launch[cl.Buffer]], object]:
        shape = (panels, k, width)
        x = dataclasses.replace(b, shape=shape, strides=(columns * n_stride, k_stride, n_stride))
        out = Tensor(b.dtype, shape, (k * columns, columns, 1), itemsize)
        return movement.copy(device, Call("dsdk.copy", (x,), (out,), {})).launch

    whole, rest = divmod(n, columns)
    parts = [(0, copier(whole, columns))] + ([(whole * columns, copier(1, rest))] if rest else [])

    def launch(given: Launch[cl.Buffer]) -> None:
        a, (memory, offset, _), *others = given.inputs

        def pack(copy: cl.Buffer) -> None:
            for first, run in parts:
                x = Operand(memory, offset + first * n_stride * itemsize, None)
                run(steps.part(given, [x], Operand(copy, first * k * itemsize, None)))

        copy = device.copies.get(memory, (offset, layout), size, given.stream, pack)
        if copy is None:
            plain.launch(given)
        else:
            packed.launch(steps.part(given, [a, Operand(copy, 0, None), *others], *given.outputs))

    return Executable(launch, workspace_size=max(packed.workspace_size, plain.workspace_size))
