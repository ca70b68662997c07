"""Exact arithmetic on extents, strides and offsets."""

import math
from typing import Any, TypeAlias

Extent: TypeAlias = Any
Extents: TypeAlias = tuple[Extent, ...]


def is_static(x: Extent) -> bool:
    return isinstance(x, int)


def same(a: Extent, b: Extent) -> bool:
    return bool(a == b)


def all_same(a: Extents, b: Extents) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def at_most(a: Extent, b: Extent) -> bool:
    """Whether a <= b for certain."""
    return bool(a <= b)


def quotient(a: Extent, b: Extent) -> Extent | None:
    """a / b, if that is whole for certain."""
    return None if a % b else a // b


def common_factor(a: Extent, b: Extent) -> Extent:
    return math.gcd(a, b)


def split(offset: Extent, unit: Extent) -> tuple[Extent, Extent]:
    """Some q and r with offset = q * unit + r. For integers they are those of `divmod`."""
    return offset // unit, offset % unit


def typical(x: Extent) -> int:
    """A value to sort by. Nothing may rely on the order."""
    return int(x)


def dense_strides(shape: Extents) -> Extents:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
