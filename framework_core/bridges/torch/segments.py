"""A run of nodes that have lowerings. It is traced once, with PyTorch's symbols as ours."""

import functools
import operator
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

import framework_core as fc
from device_sdk.host import CaptureError, DTypeError, InvalidArgumentError
from device_sdk.host.interception import located
from device_sdk.host.symbolic import same
from framework_core.bridges.torch import arguments, ops, strides, tensors, weights
from framework_core.bridges.torch.ops.table import Declined
from framework_core.core.tensor import Tensor, op
from framework_core.graph import pytree
from framework_core.graph.dynamic import Dynamic, Names
from framework_core.graph.static import Static

Node = Any

LOWERINGS = {arguments.overload(name): lowering for name, lowering in ops.LOWERINGS.items()}
_UNSAFE_VIEW = arguments.overload("_unsafe_view")
#: PyTorch's own would turn our symbols into numbers.
_ON_SIZES = {torch.sym_float: lambda n: n * 1.0, torch._sym_sqrt: lambda n: n**0.5}


class Refusal(Exception):
    def __init__(self, node: Node) -> None:
        self.node = node


def _mapped(function: Any, x: Any) -> Any:
    if isinstance(x, tuple | list):
        return [_mapped(function, item) for item in x]
    return function(x)


def _unreshaped(function: Any, values: Sequence[Any]) -> Any:
    """Applies an elementwise op before a reshape, where a fusion can join it to its producer."""
    given = [x for x in values if isinstance(x, Tensor)]
    shape, size = given[0].shape, given[0].size
    bases = [x._base for x in given if x._base is not None and same(x._base.size, size)]
    if not bases or not all(same(x.shape, shape) and x._layout.contiguous for x in given):
        return function(*values)
    inner = bases[0].shape
    result = function(*(fc.reshape(x, inner) if isinstance(x, Tensor) else x for x in values))
    return fc.reshape(result, shape)


def _in_order(x: Any, planned: Any, taken: set[int]) -> Any:
    """In memory that no other output or input has, with its axes in the planned order."""
    if isinstance(x, tuple | list):
        return [_in_order(*pair, taken) for pair in zip(x, planned, strict=True)]
    if not isinstance(x, Tensor):
        return x
    order = planned.order if planned else tuple(range(x.ndim))
    turned = fc.permute_dims(x, order)
    if x._block in taken or not same(x._offset, 0) or not turned._layout.contiguous:
        x = fc.permute_dims(op.copy(turned), [order.index(axis) for axis in range(x.ndim)])
    taken.add(x._block)
    return x


def _symbolic_axes(example: Any) -> Names:
    sizes = example.shape if isinstance(example, torch.Tensor) else [example]
    return {axis: str(n) for axis, n in enumerate(sizes) if isinstance(n, torch.SymInt)}


def _marks(examples: Sequence[Any], inputs: Sequence[Any], _: Any) -> list[Names]:
    marks: list[Names] = []
    for example, x in zip(examples, inputs, strict=True):
        leaves: list[Any] = []
        pytree.flatten(x, leaves)
        marks += [_symbolic_axes(example) if leaf is x else {} for leaf in leaves]
    return marks


def _origin(node: Node) -> str:
    lines = (node.meta.get("stack_trace") or "").splitlines()
    place = next((x.strip() for x in reversed(lines) if x.lstrip().startswith("File ")), "")
    return f"{node.name} ({node.target}) {place}".strip()


def is_view(node: Node) -> bool:
    source = node.args[0].target if node.target is operator.getitem else node.target
    return source is _UNSAFE_VIEW or getattr(source, "is_view", False)


def is_random(node: Node) -> bool:
    source = node.args[0].target if node.target is operator.getitem else node.target
    return torch.Tag.nondeterministic_seeded in getattr(source, "tags", ())


def _is_for_pytorch(node: Node, run: Collection[Node]) -> bool:
    """Whether the value is more than a dense tensor with a storage of its own."""
    if node.target is operator.getitem:
        return is_view(node) or node.args[0] not in run
    example = node.meta.get("val")
    has_gaps = isinstance(example, torch.Tensor) and strides.planned(example) is None
    return is_view(node) or (has_gaps and not is_random(node))


