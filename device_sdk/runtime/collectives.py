"""A plugin's collectives extension. Starting ranks and carrying the unique id is the caller's."""

from enum import IntEnum
from typing import NamedTuple, Self

from device_sdk import _native
from device_sdk._native import Array, create_unique_id
from device_sdk.errors import InvalidArgumentError
from device_sdk.runtime.device import Device, _nanoseconds

__all__ = ["Collective", "Communicator", "Kind", "Reduction", "create_unique_id"]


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


class Collective(NamedTuple):
    """One rank's side of a collective. A field that the kind does not use there is ignored."""

    kind: Kind
    src: Array | None
    dst: Array | None
    reduction: Reduction = Reduction.SUM
    peer: int = 0


class Communicator(_native.Communicator):
    """Constructing it joins the other ranks. UnsupportedError if the plugin cannot connect them."""

    def __new__(
        cls,
        device: Device,
        unique_id: bytes,
        rank: int,
        rank_count: int,
        *,
        timeout: float,
        machine_count: int = 1,
    ) -> Self:
        if not (2 <= rank_count < 2**32 and 0 <= rank < rank_count >= machine_count > 0):
            raise InvalidArgumentError(
                f"there is no rank {rank} of {rank_count} on {machine_count} machines: a "
                "communicator has at least two ranks, and one on each machine"
            )
        place = rank, rank_count, machine_count
        return super().__new__(cls, device, unique_id, *place, max(_nanoseconds(timeout), 1))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is not None:
            self.abort()
        self.close()
