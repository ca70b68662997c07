"""Matrix products: products.cl, with matmul_gpu.cl or matmul_cpu.cl."""

from collections.abc import Sequence

from device_sdk.plugin import Call, Executable
from device_sdk_opencl_gpu.kernels import sources, steps, teams
from device_sdk_opencl_gpu.kernels.space import Axis, Space, axes_of, broadcast, ceil_div, simplify
from device_sdk_opencl_gpu.kernels.steps import ABSENT, OUT
from device_sdk_opencl_gpu.runtime.device import OpenCLDevice, Program
from device_sdk_opencl_gpu.runtime.profile import Profile, Tiles

DEFAULT_TILES = {
    "gpu": Tiles(group=256, span=16, rows=4, vectors=1, depth=16),
    "cpu": Tiles(group=1, span=44, rows=6, vectors=1, depth=128),
}
_ACTIVATIONS = ("none", "relu", "gelu", "gelu_tanh")
_CONSTANTS = teams.CONSTANTS | sources.numbered("ACTIVATION", _ACTIVATIONS)


def files(variant: str) -> tuple[str, ...]:
    return ("activations.cl", "teams.cl", "products.cl", f"matmul_{variant}.cl")


def _tile_shape(variant: str, tiles: Tiles, width: int) -> tuple[int, int]:
    """The most rows and columns that a work-group computes."""
    if variant == "cpu":
        return tiles.span * tiles.rows, tiles.vectors * width
    across = min(tiles.span, tiles.group)
    return tiles.group // across * tiles.rows, across * tiles.vectors * width


def fitted(profile: Profile, tiles: Tiles, itemsize: int) -> Tiles:
    """The tiles, made small enough for the device."""
    width = profile.width(itemsize)
    tiles = tiles._replace(group=min(tiles.group, profile.group))
    while True:
        rows, columns = _tile_shape(profile.variant, tiles, width)
        if profile.variant == "cpu":
            elements = (tiles.depth + rows) * columns + tiles.rows * max(tiles.depth, width)
        else:
            elements = tiles.depth * (rows + columns + 2 * width)
        if elements * itemsize < profile.local_memory or tiles.depth == 1:
            return tiles
        span = ceil_div(tiles.span, 2) if profile.variant == "cpu" else tiles.span
        tiles = tiles._replace(span=span, depth=tiles.depth // 2)


def prepare(device: OpenCLDevice, call: Call, tiles: Tiles | None = None) -> Executable:
    (a, b), out, variant = steps.required(call, 2), call.outputs[0], device.profile.variant
    dtype = sources.wrapping(out.dtype)
    itemsize = sources.computed(dtype).itemsize
    tuned = device.tuned_tiles if itemsize == 4 else None  # the search runs in float32
    tiles = fitted(device.profile, tiles or tuned or DEFAULT_TILES[variant], itemsize)
    shape = {"SPAN": tiles.span, "ROWS": tiles.rows, "VECTORS": tiles.vectors, "DEPTH": tiles.depth}
    source = sources.Source(files(variant), _CONSTANTS | shape, group=tiles.group)
    program = sources.program(device, source, dtype, call)

    bias = call.inputs[2] if steps.op_name(call) == "linear" else None
    *batch, m, n = axes_of(out.shape, a, b, bias and broadcast(bias, out.shape), out)
    a_inner, b_inner = axes_of(a.shape, a)[-1], axes_of(b.shape, b)[-2]
    k = Axis(a_inner.extent, (a_inner.strides[0], b_inner.strides[0], 0, 0))
    m = Axis(m.extent, (m.strides[0], 0, *m.strides[2:]))
    n = Axis(n.extent, (0, *n.strides[1:]))
    operands = (0, 1, 2 if bias else ABSENT, OUT)
    activation = _ACTIVATIONS.index(call.attributes.get("activation", "none"))

    if min(m.extent, n.extent) == 1 or m.extent * n.extent <= 16 or k.extent == 0:
        axes, matrix = [*batch, m, n, k], int(n.extent >= m.extent)
        formed = teams.form(
            device, program, axes, [len(axes) - 1], width=program.width, lead=matrix
        )
        return teams.reduction(device, call, program, "matvec", formed, operands, [activation])
    items, plan = _tiled(variant, program, tiles, batch, m, n, k)
    step = steps.step(device, program, "matmul", items, operands, [*plan, activation])
    return steps.executable(device, call, [step])


def _tiled(
    variant: str, program: Program, tiles: Tiles, batch: Sequence[Axis], m: Axis, n: Axis, k: Axis
) -> tuple[int, list[int]]:
    """The number of work-items, and a MatmulPlan up to its activation."""
    rows, columns = _tile_shape(variant, tiles._replace(group=program.group), program.width)
    if variant == "cpu":  # tiles of equal height, in whole blocks
        rows = ceil_div(m.extent, ceil_div(m.extent, rows) * tiles.rows) * tiles.rows
    stack = Space(simplify(batch), 1)
    groups = stack.runs * ceil_div(m.extent, rows) * ceil_div(n.extent, columns)
    sizes, strides = [m.extent, n.extent, k.extent], [*m.strides, *n.strides, *k.strides]
    return groups * program.group, [*stack.fields(), *sizes, *strides, rows, columns]


KERNELS = steps.kernels(["matmul", "linear"], prepare)
