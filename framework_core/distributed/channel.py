"""Collectives on host arrays, through MPI.

MPI only moves bytes, in pieces, so every dtype and count takes one path. NumPy reduces them in rank
order, and every rank gets the same bits. Before any data moves, the ranks compare their calls.

Each operation is a generator that yields the requests that it must wait for, so several can make
progress together under one time-out.
"""

import math
import os
import time
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from mpi4py import MPI

from device_sdk.host import DeviceError, HostArray, dtypes
from device_sdk.host.collectives import Kind, Reduction

Task: TypeAlias = Generator[list[MPI.Request], None, Any]

PIECE_BYTES = 8 << 20
_SMALL_BYTES = 64 << 10  # up to which every rank gathers all the parts and reduces them itself
_SPIN, _LONGEST_NAP = 0.002, 0.001  # seconds

#: What ranks do together besides the kinds of the ABI.
BARRIER, EXIT, JOIN = range(len(Kind), len(Kind) + 3)
_OTHERS = {BARRIER: "barrier()", EXIT: "its exit", JOIN: "joining"}
_REDUCING = (Kind.ALL_REDUCE, Kind.REDUCE, Kind.REDUCE_SCATTER)
_UFUNCS = (np.add, np.multiply, np.minimum, np.maximum)


class Fingerprint(NamedTuple):
    """What ranks must agree on about one call of a collective."""

    kind: int
    dtype: int = 0  # its place in dtypes.ALL
    length: int = 0  # of one part
    reduction: int = 0
    peer: int = 0
    history: int = 0  # the digest of what went through the plugin

    def __str__(self) -> str:
        if self.kind in _OTHERS:
            return _OTHERS[self.kind]
        details = [f"{dtypes.ALL[self.dtype]}[{self.length}]"]
        if self.kind in _REDUCING:
            details.append(Reduction(self.reduction).name.lower())
        if self.kind in (Kind.REDUCE, Kind.BROADCAST):
            details.append(f"root {self.peer}")
        if self.kind in (Kind.SEND, Kind.RECEIVE):
            details.append(f"peer {self.peer}")
        return f"{Kind(self.kind).name.lower()}({', '.join(details)})"


def _raw(values: HostArray) -> HostArray:
    return values.reshape(-1, copy=False).view(np.uint8)


