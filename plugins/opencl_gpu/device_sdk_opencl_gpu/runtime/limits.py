"""Keeps clear of `ulimit -v` and `ulimit -d`, at which runtimes abort instead of failing."""

import resource
from pathlib import Path
from typing import NamedTuple

from device_sdk import OutOfMemoryError

#: The bytes that stay free for a runtime's compiler, which runs in this process.
RESERVE = 384 << 20

#: Each limit's option of `ulimit`, and the field of /proc/self/statm that it bounds.
_LIMITS = {resource.RLIMIT_AS: ("-v", 0), resource.RLIMIT_DATA: ("-d", 5)}


class Limit(NamedTuple):
    resource: int
    bytes: int
    room: int

    def __str__(self) -> str:
        option = _LIMITS[self.resource][0]
        return f"`ulimit {option}` leaves {self.room >> 20} of its {self.bytes >> 20} MiB"


def in_force() -> list[Limit]:
    limits = []
    for kind, (_, field) in _LIMITS.items():
        if (most := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            pages = int(Path("/proc/self/statm").read_bytes().split()[field])
            limits.append(Limit(kind, most, max(most - pages * resource.getpagesize(), 0)))
    return limits


def require_room(size: int = 0) -> None:
    for limit in in_force():
        if size + RESERVE > limit.room:
            raise OutOfMemoryError(
                f"{limit}, and OpenCL's runtime may abort with less than {RESERVE >> 20} MiB free"
            )


def leave_only(rooms: dict[int, int]) -> None:
    """Lowers this process's limits, until no more than these bytes are left under them."""
    for limit in in_force():
        lowered = limit.bytes - max(limit.room - rooms[limit.resource], 0)
        resource.setrlimit(limit.resource, (lowered, lowered))
