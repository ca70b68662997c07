"""Streams and events: order, waits, time-outs and the failure of queued work."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from device_sdk import dtypes
from device_sdk._native import Array
from device_sdk.conformance import stall
from device_sdk.conformance.context import Context, case, expect, expect_bytes
from device_sdk.conformance.driver import MIB
from device_sdk.conformance.result import CaseFailed, CaseUnsupported
from device_sdk.errors import Error, OutOfRangeError
from device_sdk.ops import CATALOGUE
from device_sdk.runtime import planner, transfer
from device_sdk.runtime.device import Stream

AREAS = ("streams",)
_SIZE = 4096
Confirm = Callable[[], None]


@case("streams")
def in_order(context: Context) -> None:
    """Uploads and downloads take effect in the order in which they were queued."""
    with context.driver() as driver:
        device = driver.open()
        memory = device.holding(context.noise(_SIZE))

        def scenario(confirm: Confirm) -> None:
            versions = [context.noise(size) for size in (_SIZE, 8, _SIZE, 1, 100)]
            seen = [np.zeros_like(data) for data in versions]
            for data, into in zip(versions, seen, strict=True):
                device.upload(memory, data)
                device.download(memory, into)
            confirm()
            device.wait()
            for step, (data, into) in enumerate(zip(versions, seen, strict=True)):
                expect_bytes(into, data, f"download {step}, once wait_stream had returned")

        stall.behind_uploads(device, scenario)


def _memory_operation_in_order(context: Context, slot: str) -> None:
    with context.driver() as driver:
        device = driver.open()
        source, target = (device.holding(context.noise(_SIZE)) for _ in range(2))
        origin = (source, 0) if slot == "copy" else (7,)

        def scenario(confirm: Confirm) -> None:
            data = context.noise(_SIZE)
            device.upload(source, data)
            device.upload(target, ~data)
            arguments = (device.handle, device.stream, target, 0, *origin, _SIZE)
            driver.call(driver.memory, slot, *arguments)
            confirm()
            expected = data if slot == "copy" else np.full_like(data, 7)
            expect_bytes(device.read(target, _SIZE), expected, f"a {slot} behind an upload")

        stall.behind_uploads(device, scenario)


@case("streams")
def copy_in_order(context: Context) -> None:
    """An on-device copy waits its turn."""
    _memory_operation_in_order(context, "copy")


@case("streams")
def fill_in_order(context: Context) -> None:
    """A fill waits its turn."""
    _memory_operation_in_order(context, "fill")


def _complete_means_done(context: Context, slot: str) -> None:
    """Polls a stream or an event, and looks at a download as soon as it is said to be done."""
    with context.driver() as driver:
        device = driver.open()
        ballast = np.ones(device.fitting(16 * MIB), np.uint8)
        big, memory = device.allocate(ballast.size), device.allocate(_SIZE)
        device.create_stream()
        for timeout_ns in (0, 0, 50_000, 50_000, 10**9):
            data, into = context.noise(_SIZE), np.zeros(_SIZE, np.uint8)
            for _ in range(4):
                device.upload(big, ballast)
            device.upload(memory, data)
            device.download(memory, into)
            awaited = device.record() if slot == "wait_event" else device.stream
            while not device.is_done(slot, awaited, timeout_ns):
                time.sleep(0.0002)
            expect_bytes(into.copy(), data, f"a download, after {slot} had returned DSDK_OK")
            expect(device.is_done(slot, awaited), f"{slot} timed out after it had succeeded")


@case("streams")
def stream_completion(context: Context) -> None:
    """wait_stream succeeds only when the work is done, and mere queries get there."""
    _complete_means_done(context, "wait_stream")


@case("streams")
def event_completion(context: Context) -> None:
    """An event completes only after the work before it, and mere queries get there."""
    _complete_means_done(context, "wait_event")


@case("streams")
def timeouts(context: Context) -> None:
    """Waits give up at their time-out, and queries do not block."""
    with context.driver() as driver:
        device = driver.open()
        device.create_stream()
        ballast = np.ones(device.fitting(16 * MIB), np.uint8)
        memory = device.allocate(ballast.size)
        for slot in ("wait_stream", "wait_event"):
            for timeout_ns in (0, 100_000):
                blocked = 0
                for count in (8, 32, 96):
                    start = time.perf_counter()
                    for _ in range(count):
                        device.upload(memory, ballast)
                    awaited = device.record() if slot == "wait_event" else device.stream
                    queued = time.perf_counter()
                    done = device.is_done(slot, awaited, timeout_ns)
                    blocked += time.perf_counter() - queued > max(queued - start, 0.002)
                    device.wait()
                    if not done:
                        break
                else:
                    expect(blocked < 3, f"{slot} ignored its time-out of {timeout_ns} ns")
                    raise CaseUnsupported(stall.NEVER_BUSY)


@case("streams")
def order_after(context: Context) -> None:
    """A stream that is ordered after an event sees the work before that event."""
    with context.driver() as driver:
        device = driver.open()
        memory = device.holding(context.noise(_SIZE))
        second, third = device.create_stream(), device.create_stream()

        def scenario(confirm: Confirm) -> None:
            data, into = context.noise(_SIZE), np.zeros(_SIZE, np.uint8)
            device.upload(memory, data)
            # Through a stream that has no work of its own, and by events that are gone at once.
            for earlier, later in ((device.stream, second), (second, third)):
                event = device.record(earlier)
                device.order_after(later, event)
                device.destroy_event(event)
            device.download(memory, into, stream=third)
            confirm()
            device.wait(third)
            expect_bytes(into.copy(), data, "a download that was ordered after an upload")

        stall.behind_uploads(device, scenario)


@case("streams")
def wait_covers_order_after(context: Context) -> None:
    """Waiting for a stream also waits for the events that it was ordered after."""
    with context.driver() as driver:
        device = driver.open()
        data = context.noise(_SIZE)
        memory, second = device.holding(data), device.create_stream()

        def scenario(confirm: Confirm) -> None:
            into = np.zeros(_SIZE, np.uint8)
            device.download(memory, into)
            device.order_after(second, device.record())
            confirm()
            device.wait(second)
            expect_bytes(into.copy(), data, "the other stream's download")

        stall.behind_uploads(device, scenario)


@case("streams")
def event_outlives_stream(context: Context) -> None:
    """An event stays complete and usable after its stream is destroyed, and others are made."""
    with context.driver() as driver:
        device, data = driver.open(), context.noise(_SIZE)
        memory, stream = device.allocate(_SIZE), device.create_stream()
        events = [device.record(stream)]
        for _ in range(20):
            device.upload(memory, data, stream=stream)
        events.append(device.record(stream))
        device.wait(stream)
        device.destroy_stream(stream)
        for later in [device.create_stream() for _ in range(3)]:
            for event in events:
                expect(device.is_done("wait_event", event), "the event is no longer complete")
                device.order_after(later, event)
            expect_bytes(device.read(memory, _SIZE, stream=later), data, "after the old event")


@case("streams")
def many(context: Context) -> None:
    """Sixteen streams and a thousand events exist at once."""
    with context.driver() as driver:
        device = driver.open()
        streams = [device.create_stream() for _ in range(16)]
        data = context.noise(1000)
        memory = device.allocate(data.size)
        for position in range(data.size):
            stream = streams[position % 16]
            device.upload(memory, data[position : position + 1], position, stream)
            device.order_after(streams[(position + 1) % 16], event := device.record(stream))
        device.wait_event(event)
        expect_bytes(device.read(memory, data.size), data, "bytes from a relay of streams")


@contextmanager
def _failing_stream(context: Context) -> Iterator[tuple[Stream, str]]:
    """A stream on which a kernel with a bad index is queued, and the name of that launch."""
    device = context.device
    stream = device.create_stream()
    with stream:
        x = transfer.from_host(Array, device, np.ones(5, np.float32))
        indices = transfer.from_host(Array, device, np.array([5], dtypes.int32))
        for name in ("gather", "take"):
            plan = planner.plan(CATALOGUE[name], device, (x, indices), (), {})
            if plan.route not in ("kernel", "graph"):
                continue

            def queue() -> None:
                plan.program.run(device, x, indices)  # noqa: B023
                transfer.write(x, np.ones(5, np.float32))  # work behind it hides nothing

            try:
                stall.behind_copies(context, stream, queue, attempts=1)
            except OutOfRangeError:
                continue  # found by the host, or by launch itself
            yield stream, next(step.name for step in plan.steps if name in step.name)
            return
    raise CaseUnsupported("no kernel fails after it has been queued")


def _expect_failure(wait: Callable[[], object], op: str, what: str) -> None:
    try:
        wait()
    except OutOfRangeError as error:
        expect(f": {op}, queued" in str(error), f"{what} gave the wrong correlation id: {error}")
    except Error as error:
        raise CaseFailed(f"{what} did not report DSDK_INDEX_ERROR: {error}") from None
    else:
        raise CaseFailed(f"{what} did not report the failure of {op}")


@case("streams")
def failure_sticks(context: Context) -> None:
    """wait_stream reports a queued failure once, with its id, and the stream works again."""
    with _failing_stream(context) as (stream, op):
        _expect_failure(stream.synchronize, op, "wait_stream")
        stream.synchronize()
        stream.record().synchronize()
        data = context.noise(_SIZE)
        after = transfer.read(transfer.from_host(Array, stream.device, data))
        expect_bytes(after, data, "a round trip after the failure")


@case("streams")
def failure_passes_through_events(context: Context) -> None:
    """An event reports the failure before it every time, clears nothing, and passes it on."""
    other = context.device.create_stream()
    with _failing_stream(context) as (stream, op):
        event = stream.record()
        other.wait(event)
        _expect_failure(event.synchronize, op, "wait_event")
        _expect_failure(event.synchronize, op, "a second wait_event")
        _expect_failure(other.synchronize, op, "a stream that was ordered after the event")
        _expect_failure(stream.synchronize, op, "wait_stream, after wait_event")
