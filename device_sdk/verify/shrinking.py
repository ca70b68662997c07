"""Shrinks a launch that goes wrong: to the few nodes that matter, and then to small shapes."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import numpy as np

from device_sdk import dtypes
from device_sdk._native import Layout
from device_sdk.errors import Error
from device_sdk.verify.replay import Snapshot
from device_sdk.verify.subgraph import Node, Output, Read, Subgraph

T = TypeVar("T")
_TRIES, _SECONDS = 400, 30  # each try is a compilation


def _resized(layout: Layout, old: int, new: int) -> Layout:
    """Its axes keep their order in memory, and those that are broadcast stay so."""
    shape = tuple(new if n == old else n for n in layout.shape)
    if shape == layout.shape:
        return layout
    strides, step = [0] * len(shape), 1
    for axis in sorted(range(len(shape)), key=lambda a: (abs(layout.strides[a]), -a)):
        if layout.strides[axis]:
            strides[axis], step = step, step * shape[axis]
    return Layout(layout.dtype, shape, tuple(strides))


def _cut(snapshot: Snapshot, old: int, kept: slice) -> Snapshot | None:
    """With only a part of each axis whose extent is `old`, if the ops' rules allow that."""
    graph, new = snapshot.graph, len(range(old)[kept])
    inputs = tuple(x._replace(layout=_resized(x.layout, old, new)) for x in graph.inputs)
    arrays = [
        np.asarray(x[tuple(kept if n == old else slice(None) for n in x.shape)])
        for x in snapshot.inputs
    ]
    layouts, nodes = [x.layout for x in inputs], []
    for node in graph.nodes:
        if _has_lengths(node):
            return None
        reads = [x and Read(x.value, _resized(x.layout, old, new)) for x in node.inputs]
        given = {"keepdims": True, "dtype": node.outputs[0].dtype, **node.attributes}
        keywords = {key: x for key, x in given.items() if key in node.op.keywords}
        try:
            ruled = node.op.signature([x and x.layout for x in reads], keywords)
        except Error:
            return None
        nodes.append(Node(node.op, ruled.attributes, tuple(reads), (*ruled.outputs,), node.origin))
        for spec, x, view in zip(node.op.inputs, reads, ruled.inputs, strict=True):
            if x and not (view and view.shape == x.layout.shape and _fits(x, layouts[x.value])):
                return None
            if x and spec.indexes:
                if x.value >= len(arrays):
                    return None
                arrays[x.value] = np.asarray(arrays[x.value] % ruled.indexed_extent)
        layouts += ruled.outputs
    ends = [
        x if x.alias is None or layouts[x.alias] == layouts[x.value] else x._replace(alias=None)
        for x in graph.outputs
    ]
    return Snapshot(Subgraph(inputs, tuple(nodes), tuple(ends), graph.compiled), arrays)


def _has_lengths(node: Node) -> bool:
    """Whether an operand may hold positions or lengths, which only the op knows how to cut."""
    pairs = zip(node.op.inputs, node.inputs, strict=True)
    kinds = {x.layout.dtype for spec, x in pairs if x and not spec.indexes}
    is_layer = node.op.kind != "primitive" and not node.op.elementwise
    return is_layer and len(kinds) > 1 and not kinds.isdisjoint((dtypes.int32, dtypes.int64))


def _fits(read: Read, stored: Layout) -> bool:
    return read.layout.high <= stored.high and read.layout.low >= stored.low


class _Search(Generic[T]):
    """Keeps the smallest launch so far that goes wrong."""

    def __init__(self, snapshot: Snapshot, trouble: Callable[[Snapshot], T | None]) -> None:
        self.best, self._trouble = snapshot, trouble
        self.found: T | None = None
        self._tries, self._deadline = _TRIES, time.monotonic() + _SECONDS

    @property
    def is_over(self) -> bool:
        return self._tries <= 0 or time.monotonic() > self._deadline

    def adopts(self, candidate: Snapshot | None) -> bool:
        if candidate is None or not candidate.graph.outputs or self.is_over:
            return False
        self._tries -= 1
        if found := self._trouble(candidate):
            self.best, self.found = candidate, found
        return bool(found)

    def isolate(self, value: int) -> None:
        """Tries what one output depends on, and then all that is connected with it."""
        graph, inputs = self.best
        cone = graph.cone([value])
        around = next(x for x in graph.components(range(len(graph.nodes))) if cone[0] in x)
        alone = dataclasses.replace(graph, outputs=(Output(value),))
        for whole, positions in ((alone, cone), (graph, around)):
            if len(positions) < len(graph.nodes) and self.adopts(
                Snapshot.of_part(whole, positions, inputs)
            ):
                return

    def drop_nodes(self) -> None:
        """Delta debugging. What a dropped node made becomes an input, with its right value."""
        graph, values = self.best.graph, self.best.graph.evaluate(self.best.inputs)
        kept: Sequence[int] = range(len(graph.nodes))
        size = len(kept)
        while size > 1 and not self.is_over:
            size, start = -(-min(size, len(kept)) // 2), 0
            while start < len(kept) and size < len(kept) and not self.is_over:
                fewer = [*kept[:start], *kept[start + size :]]
                if self.adopts(Snapshot.of_part(graph, fewer, values)):
                    kept = fewer
                else:
                    start += size

    def drop_outputs(self) -> None:
        """Those that are also read inside."""
        graph, inputs = self.best
        read = {x.value for node in graph.nodes for x in node.inputs if x}
        for output in (x for x in graph.outputs if x.value in read):
            fewer = tuple(x for x in self.best.graph.outputs if x != output)
            self.adopts(Snapshot(dataclasses.replace(graph, outputs=fewer), inputs))

    def cut_extents(self) -> None:
        tried = {0, 1, 2}
        while extents := {n for x in self.best.inputs for n in x.shape} - tried:
            tried.add(extent := max(extents))
            half = (extent + 1) // 2
            for kept in (slice(3), slice(half), slice(half, None)):
                if len(range(extent)[kept]) < extent and self.adopts(_cut(self.best, extent, kept)):
                    break


def shrink(
    snapshot: Snapshot, trouble: Callable[[Snapshot], T | None], value: int | None = None
) -> tuple[Snapshot, T] | None:
    """A small launch in which `trouble` finds something, and that; or None if it finds nothing.

    `value` is an output that was wrong, if one is known.
    """
    search = _Search(snapshot, trouble)
    if value is not None:
        search.isolate(value)
    if search.found is None and not search.adopts(snapshot):
        return None
    search.drop_nodes()
    search.drop_outputs()
    search.cut_extents()
    assert search.found is not None
    return search.best, search.found
