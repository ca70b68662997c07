"""A device's times, for ONNX Runtime's profile."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from device_sdk.host import Device, DeviceError, Error, tools
from framework_core.bridges.onnxruntime.api import Api, lib, strings

#: How many events a profile keeps.
LIMIT = 1_000_000
_turn = threading.Lock()  # a process has one profile of the SDK at a time


class _Event(NamedTuple):
    name: str
    start: int  # nanoseconds on the monotonic clock
    end: int
    thread: int
    details: dict[str, str]


class Profiler:
    """One profile of ONNX Runtime, which began `offset` nanoseconds ago."""

    def __init__(self, api: Api, offset: int) -> None:
        self._api, self._origin = api, time.monotonic_ns() - offset
        self.events: list[_Event] = []

    def deliver(self, container: Any) -> None:
        api, events, self.events = self._api, self.events, []
        for name, start, end, thread, details in events:
            keys, values = (strings([x.encode() for x in xs]) for xs in (details, details.values()))
            owner = lib.OrtProfilingEventCategory_KERNEL, os.getpid(), thread
            times = (start - self._origin) // 1000, (end - start) // 1000
            made = api.get(
                "CreateProfilingEvent", *owner, name.encode(), *times, keys, values, len(keys)
            )
            try:
                api.ProfilingEventsContainer_AddEvents(container, [made], 1)
            finally:
                api.ReleaseProfilingEvent(made)


@contextlib.contextmanager
def recording(device: Device, partition: str, profilers: Sequence[Profiler]) -> Iterator[None]:
    """Gives the profilers the work that this thread queues in the block."""
    with _turn, contextlib.ExitStack() as stack:
        profile = None
        try:
            profile = stack.enter_context(tools.profile(device))
        except DeviceError:
            raise
        except Error:  # the user's own profile is running, and gets the times
            pass
        yield
    if profile is None:
        return
    thread, timing = threading.get_native_id(), profile.devices[0].timing
    own = {x.correlation_id for x in profile.events if x.thread == thread} - {0}
    kinds = ("kernel", "copy") if timing == "device" else ("launch", "copy call")
    details = {"device": str(device), "parent_name": partition, "clock": timing}
    events = [
        _Event(x.name, profile.began + x.start, profile.began + x.end, thread, details)
        for x in profile.events
        if x.kind in kinds and x.correlation_id in own
    ]
    for profiler in profilers:
        profiler.events += events[: max(LIMIT - len(profiler.events), 0)]
