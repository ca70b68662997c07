"""Which elements each rank holds, of a tensor and of any view of it. No data moves here."""

import enum
import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from device_sdk.host import Layout, Shape


class Split(NamedTuple):
    """Rank r holds the indices i of `axis` with `bounds[r] <= i % period < bounds[r + 1]`.

    The period makes the form survive a reshape: [batch, length] split by length is, when
    flattened, split within every run of `length`.
    """

    axis: int
    bounds: Shape

    @property
    def period(self) -> int:
        return self.bounds[-1]

    def share(self, rank: int) -> int:
        return self.bounds[rank + 1] - self.bounds[rank]

    def encloses(self, other: "Split") -> bool:
        """Whether every rank's range is made of whole periods of the other."""
        return self.axis == other.axis and all(b % (other.period or 1) == 0 for b in self.bounds)

    def scaled(self, axis: int, factor: int, divisor: int = 1) -> "Split":
        return Split(axis, tuple(bound * factor // divisor for bound in self.bounds))


class Unsplit(enum.IntEnum):
    WHOLE = 0  # every rank holds the values
    TERMS = 1  # the values are the sum of what the ranks hold


WHOLE, TERMS = Unsplit.WHOLE, Unsplit.TERMS

Part: TypeAlias = Split | Unsplit
#: One part for each axis of the mesh. Those axes are called dims here.
Spread: TypeAlias = tuple[Part, ...]


def splits(spread: Spread) -> Iterator[tuple[int, Split]]:
    return ((dim, part) for dim, part in enumerate(spread) if isinstance(part, Split))


def outermost_first(spread: Spread) -> list[tuple[int, Split]]:
    return sorted(splits(spread), key=lambda item: -item[1].period)


def with_part(spread: Spread, dim: int, part: Part) -> Spread:
    return (*spread[:dim], part, *spread[dim + 1 :])


def summed(spread: Spread) -> Spread:
    return tuple(WHOLE if part is TERMS else part for part in spread)


def nests(spread: Spread) -> bool:
    """Whether splits of one axis lie one within the other, as every tensor's must."""
    pairs = itertools.combinations((split for _, split in splits(spread)), 2)
    return all(a.axis != b.axis or a.encloses(b) or b.encloses(a) for a, b in pairs)


def local_shape(shape: Shape, spread: Spread, position: Shape) -> Shape:
    """The shape of what the rank at this position in the mesh holds."""
    extents = list(shape)
    for dim, split in splits(spread):
        if split.period:
            extents[split.axis] = extents[split.axis] * split.share(position[dim]) // split.period
    return tuple(extents)


def localized(split: Split, others: Spread, position: Shape) -> Split:
    """A split as it divides what the other dims' splits have left to this position."""
    result = split
    for dim, inner in splits(others):
        if split.encloses(inner):
            result = result.scaled(split.axis, inner.share(position[dim]), inner.period)
    return result


def flattened(spread: Spread, strides: Shape) -> Spread:
    """The splits of a tensor with these strides, as splits of its memory."""
    return tuple(p.scaled(0, strides[p.axis]) if isinstance(p, Split) else p for p in spread)


def _through(cut: Split, view: Layout, offset: int) -> Part:
    """A split of memory as a split of one axis of a view, or WHOLE if it is no such thing."""
    period, steps = cut.period, []
    for axis, (extent, stride) in enumerate(zip(view.shape, view.strides, strict=True)):
        if extent == 1 or stride % period == 0:
            continue
        if (extent - 1) * abs(stride) >= period:  # it runs through several periods
            if any(bound % stride for bound in cut.bounds) or extent * stride % period:
                return WHOLE
            extent = period // abs(stride)
        steps.append((abs(stride), stride, extent, axis))
    if not steps:
        return WHOLE
    *inner, (_, stride, extent, axis) = sorted(steps)
    reaches = [step * (count - 1) for _, step, count, _ in inner]
    # Index i of the axis covers the positions from low + i * stride to high + i * stride.
    low = offset % period + sum(reach for reach in reaches if reach < 0)
    high = offset % period + sum(reach for reach in reaches if reach > 0)
    if stride < 0 or low < 0 or high + (extent - 1) * stride >= period:
        return WHOLE
    bounds = tuple(min(max(-((low - bound) // stride), 0), extent) for bound in cut.bounds)
    if any(i and high + (i - 1) * stride >= b for i, b in zip(bounds, cut.bounds, strict=True)):
        return WHOLE
    return Split(axis, bounds)


@functools.lru_cache(4096)
def seen_through(cuts: Spread, view: Layout, offset: int) -> Spread:
    """The spread of a view, given that of its memory. `offset` is in elements.

    A split that the view cannot express becomes WHOLE: to be read, it has to be gathered.
    """
    spread = tuple(_through(p, view, offset) if isinstance(p, Split) else p for p in cuts)
    return spread if nests(spread) else tuple(p if p is TERMS else WHOLE for p in spread)


@functools.lru_cache(4096)
def local_view(cuts: Spread, view: Layout, offset: int, position: Shape) -> tuple[Layout, int]:
    """A rank's part of a view that expresses all the cuts, and its offset in the rank's memory."""
    spread = seen_through(cuts, view, offset)
    shape = local_shape(view.shape, spread, position)
    if not math.prod(shape):
        return Layout(view.dtype, shape), 0
    first = offset + sum(
        s.bounds[position[dim]] * view.strides[s.axis] for dim, s in splits(spread)
    )
    strides = view.strides
    for dim, cut in outermost_first(cuts):
        share, period = cut.share(position[dim]), cut.period
        first = first // period * share + first % period - cut.bounds[position[dim]]
        strides = tuple(
            now if given % period else now * share // period
            for given, now in zip(view.strides, strides, strict=True)
        )
    return Layout(view.dtype, shape, strides), first


def cuts_for(spread: Spread, view: Layout, offset: int, size: int) -> Spread:
    """How to cut memory of this size so that a view has this spread, as far as that can be."""
    cuts = flattened(spread, view.strides)
    for dim, cut in splits(cuts):
        if cut.period <= 0 or size % cut.period or _through(cut, view, offset) != spread[dim]:
            cuts = with_part(cuts, dim, WHOLE)
    return cuts if nests(cuts) else tuple(part if part is TERMS else WHOLE for part in cuts)
