"""An open device: a context, its memory and its programs."""

import dataclasses
import threading
from collections.abc import Hashable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from device_sdk import OutOfMemoryError, UnsupportedError
from device_sdk.plugin import Device, DeviceType, Host, QueuedError, Submission, TraceRecord
from device_sdk_opencl_gpu.runtime import health, limits, programs
from device_sdk_opencl_gpu.runtime.cache import Cache
from device_sdk_opencl_gpu.runtime.copies import Copies
from device_sdk_opencl_gpu.runtime.discovery import Found
from device_sdk_opencl_gpu.runtime.options import Settings
from device_sdk_opencl_gpu.runtime.profile import Profile, Tiles
from device_sdk_opencl_gpu.runtime.reports import FaultSlots, error_of_call, error_of_command
from device_sdk_opencl_gpu.runtime.streams import OpenCLStream, Shared
from device_sdk_opencl_gpu.runtime.tracing import Clock, Recorder

_BYTE = np.dtype(np.uint8)


class Program(NamedTuple):
    context: cl.Context
    profile: Profile  # the device's
    kernels: dict[str, cl.Kernel]
    group: int  # the work-group size that it was built for
    width: int  # the elements in its vectors
    index_dtype: type[np.int32 | np.int64]
    binary: bytes  # from `programs.build`


class OpenCLDevice(Device[cl.Buffer]):
    def __init__(self, found: Found, settings: Settings, cache_dir: Path, host: Host) -> None:
        self.cache = Cache(cache_dir, found.identity, host)
        health.require_working(found, self.cache)
        self.found = found
        self.is_cpu = found.type == DeviceType.CPU
        self.profile = Profile.of(found.device, settings)
        self.context = cl.Context([found.device])
        if self.profile.variant == "gpu":
            limit = min(self.profile.max_group, programs.group_limit(self.context, self.cache))
            self.profile = dataclasses.replace(self.profile, max_group=limit)
        self.programs: dict[Hashable, Program] = {}
        self._buffer_lock = threading.RLock()
        self.build_lock = threading.Lock()
        self.tuned_tiles: Tiles | None = None
        self.copies = Copies(self)

        self._housekeeping = cl.CommandQueue(self.context)
        self._allocated = 0
        self._pinned: dict[int, Any] = {}
        self._shared = Shared(self.context, FaultSlots(self.allocate_pinned))
        self._clock = Clock(self.context)
        self._recorder = Recorder(0)

    def close(self) -> None:
        self.programs.clear()
        # These refer back, which would leave the context to the garbage collector.
        del self.copies, self._shared.fault_slots

    def create_stream(self) -> OpenCLStream:
        return OpenCLStream(self._shared)

    def next_failure(self) -> QueuedError | None:
        return self._shared.next_failure()

    def allocate(self, size: int) -> cl.Buffer:
        with self._shared.lock:
            free, total = self.statistics()
            limit = self.found.device.max_mem_alloc_size
            if size > min(free, limit):
                raise OutOfMemoryError(
                    f"{free} of {total} bytes are free, and a buffer holds at most {limit}"
                )
            self._allocated += size
        try:
            return self._buffer(cl.mem_flags.READ_WRITE, size)
        except BaseException:
            self._count(-size)
            raise

    def deallocate(self, memory: cl.Buffer) -> None:
        self.copies.forget(memory)
        self._count(-memory.size)
        memory.release()

    def statistics(self) -> tuple[int, int]:
        """OpenCL does not tell what other processes hold."""
        total = self.found.device.global_mem_size
        return total - self._allocated, total

    def allocate_pinned(self, size: int) -> memoryview:
        if self.profile.variant == "cpu" and self.is_cpu:
            # There is nothing to pin, and a mapping would wait for a free worker thread.
            limits.require_room(size)
            return np.empty(size, np.uint8).data
        if size > self.found.device.max_mem_alloc_size:
            raise OutOfMemoryError("that is more than a buffer holds")
        buffer = self._buffer(cl.mem_flags.ALLOC_HOST_PTR, size)
        access: Any = cl.map_flags.READ | cl.map_flags.WRITE
        try:
            array, *_ = cl.enqueue_map_buffer(self._housekeeping, buffer, access, 0, (size,), _BYTE)
        except cl.Error as error:
            raise error_of_call(error) from None
        self._pinned[id(array)] = array.base
        return memoryview(array.data)

    def deallocate_pinned(self, memory: memoryview) -> None:
        if mapping := self._pinned.pop(id(memory.obj), None):
            mapping.release()
            self._housekeeping.flush()

    def upload(self, dst: cl.Buffer, offset: int, src: memoryview, on: Submission) -> None:
        on.stream.copy(on.correlation_id, dst, src, dst_offset=offset)

    def download(self, dst: memoryview, src: cl.Buffer, offset: int, on: Submission) -> None:
        on.stream.copy(on.correlation_id, dst, src, src_offset=offset)

    def copy(
        self,
        dst: cl.Buffer,
        dst_offset: int,
        src: cl.Buffer,
        src_offset: int,
        size: int,
        on: Submission,
    ) -> None:
        on.stream.copy(
            on.correlation_id,
            dst,
            src,
            dst_offset=dst_offset,
            src_offset=src_offset,
            byte_count=size,
        )

    def fill(self, dst: cl.Buffer, offset: int, value: int, size: int, on: Submission) -> None:
        on.stream.fill(on.correlation_id, dst, offset, value, size)

    def start_profiling(self, capacity: int) -> None:
        if not self.found.device.profiling_timer_resolution:  # its events have made-up times
            raise UnsupportedError("the OpenCL driver has no timer")
        self._recorder = Recorder(capacity)
        self._shared.record_with(self._recorder)

    def stop_profiling(self) -> None:
        self._shared.record_with(None)

    def collect_records(self) -> tuple[list[TraceRecord], int]:
        with self._shared.lock:
            return self._recorder.collect(self._shared.has_finished)

    def read_clock(self) -> int:
        return self._clock.read()

    def _count(self, size: int) -> None:
        with self._shared.lock:
            self._allocated += size

    def _buffer(self, flags: int, size: int) -> cl.Buffer:
        try:
            if limits.in_force():
                with self._buffer_lock:  # the next buffer must find this one counted
                    limits.require_room(size if self.is_cpu else 0)
                    return self._commit(cl.Buffer(self.context, flags, size))
            buffer = cl.Buffer(self.context, flags, size)
            is_lazy = not self.is_cpu and not flags & cl.mem_flags.ALLOC_HOST_PTR
            return self._commit(buffer) if is_lazy else buffer
        except cl.Error as error:
            raise error_of_call(error) from None

    def _commit(self, buffer: cl.Buffer) -> cl.Buffer:
        """Drivers allocate at first use, which is too late for the host to free its cache.

        They may ignore a request to migrate, but not a write.
        """
        written = cl.enqueue_copy(self._housekeeping, buffer, bytes(1), is_blocking=False)
        try:
            written.wait()
        except cl.Error:
            if (status := int(written.command_execution_status)) < 0:
                raise error_of_command(status) from None
            raise
        return buffer
