"""The door for a vendor's communication library."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic

from device_sdk.dtypes import DType
from device_sdk.plugin._kernels import Memory, Operand
from device_sdk.plugin._streams import Submission
from device_sdk.runtime.collectives import Kind, Reduction

CollectiveKind = Kind


@dataclass(frozen=True, kw_only=True)
class Membership:
    """One rank's place among those that join a communicator. Each rank is a process."""

    rank: int
    rank_count: int  # at least 2
    machine_count: int  # over which the ranks are spread
    unique_id: bytes  # what `create_unique_id` returned on rank 0
    timeout: float  # seconds that joining, and each collective, may wait for another rank
    # Each of these may be None, on all ranks alike.
    job_ranks: tuple[int, ...] | None = None  # the number by which the user knows each rank
    address: str | None = None  # the IP address at which the other ranks reach this one
    #: While joining: takes this rank's bytes, as many on every rank, and gives those of all.
    share: Callable[[bytes], list[bytes]] | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class Collective(Generic[Memory]):
    """One rank's side of a collective. The header says how many parts each kind's operands have."""

    kind: CollectiveKind
    dtype: DType  # never complex
    count: int  # elements in one part; with 0 there are no operands
    reduction: Reduction
    peer: int  # the root, or the other end of a send or a receive
    src: Operand[Memory] | None  # dense; None where this rank has none
    dst: Operand[Memory] | None


class Communicator(ABC, Generic[Memory]):
    """Every rank queues the same collectives on it, in the same order.

    One that waits past the time-out fails as other work does, and so does every later one. It need
    not notice that ranks disagree. The host makes one `launch` at a time.
    """

    @abstractmethod
    def launch(self, group: Sequence[Collective[Memory]], on: Submission) -> None:
        """Runs or queues collectives that make progress together.

        To have them go through host memory, raise `UnsupportedError`. That may depend only on
        kind, dtype and reduction, and sends and receives are declined all or none.
        """

    @abstractmethod
    def abort(self) -> None:
        """Makes this rank's unfinished and later collectives fail soon. Any thread may call."""

    def close(self) -> None:
        """The last call. Its work has finished or failed. Do not wait for other ranks."""
