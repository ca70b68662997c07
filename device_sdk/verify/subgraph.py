"""Kernel-level calls as a plugin sees them: one for a kernel, several for a compiled graph."""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from device_sdk import dtypes
from device_sdk import layout as views
from device_sdk._native import Layout
from device_sdk.compiler.steps import Step
from device_sdk.dtypes import HostArray
from device_sdk.ops.bounds import MOVED
from device_sdk.ops.definition import AttributeValue, Maybe, OpDef, Signature
from device_sdk.ops.indexing import check_indices
from device_sdk.ops.values import Value

#: An offset that is aligned to more is taken as aligned to this.
MAX_ALIGNMENT = 1 << 16


class Input(NamedTuple):
    layout: Layout
    alignment: int = 0  # the largest power of two that divides its offset; 0 at offset 0
    constant: bool = False
    scalar: bool = False


class Read(NamedTuple):
    """A node's operand. An input is read as it is; a node's output perhaps through a view."""

    value: int
    layout: Layout
    offset: int = 0  # in bytes, from the value's first element


class Node(NamedTuple):
    op: OpDef
    attributes: Mapping[str, AttributeValue]  # as the op's rule has normalised them
    inputs: tuple[Read | None, ...]
    outputs: tuple[Layout, ...]
    origin: str = ""  # where in a model or a program the call comes from

    @property
    def signature(self) -> Signature:
        return Signature([x and x.layout for x in self.inputs], self.outputs, self.attributes)

    def evaluate(self, operands: Sequence[Maybe]) -> list[HostArray]:
        """The reference's results, rounded to their dtypes."""
        for spec, x in zip(self.op.inputs, operands, strict=True):
            if spec.indexes and x is not None:
                check_indices(x, self.signature.indexed_extent)
        if self.op.bound is MOVED:  # widening a whole table to take a row would be a waste
            return [np.asarray(self.op.reference(*operands, **self.attributes))]
        exact = self.op.compute(operands, self.attributes)
        return [dtypes.convert(x, out.dtype) for x, out in zip(exact, self.outputs, strict=True)]

    def __str__(self) -> str:
        return self.op.describe([x and x.layout for x in self.inputs])


class Output(NamedTuple):
    value: int
    alignment: int = 0
    alias: int | None = None  # the input that is the very same elements


