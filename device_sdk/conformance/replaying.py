"""Runs a subgraph through the host on guarded operands, and narrows down why it is wrong."""

import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from device_sdk import dtypes
from device_sdk._native import Layout
from device_sdk.compiler.planner import Builder
from device_sdk.compiler.steps import KernelCall, Step
from device_sdk.conformance import propagation, symptoms
from device_sdk.conformance.compare import Profile
from device_sdk.conformance.propagation import Finding
from device_sdk.conformance.result import CaseFailed, CaseUnsupported
from device_sdk.conformance.subgraph import MAX_ALIGNMENT, Input, Node, Output, Read, Subgraph
from device_sdk.dtypes import HostArray
from device_sdk.errors import DeviceLostError, Error
from device_sdk.ops.values import Scalar, Value
from device_sdk.runtime.device import Device
from device_sdk.runtime.guard_bytes import POISONS, Guarded

if TYPE_CHECKING:
    from device_sdk.conformance.context import Context

_SECONDS = 20  # for finding the node that is wrong by itself
_SHOWN = 40  # lines of a graph
Profiles = Profile | Callable[[Node], Profile]


class _Rebuilder(Builder):
    """Keeps together what was together, and compiles even a single node if that was compiled."""

    def is_whole(self, value: Value) -> bool:
        whole = value.layout.contiguous and not value.offset and value.slot in self.defined
        return whole or super().is_whole(value)

    defined: Sequence[int] = ()  # the arguments that are outputs

    def reselect(self, claimed: Step, refusal: str = "") -> list[Step]:
        return super().reselect(claimed, refusal) if refusal else []


def launch(device: Device, graph: Subgraph, inputs: Sequence[HostArray]) -> list[HostArray]:
    """The outputs. Raises CaseUnsupported if the host would have to compute."""

    def guarded(spec: Input, values: HostArray | None) -> Guarded:
        memory = spec.guarded(POISONS[0])
        if values is not None:
            memory.values[...] = values
        memory.upload(device)
        if spec.constant:
            memory.array._freeze()
        return memory

    pairs = list(zip(graph.inputs, inputs, strict=True))
    memories = {i: guarded(x, values) for i, (x, values) in enumerate(pairs) if not x.scalar}
    arguments: list[Any] = [
        memories[i].array if i in memories else dtypes.widen(values).flat[0].item()
        for i, (_, values) in enumerate(pairs)
    ]
    slots = {}
    for x in graph.outputs:
        slots[x.value] = len(arguments) if x.alias is None else x.alias
        if x.alias is None:
            memories[len(arguments)] = guarded(Input(graph.layouts[x.value], x.alignment), None)
            arguments.append(memories[len(arguments)].array)

    builder = _Rebuilder(device, arguments, captured=graph.compiled)
    builder.defined = [slot for slot in slots.values() if slot >= len(inputs)]
    values = [
        builder.cell(x, spec.layout) if isinstance(x, Scalar) else x
        for x, spec in zip(builder.arguments, graph.inputs, strict=False)
    ]
    last_read = {x.value: i for i, node in enumerate(graph.nodes) for x in node.inputs if x}
    late = []  # an input that is overwritten, and that a later node still reads
    for position, (node, results) in enumerate(zip(graph.nodes, graph.results, strict=True)):
        for value, layout in zip(results, node.outputs, strict=True):
            slot = slots.get(value)
            if slot is not None and slot < len(inputs) and last_read.get(slot, 0) > position:
                late.append((value, slot))
                slot = None
            values.append(builder.temporary(layout) if slot is None else builder.arguments[slot])
        operands = [x and _read(graph, values[x.value], x) for x in node.inputs]
        builder.select(KernelCall(node.op, node.signature, operands, [values[v] for v in results]))
    for value, slot in late:
        builder.copy(values[value], builder.arguments[slot])
    plan = builder.finish()
    if plan.fallbacks:
        first = plan.fallbacks[0]
        raise CaseUnsupported(f"{first.call}: {first.reason or 'no kernel'}")
    plan.program.run(device, *arguments)

    seen = {}
    for slot, memory in memories.items():
        seen[slot], damage = memory.inspect(writable=slot in slots.values())
        if damage:
            value = next((v for v in slots if slots[v] == slot), slot)
            fault = "an input is overwritten" if "changed" in damage else "a stray write"
            raise CaseFailed(f"it {damage} %{value}", fault)
    return [seen[slots[x.value]] for x in graph.outputs]


def _read(graph: Subgraph, value: Value, read: Read) -> Value:
    return value.viewed(read.layout, read.offset) if graph.is_view(read) else value


def _trial(
    device: Device, graph: Subgraph, inputs: Sequence[HostArray], profile: Profiles
) -> Finding | None:
    """What is wrong, if the graph runs at all."""
    try:
        return propagation.judge(graph, inputs, launch(device, graph, inputs), profile)
    except DeviceLostError:
        raise
    except (CaseFailed, CaseUnsupported, Error):
        return None


def _as_input(read: Read) -> Input:
    """With an offset as aligned as the view's, and room in front for negative strides."""
    bits = read.offset | read.layout.low
    return Input(read.layout, min(bits & -bits, MAX_ALIGNMENT))


