"""Memory in real sizes and over long histories, against a model of its bytes on the host."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from device_sdk.abi import C, ffi
from device_sdk.conformance.harness import leaks, stall
from device_sdk.conformance.harness.context import Context
from device_sdk.conformance.harness.driver import MIB, Driver, RawDevice, pointer, status_name
from device_sdk.conformance.harness.registry import add_case, case_with, expect, expect_bytes
from device_sdk.conformance.harness.result import CaseFailed, CaseUnsupported
from device_sdk.conformance.harness.traffic import Traffic, noise


def _lengths(rng: np.random.Generator, powers: Sequence[int], limit: int) -> Iterator[int]:
    """Whole chunks of any usual size, and such with a tail."""
    for power in powers:
        for length in (1 << power, (3 << power - 1) + int(rng.integers(1 << power - 2)) | 1):
            yield min(length, limit)


def _transfers(powers: Sequence[int], context: Context) -> None:
    """Large uploads, downloads, copies and fills reach all of their range, and nothing else."""
    with context.opened() as device:
        size = device.usable_size((7 << max(powers) - 2) + MIB)
        traffic = Traffic(device, context.entropy(), [size, size])
        for length in _lengths(traffic.rng, powers, size - 1000):
            for kind in traffic.kinds:
                for is_aligned in (True, False) if length < 4 * MIB else (length % 2 == 0,):
                    traffic.queue(kind, length, is_aligned=is_aligned, checked=True)
                    traffic.settle()
        traffic.check_all()


add_case("memory/large_transfers", _transfers, (13, 15, 16, 17, 18, 20, 22, 24))
add_case("memory/larger_transfers", _transfers, (14, 19, 21, 23, 26), quick=False)


@case_with("memory", Context.opened)
def random_transfers(context: Context, device: RawDevice) -> None:
    """Transfers that overlap, adjoin and repeat take effect in order, with or without waits."""
    sizes = [70_001, 4096, device.usable_size(300_000), 257]
    traffic = Traffic(device, context.entropy(), sizes)
    for burst in (1, 1, 2, 3, 5, 8, 20, 50) * 12:
        for _ in range(burst):
            traffic.queue_any()
        traffic.settle()
    for value in range(256) if "fill" in traffic.kinds else ():
        traffic.fill(0, value * 256, value, 256)
    traffic.check_all()


@case_with("memory", Context.opened)
def same_source(context: Context, device: RawDevice) -> None:
    """A transfer that repeats an earlier one moves what its source holds now."""
    rng = np.random.default_rng(context.entropy())
    for size in (4, 64, 4096, 70_001, device.usable_size(MIB + 64)):
        host, into = noise(rng, size), np.zeros(size, np.uint8)
        memory, other = device.allocate_with(host), device.allocate(size)
        for step in range(8):
            host[rng.integers(size) if step % 2 else slice(None)] += 1
            device.upload(memory, host)
            device.download(memory, into)
            device.wait()
            expect_bytes(into, host, f"transfer {step + 2} of the same {size} bytes")
            with contextlib.suppress(CaseUnsupported):
                device.call("copy", device.stream, other, 0, memory, 0, size)
                expect_bytes(device.read(other, size), host, f"copy {step + 1} of the same range")
                device.call("fill", device.stream, memory, 0, 0, size)
                expect_bytes(device.read(memory, size), host * 0, f"fill {step + 1} of a range")


@case_with("memory", Context.opened)
def size_classes(context: Context, device: RawDevice) -> None:
    """An allocation of any size is whole and apart from the others, new or used before."""
    rng, largest = np.random.default_rng(context.entropy()), device.usable_size(3 * MIB)
    live: list[tuple[int, Any]] = []
    size = 1
    for step in range(500):
        power = 1 << int(rng.integers(3, 22 if step % 8 == 0 else 17))
        like_the_last = size + int(rng.integers(size // 4 + 9))
        size = min(
            int(rng.choice((power, power + 1, power * rng.uniform(1, 2), like_the_last))), largest
        )
        live.append((device.allocate_with(data := noise(rng, size)), data))
        for _ in range(rng.integers(4) if len(live) > 24 else 0):
            memory, data = live.pop(rng.integers(len(live)))
            expect_bytes(device.read(memory, data.size), data, f"one of {len(live)} allocations")
            device.deallocate(memory)
            size = data.size
    for memory, data in live:
        expect_bytes(device.read(memory, data.size), data, f"one of {len(live)} allocations")


@case_with("memory", Context.opened)
def growing_sizes(context: Context, device: RawDevice) -> None:
    """Memory that was freed serves a larger allocation, however often the size changes."""
    size = device.usable_size(256 * MIB) // 2
    steps = min(device.statistics()[1] // size + 2, 100)
    memory = ffi.new("dsdk_memory *")
    for step in range(steps):
        answer = device.attempt("allocate", size + step * (size // 100), memory)
        expect(answer.status == C.DSDK_OK, f"allocation {step + 1}, alone, returned {answer}")
        device.invoke("deallocate", memory[0])


def _many_allocations(alive: int, cycles: int, context: Context) -> None:
    """Thousands of allocations live at once, and old ones outlast a great many new ones."""
    with context.opened() as device:
        data, handle = context.noise(8 * alive).reshape(alive, 8), ffi.new("dsdk_memory *")
        allocate = device.direct("allocate")
        memories: list[int] = []
        upload, download = device.direct("upload"), device.direct("download")
        seen = device.driver.keep(np.zeros_like(data))
        for row in device.driver.keep(data):
            if not allocate(8 + len(memories) % 90, handle, may=C.DSDK_OUT_OF_MEMORY):
                break
            memories.append(device.adopt(handle[0]))
            upload(device.stream, handle[0], 0, pointer(row), 8)
        device.wait()
        if len(memories) < alive:  # it has said that it is full
            device.deallocate(memories.pop())
        known, junk = set(memories), np.zeros(8, np.uint8)
        expect(len(known) == len(memories), "two live allocations have one handle")
        for cycle in range(cycles):
            allocate(8, handle)
            expect(handle[0] not in known, f"allocation {alive + cycle} has a live one's handle")
            if cycle % 97 == 0:
                device.upload(handle[0], junk)
                expect_bytes(device.read(handle[0], 8), junk, f"allocation {alive + cycle}")
            device.invoke("deallocate", handle[0], table=device.driver.core)
        for memory, row in zip(memories, seen, strict=False):
            download(device.stream, pointer(row), memory, 0, 8)
        device.wait()
        expect_bytes(seen[: len(memories)].ravel(), data[: len(memories)].ravel(), "8 from each")


add_case("memory/many_allocations", _many_allocations, 4200, 1500)
add_case("memory/countless_allocations", _many_allocations, 1100, 66_000, quick=False)


@case_with("memory", Context.opened)
def far_offsets(context: Context, device: RawDevice) -> None:
    """Offsets past 2^16, 2^24 and 2^28 bytes reach their own places, in every kind of transfer."""
    size = device.usable_size(2**28 + MIB)
    starts = [n for n in (0, 2**16, 2**20, 2**24, 2**26, 2**28) if n + 4096 <= size]
    memory, models = device.allocate(size), {n: context.noise(4096) for n in starts}
    for start, model in models.items():
        device.upload(memory, model.copy(), start)
    for start, earlier in zip(starts, np.roll(starts, 1).tolist(), strict=True):
        with contextlib.suppress(CaseUnsupported):
            device.call("fill", device.stream, memory, start + 7, start.bit_length(), 100)
            models[start][7:107] = start.bit_length()
        with contextlib.suppress(CaseUnsupported):
            device.call("copy", device.stream, memory, start + 999, memory, earlier + 3000, 500)
            models[start][999:1499] = models[earlier][3000:3500]
    for start, model in models.items():
        expect_bytes(device.read(memory, model.size, start), model, f"at offset {start}")


@case_with("memory", Context.opened)
def sizes_that_wrap(context: Context, device: RawDevice) -> None:
    """A size that is small once it is rounded up, or cut to fewer bits, is still too large."""
    memory = ffi.new("dsdk_memory *")
    before = device.free_bytes()
    for size in (2**64 - 1, 2**64 - 63, 2**64 - 4095, 2**63 + 64, 2**56 + 64) * 4:
        status = device.attempt("allocate", size, memory).status
        found = status_name(status)
        expect(status == C.DSDK_OUT_OF_MEMORY, f"allocating {size} bytes returned {found}")
    data = context.noise(70_000)
    expect_bytes(device.read(device.allocate_with(data), data.size), data, "after the failures")
    expect(before // 2 <= device.free_bytes(), "the failures used up the free bytes")


@case_with("memory", Context.opened)
def host_blocks(context: Context, device: RawDevice) -> None:
    """Pinned blocks of any size stay apart, and transfers from and to them keep their order."""
    rng, blocks = np.random.default_rng(context.entropy()), []
    largest = device.usable_size(5 * MIB + 1)
    memory = device.allocate(largest)
    for size in (100, 4097, largest, 70_001, 4096, MIB + 1, 5000, 2 * MIB, 9000):
        host = device.allocate_pinned(min(size, largest))
        host[:] = data = noise(rng, host.size)
        blocks.append((host, data))
        if len(blocks) > 4:
            device.invoke("deallocate_pinned", pointer(blocks.pop(0)[0]))
    stall.large_uploads(device)(4 * bool(device.driver.streams))
    for host, data in blocks:
        half = data.size // 2
        device.upload(memory, host[1:half], 3)
        device.download(memory, host[half + 1 : 2 * half], 3)
        data[half + 1 : 2 * half] = data[1:half]
    device.wait()
    for host, data in blocks:
        expect_bytes(host, data, f"a pinned block of {data.size} bytes")
        device.invoke("deallocate_pinned", pointer(host))


@case_with("memory", Context.opened)
def many_mappings(context: Context, device: RawDevice) -> None:
    """Each mapping stays at its address, and shows what every kind of transfer has done."""
    traffic = Traffic(device, context.entropy(), [1, 100, 4097, device.usable_size(2 * MIB + 5)])
    pairs = zip(traffic.memories, traffic.models, strict=True)
    views = [device.mapping(memory, model.size) for memory, model in pairs]
    for _ in range(8):
        for _ in range(12):
            traffic.queue_any()
        traffic.settle()
        for memory, view, model in zip(traffic.memories, views, traffic.models, strict=True):
            expect_bytes(view, model, "transfers, seen through a mapping")
            model[-50:] += 1
            view[-50:] = model[-50:]
            device.mapping(memory, model.size)
    traffic.check_all()


@case_with("memory", Context.driver)
def many_imports(context: Context, driver: Driver) -> None:
    """Each of many imports is used in place, and is released once, with its own owner."""
    device, released = driver.open(), []
    note = driver.keep(
        ffi.callback("void(void *)", lambda p: released.append(int(ffi.cast("size_t", p))))
    )
    live: dict[int, tuple[int, Any]] = {}
    for owner in range(1, 81):
        size = (1, 100, 4097, 70_001)[owner % 4] + MIB * (owner == 9)
        live[owner] = device.imported(np.zeros(size, np.uint8), note, owner)
        device.deallocate(device.allocate(size))
        if owner % 3 == 0:
            device.deallocate(live.pop(owner - 1)[0])
            device.deallocate(device.allocate_with(np.full(size, 1, np.uint8)))
    expect(not live.keys() & released, "release was called while a handle was live")
    for owner, (memory, host) in live.items():
        host[:] = owner
        expect_bytes(device.read(memory, host.size), host, "what the host wrote to an import")
        device.upload(memory, data := context.noise(host.size))
        device.wait()
        expect_bytes(host, data, "the host's memory after an upload")
    device.close()
    expect(sorted(released) == [*range(1, 81)], "not every import was released exactly once")


@case_with("devices", Context.driver)
def large_peer_copies(context: Context, driver: Driver) -> None:
    """A peer copy of any size moves its range, and waits its turn on the target's stream."""
    target = driver.open()
    if (source := driver.open_other()) is None:
        raise CaseUnsupported("the plugin has one device that opens")
    rng = np.random.default_rng(context.entropy())
    size = min(x.usable_size(8 * MIB) for x in (source, target))
    data, model = noise(rng, size), noise(rng, size)
    src, dst = source.allocate_with(data), target.allocate_with(model.copy())
    for length in _lengths(rng, (4, 16, 20, 22), size - 200):
        start, end = (int(rng.integers(size - length)) for _ in range(2))
        target.upload(dst, model.copy())
        target.call("copy_peer", target.stream, dst, end, source.handle, src, start, length)
        model[end : end + length] = data[start : start + length]
        expect_bytes(target.read(dst, size), model, f"a peer copy of {length} bytes")


