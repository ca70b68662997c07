"""Serves a device's profiling methods as a dsdk_profiler_table."""

from typing import Any

from device_sdk.abi import ffi
from device_sdk.plugin._callbacks import Arena
from device_sdk.plugin._objects import OK, DeviceClass, devices, listed, offers
from device_sdk.plugin._traces import TraceRecord

_METHODS = ("start_profiling", "stop_profiling", "collect_records", "read_clock")


def table(device_class: DeviceClass, arena: Arena) -> Any:
    if not offers(device_class, _METHODS, "a profiler"):
        return None
    return arena.struct("dsdk_profiler_table", start, stop, collect, read_clock)


def start(device: Any, capacity: int, sink: Any) -> int:
    devices[device].start_profiling(capacity)
    return OK


def stop(device: Any, sink: Any) -> int:
    devices[device].stop_profiling()
    return OK


def collect(device: Any, collector: Any, dropped: Any, sink: Any) -> int:
    answer = devices[device].collect_records()
    if not isinstance(answer, tuple) or len(answer) != 2 or not isinstance(answer[1], int):
        raise TypeError("collect_records must return a list of records, and the number dropped")
    records, dropped[0] = answer
    out = ffi.new("dsdk_trace_record *", {"size": ffi.sizeof("dsdk_trace_record")})
    for record in listed(records, TraceRecord, "the records of collect_records"):
        name = ffi.NULL
        if record.name is not None:
            name = ffi.new("char[]", record.name.encode(errors="replace"))
        out.kind, out.name, out.correlation_id = record.kind, name, record.correlation_id
        out.start, out.end, out.value = record.start, record.end, record.value
        collector.record(collector.context, out)
    return OK


def read_clock(device: Any, ticks: Any, sink: Any) -> int:
    ticks[0] = devices[device].read_clock()
    return OK
