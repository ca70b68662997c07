"""How a user says where a tensor lies along each axis of a mesh."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TypeAlias

from device_sdk.host import DTypeError, InvalidArgumentError, Shape, views
from framework_core.distributed.sharding.geometry import (
    TERMS,
    WHOLE,
    Part,
    Split,
    Spread,
    nests,
    splits,
)


@dataclass(frozen=True)
class Replicate:
    """Every rank holds all the values."""


@dataclass(frozen=True)
class Partial:
    """Every rank holds a term, and the values are the sum."""


@dataclass(frozen=True, repr=False)
class Shard:
    """Each rank holds a range of `axis`. The first ranks get one more where it does not divide.

    With `blocks`, the axis is that many equal blocks and each is divided, as fused projections
    need. Ranges are multiples of `unit`, such as the depth of a head; or `sizes` gives each.
    """

    axis: int
    _: KW_ONLY
    blocks: int = 1
    unit: int = 1
    sizes: Sequence[int] | None = None

    def __post_init__(self) -> None:
        views.as_int(self.axis, "a shard's axis")
        if min(views.as_int(self.blocks, "blocks"), views.as_int(self.unit, "unit")) < 1:
            raise InvalidArgumentError(f"{self}: blocks and unit must be at least 1")
        if self.sizes is not None:
            object.__setattr__(self, "sizes", views.as_shape(self.sizes))
            if self.unit != 1 or min(self.sizes, default=0) < 0:
                raise InvalidArgumentError(f"{self}: sizes cannot be negative, or go with a unit")

    def __repr__(self) -> str:
        options = ((name, getattr(self, name)) for name in ("blocks", "unit", "sizes"))
        given = "".join(f", {name}={x}" for name, x in options if x not in (1, None))
        return f"Shard({self.axis}{given})"


Placement: TypeAlias = Shard | Replicate | Partial


def _even(extent: int, ranks: int, unit: int = 1) -> Shape:
    each, extra = divmod(extent // unit, ranks)
    return tuple((rank * each + min(rank, extra)) * unit for rank in range(ranks + 1))


def _split(shard: Shard, shape: Shape, ranks: int) -> Split:
    axis = views.normalize_axis(shard.axis, len(shape))
    if shape[axis] % (shard.blocks * shard.unit):
        raise InvalidArgumentError(f"{shard} does not divide an axis of {shape[axis]}")
    period = shape[axis] // shard.blocks
    if shard.sizes is None:
        return Split(axis, _even(period, ranks, shard.unit))
    if (len(shard.sizes), sum(shard.sizes)) != (ranks, period):
        raise InvalidArgumentError(f"{shard} needs {ranks} sizes that add up to {period}")
    return Split(axis, (0, *itertools.accumulate(shard.sizes)))


def _factors(extent: int, ranks: Shape) -> Shape:
    """The factors of an extent, one for each dim that divides it, with the least largest shard."""
    if len(ranks) == 1:
        return (extent,)
    low = [n for n in range(1, math.isqrt(extent) + 1) if extent % n == 0]
    divisors = sorted({*low, *(extent // n for n in low)})
    return min(
        ((n, *_factors(extent // n, ranks[1:])) for n in divisors),
        key=lambda factors: math.prod(-(-n // r) for n, r in zip(factors, ranks, strict=True)),
    )


def check_form(placements: Sequence[Placement], mesh: Shape) -> None:
    if not isinstance(placements, list | tuple) or not all(
        isinstance(p, Placement) for p in placements
    ):
        raise DTypeError(
            f"placements are a list of Shard, Replicate or Partial, not {placements!r:.80}"
        )
    if len(placements) != len(mesh):
        raise InvalidArgumentError(
            f"a mesh of shape {mesh} takes one placement for each axis, not {list(placements)}"
        )


def resolve(placements: Sequence[Placement], shape: Shape, mesh: Shape) -> Spread:
    """What placements mean for a tensor of this shape."""
    check_form(placements, mesh)
    parts: list[Part] = [
        _split(p, shape, ranks) if isinstance(p, Shard) else TERMS if p == Partial() else WHOLE
        for p, ranks in zip(placements, mesh, strict=True)
    ]
    for axis, extent in enumerate(shape):
        dims = [dim for dim, split in splits(tuple(parts)) if split.axis == axis]
        if (
            extent
            and len(dims) > 1
            and all(placements[d] in (Shard(axis), Shard(axis - len(shape))) for d in dims)
        ):
            factors = _factors(extent, tuple(mesh[dim] for dim in dims))
            for level, dim in enumerate(dims):
                period, unit = math.prod(factors[level:]), math.prod(factors[level + 1 :])
                parts[dim] = Split(axis, _even(period, mesh[dim], unit))
    if not nests(tuple(parts)):
        raise InvalidArgumentError(
            f"{list(placements)} divide one axis twice, so the ranges of one must be made of "
            "whole blocks of the other"
        )
    return tuple(parts)


def _shard(split: Split, shape: Shape) -> Shard:
    if not split.period:
        return Shard(split.axis)
    blocks, ranks = shape[split.axis] // split.period, len(split.bounds) - 1
    for unit in (1, math.gcd(*split.bounds)):
        if split.bounds == _even(split.period, ranks, unit):
            return Shard(split.axis, blocks=blocks, unit=unit)
    return Shard(split.axis, blocks=blocks, sizes=[split.share(rank) for rank in range(ranks)])


def describe(spread: Spread, shape: Shape, mesh: Shape) -> tuple[Placement, ...]:
    """The simplest placements that resolve to this spread."""
    exact = tuple(
        _shard(p, shape) if isinstance(p, Split) else Partial() if p is TERMS else Replicate()
        for p in spread
    )
    plain = tuple(Shard(p.axis) if isinstance(p, Shard) else p for p in exact)
    if resolve(plain, shape, mesh) == spread:
        return plain
    if resolve(exact, shape, mesh) == spread:
        return exact
    return tuple(  # two that look plain would be read as nested
        Shard(p.axis, blocks=shape[p.axis] // p.period, sizes=[*map(p.share, range(ranks))])
        if isinstance(p, Split)
        else placement
        for p, placement, ranks in zip(spread, exact, mesh, strict=True)
    )