def _pieces(values: HostArray, multiple: int = 1) -> Iterator[slice]:
    """Divides the last axis."""
    column = values.itemsize * math.prod(values.shape[:-1])
    step = max(PIECE_BYTES // column // multiple, 1) * multiple
    return (slice(start, start + step) for start in range(0, values.shape[-1], step))


def _reduced(parts: HostArray, reduction: int) -> HostArray:
    dtype = parts.dtype
    wide = dtypes.convert(parts, dtypes.float32) if dtype in dtypes.HALVES else parts
    with np.errstate(all="ignore"):
        return dtypes.convert(_UFUNCS[reduction].reduce(wide, axis=0, dtype=wide.dtype), dtype)


#: Requests that were given up. MPI may still write to the buffers that they hold.
_abandoned: list[list[MPI.Request]] = []


def complete(tasks: Sequence[Task], timeout: float, what: object) -> list[Any]:
    """Runs tasks together, for their results. It fails if none moves for `timeout` seconds."""
    results = dict.fromkeys(tasks)
    waiting: dict[Task, list[MPI.Request]] = {task: [] for task in tasks}
    moved = time.monotonic()
    try:
        while waiting:
            ready = [task for task, requests in waiting.items() if MPI.Request.Testall(requests)]
            for task in ready:
                try:
                    waiting[task] = next(task)
                except StopIteration as end:
                    results[task] = end.value
                    del waiting[task]
            if ready:
                moved = time.monotonic()
            elif (idle := time.monotonic() - moved) > timeout:
                raise DeviceError(f"{what} timed out: it waited {timeout:g} s for another rank")
            elif idle < _SPIN:
                os.sched_yield()
            else:
                time.sleep(min(idle / 16, _LONGEST_NAP))
    except MPI.Exception as error:
        raise DeviceError(f"{what} failed in MPI: {error}") from None
    finally:
        _abandoned.extend(waiting.values())
    return list(results.values())


class Channel:
    """One MPI communicator. Arrays are dense, and flat or with a row for each rank."""

    def __init__(self, comm: MPI.Intracomm, names: Sequence[int]) -> None:
        self._comm, self._size, self._rank = comm, comm.size, comm.rank
        self._names = names  # each rank's number in the job, for messages

    def agree(self, call: Fingerprint) -> Task:
        calls = yield from self._gathered(np.array(call, np.uint64))
        for rank, row in enumerate(calls.tolist()):
            theirs = Fingerprint._make(row)
            if theirs._replace(history=call.history) != call:
                raise self._disagreement(call, rank, theirs)
            if theirs != call:
                raise DeviceError(
                    f"the ranks disagree: before {call}, ranks {self._names[self._rank]} and "
                    f"{self._names[rank]} gave their devices different collectives"
                )

    def _disagreement(self, ours: Fingerprint, rank: int, theirs: Fingerprint) -> DeviceError:
        return DeviceError(
            f"the ranks disagree: rank {self._names[self._rank]} is at {ours}, and rank "
            f"{self._names[rank]} at {theirs}"
        )

    def share(self, values: HostArray, timeout: float) -> HostArray:
        """Every rank's small array."""
        parts: HostArray = complete([self._gathered(values)], timeout, Fingerprint(JOIN))[0]
        return parts

    def _gathered(self, part: HostArray) -> Task:
        parts = np.empty((self._size, part.size), part.dtype)
        yield [self._comm.Iallgather(_raw(part), _raw(parts))]
        return parts

    def _swapped(self, parts: HostArray) -> Task:
        result = np.empty(parts.shape, parts.dtype)
        yield [self._comm.Ialltoall(_raw(np.ascontiguousarray(parts)), _raw(result))]
        return result

    def run(self, call: Fingerprint, values: HostArray) -> Task:
        """Gives what this rank is left with. It may overwrite `values`, which are flat."""
        if call.kind not in (Kind.SEND, Kind.RECEIVE):
            yield from self.agree(call)
        result, stacked = values, (self._size, call.length)
        match call.kind:
            case Kind.ALL_REDUCE | Kind.REDUCE:
                yield from self._all_reduce(values, call.reduction)
            case Kind.BROADCAST:
                for piece in _pieces(values):
                    yield [self._comm.Ibcast(_raw(values[piece]), call.peer)]
            case Kind.ALL_GATHER:
                result = np.empty(stacked, values.dtype)
                for piece in _pieces(result):
                    result[:, piece] = yield from self._gathered(values[piece])
            case Kind.REDUCE_SCATTER:
                result, parts = np.empty(call.length, values.dtype), values.reshape(stacked)
                for piece in _pieces(parts):
                    terms = yield from self._swapped(parts[:, piece])
                    result[piece] = _reduced(terms, call.reduction)
            case Kind.ALL_TO_ALL:
                result = values.reshape(stacked)
                for piece in _pieces(result):
                    result[:, piece] = yield from self._swapped(result[:, piece])
            case Kind.SEND:
                yield from self._send(call, values)
            case Kind.RECEIVE:
                yield from self._receive(call, values)
        return result

    def _all_reduce(self, values: HostArray, reduction: int) -> Task:
        """In place. Each rank reduces one slice of each piece."""
        small = values.nbytes * self._size <= _SMALL_BYTES
        even = 0 if small else values.size - values.size % self._size
        body, tail = values[:even], values[even:]
        for piece in _pieces(body, self._size):
            parts = body[piece].reshape(self._size, -1)
            own = _reduced((yield from self._swapped(parts)), reduction)
            yield [self._comm.Iallgather(_raw(own), _raw(parts))]
        if tail.size:
            tail[...] = _reduced((yield from self._gathered(tail)), reduction)

    def _send(self, call: Fingerprint, values: HostArray) -> Task:
        """It waits for the receiver at any size, so a small test finds a program's deadlock."""
        yield [self._comm.Issend(_raw(np.array(call, np.uint64)), call.peer)]
        for piece in _pieces(values):
            yield [self._comm.Isend(_raw(values[piece]), call.peer)]

    def _receive(self, call: Fingerprint, values: HostArray) -> Task:
        header = np.empty(len(call), np.uint64)
        yield [self._comm.Irecv(_raw(header), call.peer)]
        theirs = Fingerprint._make(header.tolist())
        if (theirs.dtype, theirs.length) != (call.dtype, call.length):
            raise self._disagreement(call, call.peer, theirs)
        for piece in _pieces(values):
            yield [self._comm.Irecv(_raw(values[piece]), call.peer)]
