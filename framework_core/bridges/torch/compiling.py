"""The torch.compile backend: AOTAutograd's graphs, cut into segments that become our graphs."""

import functools
import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import default_partition, must_recompute
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import CheckpointPolicy

from device_sdk.host import InvalidArgumentError
from framework_core.bridges.torch import (
    aliasing,
    decompositions,
    formats,
    segments,
    strides,
    tensors,
    weights,
)
from framework_core.bridges.torch.entering import entry
from framework_core.bridges.torch.segments import LOWERINGS, Refusal, Segment

Node = Any
_SIZES = torch.SymInt | torch.SymFloat


def _device(node: Node) -> Any:
    """The one device of ours that the node's tensors are on, if its lowering can take them."""
    found = [
        x
        for each in (node, *node.all_input_nodes)
        for x in tree_leaves(each.meta.get("val"))
        if isinstance(x, torch.Tensor) and not (x.is_meta and not x.ndim)  # attention's seeds
    ]
    fit = all(tensors.is_ours(x) and tensors.is_plain(x) and not x.is_complex() for x in found)
    return found[0].device if fit and len({x.device for x in found}) == 1 else None


def _devices_of(nodes: Sequence[Node]) -> dict[Node, Any]:
    """The device whose graph each node can join, or None."""
    places: dict[Node, Any] = {}
    previous = None
    for node in nodes:
        if node.target is operator.getitem:
            place = places.get(node.args[0])
        elif isinstance(node.meta.get("val"), _SIZES) and not hasattr(node.target, "_schema"):
            place = previous  # arithmetic on sizes
        else:
            place = _device(node) if node.target in LOWERINGS else None
        places[node] = previous = place
    return places


class _Eager:
    """A node that PyTorch runs. A new tensor gets the strides that were planned for it."""

    def __init__(self, node: Node) -> None:
        self._node, self.inputs = node, node.all_input_nodes
        source = node.args[0] if node.target is operator.getitem else node
        schema = getattr(source.target, "_schema", None)
        is_new = schema is not None and not (schema.is_mutable or segments.is_view(node))
        example = node.meta.get("val")
        self._planned = strides.planned(example) if is_new else None

    def run(self, values: dict[Node, Any]) -> None:
        node = self._node
        given, keywords = map_arg((node.args, node.kwargs), values.__getitem__)
        result = node.target(*given, **keywords)
        if self._planned and result is not None and tensors.is_ours(result):
            shape = tuple(result.shape)
            if len(shape) == len(self._planned.order) and result.numel():
                result = formats.restrided(result, self._planned.strides(shape))
        values[node] = result


class _Traced:
    """A segment, or what has taken its place."""

    def __init__(self, segment: Segment) -> None:
        self._segment, self.inputs = segment, segment.inputs
        self._parts: _Steps | None = None

    def run(self, values: dict[Node, Any]) -> None:
        segment = self._segment
        if self._parts is None:
            try:
                values.update(segments.results_of(segment, [values[node] for node in self.inputs]))
                return
            except Refusal as refusal:
                self._parts = _Steps(segment.cut_at(refusal.node), [*self.inputs, *segment.outputs])
        self._parts.run(values)


class _Steps:
    """Each value but the `kept` ones is dropped after the last step that reads it."""

    def __init__(self, steps: Sequence[Any], kept: Sequence[Node]) -> None:
        self._steps: list[tuple[_Eager | _Traced, list[Node]]] = []
        alive = set(kept)
        for each in reversed(steps):
            step = _Traced(each) if isinstance(each, Segment) else _Eager(each)
            self._steps.append((step, [x for x in step.inputs if x not in alive]))
            alive.update(step.inputs)
        self._steps.reverse()

    def run(self, values: dict[Node, Any]) -> None:
        for step, dropped in self._steps:
            step.run(values)
            for node in dropped:
                del values[node]


class _Program:
    """One forward or backward graph."""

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
        frozen = {x for x in self._inputs if freeze and weights.is_weight(x)}
        calls = [node for node in graph.nodes if node.op == "call_function"]
        steps: list[Any] = []
        for place, run in itertools.groupby(calls, _devices_of(calls).get):
            nodes = list(run)
            members = set(nodes)
            needed = [x for x in nodes if not members.issuperset(x.users)]
            steps += nodes if place is None else segments.steps_of(nodes, needed, place, frozen)
        self._run = entry(_Steps(steps, self._output.all_input_nodes).run)

    def __call__(self, inputs: list[Any]) -> Any:
        values = self._constants | dict(zip(self._inputs, inputs, strict=True))
        inputs.clear()
        self._run(values)
        return map_arg(self._output.args[0], values.__getitem__)


def _partition(joint: Any, *given: Any, **keywords: Any) -> Any:
    """Under checkpointing, random values are kept: PyTorch cannot draw this device's again."""
    for node in joint.graph.nodes:
        if must_recompute(node) and segments.is_random(node):
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return default_partition(joint, *given, **keywords)


def compile_graph(module: Any, example_inputs: Sequence[Any], options: Mapping[str, Any]) -> Any:
    if unknown := set(options) - {"freeze"}:
        raise InvalidArgumentError(f"the backend's one option is freeze, not {sorted(unknown)}")
    compiler = aot_autograd(
        fw_compiler=_Program,
        bw_compiler=_Program,
        partition_fn=_partition,
        inference_compiler=functools.partial(_Program, freeze=bool(options.get("freeze", True))),
        decompositions={op: f for op, f in decompositions.table().items() if op not in LOWERINGS},
    )
    return aliasing.guarded(module, example_inputs, compiler)
