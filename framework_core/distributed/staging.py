"""Collectives on tensors without the plugin's help: download, move, upload."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait

import numpy as np

from device_sdk.host import Array, Device, DeviceError, Event, HostArray, Stream, dtypes, transfer
from device_sdk.host.collectives import Collective, Kind
from device_sdk.host.tools import annotate
from framework_core.distributed.channel import BARRIER, Channel, Fingerprint, Task, complete

_SCATTERS = (Kind.REDUCE_SCATTER, Kind.ALL_TO_ALL)
_Move = tuple[Fingerprint, HostArray, Array | None]  # a call, its values and its target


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
            complete([(self.channel, self.channel.agree(call))], self._timeout, call)
            return
        calls = [self._fingerprint(each, history) for each in group]
        # All is downloaded first, so that the time-out counts only the wait for other ranks.
        series: dict[tuple[int, int], list[_Move]] = {}
        for each, call in zip(group, calls, strict=True):
            move = call, _downloaded(each.src, call), each.dst
            series.setdefault((call.kind, call.peer), []).append(move)
        tasks = [(self.channel, self._in_turn(moves)) for moves in series.values()]
        for results in complete(tasks, self._timeout, " with ".join(map(str, calls))):
            for target, values in results:
                transfer.write(target, values.reshape(target.shape))

    def _in_turn(self, moves: Sequence[_Move]) -> Task:
        """Messages to one peer, or from one, keep their order. It gives what is to be written."""
        results = []
        for call, values, target in moves:
            result = yield from self.channel.run(call, values)
            results += [] if target is None else [(target, result)]
        return results

    def _fingerprint(self, collective: Collective, history: int) -> Fingerprint:
        kind, src, dst, reduction, peer = collective
        like = dst if src is None else src
        assert like is not None
        length = like.size // (self._size if kind in _SCATTERS else 1)
        return Fingerprint(kind, dtypes.ALL.index(like.dtype), length, reduction, peer, history)


def _downloaded(source: Array | None, call: Fingerprint) -> HostArray:
    """The flat values that a rank starts with, or room for those that it only receives."""
    if source is None:
        return np.empty(call.length, dtypes.ALL[call.dtype])
    values = transfer.read(source)
    return (values if source._layout.contiguous else values.copy()).reshape(-1)
