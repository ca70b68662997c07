"""Allocation and copies, and the optional memory operations."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from device_sdk.abi import C, ffi
from device_sdk.conformance.harness.context import Context
from device_sdk.conformance.harness.driver import CANARY, MIB, RawDevice, pointer
from device_sdk.conformance.harness.registry import case, case_with, expect, expect_bytes
from device_sdk.conformance.harness.result import CaseUnsupported

_SIZE = 9000


def _ranges() -> Iterator[tuple[int, int]]:
    """Offsets and lengths, aligned and not, within _SIZE bytes."""
    yield from itertools.product((0, 1, 3, 4, 64, 257, 4096), (1, 2, 3, 5, 16, 63, 4097))
    yield from ((_SIZE - 1, 1), (_SIZE - 7, 7), (0, _SIZE))


@case_with("memory", Context.opened)
def round_trip(context: Context, device: RawDevice) -> None:
    """Bytes of any length come back as they were uploaded."""
    for size in (1, 2, 3, 7, 255, 256, 4097, 65537, device.usable_size(5 * MIB) - 3):
        data = context.noise(size)
        expect_bytes(device.read(device.allocate_with(data), size), data, f"{size} bytes")


@case_with("memory", Context.opened)
def upload_ranges(context: Context, device: RawDevice) -> None:
    """An upload changes its range and nothing else, at any offset, from any host address."""
    model = context.noise(_SIZE)
    memory = device.allocate_with(model.copy())
    for offset, size in _ranges():
        source = context.noise(size + 1)[1:]
        model[offset : offset + size] = source
        device.upload(memory, source, offset)
        expect_bytes(device.read(memory, _SIZE), model, f"{size} bytes to offset {offset}")
        expect_bytes(source, model[offset : offset + size], "the source afterwards")


@case_with("memory", Context.opened)
def download_ranges(context: Context, device: RawDevice) -> None:
    """A download reads its range, and writes no host byte beyond it."""
    data = context.noise(_SIZE)
    memory = device.allocate_with(data)
    for offset, size in _ranges():
        target = np.full(size + 130, CANARY, np.uint8)
        expected = target.copy()
        expected[65:-65] = data[offset : offset + size]
        device.download(memory, target[65:-65], offset)
        device.wait()
        expect_bytes(target, expected, f"{size} bytes from offset {offset}, guards included")


@case_with("memory", Context.opened)
def separate_allocations(context: Context, device: RawDevice) -> None:
    """Live allocations never overlap, however they are freed and made again."""
    live: list[tuple[int, Any]] = []
    for step, length in enumerate(context.noise(300)):
        data = context.noise(int(length) * (1 + step % 3 * 20) + 1)
        live.append((device.allocate_with(data), data))
        if step % 3 == 2:
            device.deallocate(live.pop(int(length) % len(live))[0])
    for memory, data in live:
        expect_bytes(device.read(memory, data.size), data, f"one of {len(live)} allocations")


@case_with("memory", Context.opened)
def copy(context: Context, device: RawDevice) -> None:
    """An on-device copy moves its range, between allocations and within one."""
    data, model = context.noise(_SIZE), context.noise(_SIZE)
    source, target = device.allocate_with(data), device.allocate_with(model.copy())
    for offset, size in _ranges():
        start = (offset * 7 + 5) % (_SIZE - size + 1)
        device.call("copy", device.stream, target, offset, source, start, size)
        model[offset : offset + size] = data[start : start + size]
        expect_bytes(device.read(target, _SIZE), model, f"{size} bytes, {start} to {offset}")
    device.call("copy", device.stream, target, 101, target, 1, 100)
    model[101:201] = model[1:101]
    expect_bytes(device.read(target, _SIZE), model, "within one allocation")
    expect_bytes(device.read(source, _SIZE), data, "the source afterwards")


@case_with("memory", Context.opened)
def fill(context: Context, device: RawDevice) -> None:
    """A fill sets its range and nothing else, at any offset."""
    model = context.noise(_SIZE)
    memory = device.allocate_with(model.copy())
    for value, (offset, size) in zip(itertools.cycle((1, 0, 255, 0x80, 7)), _ranges()):
        device.call("fill", device.stream, memory, offset, value, size)
        model[offset : offset + size] = value
        expect_bytes(device.read(memory, _SIZE), model, f"{size} bytes at offset {offset}")


@case_with("memory", Context.opened)
def pinned(context: Context, device: RawDevice) -> None:
    """Copies work from and to any part of pinned memory."""
    data = context.noise(4001)
    host, memory = device.allocate_pinned(_SIZE), device.allocate(data.size)
    host[3:4004] = data
    device.upload(memory, host[3:4004])
    device.download(memory, host[-4001:])
    device.wait()
    expect_bytes(host[-4001:], data, "a round trip")
    device.invoke("deallocate_pinned", pointer(host))


@case_with("memory", Context.opened)
def mapping(context: Context, device: RawDevice) -> None:
    """A mapping is aligned, and shows the allocation's bytes in both directions."""
    memory, data = device.allocate(_SIZE), context.noise(_SIZE)
    host = device.mapping(memory, _SIZE)
    device.upload(memory, data)
    device.wait()
    expect_bytes(host, data, "an upload, seen through the mapping")
    host[:] = ~data
    expect_bytes(device.read(memory, _SIZE), ~data, "a write through the mapping")


@case("memory")
def importing(context: Context) -> None:
    """Imported memory is used in place, and released once, not before it is deallocated."""
    released: list[int] = []
    release = ffi.callback("void(void *)", lambda p: released.append(int(ffi.cast("size_t", p))))
    with context.driver() as driver:
        device, data = driver.open(), context.noise(_SIZE)
        memory, host = device.imported(data, release, 77)
        expect_bytes(device.read(memory, _SIZE), data, "the imported bytes")
        device.upload(memory, ~data)
        device.wait()
        expect_bytes(host, ~data, "the host's memory after an upload")
        expect(not released, "release was called while the handle was live")
    expect(released == [77], f"release should be called once with its owner, and got {released}")


@case_with("memory", Context.opened)
def statistics(context: Context, device: RawDevice) -> None:
    """The free bytes are no more than the total, which holds the largest allocation."""
    free, total = device.statistics()
    expect(0 < free <= total, f"it reports {free} bytes free of {total}")


@case_with("memory", Context.opened)
def huge(context: Context, device: RawDevice) -> None:
    """Offsets past 2^31 and 2^32 bytes reach their own places."""
    memory, size = ffi.new("dsdk_memory *"), 2**32 + MIB
    status, text, _ = device.attempt("allocate", size, memory)
    if status == C.DSDK_OUT_OF_MEMORY:
        raise CaseUnsupported(f"4 GiB do not fit: {text}")
    expect(status == C.DSDK_OK, f"allocating {size} bytes failed: {text}")
    pieces = {offset: context.noise(1000) for offset in (5, 2**31 + 5, 2**32 + 5)}
    device.adopt(memory[0])
    for offset, data in pieces.items():
        device.upload(memory[0], data, offset)
    for offset, data in pieces.items():
        expect_bytes(device.read(memory[0], data.size, offset), data, f"at offset {offset}")
