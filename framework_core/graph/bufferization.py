"""Turns a graph into a program: values get memory, and writes happen in place where they can."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from device_sdk.host import Array, Error, Layout, programs, views
from device_sdk.host.symbolic import same
from framework_core.graph import layouts
from framework_core.graph.ir import Graph, Operand, Operation, Value

Place = programs.Value
_END = math.inf


def constants_of(graph: Graph) -> list[Value]:
    return [op.results[0] for op in graph if op.name == "graph.constant"]


def _span(place: Place) -> Place:
    return place.viewed(views.span(place.layout), place.layout.low)


def _is_same(a: Place, b: Place) -> bool:
    return a.slot == b.slot and a.shows(b)


class _Bufferizer:
    def __init__(self, graph: Graph, arguments: Sequence[Any]) -> None:
        self.graph = graph
        self.builder = programs.ProgramBuilder(
            graph.device, arguments, varying=range(len(graph.inputs)), symbols=graph.symbols
        )
        given = [*graph.inputs, *constants_of(graph)]
        self.places: dict[Value, Any] = dict(zip(given, self.builder.arguments, strict=True))
        self.stores = {op.values[0]: op.values[1] for op in graph if op.name == "graph.store"}
        self.channels_last = layouts.choose_channels_last(graph)
        self.writable = {self.places[target].slot for target in self.stores}

        #: When each value is read, itself or through a view, and by what.
        self.reads: dict[Value, list[tuple[float, Operation | None]]] = defaultdict(list)
        for time, op in enumerate(graph):
            if op.name not in ("graph.view", "graph.store"):
                for x in op.values:
                    self.reads[x.source[0]].append((time, op))
        for x in (*graph.outputs, *self.stores.values()):
            self.reads[x.source[0]].append((_END, None))
        #: The value that each slot holds now.
        self.holder = {self.places[x].slot: x for x in given if isinstance(x.type, Layout)}
        #: The input in whose memory a value is to end up.
        self.bound_for = {
            x.source[0]: target
            for target, x in self.stores.items()
            if x.layout.contiguous
            and same(x.source[0].layout.high, x.layout.high)
            and x.source[0].layout.contiguous
        }

    def place(self, x: Operand) -> Any:
        if not isinstance(x, Value):
            return x
        source, offset = x.source
        return self.places[x] if source is x else self.part(source, x.layout, offset)

    def part(self, whole: Value, layout: Layout, offset: int, held: Place | None = None) -> Place:
        """A view of a value, in its own place or in the copy `held`."""
        if whole in self.channels_last:
            moved = layouts.moved_view(whole.layout, layout, offset)
            assert moved is not None
            layout, offset = moved
        place: Place = held or self.place(whole)
        return place.viewed(layout, offset)

    def allocate(self, value: Value) -> Place:
        layout = value.layout
        if value in self.channels_last:
            return self.builder.temporary(layout).viewed(layouts.channels_last(layout))
        return self.builder.temporary(views.span(layout)).viewed(layout, -layout.low)

    def define(self, value: Value, place: Place) -> None:
        self.places[value] = place
        self.holder[place.slot] = value

    def is_free(self, slot: int, time: int, but: Operation | None = None) -> bool:
        """Whether the slot may be overwritten by the operation at `time`."""
        if slot < len(self.builder.arguments) and slot not in self.writable:
            return False
        reads = self.reads[self.holder[slot]][-3:]  # an update reads a value at most twice
        return all(when <= time or (but is not None and op is but) for when, op in reads)

    def destination(self, op: Operation, time: int) -> Place | None:
        """Where an operation's result can be written, to save the copy that would follow."""
        result, *others = op.results
        if others or not result.layout.size:
            return None
        if (target := self.bound_for.get(result)) and self.is_free(self.places[target].slot, time):
            place: Place = self.places[target].viewed(result.layout)
            return place
        user = self.reads[result][0][1] if len(self.reads[result]) == 1 else None
        if user and user.name == "graph.update" and user.values[1] is result:
            whole = user.values[0]
            if whole.source[0] in self.places and self.is_free(self.place(whole).slot, time, user):
                return self.part(whole, **user.attributes)
        return None

    def run_op(self, op: Operation, time: int) -> None:
        assert op.definition is not None
        out = self.destination(op, time)
        operands = [self.place(x) for x in op.operands]
        outs = [out] if out else [self.allocate(x) for x in op.results if x in self.channels_last]
        results = self.builder.call(op.definition.name, operands, op.attributes, outs)
        for value, place in zip(op.results, results, strict=True):
            if out and value not in self.bound_for:
                self.places[value] = place  # the update that follows takes the slot over
            else:
                self.define(value, place)

    def duplicate(self, place: Place) -> Place:
        """A copy with the same strides."""
        if place.layout.contiguous:
            return self.builder.copy(place)
        return self.builder.copy(_span(place)).viewed(place.layout, -place.layout.low)

    def update(self, op: Operation, time: int) -> None:
        whole, part = map(self.place, op.values)
        if not self.is_free(whole.slot, time):
            whole = self.duplicate(whole)
        target = self.part(op.values[0], **op.attributes, held=whole)
        if not _is_same(target, part):
            self.builder.copy(part, target)
        self.define(op.results[0], whole)

    def communicate(self, op: Operation, time: int) -> None:
        builder, call = self.builder, op.attributes["call"]
        sources = [self.place(x) for x in op.values]
        if "layouts" in op.attributes:
            targets = [self.allocate(x) for x in op.results]
            dense = [x if x.layout.contiguous else builder.copy(x) for x in sources]
            builder.call_back(call, dense, targets)
        else:
            (place,), whole = sources, op.values[0].source[0].layout
            is_all = place.layout.contiguous and same(place.layout.high, whole.high - whole.low)
            targets = [place if is_all and self.is_free(place.slot, time) else builder.copy(place)]
            builder.call_back(lambda x, _: call(x), targets, targets)
        for value, place in zip(op.results, targets, strict=True):
            self.define(value, place)

    def finish(self) -> programs.Program:
        """Each output gets memory of its own. Stores come last, from sources that none changes."""
        builder, outputs, taken = self.builder, [], set()
        for place in map(self.place, self.graph.outputs):
            if place.slot in taken or not builder.is_whole(place):
                place = self.duplicate(place)
            taken.add(place.slot)
            outputs.append(place)
        moves = []
        for target, source in (map(self.place, pair) for pair in self.stores.items()):
            if not _is_same(source, target):
                moves.append(
                    (self.duplicate(source) if source.slot in self.writable else source, target)
                )
        for source, target in moves:
            repeats = views.may_overlap_itself(target.layout)
            builder.copy(*((_span(source), _span(target)) if repeats else (source, target)))
        return builder.finish(outputs)

    def run(self) -> programs.Program:
        for time, op in enumerate(self.graph):
            self.builder.locate(op.location)
            try:
                if op.definition:
                    self.run_op(op, time)
                elif op.is_collective:
                    self.communicate(op, time)
                elif op.name == "graph.update":
                    self.update(op, time)
                elif op.name == "graph.extent":
                    self.places[op.results[0]] = op.attributes["value"]
                elif op.name == "graph.empty":
                    self.define(op.results[0], self.allocate(op.results[0]))
            except Error as error:
                error.add_note(f"in {op.name}, from {op.location}")
                raise
        return self.finish()


def build_program(graph: Graph, arguments: Sequence[Any]) -> programs.Program:
    """`arguments` are like those of every run: the graph's inputs, and then its constants.

    No input that is stored to may share memory with another argument.
    """
    symbolic = [
        x._view(given.layout) if graph.symbols and isinstance(x, Array) else x
        for x, given in zip(arguments, graph.inputs, strict=False)
    ]
    return _Bufferizer(graph, [*symbolic, *arguments[len(symbolic) :]]).run()
