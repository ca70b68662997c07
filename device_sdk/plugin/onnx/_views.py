"""Turns strides and offsets back into Reshape, Slice, Transpose and Expand, and writes into Concat.

A view of a dense tensor is that tensor reshaped, cut to a box, reshaped again, reversed, transposed
and broadcast. Where no box can be proved to hold just its elements, they are gathered.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from device_sdk.plugin.onnx._builder import Builder, Wire, made_by, shaped
from device_sdk.plugin.onnx._extents import (
    Extent,
    Extents,
    at_most,
    common_factor,
    dense_strides,
    split,
)
from device_sdk.symbolic.integers import example, quotient, same

_BEFORE_THE_FIRST = -(2**63)


class View(NamedTuple):
    shape: Extents
    strides: Extents
    offset: Extent = 0  # in elements


class Stored(NamedTuple):
    """A view with its axes as they lie in memory: forwards, outermost first, and none repeated."""

    view: View
    flipped: tuple[int, ...]  # those of these axes that the original runs through backwards
    order: tuple[int, ...]  # for each of these axes, the original's

    @property
    def back(self) -> list[int]:
        """The transposition that gives the original's order."""
        return [self.order.index(axis) for axis in range(len(self.order))]


class _Range(NamedTuple):
    extent: Extent  # of the axis that is cut
    start: Extent
    length: Extent
    step: Extent = 1

    @property
    def stop(self) -> Extent:
        return self.start + (self.length - 1) * self.step + 1

    @property
    def is_whole(self) -> bool:
        return same(self.length, self.extent)

    @property
    def fits(self) -> bool:
        return at_most(1, self.step) and at_most(0, self.start) and at_most(self.stop, self.extent)


def _steps_as(view: View, strides: Extents) -> bool:
    axes = zip(view.shape, view.strides, strides, strict=True)
    return all(same(n, 1) or same(own, other) for n, own, other in axes)


def is_dense(view: View) -> bool:
    return _steps_as(view, dense_strides(view.shape))


def as_stored(view: View) -> Stored:
    """An axis of one element, or one that is broadcast, keeps its place and gets the extent 1."""
    shape = [1 if same(step, 0) else n for n, step in zip(view.shape, view.strides, strict=True)]
    moving = [axis for axis, n in enumerate(shape) if not same(n, 1)]
    backwards = [axis for axis in moving if example(view.strides[axis]) < 0]
    strides = [-step if axis in backwards else step for axis, step in enumerate(view.strides)]
    offset = view.offset - sum((shape[axis] - 1) * strides[axis] for axis in backwards)
    ranked = iter(sorted(moving, key=lambda axis: -example(strides[axis])))
    order = tuple(next(ranked) if axis in moving else axis for axis in range(len(shape)))
    stored = View(tuple(shape[a] for a in order), tuple(strides[a] for a in order), offset)
    return Stored(stored, tuple(order.index(axis) for axis in backwards), order)


def _along_one_axis(size: Extent, view: View) -> Iterator[list[_Range]]:
    """Boxes of the view's own rank, as a split or a concatenation has."""
    for axis in sorted(range(len(view.shape)), key=lambda axis: same(view.shape[axis], 1)):
        before, after = view.shape[:axis], view.shape[axis + 1 :]
        extent = quotient(size, math.prod(before + after))
        start = quotient(view.offset, math.prod(after))
        if extent is None or start is None:
            continue
        if _steps_as(view, dense_strides((*before, extent, *after))):
            box = [_Range(n, 0, n) for n in view.shape]
            box[axis] = _Range(extent, start, view.shape[axis])
            yield box


def _nested(size: Extent, axes: Sequence[tuple[Extent, Extent]], offset: Extent) -> list[_Range]:
    """Each axis cuts the largest blocks that both its stride and the blocks before are made of."""
    box = []
    for length, stride in (*axes, (1, 1)):
        unit = common_factor(size, stride)
        start, offset = split(offset, unit)
        box.append(_Range(quotient(size, unit), start, length, quotient(stride, unit)))
        size = unit
    return box


def _boxes(size: Extent, view: View) -> Iterator[list[_Range]]:
    yield from _along_one_axis(size, view)
    axes = [axis for axis in zip(view.shape, view.strides, strict=True) if not same(axis[0], 1)]
    yield _nested(size, axes, view.offset)
    runs: list[tuple[Extent, Extent]] = []
    for length, stride in axes:
        outer = runs.pop()[0] if runs and same(runs[-1][1], length * stride) else 1
        runs.append((outer * length, stride))
    yield _nested(size, runs, view.offset)


