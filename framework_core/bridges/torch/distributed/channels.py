"""The ways by which calls reach other ranks, each in an order of its own."""

import contextlib
import contextvars
import queue
import threading
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

from device_sdk.host import Device, DeviceError, Error, Event, Stream, UnsupportedError
from device_sdk.host.backends import Backend
from device_sdk.host.collectives import Communicator, Rendezvous
from device_sdk.host.tools import annotate
from framework_core.bridges.torch.distributed.calls import Call, copied, copy
from framework_core.bridges.torch.distributed.job import Job
from framework_core.bridges.torch.distributed.staging import Staging, create_gloo
from framework_core.bridges.torch.distributed.work import Progress, Work
from framework_core.core.tensor import Tensor

_LARGEST_GROUP = 4096  # of the ABI


def _detach_sources(call: Call, stream: Stream) -> None:
    """Before the host sends what may await an index check, it waits for the checking stream. By now
    that may also hold the program's later work, which may wait for this very call."""
    sources = [x.src for x in call.collectives]
    call.collectives = [
        each._replace(src=copied(src)) if isinstance(src, Tensor) else each
        for each, src in zip(call.collectives, sources, strict=True)
    ]
    if any(src is not None for src in sources):
        stream.synchronize()


class Channel:
    """Some ranks' calls, which all of them make in one order, on a stream of the channel's own.

    A call goes through the plugin if that accepts it, and else through gloo. Whatever makes the
    host wait for other ranks, as joining and staging do, is left to the channel's thread.
    """

    def __init__(
        self, job: Job, name: str, ranks: Sequence[int], timeout: float, sender: int | None = None
    ) -> None:
        """With a `sender` it carries only that rank's messages, to the one other rank."""
        self._job, self._name, self._ranks, self._sender = job, name, ranks, sender
        self._watchdog = job.watchdog
        self.log = self._watchdog.log(name, ranks, timeout, self.abort)
        self._lock = threading.Lock()
        self._stream: Stream | None = None
        self._meeting: Rendezvous | None = None
        self._has_joined = self._is_aborted = False
        self._communicator: Communicator | None = None
        self._staging: Staging | None = None
        self._store: object = None  # of the staging
        self._tasks = queue.SimpleQueue[Callable[[], None] | None]()
        self._deferred: Progress | None = None  # the thread's last call, until it has finished
        self._thread = threading.Thread(target=self._serve, name="collectives", daemon=True)
        self._thread.start()

    def submit(self, call: Call, *, is_async: bool = True) -> Work:
        with self._lock:
            self._job.check()
            if self._is_aborted:
                raise RuntimeError(f"{self._name} has been destroyed")
            stream = self._stream_on(call.device)
            logged = self.log.add(str(call))
            work = Work(stream.device if stream else None, call.results, self._job.check, logged)
            logged.is_done = work.progress.is_done
            logged.is_owed = self._sender in (None, self._job.rank)
            try:
                if not self._launch_now(call, work, is_async):
                    ready = stream.device.current_stream().record() if stream else None
                    self._deferred = work.progress
                    context = contextvars.copy_context()
                    self._tasks.put(
                        partial(context.run, self._run, call, logged.digest, work, ready)
                    )
            except BaseException as error:
                self._fail(call, error)
                raise
            return work

    def _stream_on(self, device: Device | None) -> Stream | None:
        if self._stream is None:
            self._stream = device.create_stream() if device else None
        elif device not in (None, self._stream.device):
            raise ValueError(
                f"this rank has used {self._stream.device} in {self._name}, and so cannot use "
                f"{device}. Make another group for that."
            )
        return self._stream

    def _launch(self, call: Call) -> bool:
        """False if the plugin declines."""
        if self._communicator is None or not 0 < len(call.collectives) <= _LARGEST_GROUP:
            return False
        try:
            self._communicator.launch(*call.collectives)
        except UnsupportedError:
            return False
        return True

    def _launch_now(self, call: Call, work: Work, is_async: bool) -> bool:
        """Not behind the thread's work, which the host may wait for when the threads change."""
        with contextlib.suppress(Error):
            if self._deferred is not None and self._deferred.is_done():
                self._deferred = None
        if self._deferred is not None or self._stream is None or self._communicator is None:
            return False
        stream = current = self._stream.device.current_stream()
        if is_async:
            (stream := self._stream).wait(current)
        with stream:
            if not self._launch(call):
                return False
            call.finish()
        work.progress.queued(stream)
        return True

    def _fail(self, call: Call, error: BaseException) -> None:
        if not self._is_aborted:
            self._watchdog.fail(f"{call} of {self._name} failed: {str(error) or repr(error)}")

    # ---- The channel's thread ----------------------------------------------------------------

    def _serve(self) -> None:
        while task := self._tasks.get():
            task()
            del task  # with its tensors

    def _check(self) -> None:
        if self._is_aborted or self._watchdog.has_failed:
            raise DeviceError("the call was aborted")

    def _meet(self) -> Rendezvous:
        if self._meeting is None:
            self._meeting = self._job.meet(
                self.log.name, self._ranks, self.log.timeout, self._check
            )
        return self._meeting

    def _join(self, device: Device) -> None:
        # Without streams, one message would hold up all the others.
        if self._sender is None or Backend.of(device).has_streams:
            self._communicator = self._meet().join(device)
        self._has_joined = True

    def _stage(self, call: Call, digest: int) -> None:
        if self._staging is None:
            meeting, ranks = self._meet(), self._ranks
            _, address = meeting.place()
            self._store = self._job.store_at(f"{meeting.prefix}gloo", self._check)
            rank = ranks.index(self._job.rank)
            gloo = create_gloo(self._store, rank, len(ranks), self.log.timeout, address)
            self._staging = Staging(gloo, ranks)
        self._check()
        with annotate(str(call).partition("(")[0]):
            self._staging.run(digest, call.collectives)

    def _run(self, call: Call, digest: int, work: Work, ready: Event | None) -> None:
        stream = self._stream if ready else None
        try:
            self._check()
            if call.device is not None and not self._has_joined:
                self._join(call.device)
            with stream or contextlib.nullcontext():
                if stream and ready:
                    stream.wait(ready)
                    if not call.collectives:  # a barrier, which no failed call may pass
                        stream.synchronize()
                        self._watchdog.settle([])
                        self._check()
                    if self._communicator is not None:
                        _detach_sources(call, stream)
                if not self._launch(call):
                    self._stage(call, digest)
                call.finish()
            work.progress.queued(stream)
        except Exception as error:
            self._fail(call, error)
            work.progress.fail(error)

    # ---- The end -----------------------------------------------------------------------------

    def abort(self) -> None:
        self._is_aborted = True
        for library in (self._communicator, self._staging):
            if library is not None:
                library.abort()
        if deferred := self._deferred:  # to leave gloo during Python's exit would crash it
            deferred.is_queued.wait(1)

    def close(self) -> None:
        """Its calls have finished, or have been aborted."""
        self._is_aborted = True
        self._tasks.put(None)
        self._thread.join(1)
        if self._communicator is not None:
            self._communicator.close()
        self._communicator = self._staging = None


