"""Streams and events over long histories: deep queues, reused objects and counters that wrap."""

import contextlib
import itertools
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from device_sdk.abi import C, ffi
from device_sdk.conformance.cases.streams import Lookups, expect_failure
from device_sdk.conformance.harness import executables, stall
from device_sdk.conformance.harness.context import Context
from device_sdk.conformance.harness.driver import RawDevice, pointer
from device_sdk.conformance.harness.registry import add_case, case_with, expect, expect_bytes
from device_sdk.conformance.harness.result import CaseUnsupported
from device_sdk.conformance.harness.traffic import Traffic, noise
from device_sdk.dtypes import HostArray

_ID = 0xFEDC_BA98_7654_3200


def _stall_for(device: RawDevice) -> Callable[[int, Any], None]:
    """What queues a number of large uploads on any stream."""
    device.create_stream()  # or the case is unsupported
    return stall.large_uploads(device)


@case_with("streams", Context.opened)
def deep_queue(context: Context, device: RawDevice) -> None:
    """Thousands of transfers wait behind a stall, and all take effect in order."""
    queue_stall, size = _stall_for(device), 4500
    traffic = Traffic(device, context.entropy(), [4 * size, 70_001, 200_000])
    for count, longest in ((40, 2**17), (300, 2**12)):
        queue_stall(10, device.stream)
        for _ in range(count):
            traffic.queue_any(longest)
        traffic.settle()
    data, seen = (
        device.driver.keep(x) for x in (context.noise(4 * size), np.zeros(4 * size, np.uint8))
    )
    upload = device.direct("upload")
    download = device.direct("download")
    memory = traffic.memories[0]
    source, target = (ffi.cast("char *", pointer(x)) for x in (data, seen))
    queue_stall(24, device.stream)
    for offset in range(0, data.size, 4):
        upload(device.stream, memory, offset % 4096, source + offset, 4)
        download(device.stream, target + offset, memory, offset % 4096, 4)
    device.wait()
    expect_bytes(seen, data, f"{size} small uploads, each followed by its download")


