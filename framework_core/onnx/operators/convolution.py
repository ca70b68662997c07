"""Convolutions of any rank, in terms of the catalogue's two-dimensional one."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import framework_core as fc
from device_sdk.host import HostArray
from framework_core.core.tensor import Tensor, op
from framework_core.onnx.context import Context, Lowering, require
from framework_core.onnx.operators import windows
from framework_core.onnx.operators.normalization import per_channel
from framework_core.onnx.operators.shaping import padded
from framework_core.onnx.operators.windows import Axis


def _convolved(
    ctx: Context, x: Tensor, weight: Tensor, others: Sequence[Tensor | None], axes: Sequence[Axis],
    name: str = "conv2d", fill: Any = 0,
) -> Any:  # fmt: skip
    if len(axes) == 1:
        planes = x[:, :, None], weight[:, :, None]
        return _convolved(ctx, *planes, others, [Axis(), *axes], name)[:, :, 0]
    if len(axes) == 2:
        return ctx.op(name, x, weight, *others, groups=ctx["group"], **windows.planar(axes))
    # Along the first axis, windows join the batch and taps join the channels.
    (batch, channels), first = x.shape[:2], axes[0]
    slabs = fc.moveaxis(windows.unfolded(ctx, x, 2, first, fill), 2, 1)
    slabs = fc.reshape(slabs, (batch * first.windows, channels * first.kernel, *x.shape[3:]))
    filters = fc.reshape(weight, (len(weight), weight.shape[1] * first.kernel, *weight.shape[3:]))
    y = _convolved(ctx, slabs, filters, others, axes[1:], name, fill)
    return fc.moveaxis(fc.reshape(y, (batch, first.windows, *y.shape[1:])), 1, 2)


def convolve(
    ctx: Context, name: str, x: Tensor, weight: Tensor, *others: Tensor | None, fill: Any = 0
) -> Any:
    """One of the catalogue's convolutions, at any rank. `fill` is what its padding holds."""
    axes = windows.sliding_axes(ctx, x.shape[2:], weight.shape[2:])
    return _convolved(ctx, x, weight, others, axes, name, fill)


def _conv(ctx: Context, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    return convolve(ctx, "conv2d", x, weight, bias)


def _transposed_axes(ctx: Context, x: Tensor, weight: Tensor) -> list[Axis]:
    """Those of the convolution that leads from the result to x. Their padding may be negative."""
    stated = windows.stated_axes(ctx, x.shape[2:], weight.shape[2:])
    extras, mode = windows.listed(ctx, "output_padding", len(stated), 0), windows.auto_pad(ctx)
    wanted = ctx.get("output_shape", ())[-len(stated) :]
    axes = []
    for i, (axis, extra) in enumerate(zip(stated, extras, strict=True)):
        full = (axis.extent - 1) * axis.stride + axis.span + extra
        if wanted or mode.startswith("SAME"):
            total = full - (wanted[i] if wanted else axis.extent * axis.stride)
            axis = (
                axis.padded_by(total, mode) if total > 0 else axis._replace(before=0, after=total)
            )
        axes.append(axis._replace(extent=full - axis.before - axis.after))
    require(all(axis.extent > 0 for axis in axes), "the pads leave nothing of the result")
    return axes


def _spread(x: Tensor, axes: Sequence[Axis]) -> Tensor:
    """x with zeros between and around its pixels, so that a plain convolution gives the result."""
    sizes = [(n - 1) * axis.stride + 1 for n, axis in zip(x.shape[2:], axes, strict=True)]
    spread = fc.zeros((*x.shape[:2], *sizes), dtype=x.dtype, device=x.device)
    spread[(..., *(slice(None, None, axis.stride) for axis in axes))] = x
    widths = [
        (a.span - 1 - a.before, a.extent + a.before - n) for n, a in zip(sizes, axes, strict=True)
    ]
    return padded(spread, [(0, 0), (0, 0), *widths])


def _conv_transpose(ctx: Context, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    axes, groups = _transposed_axes(ctx, x, weight), ctx["group"]
    is_gradient = x.shape[2:] == tuple(a.windows for a in axes) and all(a.after >= 0 for a in axes)
    if is_gradient and len(axes) <= 2:
        row = (slice(None), slice(None), *[None] * (2 - len(axes)))
        size = tuple(axis.extent for axis in axes)
        keywords = {"input_size": (1, *size)[-2:], "groups": groups, **windows.planar(axes)}
        factors = (t[row] if bias is None else ctx.widened(t[row]) for t in (x, weight))
        y = op.conv2d_input_grad(*factors, **keywords)
        y = fc.reshape(y, (*y.shape[:2], *size))
        return y if bias is None else ctx.cast(y + per_channel(bias, y), x.dtype)
    channels, filters, *kernel = weight.shape
    grouped = fc.moveaxis(fc.reshape(weight, (groups, channels // groups, filters, *kernel)), 1, 2)
    mirrored = fc.flip(grouped, axis=tuple(range(3, grouped.ndim)))
    mirrored = fc.reshape(mirrored, (groups * filters, channels // groups, *kernel))
    spread = _spread(x, axes)
    plain = [Axis(n, a.kernel, 1, a.dilation) for n, a in zip(spread.shape[2:], axes, strict=True)]
    return _convolved(ctx, spread, mirrored, [bias], plain)


def _col2im(ctx: Context, columns: Tensor, image: HostArray, block: HostArray) -> Tensor:
    size, kernel = ctx.ints(image), ctx.ints(block)
    axes, taps = windows.sliding_axes(ctx, size, kernel), math.prod(kernel)
    require(columns.ndim == 3, "the columns must have 3 axes")
    batch, rows, count = columns.shape
    fits = rows % taps == 0 and count == math.prod(axis.windows for axis in axes)
    require(fits, f"columns of {list(columns.shape)} do not suit that image and block")
    x = fc.reshape(columns, (batch, rows // taps, *kernel, *(axis.windows for axis in axes)))
    for done, axis in enumerate(axes):
        # This axis's taps and windows go last, and are added up. A spare pixel takes the padding.
        x = fc.moveaxis(x, (2, 2 + len(axes) - done), (-1, -2))
        terms = fc.reshape(x, (*x.shape[:-2], axis.windows * axis.kernel))
        targets = np.where(axis.inside(), axis.taps(), axis.extent).reshape(*[1] * (x.ndim - 2), -1)
        zeros = fc.zeros((*x.shape[:-2], axis.extent + 1), dtype=x.dtype, device=x.device)
        x = ctx.op("scatter_add", zeros, targets, terms, axis=-1)[..., :-1]
    return x


LOWERINGS: dict[str, Lowering] = {
    "Col2Im": _col2im,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
}