def _alone(
    graph: Subgraph, inputs: Sequence[HostArray]
) -> Iterator[tuple[Subgraph, list[HostArray]]]:
    """Each node as a graph of its own, with the operands that the references give it."""
    values, outputs = list(inputs), {x.value: x for x in graph.outputs}
    for node, results in zip(graph.nodes, graph.results, strict=True):
        reads = list(dict.fromkeys(filter(None, node.inputs)))
        arrays = [graph.viewed(values[x.value], x) for x in reads]
        specs = [graph.inputs[x.value] if x.value < len(inputs) else _as_input(x) for x in reads]
        operands = tuple(x and Read(reads.index(x), x.layout) for x in node.inputs)
        ends = [
            Output(len(reads) + i, outputs[value].alignment if value in outputs else 0)
            for i, value in enumerate(results)
        ]
        yield Subgraph(tuple(specs), (node._replace(inputs=operands),), tuple(ends)), arrays
        exact = node.op.compute([x and arrays[x.value] for x in operands], node.attributes)
        values += [dtypes.convert(x, out.dtype) for x, out in zip(exact, node.outputs, strict=True)]


def narrow(
    device: Device, graph: Subgraph, inputs: Sequence[HostArray], profile: Profiles
) -> tuple[Subgraph, list[HostArray], Finding] | None:
    """The first node of a graph that is wrong when it is compiled by itself, if one is found."""
    deadline = time.monotonic() + _SECONDS
    for single, arrays in _alone(graph, inputs):
        if finding := _trial(device, single, arrays, profile):
            return single, arrays, finding
        if time.monotonic() > deadline:
            break
    return None


def _simplified(graph: Subgraph) -> Iterator[tuple[str, Subgraph]]:
    """The graph without one unusual thing after another, and what to blame if that mends it."""

    def changed(change: Callable[[Input], Input], outputs: Sequence[Output]) -> Subgraph:
        inputs = tuple(map(change, graph.inputs))
        nodes = tuple(
            node._replace(inputs=tuple(
                Read(x.value, inputs[x.value].layout) if x and x.value < len(inputs) else x
                for x in node.inputs
            ))
            for node in graph.nodes
        )  # fmt: skip
        return dataclasses.replace(graph, inputs=inputs, nodes=nodes, outputs=tuple(outputs))

    def dense(x: Input) -> Input:
        return Input(Layout(x.layout.dtype, x.layout.shape))

    graph = changed(lambda x: x, [x._replace(alias=None) for x in graph.outputs])
    yield symptoms.BY_LAYOUT["aliased"], graph
    graph = changed(lambda x: x._replace(constant=False), graph.outputs)
    yield "a constant is packed wrongly", graph
    graph = changed(lambda x: dense(x) if x.scalar else x, graph.outputs)
    yield symptoms.BY_LAYOUT["scalars"], graph
    graph = changed(lambda x: x if x.layout.contiguous else dense(x), graph.outputs)
    yield symptoms.BY_STRIDES, graph
    ends = [
        x._replace(alignment=0) if graph.layouts[x.value].low == 0 else x for x in graph.outputs
    ]
    yield symptoms.BY_LAYOUT["offset"], changed(dense, ends)


def _likely_fault(
    device: Device,
    graph: Subgraph,
    inputs: Sequence[HostArray],
    finding: Finding,
    profile: Profiles,
) -> str:
    before = graph
    for fault, simpler in _simplified(graph):
        if simpler != before and not _trial(device, simpler, inputs, profile):
            return fault
        before = simpler
    if len(graph.nodes) > 1:
        return "each node is right by itself, so values are mixed up, lost or misread between them"
    finite = all(np.isfinite(dtypes.widen(x)).all() for x in inputs)
    return symptoms.by_values(finding.mismatch, POISONS[0], plain=finite) or "a wrong result"


def listing(graph: Subgraph) -> str:
    lines = graph.text().splitlines()
    more = [f"... and {len(lines) - _SHOWN} more lines"] * (len(lines) > _SHOWN)
    return "\n".join(lines[:_SHOWN] + more)


def explained(
    context: "Context", graph: Subgraph, inputs: Sequence[HostArray], finding: Finding,
    when: str = "", fault: str = "",
) -> CaseFailed:  # fmt: skip
    """The failure, narrowed to one node if it can be. `fault` is to blame if it does not recur."""
    device, profile = context.device, context.profile_of
    if not fault or _trial(device, graph, inputs, profile):
        if len(graph.nodes) > 1 and (narrowed := narrow(device, graph, inputs, profile)):
            (graph, inputs, finding), when = narrowed, ""
        fault = _likely_fault(device, graph, inputs, finding, profile)
    details, named = [listing(graph)], {f"%{i}": x for i, x in enumerate(inputs)}
    details += [f"{name}:\n{symptoms.show(x)}" for name, x in named.items() if len(named) <= 6]
    details.append(f"expected in %{finding.value}:\n{symptoms.show(finding.mismatch.expected)}")
    details.append(f"actual:\n{symptoms.show(finding.mismatch.actual)}")
    details.append(symptoms.wrong_elements(finding.mismatch, named))
    origin = f", from {finding.node.origin}" * bool(finding.node.origin)
    return CaseFailed(finding.summary + origin + when, fault, tuple(details))