@case_with("streams", Context.opened)
def large_in_order(context: Context, device: RawDevice) -> None:
    """A transfer of any size waits for earlier work that reads or writes its bytes."""
    queue_stall = _stall_for(device)
    for size in (device.usable_size(n + 4096) for n in (2**16, 2**20, 2**23, 2**25)):
        old, new = (noise(np.random.default_rng([context.seed, size, n]), size) for n in (0, 1))
        memory, source = device.allocate(size), device.allocate_with(new)
        writes: dict[str, tuple[HostArray, Callable[[], object]]] = {
            "upload": (new, partial(device.upload, memory, new)),
            "copy": (new, partial(device.call, "copy", device.stream, memory, 0, source, 0, size)),
            "fill": (new * 0, partial(device.call, "fill", device.stream, memory, 0, 0, size)),
        }
        for kind, (written, write) in writes.items():
            # Small transfers around it, which may take another route than it does.
            before, after = np.zeros((2, 64), np.uint8), np.zeros(size, np.uint8)
            device.upload(memory, old)
            device.wait()
            queue_stall(2, device.stream)
            for _ in range(4096 * 1024 // size + 1):
                device.download(memory, after)
            device.download(memory, before[0], size - 64)
            device.upload(memory, old[:64])
            device.download(memory, before[1])
            with contextlib.suppress(CaseUnsupported):
                write()
                device.upload(memory, old[-64:], size - 64)
                device.download(memory, after)
                device.wait()
                what = f"the {kind} of {size} bytes"
                expect_bytes(
                    before.ravel(), np.r_[old[-64:], old[:64]], f"a download before {what}"
                )
                expect_bytes(after, np.r_[written[:-64], old[-64:]], f"a download after {what}")
            device.wait()
        for each in (memory, source):
            device.deallocate(each)


@case_with("streams", Context.opened)
def relay(context: Context, device: RawDevice) -> None:
    """Work that is handed from stream to stream by events takes effect in that order."""
    queue_stall = _stall_for(device)
    streams = [device.stream, *(device.create_stream() for _ in range(9))]
    traffic = Traffic(device, context.entropy(), [3000, 3000])
    rng = traffic.rng
    for width in (2, 3, 3, 4, 10, 10):
        for step in range(24):
            queue_stall(2 * (step % 12 == 0), traffic.stream)
            for _ in range(rng.integers(3)):
                traffic.queue_any(2000)
            event = device.record(traffic.stream)
            traffic.stream = following = streams[rng.integers(width)]
            idle = [device.record(streams[i]) for i in rng.integers(width, size=rng.integers(3))]
            for position in rng.permutation(1 + len(idle)):  # the one that matters is any of them
                device.order_after(following, (event, *idle)[position])
            for each in (event, *idle)[: rng.integers(4)]:
                device.destroy_event(each)
        device.wait_event(device.record(traffic.stream))
        traffic.verify()
    traffic.check_all()


@case_with("streams", Context.opened)
def order_passes_on(context: Context, device: RawDevice) -> None:
    """An event covers what its stream was ordered after, whatever that stream did just before."""
    queue_stall, memory = _stall_for(device), device.allocate_with(context.noise(128))
    middle, last, scrap = device.create_stream(), device.create_stream(), context.noise(64)
    earlier: list[Callable[[Any], object]] = [
        device.record,
        device.wait,
        lambda stream: device.upload(memory, scrap, 64, stream),
        lambda stream: device.order_after(stream, device.record()),
    ]
    for number, steps in enumerate(itertools.permutations(earlier, 2)):
        data, seen = context.noise(64), np.zeros(64, np.uint8)
        for step, stream in itertools.product(steps, (middle, last)):
            step(stream)
        queue_stall(3, device.stream)
        device.upload(memory, data)
        device.order_after(middle, device.record())
        device.order_after(last, device.record(middle))
        device.download(memory, seen, stream=last)
        device.wait_event(device.record(last)) if number % 2 else device.wait(last)
        expect_bytes(seen.copy(), data, "a download that two events put after an upload")
        for stream in (device.stream, middle, last):
            device.wait(stream)


@case_with("streams", Context.opened)
def fan_in_and_out(context: Context, device: RawDevice) -> None:
    """One event holds back many streams, and one stream waits for each of many events."""
    queue_stall = _stall_for(device)
    streams = [device.create_stream() for _ in range(15)]
    memory = device.allocate_with(context.noise(16 * 64))
    for slow in (0, 7, 14):
        data, seen = context.noise(16 * 64), np.zeros((16, 16 * 64), np.uint8)
        events = []
        for number, stream in enumerate(streams):
            queue_stall(4 * (number == slow), stream)
            device.upload(memory, data[64 * number :][: 64 << (number == 14)], 64 * number, stream)
            events.append(device.record(stream))
        for event in events:
            device.order_after(device.stream, event)
        device.download(memory, seen[15])
        joined = device.record()
        for stream, into in zip(streams, seen, strict=False):
            device.order_after(stream, joined)
            device.download(memory, into, stream=stream)
        for stream in (device.stream, *streams):
            device.wait(stream)
        expect_bytes(seen.ravel(), np.tile(data, 16), "what 16 streams read after 15 had written")


def _worn(count: int, context: Context) -> None:
    """After a great many transfers and events, old events stay complete and new ones are not."""
    with context.opened() as device:
        queue_stall, other = _stall_for(device), device.create_stream()
        record = device.direct("record_event")
        upload = device.direct("upload")
        made = ffi.new("dsdk_event **")
        memory = device.allocate(64)
        old = device.record()
        byte = device.driver.keep(np.zeros(1, np.uint8))
        for number in range(1, count + 1):
            upload(device.stream, memory, 0, pointer(byte), 1)
            record(device.stream, made)
            device.invoke("destroy_event", made[0], table=device.driver.streams)
            if number % 128 == 0:
                device.wait()
            # A stall across each point at which a counter of tickets or events may wrap.
            if number > 64 and (number + 16).bit_count() == 1:
                device.wait()
                expect(device.is_done("wait_event", old), f"an event is undone by {number} more")
                data, seen = context.noise(32), np.zeros((3, 32), np.uint8)
                queue_stall(2, device.stream)
                events = []
                for position in range(32):
                    device.upload(memory, data[position : position + 1], 1 + position)
                    events.append(device.record())
                device.download(memory, seen[0], 1)
                device.order_after(other, events[-1])
                device.download(memory, seen[1], 1, other)
                device.wait_event(
                    device.record() if number.bit_length() % 2 else device.record(other)
                )
                what = f"a download after {number} transfers and events"
                expect_bytes(seen[1 - number.bit_length() % 2].copy(), data, what)
                device.wait(other)
                device.wait()
                expect_bytes(seen[:2].ravel(), np.tile(data, 2), what)
                for event in events:
                    device.destroy_event(event)
        device.wait()
        expect(device.is_done("wait_event", old), f"an event is undone by {count} more")


add_case("streams/worn", _worn, 4200)
add_case("streams/worn_out", _worn, 66_000, quick=False)


@case_with("streams", Context.opened)
def pending_events(context: Context, device: RawDevice) -> None:
    """An event stands for its own point, whatever other events are made or destroyed meanwhile."""
    queue_stall, idle = _stall_for(device), device.create_stream()
    memory = device.allocate(64)
    for others in (1, 70, 1100):
        data, seen = context.noise(64), np.zeros(64, np.uint8)
        queue_stall(2, device.stream)
        device.destroy_event(device.record())  # its completion must not pass to its successor
        queue_stall(3 + others // 100, device.stream)
        device.upload(memory, data)
        device.download(memory, seen)
        event = device.record()
        made = ffi.new("dsdk_event **")
        record = device.direct("record_event")
        later = []
        for _ in range(others):
            record(idle, made)
            later.append(made[0])
        device.wait_event(event)
        expect_bytes(seen.copy(), data, f"a download before an event, with {others} newer events")
        for each in later:
            device.invoke("destroy_event", each)
        device.wait()
        device.wait(idle)


@case_with("streams", Context.opened)
def stream_turnover(context: Context, device: RawDevice) -> None:
    """A new stream starts afresh, however many have been destroyed before it."""
    queue_stall, memory, old = _stall_for(device), device.allocate(64), []
    for number in range(270):
        stream, data = device.create_stream(), context.noise(64)
        queue_stall(number % 64 == 1, stream)
        device.upload(memory, data, stream=stream)
        old.append(device.record(stream))
        if number % 2:
            device.order_after(device.stream, old[-1])
        expect_bytes(
            device.read(memory, 64, stream=None if number % 2 else stream), data, f"stream {number}"
        )
        device.wait(stream)
        device.destroy_stream(stream)
        expect(device.is_done("wait_event", old[number // 2]), "an old event is no longer complete")


@case_with("streams", Context.opened)
def long_timeouts(context: Context, device: RawDevice) -> None:
    """A wait with a long time-out lasts until the work is done."""
    queue_stall, memory = _stall_for(device), device.allocate(64)
    for timeout_ns in (2**60, 2**35 + 1000, 1000 * 2**32 + 1000, 20 * 10**9 - 1):
        for slot in ("wait_stream", "wait_event"):
            data, seen = context.noise(64), np.zeros(64, np.uint8)
            queue_stall(2, device.stream)
            device.upload(memory, data)
            device.download(memory, seen)
            start = time.monotonic()
            done = device.is_done(
                slot, device.record() if slot == "wait_event" else device.stream, timeout_ns
            )
            expect(
                done or time.monotonic() - start > 10, f"{slot} gave up early on {timeout_ns} ns"
            )
            if done:
                expect_bytes(seen.copy(), data, f"a download, after {slot} for {timeout_ns} ns")
            device.wait()


@case_with("streams", Context.opened)
def after_a_refusal(context: Context, device: RawDevice) -> None:
    """A call that failed at once leaves no error behind for a later launch or wait."""
    lookups = Lookups(device)
    for number in range(3):
        device.attempt("allocate", 2**56, ffi.new("dsdk_memory *"))
        lookups.queue(lookups.good, _ID + number)
        device.wait()


@case_with("streams", Context.opened)
def failure_histories(context: Context, device: RawDevice) -> None:
    """A stream reports its first failure each time, and no other stream or event reports it."""
    lookups, first = Lookups(device), device.stream
    bystander, queue_stall = device.create_stream(), _stall_for(device)
    for number, behind in enumerate((0, 1, 300, 0, 20, 0)):
        device.stream, own = (device.create_stream() if number % 2 else first), _ID + 1000 * number
        before = device.record()
        lookups.queue(lookups.good, own - 1)
        lookups.fail(own)
        failed = device.record()
        for step in range(behind):
            lookups.queue(lookups.bad if step == behind - 1 else lookups.good, own + 2 + step)
        queue_stall(6 * (number < 2), device.stream)
        expect_failure(lookups.wait("wait_event", failed), own, "wait_event")
        lookups.wait("wait_event", before).require("a wait for an event before the failure")
        lookups.wait("wait_stream", bystander).require("a wait for another stream")
        while (
            answer := device.attempt("wait_stream", device.stream, 50_000 * (number % 2))
        ).status == C.DSDK_TIMEOUT:
            time.sleep(0.0002)  # a wait that gives up must leave the failure where it is
        expect_failure(answer, own, "wait_stream")
        expect_failure(lookups.wait("wait_event", failed), own, "wait_event, after wait_stream")
        device.order_after(bystander, failed)
        expect_failure(
            lookups.wait("wait_stream", bystander), own, "a stream ordered after it late"
        )
        device.destroy_event(failed)
        lookups.queue(lookups.good, own + 999)
        device.wait_event(device.record())
        device.wait()
        if number % 2:
            device.destroy_stream(device.stream)
    device.stream = first


def _launches(count: int, context: Context) -> None:
    """An executable is still right after a great many launches."""
    with context.opened() as device:
        calls = [*executables.simple_calls(device, context.entropy(), kernels=3, graphs=1)]
        if not calls:
            raise CaseUnsupported("the plugin runs no small float32 call")
        for executable, operands in calls:
            expected, workspace = executable.run(operands), executable.workspace()
            outputs = [(x.handle, x.image) for x in operands.outputs]
            with executable.launcher(operands, workspace) as launch:
                for number in range(2, count + 2):
                    is_checked = any((number + step).bit_count() == 1 for step in (-2, -1, 0, 1))
                    for handle, image in outputs * is_checked:
                        device.upload(handle, image)
                    launch()
                    if is_checked or number % 256 == 0:
                        device.wait()
                    for seen, wanted in zip(
                        operands.results() if is_checked else (), expected, strict=False
                    ):
                        same = np.allclose(seen, wanted, 1e-4, 1e-4, equal_nan=True)
                        expect(
                            same,
                            f"launch {number} of {executable.graph.nodes[0]} has another result",
                        )
            device.wait()


add_case("streams/countless_launches", _launches, 2**16 + 2, quick=False)
