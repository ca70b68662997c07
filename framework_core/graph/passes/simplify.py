"""Constant folding and common subexpressions."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from device_sdk.host import DType, Error, HostArray, views
from device_sdk.host.ops import OpDef, check_indices
from device_sdk.host.symbolic import key, symbols_of
from framework_core.graph import dialects
from framework_core.graph.data import Data
from framework_core.graph.ir import Graph, Operation, Value, types_of
from framework_core.graph.passes.editing import sweep

#: A result is folded if it has at most this many elements, or no more than its operands have.
_FOLD_LIMIT = 1 << 16


def _evaluated(
    op: OpDef, operands: Sequence[Any], attributes: Any, position: int, dtype: DType
) -> HostArray:
    given = [x.host() if isinstance(x, Data) else x for x in operands]
    if any(spec.indexes for spec in op.inputs):
        extent = op.lower(given, attributes)[0].indexed_extent
        check_indices(next(x for s, x in zip(op.inputs, given, strict=False) if s.indexes), extent)
    return np.asarray(op.evaluate(*given, **attributes)[position], dtype, order="C")


def _updated(source: Data, part: Data, attributes: Any) -> HostArray:
    values = source.host().copy()
    views.host_view(values, attributes["layout"], attributes["offset"])[...] = part.host()
    return values


def fold(graph: Graph, op: Operation) -> list[Value] | None:
    """Constants for the results of an operation on constants. The reference computes them."""
    is_update = op.name == "graph.update" and op.values[0].layout.contiguous
    if op.has_side_effects or not (op.definition or is_update):
        return None
    if not all(x.source[0].made_by("graph.constant") for x in op.values):
        return None
    operands: list[Any] = [x.data if isinstance(x, Value) else x for x in op.operands]
    if graph.symbols and (
        any(x.data is None for x in op.values) or symbols_of(*op.attributes.values())
    ):
        return None
    sources = [x for x in operands if isinstance(x, Data)]
    held = sum((x.layout.high - x.layout.low) // x.layout.dtype.itemsize for x in sources)
    if sum(x.layout.size for x in op.results) > max(held, _FOLD_LIMIT):
        return None
    literals = [Data if isinstance(x, Data) else x for x in operands]
    results = []
    for position, result in enumerate(op.results):
        if op.definition:
            compute = functools.partial(
                _evaluated, op.definition, operands, op.attributes, position, result.layout.dtype
            )
            recipe = (op.name, literals, op.attributes, position)
        else:
            compute = functools.partial(_updated, sources[0], sources[1], op.attributes)
            where = op.attributes["layout"]
            recipe = (op.name, [where.shape, where.strides], op.attributes, position)
        data = Data.derived(graph.device, result.layout, repr(recipe), sources, compute)
        results.append(graph.constant(data))
    return results


def _with_literals(graph: Graph, op: Operation) -> Sequence[Value] | None:
    """The operation with a number in place of a constant that is one, if that changes no type."""
    if not op.definition or not op.signature:
        return None
    for position, (spec, x) in enumerate(zip(op.definition.inputs, op.operands, strict=False)):
        data = x.data if spec.scalar and isinstance(x, Value) else None
        if data and (number := data.number()) is not None:
            operands = [*op.operands[:position], number, *op.operands[position + 1 :]]
            try:
                other = dialects.infer(graph.device, op.name, types_of(operands), op.attributes)
            except Error:
                continue
            seen = op.signature.inputs[position]
            if other.signature == op.signature and seen and seen.dtype == data.layout.dtype:
                return graph.add(op.name, *operands, **op.attributes).results
    return None


def fold_constants(graph: Graph, *, dequantizing: bool = False) -> None:
    """A weight stays in 8 bits, for an integer product to find, unless `dequantizing`."""

    def visit(op: Operation) -> Sequence[Value] | None:
        if op.name == "dsdk.dequantize" and not dequantizing:
            return None
        return fold(graph, op) or _with_literals(graph, op)

    sweep(graph, visit)


def _identity(op: Operation) -> Hashable:
    if op.name == "graph.constant":
        return op.attributes["data"].key  # type: ignore[no-any-return]
    operands = tuple(x if type(x) is Value else repr(x) for x in op.operands)
    attributes = (
        repr(op.signature.attributes) if op.signature else (*map(key, op.attributes.values()),)
    )
    return op.name, operands, attributes, tuple(x.type for x in op.results)


def merge_common_subexpressions(graph: Graph) -> None:
    first: dict[Hashable, Operation] = {}

    def visit(op: Operation) -> Sequence[Value] | None:
        if op.has_side_effects or op.name == "graph.empty":
            return None
        earlier = first.setdefault(_identity(op), op)
        return None if earlier is op else earlier.results

    sweep(graph, visit)
