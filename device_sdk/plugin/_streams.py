"""Streams and events, for a device that queues its work."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from device_sdk.errors import Error


class QueuedError(Error):
    """Raise this from a wait when queued work has failed, so that the host can name the op.

    `error` is what the call would have raised had it been synchronous, and `correlation_id` is
    that call's.
    """

    def __init__(self, error: BaseException, correlation_id: int) -> None:
        super().__init__(error, correlation_id)
        self.error = error
        self.correlation_id = correlation_id


@dataclass(slots=True)
class Submission:
    """Where a copy or a launch is to be queued."""

    stream: Any  # what `Device.create_stream` returned; None on a device without streams
    correlation_id: int  # the host's id for this call; see `QueuedError`


class Event(ABC):
    """A point in a stream. It is recorded once, and may outlive the stream."""

    @abstractmethod
    def wait(self, timeout: float) -> bool:
        """Whether the event completed within about `timeout` seconds; with 0 it is a query.

        A complete event raises the failure that stuck to its stream at that point, each time.
        """

    def close(self) -> None:  # noqa: B027 - optional
        """The last call. The event may be incomplete, with streams still ordered after it."""


class Stream(ABC):
    """Runs its work in order, and makes progress without a wait.

    The first failure of queued work sticks to the stream until `wait` reports it.
    """

    @abstractmethod
    def wait(self, timeout: float) -> bool:
        """Whether the work queued so far finished within about `timeout` seconds.

        If it did, raises the stream's failure and clears it.
        """

    @abstractmethod
    def record(self) -> Event:
        """An event that completes when the work queued so far has finished."""

    @abstractmethod
    def order_after(self, event: Any) -> None:
        """Makes later work start after `event`, of the same device, without blocking.

        The event's failure then sticks to this stream too.
        """

    def close(self) -> None:  # noqa: B027 - optional
        """The last call. The stream's work has finished, or the device is lost."""
