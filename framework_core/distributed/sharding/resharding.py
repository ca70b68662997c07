"""Turns one spread of a tensor into another, with one collective for each dim that changes."""

import functools
import itertools
import math
from typing import Protocol

from device_sdk.host import Layout, Shape
from device_sdk.host.views import with_extent
from framework_core.array_api.manipulation import permute_dims
from framework_core.core.formula import reshaped
from framework_core.core.tensor import Tensor, op
from framework_core.distributed import collectives
from framework_core.distributed.groups import Group
from framework_core.distributed.sharding.geometry import (
    TERMS,
    WHOLE,
    Part,
    Split,
    Spread,
    local_shape,
    localized,
    nests,
    with_part,
)


class Grid(Protocol):
    """Ranks in a grid, as one of them sees it: a `Mesh`, or one of a bridge's framework."""

    shape: Shape
    position: Shape

    def _group(self, dim: int) -> Group | None:
        """The ranks whose positions differ from this one's along that axis alone."""


def zeros(shape: Shape, like: Tensor) -> Tensor:
    return op.copy(False, shape=shape, dtype=like.dtype, device=like.device)


def cost(source: Part, target: Part, ranks: int) -> float:
    """What a rank receives in a change along one dim, roughly, in sizes of the tensor."""
    if source in (target, WHOLE):
        return 0
    if source is TERMS:
        return 2 if target is WHOLE else 1
    if isinstance(source, Split) and isinstance(target, Split) and source.axis != target.axis:
        return 1 / ranks
    return 1 if target is WHOLE else 2


def _growth(source: Part, target: Part) -> int:
    """Changes that shrink what a rank holds go first, so that the others move less."""
    return isinstance(source, Split) * 2 - isinstance(target, Split) * 2 + (source is TERMS)


@functools.lru_cache(1024)
def _route(source: Spread, target: Spread) -> tuple[tuple[int, Part], ...]:
    changing = [dim for dim, part in enumerate(source) if part != target[dim]]
    if not changing:
        return ()
    changing.sort(key=lambda dim: _growth(source[dim], target[dim]))
    direct = ((dim, target[dim]) for dim in changing)
    detours = ((dim, WHOLE) for dim in changing if isinstance(source[dim], Split))
    step = next(s for s in itertools.chain(direct, detours) if nests(with_part(source, *s)))
    return step, *_route(with_part(source, *step), target)


