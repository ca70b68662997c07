"""Lays a sample's operands out in memory: transposed, offset, broadcast, reversed and so on."""

from typing import Any

import numpy as np

from device_sdk._native import Layout
from device_sdk.dtypes import DType, HostArray, Shape
from device_sdk.runtime.guard_bytes import GUARD, Guarded

_STRIDED = ("transposed", "broadcast", "reversed", "gapped")
_ANY = ("dense", "offset", "misaligned", *_STRIDED)


def choose_kinds(layout: str, count: int, rng: np.random.Generator) -> list[str]:
    """A kind of layout for each operand, outputs last."""
    if layout == "mixed":
        return [_ANY[i] for i in rng.integers(len(_ANY), size=count)]
    if layout in _STRIDED:  # some operands, and at least one, so that theirs differ
        chosen = rng.random(count) < 0.6
        chosen[rng.integers(count - 1 if layout == "broadcast" and count > 1 else count)] = True
        return [layout if flag else "dense" for flag in chosen]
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
    layout = Layout(dtype, shape, tuple(_strides(shape, kind, rng)))
    if kind == "dense" or (kind in _STRIDED and layout.low == 0 and rng.random() < 0.3):
        return Guarded(layout, 0, poison)
    step = max(alignment, GUARD)
    offset = (-(layout.low // step) + int(rng.integers(1, 9))) * step
    if kind == "misaligned" or (kind in _STRIDED and rng.random() < 0.5):
        offset += dtype.itemsize * int(rng.choice((1, 1, 2, 3, 5, 7)))
    return Guarded(layout, offset, poison)


def store(guarded: Guarded, values: HostArray) -> HostArray:
    """Writes `values`, and returns what the operand then holds: a broadcast one repeats."""
    key: Any = (*(slice(0, 1) if s == 0 else slice(None) for s in guarded.layout.strides), ...)
    guarded.values[key] = values[key]
    return np.array(guarded.values, order="C")
