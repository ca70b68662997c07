"""The geometry of a sliding window, which convolution and pooling share."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from device_sdk.host import HostArray, Shape, UnsupportedError
from framework_core.core.tensor import Tensor
from framework_core.onnx.context import Context, require

_MAX_TAPS = 2**25


def check_taps(count: int) -> None:
    """Of a table for one axis, which is made on the host."""
    if count > _MAX_TAPS:
        raise UnsupportedError(f"it needs {count:,} taps along one axis, more than {_MAX_TAPS:,}")


class Axis(NamedTuple):
    """How a window slides along one axis of an image."""

    extent: int = 1
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0
    overhang: int = 0  # past the padding, of a last window that ceil_mode adds

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def windows(self) -> int:
        room = self.before + self.extent + self.after + self.overhang - self.span
        return room // self.stride + 1

    def taps(self) -> HostArray:
        """[windows, kernel]: the pixel under each tap. Padding lies outside [0, extent)."""
        check_taps(self.windows * self.kernel)
        starts = np.arange(self.windows)[:, None] * self.stride - self.before
        return starts + np.arange(self.kernel) * self.dilation

    def inside(self) -> HostArray:
        taps = self.taps()
        return (taps >= 0) & (taps < self.extent)

    def always_holds_pixels(self) -> bool:
        if self.dilation > self.extent:  # so the taps may straddle the image
            return bool(self.inside().any(1).all())
        last = (self.windows - 1) * self.stride - self.before
        return self.span > self.before and last < self.extent

    def padded_by(self, total: int, auto_pad: str) -> "Axis":
        before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
        return self._replace(before=before, after=total - before)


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
    columns = zip(size, kernel, strides, dilations, pads[:rank], pads[rank:], strict=True)
    return [Axis(*column) for column in columns]


def sliding_axes(ctx: Context, size: Shape, kernel: Shape) -> list[Axis]:
    """With the padding that auto_pad and ceil_mode imply."""
    axes = []
    for axis in stated_axes(ctx, size, kernel):
        if (mode := auto_pad(ctx)).startswith("SAME"):
            last = (axis.extent - 1) // axis.stride * axis.stride
            axis = axis.padded_by(max(last + axis.span - axis.extent, 0), mode)
        elif ctx.get("ceil_mode"):
            overhang = (axis.span - axis.before - axis.extent - axis.after) % axis.stride
            # The added window must start before the padding at the end.
            if axis.windows * axis.stride < axis.before + axis.extent:
                axis = axis._replace(overhang=overhang)
        require(axis.windows > 0, f"the kernel spans {axis.span}, more than the padded image")
        axes.append(axis)
    return axes


def planar(axes: Sequence[Axis]) -> dict[str, Shape]:
    """The keywords of the catalogue's ops, for two axes, or for one as an image of one row."""
    y, x = (Axis(), *axes)[-2:]
    return {
        "stride": (y.stride, x.stride),
        "padding": (y.before, x.before, y.after + y.overhang, x.after + x.overhang),
        "dilation": (y.dilation, x.dilation),
    }


def trailing(table: HostArray, count: int) -> HostArray:
    """With that many more axes of 1."""
    return table.reshape(*table.shape, *[1] * count)


def unfolded(ctx: Context, x: Tensor, position: int, axis: Axis, fill: Any = 0) -> Any:
    """x with [windows, kernel] in place of one axis, and `fill` for padding."""
    taken = ctx.op("take", x, axis.taps().clip(0, axis.extent - 1), axis=position)
    if (inside := axis.inside()).all():
        return taken
    return ctx.op("where", trailing(inside, x.ndim - 1 - position), taken, fill)
