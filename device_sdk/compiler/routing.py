"""Keeps a program's results right on a device that declares `Deviations`.

Before a partition is compiled, `prepare` decides how each node that is at risk is made safe. Once
all is compiled, `checked` puts range checks around the launches that are still in doubt.
"""

import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from device_sdk import dtypes
from device_sdk._native import Array, Layout
from device_sdk.compiler import partitioning, ranges
from device_sdk.compiler.constants import Constant, constant_of
from device_sdk.compiler.partitioning import Partition
from device_sdk.compiler.proofs import Proof, view_of
from device_sdk.compiler.range_checks import Extents, RangeCheck, by_reference
from device_sdk.compiler.ranges import Range
from device_sdk.compiler.selection import Selector
from device_sdk.compiler.steps import Claim, Step
from device_sdk.ops.definition import as_tuple
from device_sdk.ops.values import Value
from device_sdk.runtime import transfer
from device_sdk.runtime.device import Device
from device_sdk.runtime.tables import Compiler
from device_sdk.symbolic.integers import Symbols
from device_sdk.symbolic.recipes import substitute

_lone_groups = itertools.count(-1, -1)  # a plugin's own groups are not negative
_constant_ranges: weakref.WeakKeyDictionary[Constant, dict[tuple[Layout, int], Range]]
_constant_ranges = weakref.WeakKeyDictionary()


