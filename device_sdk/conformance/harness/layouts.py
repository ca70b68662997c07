"""Lays a sample's operands out in memory: transposed, offset, broadcast, reversed and so on."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from device_sdk import layout as views
from device_sdk._native import Layout
from device_sdk.dtypes import DType, HostArray, Shape
from device_sdk.runtime.guard_bytes import GUARD, Guarded

_STRIDED = ("transposed", "broadcast", "reversed", "gapped")
_ANY = ("dense", "offset", "misaligned", *_STRIDED)
#: Strides as frameworks have them. swapped: a transposed matrix. compact: a bias or a mask that is
#: broadcast. pitched: a slice of longer rows. sliced: the same, transposed. prefix: the first rows
#: of longer matrices, as of a cache. overlapping: sliding windows. spread and distant: an axis that
#: spans more than 2^16 or 2^24 elements, at an offset past 2^24.
_OF_INPUTS = ("swapped", "sliced", "compact", "overlapping")
_COMMON = (*_OF_INPUTS, "pitched", "prefix", "channels_last", "spread", "distant")
_FARTHEST = {"spread": 2**16, "distant": 2**24}


def in_order(shape: Shape, order: Sequence[int]) -> Shape:
    """Strides without gaps that rank as `order` does. They are 0 where that is."""
    strides, step = [0] * len(shape), 1
    for axis in sorted(range(len(shape)), key=lambda a: (order[a], -a)):
        if order[axis]:
            strides[axis], step = step, step * shape[axis]
    return tuple(strides)


def _common_strides(shape: Shape, dtype: DType, kind: str, rng: np.random.Generator) -> Shape:
    rank = len(shape)
    order = list(range(rank, 0, -1))
    if kind == "swapped" and rank > 1:
        order[-2:] = 1, 2
    elif kind == "channels_last" and rank > 2:
        order = [rank, 1, *range(rank - 1, 1, -1)]
    elif kind == "compact" and rank:
        axes = np.arange(rank)
        kept = [axes == rank - 1, axes != rank - 1, axes == 1, axes > 0, rng.random(rank) < 0.5]
        order = (order * kept[rng.integers(len(kept))]).tolist()
    elif kind == "pitched" and rank > 1:
        pitch = rng.choice((3 * shape[-1], shape[-1] // 16 * 16 + 16, shape[-1] + 4))
        return in_order((*shape[:-1], int(pitch)), order)
    elif kind == "prefix" and rank > 2:
        axis = rank - 2 if rng.random() < 0.6 else int(rng.integers(1, rank - 1))
        return in_order(
            views.with_extent(shape, axis, shape[axis] + int(rng.integers(1, 6))), order
        )
    elif kind == "sliced" and rank > 1:
        *outer, a, b = _common_strides((*shape[:-2], shape[-1], shape[-2]), dtype, "pitched", rng)
        return (*outer, b, a)
    elif kind == "overlapping" and rank > 1:
        return (*in_order(shape[:-1], order), 1)
    elif kind in _FARTHEST and (longer := [n for n in shape if n > 1]):
        axis, steps = shape.index(min(longer)), min(longer) - 1
        order[axis], least = rank + 1, _FARTHEST[kind if dtype.itemsize <= 4 else "spread"]
        stride = max(
            least // (steps if least * steps > 2**20 else 1), math.prod(shape) // shape[axis]
        )
        strides = in_order(shape, order)
        return (*strides[:axis], stride + int(rng.integers(1, 99)), *strides[axis + 1 :])
    return in_order(shape, order)


def choose_common_kinds(
    layout: str, inputs: int, outputs: int, rng: np.random.Generator
) -> list[str]:
    """As `choose_kinds`, with each operand in its own place."""
    count = inputs + outputs
    if layout not in _COMMON:
        return choose_kinds(layout, count, rng)
    able = inputs if layout in _OF_INPUTS else count
    share = {"compact": 0.15, "channels_last": 0.9, "spread": 0.3, "distant": 0}.get(layout, 0.5)
    chosen = rng.random(count) < share
    chosen[rng.integers(min(able, 2) if able == inputs > 0 else count)] = True
    return [layout if flag and i < able else "dense" for i, flag in enumerate(chosen)]


def choose_kinds(layout: str, count: int, rng: np.random.Generator) -> list[str]:
    """A kind of layout for each operand, outputs last."""
    if layout == "mixed":
        return [_ANY[i] for i in rng.integers(len(_ANY), size=count)]
    if layout in _STRIDED:  # some operands, and at least one, so that theirs differ
        chosen = rng.random(count) < 0.6
        chosen[rng.integers(count - 1 if layout == "broadcast" and count > 1 else count)] = True
        return [layout if flag else "dense" for flag in chosen]
    if layout == "uneven":  # a path for aligned operands must look at every one
        kinds = ["dense"] * count
        kinds[rng.integers(count)] = ("misaligned", "partly aligned")[rng.integers(2)]
        return kinds
    return [layout if layout in _ANY else "offset" if layout == "far" else "dense"] * count


def _strides(shape: Shape, kind: str, rng: np.random.Generator) -> list[int]:
    rank = len(shape)
    order = list(range(rank))
    if kind == "transposed" and rank > 1:
        swapped = [*order[:-2], rank - 1, rank - 2]
        shuffled = [int(axis) for axis in rng.permutation(rank)]
        order = swapped if shuffled == order or rng.random() < 0.5 else shuffled
    gaps = kind == "gapped" or (kind == "transposed" and rank == 1)
    strides, step = [0] * rank, int(rng.integers(1 + (rank == 1), 4)) if gaps else 1
    for axis in reversed(order):
        strides[axis] = step
        step = step * max(shape[axis], 1) + (int(rng.integers(1, 4)) if gaps else 0)
    if kind in ("reversed", "broadcast") and rank:
        chosen = rng.random(rank) < 0.4
        chosen[rng.integers(rank)] = True
        factor = -1 if kind == "reversed" else 0
        strides = [s * factor if flag else s for s, flag in zip(strides, chosen, strict=True)]
    return strides


def lay_out(
    shape: Shape, dtype: DType, kind: str, alignment: int, poison: int, rng: np.random.Generator
) -> Guarded:
    """Poisoned memory for one operand. No two offsets are likely to be the same."""
    if kind in _COMMON:
        return Guarded(Layout(dtype, shape, _common_strides(shape, dtype, kind, rng)), 0, poison)
    layout = Layout(dtype, shape, tuple(_strides(shape, kind, rng)))
    if kind == "dense" or (kind in _STRIDED and layout.low == 0 and rng.random() < 0.3):
        return Guarded(layout, 0, poison)
    step = max(alignment, GUARD)
    offset = (-(layout.low // step) + int(rng.integers(1, 9))) * step
    if kind == "misaligned" or (kind in _STRIDED and rng.random() < 0.5):
        offset += dtype.itemsize * int(rng.choice((1, 1, 2, 3, 5, 7)))
    elif kind == "partly aligned":
        offset += dtype.itemsize * int(rng.choice((2, 4, 8, 16)))
    return Guarded(layout, offset, poison)


def store(guarded: Guarded, values: HostArray) -> HostArray:
    """Writes `values`, and returns what the operand then holds: a broadcast one repeats."""
    key: Any = (*(slice(0, 1) if s == 0 else slice(None) for s in guarded.layout.strides), ...)
    guarded.values[key] = values[key]
    return np.array(guarded.values, order="C")