@dataclass(frozen=True)
class Subgraph:
    """Values are numbered as in the ABI: the inputs, then each node's outputs in turn."""

    inputs: tuple[Input, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Output, ...]
    compiled: bool = True  # False for one call of a kernel

    @classmethod
    def of_call(cls, op: OpDef, signature: Signature, *, compiled: bool) -> Self:
        """One call on dense operands, of which each that is present is an input."""
        inputs: list[Input] = []
        reads: list[Read | None] = []
        for x in signature.inputs:
            reads.append(x and Read(len(inputs), Layout(x.dtype, x.shape)))
            inputs += [Input(Layout(x.dtype, x.shape))] if x else []
        node = Node(op, signature.attributes, tuple(reads), tuple(signature.outputs))
        outputs = tuple(Output(len(inputs) + i) for i in range(len(node.outputs)))
        return cls(tuple(inputs), (node,), outputs, compiled)

    @staticmethod
    def positions_in(step: Step) -> list[int]:
        """Which of a step's inputs are the subgraph's: a kernel's may be absent, or repeat."""
        places = [x and x.place() for x in step.inputs]
        firsts = {place: i for i, place in reversed(list(enumerate(places))) if place}
        return sorted(firsts.values())

    @classmethod
    def of_step(cls, step: Step, is_same: Callable[[int, int], bool] | None = None) -> Self:
        """A kernel's launch, or a partition.

        `is_same(output, input)` tells, by their positions, operands that are the same elements.
        """

        def alignment(x: Value) -> int:
            return 0 if x.is_scalar else min(x.alignment, MAX_ALIGNMENT)

        positions = cls.positions_in(step)
        given = [x for position in positions if (x := step.inputs[position])]
        numbers = {x.place(): number for number, x in enumerate(given)}
        made: dict[int, tuple[int, int]] = {}  # by slot, a value and its offset there

        def read(x: Value) -> Read:
            value, start = made[x.slot] if x.slot in made else (numbers[x.place()], x.offset)
            return Read(value, x.layout, x.offset - start)

        nodes, count = [], len(given)
        for each in step.nodes or (step,):
            assert each.op is not None
            reads = tuple(x and read(x) for x in each.inputs)
            layouts = tuple(x.layout for x in each.outputs)
            nodes.append(Node(each.op, each.attributes, reads, layouts, each.origin))
            made |= {x.slot: (count + i, x.offset) for i, x in enumerate(each.outputs)}
            count += len(layouts)
        outputs = []
        for i, x in enumerate(step.outputs):
            twins = (n for n, position in enumerate(positions) if is_same and is_same(i, position))
            alias = numbers.get(x.place(), next(twins, None))
            outputs.append(Output(made[x.slot][0], alignment(x), alias))
        inputs = tuple(Input(x.layout, alignment(x), x.constant, x.is_scalar) for x in given)
        return cls(inputs, tuple(nodes), tuple(outputs), compiled=bool(step.nodes))

    @functools.cached_property
    def layouts(self) -> list[Layout]:
        """How each value is stored."""
        return [x.layout for x in self.inputs] + [x for node in self.nodes for x in node.outputs]

    @functools.cached_property
    def results(self) -> list[range]:
        """The values that each node defines."""
        counts = (len(node.outputs) for node in self.nodes)
        starts = itertools.accumulate(counts, initial=len(self.inputs))
        return [range(start, stop) for start, stop in itertools.pairwise(starts)]

    @functools.cached_property
    def makers(self) -> dict[int, int]:
        """The position of the node that defines each value, other than the inputs."""
        return {value: position for position, own in enumerate(self.results) for value in own}

    @functools.cached_property
    def sources(self) -> list[list[int]]:
        """For each node, the positions of those that it reads."""
        first = len(self.inputs)
        reads = ([x.value for x in node.inputs if x and x.value >= first] for node in self.nodes)
        return [[self.makers[value] for value in values] for values in reads]

    def cone(self, values: Iterable[int]) -> list[int]:
        """The positions of the nodes that these values depend on, in order."""
        found = set(waiting := [self.makers[value] for value in values])
        while waiting:
            new = set(self.sources[waiting.pop()]) - found
            found |= new
            waiting += new
        return sorted(found)

    def components(self, positions: Sequence[int]) -> list[list[int]]:
        """These nodes, in sets that share nothing but inputs. They include all that they read."""
        leaders = {position: position for position in positions}

        def leader(position: int) -> int:
            while leaders[position] != position:
                leaders[position] = leaders[leaders[position]]
                position = leaders[position]
            return position

        for position in positions:
            for source in self.sources[position]:
                leaders[leader(position)] = leader(source)
        groups = defaultdict(list)
        for position in positions:
            groups[leader(position)].append(position)
        return list(groups.values())

    def part(self, positions: Sequence[int]) -> tuple["Subgraph", list[Read]]:
        """Some of the nodes as a graph, and what each of its inputs is in this one.

        Its outputs are those of their results that are outputs here, or that other nodes read.
        """
        made = [value for position in positions for value in self.results[position]]
        inside, own = set(made), set(positions)
        reads = [x for position in positions for x in self.nodes[position].inputs if x]
        given = sorted(dict.fromkeys(x for x in reads if x.value not in inside), key=lambda x: x[0])
        numbers = {x: number for number, x in enumerate(given)}
        renumbered = {value: number for number, value in enumerate(made, len(given))}

        def as_input(x: Read) -> Input:
            if x.value < len(self.inputs):
                return self.inputs[x.value]
            bits = x.offset | x.layout.low  # as aligned as the view, with room for negative strides
            return Input(x.layout, min(bits & -bits, MAX_ALIGNMENT))

        def read(x: Read) -> Read:
            if x in numbers:
                return Read(numbers[x], x.layout)
            return x._replace(value=renumbered[x.value])

        def output(x: Output) -> Output:
            alias = None if x.alias is None else numbers.get(Read(x.alias, self.layouts[x.alias]))
            return Output(renumbered[x.value], x.alignment, alias)

        outputs = {x.value: x for x in self.outputs}
        for position, node in enumerate(self.nodes):
            for x in () if position in own else filter(None, node.inputs):
                outputs.setdefault(x.value, Output(x.value))
        nodes = [self.nodes[position] for position in positions]
        graph = Subgraph(
            tuple(map(as_input, given)),
            tuple(n._replace(inputs=tuple(x and read(x) for x in n.inputs)) for n in nodes),
            tuple(output(x) for x in outputs.values() if x.value in inside),
            self.compiled,
        )
        return graph, given

    def trace(self, inputs: Sequence[HostArray]) -> Iterator[tuple[list[Maybe], list[HostArray]]]:
        """Each node's operands and results, on a device that rounds every op correctly."""
        readers = Counter(x.value for node in self.nodes for x in node.inputs if x)
        values = dict(enumerate(inputs))

        def operand(x: Read) -> HostArray:
            readers[x.value] -= 1
            return self.viewed(values[x.value] if readers[x.value] else values.pop(x.value), x)

        for node, defined in zip(self.nodes, self.results, strict=True):
            results = node.evaluate(operands := [x and operand(x) for x in node.inputs])
            values |= {v: x for v, x in zip(defined, results, strict=True) if readers[v]}
            yield operands, results

    def evaluate(self, inputs: Sequence[HostArray]) -> list[HostArray]:
        """Every value, on such a device."""
        return [*inputs, *(x for _, results in self.trace(inputs) for x in results)]

    def is_view(self, read: Read) -> bool:
        return bool(read.offset) or read.layout != self.layouts[read.value]

    def viewed(self, values: HostArray, read: Read) -> HostArray:
        """What `read` shows of its value's elements, which may be held in a wider dtype."""
        if not self.is_view(read):
            return values
        stored = self.layouts[read.value]
        size = stored.dtype.itemsize
        memory = np.zeros((stored.high - stored.low) // size, values.dtype)

        def view(layout: Layout, offset: int) -> HostArray:
            held = Layout(values.dtype, layout.shape, layout.strides)
            return views.host_view(memory, held, (offset - stored.low) // size * values.itemsize)

        view(stored, 0)[...] = values
        return view(read.layout, read.offset)

    def text(self) -> str:
        """A line for each input, node and output."""

        def stored(layout: Layout, *remarks: str) -> str:
            strides = "" if layout.contiguous else f"strides {layout.strides}"
            return ", ".join(filter(None, (views.describe(layout), strides, *remarks)))

        def aligned(alignment: int) -> str:
            return f"at an offset aligned to {alignment}" if alignment else ""

        def operand(x: Read | None) -> str:
            if x is None or not self.is_view(x):
                return f"%{x.value}" if x else "None"
            return f"(%{x.value} as {stored(x.layout, f'offset {x.offset}' * bool(x.offset))})"

        lines = [
            f"%{value} = input "
            + stored(x.layout, aligned(x.alignment), "constant" * x.constant, "scalar" * x.scalar)
            for value, x in enumerate(self.inputs)
        ]
        for node, results in zip(self.nodes, self.results, strict=True):
            names = ", ".join(f"%{value}" for value in results)
            keywords = (f"{key}={value}" for key, value in node.attributes.items())
            call = f"{node.op.name}({', '.join([*map(operand, node.inputs), *keywords])})"
            origin = f"  # {node.origin}" if node.origin else ""
            lines.append(f"{names} = {call}: {'; '.join(map(stored, node.outputs))}{origin}")
        for x in self.outputs:
            where = aligned(x.alignment) if x.alias is None else f"in place of %{x.alias}"
            lines.append(f"output %{x.value} {where}".rstrip())
        return "\n".join(lines)
