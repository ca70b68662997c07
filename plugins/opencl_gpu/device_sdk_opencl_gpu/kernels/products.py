"""Matrix products: products.cl, with matmul_gpu.cl or matmul_cpu.cl."""

from collections.abc import Sequence
from typing import NamedTuple

import pyopencl as cl

from device_sdk.plugin import Call, Executable, Launch, Operand, Tensor
from device_sdk_opencl_gpu.kernels import packing, shares, sources, steps, teams
from device_sdk_opencl_gpu.kernels.space import Axis, Space, axes_of, broadcast, ceil_div, simplify
from device_sdk_opencl_gpu.kernels.steps import ABSENT, OUT, WORKSPACE, Ints
from device_sdk_opencl_gpu.runtime.device import OpenCLDevice, Program
from device_sdk_opencl_gpu.runtime.profile import Profile, Tiles

DEFAULT_TILES = {
    "gpu": Tiles(group=256, span=16, rows=8, vectors=2, depth=8),
    "cpu": Tiles(group=1, span=44, rows=6, vectors=1, depth=128),
}
_LOW_ROWS = 2  # for each item of a GPU, in a product that is too small for its usual tiles
_WIDE = 8  # vectors of a row, from which on a CPU reads it faster than it walks down columns
_ITEM_WEIGHT = 4  # a GPU holds that many times fewer of the product's items, for their registers
ACTIVATIONS = ("none", "relu", "gelu", "gelu_tanh")
ACTIVATION_CONSTANTS = sources.numbered("ACTIVATION", ACTIVATIONS)


class Product(NamedTuple):
    """Its axes have the strides of a, b, bias, out and residual."""

    program: Program
    tiles: Tiles  # that the program was built with
    batch: Sequence[Axis]
    m: Axis
    n: Axis
    k: Axis
    operands: Ints  # which end with bias, residual and out
    activation: int = 0


def files(variant: str) -> tuple[str, ...]:
    kernels = ("tile_gpu.cl", "low_tiles.cl", "tile_gpu.cl") if variant == "gpu" else ()
    shared = ("activations.cl", "activate.cl", "teams.cl", "products.cl")
    return (*shared, f"matmul_{variant}.cl", *kernels)


def constants(tiles: Tiles) -> dict[str, int]:
    low = {"LOW_ROWS": min(tiles.rows, _LOW_ROWS)}
    return teams.CONSTANTS | ACTIVATION_CONSTANTS | tiles.constants | low


def tile_shape(variant: str, tiles: Tiles, width: int) -> tuple[int, int]:
    """The most rows and columns that a work-group computes."""
    if variant == "cpu":
        return tiles.span * tiles.rows, tiles.vectors * width
    across = min(tiles.span, tiles.group)
    return tiles.group // across * tiles.rows, across * tiles.vectors * width


def even_tile(program: Program, tiles: Tiles, rows: int) -> tuple[int, int]:
    """The rows and columns of each tile, for a product with so many rows."""
    variant = program.profile.variant
    height, width = tile_shape(variant, tiles._replace(group=program.group), program.width)
    if variant == "cpu":  # tiles of equal height, in whole blocks
        height = ceil_div(rows, ceil_div(rows, height) * tiles.rows) * tiles.rows
    return height, width


def fitted(profile: Profile, tiles: Tiles, itemsize: int) -> Tiles:
    """The tiles, made small enough for the device."""
    width = profile.width(itemsize)
    tiles = tiles._replace(group=min(tiles.group, profile.group))
    while True:
        rows, columns = tile_shape(profile.variant, tiles, width)
        if profile.variant == "cpu":
            elements = (tiles.depth + rows) * columns + tiles.rows * max(tiles.depth, width)
        else:
            elements = 2 * tiles.depth * (ceil_div(rows, width) * width + columns + 2 * width)
        smaller = _smaller(profile.variant, tiles, width)
        if elements * itemsize < profile.local_memory or smaller == tiles:
            return tiles
        tiles = smaller


