"""Convolutions of any rank, in terms of the catalogue's two-dimensional ones."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from framework_core.array_api.manipulation import flip, moveaxis, reshape
from framework_core.core.formula import widened, zeros
from framework_core.core.tensor import Tensor, op
from framework_core.lowering.basics import cast, per_channel
from framework_core.lowering.checks import require
from framework_core.lowering.padding import padded
from framework_core.lowering.windows import Axes, Axis, on_planes, planar, unfolded


class Convolution(NamedTuple):
    """A weight is [filters, channels / groups, *kernel].

    A transposed convolution is described by the plain one that leads from its result to its input.
    """

    axes: Axes
    groups: int

    def _keywords(self, *more: str) -> dict[str, Any]:
        return {"groups": self.groups, **planar(self.axes, "dilation", *more)}

    def _slabs(self, x: Tensor, fill: Any = 0) -> tuple["Convolution", Tensor]:
        """One axis fewer: the first one's windows join the batch, and its taps the channels."""
        (batch, channels), first = x.shape[:2], self.axes[0]
        slabs = moveaxis(unfolded(x, [first], fill), (2, -1), (1, 3))
        shape = (batch * first.windows, channels * first.kernel, *x.shape[3:])
        return self._replace(axes=self.axes[1:]), reshape(slabs, shape)

    def forward(
        self, x: Tensor, weight: Tensor, *others: Any, using: Callable[..., Tensor], fill: Any = 0
    ) -> Tensor:
        """`using` is a catalogue op that also takes `others`. `fill` is what its padding holds."""
        if len(self.axes) <= 2:
            return on_planes(using, (x, weight), *others, **self._keywords())
        rest, slabs = self._slabs(x, fill)
        filters, channels, taps, *kernel = weight.shape
        weight = reshape(weight, (filters, channels * taps, *kernel))
        y = rest.forward(slabs, weight, *others, using=using, fill=fill)
        return moveaxis(reshape(y, (len(x), self.axes[0].windows, *y.shape[1:])), 1, 2)

    def transposed(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Also the gradient of `forward`'s input. The padding at the end may be negative."""
        axes, groups = self
        require(all(axis.extent > 0 for axis in axes), "the pads leave nothing of the result")
        fits = x.shape[2:] == tuple(a.windows for a in axes) and all(a.after >= 0 for a in axes)
        if fits and len(axes) <= 2:
            factors = [t if bias is None else widened(t) for t in (x, weight)]
            y = on_planes(op.conv2d_input_grad, factors, **self._keywords("input_size"))
            return y if bias is None else cast(y + per_channel(bias, y), x.dtype)
        channels, filters, *kernel = weight.shape
        require(groups > 0, "groups must be positive")
        grouped = moveaxis(reshape(weight, (groups, channels // groups, filters, *kernel)), 1, 2)
        mirrored = flip(grouped, axis=tuple(range(3, grouped.ndim)))
        mirrored = reshape(mirrored, (groups * filters, channels // groups, *kernel))
        plain = [Axis(a.extent + a.span - 1, a.kernel, 1, a.dilation) for a in axes]
        return Convolution(plain, groups).forward(_spread(x, axes), mirrored, bias, using=op.conv2d)

    def weight_grad(self, x: Tensor, g: Tensor) -> Tensor:
        if len(self.axes) <= 2:
            return on_planes(op.conv2d_weight_grad, (x, g), **self._keywords("kernel_size"))
        rest, slabs = self._slabs(x)
        y = rest.weight_grad(slabs, reshape(moveaxis(g, 2, 1), (len(slabs), *g[:, :, 0].shape[1:])))
        return reshape(y, (len(y), x.shape[1] // self.groups, self.axes[0].kernel, *y.shape[2:]))

    def gradients(
        self, g: Tensor, x: Tensor, weight: Tensor, wanted: Sequence[bool], *, transposed: bool
    ) -> tuple[Tensor | None, Tensor | None]:
        """Those of `x` and of `weight`, each if it is wanted."""
        if transposed:
            of_x = self.forward(g, weight, using=op.conv2d) if wanted[0] else None
            return of_x, self.weight_grad(g, x) if wanted[1] else None
        of_x = self.transposed(g, weight) if wanted[0] else None
        return of_x, self.weight_grad(x, g) if wanted[1] else None


def _spread(x: Tensor, axes: Axes) -> Tensor:
    """x with zeros between and around its pixels, so that a plain convolution gives the result."""
    sizes = [(n - 1) * axis.stride + 1 for n, axis in zip(x.shape[2:], axes, strict=True)]
    spread = zeros((*x.shape[:2], *sizes), x)
    spread[(..., *(slice(None, None, axis.stride) for axis in axes))] = x
    widths = {
        i: (a.span - 1 - a.before, a.extent + a.before - spread.shape[i])
        for i, a in enumerate(axes, 2)
    }
    return padded(spread, widths)
