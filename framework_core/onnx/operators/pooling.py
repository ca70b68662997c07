"""Pooling and unpooling."""

import math
from collections.abc import Callable
from typing import Any

import framework_core as fc
from device_sdk.host import HostArray, UnsupportedError
from device_sdk.host.ops import Check
from framework_core.core.formula import widened
from framework_core.core.tensor import Tensor, op
from framework_core.lowering.basics import merged
from framework_core.lowering.checks import require
from framework_core.lowering.pooling import average_pool, max_pool, max_pool_positions, sum_pool
from framework_core.lowering.windows import Axis
from framework_core.onnx.context import Context, Lowering
from framework_core.onnx.operators import windows


def _axes(ctx: Context, x: Tensor) -> list[Axis]:
    return windows.sliding_axes(ctx, x.shape[2:], ctx["kernel_shape"])


def _numbered(ctx: Context, x: Tensor) -> Tensor:
    """Each element's position, with an image's pixels counted in the storage order."""
    positions = ctx.arange(x.size)
    if not ctx["storage_order"]:
        return fc.reshape(positions, x.shape)
    columns = fc.reshape(positions, (*x.shape[:2], *x.shape[:1:-1]))
    return fc.permute_dims(columns, (0, 1, *range(x.ndim - 1, 1, -1)))


def _max_pool(ctx: Context, x: Tensor) -> Any:
    axes = _axes(ctx, x)
    y = max_pool(x, axes)
    if ctx.output_count == 1:
        return y
    found = merged(max_pool_positions(x, axes, y), 2)
    return y, fc.reshape(op.gather(merged(_numbered(ctx, x), 2), found, axis=2), y.shape)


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
    return average_pool(x, axes, with_pads)


def _norm(ctx: Context, x: Tensor, add_up: Callable[[Tensor], Tensor]) -> Any:
    p = float(ctx["p"])
    require(p > 0, "p must be positive")
    return ctx.cast(add_up(abs(widened(x)) ** p) ** (1 / p), x.dtype)


def _lp_pool(ctx: Context, x: Tensor) -> Any:
    return _norm(ctx, x, lambda powers: sum_pool(powers, _axes(ctx, x)))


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
