"""How a kernel walks its operands: the Python side of `Space` in access.cl."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from device_sdk.plugin import Tensor

MAX_AXES = 17  # the ABI's highest rank, and one for the halves of a complex number
SLOTS = 4


class Axis(NamedTuple):
    extent: int
    strides: tuple[int, ...]  # one for each slot; past SLOTS, they take several Spaces


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def broadcast(vector: Tensor, shape: tuple[int, ...], axis: int = -1) -> Tensor:
    """A 1-d tensor, laid along one axis of `shape`."""
    strides = [0] * len(shape)
    strides[axis] = vector.strides[0]
    return dataclasses.replace(vector, shape=shape, strides=tuple(strides))


def axes_of(shape: Sequence[int], *operands: Tensor | None) -> list[Axis]:
    """The axes of `shape`, outermost first, with the strides of operands of that rank."""
    slots = [*operands, *[None] * (SLOTS - len(operands))]
    return [
        Axis(extent, tuple(0 if x is None or x.shape[i] == 1 else x.strides[i] for x in slots))
        for i, extent in enumerate(shape)
    ]


def distance(axis: Axis, slot: int) -> float:
    """How far apart an operand's neighbours along the axis are. A broadcast axis counts as far."""
    return abs(axis.strides[slot]) or math.inf


def simplify(axes: Iterable[Axis], lead: int = 0) -> list[Axis]:
    """At least one axis, in the memory order of the slot `lead`, innermost first.

    Axes that all operands step through evenly are merged, which saves the kernel a division.
    """
    ordered = [axis for axis in axes if axis.extent != 1][::-1]
    ordered.sort(key=lambda axis: distance(axis, lead))
    merged: list[Axis] = []
    for axis in ordered:
        if merged and axis.strides == tuple(s * merged[-1].extent for s in merged[-1].strides):
            merged[-1] = Axis(merged[-1].extent * axis.extent, merged[-1].strides)
        else:
            merged.append(axis)
    return merged or [Axis(1, (0,) * SLOTS)]


class Space(NamedTuple):
    axes: Sequence[Axis]  # from `simplify`
    width: int

    @property
    def extents(self) -> list[int]:
        return [ceil_div(self.axes[0].extent, self.width), *(a.extent for a in self.axes[1:])]

    @property
    def runs(self) -> int:
        return math.prod(self.extents)

    def fields(self, bank: int = 0) -> list[int]:
        """With the strides of the first SLOTS operands, or of a later bank of as many."""
        unused = MAX_AXES - len(self.axes)
        banked = (axis.strides[bank * SLOTS :] + (0,) * SLOTS for axis in self.axes)
        strides = [stride for slots in banked for stride in slots[:SLOTS]]
        head = [self.runs, self.width, self.axes[0].extent, len(self.axes)]
        return head + self.extents + [0] * unused + strides + [0] * (unused * SLOTS)
