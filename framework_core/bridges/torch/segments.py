"""A run of nodes that have rows. It is traced once for each set of shapes, and then replayed."""

import contextlib
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.fx.node import map_arg

import framework_core as fc
from device_sdk import CaptureError, DTypeError, InvalidArgumentError
from device_sdk.handles import make
from device_sdk.runtime.origins import located
from framework_core.bridges.torch import arguments, rows, tensors, weights
from framework_core.bridges.torch.rows.table import Declined
from framework_core.graph.static import Static
from framework_core.tensor import Tensor, op

Node = Any

ROWS = {arguments.overload(name): row for name, row in rows.ROWS.items()}
_UNSAFE_VIEW = arguments.overload("_unsafe_view")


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
    bases = [x._base for x in given if x._base is not None and x._base.size == size]
    if not bases or not all(x.shape == shape and x._layout.contiguous for x in given):
        return function(*values)
    inner = bases[0].shape
    result = function(*(fc.reshape(x, inner) if isinstance(x, Tensor) else x for x in values))
    return fc.reshape(result, shape)


def _in_order(x: Any, example: Any) -> Any:
    """With the strides that PyTorch has planned for, which code after the graph relies on."""
    if isinstance(x, tuple | list):
        return [_in_order(*pair) for pair in zip(x, example, strict=True)]
    if not isinstance(x, Tensor):
        return x
    hints = [getattr(getattr(s, "node", None), "hint", s) for s in example.stride()]
    planned = None not in hints and 0 not in hints
    if planned and torch._prims_common.is_non_overlapping_and_dense_or_false(example):
        order = sorted(range(x.ndim), key=lambda axis: -hints[axis])
        if not (turned := fc.permute_dims(x, order))._layout.contiguous:
            return fc.permute_dims(op.copy(turned), [order.index(a) for a in range(x.ndim)])
    return op.copy(x) if x._layout.low else x


def _origin(node: Node) -> str:
    lines = (node.meta.get("stack_trace") or "").splitlines()
    place = next((x.strip() for x in reversed(lines) if x.lstrip().startswith("File ")), "")
    return f"{node.name} ({node.target}) {place}".strip()


class Segment:
    def __init__(self, nodes: Sequence[Node], device: Any, frozen: Collection[Node]) -> None:
        self._nodes, self._device, self.frozen = nodes, device, frozen
        self.members = set(nodes)
        read = dict.fromkeys(x for node in nodes for x in node.all_input_nodes)
        self.inputs = [x for x in read if x not in self.members]
        self.outputs = [x for x in nodes if not self.members.issuperset(x.users)]
        self.function = make(Static, self._interpret, watch=False)
        #: What takes the segment's place once a row has refused a node.
        self.parts: list[Any] = []

    def cut_at(self, node: Node) -> None:
        position = self._nodes.index(node)
        before, after = (
            [Segment(nodes, self._device, self.frozen)] if nodes else []
            for nodes in (self._nodes[:position], self._nodes[position + 1 :])
        )
        self.parts = [*before, node, *after]

    def _interpret(self, *inputs: Any) -> list[Any]:
        values = dict(zip(self.inputs, inputs, strict=True))
        for node in self._nodes:
            given, keywords = map_arg((node.args, node.kwargs), values.__getitem__)
            if node.target not in ROWS:
                values[node] = node.target(*given, **keywords)
                continue
            with contextlib.suppress(Declined, CaptureError, DTypeError, InvalidArgumentError):
                with located(_origin(node)):
                    values[node] = self._lower(node.target, given, keywords)
                continue
            raise Refusal(node)
        return [_in_order(values[node], node.meta.get("val")) for node in self.outputs]

    def _lower(self, aten: Any, given: Sequence[Any], keywords: Any) -> Any:
        row, blocks = ROWS[aten], set[int]()

        def operand(x: Any) -> Any:
            if isinstance(x, Tensor):
                blocks.add(x._block)
            return arguments.translated(x)

        keywords = {**keywords, "device": tensors.devices[self._device.index]}
        values = _mapped(operand, arguments.bound(aten, given, keywords))
        result = _unreshaped(row.function, values) if row.is_pointwise else row.function(*values)
        is_new = isinstance(result, Tensor) and not (aten.is_view or aten is _UNSAFE_VIEW)
        return op.copy(result) if is_new and result._block in blocks else result


def _borrowed(x: Any) -> Any:
    return tensors.borrow(x) if isinstance(x, torch.Tensor) else x


def _adopted(x: Any) -> Any:
    return tensors.adopt(x) if isinstance(x, Tensor) else x


def results_of(segment: Segment, inputs: Sequence[Any]) -> dict[Node, Any]:
    given = [
        weights.frozen(x) if node in segment.frozen else _mapped(_borrowed, x)
        for node, x in zip(segment.inputs, inputs, strict=True)
    ]
    return dict(zip(segment.outputs, _mapped(_adopted, segment.function(*given)), strict=True))
