"""Products of 8-bit operands: integer_layer.cl, with integer_product*.cl or integer_depthwise.cl.

One kernel does both matrix products and convolutions, with or without scaling, for any signedness.
"""

from collections.abc import Sequence
from typing import NamedTuple

from device_sdk.plugin import Call, Executable, Tensor
from device_sdk_opencl_gpu.kernels import convolution, packing, products, shares, sources, steps
from device_sdk_opencl_gpu.kernels.quantization import FLOAT32, flip
from device_sdk_opencl_gpu.kernels.space import Axis, Space, axes_of, ceil_div, simplify
from device_sdk_opencl_gpu.kernels.steps import ABSENT, OUT, WORKSPACE
from device_sdk_opencl_gpu.kernels.windows import Layer, strides_of
from device_sdk_opencl_gpu.runtime.device import OpenCLDevice, Program
from device_sdk_opencl_gpu.runtime.profile import Profile, Tiles

_TILES = {
    "gpu": convolution.TILES["gpu"],
    "cpu": Tiles(group=1, span=64, rows=4, vectors=8, depth=128),
}
_FILES = ("activations.cl", "activate.cl", "bytes.cl", "pixels.cl", "integer_layer.cl")
_DEPTHWISE = sources.Source((*_FILES, "integer_depthwise.cl"), products.ACTIVATION_CONSTANTS)
_PANEL = 64  # columns of a packed weight: a cache line

# The inputs' positions. The ops that give int32 have only the first four.
_X, _WEIGHT, _X_ZERO, _WEIGHT_ZERO, _X_SCALE, _WEIGHT_SCALE, _BIAS, _RESIDUAL = range(8)
_INPUTS = 10


class _Product(NamedTuple):
    """A ProductPlan before it is tiled."""

    layer: Sequence[int]
    terms: int
    matrices: Sequence[Axis]
    columns: Sequence[Axis]  # this and the next are simplified
    results: Sequence[Axis]
    rows: Axis
    is_convolution: bool
    along_terms: bool = False


def _input(call: Call, position: int) -> Tensor | None:
    return call.inputs[position] if position < len(call.inputs) else None


def _operands(call: Call, is_convolution: bool) -> list[int]:
    """PRODUCT_OPERANDS."""
    first = (_WEIGHT, _X, _WEIGHT_ZERO, _X_ZERO) if is_convolution else range(_X_SCALE)
    return [i if _input(call, i) else ABSENT for i in (*first, *range(_X_SCALE, _INPUTS))] + [OUT]


def _layer(call: Call, terms: Sequence[Axis], window: Layer | None = None) -> list[int]:
    """The fields of a Layer."""
    x, weight = steps.required(call, 2)
    zero, scale, bias = (
        strides_of(_input(call, i))[0] for i in (_WEIGHT_ZERO, _WEIGHT_SCALE, _BIAS)
    )
    if window:
        images = [*window.corner, *x.shape[2:], *convolution.reach(x)]
        factor, pixels, zeros = weight, x, (zero, 0)
    else:  # every place is the one pixel, so none is padding
        images = [0, 0, 0, 1, 1, 0, 0]
        factor, pixels, zeros = x, weight, (0, zero)
    flips = map(flip, (factor, pixels, call.outputs[0]))
    activation = products.ACTIVATIONS.index(call.attributes.get("activation", "none"))
    return [*Space(simplify(terms), 1).fields(), *images, *flips, *zeros, scale, bias, activation]


def _source(profile: Profile) -> tuple[sources.Source, Tiles]:
    tiles = convolution.fitted(profile, _TILES[profile.variant], FLOAT32.itemsize)
    files = (*_FILES, "places.cl", "integer_product.cl", f"integer_product_{profile.variant}.cl")
    return sources.Source(
        files, products.ACTIVATION_CONSTANTS | tiles.constants, tiles.group
    ), tiles