class Router:
    """For one program.

    `constants` has its frozen arguments, and `kept` gets what must live as long as it does.
    `builder` makes a builder for the slow path, which is `cautious`: it expects nothing of values.
    """

    def __init__(
        self,
        selector: Selector,
        constants: Mapping[int, Array],
        kept: list[object],
        builder: Callable[..., Any],
        symbols: Symbols | None,
        *,
        cautious: bool,
    ) -> None:
        self._selector, self._constants, self._kept = selector, constants, kept
        self._builder, self._symbols, self._cautious = builder, symbols, cautious
        self._deviations = selector.deviations
        self._measures: dict[int, Value] = {}  # by the slot of the sum of its magnitudes
        self._measuring: set[int] = set()  # the slots that only serve for that

    def _fixed(self, proof: Proof, needed: set[int]) -> dict[int, Range]:
        """The ranges of those needed inputs that are constants."""
        known = {}
        for number in needed.intersection(proof.inputs.values()):
            x = proof.values[number]
            if x.is_scalar and self._selector.scalars[x.cell][0] < 0:
                known[number] = ranges.of_number(self._selector.scalars[x.cell][2], x.dtype)
            elif (array := self._constants.get(x.slot)) is not None and array.dtype == x.dtype:
                self._kept.append(constant := constant_of(array))
                views, key = (
                    _constant_ranges.setdefault(constant, {}),
                    (array._layout, array._offset),
                )
                if key not in views:
                    views[key] = ranges.of_values(transfer.read(array))
                known[number] = views[key]
        return known

    def prepare(self, partition: Partition, compiler: Compiler) -> Partition | list[Step]:
        """What to compile in the partition's place, or other steps to partition anew."""
        proof = Proof(partition.nodes, self._deviations)
        if not any(node.is_at_risk for node in proof.nodes):
            return partition
        needed = proof.support()[1]
        expected = self._fixed(proof, needed)
        if self._cautious:
            unproven = proof.unsafe(proof.support()[0], expected)
            return self._replaced(partition, proof, unproven) or partition
        for number in needed.intersection(proof.inputs.values()) - expected.keys():
            if _is_measured_on_host(x := proof.values[number]):
                expected[number] = (int(x.is_scalar), 1)
        # The slow path needs the inputs as they were, and a rewrite costs about as much as a sum.
        measured, unproven = proof.plan(
            expected, measures=partition.read.keys().isdisjoint(partition.written)
        )
        if measured and 2 * len(measured) <= sum(any(node.loses) for node in proof.nodes):
            if replaced := self._replaced(partition, proof, unproven):
                return replaced
            if larger := self._measuring_too(
                partition, [proof.values[n] for n in measured], compiler
            ):
                return larger
        if measured:
            unproven = proof.plan(expected, measures=False)[1]
        return self._replaced(partition, proof, unproven) or partition

    def _replaced(self, partition: Partition, proof: Proof, unproven: Sequence[int]) -> list[Step]:
        """With each unproven node rewritten, or else set apart. Empty if nothing changes."""
        groups = [[step] for step in partition.nodes]
        changed = False
        for position in unproven:
            step = partition.nodes[position]
            if any(proof.nodes[position].loses) and (steps := self._selector.restore(step)):
                groups[position], changed = steps, True
            elif len(groups) > 1:
                groups[position], changed = [step._replace(action=Claim(next(_lone_groups)))], True
        return [*itertools.chain(*groups)] if changed else []

    def _measuring_too(
        self, partition: Partition, values: Sequence[Value], compiler: Compiler
    ) -> Partition | None:
        """With one more output for each value: the sum of its magnitudes, which shows NaN too."""
        selector, tools = self._selector, ("abs", "sum")
        if any(any(self._deviations.drops(selector.op(name), {})) for name in tools):
            return None
        count = len(selector.selections)
        with selector.aside(partition.nodes[-1].origin) as steps:
            sums = []
            for x in values:
                (sizes,) = selector.emit(selector.op("abs"), [x], {})
                sums += selector.emit(selector.op("sum"), [sizes], {})
        kept = {x.slot for x in (*partition.outputs.values(), *sums)}
        together = [*partition.nodes, *steps]
        found = [*partitioning.find_partitions(together, compiler, partition.aliases, kept)]
        if len(found) > 1 or isinstance(found[0], Step):
            del selector.selections[count:]
            return None
        self._measures.update((total.slot, x) for total, x in zip(sums, values, strict=True))
        self._measuring.update(x.slot for step in steps for x in step.outputs)
        return found[0]

    def checked(self, steps: Sequence[Step]) -> list[Step]:
        """The steps, with range checks around the launches that need them."""
        result: list[Step] = []
        narrows = self._deviations.narrows
        integers: dict[int, tuple[dtypes.DType, Range]] = {}  # what is known of temporaries
        for step in steps:
            nodes = [
                x for x in step.nodes or [step] if x.op and x.outputs[0].slot not in self._measuring
            ]
            proof = Proof(nodes, self._deviations)
            whole = [x for x in step.outputs if narrows([x.dtype]) and self._selector.is_whole(x)]
            wanted = [proof.made[x.slot] for x in whole if x.slot in proof.made]
            on_device = {
                proof.number_of(self._measures[x.slot]): position
                for position, x in enumerate(step.outputs, len(step.inputs))
                if step.nodes and x.slot in self._measures
            }
            support, needed = proof.support(on_device, wanted)
            known = self._fixed(proof, needed)
            for number in proof.inputs.values():
                x = proof.values[number]
                if x.slot in integers and integers[x.slot][0] == x.dtype:
                    known[number] = integers[x.slot][1]
            derived = dict(known)
            if proof.unsafe(support, derived) and step.is_launch:
                result += self._check(step, nodes, proof, known, on_device)
            else:
                result.append(step)
            for x in step.outputs:
                integers.pop(x.slot, None)
            integers.update(
                (x.slot, (x.dtype, derived[proof.made[x.slot]]))
                for x in whole
                if x.slot in proof.made
            )
        return result

    def _check(
        self,
        step: Step,
        nodes: Sequence[Step],
        proof: Proof,
        known: Mapping[int, Range],
        on_device: Mapping[int, int],
    ) -> list[Step]:
        given = {view_of(x): i for i, x in enumerate(step.inputs) if x}
        needed, is_alone = proof.support(on_device)[1], len(nodes) == 1
        on_host = {
            number: given[view]
            for view, number in proof.inputs.items()
            for x in [proof.values[number]]
            if number in needed and number not in on_device and x.slot not in self._constants
            if (is_alone or _is_measured_on_host(x)) and not (x.is_scalar and number in known)
        }
        frozen = {i for i, x in enumerate(step.inputs) if x and x.slot in self._constants}
        slow = _SlowPath(step, nodes, frozen, self._builder, self._symbols)
        check = RangeCheck(step, proof, known, on_host, on_device, slow)
        return check.steps(is_symbolic=self._symbols is not None)


