"""Convolution and its gradients: convolution.cl, with convolution_gpu.cl or convolution_cpu.cl."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from device_sdk import UnsupportedError
from device_sdk.plugin import Call, Executable, Tensor
from device_sdk_opencl_gpu.kernels import shares, sources, steps, windows
from device_sdk_opencl_gpu.kernels.products import even_tile, tile_shape
from device_sdk_opencl_gpu.kernels.space import Axis, Space, ceil_div, simplify
from device_sdk_opencl_gpu.kernels.steps import ABSENT, OUT, WORKSPACE
from device_sdk_opencl_gpu.kernels.windows import Layer, WindowAxis, strides_of
from device_sdk_opencl_gpu.runtime.device import OpenCLDevice
from device_sdk_opencl_gpu.runtime.profile import Profile, Tiles

TILES = {
    "gpu": Tiles(group=256, span=16, rows=4, vectors=1, depth=16),
    "cpu": Tiles(group=1, span=32, rows=6, vectors=8, depth=128),
}
_PLACE_BYTES = 32  # with 64-bit indices
_MOST_PHASES = 1024
_MANY_TAPS = 8


class _Product(NamedTuple):
    """A ConvolutionPlan before it is tiled."""

    images: Tensor
    columns: Sequence[Axis]
    terms: Sequence[Axis]
    rows: Axis  # this and the next two in the slots factor, images, bias and out
    groups: Axis
    origin: tuple[int, int, int, int]
    top: int
    left: int
    along_terms: bool = False


def fitted(profile: Profile, tiles: Tiles, itemsize: int) -> Tiles:
    """The tiles, made small enough for the device."""
    width = profile.width(itemsize)
    if profile.variant == "gpu":  # near square
        group = min(tiles.group, profile.group)
        tiles = tiles._replace(group=group, span=1 << group.bit_length() // 2)
    while True:
        rows, columns = tile_shape(profile.variant, tiles, width)
        if profile.variant == "cpu":
            size = ((tiles.depth + rows) * columns + tiles.rows * tiles.depth) * itemsize
            span, vectors = ceil_div(tiles.span, 2), ceil_div(tiles.vectors, 2)
            smaller = tiles._replace(span=span, vectors=vectors, depth=max(tiles.depth // 2, width))
        else:
            size = tiles.depth * (rows + columns + 2 * width) * itemsize
            size += (columns + tiles.depth) * _PLACE_BYTES
            smaller = tiles._replace(depth=ceil_div(tiles.depth, 2))
        if size < profile.local_memory:
            return tiles
        if smaller == tiles:
            raise UnsupportedError("the device has too little local memory")
        tiles = smaller


def reach(tensor: Tensor) -> list[int]:
    """The lowest and the highest offset of an element."""
    ends = [stride * (n - 1) for n, stride in zip(tensor.shape, strides_of(tensor), strict=True)]
    return [sum(min(end, 0) for end in ends), sum(max(end, 0) for end in ends)]


def _executable(device: OpenCLDevice, layer: Layer, products: Sequence[_Product]) -> Executable:
    """In all three ops the second input is the factor, and the first has the images."""
    variant, itemsize = device.profile.variant, sources.computed(layer.x.dtype).itemsize
    tiles = fitted(device.profile, TILES[variant], itemsize)
    files = ("pixels.cl", "places.cl", "convolution.cl", f"convolution_{variant}.cl")
    program = layer.program(device, sources.Source(files, tiles.constants, tiles.group))
    results = (2 if layer.bias else ABSENT, OUT, WORKSPACE)
    made, partials = [], 0
    for product in products:
        columns, terms = Space(simplify(product.columns), 1), Space(simplify(product.terms), 1)
        groups, rows = product.groups.extent, product.rows.extent
        height, width = even_tile(program, tiles, rows)
        items = groups * ceil_div(rows, height) * ceil_div(columns.runs, width) * program.group
        outputs = groups * rows * columns.runs
        share, count = shares.split(device.profile, items, outputs, terms.runs)

        plan = [*columns.fields(), *terms.fields(), groups, rows, *product.origin]
        plan += [*product.groups.strides, *product.rows.strides, product.top, product.left]
        plan += [*product.images.shape[2:], *reach(product.images), product.along_terms]
        plan += [height, width, share, count]
        made.append(steps.step(program, "convolve", items * count, (1, 0, *results), plan))
        if count > 1:
            made.append(steps.independent(program, "sum_shares", outputs, results, plan))
            partials = max(partials, count * outputs)
    return steps.executable(device, layer.call, made, partials * itemsize)


def counts(layer: Layer) -> tuple[int, int, int]:
    """The groups, and the channels and filters in each."""
    groups = layer.call.attributes["groups"]
    return groups, layer.x.shape[1] // groups, layer.y.shape[1] // groups


def is_depthwise(layer: Layer) -> bool:
    """Such a product would fill a sliver of each tile."""
    groups, channels, filters = counts(layer)
    return groups > 1 and channels == 1 and 1 <= filters <= 8


def unfolded(layer: Layer) -> tuple[list[Axis], list[Axis]]:
    """The axes of the windows and of the taps. Their first slots are y and the weight."""
    x, y, weight = map(strides_of, (layer.x, layer.y, layer.weight))
    return (
        [Axis(layer.x.shape[0], (y[0], x[0], 0, 0)), *layer.unfolded(y[2:], taps=False)],
        [Axis(counts(layer)[1], (weight[1], x[1], 0, 0)), *layer.unfolded(weight[2:], taps=True)],
    )


def _forward(device: OpenCLDevice, call: Call) -> Executable:
    images, factor = steps.required(call, 2)
    layer = Layer(call, images, call.outputs[0], factor, call.inputs[2])
    if is_depthwise(layer):
        return windows.depthwise(device, layer)
    (groups, channels, filters), (offset, top, left) = counts(layer), layer.corner
    x, y, weight, bias = (*map(strides_of, (images, layer.y, factor)), layer.bias_stride)
    rows = Axis(filters, (weight[0], 0, bias, y[1]))
    stack = Axis(groups, (filters * weight[0], channels * x[1], filters * bias, filters * y[1]))
    product = _Product(images, *unfolded(layer), rows, stack, (0, offset, 0, 0), top, left)
    return _executable(device, layer, [product])


def _weight_grad(device: OpenCLDevice, call: Call) -> Executable:
    images, factor = steps.required(call, 2)
    layer = Layer(call, images, factor, call.outputs[0])
    if is_depthwise(layer):
        return windows.depthwise_weight_grad(device, layer)
    (groups, channels, filters), (offset, top, left) = counts(layer), layer.corner
    x, y, weight = map(strides_of, (images, factor, layer.weight))
    rows = Axis(filters, (y[1], 0, 0, weight[0]))
    stack = Axis(groups, (filters * y[1], channels * x[1], 0, filters * weight[0]))
    terms, columns = unfolded(layer)
    product = _Product(images, columns, terms, rows, stack, (0, offset, 0, 0), top, left, True)
    return _executable(device, layer, [product])


class _Phase(NamedTuple):
    """Pixels that are a stride apart. The same taps meet them all, in neighbouring windows."""

    pixels: Axis
    taps: Axis
    origin: tuple[int, int, int]  # in the weight, grad and the output
    window: int  # in which the first tap meets the first pixel


def _phases(layer: Layer, number: int, axis: WindowAxis) -> Iterator[_Phase]:
    x, y, weight = (strides_of(t)[2 + number] for t in (layer.x, layer.y, layer.weight))
    common = math.gcd(axis.stride, axis.dilation)

    def walk(extent: int, own: int, step: int) -> Axis:
        own, step = (own, step) if extent > 1 else (0, 0)  # unused, and of any size
        return Axis(extent, (own, step * y, step * (number == 0), step * (number == 1)))

    for first in range(min(axis.stride, axis.pixels)):
        distances = (first + axis.before - tap * axis.dilation for tap in range(axis.taps))
        meetings = [(t, d // axis.stride) for t, d in enumerate(distances) if d % axis.stride == 0]
        tap, window = meetings[0] if meetings else (0, 0)
        pixels = walk(ceil_div(axis.pixels - first, axis.stride), axis.stride * x, 1)
        taps = walk(len(meetings), axis.stride // common * weight, -axis.dilation // common)
        yield _Phase(pixels, taps, (tap * weight, window * y, first * x), window)


def _phase_count(axes: Sequence[WindowAxis]) -> int:
    return math.prod(min(axis.stride, axis.pixels) for axis in axes)


def _unslid(axis: WindowAxis) -> WindowAxis:
    """An only window has any stride. With a long one, each pixel visits just its own tap."""
    is_wasteful = axis.windows == 1 and axis.taps >= _MANY_TAPS
    return axis._replace(stride=max(axis.stride, axis.pixels)) if is_wasteful else axis


def _input_grad(device: OpenCLDevice, call: Call) -> Executable:
    """One product for each pair of phases, so that no work is spent on the gaps of a stride."""
    images, factor = steps.required(call, 2)
    layer = Layer(call, call.outputs[0], images, factor)
    if is_depthwise(layer):
        return windows.depthwise_input_grad(device, layer)
    axes = [_unslid(axis) for axis in layer.axes]
    if _phase_count(axes) > _MOST_PHASES:
        axes = list(layer.axes)
    if _phase_count(axes) > _MOST_PHASES:
        raise UnsupportedError(f"its strides would take more than {_MOST_PHASES} launches")
    groups, channels, filters = counts(layer)
    x, y, weight = map(strides_of, (layer.x, images, factor))
    rows = Axis(channels, (weight[1], 0, 0, x[1]))
    stack = Axis(groups, (filters * weight[0], filters * y[1], 0, channels * x[1]))
    products = []
    for down, across in itertools.product(*(_phases(layer, *a) for a in enumerate(axes))):
        columns = [Axis(images.shape[0], (x[0], y[0], 0, 0)), down.pixels, across.pixels]
        terms = [Axis(filters, (weight[0], y[1], 0, 0)), down.taps, across.taps]
        in_weight, in_grad, in_out = map(sum, zip(down.origin, across.origin, strict=True))
        origin = (in_weight, in_grad, 0, in_out)
        products.append(
            _Product(images, columns, terms, rows, stack, origin, down.window, across.window)
        )
    return _executable(device, layer, products)


KERNELS = {"conv2d": _forward, "conv2d_input_grad": _input_grad, "conv2d_weight_grad": _weight_grad}
