"""A partition as the ABI's records have it, with no reference to a program's slots."""

import struct
from typing import Any, NamedTuple

from device_sdk._native import Layout
from device_sdk.compiler import kernels
from device_sdk.compiler.partitioning import Partition
from device_sdk.ops.values import Value
from device_sdk.runtime.device import Device
from device_sdk.symbolic.expressions import Expressions
from device_sdk.symbolic.integers import Symbols, SymInt, example
from device_sdk.symbolic.recipes import Deferred, substitute

_NO_VALUE = 2**32 - 1


class Node(NamedTuple):
    """Operands and attributes are as `Executable` takes them."""

    op: str
    version: int
    operands: tuple[Any, ...]
    attributes: tuple[Any, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    @property
    def request(self) -> kernels.Request:
        operands = tuple(x and x[:3] for x in self.operands)
        return kernels.Request(len(self.inputs), operands, self.attributes, repr(self.attributes))


class Records(NamedTuple):
    nodes: tuple[Node, ...]
    operands: tuple[Any, ...]  # the inputs, then the outputs
    input_count: int
    outputs: tuple[int, ...]
    aliases: tuple[int, ...]
    symbols: tuple[tuple[str, int, int, int], ...] = ()  # a name, two bounds and an example
    expression_count: int = 0
    expressions: bytes = b""

    @property
    def identity(self) -> Any:
        """Plain values that are equal for equal graphs, in any process and for any examples."""

        def operand(x: Any) -> Any:
            layout: Layout = x[0]
            where = x[5] if self.symbols else (layout.shape, layout.strides, x[3:])
            return layout.dtype.name, *x[1:3], where

        def node(n: Node) -> Any:
            attributes = [(*x[:2], x[-1]) for x in n.attributes]
            return *n[:2], [x and operand(x) for x in n.operands], attributes, *n[4:]

        parts = [*map(node, self.nodes)], [*map(operand, self.operands)], *self[2:5]
        return *parts, [symbol[:3] for symbol in self.symbols], self.expressions


def records_of(device: Device, partition: Partition) -> Records:
    """They hold whatever symbols the partition does."""
    view = partition.aliases.view
    given = {key: number for number, key in enumerate(partition.inputs)}
    made: dict[int, tuple[int, Value]] = {}  # by slot
    count = len(given)
    nodes = []
    for step in partition.nodes:
        assert step.op is not None
        numbers, operands = [], []
        for x in step.inputs:
            number, maker = made.get(view(x)[0], (None, x)) if x else (_NO_VALUE, None)
            numbers.append(given[view(x)] if x and number is None else number or 0)
            operands.append(x and maker and (*kernels.operand(device, x), x.offset - maker.offset))
        outputs = tuple(range(count, count + len(step.outputs)))
        count += len(outputs)
        made.update({view(x)[0]: (n, x) for n, x in zip(outputs, step.outputs, strict=True)})
        operands += [(*kernels.operand(device, x), 0) for x in step.outputs]
        attributes = kernels.deferred_attributes(step.op, step.attributes)
        name, version = step.op.qualified_name, step.op.version
        nodes.append(Node(name, version, tuple(operands), attributes, tuple(numbers), outputs))
    boundary = (*partition.inputs.values(), *partition.outputs.values())
    return Records(
        tuple(nodes),
        tuple((*kernels.operand(device, x), 0) for x in boundary),
        len(given),
        tuple(made[key[0]][0] for key in partition.outputs),
        tuple(given.get(key, _NO_VALUE) for key in partition.outputs),
    )


def _in_operand(x: Any) -> tuple[int, ...]:
    layout, _, flags, offset = x
    strides = (0,) * len(layout.shape) if flags & kernels.TENSOR_SCALAR else layout.strides
    return (*layout.shape, *strides, offset)


def _in_attribute(x: Any) -> tuple[int, ...]:
    return x[2].arguments if type(x[2]) is Deferred else x[2:] if type(x[2]) is SymInt else ()


def with_expressions(records: Records, symbols: Symbols) -> tuple[Records, list[int]]:
    """The records of a symbolic graph, and the integer that each of its expressions stands for."""
    integers = [n for node in records.nodes for x in node.operands if x for n in _in_operand(x)]
    integers += [n for node in records.nodes for x in node.attributes for n in _in_attribute(x)]
    table = Expressions(symbols, integers)

    def operand(x: Any) -> Any:
        if x is None:
            return None
        own, rank = _in_operand(x), len(x[0].shape)
        # A layout would change the stride of an axis whose example is 1.
        strides = struct.pack(f"{rank}q", *map(example, own[rank:-1]))
        return x[0].example, *x[1:3], example(x[3]), None, table.numbers(own), strides

    def attribute(x: Any) -> Any:
        varying = _in_attribute(x)
        return (*substitute(x, symbols, symbols.examples), table.numbers(varying)) if varying else x

    nodes = tuple(
        n._replace(
            operands=(*map(operand, n.operands),), attributes=(*map(attribute, n.attributes),)
        )
        for n in records.nodes
    )
    described = records._replace(nodes=nodes, operands=(*map(operand, records.operands),))
    named = tuple((x.name, x.min, x.max, x.example) for x in table.symbols)
    return Records(*described[:5], named, len(table.table), table.packed), table.values
