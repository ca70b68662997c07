"""The sliding window that convolution and pooling share: its geometry, and its two movements.

Unfolding turns images [n, c, h, w] into columns [n, c, taps, windows], both counted row by row.
Folding is its transpose: it adds each element of the columns to the pixel that it stands for.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from device_sdk import dtypes
from device_sdk import layout as views
from device_sdk._native import Layout
from device_sdk.dtypes import HostArray, Shape
from device_sdk.errors import InvalidArgumentError
from device_sdk.ops.sampling import Draw

_LIMIT = 2**31  # so that a kernel may count along one axis of an image in 32 bits


def _integers(value: Any, what: str, counts: tuple[int, ...], minimum: int) -> Shape:
    listed = value if isinstance(value, tuple | list) else (value,)
    numbers = tuple(views.as_int(item, what) for item in listed)
    if len(numbers) not in counts:
        lengths = " or ".join(map(str, counts[1:]))
        raise InvalidArgumentError(f"{what} must be one integer or {lengths}, not {value}")
    if not all(minimum <= n < _LIMIT for n in numbers):
        raise InvalidArgumentError(f"{what} must be at least {minimum} and below 2^31, not {value}")
    return numbers * (counts[-1] // len(numbers))


def pair(value: Any, what: str) -> Shape:
    """Positive (height, width). One integer stands for both."""
    return _integers(value, what, (1, 2), 1)


def four_axes(layout: Layout, name: str, axes: str) -> Shape:
    if len(layout.shape) != 4:
        raise InvalidArgumentError(f"{name} must be [{axes}]")
    return layout.shape


def image_shape(layout: Layout, name: str) -> Shape:
    return four_axes(layout, name, "batch, channels, height, width")


@dataclass(frozen=True)
class Window:
    """A kernel that slides over a padded image. Padding is (top, left, bottom, right)."""

    input_size: Shape
    kernel_size: Shape
    stride: Shape
    padding: Shape
    dilation: Shape = (1, 1)

    @classmethod
    def checked(
        cls, input_size: Any, kernel_size: Any, stride: Any, padding: Any, dilation: Any = 1
    ) -> "Window":
        window = cls(
            pair(input_size, "the image's size"),
            pair(kernel_size, "the kernel's size"),
            pair(stride, "stride"),
            _integers(padding, "padding", (1, 2, 4), 0),
            pair(dilation, "dilation"),
        )
        if any(n >= _LIMIT for n in window.padded_size):
            raise InvalidArgumentError(f"the padded image's {window.padded_size} is not below 2^31")
        if any(n < 1 for n in window.output_size):
            raise InvalidArgumentError(
                f"the kernel spans {window.span}, more than the padded image's {window.padded_size}"
            )
        return window

    @property
    def span(self) -> Shape:
        return tuple((k - 1) * d + 1 for k, d in zip(self.kernel_size, self.dilation, strict=True))

    @property
    def padded_size(self) -> Shape:
        return tuple(n + sum(self.padding[axis::2]) for axis, n in enumerate(self.input_size))

    @property
    def output_size(self) -> Shape:
        axes = zip(self.padded_size, self.span, self.stride, strict=True)
        return tuple((size - span) // stride + 1 for size, span, stride in axes)

    @property
    def pixels(self) -> int:
        return math.prod(self.input_size)

    @property
    def taps(self) -> int:
        return math.prod(self.kernel_size)

    @property
    def count(self) -> int:
        return math.prod(self.output_size)

    @property
    def is_identity(self) -> bool:
        """Whether the columns are the images themselves."""
        return self.taps == 1 and self.stride == (1, 1) and not any(self.padding)

    def attributes(self, *names: str) -> dict[str, Shape]:
        return {name: getattr(self, name) for name in names}

    def check_grad(self, grad: Layout, batch: int, channels: int) -> None:
        expected = (batch, channels, *self.output_size)
        if grad.shape != expected:
            raise InvalidArgumentError(f"grad must have the shape of the output, {expected}")

    # On the host.

    def _blank(self, leading: Shape, fill: float, dtype: Any) -> tuple[HostArray, HostArray]:
        """Padded images, and the view of them without the padding."""
        padded = np.full((*leading, *self.padded_size), fill, dtype)
        (top, left), (height, width) = self.padding[:2], self.input_size
        return padded, padded[..., top : top + height, left : left + width]

    def _slid(self, padded: HostArray) -> HostArray:
        """A view [..., kernel height, kernel width, output height, output width]."""
        steps = np.multiply((self.dilation, self.stride), padded.strides[-2:]).flat
        shape = (*padded.shape[:-2], *self.kernel_size, *self.output_size)
        return np.lib.stride_tricks.as_strided(padded, shape, (*padded.strides[:-2], *steps))

    def unfold(self, x: HostArray, fill: float = 0) -> HostArray:
        padded, inner = self._blank(x.shape[:-2], fill, x.dtype)
        inner[...] = x
        return self._slid(padded).reshape(*x.shape[:-2], self.taps, self.count)

    def fold(self, columns: HostArray) -> HostArray:
        padded, inner = self._blank(columns.shape[:2], 0, columns.dtype)
        slid = self._slid(padded)
        terms = columns.reshape(slid.shape)
        if self.taps > 64 * self.count:  # as in global pooling, where this loop is far shorter
            for row, column in np.ndindex(self.output_size):
                slid[..., row, column] += terms[..., row, column]
            return inner
        for row, column in np.ndindex(self.kernel_size):
            slid[:, :, row, column] += terms[:, :, row, column]
        return inner

    # In primitives, for decompositions.

    def positions(self, o: Any) -> Any:
        """[taps, windows]: the number of the pixel under each tap, or `pixels` for padding."""
        dtype = dtypes.int32 if math.prod(self.padded_size) < _LIMIT else dtypes.int64

        def multiples(count: int, step: int) -> Any:
            return o.multiply(o.iota(length=count, dtype=dtype), step)

        lines = []
        for axis in range(2):
            taps = multiples(self.kernel_size[axis], self.dilation[axis])
            starts = multiples(self.output_size[axis], self.stride[axis])
            line = o.add(taps[:, None], o.subtract(starts, self.padding[axis]))
            lines.append(line[:, None, :, None] if axis == 0 else line[:, None])
        positions = o.add(o.multiply(lines[0], self.input_size[1]), lines[1])
        if any(self.padding):
            for line, extent in zip(lines, self.input_size, strict=True):
                inside = o.bitwise_and(o.less_equal(0, line), o.less(line, extent))
                positions = o.where(inside, positions, self.pixels)
        return positions.reshape((self.taps, self.count))

    def unfold_parts(self, o: Any, x: Any, fill: float = 0) -> Any:
        flat = reshaped(o, x, (*x.shape[:2], self.pixels))
        if self.is_identity:
            return flat[:, :, None]
        positions = self.positions(o)
        if not any(self.padding):
            return o.take(flat, positions, axis=2)
        taken = o.take(flat, o.minimum(positions, self.pixels - 1), axis=2)
        return o.where(o.less(positions, self.pixels), taken, fill)

    def add_up_parts(self, o: Any, terms: Any, positions: Any) -> Any:
        """Images in which each of terms[n, c, :] is added at its position."""
        leading = terms.shape[:2]
        # One pixel more collects what falls on the padding.
        zeros = o.copy(0, shape=(*leading, self.pixels + 1), dtype=terms.dtype)
        sums = o.scatter_add(zeros, positions, terms, axis=2)
        return sums[..., :-1].reshape((*leading, *self.input_size))

    def fold_parts(self, o: Any, columns: Any) -> Any:
        leading, length = columns.shape[:2], self.taps * self.count
        if self.is_identity:
            return reshaped(o, columns, (*leading, *self.input_size))
        positions = self.positions(o).reshape((1, 1, length))
        return self.add_up_parts(o, reshaped(o, columns, (*leading, length)), positions)


def reshaped(o: Any, x: Any, shape: Shape) -> Any:
    """A decomposition's operand in another shape, copied if its strides demand that."""
    return (x if views.reshape(x.layout, shape) else o.copy(x)).reshape(shape)


