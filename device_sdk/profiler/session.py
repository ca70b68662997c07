"""Starts and stops a profile, and holds its results."""

import contextlib
import functools
import os
import threading
import time
from pathlib import Path
from typing import Any, Self

from device_sdk import _native, files
from device_sdk.errors import DeviceError, Error, InvalidArgumentError
from device_sdk.profiler import chrome, spans, summary
from device_sdk.profiler.records import DeviceSummary, Event, Recording, Timeline
from device_sdk.profiler.summary import OpSummary, RangeSummary
from device_sdk.runtime import plugin as plugins
from device_sdk.runtime.device import Device
from device_sdk.runtime.discovery import get_device

DEFAULT_CAPACITY, MAX_CAPACITY = 1_000_000, 100_000_000


class ProfilerError(Error, RuntimeError):
    """A profile was used out of turn, or its trace cannot be written."""


def _valid(text: str) -> str:
    """Without lone surrogates, which JSON readers refuse."""
    return text.encode(errors="replace").decode()


class Profile:
    """From `profile`. Its results can be read once its `with` block has ended."""

    _turn = threading.Lock()  # held by the one that is running

    def __init__(self, devices: tuple[str | Device, ...], capacity: int) -> None:
        self._wanted, self._capacity = devices, capacity
        self._ranges = spans.Ranges(capacity)
        self._started: list[Device] = []
        self._accepting = False
        self._lock = threading.RLock()
        self._began = self._ended = self._process = 0
        self._recorded: list[Timeline] | None = None

    def __enter__(self) -> Self:
        if self._began:
            raise ProfilerError("a profile runs once; call profile() again")
        named = [get_device(device) for device in self._wanted]
        if not Profile._turn.acquire(blocking=False):
            raise ProfilerError(
                "another profile is running in this process; mark a part of it with annotate()"
            )
        try:
            self._began, self._process, self._accepting = time.monotonic_ns(), os.getpid(), True
            self._name_threads()
            spans.current = self._ranges
            if not named:
                _native.set_device_observer(self._include)
                for plugin in list(plugins._created):
                    for device in list(plugin.devices.values()):
                        with contextlib.suppress(DeviceError):  # closed, or from before a fork
                            self._include(device)
            for device in named:
                self._include(device)
        except BaseException:
            self._finish(wait=False)
            raise
        return self

    def __exit__(self, kind: type[BaseException] | None, /, *_: object) -> None:
        if os.getpid() == self._process:
            self._finish(wait=kind is None or issubclass(kind, Exception))

    def _include(self, device: Device) -> None:
        with self._lock:
            if self._accepting and device not in self._started:
                self._started.append(device)  # first, so that an interrupted start is stopped too
                try:
                    device._start_profile(self._capacity)
                except DeviceError:
                    self._started.pop()
                    raise

    def _name_threads(self) -> None:
        self._ranges.threads.update({x.native_id: x.name for x in threading.enumerate()})

    def _finish(self, *, wait: bool) -> None:
        """Whatever interrupts it, every device stops and another profile can start."""
        try:
            _native.set_device_observer(None)
            spans.current = None
            with self._lock:
                self._accepting = False
            for device in self._started:
                device._stop_profile(wait)
        finally:
            try:
                for device in self._started:
                    device._stop_profile(False)
                self._take()
            finally:
                Profile._turn.release()

    def _take(self) -> None:
        self._ended = time.monotonic_ns()
        self._name_threads()
        recorded, names = [], [str(device) for device in self._started]
        for position, device in enumerate(self._started):
            twins = names[:position].count(names[position])  # a plugin may be created twice
            name = names[position] + f" #{twins + 1}" * bool(twins)
            recording = Recording._make(device._take_profile())
            recorded.append(Timeline(name, recording, self._began, self._ended))
        self._recorded, self._started = recorded, []

    @property
    def _timelines(self) -> list[Timeline]:
        if self._recorded is None:
            raise ProfilerError("a profile has results only after its with block has ended")
        return self._recorded

    @property
    def began(self) -> int:
        """The reading of `time.monotonic_ns` from which the events' times count."""
        return self._began

    @property
    def devices(self) -> list[DeviceSummary]:
        return [timeline.summary for timeline in self._timelines]

    @property
    def dropped(self) -> int:
        """How many records did not fit, over all devices and ranges."""
        return sum(device.dropped for device in self.devices) + self._ranges.dropped

    @functools.cached_property
    def events(self) -> tuple[Event, ...]:
        """Everything that was recorded, by start, with an outer event before those inside it."""
        events = [event for timeline in self._timelines for event in timeline.events()]
        for name, thread, start, end in list(self._ranges.kept):
            start, end = max(start - self._began, 0), max(end - self._began, 0)
            events.append(
                Event(kind="range", name=_valid(name), start=start, end=end, thread=thread)
            )
        return tuple(sorted(events, key=lambda event: (event.start, -event.end)))

    def summary(self) -> list[OpSummary]:
        """Totals for each device and op, the costliest first."""
        return summary.by_op(self.events, self.devices)

    def ranges(self) -> list[RangeSummary]:
        """Totals for each name that `annotate` was given."""
        return summary.by_range(self.events, self.devices)

    def table(self) -> str:
        """Both, as text."""
        return summary.text(self.events, self.devices, self.dropped)

    def write_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes a Chrome trace, for Perfetto. The file is replaced whole, or not at all."""
        threads: dict[Any, str] = {key: _valid(x) for key, x in self._ranges.threads.items()}
        trace = chrome.Trace(self.events, self.devices, threads, self.dropped)
        try:
            with files.replacing(Path(path)) as file:
                chrome.write(file, trace)
        except OSError as error:
            raise ProfilerError(f"cannot write the trace to {path}: {error.strerror}") from None


def profile(*devices: str | Device, capacity: int = DEFAULT_CAPACITY) -> Profile:
    """A context manager that records all threads' work on `devices`.

    With none it covers every device that is open, or that is opened inside the block. Each of a
    device's buffers keeps its first `capacity` records. Leaving the block waits for queued work.
    """
    if type(capacity) is not int or not 1 <= capacity <= MAX_CAPACITY:
        raise InvalidArgumentError(f"capacity is from 1 to {MAX_CAPACITY}, not {capacity!r}")
    return Profile(devices, capacity)


def _after_fork() -> None:
    _native.set_device_observer(None)
    spans.current = None
    Profile._turn = threading.Lock()


os.register_at_fork(after_in_child=_after_fork)
