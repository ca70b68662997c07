"""Divides a machine's cores among the ranks that would otherwise each start a thread for all."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path


def _siblings_first(core: int) -> tuple[int, ...]:
    """Keeps the threads of a physical core, and the cores of a package, together."""
    folder = Path(f"/sys/devices/system/cpu/cpu{core}/topology")
    try:
        ids = [int((folder / f"{x}_id").read_text()) for x in ("physical_package", "core")]
        return (*ids, core)
    except (OSError, ValueError):
        return (0, 0, core)


def share_of(cores: Sequence[int], position: int, count: int) -> Sequence[int]:
    """One of `count` even shares, each of at least one core."""
    start, end = (len(cores) * n // count for n in (position, position + 1))
    return cores[start : max(end, start + 1)]


def _confine(cores: Sequence[int]) -> None:
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # it has just ended
            os.sched_setaffinity(int(thread.name), cores)


@contextlib.contextmanager
def sharing(position: int, count: int) -> Iterator[None]:
    """A plugin that is created in this block sees only this rank's share of the cores.

    The process stays on them, unless there are too few: then the system balances the ranks.
    """
    cores = sorted(os.sched_getaffinity(0), key=_siblings_first)
    if count > 1:
        _confine(share_of(cores, position, count))
    try:
        yield
    finally:
        if count > len(cores):
            _confine(cores)