def draw_extents(draw: Draw, channel_axes: int) -> Shape:
    """A batch size, channel counts, a height and a width. Two are of the sample's class."""
    if draw.sizes == "large":  # past the cache blocks and the tasks of a tuned kernel
        layers = ((2, 70, 40, 19, 23), (1, 300, 130, 7, 7), (33, 5, 18, 8, 8), (1, 3, 20, 61, 67))
        batch, *channels, height, width = draw.choice(layers)
        return (batch, *channels[:channel_axes], height, width)
    if draw.sizes in ("scalar", "small", "rank", "any"):
        return draw.extents(channel_axes + 3)
    extents = [draw.choice((1, 2) if draw.sizes == "long" else (1, 2, 3)) for _ in range(5)]
    extents, axes = extents[: channel_axes + 3], list(range(channel_axes + 3))
    if draw.sizes == "empty":
        extents[draw.choice((0, *axes[:-2]))] = 0
        return tuple(extents)
    for extent in draw.extents(2, elements=1200):
        extents[axes.pop(draw.choice(range(len(axes))))] = extent
    return tuple(extents)


def _draw_steps(draw: Draw, kind: str, dilated: bool) -> list[tuple[int, int, int, int, int]]:
    """For each axis of a rare window: its kernel, stride, dilation and two paddings."""
    if kind == "far":  # along one axis, one of them is past the range of a byte
        far = [(259, 1, 1, 0, 0), (3, 258, 1, 1, 1), (260, 2, 1, 130, 257), (17, 9, 1, 8, 0)]
        steps = draw.choice(far + [(2, 1, 257, 0, 129)] * dilated)
        return [steps, (1, 1, 1, 0, 0)][:: draw.choice((1, -1))]
    kernel = draw.choice((3, 3, 3, 1, 2, 4, 5, 7, 7, 9, 11, 16))
    stride = draw.choice((1, 1, 2, 2, 4, kernel))
    dilation = draw.choice((1, 1, 1, 1, 2, 4, 12)) if dilated and kernel <= 5 else 1
    reach = (kernel - 1) * dilation
    half = reach // 2
    padding = draw.choice(((0, 0), (half, half), (half, half), (half, reach - half), (reach, 0)))
    steps = (kernel, stride, dilation, *padding)
    return [steps, steps if kind == "square" else (1, 1, 1, 0, 0)][:: draw.choice((1, -1))]


