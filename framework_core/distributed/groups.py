"""Groups of ranks. Each collective goes through the plugin if that accepts it, or is staged."""

import contextlib
import zlib
from collections.abc import Callable, Sequence

import numpy as np

from device_sdk.host import Array, Device, Layout, Stream, UnsupportedError, transfer
from device_sdk.host.backends import Backend
from device_sdk.host.collectives import Collective, Communicator, create_unique_id
from device_sdk.host.interception import current_tracer
from framework_core.core.tensor import Tensor, ops
from framework_core.distributed.channel import Channel
from framework_core.distributed.staging import Staging


def assign(target: Array, source: Array) -> None:
    """Copies between arrays of one shape and dtype, on any devices."""
    dense = target._layout.contiguous and source._layout.contiguous
    if target.device is source.device and (not dense or current_tracer()):
        ops.copy(source, out=target)
    elif not (dense and target._copy_from(source)):
        transfer.write(target, transfer.read(source))


def _dense_on(device: Device, x: Array | None, *, read: bool) -> Array | None:
    """`x`, or a stand-in for it that is dense and on the device."""
    if x is None or (x._layout.contiguous and x.device is device):
        return x
    result = Tensor._allocate(device, Layout(x.dtype, x.shape))
    if read:
        assign(result, x)
    return result


def _fitted(device: Device, collective: Collective) -> Collective:
    """With operands that a plugin takes."""
    kind, src, dst, reduction, peer = collective
    source = _dense_on(device, src, read=True)
    target = source if dst is src else _dense_on(device, dst, read=False)
    is_same = source is src and target is dst
    return collective if is_same else Collective(kind, source, target, reduction, peer)


def _copy_back(collective: Collective, fitted: Collective) -> None:
    if collective.dst is not None and fitted.dst is not None and fitted.dst is not collective.dst:
        assign(collective.dst, fitted.dst)


class Group:
    """Ranks that communicate together, from `new_group`.

    `ranks` are their numbers in the job, and `rank` is this one's place among them, or -1.
    """

    def __init__(self, ranks: Sequence[int], own: int) -> None:
        self.ranks = tuple(ranks)
        self.size = len(self.ranks)
        self.rank = self.ranks.index(own) if own in self.ranks else -1
        self._staging: Staging | None = None  # None for a rank on its own
        self._communicator: Communicator | None = None
        self._stream: Stream | None = None

    def __repr__(self) -> str:
        return f"Group({list(self.ranks)})"

    def __deepcopy__(self, memo: object) -> "Group":
        return self

    def _join(self, channel: Channel, device: Device, machine: int, timeout: float) -> None:
        """The plugin's library is used only if it accepts on every rank."""
        self._staging = Staging(channel, self.size, timeout)
        try:
            unique_id = create_unique_id(device)
        except UnsupportedError:
            unique_id = b""
        backend = Backend.of(device)
        plugin = zlib.crc32(f"{backend.name} {backend.version}".encode())
        facts = channel.share(np.array([machine, plugin, len(unique_id)]), timeout)
        if not unique_id or (facts[:, 1:] != facts[0, 1:]).any():
            return
        unique_id = channel.share(np.frombuffer(unique_id, np.uint8), timeout)[0].tobytes()
        machines = len(set(facts[:, 0].tolist()))
        try:
            communicator = Communicator(
                device,
                unique_id,
                self.rank,
                self.size,
                timeout=timeout,
                machine_count=machines,
                job_ranks=self.ranks,
            )
        except UnsupportedError:
            communicator = None
        if channel.share(np.array([communicator is not None]), timeout).all():
            self._communicator = communicator
        elif communicator is not None:
            communicator.close()

    @property
    def _history(self) -> int:
        return self._communicator.digest if self._communicator else 0

    def _run(self, *collectives: Collective) -> None:
        """One collective, or any sends and receives."""
        if (communicator := self._communicator) is not None:
            fitted = [_fitted(communicator.device, each) for each in collectives]
            try:
                communicator.launch(*fitted)
            except UnsupportedError:
                pass
            else:
                for pair in zip(collectives, fitted, strict=True):
                    _copy_back(*pair)
                return
        assert self._staging is not None
        self._staging.run(collectives, self._history)

    def _start(self, collective: Collective) -> Callable[[], None]:
        """For one in place. It gives what orders the current stream's later work after that."""
        assert collective.dst is not None
        communicator, event = self._communicator, None
        device = communicator.device if communicator else collective.dst.device
        fitted = _fitted(device, collective)
        if communicator is not None:
            stream = self._stream = self._stream or device.create_stream()
            stream.wait(device.current_stream())
            with contextlib.suppress(UnsupportedError), stream:
                communicator.launch(fitted)
                event = stream.record()
        assert self._staging is not None
        staged = None if event else self._staging.start(fitted, device, self._history)
        copies = [(collective, fitted)]

        def wait() -> None:
            done = staged.result() if staged else event
            assert done is not None
            device.current_stream().wait(done)
            if copies:
                _copy_back(*copies.pop())

        return wait

    def _barrier(self, device: Device) -> None:
        if self._staging is not None:
            self._staging.settle()
        device.synchronize()
        if self._staging is not None:
            self._staging.run([], self._history)
