"""A simulated device whose clock runs at its own rate, and wraps soon after it is opened."""

import runpy
import time

from support import ROOT

from device_sdk.plugin import TraceKind, TraceRecord

_EXAMPLE = runpy.run_path(str(ROOT / "examples" / "memory_plugin.py"))
RamPlugin = _EXAMPLE["plugin"]


class ClockedDevice(_EXAMPLE["RamDevice"]):
    """Its uploads last `pause` seconds. `spans` has their true times, on the host's clock."""

    def __init__(self):
        self.origin, self.rate, self.pause = time.monotonic_ns(), 0.37, 0
        self.records, self.spans, self.capacity, self.dropped = [], [], 0, 0
        self.failures = {}

    def _enter(self, name):
        if name in self.failures:
            raise self.failures.pop(name)

    def read_clock(self):
        self._enter("read_clock")
        return (int((time.monotonic_ns() - self.origin) * self.rate) - 2_000_000) % 2**64

    def upload(self, dst, offset, src, on):
        start, first = self.read_clock(), time.monotonic_ns()
        super().upload(dst, offset, src, on)
        if self.pause:
            time.sleep(self.pause)
        self.spans.append((first, time.monotonic_ns()))
        if len(self.records) < self.capacity:
            self.add(TraceKind.COPY, start, self.read_clock(), correlation_id=on.correlation_id)
        elif self.capacity:
            self.dropped += 1

    def add(self, *fields, **keywords):
        self.records.append(TraceRecord(*fields, **keywords))

    def start_profiling(self, capacity):
        self._enter("start")
        self.records, self.capacity = [], capacity

    def stop_profiling(self):
        self.capacity = 0

    def collect_records(self):
        self._enter("collect")
        result = self.records[::-1], self.dropped
        self.records, self.dropped = [], 0
        return result


class ClockedPlugin(RamPlugin):
    name = "clocked"
    device_class = ClockedDevice
    opened = None

    def open(self, index, config):
        ClockedPlugin.opened = ClockedDevice()
        return ClockedPlugin.opened