def _smaller(variant: str, tiles: Tiles, width: int) -> Tiles:
    def halved(*fields: str) -> Tiles:
        return tiles._replace(**{field: ceil_div(getattr(tiles, field), 2) for field in fields})

    if variant == "cpu":
        return halved("span", "depth") if tiles.depth > 1 else tiles
    if tiles.depth > width:  # a slice is whole vectors deep
        return halved("depth")
    return halved("rows", "vectors") if tiles.rows * tiles.vectors > 1 else halved("group", "span")


def _is_small(profile: Profile, product: Product) -> bool:
    """A GPU takes low tiles where high ones would be half empty, or too few to keep it busy."""
    program, tiles, batch, m, n, k, *_ = product
    (rows, columns), matrices = even_tile(program, tiles, m.extent), Space(simplify(batch), 1).runs
    groups = matrices * ceil_div(m.extent, rows) * ceil_div(n.extent, columns)
    items, outputs = groups * program.group * _ITEM_WEIGHT, matrices * m.extent * n.extent
    groups *= shares.split(profile, items, outputs, k.extent)[1]
    return 2 * m.extent <= rows or groups < profile.compute_units


def _tile(profile: Profile, product: Product, *, is_packed: bool) -> tuple[str, int, int]:
    """The kernel, and the rows and columns of its tiles."""
    program, tiles, m, n = product.program, product.tiles, product.m, product.n
    if profile.variant == "gpu" and _is_small(profile, product):
        low = tiles._replace(rows=min(tiles.rows, _LOW_ROWS))
        return "low_matmul", *even_tile(program, low, m.extent)
    if not is_packed and _is_wide_row(product):
        vectors = max(ceil_div(n.extent, profile.compute_units * program.width), _WIDE)
        return (
            "matvec_wide",
            1,
            min(vectors, tiles.span * tiles.rows * tiles.vectors) * program.width,
        )
    return "matmul", *even_tile(program, tiles, m.extent)


def _is_wide_row(product: Product) -> bool:
    """Whether a CPU multiplies one row by long, dense rows."""
    program, m, n, k = product.program, product.m, product.n, product.k
    is_row = program.profile.variant == "cpu" and m.extent == 1 and k.extent > 0
    return is_row and n.strides[1] == 1 and n.extent >= _WIDE * program.width


def tiled(
    device: OpenCLDevice,
    call: Call,
    product: Product,
    *,
    is_packed: bool = False,
    matrix: Ints = (),
) -> Executable:
    """`matrix` has the fields of nbits.cl's Matrix, if b is one."""
    program, tiles, batch, m, n, k, operands, activation = product
    name, rows, columns = _tile(device.profile, product, is_packed=is_packed)
    panel_stride = columns * n.strides[1] if n.extent > columns else 0
    if is_packed:
        n, k = _with_stride(n, 1, 1), _with_stride(k, 1, columns)
        panel_stride = k.extent * columns
    stack, out = Space(simplify(batch), 1), call.outputs[0]
    items = stack.runs * ceil_div(m.extent, rows) * ceil_div(n.extent, columns) * program.group
    vectors = stack.runs * m.extent * ceil_div(n.extent, program.width)
    share, count = k.extent, 1
    if device.profile.variant == "gpu":
        share, _ = shares.split(device.profile, items * _ITEM_WEIGHT, out.size, k.extent)
        share = ceil_div(share, tiles.depth) * tiles.depth  # which keeps the reads aligned
        count = ceil_div(k.extent, share)

    def plan(*tile: int) -> list[int]:
        sizes = [*stack.fields(), m.extent, n.extent, k.extent]
        strides = [*m.strides[:4], *n.strides[:4], *k.strides[:4]]
        rest = [m.strides[4], n.strides[4], activation, share, count]
        return [*sizes, *strides, *tile, *rest, *matrix]

    given, fields = (*operands, WORKSPACE), plan(rows, columns, panel_stride)
    made = [steps.step(program, name, items * count, given, fields)]
    if count == 1:
        return steps.executable(device, call, made)
    fields = plan(1, program.width, 0)
    made.append(steps.independent(program, "add_products", vectors, given[-4:], fields))
    vector_size = program.width * sources.computed(out.dtype).itemsize
    return steps.executable(device, call, made, count * vectors * vector_size)


