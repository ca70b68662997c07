"""The calls that real models make, from a table, cut down to a budget and filled with values."""

import functools
import itertools
import json
import math
from collections.abc import Iterator, Mapping
from importlib import resources
from typing import Any, NamedTuple

import numpy as np

from device_sdk import dtypes
from device_sdk._native import Layout
from device_sdk.conformance.harness import costs
from device_sdk.dtypes import DType, HostArray, Shape
from device_sdk.errors import Error
from device_sdk.ops import CATALOGUE
from device_sdk.ops.definition import OpDef
from device_sdk.ops.sampling import Draw, Sample

TABLE = resources.files("device_sdk.conformance") / "real_calls.jsonl"


class RealCall(NamedTuple):
    model: str
    shapes: tuple[Shape | None, ...]
    #: For each operand, the ranks of its strides: 1 for the smallest, and 0 where it is broadcast.
    orders: tuple[Shape, ...]
    keywords: Mapping[str, Any]


def family_of(op: OpDef) -> object:
    """Ops of one family can take each other's calls."""
    return len(op.inputs) if op.elementwise else (tuple(x.name for x in op.inputs), *op.attributes)


@functools.cache
def _table() -> dict[str, list[RealCall]]:
    calls: dict[str, list[RealCall]] = {}
    for name, model, operands, keywords in map(json.loads, TABLE.read_text().splitlines()):
        shapes = tuple(x and tuple(x[0]) for x in operands)
        orders = tuple(tuple(map(int, x[1])) if x else () for x in operands)
        given = {key: tuple(x) if isinstance(x, list) else x for key, x in keywords.items()}
        calls.setdefault(name, []).append(RealCall(model, shapes, orders, given))
    return calls


def calls_of(op: OpDef) -> list[RealCall]:
    """The op's own. If those are few, its family's too."""
    own = _table().get(op.name, [])
    if op.combine == "prod":  # as many factors as a model has terms would overflow
        return own
    kin = (name for name in _table() if family_of(CATALOGUE[name]) == family_of(op))
    others = [call for name in kin if name != op.name for call in _table()[name]]
    return own + others * (op.elementwise or len(own) < 8)


def in_turn(calls: list[RealCall], rng: np.random.Generator) -> tuple[list[RealCall], int]:
    """Shuffled, but starting with one call of each kind; and the number of kinds.

    Calls of a kind have the same small attributes, and the same window if they have any.
    """
    kinds: dict[str, list[RealCall]] = {}
    for call in (calls[i] for i in rng.permutation(len(calls))):
        small = {k: np.minimum(x, 17) for k, x in call.keywords.items() if k != "input_size"}
        window = (
            (call.shapes[1] or ())[2:] if "groups" in small and "kernel_size" not in small else ()
        )
        kinds.setdefault(repr((small, window)), []).append(call)
    turns = itertools.zip_longest(*kinds.values())
    return [call for turn in turns for call in turn if call], len(kinds)


def _layouts(call: RealCall, like: Sample) -> list[Layout | None]:
    """An optional operand is there only if the sample has it too."""
    pairs = zip(call.shapes, like.operands, strict=False)
    return [None if s is None or x is None else Layout(x.dtype, s) for s, x in pairs]


def _keywords(op: OpDef, call: RealCall, like: Sample) -> dict[str, Any]:
    return {**like.keywords, **{key: x for key, x in call.keywords.items() if key in op.keywords}}


def _like(op: OpDef, dtype: DType, draw: Draw) -> Sample:
    """The sample that lends a real call its dtypes, and the distribution of its values."""
    small = Draw(draw.seed, "prime", draw.values, draw.turn)
    small.rng = draw.rng
    return op.sample(small, dtype)


