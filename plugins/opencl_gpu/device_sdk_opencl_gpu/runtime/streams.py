"""Streams are in-order queues, and events are OpenCL events.

Recording an event turns the work since the last one into reports. A stream's failure is the first
among its reports that no wait has raised. The device also lists every failure, for the host.
"""

import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyopencl as cl

from device_sdk import DeviceLostError
from device_sdk.plugin import Event, QueuedError, Stream, TraceKind
from device_sdk_opencl_gpu.runtime.bursts import Batcher
from device_sdk_opencl_gpu.runtime.reports import (
    FAULT,
    FAULT_COUNT,
    FAULTS_SIZE,
    CommandReport,
    FaultSlots,
    IndexReport,
    Report,
    error_of_call,
    error_of_command,
)
from device_sdk_opencl_gpu.runtime.tracing import Recorder, timed_queue

_LONGEST_RUN = 256  # commands in a report
_READ_EVERY = 16  # reports
_ZERO = np.zeros(1, np.uint8)
_COMPLETE = cl.command_execution_status.COMPLETE

# OpenCL's waits have no time-out, so a wait polls. It yields its core for the first _EAGER seconds.
# Then it sleeps for a share of the time that it has waited, which bounds the latency that it adds.
_EAGER, _SLEEP_SHARE, _LONGEST_SLEEP = 100e-6, 1 / 32, 500e-6


@dataclass
class Shared:
    """What the streams of a device have in common."""

    context: cl.Context
    fault_slots: FaultSlots
    # Held while work is queued: a kernel's arguments are state that all its launches share.
    lock: threading.Lock = field(default_factory=threading.Lock)
    loss: str | None = None
    streams: "weakref.WeakSet[OpenCLStream]" = field(default_factory=weakref.WeakSet)
    recorder: Recorder | None = None  # while profiling
    unread: list[Report] = field(default_factory=list)  # of every stream
    failures: deque[QueuedError] = field(default_factory=deque)

    def read_reports(self) -> None:
        """Lists the failures in those that have finished. Call it with `lock` held."""
        unfinished = []
        for report in self.unread:
            if self.has_finished(report.event):
                self.failures += report.failures
            else:
                unfinished.append(report)
        self.unread = unfinished

    def next_failure(self) -> QueuedError | None:
        with self.lock:
            self.read_reports()
            return self.failures.popleft() if self.failures else None

    def record_with(self, recorder: Recorder | None) -> None:
        with self.lock:
            self.recorder = recorder
            for stream in self.streams:
                stream.record_with(recorder)

    def has_finished(self, event: cl.Event) -> bool:
        """A command that has failed counts, unless the device is lost with it."""
        if self.loss is None:
            try:
                status = int(event.command_execution_status)
                if status > _COMPLETE:
                    return False
                if status == _COMPLETE:
                    event.wait()  # returns at once; only a wait makes the results visible
                    return True
                if not isinstance(failure := error_of_command(status), DeviceLostError):
                    return True
                self.loss = str(failure)
            except cl.Error as error:
                self.loss = str(error)
        raise DeviceLostError(self.loss)


class OpenCLEvent(Event):
    def __init__(self, shared: Shared, event: cl.Event, reports: Sequence[Report]) -> None:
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
            for failure in report.failures:
                if isinstance(failure.error, DeviceLostError):
                    self._shared.loss = str(failure.error)
                raise QueuedError(failure.error, failure.correlation_id)


