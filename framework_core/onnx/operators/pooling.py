"""Pooling of any rank: by the catalogue's ops where they fit, and else one axis at a time."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import framework_core as fc
from device_sdk.host import HostArray, UnsupportedError, dtypes
from device_sdk.host.dtypes import BYTES
from device_sdk.host.ops import Check
from framework_core.array_api.statistics import widened
from framework_core.core.tensor import Tensor, op
from framework_core.onnx.context import Context, Lowering, require
from framework_core.onnx.operators import windows
from framework_core.onnx.operators.windows import Axis


def _axes(ctx: Context, x: Tensor) -> list[Axis]:
    return windows.sliding_axes(ctx, x.shape[2:], ctx["kernel_shape"])


def _all_hold_pixels(axes: Sequence[Axis]) -> bool:
    return all(map(Axis.always_holds_pixels, axes))


def _planar(
    pool: Callable[..., Tensor], x: Tensor, axes: Sequence[Axis], **keywords: Any
) -> Tensor:
    kernel = (1, *(axis.kernel for axis in axes))[-2:]
    if len(axes) == 2:
        return pool(x, kernel_size=kernel, **keywords)
    return pool(x[:, :, None], kernel_size=kernel, **keywords)[:, :, 0]


def _numbered(ctx: Context, x: Tensor) -> Tensor:
    """Each element's position, with an image's pixels counted in the storage order."""
    positions = ctx.arange(x.size)
    if not ctx["storage_order"]:
        return fc.reshape(positions, x.shape)
    columns = fc.reshape(positions, (*x.shape[:2], *x.shape[:1:-1]))
    return fc.permute_dims(columns, (0, 1, *range(x.ndim - 1, 1, -1)))


def _max_pool(ctx: Context, x: Tensor) -> Any:
    axes = _axes(ctx, x)
    require(_all_hold_pixels(axes), "a window holds only padding")
    if len(axes) <= 2 and x.dtype in dtypes.FLOATS and ctx.output_count == 1:
        return _planar(op.max_pool2d, x, axes, **windows.planar(axes))
    if len(axes) <= 2 and x.dtype in BYTES and ctx.output_count == 1:  # exact, and much faster
        return ctx.cast(_max_pool(ctx, ctx.cast(x, dtypes.float32)), x.dtype)
    results = [x, _numbered(ctx, x)] if ctx.output_count > 1 else [x]
    # The last axis goes first, so that the first of equal pixels wins.
    for position, axis in reversed(list(enumerate(axes, 2))):
        taps, inside = axis.taps(), axis.inside()
        # A tap on padding reads the window's first pixel once more.
        taps = np.where(inside, taps, np.take_along_axis(taps, inside.argmax(1)[:, None], 1))
        results = [ctx.op("take", t, taps, axis=position) for t in results]
        best = op.argmax(results[0], axis=position + 1, keepdims=True)
        results = [fc.squeeze(op.gather(t, best, axis=position + 1), position + 1) for t in results]
    return tuple(results)


def _sums(ctx: Context, x: Tensor, axes: Sequence[Axis]) -> Tensor:
    for position, axis in enumerate(axes, 2):
        x = op.sum(windows.unfolded(ctx, x, position, axis), axes=position + 1)
    return x


def _average_pool(ctx: Context, x: Tensor) -> Any:
    axes, with_pads = _axes(ctx, x), bool(ctx["count_include_pad"])
    dilated, overhangs = any(a.dilation > 1 for a in axes), any(a.overhang for a in axes)
    # ONNX Runtime and PyTorch never count the overhang, and ONNX's own evaluator does. With
    # dilations, which PyTorch lacks, there is no telling which a model means.
    if dilated and with_pads and overhangs:
        raise UnsupportedError(
            "runtimes disagree on whether count_include_pad covers a dilated window's overhang "
            "under ceil_mode: state the pads instead"
        )
    plain = not (dilated or (with_pads and overhangs))
    if len(axes) <= 2 and plain and _all_hold_pixels(axes):
        steps = {name: windows.planar(axes)[name] for name in ("stride", "padding")}
        return _planar(op.avg_pool2d, x, axes, count_include_pad=with_pads, **steps)
    y = _sums(ctx, widened(x), axes)
    for position, axis in enumerate(axes, 2):
        counted = axis.taps() < axis.extent + axis.after if with_pads else axis.inside()
        counts = counted.sum(1).astype(y.dtype)
        y = ctx.op("divide", y, windows.trailing(counts, x.ndim - 1 - position))
    return ctx.cast(y, x.dtype)


def _norm(ctx: Context, x: Tensor, add_up: Callable[[Tensor], Tensor]) -> Any:
    p = float(ctx["p"])
    require(p > 0, "p must be positive")
    return ctx.cast(add_up(abs(widened(x)) ** p) ** (1 / p), x.dtype)


def _lp_pool(ctx: Context, x: Tensor) -> Any:
    return _norm(ctx, x, lambda powers: _sums(ctx, powers, _axes(ctx, x)))


def _over_images(reduce: Callable[..., Tensor], x: Tensor) -> Tensor:
    return reduce(x, axes=tuple(range(2, x.ndim)), keepdims=True)


def _max_unpool(ctx: Context, x: Tensor, indices: Tensor, shape: HostArray | None = None) -> Tensor:
    axes = windows.stated_axes(ctx, x.shape[2:], ctx["kernel_shape"])
    size = [(a.extent - 1) * a.stride + a.kernel - a.before - a.after for a in axes]
    extents = ctx.ints(shape) or (*x.shape[:2], *size)
    indices = ctx.checked(indices, indices >= 0, Check.POSITION)
    zeros = fc.zeros(math.prod(extents), dtype=x.dtype, device=x.device)
    return fc.reshape(op.scatter(zeros, fc.reshape(indices, -1), fc.reshape(x, -1)), extents)


LOWERINGS: dict[str, Lowering] = {
    "AveragePool": _average_pool,
    "GlobalAveragePool": lambda ctx, x: _over_images(op.mean, ctx.tensor(x)),
    "GlobalLpPool": lambda ctx, x: _norm(ctx, ctx.tensor(x), lambda y: _over_images(op.sum, y)),
    "GlobalMaxPool": lambda ctx, x: _over_images(op.max, ctx.tensor(x)),
    "LpPool": _lp_pool,
    "MaxPool": _max_pool,
    "MaxUnpool": _max_unpool,
}
