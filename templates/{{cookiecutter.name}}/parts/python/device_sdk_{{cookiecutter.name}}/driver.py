"""A SIMULATED driver, shaped like a vendor's bindings. Replace this file with the real ones.

A card has its own memory, which the host knows only by handles. Every call is synchronous.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

VERSION = "1.0 (simulated)"
MEMORY_BYTES = 4 << 30


class View(NamedTuple):
    """A strided tensor in a card's memory, or else one whose every element is `immediate`."""

    handle: int | None
    offset: int  # in bytes
    immediate: bytes | None
    dtype: np.dtype
    shape: Sequence[int]
    strides: Sequence[int]  # in elements


class Card:
    def __init__(self) -> None:
        self.free_bytes = MEMORY_BYTES
        self._blocks: dict[int, np.ndarray] = {}
        self._handles = itertools.count(1)

    def alloc(self, size: int) -> int:
        if size > self.free_bytes:
            raise MemoryError("the card's memory is full")
        handle = next(self._handles)
        self._blocks[handle] = np.empty(size, np.uint8)
        self.free_bytes -= size
        return handle

    def free(self, handle: int) -> None:
        self.free_bytes += self._blocks.pop(handle).size

    def write(self, handle: int, offset: int, data: memoryview) -> None:
        self._blocks[handle].data[offset : offset + len(data)] = data

    def read(self, handle: int, offset: int, into: memoryview) -> None:
        into[:] = self._blocks[handle].data[offset : offset + len(into)]

    def copy(
        self, dst: int, dst_offset: int, source: "Card", src: int, src_offset: int, size: int
    ) -> None:
        """`src` is on `source`, which may be this card."""
        self.write(dst, dst_offset, source._blocks[src].data[src_offset : src_offset + size])

    def run(self, function: Callable[..., np.ndarray], inputs: Sequence[View], out: View) -> None:
        """Runs a function of NumPy arrays on the card."""
        with np.errstate(all="ignore"):
            self._array(out)[...] = function(*map(self._array, inputs))

    def _array(self, view: View) -> np.ndarray:
        block = view.immediate if view.handle is None else self._blocks[view.handle]
        steps = [stride * view.dtype.itemsize for stride in view.strides]
        return np.ndarray(view.shape, view.dtype, block, view.offset, steps)
