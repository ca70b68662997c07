"""Follows a model's nodes with polynomials for extents, to prove where a template holds.

The nodes are traced at one point meanwhile. That gives the results of all that depends on no
dynamic extent, whatever the operator, and each rule's answer is compared with the trace's.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from device_sdk.host import Device, DType, Layout, dtypes
from device_sdk.host.interception import tracing as traced_by
from framework_core.core.tensor import Tensor
from framework_core.graph import ir
from framework_core.graph.template import Point
from framework_core.graph.tracing import Tracer
from framework_core.onnx import shape_rules as rules
from framework_core.onnx.context import Value, setting, tracing
from framework_core.onnx.graph import Graph, Node, Values, step
from framework_core.onnx.operators import OPERATORS, WIDEN
from framework_core.onnx.polynomials import Polynomial, at, powers_in
from framework_core.onnx.shape_rules import Extents, Operand, Site, is_dynamic, need

#: The slot, dtype and shape of each input that is given.
Inputs = Sequence[tuple[int, DType, Extents]]

_KINDS = {operator: kind for kind, operator in OPERATORS.items()} | {WIDEN: "Identity"}


def _fakes(tracer: Tracer, device: Device, inputs: Inputs, point: Point) -> dict[int, Tensor]:
    return {
        slot: tracer.bind(Tensor._fake(device, Layout(dtype, _shape_at(shape, point))), slot)
        for slot, dtype, shape in inputs
    }


def _shape_at(shape: Extents, point: Point) -> tuple[int, ...]:
    return tuple(at(n, point) for n in shape)


def trace(model: Graph, device: Device, inputs: Inputs, point: Point) -> ir.Graph:
    """The whole model as one graph, with just these inputs. The device does nothing."""
    tracer = Tracer()
    with traced_by(tracer), setting(tracing, True):
        graph, fakes = tracer.on(device), _fakes(tracer, device, inputs, point)
        for x in fakes.values():
            tracer.contents(tracer.buffer(x))
        outputs = model.run({**fakes})
        graph.outputs = [tracer.read(model.nodes[0].ctx.tensor(x)) for x in outputs]
    need(len(graph.inputs) == len(inputs), "the model has state")
    return graph


class Proof:
    """Construction raises `UnprovenError`, or the error that the model has at the point."""

    def __init__(self, model: Graph, device: Device, inputs: Inputs, point: Point) -> None:
        self._point, self._tracer = point, Tracer()
        #: Wherever none of these is negative, all shapes and host values follow their formulas.
        self.conditions: set[Polynomial] = set()
        #: The dynamic extents of all tensors.
        self.extents: set[Polynomial] = set()
        #: The terms of all sizes and host values. Those of strides and offsets divide them.
        self.terms: set[Point] = set()
        self._dynamic: dict[int, tuple[Extents, Any]] = {}  # a shape, and perhaps formulas
        self._affected: set[int] = set()  # those, and all that is computed from them
        with traced_by(self._tracer), setting(tracing, True):
            values: Values = {**_fakes(self._tracer, device, inputs, point)}
            for slot, _, shape in inputs:
                values[slot] = self._tensor(slot, values[slot], shape)
            self._affected.update(self._dynamic)
            for node in model.nodes:
                given = [values.get(slot, model.constants.get(slot)) for slot in node.inputs]
                step(node, model.constants, values, keep=True)
                read = (*node.inputs, *node.captures)
                if not self._dynamic.keys().isdisjoint(read):
                    self._follow(node, given, values)
                if not self._affected.isdisjoint(read):
                    self._affected.update(node.outputs)

    def _operand(self, slot: int, x: Value) -> Operand:
        shape, formulas = self._dynamic.get(slot, (x.shape, None))
        return Operand(x, shape, formulas, slot not in self._affected)

    def _follow(self, node: Node, given: Sequence[Value | None], values: Values) -> None:
        operands = [
            None if x is None else self._operand(slot, x)
            for slot, x in zip(node.inputs, given, strict=True)
        ]
        kind, outputs = _KINDS.get(node.operator, ""), [values[slot] for slot in node.outputs]
        site = Site(node.operator, node.ctx, outputs, self._point, self.conditions)
        if isinstance(outputs[0], np.ndarray):
            need(kind in rules.ELEMENTS, f"{node.label} has no rule")
            formulas = np.array(rules.ELEMENTS[kind](site, *operands), object)
            return self._host_value(site, node.outputs[0], outputs[0], formulas)
        rule = rules.SHAPES_FROM_VALUES.get(kind)
        if rule is None and all(x is None or x.formulas is None for x in operands):
            rule = rules.SHAPES.get(kind)
        need(rule, f"{node.label} has no rule")
        assert rule is not None
        found = rule(site, *operands)
        shapes = (found if isinstance(found, list) else [found])[: len(outputs)]
        need(len(shapes) == len(outputs), f"{node.label} has further outputs")
        for slot, x, shape in zip(node.outputs, outputs, shapes, strict=True):
            values[slot] = self._tensor(slot, x, shape)
        return None

    def _tensor(self, slot: int, x: Value, shape: Extents) -> Tensor:
        """A stand-in that no node can read, as it could a slice of a constant."""
        need(isinstance(x, Tensor) and x.size, "a dynamic value is empty, or on the host")
        need(x.shape == _shape_at(shape, self._point), "a rule is at odds with the trace")
        assert isinstance(x, Tensor)
        if is_dynamic(shape):
            self._dynamic[slot] = shape, None
            self.terms |= powers_in(*shape)
            for n in shape:
                if isinstance(n, Polynomial) and n not in self.extents:
                    self.extents.add(n)
                    self.conditions.add(n - 1)  # type: ignore[arg-type]
        return self._tracer.bind(Tensor._fake(x.device, Layout(x.dtype, x.shape)), slot)

    def _host_value(self, site: Site, slot: int, x: Any, formulas: Any) -> None:
        listed = list(formulas.flat)
        agrees = formulas.shape == x.shape and [at(n, self._point) for n in listed] == list(x.flat)
        need(agrees, "a rule is at odds with the trace")
        if is_dynamic(listed):
            need(x.dtype in dtypes.INTEGERS, "an extent becomes a float or a bool")
            self._dynamic[slot], limits = (x.shape, formulas), np.iinfo(x.dtype)
            for n in listed:
                self.terms |= powers_in(n)
                site.at_least(n, limits.min)
                site.at_least(limits.max, n)
