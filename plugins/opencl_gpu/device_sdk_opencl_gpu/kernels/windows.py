"""Pooling and depthwise convolution: windows.cl. Also the geometry of every convolution."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from device_sdk import UnsupportedError
from device_sdk.plugin import Call, Executable, Tensor
from device_sdk_opencl_gpu.kernels import shares, sources, steps, teams
from device_sdk_opencl_gpu.kernels.space import Axis, Space, axes_of, ceil_div, simplify
from device_sdk_opencl_gpu.kernels.steps import ABSENT, OUT, WORKSPACE, Step
from device_sdk_opencl_gpu.runtime.device import OpenCLDevice, Program

_KINDS = ("max", "winner", "mean", "mean_of_pixels", "filter")
_SOURCE = sources.Source(
    ("teams.cl", "pixels.cl", "windows.cl"), teams.CONSTANTS | sources.numbered("KIND", _KINDS)
)


class WindowAxis(NamedTuple):
    pixels: int
    windows: int
    taps: int
    stride: int
    dilation: int
    before: int


def strides_of(tensor: Tensor | None) -> list[int]:
    """Four strides, with 0 for each that is never used, since that may be anything."""
    if tensor is None or tensor.size == 0:
        return [0] * 4
    return [axis.strides[0] for axis in axes_of(tensor.shape, tensor)]


class Layer(NamedTuple):
    """An op's operands. A gradient has the name of what it belongs to."""

    call: Call
    x: Tensor
    y: Tensor
    weight: Tensor | None = None
    bias: Tensor | None = None

    @property
    def axes(self) -> list[WindowAxis]:
        """Down, and across."""
        given = self.call.attributes
        taps = self.weight.shape[2:] if self.weight else given["kernel_size"]
        lists = (given["stride"], given.get("dilation", (1, 1)), given["padding"][:2])
        columns = zip(self.x.shape[2:], self.y.shape[2:], taps, *lists, strict=True)
        return [WindowAxis(*column) for column in columns]

    @property
    def bias_stride(self) -> int:
        return strides_of(self.bias)[0]

    def program(
        self, device: OpenCLDevice, source: sources.Source, dtype: sources.DType | None = None
    ) -> Program:
        """Offsets are worked out for padding too, so the index type must reach over it."""
        padding = self.call.attributes["padding"]
        size = [n + sum(padding[axis::2]) for axis, n in enumerate(self.x.shape[2:])]
        padded = [
            dataclasses.replace(t, shape=(*(max(n, 1) for n in t.shape[:2]), *size))
            for t in (*self.call.inputs, *self.call.outputs)
            if t and t is not self.weight and len(t.shape) == 4
        ]
        call = dataclasses.replace(self.call, inputs=(*self.call.inputs, *padded))
        return sources.program(device, source, self.x.dtype if dtype is None else dtype, call)

    def unfolded(self, own: Sequence[int], *, taps: bool) -> list[Axis]:
        """The axes of the windows or of the taps, with the slots of convolution.cl."""
        walk = []
        for i, (axis, stride) in enumerate(zip(self.axes, strides_of(self.x)[2:], strict=True)):
            extent, step = (axis.taps, axis.dilation) if taps else (axis.windows, axis.stride)
            step *= extent > 1
            walk.append(Axis(extent, (own[i], step * stride, step * (i == 0), step * (i == 1))))
        return walk

    @property
    def corner(self) -> tuple[int, int, int]:
        """The offset, row and column of the first window's first tap."""
        (top, left), strides = self.call.attributes["padding"][:2], strides_of(self.x)
        return -top * strides[2] - left * strides[3], -top, -left


