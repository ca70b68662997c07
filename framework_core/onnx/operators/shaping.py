"""Operators that create and rearrange. Most give views, and keep a host value on the host."""

import itertools
import math
from typing import Any

import numpy as np

import framework_core as fc
from device_sdk.host import HostArray, dtypes
from device_sdk.host.views import broadcast_shapes, normalize_axes, normalize_axis
from framework_core.core.tensor import Tensor
from framework_core.lowering.checks import require
from framework_core.lowering.padding import extended, padded
from framework_core.onnx.context import Context, Lowering, Value, fits_on_host, namespace
from framework_core.onnx.extents import dtype_of, integers


def along(x: Value, axis: int, key: int | slice) -> Any:
    return x[(*[slice(None)] * normalize_axis(axis, x.ndim), key, ...)]


def _shape(ctx: Context, x: Value) -> Any:
    part = x.shape[ctx.get("start") : ctx.get("end")]
    return integers(part, (len(part),))


def _reshape(ctx: Context, x: Value, shape: HostArray) -> Any:
    extents = ctx.ints(shape)
    if not ctx.get("allowzero"):
        require(all(extents[x.ndim :]), f"a 0 in {list(extents)} copies no axis of {list(x.shape)}")
        extents = tuple(n or x.shape[axis] for axis, n in enumerate(extents))
    return namespace(x).reshape(x, extents)


def _flatten(ctx: Context, x: Value) -> Any:
    axis = ctx["axis"]
    require(abs(axis) <= x.ndim, f"axis {axis} is out of range for {x.ndim} axes")
    return namespace(x).reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


def _transpose(ctx: Context, x: Value) -> Any:
    return namespace(x).permute_dims(x, ctx.get("perm") or tuple(range(x.ndim))[::-1])


def _squeeze(ctx: Context, x: Value, axes: HostArray | None = None) -> Any:
    listed = ctx.ints(axes, "axes") or tuple(a for a, n in enumerate(x.shape) if n == 1)
    return namespace(x).squeeze(x, listed)


def _unsqueeze(ctx: Context, x: Value, axes: HostArray | None = None) -> Any:
    return namespace(x).expand_dims(x, ctx.ints(axes, "axes"))


def _expand(ctx: Context, x: Value, shape: HostArray) -> Any:
    extents = broadcast_shapes(x.shape, ctx.ints(shape))
    x = x if fits_on_host(math.prod(extents)) else ctx.tensor(x)
    return namespace(x).broadcast_to(x, extents)


def _tile(ctx: Context, x: Value, repeats: HostArray) -> Any:
    counts = ctx.ints(repeats)
    require(len(counts) == x.ndim, f"it needs a count for each of {x.ndim} axes")
    x = x if fits_on_host(x.size * math.prod(counts)) else ctx.tensor(x)
    return namespace(x).tile(x, counts)


def _constant_of_shape(ctx: Context, shape: HostArray) -> Any:
    value, extents = ctx.get("value", np.zeros(1, np.float32)), ctx.ints(shape)
    if fits_on_host(math.prod(extents)):
        return np.full(extents, value.reshape(()))
    return fc.full(extents, value.item(), dtype=value.dtype, device=ctx.device)


def _eye_like(ctx: Context, x: Value) -> Tensor:
    require(x.ndim == 2, "the input must be a matrix")
    rows, columns = ctx.arange(x.shape[0], axes_after=1), ctx.arange(x.shape[1])
    return fc.astype(columns - rows == ctx["k"], ctx.get("dtype") or x.dtype)


