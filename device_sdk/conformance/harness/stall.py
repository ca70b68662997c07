"""Keeps a stream busy with ordinary work, so that what is queued behind it must wait its turn."""

import functools
import math
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np

from device_sdk._native import Array, Layout
from device_sdk.compiler import planner
from device_sdk.conformance.harness.context import Context
from device_sdk.conformance.harness.driver import MIB, RawDevice
from device_sdk.conformance.harness.result import CaseUnsupported
from device_sdk.errors import OutOfMemoryError
from device_sdk.ops import CATALOGUE
from device_sdk.runtime.device import Device, Stream

NEVER_BUSY = "the stream could not be stalled: its work is done by the time that it is queued"
#: How many large uploads each attempt queues.
UPLOADS = (8, 24, 64)


def large_uploads(device: RawDevice) -> Callable[..., None]:
    """Gets ready, and returns what queues a number of them on a stream, by default the first."""
    ballast = np.ones(device.usable_size(16 * MIB), np.uint8)
    memory = device.allocate(ballast.size)

    def queue(count: int, stream: Any = None) -> None:
        for _ in range(count):
            device.upload(memory, ballast, stream=stream)

    return queue


def behind_uploads(device: RawDevice, scenario: Callable[[Callable[[], None]], None]) -> None:
    """Runs `scenario(confirm)` behind large uploads on the device's first stream.

    The scenario calls `confirm` once it has queued its work. If an event query then shows that
    the uploads are already over, the attempt proves nothing, and is repeated behind more of them.
    """
    if not device.driver.streams:
        raise CaseUnsupported("the plugin has no streams")
    stall = large_uploads(device)
    for count in UPLOADS:
        stall(count)
        marker, confirmed = device.record(), []
        scenario(lambda: confirmed.append(not device.is_done("wait_event", marker)))  # noqa: B023
        device.wait()
        if all(confirmed):
            return
    raise CaseUnsupported(NEVER_BUSY)


@functools.cache
def _big_copy(device: Device) -> Callable[[], object] | None:
    layout = Layout(np.dtype(np.float32), (2 * MIB,))
    try:
        source, target = (Array._allocate(device, layout) for _ in range(2))
    except OutOfMemoryError:
        return None
    source._upload(np.ones(layout.shape, layout.dtype))
    device.synchronize()
    plan = planner.plan(CATALOGUE["copy"], device, [source], [target], {})
    return None if plan.fallbacks else functools.partial(plan.program.run, device, source, target)


def hold_back(device: Device, seconds: float) -> None:
    """Keeps the current stream busy for about that long, if there are streams."""
    if "streams" in device._plugin.features and (big := _big_copy(device)):
        for _ in range(min(math.ceil(seconds / _copy_seconds(device, big)), 48)):
            big()


@functools.cache
def _copy_seconds(device: Device, big: Callable[[], object]) -> float:
    def run() -> None:
        big()
        device.synchronize()

    return min(timeit.repeat(run, number=1, repeat=4))


def behind_copies(context: Context, stream: Stream, queue: Callable[[], object]) -> None:
    """Calls `queue` behind large copies, and again behind more if they were over too soon."""
    device = stream.device
    big = _big_copy(device) if "streams" in device._plugin.features else None
    for factor in (1, 3, 9):
        count = context.stall_copies * factor
        stream.synchronize()
        if big is None:
            queue()
            return
        for _ in range(count):
            big()
        marker = stream.record()
        queue()
        if not marker.query():
            context.stall_copies = min(count, 8)
            return
