"""A template: one optimised graph for many shapes.

It is fitted to traces at a few shapes. They must be alike but for their integers, each of which
becomes a polynomial of the extents that vary. The caller must know that those integers are
polynomials, and of which terms. The traces' points determine every such polynomial, so an equality
that the tracer or a pass relied on at all of them holds for any extents.

To run it for new extents, each distinct call is planned once, and the calls are replayed in turn.
"""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from device_sdk.host import DeviceError, Error, Layout, programs
from device_sdk.host.programs import Program, ProgramBuilder
from framework_core.core.tensor import Tensor
from framework_core.graph import passes
from framework_core.graph.ir import Graph, Operand, Operation, Value
from framework_core.graph.passes.editing import remove_dead_code

#: A value for each extent that varies; or a term, as the power of each.
Point: TypeAlias = tuple[int, ...]


class UnprovenError(Exception):
    """What a function does at other shapes does not follow from what it does at these."""


def _binomial(n: int, k: int) -> int:
    return math.prod(range(n, n - k, -1)) // math.factorial(k)


class Grid:
    """Where to trace: a point for each term and each divisor of one, and one more as a check."""

    def __init__(self, origin: Point, terms: Collection[Point]) -> None:
        self._origin = origin
        below = (itertools.product(*(range(power + 1) for power in term)) for term in terms)
        self._terms = sorted({(0,) * len(origin), *itertools.chain(*below)})
        beyond = tuple(max(powers) + 2 for powers in zip(*self._terms, strict=True))
        self.points = [tuple(map(int.__add__, origin, step)) for step in (*self._terms, beyond)]

    def weights(self, point: Point) -> list[int]:
        """Of the differences at the origin, in Newton's formula for a polynomial at `point`."""
        steps = list(map(int.__sub__, point, self._origin))
        return [math.prod(map(_binomial, steps, term)) for term in self._terms]

    def differences(self, samples: Sequence[int]) -> tuple[int, ...]:
        """Of the polynomial with these values at the points."""
        found: list[int] = []
        for point, sample in zip(self.points, samples, strict=True):
            found.append(sample - sum(map(int.__mul__, found, self.weights(point))))
        if found.pop():
            raise UnprovenError("an integer is not a polynomial of the expected terms")
        return tuple(found)


def _bits(x: Any) -> Any:
    """Tells 0.0 from -0.0, and 1 from True."""
    if type(x) is tuple:
        return tuple(map(_bits, x))
    return x if isinstance(x, Layout) else repr(x)


class _Formulas:
    """Numbered ints, tuples and layouts that follow the extents. Equal ones are worked out once."""

    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self._fixed: list[Any] = []  # None in the place of a formula
        #: A number, and the differences of an int or the numbers of the parts.
        self._formulas: list[tuple[int, type, tuple[int, ...]]] = []
        self._numbers: dict[Any, int] = {}

    def fit(self, samples: tuple[Any, ...]) -> int:
        """The number of what has these values at the grid's points."""
        if (bits := _bits(samples)) in self._numbers:
            return self._numbers[bits]
        kind, is_fixed = type(samples[0]), len(set(bits)) == 1
        if not is_fixed:
            if kind not in (int, tuple, Layout) or any(type(x) is not kind for x in samples):
                raise UnprovenError(f"{samples[0]!r} changes with the shape")
            parts = self._grid.differences(samples) if kind is int else self._parts(samples)
            self._formulas.append((len(self._fixed), kind, parts))
        self._fixed.append(samples[0] if is_fixed else None)
        return self._numbers.setdefault(bits, len(self._fixed) - 1)

    def _parts(self, samples: Sequence[Any]) -> tuple[int, ...]:
        rows = [x if type(x) is tuple else (x.dtype, x.shape, x.strides) for x in samples]
        if len(set(map(len, rows))) > 1:
            raise UnprovenError("a rank changes with the shape")
        return tuple(map(self.fit, zip(*rows, strict=True)))

    def at(self, point: Point) -> list[Any]:
        table, weights = self._fixed.copy(), self._grid.weights(point)
        get = table.__getitem__
        for number, kind, parts in self._formulas:
            if kind is int:
                table[number] = sum(map(int.__mul__, parts, weights))
            else:
                table[number] = tuple(map(get, parts)) if kind is tuple else kind(*map(get, parts))
        return table


