"""Copies of constants in a kernel's own layout, which last as long as their originals."""

import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import pyopencl as cl

from device_sdk import OutOfMemoryError
from device_sdk.plugin import Device
from device_sdk_opencl_gpu.runtime.streams import OpenCLStream

_MOST_GROWTH = 3  # an allocation's copies together, as a multiple of its size
_RESERVE = 1 / 4  # of the device's memory, which copies leave free
_MOST_HELD = 384 * 2**20  # bytes on the device, past which copies would double a large model
_Write = Callable[[cl.Buffer], object]


@dataclass
class _Copy:
    buffer: cl.Buffer
    writer: OpenCLStream
    written: cl.Event | None  # None once that is known to have finished


class Copies:
    def __init__(self, device: Device[cl.Buffer]) -> None:
        self._device = device
        self._lock = threading.RLock()  # `deallocate` calls `forget`
        self._kept: dict[cl.Buffer, dict[Hashable, _Copy]] = {}

    def get(
        self, original: cl.Buffer, key: Hashable, size: int, stream: OpenCLStream, write: _Write
    ) -> cl.Buffer | None:
        """A copy that later work on `stream` may read, or None if there is no room for it.

        For a new `key`, `write` is called to queue the copying on `stream`.
        """
        with self._lock:
            copies = self._kept.setdefault(original, {})
            if (copy := copies.get(key)) is None:
                taken = sum(other.buffer.size for other in copies.values())
                if taken + size > _MOST_GROWTH * original.size:
                    return None
                if (copy := self._make(size, stream, write)) is None:
                    return None
                copies[key] = copy
            elif copy.written and copy.writer is not stream and not stream.follow(copy.written):
                copy.written = None
            return copy.buffer

    def forget(self, original: cl.Buffer) -> None:
        """No queued work uses `original`, and so none uses its copies."""
        with self._lock:
            copies = self._kept.pop(original, {})
        for copy in copies.values():
            self._device.deallocate(copy.buffer)

    def _make(self, size: int, stream: OpenCLStream, write: _Write) -> _Copy | None:
        free, total = self._device.statistics()
        if free - size < total * _RESERVE or total - free + size > _MOST_HELD:
            return None
        try:
            buffer = self._device.allocate(size)
        except OutOfMemoryError:
            return None
        try:
            write(buffer)
            return _Copy(buffer, stream, stream.record().event)
        except BaseException:
            self._device.deallocate(buffer)  # OpenCL keeps it for any work that was queued
            raise
