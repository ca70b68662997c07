"""Serves `Communicator` objects as a dsdk_collective_table."""

from typing import Any

from device_sdk.abi import ffi
from device_sdk.errors import DeviceError, InvalidArgumentError, UnsupportedError
from device_sdk.plugin._callbacks import Arena, Handles
from device_sdk.plugin._calls import read_dtype
from device_sdk.plugin._collectives import Collective, Communicator, Membership
from device_sdk.plugin._kernels import Operand
from device_sdk.plugin._objects import (
    OK,
    DeviceClass,
    allocations,
    checked,
    devices,
    offers,
    submission,
)
from device_sdk.plugin._stream_table import seconds
from device_sdk.runtime.collectives import Kind, Reduction

_LONGEST_ID, _PREFIX = 1024, 2  # in C an id has a fixed size, so it starts with its length

_communicators = Handles[Communicator[Any]]("dsdk_communicator *")


def table(device_class: DeviceClass, arena: Arena) -> Any:
    methods = ("create_unique_id", "create_communicator")
    if not offers(device_class, methods, "the collectives extension"):
        return None
    slots = (create_unique_id, create_communicator, destroy_communicator, launch, abort)
    return arena.struct("dsdk_collective_table", *slots, unique_id_bytes=_PREFIX + _LONGEST_ID)


def create_unique_id(device: Any, out: Any, sink: Any) -> int:
    given = checked(devices[device].create_unique_id(), bytes, "create_unique_id")
    if len(given) > _LONGEST_ID:
        raise TypeError(f"a unique id has at most {_LONGEST_ID} bytes, not {len(given)}")
    whole = len(given).to_bytes(_PREFIX) + given.ljust(_LONGEST_ID, b"\0")
    ffi.memmove(out, whole, len(whole))
    return OK


def create_communicator(device: Any, place: Any, out: Any, sink: Any) -> int:
    whole = bytes(ffi.buffer(place.unique_id, _PREFIX + _LONGEST_ID))
    is_joining = True

    def share(own: bytes) -> list[bytes]:
        if not is_joining:
            raise InvalidArgumentError("a membership can share only during create_communicator")
        parts = ffi.new("char[]", len(own) * place.rank_count)
        if place.share(place.share_context, ffi.from_buffer(own), parts, len(own), sink) != OK:
            raise DeviceError(ffi.string(sink.text).decode(errors="replace"))
        return [ffi.unpack(parts + n * len(own), len(own)) for n in range(place.rank_count)]

    membership = Membership(
        rank=place.rank,
        rank_count=place.rank_count,
        machine_count=place.machine_count,
        unique_id=whole[_PREFIX:][: int.from_bytes(whole[:_PREFIX])],
        timeout=seconds(place.timeout_ns),
        job_ranks=tuple(place.job_ranks[0 : place.rank_count]) if place.job_ranks else None,
        address=ffi.string(place.address).decode() if place.address else None,
        share=share if place.share else None,
    )
    try:
        created = devices[device].create_communicator(membership)
    finally:
        is_joining = False
    out[0] = _communicators.add(checked(created, Communicator, "create_communicator"))
    return OK


def destroy_communicator(device: Any, communicator: Any) -> None:
    _communicators.pop(communicator).close()


def _read(given: Any) -> Collective[Any]:
    def operand(memory: int, offset: int) -> Operand[Any] | None:
        found = allocations.get(memory) if given.count else None
        return None if found is None else Operand(found.memory, offset, None)

    try:
        kind, reduction = Kind(given.kind), Reduction(given.reduction)
    except ValueError as error:
        raise UnsupportedError(str(error)) from None
    return Collective(
        kind=kind,
        dtype=read_dtype(given.dtype),
        count=given.count,
        reduction=reduction,
        peer=given.peer,
        src=operand(given.src, given.src_offset),
        dst=operand(given.dst, given.dst_offset),
    )


def launch(device: Any, stream: Any, communicator: Any, group: Any, count: int, sink: Any) -> int:
    collectives = [_read(group[i]) for i in range(count)]
    _communicators[communicator].launch(collectives, submission(stream, sink))
    return OK


def abort(device: Any, communicator: Any) -> None:
    _communicators[communicator].abort()
