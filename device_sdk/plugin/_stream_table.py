"""Serves `Stream` and `Event` objects as a dsdk_stream_table."""

from typing import Any

from device_sdk.abi import C
from device_sdk.plugin._callbacks import Arena
from device_sdk.plugin._objects import OK, DeviceClass, checked, devices, events, overrides, streams
from device_sdk.plugin._streams import Event, QueuedError, Stream

#: In seconds. Python's own waits refuse the longest time-outs that the ABI can express.
_LONGEST_WAIT = 1e6


def table(device_class: DeviceClass, arena: Arena) -> Any:
    if not overrides(device_class, "create_stream"):
        return None
    of_streams = (create_stream, destroy_stream, wait_stream, order_after)
    of_events = (record_event, destroy_event, wait_event)
    failures = next_failure if overrides(device_class, "next_failure") else None
    return arena.struct("dsdk_stream_table", *of_streams, *of_events, next_failure=failures)


def seconds(timeout_ns: int) -> float:
    return min(timeout_ns / 1e9, _LONGEST_WAIT)


def _wait(waited: Stream | Event, timeout_ns: int) -> int:
    finished = waited.wait(seconds(timeout_ns))
    return OK if checked(finished, bool, "wait") else int(C.DSDK_TIMEOUT)


def create_stream(device: Any, stream: Any, sink: Any) -> int:
    stream[0] = streams.add(checked(devices[device].create_stream(), Stream, "create_stream"))
    return OK


def destroy_stream(device: Any, stream: Any) -> None:
    streams.pop(stream).close()


def wait_stream(device: Any, stream: Any, timeout_ns: int, sink: Any) -> int:
    return _wait(streams[stream], timeout_ns)


def record_event(device: Any, stream: Any, event: Any, sink: Any) -> int:
    event[0] = events.add(checked(streams[stream].record(), Event, "record"))
    return OK


def destroy_event(device: Any, event: Any) -> None:
    events.pop(event).close()


def wait_event(device: Any, event: Any, timeout_ns: int, sink: Any) -> int:
    return _wait(events[event], timeout_ns)


def next_failure(device: Any, sink: Any) -> int:
    if (failure := devices[device].next_failure()) is None:
        return OK
    raise QueuedError(checked(failure, QueuedError, "next_failure").error, failure.correlation_id)


def order_after(device: Any, stream: Any, event: Any, sink: Any) -> int:
    streams[stream].order_after(events[event])
    return OK
