"""An asynchronous plugin: each stream is a thread that runs its queue of copies in order.

device-sdk check examples/stream_plugin.py
"""

import queue
import threading
from collections.abc import Callable

from device_sdk.plugin import (
    Config,
    Device,
    DeviceInfo,
    DeviceType,
    Event,
    Plugin,
    QueuedError,
    Stream,
    Submission,
)


class Marker(Event):
    """Completes when its stream has run what was queued before it."""

    def __init__(self) -> None:
        self.passed = threading.Event()
        self.failure: QueuedError | None = None

    def wait(self, timeout: float) -> bool:
        if not self.passed.wait(timeout):
            return False
        if self.failure:
            raise self.failure
        return True


class ThreadStream(Stream):
    def __init__(self) -> None:
        self.queue: queue.SimpleQueue[tuple[Callable[[], None], int, Marker] | None]
        self.queue = queue.SimpleQueue()
        self.failure: QueuedError | None = None
        self.submit(lambda: None)
        threading.Thread(target=self.serve, daemon=True).start()

    def serve(self) -> None:
        while item := self.queue.get():
            work, correlation_id, marker = item
            try:
                work()
            except Exception as error:
                self.failure = self.failure or QueuedError(error, correlation_id)
            del work, item  # they hold the host's memoryview
            marker.failure = self.failure
            marker.passed.set()

    def submit(self, work: Callable[[], None], correlation_id: int = 0) -> None:
        self.last = Marker()
        self.queue.put((work, correlation_id, self.last))

    def record(self) -> Marker:
        self.submit(lambda: None)
        return self.last

    def order_after(self, event: Marker) -> None:
        def follow() -> None:
            event.passed.wait()
            self.failure = self.failure or event.failure

        self.submit(follow)

    def wait(self, timeout: float) -> bool:
        if not self.last.passed.wait(timeout):
            return False
        failure, self.failure = self.failure, None
        if failure:
            raise failure
        return True

    def close(self) -> None:
        self.queue.put(None)


class ThreadDevice(Device[bytearray]):
    def create_stream(self) -> ThreadStream:
        return ThreadStream()

    def allocate(self, size: int) -> bytearray:
        return bytearray(size)

    def upload(self, dst: bytearray, offset: int, src: memoryview, on: Submission) -> None:
        def work() -> None:
            dst[offset : offset + len(src)] = src

        on.stream.submit(work, on.correlation_id)

    def download(self, dst: memoryview, src: bytearray, offset: int, on: Submission) -> None:
        def work() -> None:
            dst[:] = memoryview(src)[offset : offset + len(dst)]

        on.stream.submit(work, on.correlation_id)


class ThreadPlugin(Plugin):
    name = "threads"
    version = "1.0"
    device_class = ThreadDevice

    def discover(self, config: Config) -> list[DeviceInfo]:
        return [DeviceInfo("Host memory", type=DeviceType.SIMULATED, max_allocation=2**32)]


plugin = ThreadPlugin
