"""Turns what the host recorded into events on one time line."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from device_sdk import status

#: host.h's host_record.
_RECORD = np.dtype(
    [
        *((name, np.uint64) for name in ("start", "end", "correlation_id", "amount", "place")),
        ("thread", np.uint32),
        ("kind", np.uint8),
        ("name_length", np.uint8),
    ],
    align=True,
)
_CALLS = ("launch", "copy call", "wait", "prepare", "fallback")
_WORK = ("kernel", "copy", "device range", "counter")
_LABEL_BITS, _STREAMS = 16, 64  # a correlation id is a sequence number, a stream and a label
_SLACK = 10_000_000  # nanoseconds by which a coarse clock may put work outside its profile

#: The kinds of event in which the host queues work, and those in which a device does it.
QUEUING, WORKING = _CALLS[:2], (*_WORK[:2], "collective")


@dataclass(kw_only=True, slots=True)
class Event:
    """Something that happened. Times are nanoseconds from the start of the profile.

    On a thread: launch, copy call, wait, prepare, fallback and range. On a device: kernel, copy,
    collective and device range. A value at one moment: counter and memory.
    """

    kind: str
    name: str
    start: int
    end: int
    device: str | None = None
    thread: int | None = None  # the system's id
    stream: int | None = None
    correlation_id: int = 0  # on one device, equal in a call and in the work that it queued
    bytes: int = 0  # that a call reads and writes
    value: float = 0  # of a counter; else, for the host's events, the bytes in live tensors


@dataclass(frozen=True, kw_only=True)
class DeviceSummary:
    """One device's part in a profile."""

    name: str
    timing: Literal["device", "host"]  # host: only the calls into the plugin were timed
    peak_memory: int  # bytes in live tensors
    dropped: int  # records that did not fit
    note: str  # why there are no device times, or why some are missing


class Recording(NamedTuple):
    """What `Device._take_profile` gives."""

    calls: bytes
    work: bytes
    memory: bytes
    names: bytes
    dropped: int
    peak: int
    clocks: tuple[tuple[int, int], tuple[int, int]] | None  # the host's time and ticks, twice
    failure: bytes


def label_in(correlation_id: int) -> str:
    labels, number = status._labels, correlation_id % 2**_LABEL_BITS
    return labels[number] if 0 < number < len(labels) else "unnamed"


def _stream_in(correlation_id: int) -> int | None:
    return (correlation_id >> _LABEL_BITS) % _STREAMS if correlation_id >> _LABEL_BITS else None


def _signed(ticks: int) -> int:
    """A difference of two readings of a clock that may have wrapped."""
    return (ticks + 2**63) % 2**64 - 2**63


class Timeline:
    """One device's recording, between two readings of the host's clock."""

    def __init__(self, device: str, recording: Recording, began: int, ended: int) -> None:
        self._device, self._recording, self._began = device, recording, began
        self._length = ended - began
        self._work = np.frombuffer(recording.work, _RECORD)
        self._times: Any = None  # of each record of work
        self._plausible: Any = None
        notes = [f"its profiler's {recording.failure.decode(errors='replace')}"]
        notes = notes if recording.failure else []
        if recording.clocks is not None:
            notes += self._calibrate(*recording.clocks)
        elif not notes:
            notes = ["the plugin has no profiler extension"]
        self.summary = DeviceSummary(
            name=device,
            timing="host" if self._times is None else "device",
            peak_memory=recording.peak,
            dropped=recording.dropped,
            note="; ".join(notes),
        )

    def _calibrate(self, first: tuple[int, int], last: tuple[int, int]) -> list[str]:
        ticks = _signed(last[1] - first[1])
        if ticks <= 0:
            return ["the device's clock did not advance"]
        stamps = np.stack([self._work["start"], self._work["end"]], axis=1)
        counters = self._work["kind"] == _WORK.index("counter")
        stamps[counters, 1] = stamps[counters, 0]
        since = (stamps - np.uint64(first[1])).view(np.int64)
        times = since * ((last[0] - first[0]) / ticks) + (first[0] - self._began)
        inside = (times > -_SLACK) & (times < self._length + _SLACK)
        self._plausible = inside.all(axis=1) & (times[:, 0] <= times[:, 1])
        self._times = np.rint(times.clip(0, self._length)).astype(np.int64)
        wrong = np.count_nonzero(~self._plausible)
        return [f"{wrong} records with impossible times are left out"] if wrong else []

    def _event(self, kind: str, name: str, start: int, end: int, **fields: Any) -> Event:
        return Event(kind=kind, name=name, start=start, end=end, device=self._device, **fields)

    def events(self) -> Iterator[Event]:
        began = self._began
        queued: dict[int, int] = {}
        for start, end, correlation, amount, allocated, thread, kind, _ in self._records("calls"):
            name = "wait" if _CALLS[kind] == "wait" else label_in(correlation)
            event = self._event(_CALLS[kind], name, start - began, end - began, thread=thread)
            event.stream, event.bytes, event.value = _stream_in(correlation), amount, allocated
            if event.stream is not None:
                event.correlation_id, queued[correlation] = correlation, event.start
            yield event
        for start, _, _, _, allocated, *_ in self._records("memory"):
            yield self._event("memory", "memory", start - began, start - began, value=allocated)
        if self._times is not None:
            yield from self._device_events(queued)

    def _records(self, log: str) -> Any:
        return np.frombuffer(getattr(self._recording, log), _RECORD).tolist()

    def _device_events(self, queued: dict[int, int]) -> Iterator[Event]:
        work, times = self._work[self._plausible], self._times[self._plausible].tolist()
        values = work["amount"].view(np.float64).tolist()
        for row, (start, end), value in zip(work.tolist(), times, values, strict=True):
            _, _, correlation, _, place, _, number, length = row
            kind = _WORK[number]
            name = self._recording.names[place : place + length].decode(errors="replace")
            name = name or label_in(correlation)
            if kind == "kernel" and label_in(correlation) in status.COLLECTIVES:
                kind = "collective"
            if kind == "counter":
                if math.isfinite(value):
                    yield self._event(kind, name, start, start, value=value)
                continue
            # Calibration errs by microseconds, but no work starts before it is asked for.
            start = max(start, queued.get(correlation, -1) + 1)
            end, stream = max(start, end), _stream_in(correlation)
            yield self._event(kind, name, start, end, stream=stream, correlation_id=correlation)
