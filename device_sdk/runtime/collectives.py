"""A plugin's collectives extension. Starting ranks and carrying the unique id is the caller's."""

import struct
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import NamedTuple, Self

import numpy as np

from device_sdk import _native, dtypes
from device_sdk._native import Array, create_unique_id
from device_sdk.errors import DeviceError, InvalidArgumentError
from device_sdk.runtime.device import Device, _nanoseconds

__all__ = ["Collective", "Communicator", "Kind", "Reduction", "create_unique_id", "reduced"]


class Kind(IntEnum):
    ALL_REDUCE = 0
    REDUCE = 1
    BROADCAST = 2
    ALL_GATHER = 3
    REDUCE_SCATTER = 4
    ALL_TO_ALL = 5
    SEND = 6
    RECEIVE = 7


class Reduction(IntEnum):
    SUM = 0
    PRODUCT = 1
    MIN = 2
    MAX = 3


def reduced(parts: dtypes.HostArray, reduction: int) -> dtypes.HostArray:
    """Reduces the rows of a host array as a plugin would. Half types are rounded only once."""
    ufunc = (np.add, np.multiply, np.minimum, np.maximum)[reduction]
    wide = dtypes.convert(parts, dtypes.float32) if parts.dtype in dtypes.HALVES else parts
    with np.errstate(all="ignore"):
        return dtypes.convert(ufunc.reduce(wide, axis=0, dtype=wide.dtype), parts.dtype)


class Collective(NamedTuple):
    """One rank's side of a collective. A field that the kind does not use there is ignored."""

    kind: Kind
    src: Array | None
    dst: Array | None
    reduction: Reduction = Reduction.SUM
    peer: int = 0


class Communicator(_native.Communicator):
    """Constructing it joins the other ranks. UnsupportedError if the plugin cannot connect them.

    `job_ranks` are the numbers by which the plugin's errors should name the ranks. Between machines
    a plugin may need `address`, the IP address at which the others reach this rank, and `share`,
    which takes this rank's bytes and gives every rank's. `Rendezvous.join` supplies all of these.
    """

    def __new__(
        cls,
        device: Device,
        unique_id: bytes,
        rank: int,
        rank_count: int,
        *,
        timeout: float,
        machine_count: int = 1,
        job_ranks: Sequence[int] | None = None,
        address: str | None = None,
        share: Callable[[bytes], Sequence[bytes]] | None = None,
    ) -> Self:
        if not (2 <= rank_count < 2**32 and 0 <= rank < rank_count >= machine_count > 0):
            raise InvalidArgumentError(
                f"there is no rank {rank} of {rank_count} on {machine_count} machines: a "
                "communicator has at least two ranks, and one on each machine"
            )
        if job_ranks is not None and len(job_ranks) != rank_count:
            raise InvalidArgumentError(f"{rank_count} ranks cannot be {list(job_ranks)} in the job")
        raised: list[BaseException] = []

        def share_for_plugin(own: bytes) -> bytes | str:
            try:
                assert share is not None
                parts = share(own)
                if [len(part) for part in parts] != [len(own)] * rank_count:
                    raise DeviceError("the ranks' plugins have shared different numbers of bytes")
                return b"".join(parts)
            except BaseException as error:  # it cannot pass through the plugin
                raised.append(error)
                return str(error)

        place = rank, rank_count, machine_count, max(_nanoseconds(timeout), 1)
        names = None if job_ranks is None else struct.pack(f"{rank_count}I", *job_ranks)
        sharing = share_for_plugin if share else None
        try:
            return super().__new__(cls, device, unique_id, *place, names, address, sharing)
        except DeviceError:
            if raised:
                raise raised[0] from None
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is not None:
            self.abort()
        self.close()
