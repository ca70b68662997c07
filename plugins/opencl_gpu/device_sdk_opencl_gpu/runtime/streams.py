"""Streams are in-order queues, and events are OpenCL events.

OpenCL has no way for a kernel to fail, so each stream has a small buffer in which kernels report a
bad index. Recording an event queues a read of that buffer, if such a kernel has run since the last
read. A stream's failure is the first fault among its reads that no wait has reported.
"""

import os
import struct
import threading
import time
import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyopencl as cl

from device_sdk import DeviceLostError, OutOfRangeError
from device_sdk.plugin import Event, QueuedError, Stream, TraceKind
from device_sdk_opencl_gpu.runtime.bursts import Batcher
from device_sdk_opencl_gpu.runtime.tracing import Recorder, timed_queue

_FAULT = struct.Struct("=I4xQqq")  # as in indices.cl
_ZERO = np.zeros(1, np.uint8)
_COMPLETE = cl.command_execution_status.COMPLETE

# OpenCL's waits have no time-out, so a wait polls. It yields its core for the first _EAGER seconds.
# Then it sleeps for a share of the time that it has waited, which bounds the latency that it adds.
_EAGER, _SLEEP_SHARE, _LONGEST_SLEEP = 100e-6, 1 / 32, 500e-6


@dataclass
class Shared:
    """What the streams of a device have in common."""

    context: cl.Context
    # Held while work is queued: a kernel's arguments are state that all its launches share.
    lock: threading.Lock = field(default_factory=threading.Lock)
    loss: str | None = None
    streams: "weakref.WeakSet[OpenCLStream]" = field(default_factory=weakref.WeakSet)
    recorder: Recorder | None = None  # while profiling

    def record_with(self, recorder: Recorder | None) -> None:
        with self.lock:
            self.recorder = recorder
            for stream in self.streams:
                stream.record_with(recorder)

    def has_finished(self, event: cl.Event) -> bool:
        """After a command fails, OpenCL promises nothing more of its context."""
        if self.loss is None:
            try:
                status = int(event.command_execution_status)
                if status > _COMPLETE:
                    return False
                if status == _COMPLETE:
                    event.wait()  # returns at once; only a wait makes the results visible
                    return True
                self.loss = f"queued work failed with the OpenCL error {status}"
            except cl.Error as error:
                self.loss = str(error)
        raise DeviceLostError(self.loss)


@dataclass(eq=False)
class _Report:
    """One read of a fault buffer."""

    read: cl.Event
    contents: bytearray

    @property
    def is_fault(self) -> bool:
        return any(self.contents)

    def error(self) -> QueuedError:
        _, correlation_id, index, extent = _FAULT.unpack(self.contents)
        message = f"index {index} is out of range for an axis of {extent}"
        return QueuedError(OutOfRangeError(message), correlation_id)


class OpenCLEvent(Event):
    def __init__(self, shared: Shared, event: cl.Event, reports: Sequence[_Report]) -> None:
        self._shared = shared
        self.event = event
        self.reports = reports  # all complete when the event is

    def wait(self, timeout: float) -> bool:
        if not self.completes_within(timeout):
            return False
        self.raise_fault()
        return True

    def completes_within(self, timeout: float) -> bool:
        start = time.monotonic()
        while not self._shared.has_finished(self.event):
            waited = time.monotonic() - start
            if waited >= timeout:
                return False
            if waited < _EAGER:
                os.sched_yield()
            else:
                time.sleep(min(waited * _SLEEP_SHARE, _LONGEST_SLEEP))
        return True

    def raise_fault(self) -> None:
        for report in self.reports:
            if report.is_fault:
                raise report.error()


