"""Operands with guard bytes around them, for the conformance suite and the validation layer."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from device_sdk import layout as views
from device_sdk._native import Array, Layout
from device_sdk.dtypes import HostArray
from device_sdk.runtime import transfer
from device_sdk.runtime.device import Device

#: All ones are NaN in every float type, so a kernel that reads a guard or an output's old
#: contents spoils its result. The second byte is for telling poison from a true result.
POISONS = (0xFF, 0xA5)
GUARD = 256


class Guarded:
    """A view at `offset` of an allocation that is poison wherever the view has no element.

    `image` holds the allocation's bytes as they were uploaded. An operand at offset 0 has nothing
    in front of it, which is how a kernel that accepts no offset must get it.
    """

    array: Array
    whole: Array  # the bytes of `image`, on the device

    def __init__(self, layout: Layout, offset: int, poison: int = POISONS[0]) -> None:
        self.layout, self.offset = layout, offset
        self.image = np.full(offset + layout.high + GUARD, poison, np.uint8)

    @property
    def values(self) -> HostArray:
        """The elements within `image`, to be set before `upload`."""
        return views.host_view(self.image, self.layout, self.offset)

    def upload(self, device: Device, skip: int = 0) -> Self:
        """Allocates and fills the memory, after `skip` further bytes that are never touched."""
        allocation = Array._allocate(device, Layout(self.image.dtype, (skip + self.image.size,)))
        return self._place(allocation, skip)

    def _place(self, allocation: Array, start: int) -> Self:
        self.whole = allocation._view(Layout(self.image.dtype, self.image.shape), start)
        self.restore()
        self.array = self.whole._view(self.layout, self.offset)
        return self

    @staticmethod
    def upload_together(device: Device, parts: Sequence["Guarded"]) -> None:
        """In one allocation, where each keeps the alignment of its offset, unless that is 0."""
        step = max(device._alignment_cap, GUARD)
        starts = np.cumsum([0, *(-(-part.image.size // step) * step for part in parts)]).tolist()
        allocation = Array._allocate(device, Layout(np.dtype(np.uint8), (starts[-1],)))
        for part, start in zip(parts, starts, strict=False):
            part._place(allocation, start)

    def restore(self) -> None:
        self.whole._upload(self.image)

    def wipe(self) -> None:
        """Zeroes the memory, until `restore`."""
        self.whole._upload(np.zeros_like(self.image))

    @classmethod
    def aligned(cls, layout: Layout, alignment: int, poison: int, turn: int = 0) -> Self:
        """At an offset of just that alignment, or at 0 for none. Each `turn` has its own offset."""
        step = max(GUARD, 2 * alignment)
        offset = (turn - (layout.low - GUARD) // step) * step + alignment
        return cls(layout, offset if alignment else 0, poison)

    @classmethod
    def like(cls, array: Array, alignment: int, span: HostArray | None, poison: int) -> Self:
        """On the array's device, with its layout."""
        guarded = cls.aligned(array._layout, alignment, poison)
        if span is not None:
            guarded.image[guarded.offset + array._layout.low :][: span.size] = span
        return guarded.upload(array.device)

    def changes(self, now: HostArray, *, writable: bool) -> tuple[HostArray, int | None]:
        """The elements in the bytes `now`, and the first stray change, from the first element."""
        values = views.host_view(now, self.layout, self.offset)
        if writable:
            values = values.copy()
            views.host_view(now, self.layout, self.offset)[...] = self.values
        changed = np.flatnonzero(now != self.image)
        return values, int(changed[0]) - self.offset if changed.size else None

    def inspect(self, *, writable: bool) -> tuple[HostArray, str]:
        """The elements now, and what was done to the allocation that should not have been."""
        values, first = self.changes(transfer.read_span(self.whole), writable=writable)
        if first is None:
            return values, ""
        if first < self.layout.low:
            return values, f"wrote {self.layout.low - first} bytes before the start of"
        if first >= self.layout.high:
            return values, f"wrote at byte {first - self.layout.high} past the end of"
        return values, "wrote between the elements of" if writable else "changed its input"
