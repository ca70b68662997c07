"""Collectives without the plugin's help: download, gloo, upload.

Gloo only moves bytes between pairs of ranks, so every dtype takes one path, every rank gets the
same bits, and an error can name the other rank.
"""

import contextlib
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from device_sdk.host import DeviceError, HostArray, transfer
from device_sdk.host.collectives import Collective, Kind, reduced

Transfers = Sequence[tuple[int, HostArray]]  # each with the other rank
_DATA, _NEVER_SENT = 0, 1  # tags


def create_gloo(store: Any, rank: int, size: int, timeout: float, address: str | None) -> Any:
    """It listens on `address`, or else where PyTorch's own would."""
    limit = timedelta(seconds=timeout)
    if address is None:
        return dist.ProcessGroupGloo(store, rank, size, timeout=limit)
    options = dist.ProcessGroupGloo._Options()
    link = dist.ProcessGroupGloo.create_device(hostname=address)
    for name, value in {"_timeout": limit, "_threads": 2, "_devices": [link]}.items():
        setattr(options, name, value)
    return dist.ProcessGroupGloo(store, rank, size, options)


def _bytes(values: HostArray) -> Any:
    return torch.from_numpy(values.view(np.uint8))


class Staging:
    """Runs one call at a time, and waits for it. `names` are the ranks' numbers in the job."""

    def __init__(self, gloo: Any, names: Sequence[int]) -> None:
        self._gloo, self._names = gloo, names
        self._rank, self._size = gloo.rank(), gloo.size()
        self._others = [rank for rank in range(self._size) if rank != self._rank]

    def abort(self) -> None:
        """Gloo has no abort, but one wait that times out closes all its connections."""
        for peer in self._others:
            with contextlib.suppress(RuntimeError):
                nothing = _bytes(np.empty(1, np.uint8))
                self._gloo.recv([nothing], peer, _NEVER_SENT).wait(timedelta(milliseconds=1))

    def _exchange(self, sends: Transfers, receives: Transfers) -> None:
        works, peer = [], 0
        try:
            for start, transfers in ((self._gloo.recv, receives), (self._gloo.send, sends)):
                for peer, values in transfers:
                    if values.size:
                        works.append((peer, start([_bytes(values)], peer, _DATA)))
            for peer, work in works:  # noqa: B007 - the error names it
                work.wait()
        except RuntimeError as error:
            raise DeviceError(f"the link to rank {self._names[peer]} is lost: {error}") from None

    def _swap(self, sends: Sequence[HostArray], receives: Sequence[HostArray]) -> None:
        """One array to each rank, and one from each."""
        receives[self._rank][...] = sends[self._rank]
        self._exchange(*([(x, arrays[x]) for x in self._others] for arrays in (sends, receives)))

    def _agree(self, digest: int, group: Sequence[Collective]) -> None:
        """Gloo would end the process for a message that is too long, and take a short one."""
        ours, expected = np.zeros((2, self._size, 2), np.int64)
        ours[:, 0] = expected[:, 0] = digest
        for kind, src, dst, _, peer in group:
            if kind in (Kind.SEND, Kind.RECEIVE):
                table, array = (ours, src) if kind == Kind.SEND else (expected, dst)
                assert array is not None
                table[peer, 1] += array.size
        theirs = np.empty_like(ours)
        self._swap(list(ours), list(theirs))
        for rank, (call, count) in enumerate(theirs.tolist()):
            if call != expected[rank, 0]:
                raise DeviceError(f"rank {self._names[rank]} has made other calls")
            if count != expected[rank, 1]:
                raise DeviceError(
                    f"rank {self._names[rank]} sends {count} elements, and rank "
                    f"{self._names[self._rank]} expects {expected[rank, 1]}"
                )

    def _reduce_own(self, parts: Sequence[HostArray], reduction: int) -> HostArray:
        terms = np.empty((self._size, parts[self._rank].size), parts[self._rank].dtype)
        self._swap(parts, list(terms))
        return reduced(terms, reduction)

    def _collect(self, collective: Collective, src: HostArray, dst: HostArray) -> HostArray:
        kind, _, _, reduction, root = collective
        size = self._size
        if kind == Kind.REDUCE_SCATTER:
            return self._reduce_own(np.split(src, size), reduction)
        if kind == Kind.BROADCAST and self._rank == root:
            self._exchange([(rank, src) for rank in self._others], [])
            return src
        if kind == Kind.BROADCAST:
            self._exchange([], [(root, dst)])
        elif kind == Kind.ALL_GATHER:
            self._swap([src] * size, np.split(dst, size))
        elif kind == Kind.ALL_TO_ALL:
            self._swap(np.split(src, size), np.split(dst, size))
        else:
            parts = np.array_split(src, size)
            self._swap([self._reduce_own(parts, reduction)] * size, parts)
            return src
        return dst

    def run(self, digest: int, group: Sequence[Collective]) -> None:
        """`digest` is of all calls so far. Arrays are flat, and no collectives are a barrier."""
        self._agree(digest, group)
        sends, receives, results = [], [], []
        for each in group:
            src = np.empty(0) if each.src is None else transfer.read(each.src)
            dst = np.empty(0) if each.dst is None else np.empty(each.dst.size, each.dst.dtype)
            if each.kind == Kind.SEND:
                sends.append((each.peer, src))
            elif each.kind == Kind.RECEIVE:
                receives.append((each.peer, dst))
            else:
                dst = self._collect(each, src, dst)
            results.append(dst)
        self._exchange(sends, receives)
        for each, values in zip(group, results, strict=True):
            if each.dst is not None:
                transfer.write(each.dst, values)
