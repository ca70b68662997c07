"""Softmax and the norms."""

from collections.abc import Callable
from typing import Any

import framework_core as fc
from device_sdk.host import UnsupportedError
from device_sdk.host.views import normalize_axis
from framework_core.core.formula import widened
from framework_core.core.tensor import Tensor, op
from framework_core.lowering import normalization
from framework_core.lowering.basics import merged
from framework_core.lowering.checks import require
from framework_core.onnx.context import Context, Lowering


def _log_softmax(x: Tensor, *, axis: int) -> Tensor:
    """ONNX wants a log probability near 0 to full relative precision, which the catalogue's op
    does not promise. So one maximum's term of 1 is kept out of the sum, for log1p."""
    over, wide = {"axes": axis, "keepdims": True}, widened(x)
    shifted = wide - op.max(wide, **over)
    peaks = fc.astype(shifted == 0, wide.dtype)
    others = op.sum(op.exp(shifted) - peaks, **over) + (op.sum(peaks, **over) - 1)
    return fc.astype(shifted - op.log1p(others), x.dtype, copy=False)


def _hardmax(x: Tensor, *, axis: int) -> Tensor:
    first = op.argmax(x, axis=axis, keepdims=True)
    return op.scatter(fc.zeros_like(x), first, 1.0, axis=axis)


def _along_axis(function: Callable[..., Tensor]) -> Lowering:
    def run(ctx: Context, x: Tensor) -> Tensor:
        if not x.size:
            return x
        if ctx.version >= 13:
            return function(x, axis=ctx["axis"])
        rows = merged(x, normalize_axis(ctx["axis"], x.ndim))
        return fc.reshape(function(rows, axis=-1), x.shape)

    return run


def _layer(ctx: Context, x: Tensor, scale: Tensor, bias: Tensor | None = None) -> Any:
    first, epsilon = normalize_axis(ctx["axis"], x.ndim), ctx["epsilon"]
    if first == x.ndim - 1 and all(t is None or t.ndim == 1 for t in (scale, bias)):
        y = normalization.layer_norm(x, first, scale, bias, epsilon)
    else:
        y = normalization.layer_norm(widened(x), first, None, None, epsilon) * scale
        y = ctx.cast(y if bias is None else y + bias, x.dtype)
    if ctx.output_count == 1:
        return y
    return y, *(
        ctx.cast(t, ctx["stash_type"]) for t in normalization.layer_statistics(x, first, epsilon)
    )


def _grouped(ctx: Context, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    """Instance norm has a group for each channel."""
    require(x.ndim >= 2, "the input needs axes for the batch and the channels")
    groups, epsilon = ctx.get("num_groups", x.shape[1]), ctx["epsilon"]
    if ctx.version == 18:  # before opset 21, group norm has a scale and a bias for each group
        return fc.reshape(
            normalization.group_norm(
                normalization.grouped(x, groups), groups, scale, bias, epsilon
            ),
            x.shape,
        )
    return normalization.group_norm(x, groups, scale, bias, epsilon)


def _batch(ctx: Context, x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, var: Tensor) -> Any:
    images = x[:, None] if x.ndim == 1 else x
    if not ctx.get("spatial", 1):  # before opset 9, each pixel may have statistics of its own
        images, scale, bias, mean, var = merged(images, 1), *map(merged, (scale, bias, mean, var))
    running: list[Tensor] = []
    if ctx.get("training_mode"):
        current = normalization.batch_moments(images)
        pairs = zip((mean, var), current, strict=True)
        running = [normalization.moving_average(old, new, ctx["momentum"]) for old, new in pairs]
        mean, var = current
    elif ctx.version < 14 and ctx.output_count > 1:
        raise UnsupportedError("training is supported from opset 14 on")
    y = op.batch_norm(images, mean, var, scale, bias, epsilon=ctx["epsilon"])
    return ctx.cast(fc.reshape(y, x.shape), x.dtype), *running


def _local_response(ctx: Context, x: Tensor) -> Any:
    """The mean over neighbouring channels is a pooling, with the channels as an image's rows."""
    size, wide = ctx["size"], widened(x)
    squares = merged((wide * wide)[..., None], 2)[:, None]
    padding = ((size - 1) // 2, 0, size // 2, 0)
    means = op.avg_pool2d(squares, kernel_size=(size, 1), stride=1, padding=padding)
    base = fc.reshape(means, x.shape) * ctx["alpha"] + ctx["bias"]
    return ctx.cast(wide / base ** ctx["beta"], x.dtype)


def _mean_variance(ctx: Context, x: Tensor) -> Any:
    """The standard's function subtracts the mean's square from the mean square, which cancels."""
    over, wide = {"axes": ctx["axes"], "keepdims": True}, widened(x)
    centred = wide - op.mean(wide, **over)
    deviation = op.sqrt(op.mean(centred * centred, **over))
    return ctx.cast(centred / (deviation + ctx.get("epsilon", 1e-9)), x.dtype)


def _lp(ctx: Context, x: Tensor) -> Any:
    require(ctx["p"] in (1, 2), "p must be 1 or 2")
    over, wide = {"axes": ctx["axis"], "keepdims": True}, widened(x)
    norm = op.sum(abs(wide), **over) if ctx["p"] == 1 else op.sqrt(op.sum(wide * wide, **over))
    return ctx.cast(op.where(norm == 0, 0.0, wide / norm), x.dtype)


LOWERINGS: dict[str, Lowering] = {
    "BatchNormalization": _batch,
    "GroupNormalization": _grouped,
    "Hardmax": _along_axis(_hardmax),
    "InstanceNormalization": _grouped,
    "LRN": _local_response,
    "LayerNormalization": _layer,
    "LogSoftmax": _along_axis(_log_softmax),
    "LpNormalization": _lp,
    "MeanVarianceNormalization": _mean_variance,
    "Softmax": _along_axis(op.softmax),
}