def _aligned(graphs: Sequence[Graph]) -> Iterator[tuple[Operation, ...]]:
    """Each operation in all the graphs, which must have the same wiring and the same constants."""

    def wiring(graph: Graph) -> list[Any]:
        made = (x for op in graph for x in op.results)
        numbers: dict[Any, int] = {x: i for i, x in enumerate((*graph.inputs, *made))}
        rows: list[Any] = [[numbers[x] for x in graph.outputs]]
        for op in graph:
            operands = [numbers[x] if type(x) is Value else None for x in op.operands]
            constant = op.name == "graph.constant" and op.attributes["data"].key
            rows.append((op.name, operands, list(op.attributes), len(op.results), constant))
        return rows

    first, *others = map(wiring, graphs)
    if any(other != first for other in others):
        raise UnprovenError("the operations or the constants change with the shape")
    return zip(*graphs, strict=True)


def _integers(op: Operation) -> Any:
    literals = tuple(x for x in op.operands if type(x) is not Value)
    return _bits((literals, tuple(op.attributes.values()), tuple(x.type for x in op.results)))


def _prevent_folding(graphs: Sequence[Graph]) -> None:
    """Keeps the passes from reading what is known early but depends on the shape, such as
    positions, or a slice of a table."""
    known: set[Value] = set()  # in the first graph
    rows = list(_aligned(graphs))
    for graph in graphs:
        graph.operations = []
    for ops in rows:
        first = ops[0]
        is_known = first.name != "graph.empty" and known.issuperset(first.values)
        varies = is_known and first.name != "graph.constant" and len(set(map(_integers, ops))) > 1
        if is_known and not varies:
            known.update(first.results)
        for graph, op in zip(graphs, ops, strict=True):
            if varies:
                graph.unfolded.add(op)
                op.operands = [
                    graph.call("graph.opaque", x) if type(x) is Value else x for x in op.operands
                ]
            graph.operations.append(op)


def _memory(x: Value) -> tuple[Value, int]:
    """The input, constant or result whose allocation holds a value, and the offset in that."""
    offset = 0
    while (op := x.maker) and op.name in ("graph.view", "graph.opaque"):
        x, offset = op.values[0], offset + op.attributes.get("offset", 0)
    return x, offset


def _operand(x: Operand) -> Any:
    if not isinstance(x, Value):
        return x
    memory, offset = _memory(x)
    return x.layout, offset, bool(memory.made_by("graph.constant"))


def _call(op: Operation) -> tuple[Any, ...]:
    """All that planning depends on."""
    name, operands = op.name, tuple(map(_operand, op.operands))
    if name == "graph.update":
        whole = op.values[0]
        if not whole.layout.contiguous:
            raise UnprovenError("it writes to a tensor that is not dense")
        is_spent = whole.maker and whole.uses == 1 and _memory(whole)[0] is whole
        name = "overwrite" if is_spent and not whole.made_by("graph.constant") else name
    elif op.has_side_effects:
        raise UnprovenError(f"{name} has side effects")
    return name, operands, tuple(op.attributes.items()), tuple(x.type for x in op.results)


class _Step(NamedTuple):
    """Registers hold whole allocations: the inputs, then the constants and the results."""

    call: int
    reads: list[int]
    writes: slice
    drops: list[int]


