"""Grows a language model's KV cache in place, although ONNX passes it in and out by value.

Every `present` is a read-only view of the first rows of one larger buffer. When the longest such
views come back as `past`, the new rows are written behind them, which no view shows. Any other
`past` is first copied to a new buffer. So each tensor that a caller holds keeps its values.
"""

import functools
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from device_sdk.host import (
    Device,
    DType,
    HostArray,
    Layout,
    OutOfRangeError,
    Shape,
    dtypes,
    programs,
    transfer,
    views,
)
from device_sdk.host.backends import Backend
from device_sdk.host.interception import current_tracer
from framework_core.core.tensor import Tensor, op
from framework_core.onnx.context import Context, Operator
from framework_core.onnx.graph import Graph, Node, Values, labelled, step
from framework_core.onnx.operators import OPERATORS, decoders

#: A buffer has room for half as many tokens again as it starts with, in steps of this many.
GRANULE = 256
#: The slots of the inputs that take the place of the pasts and the lengths.
_BUFFER, _TOTAL, _KNOWN_TOTAL, _NEW = _OWN = -1, -2, -3, -4
#: Positions among the inputs of GroupQueryAttention.
PASTS, LENGTHS, _QUERY_LENGTHS = slice(3, 5), slice(5, 7), slice(16, 17)
PER_POSITION = slice(9, 11)  # position_ids and attention_bias

_ATTENTION = OPERATORS["com.microsoft.GroupQueryAttention"]
_APPENDING = Operator(decoders.attend_in_place)


def _sum(ctx: Context, x: HostArray, axes: HostArray | None = None) -> Any:
    listed = ctx.ints(axes, "axes") or (() if ctx.get("noop_with_empty_axes") else None)
    return x.sum(listed, x.dtype, keepdims=bool(ctx["keepdims"]))


#: What exporters count tokens with. The operators' own checks would add a tenth to a token's time.
_ON_THE_HOST: dict[Operator, Callable[..., Any]] = {
    OPERATORS["Cast"]: lambda ctx, x: x.astype(ctx["to"]),
    OPERATORS["Gather"]: lambda ctx, x, indices: x.take(indices, ctx["axis"]),
    OPERATORS["ReduceSum"]: _sum,
    OPERATORS["Sub"]: lambda ctx, a, b: a - b,
}


