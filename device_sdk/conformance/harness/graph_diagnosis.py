"""Narrows down why a graph's result is wrong."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from device_sdk import dtypes
from device_sdk._native import Layout
from device_sdk.conformance.harness import diagnosis
from device_sdk.conformance.harness.context import Context
from device_sdk.conformance.harness.result import CaseFailed
from device_sdk.errors import DeviceError, Error
from device_sdk.runtime.guard_bytes import POISONS
from device_sdk.verify import replay, shrinking
from device_sdk.verify.propagation import Finding
from device_sdk.verify.replay import Snapshot
from device_sdk.verify.subgraph import Input, Output, Read, Subgraph

_SHOWN = 40  # lines of a graph


def _simplified(graph: Subgraph) -> Iterator[tuple[str, Subgraph]]:
    """The graph without one unusual thing after another, and what to blame if that mends it."""

    def changed(change: Callable[[Input], Input], outputs: Sequence[Output]) -> Subgraph:
        inputs = tuple(map(change, graph.inputs))

        def read(x: Read | None) -> Read | None:
            return Read(x.value, inputs[x.value].layout) if x and x.value < len(inputs) else x

        nodes = tuple(node._replace(inputs=tuple(map(read, node.inputs))) for node in graph.nodes)
        return dataclasses.replace(graph, inputs=inputs, nodes=nodes, outputs=tuple(outputs))

    def dense(x: Input) -> Input:
        return Input(Layout(x.layout.dtype, x.layout.shape))

    graph = changed(lambda x: x, [x._replace(alias=None) for x in graph.outputs])
    yield diagnosis.BY_LAYOUT["aliased"], graph
    graph = changed(lambda x: x._replace(constant=False), graph.outputs)
    yield "a constant is packed or folded wrongly", graph
    graph = changed(lambda x: dense(x) if x.scalar else x, graph.outputs)
    yield diagnosis.BY_LAYOUT["scalars"], graph
    graph = changed(lambda x: dense(x)._replace(alignment=x.alignment), graph.outputs)
    yield diagnosis.BY_STRIDES, graph
    ends = [
        x._replace(alignment=0) if graph.layouts[x.value].low == 0 else x for x in graph.outputs
    ]
    yield diagnosis.BY_LAYOUT["offset"], changed(dense, ends)


def _likely_fault(context: Context, snapshot: Snapshot, finding: Finding) -> str:
    graph, inputs = snapshot
    before, device, profile = graph, context.device, context.profile_of
    for fault, simpler in _simplified(graph):
        if simpler != before and not replay.rerun(device, Snapshot(simpler, inputs), profile):
            return fault
        before = simpler
    if len(graph.nodes) > 1:
        return "each node is right by itself, so a rewrite is wrong, or values are mixed up"
    finite = all(np.isfinite(dtypes.widen(x)).all() for x in inputs)
    return diagnosis.by_values(finding.mismatch, POISONS[0], plain=finite) or "a wrong result"


def listing(graph: Subgraph) -> str:
    lines = graph.text().splitlines()
    more = [f"... and {len(lines) - _SHOWN} more lines"] * (len(lines) > _SHOWN)
    return "\n".join(lines[:_SHOWN] + more)


def _failure(snapshot: Snapshot, finding: Finding, when: str, fault: str) -> CaseFailed:
    graph, inputs = snapshot
    details, named = [listing(graph)], {f"%{i}": x for i, x in enumerate(inputs)}
    details += [f"{name}:\n{diagnosis.show(x)}" for name, x in named.items() if len(named) <= 6]
    details.append(f"expected in %{finding.value}:\n{diagnosis.show(finding.mismatch.expected)}")
    details.append(f"actual:\n{diagnosis.show(finding.mismatch.actual)}")
    details.append(diagnosis.wrong_elements(finding.mismatch, named))
    origin = f", from {finding.node.origin}" * bool(finding.node.origin)
    return CaseFailed(finding.summary + origin + when, fault, tuple(details))


def as_it_is(snapshot: Snapshot, finding: Finding, when: str = "", fault: str = "") -> CaseFailed:
    """The failure, with only what the wrong output depends on. Nothing runs again."""
    alone = dataclasses.replace(snapshot.graph, outputs=(Output(finding.value),))
    part = Snapshot.of_part(alone, alone.cone([finding.value]), snapshot.inputs)
    return _failure(part, finding._replace(value=part.graph.outputs[0].value), when, fault)


def shrunk(
    context: Context, snapshot: Snapshot, finding: Finding
) -> tuple[Snapshot, Finding] | None:
    """The smallest graph found that is wrong too. None if this one is right by itself."""
    trouble = functools.partial(replay.rerun, context.device, profile=context.profile_of)
    return shrinking.shrink(snapshot, trouble, finding.value)


def blamed(context: Context, snapshot: Snapshot, finding: Finding) -> CaseFailed:
    """The failure of a graph that is wrong by itself."""
    return _failure(snapshot, finding, "", _likely_fault(context, snapshot, finding))


def explained(
    context: Context, snapshot: Snapshot, finding: Finding, when: str = "", fault: str = ""
) -> CaseFailed:
    """The failure, shrunk if it can be. `fault` is to blame if it does not recur."""
    if smaller := shrunk(context, snapshot, finding):
        return blamed(context, *smaller)
    fault = fault or "it is right when it runs again, so something is kept from earlier work"
    return as_it_is(snapshot, finding, when, fault)


def shrunk_error(context: Context, snapshot: Snapshot) -> tuple[Snapshot, str] | None:
    """The smallest graph found with which a call fails or memory is damaged, and the error."""

    def trouble(candidate: Snapshot) -> str | None:
        try:
            replay.launch(context.device, *candidate)
        except (replay.GuardViolation, DeviceError) as error:
            return str(error)
        except Error:
            pass
        return None

    return shrinking.shrink(snapshot, trouble)
