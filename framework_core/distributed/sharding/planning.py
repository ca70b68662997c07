"""Chooses, among the ways that an op's axis labels allow, the one that moves the fewest bytes."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from device_sdk.host import Layout, Shape, dtypes
from device_sdk.host.ops import CATALOGUE, Axes, Labels, OpDef
from framework_core.distributed.sharding.geometry import TERMS, WHOLE, Part, Split, Spread, nests
from framework_core.distributed.sharding.resharding import cost


class Operand(NamedTuple):
    layout: Layout
    spread: Spread


class Plan(NamedTuple):
    operands: tuple[Spread, ...]  # what each must be resharded to
    result: Layout
    spread: Spread
    contracted: tuple[int, ...]  # the dims that split a label which the result lacks


class _Way(NamedTuple):
    """A way to run an op along one dim."""

    operands: tuple[Part, ...]
    result: Part
    contracts: bool = False


def _aligned(labels: Labels, shapes: Sequence[Shape], result: Shape) -> list[Axes]:
    """One label for each axis of each operand. An axis that is broadcast has none."""
    given = [
        [*[None] * len(shape), *axes][len(axes) :]
        for axes, shape in zip(labels.operands, shapes, strict=False)
    ]
    pairs = [list(zip(*both, strict=True)) for both in zip(given, shapes, strict=True)]
    long = {
        label
        for label, n in itertools.chain(*pairs, zip(labels.result, result, strict=True))
        if n > 1
    }
    return [[None if n == 1 and label in long else label for label, n in axes] for axes in pairs]


def _ways(
    op: OpDef, labels: Labels, operands: Sequence[Any], result: Layout, dim: int, out: Spread | None
) -> Iterator[_Way]:
    """All whole; each split that a tensor of the call has already; and terms left as terms."""
    yield _Way((WHOLE,) * len(operands), WHOLE)
    tensors = {i: x for i, x in enumerate(operands) if isinstance(x, Operand)}
    shapes = [tensors[i].layout.shape if i in tensors else () for i in range(len(operands))]
    axes = _aligned(labels, shapes, result.shape)
    present = [(axes[i], x.spread[dim]) for i, x in tensors.items()]
    present += [(labels.result, out[dim])] if out else []
    found = [(own[part.axis], part.bounds) for own, part in present if isinstance(part, Split)]
    for label, bounds in dict.fromkeys(item for item in found if item[0] is not None):
        parts = [Split(own.index(label), bounds) if label in own else WHOLE for own in axes]
        if label in labels.result:
            yield _Way(tuple(parts), Split(labels.result.index(label), bounds))
        elif op.combine:
            lazy = op.combine == "sum" and result.dtype not in dtypes.HALVES
            yield _Way(tuple(parts), TERMS if lazy else WHOLE, True)
        elif result.dtype != dtypes.bool_:
            yield _Way(
                tuple(TERMS if i in labels.added else p for i, p in enumerate(parts)), TERMS, True
            )
    linear = [tensors.get(i) for i in op.linear]
    if all(x and x.layout.dtype == result.dtype for x in linear) and any(
        x and x.spread[dim] is TERMS for x in linear
    ):
        yield _Way((TERMS,) * len(operands), TERMS)


def _price(
    way: _Way, operands: Sequence[Any], result: Layout, dim: int, out: Spread | None, ranks: int
) -> tuple[float, int]:
    """The bytes that move; then, to break ties, how much of the work every rank repeats."""
    moves = [
        (x.layout, x.spread[dim], part)
        for x, part in zip(operands, way.operands, strict=True)
        if isinstance(x, Operand)
    ]
    moves += [(result, way.result, out[dim])] if out else []
    moved = sum(x.size * x.dtype.itemsize * cost(old, new, ranks) for x, old, new in moves)
    return moved, not any(isinstance(part, Split) for part in (*way.operands, way.result))


@functools.lru_cache(4096, typed=True)
def plan(
    name: str,
    mesh: Shape,
    operands: tuple[Any, ...],
    out: Spread | None,
    has_float64: bool = True,
    /,
    **keywords: Any,
) -> Plan | None:
    """An operand is an `Operand`, the type of a scalar, or None. Without a plan, all is whole."""
    layouts = [x.layout if isinstance(x, Operand) else x for x in operands]
    op = CATALOGUE[name]
    signature = op.signature(layouts, keywords, has_float64)
    result = Layout(signature.outputs[0].dtype, signature.result_shapes[0])
    ranks = [len(x.shape) if isinstance(x, Layout) else 0 for x in layouts]
    is_empty = any(isinstance(x, Layout) and not x.size for x in (*layouts, result))
    if is_empty or len(op.outputs) > 1:
        return None
    if not (labels := op.label_axes(ranks, len(result.shape), keywords)):
        return None
    choices = [
        [
            (_price(way, operands, result, dim, out, extent), way)
            for way in _ways(op, labels, operands, result, dim, out)
        ]
        for dim, extent in enumerate(mesh)
    ]
    plans = []
    for choice in itertools.product(*choices):
        prices, ways = zip(*choice, strict=True)
        spreads = tuple(zip(*(way.operands for way in ways), strict=True))
        spread = tuple(way.result for way in ways)
        if all(map(nests, (*spreads, spread))):
            contracted = tuple(dim for dim, way in enumerate(ways) if way.contracts)
            total = tuple(map(sum, zip(*prices, strict=True)))
            plans.append((total, Plan(spreads, result, spread, contracted)))
    return min(plans, key=lambda priced: priced[0])[1]
