"""Groups of ranks. Each collective goes through the plugin if that accepts it, else through MPI."""

import zlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from device_sdk.host import CaptureError, Device, Event, Layout, Stream, UnsupportedError, transfer
from device_sdk.host.backends import Backend
from device_sdk.host.collectives import Collective, Communicator, create_unique_id
from device_sdk.host.interception import current_tracer, location
from framework_core.core.tensor import Tensor, ops

if TYPE_CHECKING:
    from mpi4py import MPI

    from framework_core.distributed.staging import Staging


def refuse_capture(name: str) -> None:
    if current_tracer() is not None:
        raise CaptureError(
            f"{location()}: a captured function cannot hold {name}, since a replay would leave it "
            "out. Call it between captured functions."
        )


def assign(target: Tensor, source: Tensor) -> None:
    """Copies between tensors of one shape and dtype, on any devices."""
    dense = target._layout.contiguous and source._layout.contiguous
    if not dense and target.device is source.device:
        ops.copy(source, out=target)
    elif not (dense and target._copy_from(source)):
        transfer.write(target, transfer.read(source))


def dense_on(device: Device, x: Tensor, *, read: bool = True) -> Tensor:
    """`x`, or a stand-in for it that is dense and on the device."""
    if x._layout.contiguous and x.device is device:
        return x
    result = Tensor._allocate(device, Layout(x.dtype, x.shape))
    if read:
        assign(result, x)
    return result


class Pending:
    """A collective that was started. Leave its tensor alone until `wait` has returned."""

    def __init__(self, x: Tensor, stand_in: Tensor, done: Callable[[], Event] | None) -> None:
        self._x, self._stand_in, self._done = x.detach(), stand_in, done
        self._copies = stand_in is not x

    def wait(self) -> None:
        """Orders the current stream's later work after the collective."""
        refuse_capture("Pending.wait")
        if self._done is not None:
            self._stand_in.device.current_stream().wait(self._done())
        if self._copies:
            assign(self._x, self._stand_in)
            self._copies = False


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

    def _join(self, comm: "MPI.Intracomm", device: Device, machine: int, timeout: float) -> None:
        """The plugin's library is used only if it accepts on every rank."""
        from framework_core.distributed.channel import Channel
        from framework_core.distributed.staging import Staging

        channel = Channel(comm, self.ranks)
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
                device, unique_id, self.rank, self.size, timeout=timeout, machine_count=machines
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

    def _operand(self, x: Tensor, *, read: bool = True) -> Tensor:
        """Staging takes any tensor, and a plugin only its own dense ones."""
        if self._communicator is None:
            return x
        return dense_on(self._communicator.device, x, read=read)

    def _run(self, *collectives: Collective) -> None:
        """One collective, or sends and receives with at most one of each for a peer."""
        if self._communicator is not None:
            try:
                return self._communicator.launch(*collectives)
            except UnsupportedError:
                pass
        assert self._staging is not None
        self._staging.run(collectives, self._history)

    def _start(self, collective: Collective, device: Device) -> Callable[[], Event]:
        """Gives a function that waits until there is an event for the collective's end."""
        if self._communicator is not None:
            stream = self._stream = self._stream or device.create_stream()
            stream.wait(device.current_stream())
            try:
                with stream:
                    self._communicator.launch(collective)
            except UnsupportedError:
                pass
            else:
                event = stream.record()
                return lambda: event
        assert self._staging is not None
        return self._staging.start(collective, device, self._history).result
