"""Keeps a stream busy with ordinary work, so that what is queued behind it must wait its turn."""

import functools
from collections.abc import Callable

import numpy as np

from device_sdk._native import Array, Layout, Program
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


def behind_uploads(device: RawDevice, scenario: Callable[[Callable[[], None]], None]) -> None:
    """Runs `scenario(confirm)` behind large uploads on the device's first stream.

    The scenario calls `confirm` once it has queued its work. If an event query then shows that
    the uploads are already over, the attempt proves nothing, and is repeated behind more of them.
    """
    if not device.driver.streams:
        raise CaseUnsupported("the plugin has no streams")
    ballast = np.ones(device.usable_size(16 * MIB), np.uint8)
    memory = device.allocate(ballast.size)
    for count in UPLOADS:
        for _ in range(count):
            device.upload(memory, ballast)
        marker, confirmed = device.record(), []
        scenario(lambda: confirmed.append(not device.is_done("wait_event", marker)))  # noqa: B023
        device.wait()
        if all(confirmed):
            return
    raise CaseUnsupported(NEVER_BUSY)


@functools.cache
def _big_copy(device: Device) -> tuple[Program, Array, Array] | None:
    layout = Layout(np.dtype(np.float32), (2 * MIB,))
    try:
        source, target = (Array._allocate(device, layout) for _ in range(2))
    except OutOfMemoryError:
        return None
    source._upload(np.ones(layout.shape, layout.dtype))
    device.synchronize()
    plan = planner.plan(CATALOGUE["copy"], device, [source], [target], {})
    return None if plan.fallbacks else (plan.program, source, target)


def behind_copies(
    context: Context, stream: Stream, queue: Callable[[], object], attempts: int = 3
) -> None:
    """Calls `queue` behind large copies, and again behind more if they were over too soon."""
    device = stream.device
    big = _big_copy(device) if "streams" in device._plugin.features else None
    for attempt in range(attempts):
        count = context.stall_copies * 3**attempt
        stream.synchronize()
        if big is None:
            queue()
            return
        for _ in range(count):
            big[0].run(device, *big[1:])
        marker = stream.record()
        queue()
        if not marker.query():
            context.stall_copies = min(count, 8)
            return
