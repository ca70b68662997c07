"""The ranges that the user marks with `annotate`."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from device_sdk.errors import DTypeError


class Range(NamedTuple):
    name: str
    thread: int
    start: int
    end: int


class Ranges:
    """The ranges of one profile, and the names of the threads that were seen."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.kept: list[Range] = []
        self.dropped = 0
        self.threads: dict[int | None, str] = {}
        self._lock = threading.Lock()

    def add(self, name: str, start: int, end: int) -> None:
        thread = threading.get_native_id()
        with self._lock:
            if len(self.kept) < self.capacity:
                self.kept.append(Range(name, thread, start, end))
                self.threads[thread] = threading.current_thread().name
            else:
                self.dropped += 1


#: Those of the profile that is running.
current: Ranges | None = None


@contextmanager
def _annotated(name: str) -> Iterator[None]:
    start = time.monotonic_ns()
    try:
        yield
    finally:
        if (ranges := current) is not None:
            ranges.add(name, start, time.monotonic_ns())


def annotate(name: str) -> Any:
    """Names a block, or each call of a decorated function, in the profile that is running.

    Inside a captured function it marks the tracing alone, since a replay runs no Python.
    """
    if not isinstance(name, str):
        raise DTypeError(f'annotate takes a name, as in @annotate("step"), not {name!r:.80}')
    return _annotated(name)