class _Ranges:
    """One split of a dense tensor, which it sees as [before, period, after]."""

    def __init__(self, shape: Shape, split: Split) -> None:
        self.shape, self.split = shape, split
        self.ranges = list(itertools.pairwise(split.bounds))
        self.widest = max(end - start for start, end in self.ranges)
        self.even = self.widest * len(self.ranges) == split.period
        self.blocks = shape[split.axis] // split.period
        self.before = math.prod(shape[: split.axis]) * self.blocks
        self.after = math.prod(shape[split.axis + 1 :])

    def folded(self, x: Tensor, *middle: int) -> Tensor:
        return reshaped(x, (self.before, *middle, self.after))

    def part_shape(self, width: int) -> Shape:
        return with_extent(self.shape, self.split.axis, self.blocks * width)

    def part(self, whole: Tensor, rank: int) -> Tensor:
        start, end = self.ranges[rank]
        blocks = (*self.shape[: self.split.axis], self.blocks, self.split.period)
        folded = reshaped(whole, blocks + self.shape[self.split.axis + 1 :])
        taken = folded[(*[slice(None)] * (len(blocks) - 1), slice(start, end))]
        return reshaped(taken, self.part_shape(end - start))

    def padded(self, part: Tensor, rank: int) -> Tensor:
        """A rank's part with the shape of the widest, since collectives move equal counts."""
        width = self.split.share(rank)
        if width == self.widest:
            return part
        result = zeros(self.part_shape(self.widest), part)
        op.copy(self.folded(part, width), out=self.folded(result, self.widest)[:, :width])
        return result

    def trimmed(self, padded: Tensor, rank: int) -> Tensor:
        """Undoes `padded`, on each tensor of a stack too."""
        width = self.split.share(rank)
        count = padded.size // (self.before * self.widest * self.after)
        rows = reshaped(padded, (count * self.before, self.widest, self.after))[:, :width]
        return reshaped(rows, padded.shape[: -len(self.shape)] + self.part_shape(width))

    def stacked(self, whole: Tensor) -> Tensor:
        """Every rank's padded part."""
        shape = (len(self.ranges), *self.part_shape(self.widest))
        if self.even:
            parts = self.folded(whole, len(self.ranges), self.widest)
            return reshaped(permute_dims(parts, (1, 0, 2, 3)), shape)
        result, rows = zeros(shape, whole), self.folded(whole, self.split.period)
        for rank, (start, end) in enumerate(self.ranges):
            op.copy(
                rows[:, start:end], out=self.folded(result[rank], self.widest)[:, : end - start]
            )
        return result

    def joined(self, stack: Tensor) -> Tensor:
        """Undoes `stacked`."""
        parts = reshaped(stack, (len(self.ranges), self.before, self.widest, self.after))
        if self.even:
            return reshaped(permute_dims(parts, (1, 0, 2, 3)), self.shape)
        result = Tensor._allocate(stack.device, Layout(stack.dtype, self.shape))
        rows = self.folded(result, self.split.period)
        for rank, (start, end) in enumerate(self.ranges):
            op.copy(parts[rank, :, : end - start], out=rows[:, start:end])
        return result


def _exchanged(x: Tensor, mesh: Grid, dim: int, shape: Shape, old: Split, new: Split) -> Tensor:
    """From a split of one axis to a split of another."""
    rank, group, before = mesh.position[dim], mesh._group(dim), _Ranges(shape, old)
    sent = _Ranges(before.part_shape(before.widest), new)
    stack = collectives.all_to_all(sent.stacked(before.padded(x, rank)), group=group)
    received = sent.trimmed(stack, rank)
    mine = _Ranges(shape, new).part_shape(new.share(rank))
    return _Ranges(mine, old).joined(received) if received.size else zeros(mine, x)


def _changed(x: Tensor, mesh: Grid, dim: int, shape: Shape, old: Part, new: Part) -> Tensor:
    """One dim's change. `shape` is what the ranks along that dim hold together."""
    rank, group = mesh.position[dim], mesh._group(dim)
    if isinstance(old, Split):
        if isinstance(new, Split) and new.axis != old.axis:
            return _exchanged(x, mesh, dim, shape, old, new)
        ranges = _Ranges(shape, old)
        x = ranges.joined(collectives.all_gather(ranges.padded(x, rank), group=group))
    elif old is TERMS:
        if isinstance(new, Split):
            ranges = _Ranges(shape, new)
            return ranges.trimmed(collectives.reduce_scatter(ranges.stacked(x), group=group), rank)
        x = op.copy(x)
        collectives.all_reduce(x, group=group)
        return x
    if isinstance(new, Split):
        return _Ranges(shape, new).part(x, rank)
    return zeros(shape, x) if new is TERMS and rank else x


def resharded(x: Tensor, mesh: Grid, shape: Shape, source: Spread, target: Spread) -> Tensor:
    """This rank's part under `target`, from its part under `source`. It may be a view of `x`."""
    for dim, new in _route(source, target):
        others, old = with_part(source, dim, WHOLE), source[dim]
        source = with_part(source, dim, new)
        shared = local_shape(shape, others, mesh.position)
        if not math.prod(shared):  # as it is on every rank along the dim
            x = zeros(local_shape(shape, source, mesh.position), x)
        elif mesh.shape[dim] > 1:
            old, new = (
                localized(part, others, mesh.position) if isinstance(part, Split) else part
                for part in (old, new)
            )
            x = _changed(x, mesh, dim, shared, old, new)
    return x
