"""Judges a subgraph's outputs from its inputs alone, by carrying the ops' bounds through it."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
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


def _outside(name: str, allowed: Enclosure, actual: HostArray) -> Mismatch | None:
    if actual.dtype in dtypes.COMPLEX:
        return None
    x = allowed.interval
    low, high = (dtypes.widen(dtypes.convert(end, actual.dtype)) for end in (x.low, x.high))
    wide = actual.view(np.uint8) if actual.dtype == bool else dtypes.widen(actual)
    good = ((low <= wide) & (wide <= high)) | x.wild | (np.isnan(wide) & np.isnan(x.exact))
    if np.any(allowed.signed):
        good &= ~allowed.signed | x.wild | (np.signbit(wide) == np.signbit(x.exact))
    if np.all(good):
        return None
    return Mismatch(
        name, np.asarray(~good), dtypes.convert(x.exact, actual.dtype), actual, x.radius
    )


def _profile_of(graph: Subgraph, node: Node, profile: Profiles) -> NumericProfile:
    own = profile if isinstance(profile, NumericProfile) else profile(node)
    repeats = max((compare.repeats_in(x.layout) for x in node.inputs if x), default=1)
    if node.op.name == "cast" and node.outputs[0].dtype in dtypes.HALVES:
        twice = any(
            x and x.layout.dtype not in (dtypes.float32, *dtypes.HALVES) for x in node.inputs
        )
        own = own._replace(extra_ulps=own.extra_ulps + (twice and len(graph.nodes) > 1))
    return own._replace(repeats=max(repeats, own.repeats))


def _enclosures(
    graph: Subgraph, positions: Sequence[int], inputs: Sequence[HostArray], profile: Profiles
) -> Iterator[tuple[int, Enclosure]]:
    """Where each result of these nodes may lie. They include all that they read."""
    nodes = [graph.nodes[position] for position in positions]
    sampled = any(is_mixing(graph.nodes[i]) for i in positions if graph.sources[i])
    rng = np.random.default_rng(0) if sampled else None
    readers = Counter(x.value for node in nodes for x in node.inputs if x)
    values: dict[int, Enclosure] = {}
    # Constants may be combined first, which can change the sign of a later zero.
    constants = {v: n for v, n in readers.items() if v < len(inputs) and graph.inputs[v].constant}
    combined = constants if sum(constants.values()) > 1 else ()

    def operand(read: Read, own: NumericProfile) -> Enclosure:
        if read.value < len(inputs):
            x = of_input(inputs[read.value], own)
            # Packing may flush a constant's subnormals, and then its zeros have no sign either.
            is_flushed = own.flushes_subnormals and read.value in constants
            return x._replace(signed=np.False_) if is_flushed or read.value in combined else x
        readers[read.value] -= 1
        x = values[read.value] if readers[read.value] else values.pop(read.value)
        if not graph.is_view(read):
            return x
        arrays = [graph.viewed(a, read) for a in (*x.interval, *x.samples)]
        signed = graph.viewed(x.signed, read) if np.any(x.signed) else np.False_
        return Enclosure(Interval(*arrays[:3]), tuple(arrays[3:]), x.steps, signed)

    for position, node in zip(positions, nodes, strict=True):
        own = _profile_of(graph, node, profile)
        step = NodeBounds(node, own, [x and operand(x, own) for x in node.inputs], rng)
        for value, result in zip(graph.results[position], step.results(), strict=True):
            if readers[value]:
                values[value] = result
            yield value, result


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
        finding, doubtful = _by_rounded_references(graph, inputs, actual, profile)
        for positions in graph.components(graph.cone(doubtful)):
            for value, allowed in _enclosures(graph, positions, inputs, profile):
                if value in doubtful:
                    node, results = graph.nodes[i := graph.makers[value]], graph.results[i]
                    name = node.op.outputs[results.index(value)]
                    if wrong := _outside(name, allowed, actual[value]):
                        return Finding(node, value, wrong)
    return finding


def _by_rounded_references(
    graph: Subgraph, inputs: Sequence[HostArray], actual: Mapping[int, HostArray], profile: Profiles
) -> tuple[Finding | None, set[int]]:
    """The first node that is wrong though it reads only inputs, and the doubtful outputs before it.

    An output is beyond doubt if its node could make it of operands that are correctly rounded.
    That is quick to tell, and true of most.
    """
    doubtful: set[int] = set()
    rows = zip(graph.nodes, graph.results, graph.sources, graph.trace(inputs), strict=True)
    for node, results, sources, (operands, rounded) in rows:
        seen = [actual.get(value) for value in results]
        if all(x is None or x.tobytes() == y.tobytes() for x, y in zip(seen, rounded, strict=True)):
            continue
        own = _profile_of(graph, node, profile)
        if sources:  # what its declarations excuse may be an earlier node's doing
            own = own._replace(needed=None)
        if wrong := compare.check(node.op, node.signature, operands, seen, own):
            is_packed = any(
                x and not sources and graph.inputs[x.value].constant for x in node.inputs
            )
            if not sources and not (is_packed and own.flushes_subnormals):  # see `operand`
                return Finding(node, results[node.op.outputs.index(wrong.name)], wrong), doubtful
            doubtful |= actual.keys() & results
    return None, doubtful
