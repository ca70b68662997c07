"""View arithmetic: reshaping, transposing, slicing and broadcasting without moving data.

Any extent may be symbolic. No function asks whether it is 1 unless the result depends on that.
"""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from device_sdk._native import Layout
from device_sdk.dtypes import HostArray, Shape
from device_sdk.errors import DTypeError, InvalidArgumentError, OutOfRangeError
from device_sdk.symbolic.integers import SymInt, example, quotient, same, stretches


def describe(layout: Layout) -> str:
    """`float32[8,128]`."""
    return f"{layout.dtype}[{','.join(map(str, layout.shape))}]"


def as_int(value: Any, what: str) -> int:
    try:
        return value if type(value) is SymInt else operator.index(value)  # type: ignore[return-value]
    except TypeError:
        raise DTypeError(f"{what} must be an integer, not {value!r}") from None


def as_shape(shape: int | Sequence[int]) -> Shape:
    extents = shape if isinstance(shape, tuple | list) else (shape,)
    return tuple(as_int(extent, "an extent") for extent in extents)


def normalize_axis(axis: int, rank: int) -> int:
    axis = as_int(axis, "an axis")
    if not -rank <= axis < rank:
        raise OutOfRangeError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def normalize_axes(axes: int | Sequence[int] | None, rank: int) -> Shape:
    """Distinct non-negative axes in the order given; None means all."""
    if axes is None:
        return tuple(range(rank))
    listed = axes if isinstance(axes, tuple | list) else (axes,)
    result = tuple(normalize_axis(axis, rank) for axis in listed)
    if len(set(result)) != len(result):
        raise InvalidArgumentError(f"axes {axes} name an axis twice")
    return result


def with_extent(shape: Shape, axis: int, extent: int) -> Shape:
    return (*shape[:axis], extent, *shape[axis + 1 :])


def _is_one(extent: int) -> bool:
    return extent == 1 if type(extent) is int else same(extent, 1)


def broadcast_shapes(*shapes: Shape) -> Shape:
    result = []
    for column in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        extents = [n for n in column if not _is_one(n)] or [1]
        whole = next((n for n in extents if example(n) != 1), extents[0])
        if not all(n is whole or n == whole or stretches(n) for n in extents):
            listed = " and ".join(map(str, shapes))
            raise InvalidArgumentError(f"shapes {listed} do not broadcast")
        result.append(whole)
    return tuple(reversed(result))


def broadcast_to(layout: Layout, shape: Shape) -> Layout:
    if same(layout.shape, shape):
        return layout
    added = len(shape) - len(layout.shape)
    pairs = zip(layout.shape, shape[max(added, 0) :], strict=False)
    if added < 0 or not all(_is_one(n) or n == m or stretches(n) for n, m in pairs):
        raise InvalidArgumentError(f"shape {layout.shape} does not broadcast to {shape}")
    kept = (0 if _is_one(n) else step for n, step in zip(layout.shape, layout.strides, strict=True))
    return Layout(layout.dtype, shape, (0,) * added + tuple(kept))


def permute(layout: Layout, axes: Sequence[int]) -> Layout:
    order = normalize_axes(axes, len(layout.shape))
    if len(order) != len(layout.shape):
        raise InvalidArgumentError(f"{tuple(axes)} does not permute the axes of {describe(layout)}")
    shape, strides = layout.shape, layout.strides
    return Layout(layout.dtype, tuple(shape[a] for a in order), tuple(strides[a] for a in order))


