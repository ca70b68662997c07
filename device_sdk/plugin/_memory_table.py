"""Serves a device's optional memory methods as a dsdk_memory_table."""

from typing import Any

from device_sdk.abi import ffi
from device_sdk.plugin._callbacks import Arena
from device_sdk.plugin._objects import (
    OK,
    DeviceClass,
    add_allocation,
    allocations,
    checked,
    devices,
    overrides,
    releases,
    submission,
)

_pinned: dict[Any, memoryview] = {}


def table(device_class: DeviceClass, arena: Arena) -> Any:
    slots: dict[str, Any] = {
        "copy": copy,
        "copy_peer": copy_peer,
        "fill": fill,
        "allocate_pinned": allocate_pinned,
        "map": map_memory,
        "import_memory": import_memory,
        "statistics": statistics,
    }
    offered = {name: slot for name, slot in slots.items() if overrides(device_class, name)}
    if "allocate_pinned" in offered:
        offered["deallocate_pinned"] = deallocate_pinned
    return arena.struct("dsdk_memory_table", **offered) if offered else None


def _address(view: memoryview, source: str) -> Any:
    pointer = ffi.from_buffer(checked(view, memoryview, source), require_writable=True)
    return ffi.cast("void *", pointer)


def copy(
    device: Any,
    stream: Any,
    dst: int,
    dst_offset: int,
    src: int,
    src_offset: int,
    size: int,
    sink: Any,
) -> int:
    on = submission(stream, sink)
    devices[device].copy(
        allocations[dst].memory, dst_offset, allocations[src].memory, src_offset, size, on
    )
    return OK


def copy_peer(
    device: Any,
    stream: Any,
    dst: int,
    dst_offset: int,
    peer: Any,
    src: int,
    src_offset: int,
    size: int,
    sink: Any,
) -> int:
    source = (devices[peer], allocations[src].memory, src_offset)
    devices[device].copy_peer(
        allocations[dst].memory, dst_offset, *source, size, submission(stream, sink)
    )
    return OK


def fill(device: Any, stream: Any, dst: int, offset: int, value: int, size: int, sink: Any) -> int:
    devices[device].fill(allocations[dst].memory, offset, value, size, submission(stream, sink))
    return OK


def allocate_pinned(device: Any, size: int, pointer: Any, sink: Any) -> int:
    view = devices[device].allocate_pinned(size)
    address = _address(view, "allocate_pinned")
    if view.nbytes < size:
        devices[device].deallocate_pinned(view)
        raise ValueError(f"allocate_pinned returned {view.nbytes} bytes, not {size}")
    _pinned[address] = view
    pointer[0] = address
    return OK


def deallocate_pinned(device: Any, pointer: Any) -> None:
    devices[device].deallocate_pinned(_pinned.pop(pointer))


def map_memory(device: Any, memory: int, pointer: Any, sink: Any) -> int:
    pointer[0] = _address(devices[device].map(allocations[memory].memory), "map")
    return OK


def import_memory(
    device: Any, pointer: Any, size: int, release: Any, owner: Any, memory: Any, sink: Any
) -> int:
    wrapped = devices[device].import_memory(memoryview(ffi.buffer(pointer, size)))
    handle = add_allocation(wrapped, "import_memory")
    releases[handle] = lambda: release(owner)
    memory[0] = handle
    return OK


def statistics(device: Any, free_bytes: Any, total_bytes: Any, sink: Any) -> int:
    free_bytes[0], total_bytes[0] = devices[device].statistics()
    return OK