def steps_of(
    nodes: Sequence[Node], needed: Collection[Node], device: Any, frozen: Collection[Node]
) -> list[Any]:
    """A segment, and then the nodes with which PyTorch makes views of its outputs and inputs.

    So the `needed` values share storages as they do in eager mode, which later code can observe.
    """
    run, wanted = set(nodes), set(needed)
    members, after = dict[Node, None](), dict[Node, None]()
    for node in reversed(nodes):
        if node in wanted and _is_for_pytorch(node, run):
            after[node] = None
            wanted.update(node.all_input_nodes)
        if node not in after or any(user in members for user in node.users):
            members[node] = None
    inside = list(reversed(members))
    outputs = [x for x in inside if x in wanted and x not in after]
    return [*([Segment(inside, outputs, device, frozen)] if inside else []), *reversed(after)]


class Segment:
    def __init__(
        self, nodes: Sequence[Node], outputs: Sequence[Node], device: Any, frozen: Collection[Node]
    ) -> None:
        self._nodes, self.outputs, self._device, self.frozen = nodes, outputs, device, frozen
        read, members = dict.fromkeys(x for n in nodes for x in n.all_input_nodes), set(nodes)
        self.inputs = [x for x in read if x not in members]
        self.planned = [_mapped(strides.planned, node.meta.get("val")) for node in outputs]
        examples = [node.meta.get("val") for node in self.inputs]
        varies = any(map(_symbolic_axes, tree_leaves(examples)))
        dynamic = Dynamic(functools.partial(_marks, examples), automatic=True) if varies else None
        self.function = Static(self._interpret, guarded=False, dynamic=dynamic)

    def cut_at(self, node: Node) -> list[Any]:
        """The steps that take the segment's place once a lowering has refused a node."""
        position = self._nodes.index(node)
        read = {x for later in self._nodes[position:] for x in later.all_input_nodes}
        before, after = self._nodes[:position], self._nodes[position + 1 :]
        return [
            *steps_of(before, read.union(self.outputs), self._device, self.frozen),
            node,
            *steps_of(after, self.outputs, self._device, self.frozen),
        ]

    def _interpret(self, *inputs: Any) -> list[Any]:
        values = dict(zip(self.inputs, inputs, strict=True))
        for node in self._nodes:
            given, keywords = map_arg((node.args, node.kwargs), values.__getitem__)
            if node.target not in LOWERINGS:
                values[node] = _ON_SIZES.get(node.target, node.target)(*given, **keywords)
                continue
            try:
                with located(_origin(node)):
                    values[node] = self._lower(node.target, given, keywords)
            except (Declined, CaptureError, DTypeError, InvalidArgumentError) as error:
                raise Refusal(node) from error
        taken = {x._block for x in tree_leaves(inputs) if isinstance(x, Tensor)}
        outputs: list[Any] = _in_order([values[x] for x in self.outputs], self.planned, taken)
        return outputs

    def _lower(self, aten: Any, given: Sequence[Any], keywords: Any) -> Any:
        lowering = LOWERINGS[aten]
        keywords = {**keywords, "device": tensors.devices[self._device.index]}
        values = _mapped(arguments.translated, arguments.bound(aten, given, keywords))
        function = lowering.function
        return _unreshaped(function, values) if lowering.is_pointwise else function(*values)


def _borrowed(x: Any) -> Any:
    return tensors.borrow(x) if isinstance(x, torch.Tensor) else x


def _adopted(x: Any, planned: Any) -> Any:
    if isinstance(x, Tensor):
        return tensors.adopt(x, planned and planned.strides(x.shape))
    return list(map(_adopted, x, planned)) if isinstance(x, tuple | list) else x


def results_of(segment: Segment, inputs: Sequence[Any]) -> dict[Node, Any]:
    given = [
        weights.frozen(x) if node in segment.frozen else _mapped(_borrowed, x)
        for node, x in zip(segment.inputs, inputs, strict=True)
    ]
    results = _adopted(segment.function(*given), segment.planned)
    return dict(zip(segment.outputs, results, strict=True))