def _box(size: Extent, view: View) -> list[_Range] | None:
    return next((box for box in _boxes(size, view) if all(axis.fits for axis in box)), None)


def _sliced(o: Builder, x: Wire, box: Sequence[_Range]) -> Wire:
    cuts = [(r.start, r.stop, axis, r.step) for axis, r in enumerate(box) if not r.is_whole]
    if not cuts:
        return x
    return shaped(o.Slice(x, *zip(*cuts, strict=True)), tuple(r.length for r in box))


def _flipped(o: Builder, x: Wire, axes: tuple[int, ...]) -> Wire:
    if not axes:
        return x
    back = (-1,) * len(axes)
    return shaped(o.Slice(x, back, (_BEFORE_THE_FIRST,) * len(axes), axes, back), x.shape)


def _gathered(o: Builder, x: Wire, view: View) -> Wire:
    positions = o.scalar(view.offset)
    for length, stride in zip(view.shape, view.strides, strict=True):
        steps = o.Mul(o.iota(length), o.scalar(stride))
        positions = o.Add(o.Unsqueeze(positions, (-1,)), steps)
    return shaped(o.Gather(o.reshape(x, (math.prod(x.shape),)), positions, axis=0), view.shape)


def read(o: Builder, x: Wire, view: View) -> Wire:
    """What a view shows of the dense `x`. An axis that it broadcasts has the extent 1."""
    stored, size = as_stored(view), math.prod(x.shape)
    if is_dense(stored.view) and same(math.prod(stored.view.shape), size):
        part = x
    elif box := _box(size, stored.view):
        part = _sliced(o, o.reshape(x, tuple(r.extent for r in box)), box)
    else:
        part = _gathered(o, x, stored.view)
    return unpack(o, o.reshape(part, stored.view.shape), stored)


def unpack(o: Builder, x: Wire, stored: Stored) -> Wire:
    """A view, from its elements as they are stored."""
    return o.transpose(_flipped(o, x, stored.flipped), stored.back)


def _cut(o: Builder, x: Wire, axis: int, start: Extent, stop: Extent) -> Wire:
    box = [_Range(n, 0, n) for n in x.shape]
    box[axis] = _Range(x.shape[axis], start, stop - start)
    return _sliced(o, x, box)


def _pieces(o: Builder, x: Wire, axis: int, start: Extent, stop: Extent) -> list[Wire]:
    """Together they are x[start:stop]. A Concat is taken apart, so that many writes give one."""
    if same(start, stop):
        return []
    joined = made_by(x, "Concat")
    parts = (
        list(filter(None, joined.inputs)) if joined and joined.attributes["axis"] == axis else []
    )
    if parts and all(part.has_shape for part in parts):
        ends = list(itertools.accumulate((part.shape[axis] for part in parts), initial=0))
        first = max(i for i in range(len(parts)) if not i or at_most(ends[i], start))
        last = next((i for i in range(first, len(parts)) if at_most(stop, ends[i + 1])), None)
        if last is not None:
            edges = [start, *ends[first + 1 : last + 1], stop]
            spans = zip(parts[first:], ends[first:], edges, edges[1:], strict=False)
            if at_most(start, edges[1]) and at_most(edges[-2], stop):
                return [_cut(o, part, axis, a - at, b - at) for part, at, a, b in spans]
    return [_cut(o, x, axis, start, stop)]


def _replaced(o: Builder, x: Wire, box: Sequence[_Range], part: Wire, axis: int = 0) -> Wire:
    if same(x.shape, part.shape):
        return part
    if (cut := box[axis]).is_whole:
        return _replaced(o, x, box, part, axis + 1)
    inner = _replaced(o, _cut(o, x, axis, cut.start, cut.stop), box, part, axis + 1)
    before, after = _pieces(o, x, axis, 0, cut.start), _pieces(o, x, axis, cut.stop, cut.extent)
    return shaped(o.Concat(*before, inner, *after, axis=axis), x.shape)


def write(o: Builder, x: Wire, view: View, part: Wire) -> Wire | None:
    """The dense `x` with `part` in a view of it. None unless the view is a box without gaps."""
    stored = as_stored(view)
    box = _box(math.prod(x.shape), stored.view)
    repeats = not same(math.prod(stored.view.shape), math.prod(view.shape))
    if repeats or not box or not all(same(r.step, 1) for r in box):
        return None
    part = _flipped(o, o.transpose(o.reshape(part, view.shape), stored.order), stored.flipped)
    part = o.reshape(part, tuple(r.length for r in box))
    return _replaced(o, o.reshape(x, tuple(r.extent for r in box)), box, part)
