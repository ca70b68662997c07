"""Writes events in Chrome's JSON trace format, which Perfetto reads.

The host is one process with a track for each thread, and each device is another with a track for
each stream.
"""

import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, BinaryIO, NamedTuple

from device_sdk.profiler.records import QUEUING, WORKING, DeviceSummary, Event

_HOST = 1  # its pid; the devices' follow


class Trace(NamedTuple):
    events: Sequence[Event]
    devices: Sequence[DeviceSummary]
    threads: Mapping[Any, str]  # their names, by id
    dropped: int


class _Tracks:
    """Slices on a track must nest, so one that straddles another's end gets a further lane."""

    def __init__(self, first_id: int) -> None:
        self._lanes: dict[tuple[int, str], list[tuple[int, list[int]]]] = {}
        self._next_id = first_id
        self.names: list[dict[str, Any]] = []

    def track_of(self, pid: int, name: str, event: Event) -> int:
        """The tid for a slice. Slices come in order, the outer before the inner."""
        lanes = self._lanes.setdefault((pid, name), [])
        for tid, ends in lanes:
            while ends and ends[-1] <= event.start:
                ends.pop()
            if not ends or event.end <= ends[-1]:
                ends.append(event.end)
                return tid
        tid, self._next_id = self._next_id, self._next_id + 1
        lanes.append((tid, [event.end]))
        shown = name if len(lanes) == 1 else f"{name}, lane {len(lanes)}"
        self.names.append(_metadata("thread_name", pid, tid, shown))
        return tid


def _metadata(what: str, pid: int, tid: int, name: str) -> dict[str, Any]:
    return {"ph": "M", "name": what, "pid": pid, "tid": tid, "args": {"name": name}}


def _track_name(event: Event, threads: Mapping[Any, str]) -> str:
    if event.thread is not None:
        return f"{threads.get(event.thread, 'thread')} ({event.thread})"
    if event.stream is not None:
        return f"stream {event.stream}"
    return "work" if event.kind in WORKING else "ranges"


def _entries(trace: Trace) -> Iterator[dict[str, Any]]:
    events, devices, threads, _ = trace
    pids: dict[str | None, int] = {x.name: pid for pid, x in enumerate(devices, _HOST + 1)}
    yield _metadata("process_name", _HOST, _HOST, "host")
    for device in devices:
        name = device.name + " (host-side timing only)" * (device.timing == "host")
        yield _metadata("process_name", pids[device.name], pids[device.name], name)

    worked = {(x.device, x.correlation_id) for x in events if x.kind in WORKING}
    flows: dict[tuple[str | None, int], int] = {}
    tracks = _Tracks(_HOST + len(devices) + 1)
    for number, event in enumerate(events, 1):
        pid = pids[event.device] if event.thread is None else _HOST
        name = f"prepare {event.name}" if event.kind == "prepare" else event.name
        entry: dict[str, Any] = {
            "name": name,
            "cat": event.kind,
            "pid": pid,
            "ts": event.start / 1e3,
        }
        if event.kind in ("counter", "memory"):
            unit = "bytes" if event.kind == "memory" else "value"
            yield entry | {"ph": "C", "tid": pid, "args": {unit: event.value}}
            continue
        tid = tracks.track_of(pid, _track_name(event, threads), event)
        entry |= {"ph": "X", "tid": tid, "dur": (event.end - event.start) / 1e3}
        details: dict[str, Any] = {"device": event.device} if event.device else {}
        if event.correlation_id:  # as text, since a reader may hold numbers as doubles
            details["correlation_id"] = hex(event.correlation_id)
        key = event.device, event.correlation_id
        if event.kind in QUEUING:
            details |= {"stream": event.stream, "bytes": event.bytes}
            if key in worked:
                flows[key] = number
                entry |= {"bind_id": hex(number), "flow_out": True}
        elif event.kind in WORKING and key in flows:
            entry |= {"bind_id": hex(flows.pop(key)), "flow_in": True}
        yield entry | {"args": details}
    yield from tracks.names


def write(file: BinaryIO, trace: Trace) -> None:
    encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
    separator = '{"traceEvents":[\n'
    for entry in _entries(trace):
        file.write((separator + encode(entry)).encode())
        separator = ",\n"
    other = {"dropped": trace.dropped, "devices": [*map(dataclasses.asdict, trace.devices)]}
    file.write(f'\n],"displayTimeUnit":"ns","otherData":{encode(other)}}}\n'.encode())