def _is_measured_on_host(x: Value) -> bool:
    """Only the host sees all the bits of an int64. Tensors of floats are too large to fetch."""
    return x.is_scalar or (x.dtype in dtypes.INTEGERS and x.dtype.itemsize >= 4)


class _SlowPath:
    """Gives a launch's outputs another way: one node by its reference, and several by a cautious
    program, which is planned when it is first needed."""

    def __init__(
        self,
        step: Step,
        nodes: Sequence[Step],
        frozen: set[int],
        builder: Callable[..., Any],
        symbols: Symbols | None,
    ) -> None:
        self._frozen, self._builder, self._symbols = frozen, builder, symbols
        plain = [node._replace(action=Claim(0)) for node in nodes]
        self._launch = Step(Claim(0), step.inputs, step.outputs, nodes=tuple(plain))
        self._latest: tuple[object, Any] = (None, None)

    def _at(self, extents: Extents) -> Step:
        return substitute(self._launch, self._symbols, extents) if self._symbols else self._launch

    def __call__(self, extents: Extents, operands: Sequence[Any]) -> bool:
        launch, device = self._launch, operands[-1].device
        if len(launch.nodes) == 1:
            return by_reference(self._at(extents), operands)
        arguments = [
            dtypes.widen(np.frombuffer(given, x.dtype))[0].item() if x and x.is_scalar else given
            for given, x in zip(operands, launch.inputs, strict=False)
        ]
        made = {x.slot for node in launch.nodes for x in node.outputs}  # the others are measures
        wanted = [i for i, x in enumerate(launch.outputs) if x.slot in made]
        key = extents, [x._alignment for x in arguments if isinstance(x, Array)]
        latest, plan = self._latest
        if latest != key:
            self._latest = key, (plan := self._plan(self._at(extents), wanted, device, arguments))
        results = as_tuple(plan.program.run(device, *arguments))
        for position, result in zip(wanted, results, strict=True):
            out = operands[len(arguments) + position]
            if not (out._layout.contiguous and out._copy_from(result)):
                transfer.write(out, transfer.read(result))
        return True

    def _plan(
        self, launch: Step, wanted: Sequence[int], device: Device, arguments: Sequence[Any]
    ) -> Any:
        varying = [i for i in range(len(arguments)) if i not in self._frozen]
        builder = self._builder(device, arguments, captured=True, varying=varying, cautious=True)
        inputs: dict[object, Value] = {
            x.place(): builder.cell(new, x.layout) if x.is_scalar else new
            for x, new in zip(launch.inputs, builder.arguments, strict=True)
            if x
        }
        made: dict[int, tuple[Value, Value]] = {}  # by slot: as it was, and as it is now

        def moved(x: Value) -> Value:
            if x.slot not in made:
                return inputs[x.place()]
            old, new = made[x.slot]
            return new if x.place() == old.place() else new.viewed(x.layout, x.offset - old.offset)

        for node in launch.nodes:
            operands = [x and moved(x) for x in node.inputs]
            made.update((x.slot, (x, builder.temporary(x.layout))) for x in node.outputs)
            builder.origin = node.origin
            builder.select(node._replace(inputs=operands, outputs=[*map(moved, node.outputs)]).call)
        return builder.finish([moved(launch.outputs[i]) for i in wanted])