def resolve_shape(layout: Layout, shape: Shape) -> Shape:
    """`shape` with its -1 worked out, checked to hold the layout's elements."""
    resolved = shape
    known = math.prod(extent for extent in shape if extent != -1)
    if shape.count(-1) == 1 and known > 0:
        resolved = tuple(layout.size // known if extent == -1 else extent for extent in shape)
    if any(extent < 0 for extent in resolved) or math.prod(resolved) != layout.size:
        raise InvalidArgumentError(f"cannot reshape {describe(layout)} to {shape}")
    return resolved


def reshape(layout: Layout, shape: Shape) -> Layout | None:
    """The same elements under another shape, or None if that takes a copy."""
    shape = resolve_shape(layout, shape)
    if layout.contiguous:
        return Layout(layout.dtype, shape)
    # Merge axes that step evenly into runs; each new axis must then lie within one run.
    runs: list[tuple[int, int]] = []
    for extent, stride in zip(layout.shape, layout.strides, strict=True):
        if not _is_one(extent):
            outer = runs.pop()[0] if runs and same(runs[-1][1], extent * stride) else 1
            runs.append((outer * extent, stride))
    strides = []
    left, step = 1, 0
    for extent in reversed(shape):
        if runs and _is_one(left) and not _is_one(extent):
            left, step = runs.pop()
        if (left := quotient(left, extent)) is None:
            return None
        strides.append(step)
        step *= extent
    return Layout(layout.dtype, shape, tuple(reversed(strides)))


def index(layout: Layout, key: Any) -> tuple[Layout, int]:
    """Applies integers, slices, None and an ellipsis. Returns the view and its byte offset."""
    keys = key if isinstance(key, tuple) else (key,)
    unnamed = len(layout.shape) - sum(k is not None and k is not ... for k in keys)
    ellipses = sum(k is ... for k in keys)
    if unnamed < 0 or ellipses > 1:
        raise OutOfRangeError(f"too many indices for {describe(layout)}")
    axes = list(zip(layout.shape, layout.strides, strict=True))[::-1]
    result: list[tuple[int, int]] = []
    offset = 0
    for item in keys if ellipses else (*keys, ...):
        if item is None:
            result.append((1, 0))
        elif item is ...:
            result += [axes.pop() for _ in range(unnamed)]
        elif isinstance(item, slice):
            extent, stride = axes.pop()
            start, count, step = _slice_range(item, extent)
            offset += start * stride
            result.append((count, 0 if type(count) is int and count < 2 else stride * step))
        else:
            extent, stride = axes.pop()
            position = as_int(item, "an index")
            if not -extent <= position < extent:
                raise OutOfRangeError(f"index {position} is out of range for an axis of {extent}")
            offset += (position + extent if position < 0 else position) * stride
    view = Layout(layout.dtype, tuple(n for n, _ in result), tuple(s for _, s in result))
    return view, offset * layout.dtype.itemsize if view.size else 0


def _symbolic_range(item: slice, extent: int) -> tuple[int, int, int]:
    """As `range` has it. Where an end lies on the limit, the guard allows the usual case."""
    step = range(0)[:: item.step].step
    first, last = (0, extent) if step > 0 else (-1, extent - 1)

    def clamped(end: Any, default: int) -> int:
        if end is None:
            return default
        end = as_int(end, "a slice's end")
        return max(end + extent, first) if end < 0 else min(end, last)

    start, stop = (first, last) if step > 0 else (last, first)
    start, stop = clamped(item.start, start), clamped(item.stop, stop)
    distance = stop - start if step > 0 else start - stop
    return start, (distance - 1) // abs(step) + 1 if distance > 0 else 0, step


def _slice_range(item: slice, extent: int) -> tuple[int, int, int]:
    """The first position, how many there are, and the step."""
    try:
        if SymInt in (type(extent), type(item.start), type(item.stop)):
            return _symbolic_range(item, extent)
        taken = range(extent)[item]
        return taken.start, len(taken), taken.step
    except ValueError as error:
        raise InvalidArgumentError(str(error)) from None
    except TypeError as error:
        raise DTypeError(str(error)) from None


def may_overlap_itself(layout: Layout) -> bool:
    """False only if no two elements share an address."""
    if layout.contiguous:
        return False
    reach, axes = 0, zip(map(abs, layout.strides), layout.shape, strict=True)
    for stride, extent in sorted(axes, key=lambda axis: (example(axis[0]), example(axis[1]))):
        if not _is_one(extent) and stride <= reach and extent > 1:
            return layout.size > 0
        reach += stride * (extent - 1)
    return False


def span(layout: Layout) -> Layout:
    """Every element from a view's lowest address to its highest. It starts at `layout.low`."""
    return Layout(layout.dtype, ((layout.high - layout.low) // layout.dtype.itemsize,))


def host_view(memory: HostArray, layout: Layout, offset: int) -> HostArray:
    """A NumPy view with this layout, whose first element is `offset` bytes into `memory`."""
    if layout.size == 0:
        return np.empty(layout.shape, layout.dtype)
    strides = tuple(stride * layout.dtype.itemsize for stride in layout.strides)
    raw = memory.reshape(-1).view(np.uint8)
    return np.ndarray(layout.shape, layout.dtype, raw.data, offset, strides)
