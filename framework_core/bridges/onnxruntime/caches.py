"""Updates a language model's KV cache in the buffers that ONNX Runtime has for its `present`.

A cache whose `past` and `present` are bound to one buffer on the device is never copied. Of one on
the host, only the rows in use go to the device, and only the new rows come back.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from device_sdk.host import Device, DType, Error, HostArray, Shape, transfer
from framework_core.bridges.onnxruntime import tensors
from framework_core.bridges.onnxruntime.api import OrtError
from framework_core.bridges.onnxruntime.tensors import Buffer
from framework_core.core.tensor import Tensor
from framework_core.lowering.checks import require
from framework_core.onnx import kv_cache
from framework_core.onnx.context import Operator
from framework_core.onnx.graph import Graph, Node, Values
from framework_core.onnx.kv_cache import GRANULE, LENGTHS, PASTS, PER_POSITION
from framework_core.onnx.operators import decoders

#: Gives the buffer for the output in some slot, with this dtype and shape.
_Outputs: TypeAlias = Callable[[int, DType, Shape], Buffer]
#: The slots of the inputs that take the place of the lengths.
_LAST, _TOTAL = -1, -2
_IN_BUFFERS = Operator(decoders.attend_in_buffers)


def _in_buffers(node: Node) -> Node:
    """The slot of its first `present` gets the number of new tokens."""
    inputs = [*node.inputs[: LENGTHS.start], _LAST, _TOTAL, *node.inputs[LENGTHS.stop :]]
    return Node(
        node.label, _IN_BUFFERS, replace(node.ctx, output_count=2), inputs, node.outputs[:2]
    )


def _are_apart(written: Sequence[Buffer], others: Sequence[Buffer]) -> bool:
    """Whether none of `written` overlaps another, or one of `others`."""
    spans = [(*tensors.span(x), True) for x in written]
    spans += [(*tensors.span(x), False) for x in others if x.size]
    ends: dict[tuple[int, bool], int] = {}
    for block, start, end, is_written in sorted(spans):
        if start < max(ends.get((block, True), 0), is_written * ends.get((block, False), 0)):
            return False
        ends[block, is_written] = max(end, ends.get((block, is_written), 0))
    return True


class Cache:
    """One partition's graph, rewritten to write to its pasts. Any threads may run it at once."""

    def __init__(self, device: Device, graph: Graph, layers: Sequence[Node]) -> None:
        self._device, self._lengths = device, kv_cache.Lengths(graph, layers[0])
        self._pasts = [slot for node in layers for slot in node.inputs[PASTS]]
        self._presents = [slot for node in layers for slot in node.outputs[1:]]
        self._outputs = [slot for slot in graph.outputs if slot not in self._presents]
        rewritten = {id(node): _in_buffers(node) for node in layers}
        outputs = [*self._outputs, *self._presents[::2]]
        nodes, read = kv_cache.needed([rewritten.get(id(x), x) for x in graph.nodes], outputs)
        inputs = [slot for slot in (*graph.inputs, _LAST, _TOTAL) if slot in read]
        batch = graph.names[self._pasts[0]].get(0)
        names = {**graph.names, _LAST: {} if batch is None else {0: batch}, _TOTAL: {0: "total"}}
        names |= {slot: {**names[slot], 2: "capacity"} for slot in self._pasts}
        self.graph = Graph(nodes, inputs, outputs, graph.constants, graph.optimize, names=names)
        self._others = [slot for slot in inputs if slot > 0 and slot not in self._pasts]
        self._needs_total = any(any(node.inputs[PER_POSITION]) for node in layers)

    @classmethod
    def of(cls, device: Device, graph: Graph) -> "Cache | None":
        layers = kv_cache.cached_layers(graph)
        return cls(device, graph, layers) if layers else None

    def _counts(self, given: Mapping[int, Buffer], shape: Shape) -> tuple[HostArray, int] | None:
        """Each entry's last position, and the total length."""
        counted = {slot: tensors.on_host(given[slot]) for slot in self._lengths.inputs}
        last, totals = self._lengths.of(counted)
        return (last, int(totals[0])) if totals.size == 1 and last.size == shape[0] else None

    def _presents_for(self, past: Buffer, total: int, output: _Outputs) -> list[Buffer]:
        """ONNX Runtime shows a bound output only to one who asks for its very shape."""
        batch, groups, held, depth = past.shape
        grown = batch, groups, max(held, total), depth
        try:
            return [output(slot, past.dtype, grown) for slot in self._presents]
        except OrtError:
            with contextlib.suppress(OrtError):
                first = output(self._presents[0], past.dtype, past.shape)
                require(
                    total <= held or tensors.span(first) != tensors.span(past),
                    f"the KV cache is full: its buffers have room for {held} tokens, and this step "
                    f"needs {total}",
                )
            raise

    def run(self, given: Mapping[int, Buffer], output: _Outputs) -> Values | None:
        """Fills the presents, and gives the other outputs. With None it has changed nothing."""
        pasts = [given[slot] for slot in self._pasts]
        dtype, shape = pasts[0].dtype, pasts[0].shape
        if len(shape) != 4 or 0 in (*shape[:2], shape[3]):
            return None
        if any(x.shape != shape or x.dtype != dtype for x in pasts):
            return None
        if (counts := self._counts(given, shape)) is None:
            return None
        (last, total), held = counts, shape[2]
        presents = self._presents_for(pasts[0], total, output)
        if last.min() < (total - 1 if total > held else 0) or last.max() >= total:
            return None  # some row would have no value
        moves = [x for x in zip(presents, pasts, strict=True) if len({*map(tensors.span, x)}) > 1]
        others = [*(given[slot] for slot in self._others), *(past for _, past in moves)]
        is_here = all(isinstance(x, Tensor) and x.device is self._device for x in presents)
        is_on_host = all(isinstance(x, np.ndarray) for x in presents)
        if not ((is_here or is_on_host) and _are_apart(presents, others)):
            return None

        for present, past in moves if held else ():
            tensors.store(present[:, :, :held], past)
        buffers = [x if isinstance(x, Tensor) else self._staged(x, total) for x in presents]
        results = self._run(given, buffers, last, total)
        counted = [int(x) for x in results[len(self._outputs) :]]
        require(
            max(counted) <= total <= held + min(counted),
            f"total_sequence_length is {total}, but there are {held} past tokens and "
            f"{counted[0]} new",
        )
        if is_on_host:
            start = max(int(last.min()) + 1 - max(counted), 0)
            for present, buffer in zip(presents, buffers, strict=True):
                tensors.store(present[:, :, start:total], buffer[:, :, start:total])
        return dict(zip(self._outputs, results, strict=False))

    def _staged(self, cache: HostArray, total: int) -> Tensor:
        """The first rows, with room up to a multiple that few tokens change."""
        rows = np.empty((*cache.shape[:2], total + -total % GRANULE, cache.shape[3]), cache.dtype)
        rows[:, :, :total] = cache[:, :, :total]
        return transfer.from_host(Tensor, self._device, rows)

    def _run(
        self, given: Mapping[int, Buffer], buffers: Sequence[Tensor], last: HostArray, total: int
    ) -> list[Buffer]:
        device, (batch, groups, capacity, depth) = self._device, buffers[0].shape
        values: Values = {slot: tensors.on_device(given[slot], device) for slot in self._others}
        values.update(zip(self._pasts, buffers, strict=True))
        values[_LAST] = transfer.from_host(Tensor, device, last)
        shape = capacity, batch, groups, depth
        if self._needs_total or not kv_cache.takes_length_as_operand(
            device, buffers[0].dtype, shape
        ):
            values[_TOTAL] = np.array(total)
        try:
            results = self.graph.run(values)
            for buffer in buffers:
                buffer._await()
        except Error:  # the host blames a failed step for all rows, though it touched no older one
            for buffer in buffers:
                buffer._salvage()
            raise
        return results