class OpenCLStream(Stream):
    """Queuing takes `lock`, tells `batcher`, clears `last`, enqueues, calls `note`, and flushes."""

    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self.lock = shared.lock
        self.queue = cl.CommandQueue(shared.context)
        self.batcher = Batcher(self.queue, self.lock)
        self.faults = cl.Buffer(
            shared.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=bytearray(FAULTS_SIZE)
        )
        self._checks: list[int] = []  # the correlation id of each fault that is spoken for
        idle = cl.UserEvent(shared.context)
        idle.set_status(_COMPLETE)
        # The latest command's event. None if an exception left it unknown.
        self.last: cl.Event | None = idle
        self._commands: list[tuple[cl.Event, int]] = []  # those that are in no report yet
        self._reports: list[Report] = []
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

    def note(self, event: cl.Event, kind: TraceKind, correlation_id: int) -> None:
        """Takes the event of a kernel or a copy that has just been queued."""
        self.last = event
        self._commands.append((event, correlation_id))
        if self.recorder:
            self.recorder.add(event, kind, correlation_id)
        if len(self._commands) >= _LONGEST_RUN:
            self._report_commands()
            self._drop_settled_reports()

    def fault_offset(self, correlation_id: int) -> int:
        """Where in `faults` a launch reports a bad index. Call it with `lock` held."""
        if self._checks[-1:] != [correlation_id]:
            if len(self._checks) == FAULT_COUNT:
                self._report()
            self._checks.append(correlation_id)
        return (len(self._checks) - 1) * FAULT.size

    def copy(self, correlation_id: int, dst: Any, src: Any, **where: Any) -> None:
        """Between buffers, or between a buffer and host memory."""
        if isinstance(dst, cl.Buffer) and isinstance(src, cl.Buffer):
            self._move(correlation_id, lambda: cl.enqueue_copy(self.queue, dst, src, **where))
        else:
            self._move(correlation_id, lambda: self._transfer(dst, src, **where))

    def fill(self, correlation_id: int, dst: cl.Buffer, offset: int, value: int, size: int) -> None:
        byte = np.array([value], np.uint8)
        self._move(
            correlation_id, lambda: cl.enqueue_fill_buffer(self.queue, dst, byte, offset, size)
        )

    def record(self) -> OpenCLEvent:
        with self.lock:
            self.batcher.end_burst()
            self._report()
            return OpenCLEvent(self._shared, self._latest(), tuple(self._reports))

    def wait(self, timeout: float) -> bool:
        event = self.record()
        if not event.completes_within(timeout):
            return False
        with self.lock:
            self._forget_transfers()
            # Another thread's wait may have reported some of them meanwhile.
            passed = set(event.reports)
            event.reports = [report for report in self._reports if report in passed]
            self._reports = [report for report in self._reports if report not in passed]
        event.raise_fault()
        return True

    def order_after(self, event: OpenCLEvent) -> None:
        with self.lock:
            self.batcher.end_burst()
            self._report()  # this stream's own fault comes first
            self.last = None
            self.last = cl.enqueue_barrier(self.queue, wait_for=[event.event])
            self.queue.flush()
            self._reports = list(dict.fromkeys([*self._reports, *event.reports]))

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

    def _move(self, correlation_id: int, enqueue: Callable[[], cl.Event]) -> None:
        with self.lock:
            self.batcher.end_burst()
            self.last = None
            try:
                self.note(enqueue(), TraceKind.COPY, correlation_id)
                self.queue.flush()
            except cl.Error as error:
                raise error_of_call(error) from None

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

    def _report(self) -> None:
        self._drop_settled_reports()
        self._report_commands()
        if self._checks:
            contents = self._shared.fault_slots.take()
            self.last = None
            self._add(IndexReport(self._transfer(contents, self.faults), contents, self._checks))
            self.last = None
            self.last = cl.enqueue_fill_buffer(self.queue, self.faults, _ZERO, 0, FAULTS_SIZE)
            self.queue.flush()
            self._checks = []

    def _report_commands(self) -> None:
        if self._commands:
            self._add(CommandReport(self._commands[-1][0], self._commands))
            self._commands = []

    def _add(self, report: Report) -> None:
        self._reports.append(report)
        self._shared.unread.append(report)
        if len(self._shared.unread) % _READ_EVERY == 0:
            self._shared.read_reports()

    def _drop_settled_reports(self) -> None:
        """Keeps the list short on a stream that is never waited for."""
        reports, at = self._reports, 0
        while at < len(reports) and self._shared.has_finished(reports[at].event):
            if not reports[at].failures:
                del reports[at]
            else:
                at += 1
