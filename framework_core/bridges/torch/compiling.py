"""The torch.compile backend: AOTAutograd's graphs, cut into segments that become our graphs."""

import functools
import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from device_sdk import InvalidArgumentError
from framework_core.bridges.torch import decompositions, kernels, tensors, weights
from framework_core.bridges.torch.segments import ROWS, Refusal, Segment, results_of

Node = Any


def _device(node: Node) -> Any:
    """The one device of ours that the node's tensors are on, if its row can take them."""
    found = [
        x
        for each in (node, *node.all_input_nodes)
        for x in tree_leaves(each.meta.get("val"))
        if isinstance(x, torch.Tensor) and not (x.is_meta and not x.ndim)  # attention's seeds
    ]
    fit = all(tensors.is_ours(x) and tensors.is_plain(x) and not x.is_complex() for x in found)
    return found[0].device if fit and len({x.device for x in found}) == 1 else None


def _placed(nodes: Sequence[Node]) -> dict[Node, Any]:
    """The device whose graph each node can join, or None."""
    places: dict[Node, Any] = {}
    previous = None
    for node in nodes:
        if node.target is operator.getitem:
            place = places.get(node.args[0])
        elif isinstance(node.meta.get("val"), torch.SymInt) and not hasattr(node.target, "_schema"):
            place = previous  # arithmetic on sizes
        else:
            place = _device(node) if node.target in ROWS else None
        places[node] = previous = place
    return places


class _Program:
    """One forward or backward graph. A step is a segment, or a node that PyTorch runs eagerly."""

    def __init__(self, module: Any, example_inputs: Any, *, freeze: bool = False) -> None:
        self._boxed_call = True  # on the instance, because Dynamo's wrappers copy its __dict__
        graph = module.graph
        self._inputs = graph.find_nodes(op="placeholder")
        self._output = graph.output_node()
        self._constants = {
            node: operator.attrgetter(node.target)(module)
            for node in graph.nodes
            if node.op == "get_attr"
        }
        self._weights = {x for x in self._inputs if freeze and weights.is_weight(x)}
        calls = [node for node in graph.nodes if node.op == "call_function"]
        self._steps: list[Any] = []
        for place, run in itertools.groupby(calls, _placed(calls).get):
            nodes = list(run)
            self._steps += nodes if place is None else [Segment(nodes, place, self._weights)]
        order = {node: position for position, node in enumerate(graph.nodes)}
        #: The node after which each value can be dropped.
        self._last = {x: max(x.users, key=order.__getitem__, default=None) for x in graph.nodes}
        self._run = kernels.entry(self._execute)

    def __call__(self, inputs: list[Any]) -> Any:
        values = self._constants | dict(zip(self._inputs, inputs, strict=True))
        inputs.clear()
        self._run(self._steps, values)
        return map_arg(self._output.args[0], values.__getitem__)

    def _execute(self, steps: Sequence[Any], values: dict[Node, Any]) -> None:
        for step in steps:
            if not isinstance(step, Segment):
                given, keywords = map_arg((step.args, step.kwargs), values.__getitem__)
                values[step] = step.target(*given, **keywords)
                read, nodes = step.all_input_nodes, {step}
            elif step.parts or not self._attempt(step, values):
                self._execute(step.parts, values)
                continue
            else:
                read, nodes = step.inputs, step.members
            for node in read:
                if self._last[node] in nodes:
                    del values[node]

    @staticmethod
    def _attempt(segment: Segment, values: dict[Node, Any]) -> bool:
        try:
            values.update(results_of(segment, [values[node] for node in segment.inputs]))
        except Refusal as refusal:
            segment.cut_at(refusal.node)
            return False
        return True


def compile_graph(module: Any, example_inputs: Sequence[Any], options: Mapping[str, Any]) -> Any:
    if unknown := set(options) - {"freeze"}:
        raise InvalidArgumentError(f"the backend's one option is freeze, not {sorted(unknown)}")
    compiler = aot_autograd(
        fw_compiler=_Program,
        bw_compiler=_Program,
        inference_compiler=functools.partial(_Program, freeze=bool(options.get("freeze", True))),
        decompositions={op: f for op, f in decompositions.table().items() if op not in ROWS},
    )
    return compiler(module, example_inputs)