class Template:
    """Made from traces at the grid's points, whose inputs are dense. Any threads may run it."""

    def __init__(self, grid: Grid, graphs: Sequence[Graph]) -> None:
        for graph in graphs:
            remove_dead_code(graph)
        _prevent_folding(graphs)
        for graph in graphs:
            passes.optimize(graph)
            graph.outputs = [  # which makes each a Tensor
                graph.call("copy", x) if _memory(x)[0].made_by("graph.constant") else x
                for x in graph.outputs
            ]
            remove_dead_code(graph)
        self._formulas, self._device = _Formulas(grid), graphs[0].device
        self._calls: dict[int, str] = {}  # the distinct ones' formulas, and where each first is
        self._steps: list[_Step] = []
        self._registers: list[Any] = [None] * len(graphs[0].inputs)
        # Kept, so that later traces share what was folded.
        self._constants = [op.attributes["data"] for op in graphs[0] if op.name == "graph.constant"]
        numbers = {x: i for i, x in enumerate(graphs[0].inputs)}
        for ops in _aligned(graphs):
            op, start = ops[0], len(self._registers)
            if op.name in ("graph.view", "graph.opaque"):
                continue
            numbers.update((x, i) for i, x in enumerate(op.results, start))
            if op.name == "graph.constant":
                self._registers.append(op.attributes["data"].array())
                continue
            self._registers += [None] * len(op.results)
            call = self._formulas.fit(tuple(map(_call, ops)))
            self._calls.setdefault(call, op.location)
            reads = [numbers[_memory(x)[0]] for x in op.values]
            self._steps.append(_Step(call, reads, slice(start, len(self._registers)), []))
        self._results = [numbers[_memory(x)[0]] for x in graphs[0].outputs]
        self._views = self._formulas.fit(tuple(tuple(map(_operand, g.outputs)) for g in graphs))
        last = {register: step for step in self._steps for register in step.reads}
        for register in last.keys() - self._results:
            last[register].drops.append(register)
        self._usually_on_host = self._on_host(self._plans(self._formulas.at(grid.points[0])))

    @staticmethod
    def _on_host(plans: dict[int, Program]) -> set[int]:
        return {call for call, plan in plans.items() if plan.falls_back}

    def _plans(self, table: Sequence[Any]) -> dict[int, Program]:
        return {call: self._plan(origin, *table[call]) for call, origin in self._calls.items()}

    def _plan(
        self, origin: str, name: str, operands: Sequence[Any], items: Any, layouts: Any
    ) -> Program:
        given: list[Any] = []
        count, attributes = 0, dict(items)
        for x in operands:
            if type(x) is tuple:
                given.append(programs.Value(x[0], count, offset=x[1], constant=x[2]))
                count += 1
            else:
                given.append(x)
        builder = ProgramBuilder(self._device, [None] * count, optimize=False)
        builder.locate(origin)
        if name == "graph.empty":
            results = [builder.temporary(layouts[0])]
        elif name in ("graph.update", "overwrite"):
            whole = given[0] if name == "overwrite" else builder.copy(given[0])
            builder.copy(given[1], whole.viewed(attributes["layout"], attributes["offset"]))
            results = [whole]
        else:
            results = builder.call(name.removeprefix("dsdk."), given, attributes)
        if [x.shape for x in results] != [layout.shape for layout in layouts]:
            raise UnprovenError(f"{name} gives another shape than its formula")
        return builder.finish(results)

    def run(self, point: Point, inputs: Sequence[Tensor]) -> list[Tensor] | None:
        """The outputs, which may be views of the inputs and of each other.

        None, before anything has run, if the device does not take the calls at these extents: a
        fusion that suits one shape may not suit another.
        """
        try:
            table = self._formulas.at(point)
            plans = self._plans(table)
        except DeviceError:
            raise
        except (Error, UnprovenError):
            return None
        if not self._on_host(plans) <= self._usually_on_host:
            return None
        registers = [*inputs, *self._registers[len(inputs) :]]
        for call, reads, writes, drops in self._steps:
            registers[writes] = plans[call].run(Tensor, tuple([registers[i] for i in reads]))
            for register in drops:
                registers[register] = None
        views = zip(self._results, table[self._views], strict=True)
        return [registers[i]._view(layout, offset)._alias() for i, (layout, offset, _) in views]
