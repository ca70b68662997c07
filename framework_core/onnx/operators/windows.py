"""The attributes of a sliding window, which convolution and pooling share."""

from device_sdk.host import Shape
from framework_core.lowering.checks import require
from framework_core.lowering.windows import Axis, sliding
from framework_core.onnx.context import Context


def listed(ctx: Context, name: str, count: int, default: int) -> Shape:
    """An attribute with a number for each axis, none of which is below the default."""
    values: Shape = ctx.get(name) or (default,) * count
    fits = len(values) == count and min(values) >= default
    require(fits, f"{name} must be {count} numbers of at least {default}, not {list(values)}")
    return values


def auto_pad(ctx: Context) -> str:
    return ctx.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


def stated_axes(ctx: Context, size: Shape, kernel: Shape) -> list[Axis]:
    """What the attributes say outright."""
    rank = len(size)
    fits = rank == len(kernel) and min(kernel, default=0) > 0
    require(fits, f"a kernel of {list(kernel)} does not suit images of {list(size)}")
    strides, dilations = (listed(ctx, name, rank, 1) for name in ("strides", "dilations"))
    pads = listed(ctx, "pads", 2 * rank, 0) if auto_pad(ctx) == "NOTSET" else (0, 0) * rank
    return sliding(size, kernel, strides, dilations, pads[:rank], pads[rank:])


def sliding_axes(ctx: Context, size: Shape, kernel: Shape) -> list[Axis]:
    """With the padding that auto_pad and ceil_mode imply."""
    axes = []
    for axis in stated_axes(ctx, size, kernel):
        if (mode := auto_pad(ctx)).startswith("SAME"):
            axis = axis.same(odd_at_end=mode == "SAME_UPPER")
        elif ctx.get("ceil_mode"):
            axis = axis.ceiled()
        require(axis.windows > 0, f"the kernel spans {axis.span}, more than the padded image")
        axes.append(axis)
    return axes
