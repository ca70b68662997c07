"""Turns a graph's nodes into ONNX operators, and its inputs into ONNX inputs and weights."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from device_sdk import dtypes
from device_sdk.dtypes import HostArray
from device_sdk.errors import UnsupportedError
from device_sdk.ops import CATALOGUE
from device_sdk.ops.definition import as_tuple
from device_sdk.plugin._graphs import Graph, Node
from device_sdk.plugin._kernels import Call, Tensor
from device_sdk.plugin.onnx import _views
from device_sdk.plugin.onnx._builder import Builder, Dialect, Wire, shaped
from device_sdk.plugin.onnx._extents import Extent, Extents, is_static
from device_sdk.plugin.onnx._rules.rule import Rule
from device_sdk.plugin.onnx._views import View
from device_sdk.symbolic.integers import Quotient, quotient, same, simplified


class IndexCheck(NamedTuple):
    """Indices that must lie in [-extent, extent). ONNX leaves open what others do."""

    indices: Wire
    extent: Extent
    position: int | None  # the graph's input that holds them; None if the model computes them


def alone(call: Call) -> Graph:
    """The graph of one call."""
    inputs = tuple(filter(None, call.inputs))
    numbers = iter(range(len(inputs)))
    reads = tuple(next(numbers) if x else None for x in call.inputs)
    results = tuple(range(len(inputs), len(inputs) + len(call.outputs)))
    node = Node(call, reads, results, (0,) * len(reads))
    none = (None,) * len(results), (None,) * len(inputs)
    return Graph((node,), inputs, call.outputs, results, *none)


def stored(x: Tensor, *, is_weight: bool = False) -> _views.Stored:
    """A weight is reversed beforehand, since a compiler would only fold that into a copy."""
    own = _views.as_stored(View(x.shape, x.strides))
    if not (is_weight and own.flipped):
        return own
    strides = tuple(x.strides[axis] for axis in own.order)
    return _views.Stored(View(own.view.shape, strides), (), own.order)


def _broadcast(shapes: Sequence[Extents]) -> Extents:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    return tuple(next((n for n in column if not same(n, 1)), 1) for column in columns)


class Export:
    """Each input is dense, with its axes in the order that they have in memory.

    A value may have the extent 1, or no axis at all, where the graph's value only repeats.
    """

    def __init__(
        self,
        graph: Graph,
        rules: Mapping[str, Rule],
        dialect: Dialect,
        constants: Mapping[int, HostArray],
    ) -> None:
        self.graph, self.rules, self.tensors = graph, rules, graph.values
        self.o = o = Builder(dialect, self._symbolic)
        self.checks: list[IndexCheck] = []
        self.symbols: dict[str, tuple[Wire, Extent]] = {}  # those that are inputs of their own
        self.stored = [stored(x, is_weight=i in constants) for i, x in enumerate(graph.inputs)]
        self.inputs = [self._input(i, x, constants.get(i)) for i, x in enumerate(graph.inputs)]
        self._values = [
            wire if x.is_scalar else _views.unpack(o, wire, layout)
            for wire, x, layout in zip(self.inputs, graph.inputs, self.stored, strict=True)
        ]
        #: The values that are an iota, or a copy of a view of one, and so name a view's elements.
        self._positions: dict[int, tuple[View, Extent]] = {}
        for node in graph.nodes:
            self._note_positions(node)
            self._values += self._update(node) or self._emit(node)
        self.outputs = [self._whole(value) for value in graph.results]

    def _symbolic(self, extent: Extent) -> Wire:
        """As a vector of one element: an input's extent if it is one, else computed."""
        o, extent = self.o, simplified(extent)
        if is_static(extent):
            return o.vector((extent,))
        for x in self.inputs:
            for axis, n in enumerate(x.shape):
                if same(n, extent):
                    return o.Shape(x, start=axis, end=axis + 1)
        symbols, ((atoms, factor), *others) = extent.symbols, extent.terms
        if others:
            first = symbols.number(extent.terms[:1])
            return o.Add(self._symbolic(first), self._symbolic(extent - first))
        if factor != 1 or len(atoms) > 1:
            part = factor if factor != 1 else symbols.number(((atoms[:1], 1),))
            return o.Mul(self._symbolic(quotient(extent, part)), self._symbolic(part))
        if isinstance(atom := symbols.atoms[atoms[0]], Quotient):
            a, b = (self._symbolic(symbols.number(terms)) for terms in atom)
            return o.Div(o.Sub(a, o.Mod(a, b)), b)  # Div alone would round towards 0
        given = Wire(dtypes.int64, (1,), name=f"extent_{atom.name}")
        return self.symbols.setdefault(atom.name, (given, extent))[0]

    def _input(self, position: int, x: Tensor, array: HostArray | None) -> Wire:
        shape = () if x.is_scalar else self.stored[position].view.shape
        name = f"{'input' if array is None else 'weight'}_{position}"
        return Wire(x.dtype, shape, array=array, name=name)

    def _whole(self, value: int) -> Wire:
        return self.o.expand(self._values[value], self.tensors[value].shape)

    def _view(self, node: Node, position: int) -> View:
        x = node.call.inputs[position]
        assert x is not None
        return View(x.shape, x.strides, quotient(node.offsets[position], x.dtype.itemsize))

    def _read(self, node: Node, position: int) -> Wire:
        value = node.inputs[position]
        x = node.call.inputs[position]
        view = self._view(node, position)
        assert value is not None
        assert x is not None
        whole = self.tensors[value]
        if x.dtype != whole.dtype:
            raise UnsupportedError("ONNX cannot read one dtype's bits as another's")
        as_defined = same((*x.shape, *x.strides, view.offset), (*whole.shape, *whole.strides, 0))
        return self._values[value] if as_defined else _views.read(self.o, self._whole(value), view)

    def _note_positions(self, node: Node) -> None:
        source, (made, *_) = next(iter(node.inputs), None), node.call.outputs
        if node.call.op == "dsdk.iota" and made.dtype in (dtypes.int32, dtypes.int64):
            self._positions[node.outputs[0]] = View(made.shape, (1,)), made.size
        elif node.call.op == "dsdk.copy" and source in self._positions:
            view, size = self._positions[source]
            if same((*view.shape, *view.strides, view.offset), (size, 1, 0)):
                self._positions[node.outputs[0]] = self._view(node, 0), size

    def _update(self, node: Node) -> list[Wire] | None:
        """A scatter to the positions of a view is how the host writes into a part of a value."""
        if node.call.op != "dsdk.scatter" or node.inputs[1] not in self._positions:
            return None
        (view, size), indices = self._positions[node.inputs[1]], self._view(node, 1)
        flat = (*node.call.outputs[0].shape, *indices.shape, indices.offset)
        if not (same(flat, (size, math.prod(view.shape), 0)) and _views.is_dense(indices)):
            return None
        o = self.o
        x, part = o.expand(self._read(node, 0), (size,)), self._read(node, 2)
        part = o.expand(part, indices.shape)
        if written := _views.write(o, x, view, part):
            return [o.reshape(written, (size,))]
        positions = o.expand(self._read(node, 1), indices.shape)
        return [shaped(o.ScatterElements(x, positions, part, axis=0), (size,))]

    def _guarded(self, node: Node, position: int, indices: Wire) -> Wire:
        source, value = node.call.inputs[0], node.inputs[position]
        assert source is not None
        assert value is not None
        extent, o = source.shape[node.call.attributes["axis"]], self.o
        given = value < len(self.inputs)
        self.checks.append(IndexCheck(indices, extent, value if given else None))
        if given:
            return indices
        low, high = (o.cast(o.scalar(n), indices.dtype) for n in (-extent, extent - 1))
        return shaped(o.Clip(indices, low, high), indices.shape)

    def _emit(self, node: Node) -> list[Wire]:
        call, o = node.call, self.o
        rule, op = self.rules[call.op], CATALOGUE.get(call.op.removeprefix("dsdk."))
        elementwise = op is not None and op.elementwise
        operands: list[Wire | None] = []
        for position, x in enumerate(call.inputs):
            if x is None:
                operands.append(None)
                continue
            wire = self._read(node, position)
            if op and op.inputs[position].indexes:
                wire = self._guarded(node, position, wire)
            wire = o.cast(wire, rule.widens.get(x.dtype, x.dtype))
            if full := 0 if elementwise else rule.full_axes.get(position, len(x.shape)):
                wire = o.expand(wire, _broadcast([wire.shape, x.shape[-full:]]))
            operands.append(wire)
        o.results = call.outputs
        results = as_tuple(rule.emit(o, *operands, **call.attributes))
        shapes = [x.shape for x in call.outputs]
        if elementwise:
            shapes = [_broadcast([x.shape for x in operands if x])]
        typed = zip(results, shapes, call.outputs, strict=True)
        return [o.cast(shaped(wire, shape), np.dtype(x.dtype)) for wire, shape, x in typed]
