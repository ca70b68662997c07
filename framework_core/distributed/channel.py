"""Collectives on host arrays, through a transport such as MPI.

That only moves bytes, in pieces, so every dtype and count takes one path. NumPy reduces them in
rank order, and every rank gets the same bits. Before any data moves, the ranks compare their calls.

Each operation is a generator that yields the requests that it must wait for, so several can make
progress together under one time-out.
"""

import math
import time
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from device_sdk.host import DeviceError, HostArray, dtypes
from device_sdk.host.collectives import Kind, Reduction, reduced
from framework_core.distributed.transports import Lane, Request, Transport

Task: TypeAlias = Generator[list[Request], None, Any]

PIECE_BYTES = 8 << 20
_SMALL_BYTES = 64 << 10  # up to which every rank gathers all the parts and reduces them itself

#: What ranks do together besides the kinds of the ABI.
BARRIER, EXIT, JOIN = range(len(Kind), len(Kind) + 3)
_OTHERS = {BARRIER: "barrier()", EXIT: "its exit", JOIN: "joining"}
_REDUCING = (Kind.ALL_REDUCE, Kind.REDUCE, Kind.REDUCE_SCATTER)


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
    return values.view(np.uint8)


def _pieces(values: HostArray, multiple: int = 1) -> Iterator[slice]:
    """Divides the last axis."""
    column = values.itemsize * math.prod(values.shape[:-1])
    step = max(PIECE_BYTES // column // multiple, 1) * multiple
    return (slice(start, start + step) for start in range(0, values.shape[-1], step))


#: Requests that were given up. MPI may still write to the buffers that they hold.
_abandoned: list[list[Request]] = []


def complete(tasks: Sequence[tuple["Channel", Task]], timeout: float, what: object) -> list[Any]:
    """Runs tasks together, for their results. It fails if none moves for `timeout` seconds."""
    if not tasks:
        return []
    results = {task: None for _, task in tasks}
    waiting: dict[Task, list[Request]] = {task: [] for task in results}
    transport, moved = tasks[0][0].transport, time.monotonic()
    try:
        while waiting:
            for requests in waiting.values():
                requests[:] = [each for each in requests if not each.is_done()]
            ready = [task for task, requests in waiting.items() if not requests]
            for task in ready:
                try:
                    waiting[task] = next(task)
                except StopIteration as end:
                    results[task] = end.value
                    del waiting[task]
            if ready:
                moved = time.monotonic()
            elif (idle := time.monotonic() - moved) <= timeout:
                transport.idle(idle)
            else:
                late = {n for own, task in tasks for n in own.awaited(waiting.get(task, ()))}
                names = ", ".join(f"rank {n}" for n in sorted(late)) or "another rank"
                raise DeviceError(f"{what} timed out: it waited {timeout:g} s for {names}")
    except transport.errors as error:
        raise DeviceError(f"{what} failed: {error}") from None
    finally:
        _abandoned.extend(waiting.values())
    return list(results.values())


class Channel:
    """The ranks of one transport. Arrays are dense, and flat or with a row for each rank."""

    def __init__(self, transport: Transport, names: Sequence[int]) -> None:
        self.transport, self._size, self._rank = transport, transport.size, transport.rank
        self._names = names  # each rank's number in the job, for messages

    def awaited(self, requests: Sequence[Request]) -> list[int]:
        return [self._names[each.peer] for each in requests if each.peer is not None]

    def agree(self, call: Fingerprint) -> Task:
        """It goes from rank to rank, so that a time-out can name those that are late."""
        own, calls = np.array(call, np.uint64), np.empty((self._size, len(call)), np.uint64)
        yield self.transport.pairwise(lambda peer: _raw(own), _raw(calls))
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
        parts: HostArray = complete([(self, self._gathered(values))], timeout, Fingerprint(JOIN))[0]
        return parts

    def _gathered(self, part: HostArray) -> Task:
        parts = np.empty((self._size, part.size), part.dtype)
        yield self.transport.all_gather(_raw(part), _raw(parts))
        return parts

    def _swapped(self, parts: HostArray) -> Task:
        result = np.empty(parts.shape, parts.dtype)
        yield self.transport.all_to_all(_raw(np.ascontiguousarray(parts)), _raw(result))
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
                    yield self.transport.broadcast(_raw(values[piece]), call.peer)
            case Kind.ALL_GATHER:
                result = np.empty(stacked, values.dtype)
                for piece in _pieces(result):
                    result[:, piece] = yield from self._gathered(values[piece])
            case Kind.REDUCE_SCATTER:
                result, parts = np.empty(call.length, values.dtype), values.reshape(stacked)
                for piece in _pieces(parts):
                    terms = yield from self._swapped(parts[:, piece])
                    result[piece] = reduced(terms, call.reduction)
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
            own = reduced((yield from self._swapped(parts)), reduction)
            yield self.transport.all_gather(_raw(own), _raw(parts))
        if tail.size:
            tail[...] = reduced((yield from self._gathered(tail)), reduction)

    def _send(self, call: Fingerprint, values: HostArray) -> Task:
        """If it can, it waits for the receiver at any size, so a small test finds a deadlock."""
        header = _raw(np.array(call, np.uint64))
        yield [self.transport.send(header, call.peer, Lane.MESSAGES, meets=True)]
        for piece in _pieces(values):
            yield [self.transport.send(_raw(values[piece]), call.peer, Lane.MESSAGES)]

    def _receive(self, call: Fingerprint, values: HostArray) -> Task:
        header = np.empty(len(call), np.uint64)
        yield [self.transport.receive(_raw(header), call.peer, Lane.MESSAGES)]
        theirs = Fingerprint._make(header.tolist())
        if (theirs.dtype, theirs.length) != (call.dtype, call.length):
            raise self._disagreement(call, call.peer, theirs)
        for piece in _pieces(values):
            yield [self.transport.receive(_raw(values[piece]), call.peer, Lane.MESSAGES)]