class OpenCLStream(Stream):
    """Queuing takes `lock`, tells `batcher`, clears `last`, enqueues, sets `last`, and flushes.

    While there is a `recorder`, it is given the event of each kernel and copy.
    """

    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self.lock = shared.lock
        self.queue = cl.CommandQueue(shared.context)
        self.batcher = Batcher(self.queue, self.lock)
        self.faults = cl.Buffer(
            shared.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=bytearray(_FAULT.size)
        )
        self.may_have_fault = False
        idle = cl.UserEvent(shared.context)
        idle.set_status(_COMPLETE)
        # The latest command's event. None if an exception left it unknown.
        self.last: cl.Event | None = idle
        self._reports: list[_Report] = []
        # pyopencl blocks, with the GIL held, when it drops the event of an unfinished transfer.
        self._transfers: deque[cl.Event] = deque()
        self.recorder: Recorder | None = None
        self._other_queue: cl.CommandQueue | None = None
        with self.lock:
            shared.streams.add(self)
            self.record_with(shared.recorder)

    def record_with(self, recorder: Recorder | None) -> None:
        """Call it with `lock` held. Timing has a cost, so it has a queue of its own."""
        if (recorder is None) != (self.recorder is None):
            self.batcher.end_burst()
            queue = self._other_queue or timed_queue(self._shared.context)
            self.last = cl.enqueue_barrier(queue, wait_for=[self._latest()])
            queue.flush()
            self.queue, self._other_queue = queue, self.queue
            self.batcher = Batcher(queue, self.lock)
        self.recorder = recorder

    def copy(self, correlation_id: int, dst: Any, src: Any, **where: Any) -> None:
        """Between buffers, or between a buffer and host memory."""
        with self.lock:
            self.batcher.end_burst()
            self.last = None
            if isinstance(dst, cl.Buffer) and isinstance(src, cl.Buffer):
                self.last = cl.enqueue_copy(self.queue, dst, src, **where)
            else:
                self._transfer(dst, src, **where)
            self._copied(correlation_id)

    def fill(self, correlation_id: int, dst: cl.Buffer, offset: int, value: int, size: int) -> None:
        pattern = np.array([value], np.uint8)
        with self.lock:
            self.batcher.end_burst()
            self.last = None
            self.last = cl.enqueue_fill_buffer(self.queue, dst, pattern, offset, size)
            self._copied(correlation_id)

    def record(self) -> OpenCLEvent:
        with self.lock:
            self.batcher.end_burst()
            self._read_faults()
            return OpenCLEvent(self._shared, self._latest(), tuple(self._reports))

    def wait(self, timeout: float) -> bool:
        event = self.record()
        if not event.completes_within(timeout):
            return False
        with self.lock:
            self._forget_transfers()
            # Another thread's wait may have reported some of them meanwhile.
            event.reports = [report for report in event.reports if report in self._reports]
            self._reports = [report for report in self._reports if report not in event.reports]
        event.raise_fault()
        return True

    def order_after(self, event: OpenCLEvent) -> None:
        with self.lock:
            self.batcher.end_burst()
            self._read_faults()  # this stream's own fault comes first
            self.last = None
            self.last = cl.enqueue_barrier(self.queue, wait_for=[event.event])
            self.queue.flush()
            self._reports += [report for report in event.reports if report not in self._reports]
            self._drop_settled_reports()

    def follow(self, event: cl.Event) -> bool:
        """As `order_after`, but no fault is passed on. False if the event had already finished."""
        if self._shared.has_finished(event):
            return False
        self.order_after(OpenCLEvent(self._shared, event, ()))
        return True

    def _latest(self) -> cl.Event:
        if self.last is None:
            self.last = cl.enqueue_marker(self.queue)
            self.queue.flush()
        return self.last

    def _copied(self, correlation_id: int) -> None:
        if self.recorder:
            self.recorder.add(self._latest(), TraceKind.COPY, correlation_id)
        self.queue.flush()

    def _transfer(self, dst: Any, src: Any, **where: Any) -> cl.Event:
        self._forget_transfers()
        try:
            self.last = event = cl.enqueue_copy(self.queue, dst, src, is_blocking=False, **where)
            self._transfers.append(event)
        except KeyboardInterrupt:
            self.queue.finish()  # the host takes back its memory from a call that fails
            raise
        return event

    def _forget_transfers(self) -> None:
        while self._transfers and self._shared.has_finished(self._transfers[0]):
            self._transfers.popleft()

    def _read_faults(self) -> None:
        if not self.may_have_fault:
            return
        self._drop_settled_reports()
        contents = bytearray(_FAULT.size)
        self.last = None
        self._reports.append(_Report(self._transfer(contents, self.faults), contents))
        self.last = None
        self.last = cl.enqueue_fill_buffer(self.queue, self.faults, _ZERO, 0, _FAULT.size)
        self.queue.flush()
        self.may_have_fault = False

    def _drop_settled_reports(self) -> None:
        """Keeps the list short on a stream that is never waited for."""
        self._reports = [
            report
            for report in self._reports
            if not self._shared.has_finished(report.read) or report.is_fault
        ]
