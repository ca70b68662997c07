"""What queued work may have to report once it has finished.

OpenCL has no way for a kernel to fail, so kernels write a bad index into a small buffer, which is
read back. A command that the driver fails says so in its own event, and need not affect the next.
"""

import struct
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from device_sdk import DeviceError, DeviceLostError, Error, OutOfMemoryError, OutOfRangeError
from device_sdk.plugin import QueuedError

FAULT = struct.Struct("=I4xqq")  # as in indices.cl
FAULT_COUNT = 64  # in a stream's buffer: one for each launch that checks indices
FAULTS_SIZE = FAULT_COUNT * FAULT.size

_PAGE = 32 * FAULTS_SIZE
_NO_MEMORY = (cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, cl.status_code.OUT_OF_HOST_MEMORY)
_INHERITED = cl.status_code.EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST


def error_of_call(error: cl.Error) -> Error:
    """What a call that allocates or queues has raised, as an error that the host acts on."""
    exhausted = error.code in (*_NO_MEMORY, cl.status_code.OUT_OF_RESOURCES)
    return (OutOfMemoryError if exhausted else DeviceError)(str(error))


def error_of_command(status: int) -> Error:
    """Of the failures of queued work, a context only outlives a lack of memory."""
    message = f"queued work failed with the OpenCL error {status}"
    if status in _NO_MEMORY:
        return OutOfMemoryError(f"{message}: the driver found no memory for it")
    if status == _INHERITED:
        return DeviceError(f"{message}: it came after work that failed")
    return DeviceLostError(message)


@dataclass(eq=False)
class CommandReport:
    """A run of one stream's commands, each with its correlation id."""

    event: cl.Event  # the last of them
    commands: list[tuple[cl.Event, int]]

    @cached_property
    def failures(self) -> list[QueuedError]:
        """Ask only once `event` has finished."""
        return [
            QueuedError(error_of_command(status), correlation_id)
            for event, correlation_id in self.commands
            if (status := int(event.command_execution_status)) < 0
        ]


@dataclass(eq=False)
class IndexReport:
    """One read of a stream's fault buffer, and the correlation id of each fault's launch."""

    event: cl.Event
    contents: NDArray[np.uint8]
    launches: list[int]

    @cached_property
    def failures(self) -> list[QueuedError]:
        """Ask only once `event` has finished."""
        if (status := int(self.event.command_execution_status)) < 0:
            return [QueuedError(error_of_command(status), launch) for launch in self.launches]
        faults = zip(self.launches, FAULT.iter_unpack(self.contents.data), strict=False)
        return [
            QueuedError(
                OutOfRangeError(f"index {index} is out of range for an axis of {extent}"), launch
            )
            for launch, (claimed, index, extent) in faults
            if claimed
        ]


Report = CommandReport | IndexReport


class FaultSlots:
    """Pinned memory to read fault buffers into: a GPU's driver blocks to read into any other."""

    def __init__(self, allocate_pinned: Callable[[int], memoryview]) -> None:
        self._allocate_pinned = allocate_pinned
        self._free: list[memoryview] = []
        self._grow()

    def take(self) -> NDArray[np.uint8]:
        """Zeros, which return to the pool when neither a report nor a transfer refers to them."""
        if not self._free:
            self._grow()
        slot = self._free.pop()
        contents = np.frombuffer(slot, np.uint8)
        contents.fill(0)
        weakref.finalize(contents, self._free.append, slot)
        return contents

    def _grow(self) -> None:
        page = self._allocate_pinned(_PAGE)
        self._free += [page[at : at + FAULTS_SIZE] for at in range(0, _PAGE, FAULTS_SIZE)]
