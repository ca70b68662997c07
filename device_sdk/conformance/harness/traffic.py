"""Transfers between allocations whose bytes a model on the host follows."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from device_sdk.conformance.harness.driver import CANARY, RawDevice, pointer
from device_sdk.conformance.harness.registry import expect_bytes
from device_sdk.conformance.harness.result import CaseUnsupported
from device_sdk.dtypes import HostArray

_PERIOD, _MARGIN = 100_003, 64


def noise(rng: np.random.Generator, size: int) -> HostArray:
    """Random bytes. Many repeat with a prime period, which no chunk has."""
    return np.resize(np.frombuffer(rng.bytes(min(size, _PERIOD)), np.uint8), size)


class Traffic:
    """Queues transfers on `stream`. The caller orders streams, so that all happen in turn."""

    def __init__(self, device: RawDevice, entropy: Sequence[int], sizes: Sequence[int]) -> None:
        self.device, self.stream, self.rng = device, device.stream, np.random.default_rng(entropy)
        self.models = [noise(self.rng, size) for size in sizes]
        self.memories = [device.allocate_with(model.copy()) for model in self.models]
        self._call = {slot: device.direct(slot) for slot in ("upload", "download", "copy", "fill")}
        self._pending: list[tuple[HostArray, HostArray, str]] = []  # host bytes, and what is due
        device.driver.keep(self._pending)  # work may be under way when a case fails
        self._last = ("upload", 0, 0, 1)  # a kind, an allocation, an offset and a length
        self._history = ""
        self.kinds = ["upload", "download"]
        with contextlib.suppress(CaseUnsupported):
            self.fill(0, 0, 1, 1)
            self.kinds.append("fill")
        with contextlib.suppress(CaseUnsupported):
            self.copy(0, 0, len(sizes) - 1, sizes[-1] - 1, 1)
            self.kinds.append("copy")

    def _host(self, length: int, is_aligned: bool) -> tuple[HostArray, HostArray]:
        """Bytes between margins, and those bytes alone."""
        storage = np.empty(length + 3 * _MARGIN + 16, np.uint8)
        start = -storage.ctypes.data % _MARGIN + (0 if is_aligned else int(self.rng.integers(16)))
        padded = storage[start : start + length + 2 * _MARGIN]
        return padded, padded[_MARGIN:-_MARGIN]

    def upload(self, which: int, offset: int, length: int, is_aligned: bool = False) -> None:
        source = self._host(length, is_aligned)[1]
        source[:] = noise(self.rng, length)
        if self.rng.random() < 0.15:  # which a transfer may take for a fill, or skip
            source[: length - int(self.rng.integers(2))] = self.rng.choice((0, 0, 0x3C))
        self._call["upload"](self.stream, self.memories[which], offset, pointer(source), length)
        self._pending.append((source, source, ""))
        self.models[which][offset : offset + length] = source

    def download(self, which: int, offset: int, length: int, is_aligned: bool = False) -> None:
        padded, target = self._host(length, is_aligned)
        padded[:] = CANARY
        expected = padded.copy()
        expected[_MARGIN:-_MARGIN] = self.models[which][offset : offset + length]
        self._call["download"](self.stream, pointer(target), self.memories[which], offset, length)
        what = f"a download of {length} bytes from offset {offset}, with {_MARGIN} guard bytes"
        self._pending.append((padded, expected, what + self._history))

    def fill(self, which: int, offset: int, value: int, length: int) -> None:
        self._call["fill"](self.stream, self.memories[which], offset, value, length)
        self.models[which][offset : offset + length] = value

    def copy(self, which: int, offset: int, source: int, start: int, length: int) -> None:
        ends = self.memories[which], offset, self.memories[source], start
        self._call["copy"](self.stream, *ends, length)
        self.models[which][offset : offset + length] = self.models[source][start : start + length]

    def _offset(self, which: int, length: int, is_aligned: bool) -> int:
        offset = int(self.rng.integers(self.models[which].size - length + 1))
        return offset & -int(self.rng.choice((256, 4096, 2**40))) if is_aligned else offset

    def queue(
        self, kind: str, length: int, *, is_aligned: bool, checked: bool = False, at: Any = None
    ) -> None:
        """At a random place, or `at` an allocation and an offset. A check reads back around it."""
        fitting = [i for i, model in enumerate(self.models) if model.size >= length]
        which = at[0] if at else int(self.rng.choice(fitting))
        offset = at[1] if at else self._offset(which, length, is_aligned)
        if kind == "fill":
            self.fill(
                which, offset, int(self.rng.choice((0, 255, int(self.rng.integers(256))))), length
            )
        elif kind == "copy":
            for source in (int(self.rng.choice(fitting)), *fitting):
                start = self._offset(source, length, is_aligned)
                if source != which or abs(start - offset) >= length:
                    self.copy(which, offset, source, start, length)
                    break
        else:
            getattr(self, kind)(which, offset, length, is_aligned)
        self._last = kind, which, offset, length
        if kind != "download":
            self._history = f", some time after {length} bytes' {kind} to offset {offset}"
            if checked:
                start = max(offset - 4096, 0)
                end = min(offset + length + 4096, self.models[which].size)
                self.download(which, start, end - start)

    def queue_any(self, longest: int = 2**18) -> None:
        """Often it continues the last transfer, or has its range, as if to be merged with it."""
        rng, (kind, which, offset, length) = self.rng, self._last
        choice, other = rng.random(), self.kinds[rng.integers(len(self.kinds))]
        if choice < 0.25 and offset + 2 * length <= self.models[which].size:
            self.queue(kind, length, is_aligned=False, at=(which, offset + length))
        elif choice < 0.5:
            self.queue(other, length, is_aligned=False, at=(which, offset))
        else:
            longest = min(longest, max(model.size for model in self.models))
            length = int(longest ** rng.random())
            length = 1 << length.bit_length() - 1 if rng.random() < 0.3 else length
            self.queue(other, length, is_aligned=choice < 0.7, checked=rng.random() < 0.3)

    def verify(self) -> None:
        """Checks the downloads, which must have finished."""
        for seen, expected, what in self._pending:
            if what:
                expect_bytes(seen, expected, what)
        self._pending.clear()

    def settle(self) -> None:
        self.device.wait(self.stream)
        self.verify()

    def check_all(self) -> None:
        for which, model in enumerate(self.models):
            self.download(which, 0, model.size)
            self.settle()