def _steps(
    device: OpenCLDevice,
    layer: Layer,
    name: str,
    kind: str,
    operands: Sequence[int],
    start: int = 0,
) -> tuple[list[Step], int]:
    """The steps, and the size of the workspace, whose first `start` bytes are taken."""
    slides = name == "slide"
    source, out = (layer.x, layer.y) if slides else (layer.y, layer.x)
    taps = math.prod(axis.taps for axis in layer.axes)
    if taps >= 2**31:
        raise UnsupportedError("a window has 2^31 taps or more")
    program, length = layer.program(device, _SOURCE), out.shape[3]
    spacing = 1 if slides else min(layer.axes[1].stride, length)
    per_row = spacing * ceil_div(length, spacing * program.width)
    runs = math.prod(out.shape[:3]) * per_row
    share, count = taps, 1
    if slides and shares.serializes(device.profile, runs, taps):
        share, count = shares.split(device.profile, runs, 2 * runs * program.width, taps)
    plan = [field for axis in layer.axes for field in axis]
    plan += [_KINDS.index(kind), out.shape[1], layer.y.shape[1] // layer.x.shape[1]]
    plan += [runs, per_row, spacing]
    plan += [*strides_of(source), *strides_of(layer.weight), *strides_of(out), layer.bias_stride]

    partial_size = 2 * program.width * sources.computed(out.dtype).itemsize
    first, given = ceil_div(start, partial_size), (*operands, *[WORKSPACE] * slides)
    made = [
        steps.independent(program, name, n, given, [*plan, share, count, reads, first])
        for n, reads in [(runs * count, False)] + [(runs, True)] * (count > 1)
    ]
    return made, (first + runs * count) * partial_size if count > 1 else start


def _kind(call: Call) -> str:
    if "count_include_pad" not in call.attributes:
        return "max"
    counts_all = call.attributes["count_include_pad"] or not any(call.attributes["padding"])
    return "mean" if counts_all else "mean_of_pixels"


def _pool(device: OpenCLDevice, call: Call) -> Executable:
    layer = Layer(call, steps.required(call, 1)[0], call.outputs[0])
    made = _steps(device, layer, "slide", _kind(call), (0, ABSENT, ABSENT, OUT))
    return steps.executable(device, call, *made)


def _average_grad(device: OpenCLDevice, call: Call) -> Executable:
    layer = Layer(call, call.outputs[0], steps.required(call, 1)[0])
    made = _steps(device, layer, "spread", _kind(call), (0, ABSENT, OUT))
    return steps.executable(device, call, *made)


def _maximum_grad(device: OpenCLDevice, call: Call) -> Executable:
    x, grad = steps.required(call, 2)
    forward, backward = Layer(call, x, grad), Layer(call, call.outputs[0], grad)
    itemsize = sources.computed(x.dtype).itemsize
    winners = (grad.size + 2 * device.profile.width(itemsize)) * itemsize
    operands = (0, ABSENT, ABSENT, WORKSPACE)
    find, size = _steps(device, forward, "slide", "winner", operands, winners)
    spread, _ = _steps(device, backward, "spread", "max", (1, WORKSPACE, OUT))
    return steps.executable(device, call, find + spread, size)


def depthwise(device: OpenCLDevice, layer: Layer) -> Executable:
    operands = (0, 1, 2 if layer.bias else ABSENT, OUT)
    return steps.executable(device, layer.call, *_steps(device, layer, "slide", "filter", operands))


def depthwise_input_grad(device: OpenCLDevice, layer: Layer) -> Executable:
    made = _steps(device, layer, "spread", "filter", (0, 1, OUT))
    return steps.executable(device, layer.call, *made)


def depthwise_weight_grad(device: OpenCLDevice, layer: Layer) -> Executable:
    program = layer.program(device, _SOURCE)
    x, grad, out = map(strides_of, (layer.x, layer.y, layer.weight))
    images, channels, *size = layer.x.shape
    multiplier = layer.y.shape[1] // channels
    kept = [
        Axis(channels, (multiplier * grad[1], x[1], 0, 0)),
        Axis(multiplier, (grad[1], 0, 0, 0)),
        *layer.unfolded((0, 0), taps=True),
    ]
    strides = (multiplier * out[0], out[0], *out[2:])
    stored = [Axis(a.extent, (stride, 0, 0, 0)) for a, stride in zip(kept, strides, strict=True)]
    summed = [Axis(images, (grad[0], x[0], 0, 0)), *layer.unfolded(grad[2:], taps=False)]
    terms = Space(simplify(summed), program.width)
    formed = teams.Teams(program, Space(kept[::-1], 1), terms, False, program.group, terms.runs)
    plan = [*Space(stored[::-1], 1).fields(), 0, *layer.corner, *size]
    return teams.reduction(device, layer.call, formed, "filter_grad", (0, 1, OUT), plan)


KERNELS = {
    "max_pool2d": _pool,
    "avg_pool2d": _pool,
    "max_pool2d_grad": _maximum_grad,
    "avg_pool2d_grad": _average_grad,
}
