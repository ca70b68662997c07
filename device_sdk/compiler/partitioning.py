"""Gathers the steps that a compiler claimed into partitions.

A partition stays open, and so is put off, until a step outside it needs what it writes or writes
what it uses. Steps pass one another only if they are independent, so no cycle can form, and the
work is linear in the number of steps.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from typing import TypeAlias

from device_sdk._native import Layout
from device_sdk.compiler.kernels import Accepts
from device_sdk.compiler.steps import Claim, Step
from device_sdk.ops.values import IDENTICAL, Value
from device_sdk.runtime.tables import Compiler
from device_sdk.symbolic import integers

#: Identifies the elements of a view: a slot, a cell, a byte offset and a layout.
View: TypeAlias = tuple[int, int, Hashable, Layout]
_OVERLAPPING, _EFFECTS = -2, -3  # stand for slots


class Aliases:
    """Which of a program's slots are the same memory."""

    def __init__(
        self, overlaps: Mapping[tuple[int, int], int], is_whole: Callable[[Value], bool]
    ) -> None:
        self.is_whole = is_whole  # whether a value is all of a temporary, densely
        self._shared = {slot for pair in overlaps for slot in pair}
        self._twins = {other: slot for (slot, other), kind in overlaps.items() if kind == IDENTICAL}

    def storage(self, value: Value) -> int:
        return _OVERLAPPING if value.slot in self._shared else value.slot

    def view(self, value: Value) -> View:
        return (
            self._twins.get(value.slot, value.slot),
            value.cell,
            integers.key(value.offset),
            value.layout,
        )

    def reads(self, step: Step) -> list[int]:
        return [self.storage(x) for x in step.inputs if x and not x.is_scalar]

    def writes(self, step: Step) -> list[int]:
        effects = [_EFFECTS] if step.op and step.op.side_effects else []
        return [*map(self.storage, step.outputs), *effects]


class Partition:
    def __init__(self, group: int, aliases: Aliases) -> None:
        self.group, self.aliases = group, aliases
        self.nodes: list[Step] = []
        self.inputs: dict[View, Value] = {}
        self.outputs: dict[View, Value] = {}  # what is written, and still wanted elsewhere
        self.read: dict[int, set[View]] = defaultdict(set)  # the inputs, by storage
        self.written: dict[int, list[Value]] = defaultdict(list)

    def maker_of(self, value: Value) -> Value | None:
        """The output of a node that `value` shows."""
        written = () if value.is_scalar else self.written.get(self.aliases.storage(value), ())
        return next(
            (x for x in written if self.aliases.view(x)[0] == self.aliases.view(value)[0]), None
        )

    def _may_view(self, step: Step, x: Value, maker: Value, compiler: Compiler) -> bool:
        if not compiler.inner_copies:
            return compiler.takes_views and self.aliases.is_whole(maker)
        allowed = compiler.takes_views or step.name == "copy"
        return allowed and x.dtype == maker.dtype and self.aliases.is_whole(maker)

    def admits(self, step: Step, compiler: Compiler) -> bool:
        view, storage = self.aliases.view, self.aliases.storage
        fresh = set()
        for x in filter(None, step.inputs):
            if x.is_scalar or storage(x) not in self.written:
                fresh.add(view(x))
            elif not (maker := self.maker_of(x)) or not (
                view(maker) == view(x) or self._may_view(step, x, maker, compiler)
            ):
                return False
        if any(key in self.written for key in self.aliases.writes(step)):
            return False
        for x in step.outputs:
            earlier = self.read.get(storage(x))
            if earlier and not (earlier == {view(x)} and compiler.accepts & Accepts.ALIASING):
                return False
        count = len(self.inputs) + len(fresh - self.inputs.keys())
        count += len(self.outputs) + len(step.outputs)
        return len(self.nodes) != compiler.max_nodes and not 0 < compiler.max_operands < count

    def add(self, step: Step) -> None:
        view, storage = self.aliases.view, self.aliases.storage
        for x in filter(None, step.inputs):
            if not self.maker_of(x):
                self.inputs.setdefault(view(x), x)
                if not x.is_scalar:
                    self.read[storage(x)].add(view(x))
        for key in self.aliases.writes(step):
            self.written.setdefault(key, [])
        for x in step.outputs:
            self.written[storage(x)].append(x)
            self.outputs[view(x)] = x
        self.nodes.append(step)

    def as_step(self) -> Step:
        """One launch of it all, whose action is still to be compiled."""
        operands = [*self.inputs.values()], [*self.outputs.values()]
        origin, nodes = self.nodes[-1].origin, tuple(self.nodes)
        return Step(Claim(self.group), *operands, origin=origin, is_launch=True, nodes=nodes)


def find_partitions(
    steps: Sequence[Step], compiler: Compiler, aliases: Aliases, kept: Container[int]
) -> Iterator[Step | Partition]:
    """The steps in a valid order. `kept` has the slots that are wanted after the last one."""
    uses = Counter(x.slot for step in steps for x in step.inputs if x)
    groups: dict[int, Partition] = {}  # those that are open
    writer: dict[int, Partition] = {}
    readers: dict[int, dict[Partition, None]] = defaultdict(dict)

    def closed(partition: Partition) -> Partition:
        del groups[partition.group]
        for key in partition.written:
            del writer[key]
        for key in partition.read:
            readers[key].pop(partition, None)
        return partition

    for step in steps:
        reads, writes = aliases.reads(step), aliases.writes(step)
        own = groups.get(step.action.group) if isinstance(step.action, Claim) else None
        if own and not own.admits(step, compiler):
            yield closed(own)
            own = None
        blocking = [writer[key] for key in (*reads, *writes) if key in writer]
        blocking += [partition for key in writes for partition in readers.get(key, ())]
        blocking += groups.values() if step.is_barrier else ()
        yield from (closed(other) for other in dict.fromkeys(blocking) if other is not own)
        uses.subtract(x.slot for x in step.inputs if x)
        if not isinstance(step.action, Claim):
            yield step
            continue
        if own is None:
            own = groups[step.action.group] = Partition(step.action.group, aliases)
        own.add(step)
        writer.update(dict.fromkeys(writes, own))
        for key in reads:
            if key in own.read:
                readers[key][own] = None
        for x in filter(None, step.values):
            maker = own.maker_of(x)
            if maker and not uses[x.slot] and x.slot not in kept and _EFFECTS not in writes:
                own.outputs.pop(aliases.view(maker), None)
    yield from groups.values()
