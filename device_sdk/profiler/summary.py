"""Totals by op and by range, as data and as text."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from device_sdk.profiler.records import QUEUING, WORKING, DeviceSummary, Event, label_in

_NAME_WIDTH = 48


@dataclass(kw_only=True)
class OpSummary:
    """One op on one device, or its uploads, downloads, waits or preparation. Times are seconds."""

    device: str
    name: str
    calls: int = 0
    host_time: float = 0.0  # inside the plugin's calls, or computing a fallback
    device_time: float | None = None  # None where the device's work was not timed
    bytes: int = 0  # of operands and results; for a fallback, of its transfers
    fallbacks: int = 0  # how many of the calls ran on the host
    peak_memory: int = 0  # the most bytes in live tensors during a call


@dataclass(kw_only=True)
class RangeSummary:
    """The ranges of one name. Times are seconds."""

    name: str
    calls: int = 0
    host_time: float = 0.0
    device_time: float | None = None  # of the work that their threads queued inside them


def _busy(events: Iterable[Event]) -> dict[tuple[str | None, int], int]:
    """How long each call's work ran. Records of one call may overlap, and then count once."""
    busy: dict[tuple[str | None, int], int] = defaultdict(int)
    reached: dict[tuple[str | None, int], int] = defaultdict(int)
    for event in events:
        if event.kind in WORKING:
            key = event.device, event.correlation_id
            busy[key] += max(event.end - max(event.start, reached[key]), 0)
            reached[key] = max(reached[key], event.end)
    return busy


def _calls(events: Iterable[Event]) -> Iterator[tuple[Event, Event | None]]:
    """The host's events, each with the one that it lies in, if any."""
    open_on: dict[int, list[Event]] = defaultdict(list)
    for event in events:
        if event.thread is not None and event.device is not None:
            stack = open_on[event.thread]
            while stack and stack[-1].end <= event.start:
                stack.pop()
            yield event, stack[-1] if stack else None
            stack.append(event)


def by_op(events: Sequence[Event], devices: Sequence[DeviceSummary]) -> list[OpSummary]:
    """`events` are in order. Each nanosecond of a thread belongs to at most one row."""
    timed = {device.name for device in devices if device.timing == "device"}
    rows: dict[tuple[str, str], OpSummary] = {}

    def row_of(device: Any, name: str) -> OpSummary:
        if (device, name) not in rows:
            idle = device not in timed or name in ("wait", "prepare")
            rows[device, name] = OpSummary(
                device=device, name=name, device_time=None if idle else 0
            )
        return rows[device, name]

    def own_row(event: Event) -> OpSummary:
        return row_of(event.device, "prepare" if event.kind == "prepare" else event.name)

    busy = _busy(events)
    for event, outer in _calls(events):
        seconds = (event.end - event.start) / 1e9
        if outer is not None and outer.kind == "fallback" and event.kind in QUEUING:
            row = own_row(outer)
        else:
            row = own_row(event)
            row.calls += 1
            row.fallbacks += event.kind == "fallback"
            row.host_time += seconds
            if outer is not None:
                own_row(outer).host_time -= seconds
        row.bytes += event.bytes
        row.peak_memory = max(row.peak_memory, int(event.value))
        if row.device_time is not None and event.correlation_id:
            row.device_time += busy.pop((event.device, event.correlation_id), 0) / 1e9
    for (device, correlation), nanoseconds in busy.items():  # work whose call was not recorded
        row = row_of(device, label_in(correlation))
        row.device_time = (row.device_time or 0) + nanoseconds / 1e9

    def cost(row: OpSummary) -> float:
        return 0 if row.name == "wait" else max(row.host_time, row.device_time or 0)

    return sorted(rows.values(), key=cost, reverse=True)


def by_range(events: Sequence[Event], devices: Sequence[DeviceSummary]) -> list[RangeSummary]:
    timed, busy = any(device.timing == "device" for device in devices), _busy(events)
    queued: dict[int | None, list[Event]] = defaultdict(list)
    for event in events:
        if event.kind in QUEUING:
            queued[event.thread].append(event)
    totals = {
        thread: [0, *itertools.accumulate(busy[x.device, x.correlation_id] for x in calls)]
        for thread, calls in queued.items()
    }
    rows: dict[str, RangeSummary] = {}
    for event in (x for x in events if x.kind == "range"):
        row = rows.setdefault(event.name, RangeSummary(name=event.name))
        row.calls += 1
        row.host_time += (event.end - event.start) / 1e9
        if timed:
            calls, total = queued[event.thread], totals.get(event.thread, [0])
            first, last = (
                bisect.bisect_left(calls, t, key=lambda x: x.start)
                for t in (event.start, event.end)
            )
            row.device_time = (row.device_time or 0) + (total[last] - total[first]) / 1e9
    return sorted(rows.values(), key=lambda row: -row.host_time)


def _time(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1e3:.3f}"


def _size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{count} B"


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _name(text: str) -> str:
    text = _printable(text)
    return text if len(text) <= _NAME_WIDTH else text[: _NAME_WIDTH - 3] + "..."


def _columns(*rows: Sequence[object]) -> list[str]:
    cells = [list(map(str, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in cells
    ]


def _cells(x: OpSummary) -> tuple[object, ...]:
    times = _time(x.host_time), _time(x.device_time)
    return _name(x.name), x.calls, *times, _size(x.bytes), x.fallbacks, _size(x.peak_memory)


def text(events: Sequence[Event], devices: Sequence[DeviceSummary], dropped: int) -> str:
    ops, ranges, sections = by_op(events, devices), by_range(events, devices), []
    for device in devices:
        if rows := [_cells(x) for x in ops if x.device == device.name]:
            timing = "device timing" if device.timing == "device" else "host-side timing only"
            note = f" ({_printable(device.note)})" * bool(device.note)
            title = f"{device.name}: {timing}{note}; peak memory {_size(device.peak_memory)}"
            head = ("op", "calls", "host ms", "device ms", "moved", "fallbacks", "peak memory")
            sections.append([title, *_columns(head, *rows)])
    sections = sections or [["No device did any work."]]
    if ranges:
        lines = [(_name(x.name), x.calls, _time(x.host_time), _time(x.device_time)) for x in ranges]
        sections.append(_columns(("range", "calls", "host ms", "device ms"), *lines))
    if dropped:
        sections.append([f"{dropped} records were dropped, so totals are too low. Raise capacity."])
    return "\n\n".join("\n".join(section) for section in sections)
