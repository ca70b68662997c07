"""A transport over an MPI communicator."""

import os
import time

from mpi4py import MPI

from device_sdk.host import HostArray
from framework_core.distributed.transports import Lane, Request, Transport

_SPIN, _LONGEST_NAP = 0.002, 0.001  # seconds


class MpiTransport(Transport):
    errors = (MPI.Exception,)

    def __init__(self, comm: MPI.Intracomm) -> None:
        self._comm, self.rank, self.size = comm, comm.rank, comm.size

    def send(self, data: HostArray, peer: int, lane: Lane, *, meets: bool = False) -> Request:
        start = self._comm.Issend if meets else self._comm.Isend
        return Request(start(data, peer, lane).Test, peer)

    def receive(self, data: HostArray, peer: int, lane: Lane) -> Request:
        return Request(self._comm.Irecv(data, peer, lane).Test, peer)

    def idle(self, seconds: float) -> None:
        if seconds < _SPIN:
            os.sched_yield()
        else:
            time.sleep(min(seconds / 16, _LONGEST_NAP))

    def all_gather(self, part: HostArray, parts: HostArray) -> list[Request]:
        return [Request(self._comm.Iallgather(part, parts).Test)]

    def all_to_all(self, parts: HostArray, result: HostArray) -> list[Request]:
        return [Request(self._comm.Ialltoall(parts, result).Test)]

    def broadcast(self, data: HostArray, root: int) -> list[Request]:
        return [Request(self._comm.Ibcast(data, root).Test)]