def draw_window(draw: Draw, size: Shape, *, dilated: bool = True, overhang: int = 0) -> Window:
    """A window over an image of at least this size. With `overhang`, some hold only padding."""
    rare = ("same", "square", "square", "square", "square", "line", "far")
    kind = draw.choice(("pointwise", "same", "halving", "any", "any", "any"), rare)
    given = _draw_steps(draw, kind, dilated) if kind in rare[1:] else []
    axes = []
    for extent in size:
        if given:
            kernel, stride, dilation, before, after = given.pop()
        elif kind == "any":
            kernel, stride = draw.choice((1, 2, 3, 5)), draw.choice((1, 1, 2, 3))
            dilation = draw.choice((1, 1, 2, 3)) if dilated else 1
            most = min((kernel - 1) * dilation + overhang, 3)
            before, after = (draw.choice(range(most + 1)) for _ in range(2))
        else:
            kernel, stride = {"pointwise": (1, 1), "same": (3, 1), "halving": (2, 2)}[kind]
            dilation, before, after = 1, kernel // 3, kernel // 3
        # No step is longer than the image, so that not every tap misses it.
        least = max((kernel - 1) * dilation + 1 - before - after, dilation, stride)
        extent += least * (
            draw.is_free and extent < least
        )  # so that a large window has room to slide
        axes.append((max(extent, least), kernel, stride, before, after, dilation))
    sizes, kernels, strides, befores, afters, dilations = zip(*axes, strict=True)
    return Window(sizes, kernels, strides, befores + afters, dilations)