def run_alone(call: Call) -> Work:
    """In a group of one rank, every collective is a copy."""
    for each in call.collectives:
        assert isinstance(each.src, Tensor)
        assert isinstance(each.dst, Tensor)
        copy(each.src, each.dst)
    call.finish()
    work = Work(call.device, call.results, lambda: None)
    work.progress.queued(call.device.current_stream() if call.device else None)
    return work


class OwnMessages:
    """Those that a rank sends to itself, as in a ring of one."""

    def __init__(self) -> None:
        self._sent: deque[Tensor] = deque()
        self._expected: deque[tuple[Call, Tensor, Work]] = deque()

    def send(self, call: Call, source: Tensor) -> Work:
        self._sent.append(copied(source))
        self._deliver()
        return run_alone(call)

    def receive(self, call: Call, target: Tensor) -> Work:
        def check() -> None:
            if not work.progress.is_queued.is_set():
                raise RuntimeError("a rank waits for a message from itself that it has not sent")

        work = Work(call.device, call.results, check)
        self._expected.append((call, target, work))
        self._deliver()
        return work

    def _deliver(self) -> None:
        if self._sent and self._expected:
            message, (call, target, work) = self._sent.popleft(), self._expected.popleft()
            if (message.dtype, message.size) != (target.dtype, target.size):
                raise ValueError(
                    f"a rank sends itself {message.dtype}[{message.size}], and expects "
                    f"{target.dtype}[{target.size}]"
                )
            copy(message, target)
            call.finish()
            work.progress.queued(target.device.current_stream())
