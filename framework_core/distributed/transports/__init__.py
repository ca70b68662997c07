"""What moves the bytes of a staged collective between the ranks of one group."""

from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

from device_sdk.host import HostArray


class Lane(IntEnum):
    """Messages from one rank to another keep their order within a lane."""

    MESSAGES = 0  # sends and receives
    COLLECTIVES = 1


class Request(NamedTuple):
    """A transfer that has been started."""

    is_done: Callable[[], bool]  # which makes progress, and raises if the transfer has failed
    peer: int | None = None  # the one rank that it waits for, if that is known


class Transport:
    """Arrays are dense bytes. They are flat, or have a row for each rank.

    A subclass needs only `send`, `receive` and `idle`.
    """

    rank: int
    size: int
    #: What it raises when a transfer fails.
    errors: tuple[type[Exception], ...]

    def send(self, data: HostArray, peer: int, lane: Lane, *, meets: bool = False) -> Request:
        """With `meets`, it should not finish before the receive has begun."""
        raise NotImplementedError

    def receive(self, data: HostArray, peer: int, lane: Lane) -> Request:
        raise NotImplementedError

    def idle(self, seconds: float) -> None:
        """Waits a little for progress, of which there has been none for so long."""
        raise NotImplementedError

    def _others(self) -> list[int]:
        return [(self.rank + step) % self.size for step in range(1, self.size)]

    def pairwise(self, row_for: Callable[[int], HostArray], rows: HostArray) -> list[Request]:
        """Gives each rank a row, and gets one from each. Every request has its peer."""
        rows[self.rank] = row_for(self.rank)
        receives = [self.receive(rows[peer], peer, Lane.COLLECTIVES) for peer in self._others()]
        return receives + [self.send(row_for(x), x, Lane.COLLECTIVES) for x in self._others()]

    def all_gather(self, part: HostArray, parts: HostArray) -> list[Request]:
        return self.pairwise(lambda peer: part, parts)

    def all_to_all(self, parts: HostArray, result: HostArray) -> list[Request]:
        return self.pairwise(parts.__getitem__, result)

    def broadcast(self, data: HostArray, root: int) -> list[Request]:
        if self.rank != root:
            return [self.receive(data, root, Lane.COLLECTIVES)]
        return [self.send(data, peer, Lane.COLLECTIVES) for peer in self._others()]
