"""Convolutions, and Col2Im."""

import math
from typing import Any

import framework_core as fc
from device_sdk.host import HostArray
from framework_core.core.tensor import Tensor, op
from framework_core.lowering.checks import require
from framework_core.lowering.convolution import Convolution
from framework_core.lowering.windows import Axis, folded
from framework_core.onnx.context import Context, Lowering
from framework_core.onnx.operators import windows


def convolve(
    ctx: Context, name: str, x: Tensor, weight: Tensor, *others: Tensor | None, fill: Any = 0
) -> Any:
    """One of the catalogue's convolutions, at any rank. `fill` is what its padding holds."""
    axes = windows.sliding_axes(ctx, x.shape[2:], weight.shape[2:])
    using = getattr(op, name)
    return Convolution(axes, ctx["group"]).forward(x, weight, *others, using=using, fill=fill)


def _conv(ctx: Context, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    return convolve(ctx, "conv2d", x, weight, bias)


def _transposed_axes(ctx: Context, x: Tensor, weight: Tensor) -> list[Axis]:
    """Those of the convolution that leads from the result to x. Their padding may be negative."""
    stated = windows.stated_axes(ctx, x.shape[2:], weight.shape[2:])
    extras, mode = windows.listed(ctx, "output_padding", len(stated), 0), windows.auto_pad(ctx)
    wanted = ctx.get("output_shape", ())[-len(stated) :]
    axes = []
    for i, (axis, extra) in enumerate(zip(stated, extras, strict=True)):
        if wanted or mode.startswith("SAME"):
            axis = axis.padded_by(0)
            size = wanted[i] if wanted else axis.extent * axis.stride
            total = axis.transposed(extra).extent - size
            if total > 0:
                axis = axis.padded_by(total, odd_at_end=mode == "SAME_UPPER")
            else:
                axis = axis._replace(after=total)
        axes.append(axis.transposed(extra))
    return axes


def _conv_transpose(ctx: Context, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    return Convolution(_transposed_axes(ctx, x, weight), ctx["group"]).transposed(x, weight, bias)


def _col2im(ctx: Context, columns: Tensor, image: HostArray, block: HostArray) -> Tensor:
    size, kernel = ctx.ints(image), ctx.ints(block)
    axes, taps = windows.sliding_axes(ctx, size, kernel), math.prod(kernel)
    require(columns.ndim == 3, "the columns must have 3 axes")
    batch, rows, count = columns.shape
    fits = rows % taps == 0 and count == math.prod(axis.windows for axis in axes)
    require(fits, f"columns of {list(columns.shape)} do not suit that image and block")
    x = fc.reshape(columns, (batch, rows // taps, *kernel, *(axis.windows for axis in axes)))
    for done, axis in enumerate(axes):
        x = folded(fc.moveaxis(x, (2, 2 + len(axes) - done), (-1, -2)), axis)
    return x


LOWERINGS: dict[str, Lowering] = {
    "Col2Im": _col2im,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
}
