"""Moves one of Paddle's distributed tensors to other placements, or to another mesh.

The wheel's own functions for this are compiled only for the CPU.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from device_sdk.host import (
    Device,
    DType,
    InvalidArgumentError,
    Layout,
    Shape,
    UnsupportedError,
    transfer,
)
from framework_core.bridges.paddle.distributed import launching
from framework_core.bridges.paddle.distributed.job import Job, WatchedGroup
from framework_core.bridges.paddle.distributed.slots import ReduceType, all_reduced, divide_by_ranks
from framework_core.core.tensor import Tensor, op
from framework_core.distributed import collectives
from framework_core.distributed.sharding.geometry import (
    TERMS,
    WHOLE,
    Part,
    Split,
    Spread,
    local_shape,
    splits,
)
from framework_core.distributed.sharding.resharding import resharded

_MAX_RANK = 9  # of Paddle's tensors


class _Placed(NamedTuple):
    """Paddle's TensorDistAttr."""

    mesh: Shape
    ranks: Shape
    mapping: Sequence[Shape]  # for each axis of the tensor, the dims that split it, outermost first
    factors: Shape  # for each dim, the number of blocks that it divides separately
    partial: Shape  # for each dim, a `ReduceType`, or -1

    def replicated(self) -> "_Placed":
        return self._replace(mapping=(), partial=(-1,) * len(self.mesh))

    def position(self, rank: int) -> Shape:
        return tuple(map(int, np.unravel_index(self.ranks.index(rank), self.mesh)))

    def splits(self, shape: Shape) -> Spread:
        """The first ranks get parts of one size, and the last ones what is left."""
        parts: list[Part] = [WHOLE] * len(self.mesh)
        for axis, dims in enumerate(self.mapping):
            extent, pieces = shape[axis], [self.mesh[dim] * self.factors[dim] for dim in dims]
            if dims and pieces != [self.mesh[dims[0]]] and extent % math.prod(pieces):
                raise UnsupportedError(
                    f"an axis of {extent} that is split twice must divide into {math.prod(pieces)}"
                )
            for dim in dims:
                period = extent // self.factors[dim]
                extent = -(-period // self.mesh[dim])
                bounds = (min(n * extent, period) for n in range(self.mesh[dim] + 1))
                parts[dim] = Split(axis, tuple(bounds))
        return tuple(parts)

    def held_by(self, rank: int, shape: Shape) -> object:
        """What is equal for two placements in which a rank has the same elements."""
        own = self.position(rank)
        cuts = ((x, own[dim]) for dim, x in splits(self.splits(shape)) if self.mesh[dim] > 1)
        return {(x.axis, x.period, *x.bounds[n : n + 2]) for x, n in cuts}


class _Grid:
    """A mesh as this rank sees it. A group is made when it is first needed."""

    def __init__(self, job: Job, device: Device, placed: _Placed) -> None:
        self._job, self._device = job, device
        self._ranks: Any = np.reshape(placed.ranks, placed.mesh)
        self.shape, self.position = placed.mesh, placed.position(launching.rank())

    def _group(self, dim: int) -> WatchedGroup:
        line = self._ranks[(*self.position[:dim], slice(None), *self.position[dim + 1 :])]
        return self._job.group("the mesh's group", line.tolist(), self._device)


def _checked_shape(part: Tensor, shape: Shape, spread: Spread, position: Shape) -> Shape:
    """Paddle may not know an extent that depends on values. One that is not split is the part's."""
    cut = {split.axis for _, split in splits(spread)}
    shape = tuple(shape[axis] if axis in cut else n for axis, n in enumerate(part.shape))
    if part.shape != (expected := local_shape(shape, spread, position)):
        raise InvalidArgumentError(
            f"rank {launching.rank()} holds {part.shape} of a distributed tensor of shape {shape}, "
            f"whose placements give it {expected}"
        )
    return shape


def _within_mesh(job: Job, part: Tensor, shape: Shape, source: _Placed, target: _Placed) -> Tensor:
    grid = _Grid(job, part.device, source)
    before = list(source.splits(shape))
    shape = _checked_shape(part, shape, tuple(before), grid.position)
    after = list(target.splits(shape))
    changes = [
        (dim, old, new)
        for dim, (old, new) in enumerate(zip(source.partial, target.partial, strict=True))
        if old != new and grid.shape[dim] > 1
    ]
    averaged = 1
    for dim, old, new in changes:
        if old in (ReduceType.SUM, ReduceType.AVG):
            before[dim] = TERMS
        elif old >= 0:
            part = all_reduced(part, ReduceType(old), grid._group(dim))
        averaged *= grid.shape[dim] if old == ReduceType.AVG else 1
        after[dim] = TERMS if new == ReduceType.SUM else after[dim]
    part = resharded(part, grid, shape, tuple(before), tuple(after))
    if averaged > 1:
        divide_by_ranks(part := op.copy(part), averaged)
    if any(new == ReduceType.PROD and grid.position[dim] for dim, _, new in changes):
        return op.copy(True, shape=part.shape, dtype=part.dtype, device=part.device)
    return part


def _moved(
    job: Job, device: Device, dtype: DType, part: Tensor | None, senders: Mapping[int, int]
) -> Tensor | None:
    """`senders` has the rank from which each gets its part. All go through them in one order.

    The shape goes first, since a rank outside the mesh has not computed what Paddle infers it from.
    """
    own, result = launching.rank(), None
    for receiver, sender in senders.items():
        if own == receiver == sender:
            result = part
        elif own in (receiver, sender):
            group = job.group("the meshes' pair", sorted((receiver, sender)), device)
            header = np.full(_MAX_RANK, -1, np.int64)
            if own == sender:
                assert part is not None
                header[: part.ndim] = part.shape
                for x in (transfer.from_host(Tensor, device, header.view(np.uint8)), part):
                    collectives.send(x, 1 - group.rank, group=group)
            else:
                sent = transfer.from_host(Tensor, device, header.view(np.uint8))
                collectives.receive(sent, 1 - group.rank, group=group)
                extents = sent.numpy().view(np.int64)
                result = Tensor._allocate(
                    device, Layout(dtype, tuple(extents[extents >= 0].tolist()))
                )
                collectives.receive(result, 1 - group.rank, group=group)
    return result


def reshard(
    job: Job, device: Device, dtype: DType, part: Tensor | None, shape: Shape, *sides: Any
) -> Tensor | Shape | None:
    """This rank's new part, or None if it is outside the new mesh.

    Of some inputs of a gradient's kernel Paddle keeps only the shape. Then this gives a shape.
    """
    (source, target), own = map(_Placed._make, sides), launching.rank()
    if own not in source.ranks:
        part = None
    elif part is None or part._is_fake:
        is_in = own in target.ranks
        return local_shape(shape, target.splits(shape), target.position(own)) if is_in else None
    if source.mesh == target.mesh:
        part = None if part is None else _within_mesh(job, part, shape, source, target)
        return _moved(job, device, dtype, part, dict(zip(target.ranks, source.ranks, strict=True)))
    if max((*source.partial, *target.partial)) < 0 and all(
        rank in source.ranks and source.held_by(rank, shape) == target.held_by(rank, shape)
        for rank in target.ranks
    ):
        return part if own in target.ranks else None
    part = None if part is None else _within_mesh(job, part, shape, source, source.replicated())
    senders = {
        rank: rank if rank in source.ranks else source.ranks[n % len(source.ranks)]
        for n, rank in enumerate(target.ranks)
    }
    whole = _moved(job, device, dtype, part, senders)
    return None if whole is None else _within_mesh(job, whole, shape, target.replicated(), target)
