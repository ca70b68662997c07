"""Sequences and optionals.

A sequence is a list of tensors, which is never changed in place. An optional is its element, or
None. No trace is specialised on a position, since that is often a loop's counter.
"""

import itertools
from typing import Any

import numpy as np

import framework_core as fc
from device_sdk.host import DTypeError, HostArray, OutOfRangeError
from device_sdk.host.views import normalize_axis
from framework_core.array_api.manipulation import along
from framework_core.core.tensor import Tensor
from framework_core.lowering.checks import require
from framework_core.onnx.context import Context, Lowering, Value


def _items(sequence: Any) -> list[Tensor]:
    require(isinstance(sequence, list), "its first input must be a sequence")
    return list(sequence)


def _uniform(items: list[Tensor]) -> list[Tensor]:
    if len(found := {x.dtype.name for x in items}) > 1:
        raise DTypeError(f"a sequence cannot hold both {' and '.join(sorted(found))}")
    return items


def _index(position: Value | None, length: int, last: int) -> int:
    """It counts from the end if it is negative, and defaults to `last`, the highest allowed."""
    fits = position is None or (position.size == 1 and position.dtype.kind == "i")
    require(fits, "the position must be one integer")
    index = last if position is None else int(position.item())
    if not -length <= index <= last:
        raise OutOfRangeError(f"position {index} is out of range for a sequence of {length}")
    return index


def _at(ctx: Context, sequence: Any, position: Value) -> Tensor:
    items = _items(sequence)
    return items[_index(position, len(items), len(items) - 1)]


def _insert(ctx: Context, sequence: Any, x: Tensor, position: Value | None = None) -> list[Tensor]:
    items = _items(sequence)
    _uniform([*items[:1], x])
    items.insert(_index(position, len(items), len(items)), x)
    return items


def _erase(ctx: Context, sequence: Any, position: Value | None = None) -> list[Tensor]:
    items = _items(sequence)
    del items[_index(position, len(items), len(items) - 1)]
    return items


def _split(ctx: Context, x: Tensor, split: HostArray | None = None) -> list[Tensor]:
    axis = normalize_axis(ctx["axis"], x.ndim)
    extent, sizes = x.shape[axis], ctx.ints(split) or (1,)
    if split is None and not ctx["keepdims"]:
        return list(fc.unstack(x, axis=axis))
    if split is None or not split.ndim:
        require(sizes[0] > 0, "split must be positive")
        edges = [*range(0, extent, sizes[0]), extent]
    else:
        sizes = ctx.ints(split)
        fits = sum(sizes) == extent and min(sizes, default=0) >= 0
        require(fits, f"{list(sizes)} does not split {extent}")
        edges = [*itertools.accumulate(sizes, initial=0)]
    return [along(x, axis, slice(*pair)) for pair in itertools.pairwise(edges)]


def _concat(ctx: Context, sequence: Any) -> Tensor:
    require(items := _items(sequence), "the sequence is empty")
    return (fc.stack if ctx["new_axis"] else fc.concat)(items, axis=ctx["axis"])


def _element(ctx: Context, optional: Any) -> Any:
    require(optional is not None, "the optional is empty")
    return optional


LOWERINGS: dict[str, Lowering] = {
    "ConcatFromSequence": _concat,
    "Optional": lambda ctx, x=None: x,
    "OptionalGetElement": _element,
    "OptionalHasElement": lambda ctx, x=None: np.array(x is not None),
    "SequenceAt": _at,
    "SequenceConstruct": lambda ctx, *inputs: _uniform([*map(ctx.tensor, inputs)]),
    "SequenceEmpty": lambda ctx: [],
    "SequenceErase": _erase,
    "SequenceInsert": _insert,
    "SequenceLength": lambda ctx, sequence: np.array(len(_items(sequence)), np.int64),
    "SplitToSequence": _split,
}
