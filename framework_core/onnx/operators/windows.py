"""Convolution and pooling."""

import math
from collections.abc import Callable
from typing import Any

import framework_core as fc
from device_sdk.host import HostArray, Shape, UnsupportedError
from device_sdk.host.ops import Check
from framework_core.core.formula import widened
from framework_core.core.tensor import Tensor, op
from framework_core.lowering.basics import merged
from framework_core.lowering.checks import require
from framework_core.lowering.convolution import Convolution
from framework_core.lowering.pooling import average_pool, max_pool, max_pool_positions, sum_pool
from framework_core.lowering.windows import Axis, folded, sliding
from framework_core.onnx.context import Context, Lowering


def _listed(ctx: Context, name: str, count: int, default: int) -> Shape:
    """An attribute with a number for each axis, none of which is below the default."""
    values: Shape = ctx.get(name) or (default,) * count
    fits = len(values) == count and min(values) >= default
    require(fits, f"{name} must be {count} numbers of at least {default}, not {list(values)}")
    return values


def _auto_pad(ctx: Context) -> str:
    return ctx.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


def _stated_axes(ctx: Context, size: Shape, kernel: Shape) -> list[Axis]:
    """What the attributes say outright."""
    rank = len(size)
    fits = rank == len(kernel) and min(kernel, default=0) > 0
    require(fits, f"a kernel of {list(kernel)} does not suit images of {list(size)}")
    strides, dilations = (_listed(ctx, name, rank, 1) for name in ("strides", "dilations"))
    pads = _listed(ctx, "pads", 2 * rank, 0) if _auto_pad(ctx) == "NOTSET" else (0, 0) * rank
    return sliding(size, kernel, strides, dilations, pads[:rank], pads[rank:])


def _sliding_axes(ctx: Context, size: Shape, kernel: Shape) -> list[Axis]:
    """With the padding that auto_pad and ceil_mode imply."""
    axes = []
    for axis in _stated_axes(ctx, size, kernel):
        if (mode := _auto_pad(ctx)).startswith("SAME"):
            axis = axis.same(odd_at_end=mode == "SAME_UPPER")
        elif ctx.get("ceil_mode"):
            axis = axis.ceiled()
        require(axis.windows > 0, f"the kernel spans {axis.span}, more than the padded image")
        axes.append(axis)
    return axes


def convolve(
    ctx: Context, name: str, x: Tensor, weight: Tensor, *others: Tensor | None, fill: Any = 0
) -> Any:
    """One of the catalogue's convolutions, at any rank. `fill` is what its padding holds."""
    axes = _sliding_axes(ctx, x.shape[2:], weight.shape[2:])
    using = getattr(op, name)
    return Convolution(axes, ctx["group"]).forward(x, weight, *others, using=using, fill=fill)


def _conv(ctx: Context, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    return convolve(ctx, "conv2d", x, weight, bias)


def _transposed_axes(ctx: Context, x: Tensor, weight: Tensor) -> list[Axis]:
    """Those of the convolution that leads from the result to x. Their padding may be negative."""
    stated = _stated_axes(ctx, x.shape[2:], weight.shape[2:])
    extras, mode = _listed(ctx, "output_padding", len(stated), 0), _auto_pad(ctx)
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
    axes, taps = _sliding_axes(ctx, size, kernel), math.prod(kernel)
    require(columns.ndim == 3, "the columns must have 3 axes")
    batch, rows, count = columns.shape
    fits = rows % taps == 0 and count == math.prod(axis.windows for axis in axes)
    require(fits, f"columns of {list(columns.shape)} do not suit that image and block")
    x = fc.reshape(columns, (batch, rows // taps, *kernel, *(axis.windows for axis in axes)))
    for done, axis in enumerate(axes):
        x = folded(fc.moveaxis(x, (2, 2 + len(axes) - done), (-1, -2)), axis)
    return x


def _axes(ctx: Context, x: Tensor) -> list[Axis]:
    return _sliding_axes(ctx, x.shape[2:], ctx["kernel_shape"])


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
    axes = _stated_axes(ctx, x.shape[2:], ctx["kernel_shape"])
    size = [(a.extent - 1) * a.stride + a.kernel - a.before - a.after for a in axes]
    extents = ctx.ints(shape) or (*x.shape[:2], *size)
    indices = ctx.checked(indices, indices >= 0, Check.POSITION)
    zeros = fc.zeros(math.prod(extents), dtype=x.dtype, device=x.device)
    return fc.reshape(op.scatter(zeros, fc.reshape(indices, -1), fc.reshape(x, -1)), extents)


LOWERINGS: dict[str, Lowering] = {
    "AveragePool": _average_pool,
    "Col2Im": _col2im,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "GlobalAveragePool": lambda ctx, x: _over_images(op.mean, ctx.tensor(x)),
    "GlobalLpPool": lambda ctx, x: _norm(ctx, ctx.tensor(x), lambda y: _over_images(op.sum, y)),
    "GlobalMaxPool": lambda ctx, x: _over_images(op.max, ctx.tensor(x)),
    "LpPool": _lp_pool,
    "MaxPool": _max_pool,
    "MaxUnpool": _max_unpool,
}