def _halved(
    op: OpDef, call: RealCall, rank: int, keywords: Mapping[str, Any]
) -> Iterator[RealCall]:
    """With one extent halved wherever it occurs: by the op's labels, or else by its number."""

    def half(n: int) -> int:
        return n // 32 * 16 if n % 16 == 0 and n > 16 else n // 2 | (n > 5)

    shapes = [shape or () for shape in call.shapes]
    labels = op.label_axes([*map(len, shapes)], rank, keywords)
    named = [
        [None] * (len(shape) - len(own)) + [*own][max(len(own) - len(shape), 0) :]
        for shape, own in zip(shapes, labels.operands if labels else (), strict=False)
    ]
    by_label = dict.fromkeys(x for own in named for x in own if x is not None)
    by_number = sorted({n for shape in shapes for n in shape if n > 16})
    groups: list[tuple[Any, Any]] = [
        *((named, x) for x in by_label),
        *((shapes, n) for n in by_number),
    ]
    for marks, mark in groups:
        smaller = tuple(
            shape
            and tuple(
                half(n) if x == mark and n > 1 else n for n, x in zip(shape, own, strict=True)
            )
            for shape, own in zip(call.shapes, marks, strict=False)
        )
        given = dict(call.keywords)
        for key, x in given.items() if marks is shapes else ():
            if isinstance(x, tuple):
                given[key] = tuple(half(n) if n == mark else n for n in x)
            elif x == mark and isinstance(x, int):
                given[key] = half(x)
        if smaller != call.shapes and len(smaller) == len(call.shapes):
            yield call._replace(shapes=smaller, keywords=given)


def fitted(op: OpDef, dtype: DType, call: RealCall, draw: Draw, budget: float) -> RealCall | None:
    """The call, with as few extents cut as the budget allows. None if the op does not take it."""
    like = _like(op, dtype, draw)

    def cost(each: RealCall) -> float:
        if op.name == "scatter" and np.less(each.shapes[0] or (), each.shapes[1] or ()).any():
            return math.inf  # its indices could not be distinct
        try:
            return sum(
                costs.terms_of(op, _layouts(each, like), _keywords(op, each, like), {}).values()
            )
        except Error:
            return math.inf

    if (price := cost(call)) == math.inf:
        return None
    keywords = _keywords(op, call, like)
    rank = len(op.signature(_layouts(call, like), keywords).result_shapes[0])
    while price > budget:
        # Leading axes come first, since a model's rows and batch vary anyway.
        options = [*_halved(op, call, rank, keywords)]
        order = np.argsort(draw.rng.random(len(options)) * np.arange(1, len(options) + 1))
        priced = ((options[i], cost(options[i])) for i in order)
        cheaper = next((pair for pair in priced if pair[1] < 0.9 * price), None)
        if cheaper is None:
            return None
        call, price = cheaper
    return call


def _resampled(draw: Draw, pool: HostArray, shape: Shape) -> HostArray:
    values = draw.rng.choice(pool.reshape(-1), min(math.prod(shape), 50_021))
    if pool.dtype in dtypes.FLOATS and pool.ndim and draw.values != "whole":
        wide = dtypes.widen(values) * draw.rng.uniform(0.7, 1, values.shape)
        values = dtypes.convert(wide, pool.dtype)  # few equal terms, which would round alike
    return np.resize(values, shape)


def sample(op: OpDef, dtype: DType, call: RealCall, draw: Draw) -> Sample:
    like = _like(op, dtype, draw)
    layouts, keywords = _layouts(call, like), _keywords(op, call, like)
    operands: list[Any] = []
    for spec, layout, pool in zip(op.inputs, layouts, like.operands, strict=False):
        if layout and spec.indexes:
            signature = op.signature(layouts, keywords)
            axis, extent = signature.attributes["axis"], signature.indexed_extent
            if op.name == "scatter" and isinstance(axis, int):
                positions = draw.distinct(layout.shape, axis, extent)
            else:
                positions = draw.indices(layout.shape, extent)
            operands.append(positions.astype(layout.dtype))
        else:
            operands.append(layout and _resampled(draw, np.asarray(pool), layout.shape))
    return Sample(operands, keywords)
