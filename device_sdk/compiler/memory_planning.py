"""Lets temporaries whose lives do not overlap share a buffer.

Buffers are whole allocations rather than parts of an arena, because the simplest kernel takes no
offset. Each run of a program has its own, so several threads can run it at once.
"""

import bisect
from collections import defaultdict
from collections.abc import Container, Sequence
from typing import Any

from device_sdk.compiler.steps import Step
from device_sdk.symbolic.integers import SymInt, example, key
from device_sdk.symbolic.recipes import Deferred

#: A temporary shares only a buffer whose size is within this factor of its own.
_SPREAD = 4


def share(
    steps: Sequence[Step], sizes: Sequence[int], first: int, kept: Container[int]
) -> tuple[dict[int, int], list[Any]]:
    """The new slot of each temporary that is used, and the sizes of the new temporaries.

    Temporaries are the slots from `first` on. Those in `kept` outlive the program. Symbolic sizes
    are compared by their examples, and their buffer is as large as the largest turns out to be.
    """
    last = {x.slot: index for index, step in enumerate(steps) for x in step.values if x}
    slots: dict[int, int] = {}
    buffers: list[int] = []
    members: dict[int, dict[Any, int]] = defaultdict(dict)  # each buffer's distinct sizes
    free: list[tuple[int, int, int]] = []  # size, then the most recently used first, and buffer

    def buffer_for(size: int) -> int:
        position = bisect.bisect_left(free, (size,))
        if position < len(free) and free[position][0] <= size * _SPREAD:
            return free.pop(position)[2]
        if position and free[position - 1][0] * _SPREAD >= size:
            buffer = free.pop(position - 1)[2]
            buffers[buffer] = size
            return buffer
        return new(size)

    def new(size: int) -> int:
        buffers.append(size)
        return len(buffers) - 1

    for index, step in enumerate(steps):
        used = dict.fromkeys(x.slot for x in step.values if x and x.slot >= first)
        for slot in used:
            if slot not in slots:
                size = sizes[slot - first]
                buffer = (new if slot in kept else buffer_for)(example(size))
                slots[slot], members[buffer][key(size)] = first + buffer, size
        for slot in used:
            if last[slot] == index and slot not in kept:
                buffer = slots[slot] - first
                bisect.insort(free, (buffers[buffer], -index, buffer))
    return slots, [_largest([*members[buffer].values()]) for buffer in range(len(buffers))]


def _largest(sizes: Sequence[Any]) -> Any:
    return Deferred(max, 0, *sizes) if any(type(n) is SymInt for n in sizes) else max(sizes)
