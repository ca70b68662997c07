"""Collectives on tensors without the plugin's help: download, MPI, upload."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait

import numpy as np

from device_sdk.host import (
    Array,
    Device,
    DeviceError,
    Event,
    HostArray,
    Stream,
    dtypes,
    transfer,
)
from device_sdk.host.collectives import Collective, Kind
from device_sdk.host.tools import annotate
from framework_core.distributed.channel import BARRIER, Channel, Fingerprint, Task, complete

_SCATTERS = (Kind.REDUCE_SCATTER, Kind.ALL_TO_ALL)


class Staging:
    """One group's staged collectives. They run one at a time, in the order of the calls."""

    def __init__(self, channel: Channel, size: int, timeout: float) -> None:
        self.channel, self._size, self._timeout = channel, size, timeout
        self.failure: str | None = None  # after one, nothing says where the other ranks are
        self._turn = threading.Lock()
        self._helper = ThreadPoolExecutor(1, "collectives")
        self._latest: Future[Event] | None = None
        self._streams: dict[Device, Stream] = {}

    def settle(self) -> None:
        """Waits for all that was started, and raises if anything ever failed."""
        if self._latest is not None:
            wait([self._latest])
        self._check()

    def _check(self) -> None:
        if self.failure is not None:
            raise DeviceError(f"the group is out of use: {self.failure}")

    def run(self, group: Sequence[Collective], history: int) -> None:
        """With no collectives, it is a barrier."""
        self.settle()
        self._run(group, history)

    def start(self, collective: Collective, device: Device, history: int) -> Future[Event]:
        """Runs on the helper thread, after the current stream's work so far."""
        self._check()
        if device not in self._streams:
            self._streams[device] = device.create_stream()
        stream, ready = self._streams[device], device.current_stream().record()

        def work() -> Event:
            stream.wait(ready)
            with stream:
                self._run([collective], history)
            return stream.record()

        self._latest = self._helper.submit(work)
        return self._latest

    def _run(self, group: Sequence[Collective], history: int) -> None:
        names = {each.kind.name.lower() for each in group} or {"barrier"}
        with self._turn, annotate(names.pop() if len(names) == 1 else "exchange"):
            self._check()
            try:
                self._move(group, history)
            except BaseException as error:
                self.failure = str(error) or type(error).__name__
                raise

    def _move(self, group: Sequence[Collective], history: int) -> None:
        if not group:
            call = Fingerprint(BARRIER, history=history)
            return complete([self.channel.agree(call)], self._timeout, call)
        calls = [self._fingerprint(each, history) for each in group]
        results: list[tuple[Array, HostArray]] = []
        tasks = [self._task(*pair, results) for pair in zip(group, calls, strict=True)]
        complete(tasks, self._timeout, " with ".join(map(str, calls)))
        for target, values in results:
            transfer.write(target, values.reshape(target.shape))

    def _fingerprint(self, collective: Collective, history: int) -> Fingerprint:
        kind, src, dst, reduction, peer = collective
        like = dst if src is None else src
        assert like is not None
        length = like.size // (self._size if kind in _SCATTERS else 1)
        return Fingerprint(kind, dtypes.ALL.index(like.dtype), length, reduction, peer, history)

    def _task(
        self, collective: Collective, call: Fingerprint, results: list[tuple[Array, HostArray]]
    ) -> Task:
        """Downloads at once, so that the time-out counts only the wait for other ranks."""
        if collective.src is None:
            values = np.empty(call.length, dtypes.ALL[call.dtype])
        else:
            values = transfer.read(collective.src)
            values = (values if collective.src._layout.contiguous else values.copy()).reshape(-1)

        def task() -> Task:
            result = yield from self._communicate(call, values)
            if collective.dst is not None:
                results.append((collective.dst, result))

        return task()

    def _communicate(self, call: Fingerprint, values: HostArray) -> Task:
        channel, stacked = self.channel, (self._size, call.length)
        if call.kind not in (Kind.SEND, Kind.RECEIVE):
            yield from channel.agree(call)
        result = values
        match call.kind:
            case Kind.ALL_REDUCE | Kind.REDUCE:
                yield from channel.all_reduce(values, call.reduction)
            case Kind.BROADCAST:
                yield from channel.broadcast(values, call.peer)
            case Kind.ALL_GATHER:
                result = np.empty(stacked, values.dtype)
                yield from channel.all_gather(values, result)
            case Kind.REDUCE_SCATTER:
                result = np.empty(call.length, values.dtype)
                yield from channel.reduce_scatter(values.reshape(stacked), result, call.reduction)
            case Kind.ALL_TO_ALL:
                yield from channel.all_to_all(values.reshape(stacked))
            case Kind.SEND:
                yield from channel.send(call, values)
            case Kind.RECEIVE:
                yield from channel.receive(call, values)
        return result
