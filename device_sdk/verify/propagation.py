"""Judges a subgraph's outputs from its inputs alone, by carrying the ops' bounds through it."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from device_sdk import dtypes
from device_sdk.custom.intervals import Interval
from device_sdk.dtypes import HostArray
from device_sdk.verify import compare
from device_sdk.verify.compare import Mismatch, NumericProfile
from device_sdk.verify.enclosures import Enclosure, NodeBounds, is_mixing, of_input
from device_sdk.verify.subgraph import Node, Read, Subgraph

#: One for all nodes, or what gives each its own.
Profiles = NumericProfile | Callable[[Node], NumericProfile]
_ADVISED_NODES = 8  # a larger graph is narrowed down before a declaration is suggested


class Finding(NamedTuple):
    """An output that is out of bounds."""

    node: Node  # which makes it; the fault may lie in any node that this one depends on
    value: int
    mismatch: Mismatch

    @property
    def summary(self) -> str:
        return f"{self.node}: {self.mismatch.summary}"


def _outside(name: str, x: Interval, actual: HostArray) -> Mismatch | None:
    if actual.dtype in dtypes.COMPLEX:
        return None
    low, high = (dtypes.widen(dtypes.convert(end, actual.dtype)) for end in (x.low, x.high))
    wide = actual.view(np.uint8) if actual.dtype == bool else dtypes.widen(actual)
    good = ((low <= wide) & (wide <= high)) | x.wild | (np.isnan(wide) & np.isnan(x.exact))
    if np.all(good):
        return None
    return Mismatch(
        name, np.asarray(~good), dtypes.convert(x.exact, actual.dtype), actual, x.radius
    )


def _profiles(graph: Subgraph, profile: Profiles) -> list[NumericProfile]:
    profiles = []
    for node in graph.nodes:
        own = profile if isinstance(profile, NumericProfile) else profile(node)
        repeats = max((compare.repeats_in(x.layout) for x in node.inputs if x), default=1)
        if node.op.name == "cast" and node.outputs[0].dtype in dtypes.HALVES:
            twice = any(
                x and x.layout.dtype not in (dtypes.float32, *dtypes.HALVES) for x in node.inputs
            )
            own = own._replace(extra_ulps=own.extra_ulps + (twice and len(graph.nodes) > 1))
        profiles.append(own._replace(repeats=max(repeats, own.repeats)))
    return profiles


def intervals(
    graph: Subgraph, inputs: Sequence[HostArray], profile: Profiles
) -> dict[int, Interval]:
    """Where each output may lie that does not follow from the inputs by one op."""
    first = len(graph.inputs)
    inner = [any(x and x.value >= first for x in node.inputs) for node in graph.nodes]
    sampled = any(map(is_mixing, itertools.compress(graph.nodes, inner)))
    rng = np.random.default_rng(0) if sampled else None
    readers = Counter(x.value for node in graph.nodes for x in node.inputs if x)
    wanted, values, found = {x.value for x in graph.outputs}, dict[int, Enclosure](), {}

    def operand(read: Read, own: NumericProfile) -> Enclosure:
        if read.value < first:
            return of_input(inputs[read.value], own)
        readers[read.value] -= 1
        x = values[read.value] if readers[read.value] else values.pop(read.value)
        if not graph.is_view(read):
            return x
        arrays = [graph.viewed(a, read) for a in (*x.interval, *x.samples)]
        return Enclosure(Interval(*arrays[:3]), tuple(arrays[3:]), x.steps)

    rows = zip(graph.nodes, graph.results, inner, _profiles(graph, profile), strict=True)
    for node, results, follows, own in rows:
        if follows or any(readers[value] for value in results):
            step = NodeBounds(node, own, [x and operand(x, own) for x in node.inputs], rng)
            for value, result in zip(results, step.results(), strict=True):
                if readers[value]:
                    values[value] = result
                if follows and value in wanted:
                    found[value] = result.interval
    return found


def judge(
    graph: Subgraph, inputs: Sequence[HostArray], outputs: Sequence[HostArray], profile: Profiles
) -> Finding | None:
    """The first output that is out of bounds. `inputs` are as they were before the launch.

    A node that reads only inputs is judged exactly as a kernel is.
    """
    finding = _first_finding(graph, inputs, outputs, profile)
    if not finding or finding.mismatch.advice or len(graph.nodes) == 1:
        return finding

    def passes(change: Callable[[NumericProfile], NumericProfile]) -> bool:
        def changed(node: Node) -> NumericProfile:
            return change(profile if isinstance(profile, NumericProfile) else profile(node))

        return not _first_finding(graph, inputs, outputs, changed)

    # A shorter product shows in one node. In a graph it would only make every bound too loose.
    calls = [(x.op, x.attributes) for x in graph.nodes if x.op.precision != "half"]
    small = len(graph.nodes) <= _ADVISED_NODES
    advice = compare.advice(calls, {x.dtype for x in graph.layouts}, passes) if small else ""
    return finding._replace(mismatch=dataclasses.replace(finding.mismatch, advice=advice))


def _first_finding(
    graph: Subgraph, inputs: Sequence[HostArray], outputs: Sequence[HostArray], profile: Profiles
) -> Finding | None:
    actual = {x.value: values for x, values in zip(graph.outputs, outputs, strict=True)}
    with np.errstate(all="ignore"):
        allowed = intervals(graph, inputs, profile)
        rows = zip(graph.nodes, graph.results, _profiles(graph, profile), strict=True)
        for node, results, own in rows:
            for name, value in zip(node.op.outputs, results, strict=True):
                if value in allowed and (wrong := _outside(name, allowed[value], actual[value])):
                    return Finding(node, value, wrong)
            if any(value in actual and value not in allowed for value in results):
                operands = [x and inputs[x.value] for x in node.inputs]
                seen = [actual.get(value) for value in results]
                if wrong := compare.check(node.op, node.signature, operands, seen, own):
                    return Finding(node, results[node.op.outputs.index(wrong.name)], wrong)
    return None
