"""An ONNX graph as lists and dicts that are easy to edit, and the way back to a model."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, ValueInfoProto

from device_sdk.host import Device, HostArray
from framework_core.onnx import Model, library, load, reader

_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")

Nodes = Sequence[NodeProto]
Inputs = Sequence[ValueInfoProto]


def subgraphs(nodes: Iterable[NodeProto]) -> Iterator[GraphProto]:
    """At every depth."""
    for graph in (a.g for node in nodes for a in node.attribute if a.HasField("g")):
        yield graph
        yield from subgraphs(graph.node)


def names_in(graph: GraphProto) -> set[str]:
    """Of nodes and tensors."""
    names: set[str] = set()
    for each in (graph, *subgraphs(graph.node)):
        names.update(x.name for x in (*each.input, *each.output, *each.initializer))
        names.update(name for n in each.node for name in (n.name, *n.input, *n.output))
    return names - {""}


def _reads(node: NodeProto) -> set[str]:
    return set(node.input).union(*map(names_in, subgraphs([node]))) - {""}


def attribute(node: NodeProto, name: str, default: Any) -> Any:
    found = (onnx.helper.get_attribute_value(a) for a in node.attribute if a.name == name)
    return next(found, default)


def rewired(node: NodeProto, inputs: Sequence[str]) -> NodeProto:
    """A copy that reads other tensors."""
    result = copy.deepcopy(node)
    result.input[:] = inputs
    return result


class Network:
    """It takes the initializers out of `proto`. Call `index` after a change to `nodes`."""

    def __init__(self, proto: ModelProto, device: Device) -> None:
        graph = proto.graph
        self.device, self._taken = device, names_in(graph)
        source = reader.Source()
        self.constants = {x.name: source.array(x) for x in graph.initializer}
        for sparse in graph.sparse_initializer:
            self.constants[sparse.values.name] = source.array(sparse)
        for field in ("initializer", "sparse_initializer"):
            graph.ClearField(field)
        self._shell = ModelProto.FromString(proto.SerializeToString())  # free of the weights
        graph = self._shell.graph
        self.nodes = list(graph.node)
        self.inputs = [info for info in graph.input if info.name not in self.constants]
        self.outputs = [info.name for info in graph.output]
        self._computed: dict[str, HostArray] = {}
        self.index()

    def index(self) -> None:
        self.readers: dict[str, list[NodeProto]] = defaultdict(list)
        self._fixed = set(self.constants)
        for node in self.nodes:
            for name in (reads := _reads(node)):
                self.readers[name].append(node)
            if reads <= self._fixed and not node.op_type.startswith(_RANDOM):
                self._fixed.update(filter(None, node.output))

    def sole_reader(self, name: str) -> NodeProto | None:
        readers = self.readers[name]
        return readers[0] if len(readers) == 1 and name not in self.outputs else None

    def fresh(self, wish: str) -> str:
        """A name that nothing has yet."""
        name, number = wish, 1
        while name in self._taken:
            number += 1
            name = f"{wish}_{number}"
        self._taken.add(name)
        return name

    def add_constant(self, wish: str, values: Any) -> str:
        self.constants[name := self.fresh(wish)] = np.asarray(values)
        self._fixed.add(name)
        return name

    def is_constant(self, name: str) -> bool:
        return name in self._fixed

    def value(self, name: str) -> HostArray:
        """Of a constant: an initializer, or what nodes compute from initializers alone."""
        if name in self.constants:
            return self.constants[name]
        if name not in self._computed:
            self._computed[name] = self.load(self.nodes, [name], inputs=[]).run({})[name].numpy()
        return self._computed[name]

    def needed(self, nodes: Nodes, outputs: Iterable[str]) -> list[NodeProto]:
        live, kept = set(outputs), []
        for node in reversed(nodes):
            if live.intersection(node.output):
                kept.append(node)
                live |= _reads(node)
        return kept[::-1]

    def load(self, nodes: Nodes, outputs: Sequence[str], inputs: Inputs | None = None) -> Model:
        """A model that gives any tensors of these nodes. It runs each node as it is written."""
        shell = self._shell
        proto = ModelProto(ir_version=shell.ir_version, opset_import=shell.opset_import)
        proto.graph.output.extend(ValueInfoProto(name=name) for name in dict.fromkeys(outputs))
        self._fill(proto.graph, nodes, self.inputs if inputs is None else inputs)
        return load(proto, self.device, optimize=False)

    def export(self, nodes: Nodes) -> ModelProto:
        """The model with these nodes, and all that it said of itself."""
        proto: ModelProto = copy.deepcopy(self._shell)
        graph = proto.graph
        for field in ("node", "input", "value_info"):
            graph.ClearField(field)
        self._fill(graph, nodes, self.inputs)
        made = {name for node in graph.node for name in node.output}
        graph.value_info.extend(x for x in self._shell.graph.value_info if x.name in made)
        return proto

    def _fill(self, graph: GraphProto, nodes: Nodes, inputs: Inputs) -> None:
        outputs = [info.name for info in graph.output]
        graph.input.extend(inputs)
        graph.node.extend(self.needed(nodes, outputs))
        for name in sorted(set(outputs).union(*map(_reads, graph.node)) & self.constants.keys()):
            graph.initializer.append(onnx.numpy_helper.from_array(self.constants[name], name))


def kind(node: NodeProto | None) -> str:
    """The operator's name, with its domain unless that is the standard one."""
    return "" if node is None else library.full_name(node)
