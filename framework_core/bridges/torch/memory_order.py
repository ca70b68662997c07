"""The order in which a tensor's axes lie in memory, from the outermost, as PyTorch finds it."""

import functools
from collections.abc import Sequence

from device_sdk.host import Shape

#: By rank.
CHANNELS_LAST: dict[int, Shape] = {4: (0, 2, 3, 1), 5: (0, 2, 3, 4, 1)}


@functools.lru_cache(maxsize=4096)
def dense_strides(shape: Shape, order: Shape) -> Shape:
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


def are_equivalent(shape: Sequence[int], a: Sequence[int], b: Sequence[int]) -> bool:
    """Whether these strides put every element in the same place."""
    return 0 in shape or all(n == 1 or s == t for n, s, t in zip(shape, a, b, strict=True))


def of_strides(shape: Shape, strides: Shape) -> Shape:
    """Axes of extent 1 could be anywhere. They go where `channels_last` has them, if that fits."""
    for order in (tuple(range(len(shape))), CHANNELS_LAST.get(len(shape))):
        if order is not None and strides == dense_strides(shape, order):
            return order
    order = CHANNELS_LAST.get(len(shape))
    if order and are_equivalent(shape, strides, dense_strides(shape, order)):
        return order
    return tuple(sorted(range(len(shape)), key=lambda axis: (-strides[axis], shape[axis] == 1)))


@functools.lru_cache(maxsize=4096)
def is_channels_last(shape: Shape, strides: Shape) -> bool:
    """Also with gaps. Where the strides fit both formats equally, the answer is no."""
    if len(shape) not in CHANNELS_LAST or 0 in shape or not strides[1]:
        return False
    reach = strides[1]
    for axis in reversed(CHANNELS_LAST[len(shape)]):
        if strides[axis] < reach or (axis == 0 and reach == strides[1]):
            return False
        reach = strides[axis] * shape[axis]
    return True


@functools.lru_cache(maxsize=4096)
def elementwise(shape: Shape, operands: tuple[tuple[Shape, Shape], ...]) -> Shape:
    """Of a result, from its operands' shapes and strides.

    Of two axes, the first operand that has both decides which is the inner one.
    """
    rank = len(shape)
    steps = [
        (
            *[0] * (rank - len(extents)),
            *(s * (n > 1) for n, s in zip(extents, strides, strict=True)),
        )
        for extents, strides in operands
    ]

    def difference(a: int, b: int) -> int:
        return next((x[a] - x[b] for x in steps if x[a] and x[b] and x[a] != x[b]), 0)

    order = list(reversed(range(rank)))
    for start in range(1, rank):
        moving = start
        for other in reversed(range(start)):
            if (found := difference(order[other], order[moving])) < 0:
                break
            if found:
                order[other], order[moving], moving = order[moving], order[other], other
    return of_strides(shape, dense_strides(shape, tuple(reversed(order))))
