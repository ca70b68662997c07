"""This process's place in the job: its rank, its device and its groups, from `init` to its exit."""

import atexit
import math
import os
import sys
import zlib
from collections.abc import Iterable, Sequence
from types import TracebackType
from typing import TYPE_CHECKING

import numpy as np

from device_sdk.host import Device, DTypeError, InvalidArgumentError, get_device
from device_sdk.host.backends import Backend, default_device, set_default_device, split_device
from device_sdk.host.views import as_int
from framework_core.distributed import cores, launch
from framework_core.distributed.channel import EXIT, Channel, Fingerprint, complete
from framework_core.distributed.groups import Group

if TYPE_CHECKING:
    from mpi4py import MPI


class Job:
    """One rank on its own."""

    def __init__(self, ranks: int = 1, own: int = 0) -> None:
        self.world = Group(range(ranks), own)
        self.groups: dict[tuple[int, ...], Group] = {}

    @property
    def device(self) -> Device:
        return get_device()

    def open(self, backend: Backend, index: int | None) -> Device:
        return get_device(backend.name) if index is None else backend.open([index])

    def connect(self, group: Group) -> None:
        """Meets the other members of a group."""


def _device_order(rank: int, ranks: int, devices: int) -> list[int]:
    """The devices that a machine's rank tries: its own, those that no rank has, then the rest."""
    spare = sorted(range(ranks, devices), key=lambda index: (index - rank) % (devices - ranks))
    own, *taken = ((rank + step) % min(ranks, devices) for step in range(min(ranks, devices)))
    return [own, *spare, *taken]


def _channel(comm: "MPI.Intracomm", ranks: Sequence[int]) -> Channel:
    from framework_core.distributed.transports.mpi import MpiTransport

    return Channel(MpiTransport(comm), ranks)