@case_with("abi", Context.opened)
def small_leaks(context: Context, device: RawDevice) -> None:
    """No call of the runtime loses a few bytes each time."""
    driver, stream, host = device.driver, device.stream, np.zeros(70_000, np.uint8)
    memory, made = device.allocate_with(host), ffi.new("void **")
    handle, event, other = (
        ffi.cast(f"dsdk_{x} *", made) for x in ("memory", "event *", "stream *")
    )
    call = {
        slot: device.direct(slot)
        for slot in ("allocate", "upload", "download", "copy", "fill", "allocate_pinned")
    }

    def allocation(size: int) -> None:
        call["allocate"](size, handle)
        device.invoke("deallocate", handle[0])

    def pinned(size: int) -> None:
        call["allocate_pinned"](size, made)
        device.invoke("deallocate_pinned", made[0])

    def ordering(size: int) -> None:
        call["upload"](stream, memory, 0, pointer(host), size)
        call["record_event"](stream, event)
        call["order_after"](second, event[0])
        device.invoke("destroy_event", event[0])

    def creation(size: int) -> None:
        call["create_stream"](other)
        device.wait(other[0])
        device.invoke("destroy_stream", other[0])

    actions = {
        "allocation": allocation,
        "pinned allocation": pinned,
        "large allocation": lambda size: allocation(device.usable_size(MIB + 61 * size)),
        "upload": lambda size: call["upload"](stream, memory, 1, pointer(host), size),
        "download": lambda size: call["download"](stream, pointer(host), memory, 1, size),
        "copy": lambda size: call["copy"](stream, memory, 0, memory, 35_000, size // 2),
        "fill": lambda size: call["fill"](stream, memory, 1, 7, size),
    }
    second = stream
    if driver.streams:
        call |= {
            slot: device.direct(slot) for slot in ("record_event", "order_after", "create_stream")
        }
        actions |= {"event": ordering, "stream": creation}
        second = device.create_stream()

    def repeat(action: Any, times: int) -> None:
        for number in range(times):
            action((64, 1001, 69_000)[number % 3])
            if number % 32 == 31 or number == times - 1:
                device.wait()
                device.wait(second)

    for what, action in actions.items():
        with contextlib.suppress(CaseUnsupported):
            count = 24 if what in ("stream", "large allocation") else 192
            gauges = driver.lent_blocks, device.free_bytes
            if lost := leaks.find(functools.partial(repeat, action), count, *gauges):
                raise CaseFailed(f"each {what} loses {lost}", "a leak")
