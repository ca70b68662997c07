"""Takes one launch out of a program, runs it again by itself, and finds the node that is wrong."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from device_sdk import dtypes
from device_sdk._native import Array
from device_sdk.compiler import host_steps
from device_sdk.compiler.planner import Builder
from device_sdk.compiler.steps import KernelCall, Step
from device_sdk.dtypes import HostArray
from device_sdk.errors import DeviceLostError, Error
from device_sdk.ops.values import IDENTICAL, Scalar, Value
from device_sdk.runtime.device import Device
from device_sdk.runtime.guard_bytes import POISONS, Guarded
from device_sdk.verify import propagation
from device_sdk.verify.propagation import Finding, Profiles
from device_sdk.verify.subgraph import Input, Read, Subgraph

_SECONDS = 20  # for finding the node that is wrong by itself


class NeedsFallback(Error):
    """The host would have to compute a part of the graph."""


class GuardViolation(Error):
    """A launch changed memory that is not its outputs' elements."""


class Snapshot(NamedTuple):
    """A launch, with its inputs' values as they were before it."""

    graph: Subgraph
    inputs: Sequence[HostArray]

    @classmethod
    def of_part(
        cls, whole: Subgraph, positions: Sequence[int], values: Sequence[HostArray]
    ) -> Self:
        """Some nodes of a graph, given all of its values."""
        graph, reads = whole.part(positions)
        return cls(graph, [whole.viewed(values[x.value], x) for x in reads])


def record(step: Step, operands: Sequence[Any]) -> Snapshot:
    """A kernel's or a partition's step, and its inputs' values now.

    `operands` are what a program gives a step: its inputs and then its outputs, each an array,
    the bytes of a scalar, or None.
    """
    count = len(step.inputs)

    def is_same(first: int, second: int) -> bool:
        a, b = operands[first], operands[second]
        return isinstance(a, Array) and isinstance(b, Array) and a._relation(b) == IDENTICAL

    if step.op:  # a kernel may be given the same elements as several arguments
        firsts = (next((j for j in range(i) if is_same(i, j)), i) for i in range(count))
        step = step._replace(inputs=[step.inputs[first] for first in firsts])
    graph = Subgraph.of_step(step, lambda output, given: is_same(count + output, given))
    positions = Subgraph.positions_in(step)
    fetched = [
        host_steps.fetch(operands[position], x.layout)
        for position, x in zip(positions, graph.inputs, strict=True)
    ]
    return Snapshot(graph, [x for x in fetched if x is not None])


class _Rebuilder(Builder):
    """Keeps together what was together, and compiles even a single node if that was compiled."""

    def is_whole(self, value: Value) -> bool:
        whole = value.layout.contiguous and not value.offset and value.slot in self.defined
        return whole or super().is_whole(value)

    is_judged = True
    defined: Sequence[int] = ()  # the arguments that are outputs

    def reselect(self, claimed: Step, refusal: str = "") -> list[Step]:
        return super().reselect(claimed, refusal) if refusal else []


def launch(device: Device, graph: Subgraph, inputs: Sequence[HostArray]) -> list[HostArray]:
    """The outputs, from a launch on guarded operands."""

    def guarded(spec: Input, values: HostArray | None) -> Guarded:
        memory = Guarded.aligned(spec.layout, spec.alignment, POISONS[0])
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
        raise NeedsFallback(f"{first.call}: {first.reason or 'no kernel'}")
    plan.program.run(device, *arguments)

    seen = {}
    for slot, memory in memories.items():
        seen[slot], damage = memory.inspect(writable=slot in slots.values())
        if damage:
            value = next((v for v in slots if slots[v] == slot), slot)
            raise GuardViolation(f"it {damage} %{value}")
    return [seen[slots[x.value]] for x in graph.outputs]


def _read(graph: Subgraph, value: Value, read: Read) -> Value:
    return value.viewed(read.layout, read.offset) if graph.is_view(read) else value


def rerun(device: Device, snapshot: Snapshot, profile: Profiles) -> Finding | None:
    """What is wrong, if the graph runs at all."""
    try:
        return propagation.judge(*snapshot, launch(device, *snapshot), profile)
    except DeviceLostError:
        raise
    except Error:
        return None


def narrow(device: Device, whole: Snapshot, profile: Profiles) -> tuple[Snapshot, Finding] | None:
    """The first node of a graph that is wrong when it is compiled by itself, if one is found."""
    deadline, values = time.monotonic() + _SECONDS, whole.graph.evaluate(whole.inputs)
    for position in range(len(whole.graph.nodes)):
        single = Snapshot.of_part(whole.graph, [position], values)
        if single.graph.outputs and (finding := rerun(device, single, profile)):
            return single, finding
        if time.monotonic() > deadline:
            break
    return None
