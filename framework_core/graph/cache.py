"""Compiles each trace once. Traces that differ only in numbers and uploaded values share a graph.

The first of its kind is compiled as it is, with its literals folded. When another has different
values, those that differ become inputs of a second graph, which then serves any values for them.
"""

import struct
import threading
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from device_sdk.host import Array, transfer
from device_sdk.host.backends import Backend
from framework_core.graph.buckets import Bucketed
from framework_core.graph.compiled import Compiled, Symbolic
from framework_core.graph.data import Data
from framework_core.graph.ir import Graph, Operation, Value


class Runnable(NamedTuple):
    compiled: Compiled | Symbolic
    varying: list[Any]  # what its runs take after the inputs of the graph that was asked for


class _Literal(NamedTuple):
    op: Operation
    position: int  # of the operand, or -1 for an uploaded constant
    bits: Hashable


class _Variant(NamedTuple):
    compiled: Compiled | Symbolic
    bits: list[Hashable]  # of each literal, or None where it is an input

    def serves(self, literals: Sequence[_Literal]) -> bool:
        return all(own in (None, x.bits) for own, x in zip(self.bits, literals, strict=True))


def _structure(graph: Graph) -> tuple[Hashable, list[_Literal]]:
    """The graph without the literals that could be inputs, and those."""
    numbers = {value: number for number, value in enumerate(graph.inputs)}
    types = tuple(x.type for x in graph.inputs)
    parts: list[Any] = [graph.device, types]
    if graph.symbols:  # each trace has its own, so they are known by their names
        parts[1] = repr(types), *((x.name, x.min, x.max) for x in graph.symbols.symbols)
    literals: list[_Literal] = []
    for op in graph:
        parts += op.name, op.location
        for position, x in enumerate(op.operands):
            if type(x) is Value:
                parts.append(numbers[x])
            elif type(x) in (int, float):
                parts.append(type(x))
                bits = struct.pack("d", x) if type(x) is float else x
                literals.append(_Literal(op, position, bits))
            else:
                parts.append(repr(x))
        if op.name != "graph.constant" and graph.symbols:
            parts.append(repr(op.attributes))
        elif op.name != "graph.constant":  # the text tells 0.0 from -0.0
            parts += *op.attributes.items(), op.definition and repr(op.attributes)
        elif (data := op.attributes["data"]).is_upload:
            parts.append(data.layout)
            literals.append(_Literal(op, -1, data.key))
        else:
            parts.append(data)
        for result in op.results:
            numbers[result] = len(numbers)
    return (*parts, tuple(numbers[x] for x in graph.outputs)), literals


def _lift(graph: Graph, literals: Sequence[_Literal]) -> None:
    for op, position, _ in literals:
        if position >= 0:
            op.operands[position] = graph.input(type(op.operands[position]))
        else:
            op.results[0].maker = None
            graph.inputs.append(op.results[0])
    gone = {x.op for x in literals if x.position < 0}
    graph.operations = [op for op in graph if op not in gone]


def _value(literal: _Literal) -> Any:
    if literal.position >= 0:
        return literal.op.operands[literal.position]
    data: Data = literal.op.attributes["data"]
    return transfer.from_host(Array, data.device, data.host())


class GraphCache:
    """Keeps the graphs of `size` structures, and drops the one used longest ago."""

    def __init__(self, size: int, optimize: bool) -> None:
        self._size, self._optimize = size, optimize
        self._variants: OrderedDict[Hashable, list[_Variant]] = OrderedDict()
        self._lock = threading.Lock()
        self.compile_count = 0

    def _count(self) -> None:
        self.compile_count += 1

    def _new(self, graph: Graph) -> Compiled | Symbolic:
        self._count()
        if graph.symbols:
            backend = Backend.of(graph.device)  # without a kernel, padding is compiled too
            kind = Bucketed if backend.compiles_each_shape and backend.has_kernels else Symbolic
            return kind(graph, self._optimize, self._count)
        return Compiled(graph, optimize=self._optimize)

    def compile(self, graph: Graph, inputs: Sequence[Any]) -> Runnable:
        """`inputs` are like those of every run. The graph is not the caller's afterwards."""
        if not self._size:
            return Runnable(self._new(graph), [])
        structure, literals = _structure(graph)
        key = structure, *((x._offset > 0, x._constant) for x in inputs if isinstance(x, Array))
        with self._lock:
            variants = self._variants.setdefault(key, [])
            self._variants.move_to_end(key)
            if len(self._variants) > self._size:
                self._variants.popitem(last=False)
            found = next((x for x in variants if x.serves(literals)), None)
            bits = [x.bits for x in literals] if found is None else found.bits
            if found is None and variants:
                bits = [x if x == y else None for x, y in zip(bits, variants[-1].bits, strict=True)]
            lifted = [x for x, own in zip(literals, bits, strict=True) if own is None]
            varying = [_value(x) for x in lifted]
            if found is None:
                _lift(graph, lifted)
                found = _Variant(self._new(graph), bits)
                variants[1:] = [found]
        return Runnable(found.compiled, varying)
