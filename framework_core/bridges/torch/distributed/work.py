"""What a collective returns."""

import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from device_sdk.host import Device, DeviceError, Event, Stream
from device_sdk.host.collectives import LoggedCall
from framework_core.bridges.torch.tracing import untraced

_SLICE = 0.05  # seconds that a wait lasts before it looks for a failure of the job


class Progress:
    """How far a call has come. The watchdog holds this, and so none of the call's tensors."""

    def __init__(self) -> None:
        self.is_queued = threading.Event()  # or has failed
        self.event: Event | None = None
        self.failure: str | None = None

    def queued(self, stream: Stream | None) -> None:
        """With no stream, the call has finished."""
        self.event = stream.record() if stream else None
        self.is_queued.set()

    def fail(self, error: Exception) -> None:
        self.failure = str(error)
        self.is_queued.set()

    def is_done(self, within: float = 0) -> bool:
        """It raises the call's failure."""
        if not self.is_queued.wait(within):
            return False
        if self.failure is not None:
            raise DeviceError(self.failure)
        return self.event is None or self.event.synchronize(within)


class Work(dist.Work):  # type: ignore[misc]
    """A call that is queued on a stream, or that another thread will queue.

    `check` raises if the job has failed.
    """

    def __init__(
        self,
        device: Device | None,
        results: list[Any],
        check: Callable[[], None],
        logged: LoggedCall | None = None,
    ) -> None:
        super().__init__()
        self._device, self._results, self._check, self._logged = device, results, check, logged
        self.progress = Progress()

    @untraced
    def wait(self, timeout: timedelta | None = None) -> bool:
        """Orders the current stream after the call. With a time-out, the caller waits too."""
        progress = self.progress
        if self._logged is not None:
            self._logged.is_owed = True
        if timeout:
            self._finish_within(timeout.total_seconds())
        while not progress.is_queued.wait(_SLICE):
            self._check()
        self._check()
        if progress.failure is not None:
            raise dist.DistBackendError(progress.failure)
        if self._device is not None and progress.event is not None:
            self._device.current_stream().wait(progress.event)
        return True

    def _finish_within(self, seconds: float) -> None:
        try:
            if self.progress.is_done(seconds):
                return
            failure = f"the collective has not finished within {seconds:g} s"
        except DeviceError as error:
            failure = str(error)
        self._check()
        raise dist.DistBackendError(failure)

    def synchronize(self) -> None:
        self.wait()

    block_current_stream = synchronize

    def is_completed(self) -> bool:
        try:
            return self.progress.is_done()
        except DeviceError:
            return True

    def is_success(self) -> bool:
        try:
            self._check()
            return self.progress.is_done()
        except RuntimeError:
            return False

    def result(self) -> list[Any]:
        return self._results

    @untraced
    def get_future(self) -> Any:
        """As NCCL's, it completes once the call is queued, and orders its users' streams."""
        start = torch.futures.Future(devices=list({x.device for x in self._results}))
        future = start.then(lambda _: self.wait() and self._results)
        if self.progress.is_queued.is_set():
            start.set_result(None)
        else:  # not on the thread that queues, since a callback may wait for another call
            threading.Thread(target=self._start_later, args=[start], daemon=True).start()
        return future

    def _start_later(self, start: Any) -> None:
        self.progress.is_queued.wait()
        start.set_result(None)


class Works(dist.Work):  # type: ignore[misc]
    """Several calls as one."""

    def __init__(self, works: Sequence[Any]) -> None:
        super().__init__()
        self._works = works

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        return all(work.wait(timeout) for work in self._works)

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)