def _tiled(
    device: OpenCLDevice, call: Call, program: Program, tiles: Tiles, product: _Product
) -> Executable:
    profile, rows = device.profile, product.rows.extent
    matrices, results = Space(simplify(product.matrices), 1), Space(product.results, 1)
    height, width = products.even_tile(program, tiles, rows)
    stacked = matrices.runs * ceil_div(rows, height)
    if profile.variant == "cpu":  # narrower tiles, until every core has some
        while width > _PANEL and stacked * ceil_div(results.runs, width) < profile.parallelism:
            width //= 2
    items = stacked * ceil_div(results.runs, width) * program.group
    outputs = call.outputs[0].size
    share, count = shares.split(profile, items, outputs, product.terms)

    plan = [*product.layer, *matrices.fields(), *Space(product.columns, 1).fields()]
    plan += [*results.fields(), rows, *product.rows.strides, product.is_convolution]
    plan += [product.along_terms, height, width]
    operands = [*_operands(call, product.is_convolution), WORKSPACE]
    launches = [(share, count, 0)] + [(0, 1, count)] * (count > 1)
    made = [
        steps.step(program, "integer_product", items * x[1], operands, [*plan, *x])
        for x in launches
    ]
    return steps.executable(device, call, made, 4 * count * outputs if count > 1 else 0)


def _multiply(device: OpenCLDevice, call: Call) -> Executable:
    (a, b), out = steps.required(call, 2), call.outputs[0]
    source, tiles = _source(device.profile)
    program = sources.program(device, source, FLOAT32, call)
    *batch, m, n = axes_of(out.shape, out, _input(call, _RESIDUAL), a, b)
    k, a_stride = a.shape[-1], axes_of(a.shape, a)[-1].strides[0]
    b_stride = axes_of(b.shape, b)[-2].strides[0]
    rows, results = Axis(m.extent, (*m.strides[:3], 0)), Axis(n.extent, (*n.strides[:2], 1, 0))

    def tiled(term_stride: int, *columns: tuple[int, int]) -> Executable:
        """`columns` has the extents and the strides of b's columns, innermost first."""
        layer = _layer(call, [Axis(k, (a_stride, term_stride, 0, 0))])
        axes = [Axis(extent, (0, stride, 0, 0)) for extent, stride in columns]
        product = _Product(layer, k, batch, axes, [results], rows, False, term_stride == 1)
        return _tiled(device, call, program, tiles, product)

    plain = tiled(b_stride, (n.extent, n.strides[3]))
    if not packing.is_packable(b, _PANEL):
        return plain
    packed = tiled(_PANEL, (_PANEL, 1), (ceil_div(n.extent, _PANEL), k * _PANEL))
    return packing.with_packed(device, b, _PANEL, packed, plain)


def _convolve(device: OpenCLDevice, call: Call) -> Executable:
    (images, factor), out = steps.required(call, 2), call.outputs[0]
    layer = Layer(call, images, out, factor)
    groups, channels, filters = convolution.counts(layer)
    x, y, weight, added = map(strides_of, (images, out, factor, _input(call, _RESIDUAL)))
    columns, terms = convolution.unfolded(layer)
    if images.size == 0:  # there is only padding
        terms = [Axis(0, (0, 0, 0, 0))]
    fields = _layer(call, terms, layer)
    results = [Axis(out.shape[i], (y[i], added[i], 0, 0)) for i in (0, 2, 3)]

    count = Space(terms, 1).runs
    is_long = shares.serializes(device.profile, out.size, count)
    if convolution.is_depthwise(layer) and images.size and not is_long:
        program = layer.program(device, _DEPTHWISE, FLOAT32)
        axes = [
            Axis(result.extent, (*result.strides, 0, *column.strides[1:]))
            for result, column in zip(results, columns, strict=True)
        ]
        each = (y[1], added[1], 1, 0, weight[0])
        axes.append(Axis(groups, (*(filters * stride for stride in each), x[1], 0, 0)))
        axes.append(Axis(filters, (*each, 0, 0, 0)))
        space = Space(simplify(axes), program.width)
        operands, plan = _operands(call, True), [*fields, *space.fields(0), *space.fields(1)]
        step = steps.independent(program, "integer_depthwise", space.runs, operands, plan)
        return steps.executable(device, call, [step])

    source, tiles = _source(device.profile)
    rows = Axis(filters, (y[1], added[1], weight[0], 0))
    stack = Axis(groups, (*(filters * stride for stride in rows.strides[:3]), channels * x[1]))
    product = _Product(fields, count, [stack], simplify(columns), simplify(results), rows, True)
    return _tiled(device, call, layer.program(device, source, FLOAT32), tiles, product)


KERNELS = {
    "integer_matmul": _multiply,
    "quantized_linear": _multiply,
    "integer_conv2d": _convolve,
    "quantized_conv2d": _convolve,
}