class _Store:
    """[caches, capacity, batch, groups, depth], so each view of a cache is one range of bytes."""

    def __init__(self, device: Device, dtype: DType, count: int, shape: Shape) -> None:
        batch, groups, length, depth = shape
        self.capacity = -(-3 * length // (2 * GRANULE)) * GRANULE
        layout = Layout(dtype, (count, self.capacity, batch, groups, depth))
        self.buffer = Tensor._allocate(device, layout)
        step = self.capacity * batch * groups * depth * dtype.itemsize
        self.offsets = range(0, count * step, step)
        self.length = 0  # of the longest views so far
        self._receipts = Tensor._allocate(device, Layout(dtype, (self.capacity, 2)))

    def layout(self, length: int) -> Layout:
        """Of one cache as ONNX has it."""
        batch, groups, depth = self.buffer.shape[2:]
        strides = (groups * depth, depth, batch * groups * depth, 1)
        return Layout(self.buffer.dtype, (batch, groups, length, depth), strides)

    def views(self, base: Tensor, length: int) -> list[Tensor]:
        layout = self.layout(length)
        return [base._view(layout, offset) for offset in self.offsets]

    def note_written(self, start: int, stop: int) -> None:
        """Gives these rows receipts, which can be read unless the step that wrote them failed.

        A receipt is a copy of the step's last element. Both lie at odd positions, so that all
        steps have the same alignment, and so share one plan.
        """
        dtype, count = self.buffer.dtype, stop - start
        end = self.offsets[-1] + stop * self.offsets.step // self.capacity
        last = self.buffer._view(Layout(dtype, (count,), (0,)), end - dtype.itemsize)
        place = Layout(dtype, (count,), (2,)), (2 * start + 1) * dtype.itemsize
        op.copy(last, out=self._receipts._view(*place))

    def recover(self, pasts: Sequence[Tensor]) -> None:
        """The host blames a failed step for all of a buffer, though it touched no older row."""
        try:
            pasts[-1]._await()
        except OutOfRangeError:
            self._receipts[pasts[0].shape[2] - 1, 1]._await()
            for past in pasts:
                past._salvage()


@functools.lru_cache(maxsize=64)
def takes_length_as_operand(device: Device, dtype: DType, shape: Shape) -> bool:
    """Whether it is best to attend to a whole buffer of this shape, with `lengths`.

    A token then changes no shape, so nothing is prepared or compiled again. But a decomposition
    would work through all of the buffer, and a `scatter` on the host would move all of it.
    """

    def runs(name: str, *layouts: Layout, **attributes: Any) -> bool:
        operands = [programs.Value(layout, slot) for slot, layout in enumerate(layouts)]
        return programs.route(device, name, operands, attributes) in ("kernel", "graph")

    cache, row = Layout(dtype, shape), Layout(dtype, (1, *shape[1:]))
    if not runs("scatter", cache, Layout(dtypes.int64, (1, 1, 1, 1)), row, axis=0):
        return False
    keys, query = views.permute(cache, (1, 2, 0, 3)), views.permute(row, (1, 0, 2, 3))
    attends = runs("grouped_attention", query, keys, keys, Layout(dtypes.int32, shape[1:2]))
    return attends or not Backend.of(device).has_kernels


def needed(nodes: Sequence[Node], slots: Sequence[int]) -> tuple[list[Node], set[int]]:
    """Copies of the nodes that these values depend on, and all that those read."""
    live, kept = set(slots), []
    for node in reversed(nodes):
        if live.intersection(node.outputs):
            kept.append(replace(node, last_uses=[]))
            live.update(node.inputs, node.captures)
    return kept[::-1], live


def cached_layers(graph: Graph) -> list[Node]:
    """The attention nodes whose caches come from the caller and go back, and nowhere else."""
    reads = Counter(slot for node in graph.nodes for slot in (*node.inputs, *node.captures))
    reads.update(graph.outputs)
    given = set(graph.inputs) - graph.constants.keys()
    found = [
        node
        for node in graph.nodes
        if node.operator is _ATTENTION
        and len(node.outputs) == 3
        and not any(node.inputs[_QUERY_LENGTHS])
        and all(slot in given and reads[slot] == 1 for slot in node.inputs[PASTS])
        and all(slot in graph.outputs and reads[slot] == 1 for slot in node.outputs[1:])
    ]
    return [node for node in found if node.inputs[LENGTHS] == found[0].inputs[LENGTHS]]


class Lengths:
    """The nodes that count a layer's tokens, to be run ahead of the others."""

    def __init__(self, graph: Graph, layer: Node) -> None:
        self._slots, self._constants = layer.inputs[LENGTHS], graph.constants
        self._nodes, read = needed(graph.nodes, self._slots)
        #: Those of the graph's inputs on which the count depends.
        self.inputs = read.intersection(graph.inputs)

    def of(self, values: Values) -> tuple[HostArray, HostArray]:
        """Each entry's last position and the total length, both flat. It changes `values`."""
        constants = self._constants
        for node in self._nodes:
            operands = [values.get(slot, constants.get(slot)) for slot in node.inputs]
            quick = _ON_THE_HOST.get(node.operator)
            if quick and all(type(x) is np.ndarray and x.dtype.kind == "i" for x in operands):
                with labelled(node.label):
                    values[node.outputs[0]] = np.asarray(quick(node.ctx, *operands))
            else:
                step(node, constants, values)
        last, total = (np.asarray(values.get(x, constants.get(x))).ravel() for x in self._slots)
        return last, total


class KVCache:
    """One model's graph, rewritten to append to a buffer. Several threads may run it at once."""

    def __init__(self, graph: Graph, layers: Sequence[Node], slots: Mapping[str, int]) -> None:
        self._slots, self._outputs = slots, graph.outputs
        self._pasts = [slot for node in layers for slot in node.inputs[PASTS]]
        by_slot = {slot: name for name, slot in slots.items()}
        self._past_names = dict.fromkeys(by_slot[slot] for slot in self._pasts)
        self._presents = [slot for node in layers for slot in node.outputs[1:]]
        self._lengths = Lengths(graph, layers[0])
        self._counted = {name: slot for name, slot in slots.items() if slot in self._lengths.inputs}
        numbers = {id(node): number for number, node in enumerate(layers)}
        nodes = [
            _appending(node, numbers[id(node)]) if id(node) in numbers else node
            for node in graph.nodes
        ]
        outputs = [slot for slot in graph.outputs if slot not in self._presents]
        nodes, read = needed(nodes, [*outputs, *(node.outputs[0] for node in layers)])
        inputs = [slot for slot in (*graph.inputs, *_OWN) if slot in read]
        batch = graph.names.get(self._pasts[0], {}).get(0)
        buffer = {1: "capacity"} if batch is None else {1: "capacity", 2: batch}
        own = {_BUFFER: buffer, _KNOWN_TOTAL: {0: "total"}, _NEW: {0: "new"}}
        names = {**graph.names, **own}
        self.graph = Graph(nodes, inputs, outputs, graph.constants, graph.optimize, names=names)
        self._has_static_shapes = not any(any(node.inputs[PER_POSITION]) for node in layers)
        self._lock = threading.Lock()
        #: By the identity of the read-only tensor of which a store's views are views.
        self._stores: dict[int, _Store] = {}

    @classmethod
    def of(cls, graph: Graph, slots: Mapping[str, int]) -> "KVCache | None":
        """`slots` has those of the inputs by name."""
        layers = cached_layers(graph)
        return cls(graph, layers, slots) if layers else None

    def known_pasts(self, inputs: Any) -> Collection[str]:
        """The pasts' names if they are one run's presents, or their first rows, and so valid."""
        pasts = [*map(inputs.get, self._past_names)] if isinstance(inputs, Mapping) else [None]
        first: Any = pasts[0]
        base = first._base if type(first) is Tensor and first.ndim == 4 else None
        if (store := self._stores.get(id(base))) is None:
            return ()
        layout = store.layout(first.shape[2])
        is_known = all(
            type(x) is Tensor and x._base is base and x._offset == offset and x._layout == layout
            for x, offset in zip(pasts, store.offsets, strict=True)
        )
        return self._past_names if is_known else ()

    def _total(self, inputs: Mapping[str, Any], given: Values, batch: int) -> int:
        """How many tokens there are with the new ones, or 0 if the batch's entries differ.

        From arrays it is worked out on the host, with no wait for the device.
        """
        values = {
            slot: x if type(x := inputs[name]) is np.ndarray and x.dtype.isnative else given[slot]
            for name, slot in self._counted.items()
            if slot in given
        }
        last, total = self._lengths.of(values)
        fits = total.size == 1 and last.tolist() == [total[0] - 1] * batch
        return int(total[0]) if fits else 0

    def _copied(self, pasts: Sequence[Tensor], total: int) -> tuple[Tensor, _Store]:
        first = pasts[0]
        store = _Store(
            first.device, first.dtype, len(pasts), (*first.shape[:2], total, first.shape[3])
        )
        for past, rows in zip(pasts, store.views(store.buffer, first.shape[2]), strict=True):
            op.copy(past, out=rows)
        base = store.buffer._read_only()
        self._stores[id(base)], store.length = store, total
        weakref.finalize(base, self._stores.pop, id(base))
        return base, store

    def _claimed(self, pasts: Sequence[Tensor], total: int) -> tuple[Tensor, _Store] | None:
        """The store of known pasts, if the rows behind them were free. They are now this run's."""
        base, length = pasts[0]._base, pasts[0].shape[2]
        store = self._stores[id(base)]
        with self._lock:
            if base is not None and length == store.length and total <= store.capacity:
                store.length = total
                return base, store
        store.recover(pasts)
        return None

    def run(self, inputs: Mapping[str, Any], values: Values, *, is_known: bool) -> list[Any] | None:
        """The model's outputs, or None unless each entry of the batch appends to all its past.

        `values` has the `inputs` as tensors. `is_known` is what `known_pasts` said.
        """
        pasts = [values[slot] for slot in self._pasts]
        if current_tracer() or not (is_known or all(map(_is_plain, pasts))):
            return None
        first = pasts[0]
        if not is_known and any((x.dtype, x.shape) != (first.dtype, first.shape) for x in pasts):
            return None
        if first.ndim != 4 or 0 in (*first.shape[:2], first.shape[3]):
            return None
        total = self._total(inputs, values, first.shape[0])
        given = {slot: values[slot] for slot in self.graph.inputs if slot in values}
        tensors = [x for x in given.values() if isinstance(x, Tensor)]
        if not 0 < (new := total - first.shape[2]) <= max((x.size for x in tensors), default=0):
            return None
        if not all(map(_is_plain, tensors)):
            return None
        claimed = self._claimed(pasts, total) if is_known else None
        base, store = claimed or self._copied(pasts, total)
        buffer = given[_BUFFER] = store.buffer
        if self._has_static_shapes and takes_length_as_operand(
            buffer.device, buffer.dtype, buffer.shape[1:]
        ):
            given[_TOTAL] = transfer.from_host(Tensor, buffer.device, np.array(total, np.int32))
        else:
            given[_KNOWN_TOTAL] = np.array(total)
        given[_NEW] = np.array(new)
        try:
            results = self.graph.run(given)
        except decoders.NotAppending:
            return None
        store.note_written(total - new if claimed else 0, total)
        slots = (*self.graph.outputs, *self._presents)
        outputs = dict(zip(slots, (*results, *store.views(base, total)), strict=True))
        return [outputs[slot] for slot in self._outputs]


def _is_plain(x: Any) -> bool:
    return type(x) is Tensor and not x.requires_grad


def _appending(node: Node, layer: int) -> Node:
    ctx = replace(node.ctx, attributes={**node.ctx.attributes, "layer": layer}, output_count=1)
    inputs = [*node.inputs[:3], *_OWN, *node.inputs[LENGTHS.stop :]]
    return Node(node.label, _APPENDING, ctx, inputs, node.outputs[:1])
