"""Finds memory that is lost each time that something is done, down to a few bytes a time."""

import ctypes
import gc
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

#: A gauge's reading, and by how much it must grow with each repetition to show a leak.
Gauges = Mapping[str, tuple[Callable[[], int], float]]
_ROUNDS = 7


class _Mallinfo(ctypes.Structure):
    _fields_ = (("figures", ctypes.c_uint * 10),)


_mallinfo = ctypes.CDLL(None).mallinfo
_mallinfo.restype = _Mallinfo


def _heap_bytes() -> int:
    figures = _mallinfo().figures
    return int(figures[4] + figures[7])  # hblkhd and uordblks: in mappings, and in arenas


_OF_THE_PROCESS: Gauges = {
    "bytes of the C heap": (_heap_bytes, 12),
    "Python objects": (sys.getallocatedblocks, 0.4),
    "file descriptors": (lambda: len([*Path("/proc/self/fd").iterdir()]), 0.1),
    "threads": (lambda: len([*Path("/proc/self/task").iterdir()]), 0.1),
}
#: A compiler's libraries lose a little each time, which its plugin cannot help.
_WHILE_COMPILING: Gauges = {
    "bytes of the C heap": (_heap_bytes, 48 << 10),
    "Python objects": (sys.getallocatedblocks, 50),
}


def find(
    repeat: Callable[[int], object],
    count: int,
    lent: Callable[[], int],
    free: Callable[[], int],
    *,
    compiles: bool = False,
) -> str:
    """What `repeat(times)` loses each time, if anything. It must wait for its work.

    `lent` counts the blocks from the host's `allocate`, and `free` the device's free bytes. Pools
    and caches stop growing, so a leak is only what grows in every one of ever longer rounds.
    """
    suspects = {
        **_OF_THE_PROCESS,
        **(_WHILE_COMPILING if compiles else {}),
        "blocks of host memory": (lent, 0.05),
        "bytes of device memory": (lambda: -free(), 4),
    }
    repeat(count // 8 + 1)
    rates: dict[str, float] = {}
    for times in (count << round_ for round_ in range(_ROUNDS)):
        before = {name: read() for name, (read, _) in suspects.items()}
        repeat(times)
        if times > count:
            gc.collect()
        rates = {name: (read() - before[name]) / times for name, (read, _) in suspects.items()}
        if not (suspects := {k: x for k, x in suspects.items() if rates[k] >= x[1]}):
            return ""
    return " and ".join(f"{rates[name]:.3g} {name}" for name in suspects)