def prepare(device: OpenCLDevice, call: Call, tiles: Tiles | None = None) -> Executable:
    (a, b), out, variant = steps.required(call, 2), call.outputs[0], device.profile.variant
    dtype = sources.wrapping(out.dtype)
    itemsize = sources.computed(dtype).itemsize
    tuned = device.tuned_tiles if itemsize == 4 else None  # the search runs in float32
    tiles = fitted(device.profile, tiles or tuned or DEFAULT_TILES[variant], itemsize)
    source = sources.Source(files(variant), constants(tiles), group=tiles.group)
    program = sources.program(device, source, dtype, call)

    bias, residual = (*call.inputs, None, None)[2:4]
    *batch, m, n = axes_of(out.shape, a, b, bias and broadcast(bias, out.shape), out, residual)
    a_inner, b_inner = axes_of(a.shape, a)[-1], axes_of(b.shape, b)[-2]
    k = Axis(a_inner.extent, (a_inner.strides[0], b_inner.strides[0], 0, 0, 0))
    m, n = _with_stride(m, 1, 0), _with_stride(n, 0, 0)
    operands = (0, 1, 2 if bias else ABSENT, 3 if residual else ABSENT, OUT)
    activation = ACTIVATIONS.index(call.attributes.get("activation", "none"))
    product = Product(program, tiles, batch, m, n, k, operands, activation)
    _, columns = even_tile(program, tiles, m.extent)

    is_thin = min(m.extent, n.extent) == 1 or m.extent * n.extent <= 16 or k.extent == 0
    if is_thin and not _is_wide_row(product):
        axes, matrix = [*batch, m, n, k], int(n.extent >= m.extent)
        formed = teams.form(program, axes, [len(axes) - 1], width=program.width, lead=matrix)
        plan = [*formed.outputs.fields(1), activation]
        plain = teams.reduction(device, call, formed, "matvec", operands, plan)
    else:
        plain = tiled(device, call, product)
    # On a GPU, matvec's reads already coalesce, and a tile would leave most of its items idle.
    if not packing.is_packable(b, columns) or (is_thin and variant == "gpu"):
        return plain
    packed = tiled(device, call, product, is_packed=True)
    return packing.with_packed(device, b, columns, packed, plain)


def _with_stride(axis: Axis, slot: int, stride: int) -> Axis:
    return Axis(axis.extent, (*axis.strides[:slot], stride, *axis.strides[slot + 1 :]))


def _feed_forward(device: OpenCLDevice, call: Call) -> Executable:
    """Two products. The hidden values lie in the workspace, after what either product needs."""
    x, weight = steps.required(call, 2)
    shape, itemsize = (x.shape[0], weight.shape[1]), x.dtype.itemsize
    hidden = Tensor(x.dtype, shape, (shape[1], 1), itemsize)
    expand = Call("dsdk.linear", call.inputs[:3], (hidden,), call.attributes)
    first = prepare(device, expand) if hidden.size else Executable(lambda given: None)
    second = prepare(device, Call("dsdk.linear", (hidden, *call.inputs[3:]), call.outputs, {}))
    start = max(first.workspace_size, second.workspace_size)

    def launch(given: Launch[cl.Buffer]) -> None:
        between = Operand(given.workspace.memory, given.workspace.offset + start, None)
        first.launch(steps.part(given, given.inputs[:3], between))
        second.launch(steps.part(given, [between, *given.inputs[3:]], *given.outputs))

    return Executable(launch, workspace_size=start + hidden.size * itemsize)


KERNELS = {"matmul": prepare, "linear": prepare, "feed_forward": _feed_forward}
