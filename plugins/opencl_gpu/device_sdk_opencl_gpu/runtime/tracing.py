"""The profiler: the timestamps of OpenCL's events, and the clock that they count in."""

import math
import threading
import time
from collections.abc import Callable

import numpy as np
import pyopencl as cl

from device_sdk.plugin import TraceKind, TraceRecord

_PROBES = 5
_PROBE_SECONDS = 2e-3  # seconds that a reading of the clock gives its probes
_FRESH = 100_000_000  # nanoseconds for which the two clocks are taken not to drift apart
_TIGHT = 100_000  # nanoseconds, past which a probe is too uncertain to replace an older one


def timed_queue(context: cl.Context) -> cl.CommandQueue:
    return cl.CommandQueue(context, properties=cl.command_queue_properties.PROFILING_ENABLE)


class Recorder:
    """The events of one trace that have not been collected. Call it with the queuing lock held."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._events: list[tuple[cl.Event, TraceKind, int]] = []
        self._dropped = 0

    def add(self, event: cl.Event, kind: TraceKind, correlation_id: int) -> None:
        if len(self._events) < self._capacity:
            self._events.append((event, kind, correlation_id))
        else:
            self._dropped += 1

    def collect(self, has_finished: Callable[[cl.Event], bool]) -> tuple[list[TraceRecord], int]:
        records, unfinished = [], []
        for event, kind, correlation_id in self._events:
            if has_finished(event):
                times = event.profile
                records.append(
                    TraceRecord(kind, times.start, times.end, correlation_id=correlation_id)
                )
            else:
                unfinished.append((event, kind, correlation_id))
        self._events, dropped, self._dropped = unfinished, self._dropped, 0
        return records, dropped


class Clock:
    """The device's clock, in nanoseconds. Create it while the device is idle.

    OpenCL 1.2 tells that time only as when a command was queued, once the command has finished, and
    a busy device may not finish one soon. So this is the host's clock plus an offset, which such
    probes correct whenever they finish in time.
    """

    def __init__(self, context: cl.Context) -> None:
        self._queue = timed_queue(context)
        self._target = cl.Buffer(context, cl.mem_flags.READ_WRITE, 1)
        self._lock = threading.Lock()
        self._offset = self._latest = self._probed_at = 0
        self._probe(math.inf, math.inf)

    def read(self) -> int:
        with self._lock:
            if time.perf_counter_ns() - self._probed_at > _FRESH:
                self._probe(_PROBE_SECONDS, _TIGHT)
            self._latest = max(self._latest, time.perf_counter_ns() + self._offset)
            return self._latest

    def _probe(self, patience: float, tolerance: float) -> None:
        pattern, probes = np.zeros(1, np.uint8), []
        for _ in range(_PROBES):
            before = time.perf_counter_ns()
            event = cl.enqueue_fill_buffer(self._queue, self._target, pattern, 0, 1)
            probes.append((before, time.perf_counter_ns(), event))
        self._queue.flush()
        before, after, event = min(probes, key=lambda probe: probe[1] - probe[0])
        deadline = time.monotonic() + patience
        while (status := int(event.command_execution_status)) > 0 and time.monotonic() < deadline:
            time.sleep(50e-6)
        if status == cl.command_execution_status.COMPLETE and after - before < tolerance:
            self._offset = event.profile.queued - (before + after) // 2
        self._probed_at = time.perf_counter_ns()
