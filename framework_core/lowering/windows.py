"""The geometry of a sliding window, which convolution and pooling share."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from device_sdk.host import HostArray, Layout, Shape, UnsupportedError
from framework_core.array_api.conversion import asarray
from framework_core.array_api.manipulation import moveaxis
from framework_core.core.formula import zeros
from framework_core.core.tensor import Tensor, op
from framework_core.lowering.basics import merged
from framework_core.lowering.checks import require
from framework_core.lowering.padding import padded

_MAX_TAPS = 2**25


def check_taps(count: int) -> None:
    """Refuses a table or a padding for one axis that would swamp the host."""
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

    def padded_by(self, total: int, *, odd_at_end: bool = True) -> "Axis":
        before = total // 2 if odd_at_end else total - total // 2
        return self._replace(before=before, after=total - before)

    def same(self, *, odd_at_end: bool = True) -> "Axis":
        """Padded so that there is a window for each stride that starts in the image."""
        last = (self.extent - 1) // self.stride * self.stride
        return self.padded_by(max(last + self.span - self.extent, 0), odd_at_end=odd_at_end)

    def ceiled(self, *, always: bool = False) -> "Axis":
        """With a window for the pixels left over, unless that would start past the image."""
        if not always and self.windows * self.stride >= self.before + self.extent:
            return self
        overhang = (self.span - self.before - self.extent - self.after) % self.stride
        return self._replace(overhang=overhang)

    def transposed(self, extra: int) -> "Axis":
        """The axis whose windows are this one's pixels. It has `extra` more pixels at its end."""
        full = (self.extent - 1) * self.stride + self.span + extra
        return self._replace(extent=full - self.before - self.after)


Axes = Sequence[Axis]


def sliding(*fields: Sequence[int]) -> list[Axis]:
    """From one sequence for each of `Axis`'s fields, in their order."""
    axes = [Axis(*values) for values in zip(*fields, strict=True)]
    for a in axes:
        fits = min(a.kernel, a.stride, a.dilation) > 0 and min(a.before, a.after) >= 0
        require(fits, "a kernel, a stride or a dilation is below 1, or a padding is below 0")
    return axes


def planar(axes: Axes, *more: str) -> dict[str, Shape]:
    """The stride, the padding and `more` keywords of a catalogue op, for one axis or two."""
    y, x = (Axis(), *axes)[-2:]
    keywords = {
        "stride": (y.stride, x.stride),
        "padding": (y.before, x.before, y.after + y.overhang, x.after + x.overhang),
        "dilation": (y.dilation, x.dilation),
        "kernel_size": (y.kernel, x.kernel),
        "input_size": (y.extent, x.extent),
    }
    return {name: keywords[name] for name in ("stride", "padding", *more)}


def on_planes(
    function: Callable[..., Tensor], images: Sequence[Tensor], *others: Any, **keywords: Any
) -> Tensor:
    """Calls a two-dimensional op. An image with one axis is passed as a single row."""
    if images[0].ndim == 4:
        return function(*images, *others, **keywords)
    return function(*(x[:, :, None] for x in images), *others, **keywords)[:, :, 0]


def unfolded(x: Tensor, axes: Axes, fill: Any = 0, first: int = 2) -> Tensor:
    """x with windows in place of the axes from `first` on, and their taps as new last axes."""
    for axis in axes:
        require(axis.windows > 0, f"the kernel spans {axis.span}, more than the padded image")
        check_taps(axis.before + axis.after)
    x = padded(x, {i: (a.before, a.after + a.overhang) for i, a in enumerate(axes, first)}, fill)
    if x.requires_grad:  # no gradient flows through a view that overlaps itself
        for i, axis in enumerate(axes, first):
            taps = asarray(axis.taps() + axis.before, device=x.device)
            x = moveaxis(op.take(x, taps, axis=i), i + 1, -1)
        return x
    shape, strides = list(x.shape), list(x._layout.strides)
    for i, axis in enumerate(axes, first):
        shape.append(axis.kernel)
        strides.append(strides[i] * axis.dilation)
        shape[i], strides[i] = axis.windows, strides[i] * axis.stride
    return x._view(Layout(x.dtype, tuple(shape), tuple(strides)))


def folded(x: Tensor, axis: Axis) -> Tensor:
    """Adds x[..., windows, kernel] up into [..., extent]. A spare pixel takes the padding."""
    targets = np.where(axis.inside(), axis.taps(), axis.extent).reshape(*[1] * (x.ndim - 2), -1)
    total = zeros((*x.shape[:-2], axis.extent + 1), x)
    terms = merged(x, x.ndim - 2)
    return op.scatter_add(total, asarray(targets, device=x.device), terms, axis=-1)[..., :-1]