def _range(ctx: Context, start: Value, limit: Value, delta: Value) -> Any:
    """Its bounds often change while its length does not, so no trace is specialised on them."""
    require(start.size == limit.size == delta.size == 1, "each input must be one value")
    first, end, step = (x.item() for x in (start, limit, delta))
    require(step != 0, "delta must not be 0")
    if (dtype := dtype_of(start)) in dtypes.INTEGERS:
        count = -((first - end) // step)
        if fits_on_host(count):
            return integers([first + i * step for i in range(count)], (max(count, 0),), dtype)
    return fc.arange(first, end, step, dtype=dtype, device=ctx.device)


def _concat(ctx: Context, *inputs: Value) -> Any:
    if any(isinstance(x, Tensor) for x in inputs):
        return fc.concat([ctx.tensor(x) for x in inputs], axis=ctx["axis"])
    return np.concatenate(inputs, axis=ctx["axis"])


def _slice(ctx: Context, x: Value, *inputs: Value | None) -> Any:
    """As with Range, no trace is specialised on its bounds."""
    given = (*inputs, None, None, None, None)
    starts, ends = ctx.ints(given[0], "starts"), ctx.ints(given[1], "ends")
    axes = ctx.ints(given[2], "axes") or range(len(starts))
    steps = ctx.ints(given[3]) or (1,) * len(starts)
    require(len(starts) == len(ends) == len(axes) == len(steps), "its lists differ in length")
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        # Unlike Python, ONNX clamps a start that lies before the axis when it steps backwards.
        start = max(start, -x.shape[normalize_axis(axis, x.ndim)]) if step < 0 else start
        x = along(x, axis, slice(start, end, step))
    return x


def _split(ctx: Context, x: Value, split: HostArray | None = None) -> Any:
    axis, count = ctx["axis"], ctx.output_count
    extent = x.shape[normalize_axis(axis, x.ndim)]
    sizes = ctx.ints(split, "split")
    if sizes:
        fits = len(sizes) == count and sum(sizes) == extent and min(sizes) >= 0
        require(fits, f"{list(sizes)} does not split {extent} into {count} parts")
    edges = itertools.accumulate(sizes or (-(-extent // count),) * count, initial=0)
    return tuple(along(x, axis, slice(*pair)) for pair in itertools.pairwise(edges))


def _pad(
    ctx: Context,
    x: Tensor,
    pads: HostArray | None = None,
    value: Value | None = None,
    axes: HostArray | None = None,
) -> Tensor:
    listed, chosen = ctx.ints(pads, "pads"), normalize_axes(ctx.ints(axes) or None, x.ndim)
    require(len(listed) == 2 * len(chosen), f"it needs two pads for each of {len(chosen)} axes")
    widths = {axis: (listed[i], listed[i + len(chosen)]) for i, axis in enumerate(chosen)}
    mode = ctx.choice("mode", "constant", "reflect", "edge", "wrap")
    if mode != "constant":
        return extended(x, widths, mode)
    if value is None or not value.size:
        return padded(x, widths, ctx.get("value", 0))
    return padded(x, widths, fc.reshape(value, ()) if isinstance(value, Tensor) else value.item())


def _blocks(ctx: Context, x: Tensor) -> tuple[int, bool]:
    """The size of a block, and whether a pixel's place in it counts slower than its channel."""
    require(x.ndim == 4 and ctx["blocksize"] > 0, "it needs images and a positive blocksize")
    return ctx["blocksize"], ctx.choice("mode", "DCR", "CRD") == "DCR"


def _depth_to_space(ctx: Context, x: Tensor) -> Tensor:
    (b, block_first), (n, c, h, w) = _blocks(ctx, x), x.shape
    c //= b * b
    split, order = (
        ((b, b, c), (0, 3, 4, 1, 5, 2)) if block_first else ((c, b, b), (0, 1, 4, 2, 5, 3))
    )
    return fc.reshape(
        fc.permute_dims(fc.reshape(x, (n, *split, h, w)), order), (n, c, h * b, w * b)
    )


def _space_to_depth(ctx: Context, x: Tensor) -> Tensor:
    (b, block_first), (n, c, h, w) = _blocks(ctx, x), x.shape
    order = (0, 3, 5, 1, 2, 4) if block_first else (0, 1, 3, 5, 2, 4)
    blocks = fc.permute_dims(fc.reshape(x, (n, c, h // b, b, w // b, b)), order)
    return fc.reshape(blocks, (n, c * b * b, h // b, w // b))


LOWERINGS: dict[str, Lowering] = {
    "Concat": _concat,
    "ConstantOfShape": _constant_of_shape,
    "DepthToSpace": _depth_to_space,
    "Expand": _expand,
    "EyeLike": _eye_like,
    "Flatten": _flatten,
    "Identity": lambda ctx, x: x,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Shape": _shape,
    "Size": lambda ctx, x: integers([x.size], ()),
    "Slice": _slice,
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}
