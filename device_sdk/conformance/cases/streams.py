"""Streams and events: order, waits, time-outs and the failure of queued work."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from device_sdk.abi import C
from device_sdk.conformance.harness import executables, stall
from device_sdk.conformance.harness.context import Context
from device_sdk.conformance.harness.driver import Answer, Driver, RawDevice, status_name
from device_sdk.conformance.harness.registry import add_case, case_with, expect, expect_bytes
from device_sdk.conformance.harness.result import CaseUnsupported
from device_sdk.ops import CATALOGUE
from device_sdk.verify.subgraph import Subgraph

_SIZE = 4096
_ID = 0x1234_5678_9A00
_NEVER_FAILS = "no kernel fails after it has been queued"
Confirm = Callable[[], None]


@case_with("streams", Context.opened)
def in_order(context: Context, device: RawDevice) -> None:
    """Uploads and downloads take effect in the order in which they were queued."""
    memory = device.allocate_with(context.noise(_SIZE))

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


def _waits_its_turn(slot: str, context: Context) -> None:
    with context.opened() as device:
        source, target = (device.allocate_with(context.noise(_SIZE)) for _ in range(2))
        origin = (source, 0) if slot == "copy" else (7,)

        def scenario(confirm: Confirm) -> None:
            data = context.noise(_SIZE)
            device.upload(source, data)
            device.upload(target, ~data)
            device.call(slot, device.stream, target, 0, *origin, _SIZE)
            confirm()
            expected = data if slot == "copy" else np.full_like(data, 7)
            expect_bytes(device.read(target, _SIZE), expected, f"a {slot} behind an upload")

        stall.behind_uploads(device, scenario)


add_case("streams/copy_in_order", _waits_its_turn, "copy", says="An on-device copy waits its turn.")
add_case("streams/fill_in_order", _waits_its_turn, "fill", says="A fill waits its turn.")


def _complete_means_done(slot: str, context: Context) -> None:
    """Polls a stream or an event, and looks at a download as soon as it is said to be done."""
    with context.opened() as device:
        large_uploads, memory = stall.large_uploads(device), device.allocate(_SIZE)
        device.create_stream()
        for timeout_ns in (0, 0, 50_000, 50_000, 10**9):
            data, into = context.noise(_SIZE), np.zeros(_SIZE, np.uint8)
            for _ in range(2):  # a wait that gave up must not set the goal of the next
                large_uploads(2)
                device.is_done("wait_stream", device.stream)
            large_uploads(2)
            device.upload(memory, data)
            device.download(memory, into)
            awaited = device.record() if slot == "wait_event" else device.stream
            while not device.is_done(slot, awaited, timeout_ns):
                time.sleep(0.0002)
            expect_bytes(into.copy(), data, f"a download, after {slot} had returned DSDK_OK")
            expect(device.is_done(slot, awaited), f"{slot} timed out after it had succeeded")


for _kind, _says in (
    ("stream", "wait_stream succeeds only when the work is done, and mere queries get there."),
    ("event", "An event completes only after the work before it, and mere queries get there."),
):
    add_case(f"streams/{_kind}_completion", _complete_means_done, f"wait_{_kind}", says=_says)


@case_with("streams", Context.opened)
def timeouts(context: Context, device: RawDevice) -> None:
    """Waits give up at their time-out, and queries do not block."""
    device.create_stream()
    large_uploads = stall.large_uploads(device)
    for slot in ("wait_stream", "wait_event"):
        for timeout_ns in (0, 100_000):
            blocked = 0
            for count in (8, 32, 96):
                start = time.perf_counter()
                large_uploads(count)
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


@case_with("streams", Context.opened)
def order_after(context: Context, device: RawDevice) -> None:
    """A stream that is ordered after an event sees the work before that event."""
    memory = device.allocate_with(context.noise(_SIZE))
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


@case_with("streams", Context.opened)
def wait_covers_order_after(context: Context, device: RawDevice) -> None:
    """Waiting for a stream also waits for the events that it was ordered after."""
    data = context.noise(_SIZE)
    memory, second = device.allocate_with(data), device.create_stream()

    def scenario(confirm: Confirm) -> None:
        into = np.zeros(_SIZE, np.uint8)
        device.download(memory, into)
        device.order_after(second, device.record())
        confirm()
        device.wait(second)
        expect_bytes(into.copy(), data, "the other stream's download")

    stall.behind_uploads(device, scenario)


@case_with("streams", Context.opened)
def event_outlives_stream(context: Context, device: RawDevice) -> None:
    """An event stays complete and usable after its stream is destroyed, and others are made."""
    data = context.noise(_SIZE)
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


@case_with("streams", Context.opened)
def many(context: Context, device: RawDevice) -> None:
    """Sixteen streams and a thousand events exist at once."""
    streams = [device.create_stream() for _ in range(16)]
    data = context.noise(1000)
    memory = device.allocate(data.size)
    for position in range(data.size):
        stream = streams[position % 16]
        device.upload(memory, data[position : position + 1], position, stream)
        device.order_after(streams[(position + 1) % 16], event := device.record(stream))
    device.wait_event(event)
    expect_bytes(device.read(memory, data.size), data, "bytes from a relay of streams")


class Lookups:
    """Launches of a kernel, or a graph, that checks its own indices."""

    def __init__(self, device: RawDevice) -> None:
        self.device, driver = device, device.driver
        device.create_stream()
        ways: list[tuple[str, Any]] = [*driver.kernels()]
        if compiler := driver.extension("GRAPH"):
            ways += [("dsdk.gather", compiler), ("dsdk.take", compiler)]
        for name, table in ways:
            if name in ("dsdk.gather", "dsdk.take") and table.accepts & C.DSDK_ACCEPTS_BAD_INDICES:
                with contextlib.suppress(CaseUnsupported):
                    self._prepare(name.removeprefix("dsdk."), None if table is compiler else table)
                    return
        raise CaseUnsupported(_NEVER_FAILS)

    def _prepare(self, name: str, kernel: Any) -> None:
        op, device = CATALOGUE[name], self.device
        x, (good, bad) = np.arange(5, dtype=np.float32), np.array([[3], [5]], np.int32)
        graph = Subgraph.of_call(op, op.lower([x, good], {})[0], compiled=kernel is None)
        self._executable, self.good = executables.prepare(device, kernel, graph, [x, good])
        self.bad = executables.Operands(device, graph, [x, bad])
        self._workspace = self._executable.workspace()

    def queue(self, operands: executables.Operands, correlation_id: int) -> None:
        answer = self._executable.attempt(operands, self._workspace, None, correlation_id)
        if answer.status == C.DSDK_INDEX_ERROR:
            raise CaseUnsupported(_NEVER_FAILS)
        expect(answer.status == C.DSDK_OK, f"launch returned {status_name(answer.status)}")

    def fail(self, correlation_id: int) -> None:
        """Queues a bad index, and work behind it, which must hide nothing."""
        self.queue(self.bad, correlation_id)
        self.queue(self.good, correlation_id + 1)

    def wait(self, slot: str, what: Any) -> Answer:
        while True:
            answer = self.device.attempt(slot, what, 5_000_000)
            if answer.status != C.DSDK_TIMEOUT:
                return answer


def expect_failure(answer: Answer, correlation_id: int, what: str) -> None:
    expect(answer.status != C.DSDK_OK, f"{what} did not report the failure of a bad index")
    found = status_name(answer.status)
    expect(answer.status == C.DSDK_INDEX_ERROR, f"{what} gave {found}, not DSDK_INDEX_ERROR")
    expect(
        answer.correlation_id == correlation_id,
        f"{what} gave the wrong correlation id: {answer.correlation_id}, not {correlation_id}",
    )


@case_with("streams", Context.opened)
def failure_sticks(context: Context, device: RawDevice) -> None:
    """wait_stream reports a queued failure once, with its id, and the stream works again."""
    lookups = Lookups(device)
    lookups.fail(_ID)
    expect_failure(lookups.wait("wait_stream", device.stream), _ID, "wait_stream")
    device.wait()
    device.wait_event(device.record())
    data = context.noise(_SIZE)
    expect_bytes(device.read(device.allocate_with(data), _SIZE), data, "a round trip after it")


@case_with("streams", Context.opened)
def failure_passes_through_events(context: Context, device: RawDevice) -> None:
    """An event reports the failure before it every time, clears nothing, and passes it on."""
    lookups = Lookups(device)
    other = device.create_stream()
    lookups.fail(_ID)
    device.order_after(other, event := device.record())
    waits = {
        "wait_event": lookups.wait("wait_event", event),
        "a second wait_event": lookups.wait("wait_event", event),
        "a stream that was ordered after the event": lookups.wait("wait_stream", other),
        "wait_stream, after wait_event": lookups.wait("wait_stream", device.stream),
    }
    for what, answer in waits.items():
        expect_failure(answer, _ID, what)


@case_with("streams", Context.driver)
def failures_are_listed(context: Context, driver: Driver) -> None:
    """next_failure reports every failure once and in order, and the work behind them has run."""
    if not (driver.streams and driver.streams.next_failure):
        raise CaseUnsupported("the plugin has no next_failure")
    lookups = Lookups(device := driver.open())
    failed = range(_ID, _ID + 200, 2)
    for correlation_id in failed:
        lookups.fail(correlation_id)
    lookups.wait("wait_stream", device.stream)
    for correlation_id in failed:
        answer = device.attempt("next_failure")
        expect_failure(answer, correlation_id, "next_failure")
    device.call("next_failure")
    expect(lookups.good.results()[0].tolist() == [3], "the work behind a failure did not run")