class _LaunchedJob(Job):
    def __init__(self, timeout: float) -> None:
        with launch.deadline("distributed.init", timeout):
            self._comm, self._owns_mpi = launch.start_mpi()
            from mpi4py import MPI

            local = self._comm.Split_type(MPI.COMM_TYPE_SHARED)
        assert isinstance(local, MPI.Intracomm)
        super().__init__(self._comm.size, self._comm.rank)
        self._local, self._timeout, self._process = local, timeout, os.getpid()
        self._neighbours = local.group.Translate_ranks(range(local.size), self._comm.group)
        self._connected: list[Group] = []
        self._failure: str | None = None
        self._show_exception, sys.excepthook = sys.excepthook, self._raised
        atexit.register(self._exit)
        launch.start_watchdog()

    def open(self, backend: Backend, index: int | None) -> Device:
        self._failure = "distributed.init did not finish"
        own = zlib.crc32(np.array(sorted(os.sched_getaffinity(0))).tobytes())
        masks = _channel(self._local, self._neighbours).share(np.array([own]), self._timeout)
        sharers = np.flatnonzero(masks == own).tolist()
        if backend.is_started:  # its threads are there already
            sharers = [self._local.rank]
        with cores.sharing(sharers.index(self._local.rank), len(sharers)):
            order = _device_order(self._local.rank, self._local.size, backend.device_count)
            device = backend.open(order if index is None else [index])
        if self.world.size > 1:
            self._join(self.world, self._comm, device)
        return device

    def connect(self, group: Group) -> None:
        self.device.current_stream().record()  # which refuses a forked child, as MPI would not
        # With the members as the tag, ranks that list different ones never meet.
        tag = zlib.crc32(np.array(group.ranks).tobytes()) % 2**15
        with launch.deadline(f"new_group({list(group.ranks)})", self._timeout):
            comm = self._comm.Create_group(self._comm.group.Incl(group.ranks), tag)
        self._join(group, comm, self.device)

    def _join(self, group: Group, comm: "MPI.Intracomm", device: Device) -> None:
        self._failure = f"it could not join {group}"
        group._join(_channel(comm, group.ranks), device, self._neighbours[0], self._timeout)
        self._connected.append(group)
        self._failure = None

    def _raised(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        try:
            self._show_exception(kind, error, trace)
        finally:
            if os.getpid() == self._process:
                launch.end_job(f"it raised {kind.__name__}: {error}")

    def _exit(self) -> None:
        if os.getpid() != self._process:
            return
        if self._failure is not None and self.world.size > 1:
            launch.end_job(self._failure)
        try:
            self._leave()
        except BaseException as error:
            launch.end_job(str(error) or type(error).__name__)

    def _leave(self) -> None:
        """Exiting is a last collective, so a rank that waits for this one learns that it is gone.

        It has no time-out, since another rank may have much left to do alone.
        """
        from mpi4py import MPI

        stagings = [(group, group._staging) for group in self._connected if group._staging]
        for _, staging in stagings:
            staging.settle()
        self.device.synchronize()
        exits = []
        for group, staging in stagings:
            call = Fingerprint(EXIT, history=group._history)
            exits.append((staging.channel, staging.channel.agree(call)))
            staging.failure = "this rank has left the job"
            if group._communicator is not None:
                group._communicator.close()
        if not MPI.Is_finalized():
            complete(exits, math.inf, Fingerprint(EXIT))
        launch.stop_watchdog()
        if self._owns_mpi and not MPI.Is_finalized():
            MPI.Finalize()


_job: Job | None = None  # once it has its device
_launched: Job | None = None  # kept, so that another plugin can be tried if one does not open
_alone = Job()


def current() -> Job:
    if _job is not None:
        return _job
    if launch.is_launched():
        raise InvalidArgumentError("this is one of several ranks: call distributed.init first")
    return _alone


def group_or_world(group: Group | None) -> Group:
    """A group that this rank belongs to."""
    if group is None:
        return (_job or current()).world
    if not isinstance(group, Group):
        raise DTypeError(f"a group comes from new_group, and is not {type(group).__name__}")
    if group.rank < 0:
        raise InvalidArgumentError(f"rank {rank()} is not in {group}")
    return group


def init(device: str | Device | None = None, *, timeout: float = 300.0) -> Device:
    """Joins the other ranks, and opens this rank's device, which becomes the default.

    Given a plugin's name without an index, the ranks of a machine take its devices in turn.
    `timeout` is the seconds that a rank waits for another before it fails.
    """
    global _job, _launched
    if not (isinstance(timeout, int | float) and timeout > 0):
        raise InvalidArgumentError(f"the time-out is a positive number of seconds, not {timeout!r}")
    if device is None:
        device = os.environ.get("DEVICE_SDK_DEVICE") or split_device(default_device())[0]
    name, index = split_device(str(device))
    if _job is not None:
        own = _job.device
        if name != Backend.of(own).name or index not in (None, own.index):
            raise InvalidArgumentError(f"distributed.init has already given this rank {own}")
        return own
    backend = Backend.find(name)
    if _launched is None and launch.is_launched():
        _launched = _LaunchedJob(timeout)
    job = _launched or _alone
    set_default_device(job.open(backend, index))
    _job = job
    return job.device


def rank() -> int:
    """This process's number in the job."""
    return current().world.rank


def world_size() -> int:
    """The number of ranks in the job."""
    return current().world.size


def new_group(ranks: Iterable[int]) -> Group:
    """The group of these ranks, in this order. Its members call this together; others need not.

    A group lasts as long as the job, and the same ranks give the same group again.
    """
    job = current()
    if not isinstance(ranks, Iterable):
        raise DTypeError(f"new_group takes a list of ranks, not {type(ranks).__name__}")
    members = tuple(as_int(each, "a rank") for each in ranks)
    if not members or len(set(members) & set(job.world.ranks)) != len(members):
        raise InvalidArgumentError(
            f"a group has distinct ranks from 0 to {job.world.size - 1}, not {list(members)}"
        )
    if members not in job.groups:
        group = Group(members, job.world.rank)
        if group.rank >= 0 and group.size > 1:
            job.connect(group)
        job.groups[members] = group
    return job.groups[members]
