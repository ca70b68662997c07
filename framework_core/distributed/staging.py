"""Collectives on tensors without the plugin's help: download, MPI, upload."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait

import numpy as np

from device_sdk.host import Array, Device, DeviceError, Event, HostArray, Stream, dtypes, transfer
from device_sdk.host.collectives import Collective, Kind
from device_sdk.host.tools import annotate
from framework_core.distributed.channel import BARRIER, Channel, Fingerprint, complete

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
            complete([self.channel.agree(call)], self._timeout, call)
            return
        calls = [self._fingerprint(each, history) for each in group]
        # All is downloaded first, so that the time-out counts only the wait for other ranks.
        pairs = zip(group, calls, strict=True)
        tasks = [self.channel.run(call, _downloaded(each.src, call)) for each, call in pairs]
        results = complete(tasks, self._timeout, " with ".join(map(str, calls)))
        for each, values in zip(group, results, strict=True):
            if each.dst is not None:
                transfer.write(each.dst, values.reshape(each.dst.shape))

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
