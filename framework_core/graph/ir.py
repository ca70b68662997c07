"""The IR: operations over values, in strict SSA form and in the order in which they run.

A tensor's type is its layout. A value never changes: a write makes a new one (`graph.update`), and
only `graph.store`, collectives and ops that declare side effects touch anything outside the graph.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias, final

import numpy as np

from device_sdk.host import Device, Layout, views
from device_sdk.host.ops import OpDef, Signature
from device_sdk.host.symbolic import Symbols, same, simplified, substitute, symbols_of
from framework_core.graph import dialects
from framework_core.graph.data import Data

#: A layout, or for a Python number that changes from call to call, its class.
Type: TypeAlias = Layout | type
#: A literal is an operand too, and None is an absent one.
Operand: TypeAlias = "Value | complex | None"


@final
class Value:
    """An input of a graph, or a result of one of its operations."""

    __slots__ = ("maker", "type", "uses")

    def __init__(self, kind: Type, maker: "Operation | None" = None) -> None:
        self.type = kind
        self.maker = maker
        self.uses = 0  # kept up to date only within a pass

    @property
    def layout(self) -> Layout:
        assert isinstance(self.type, Layout)
        return self.type

    def made_by(self, name: str) -> "Operation | None":
        return self.maker if self.maker and self.maker.name == name else None

    @property
    def source(self) -> "tuple[Value, int]":
        """What this is a view of, or else itself; and its byte offset in that."""
        view = self.made_by("graph.view")
        return (view.values[0], view.attributes["offset"]) if view else (self, 0)

    @property
    def data(self) -> Data | None:
        """The elements, if they are known before the graph runs."""
        source, offset = self.source
        constant = source.made_by("graph.constant")
        if constant is None or symbols_of(self.type, offset):
            return None
        data: Data = constant.attributes["data"]
        return data.view(self.layout, offset)


@final
class Operation:
    """`name` is `DIALECT.OP`. An op of the catalogue or a plugin has a definition and signature."""

    __slots__ = ("attributes", "definition", "location", "name", "operands", "results", "signature")

    def __init__(
        self, graph: "Graph", name: str, operands: Sequence[Operand], attributes: Mapping[str, Any]
    ) -> None:
        inferred = dialects.infer(graph.device, name, types_of(operands), attributes)
        self.name, self.attributes, self.location = name, attributes, graph.location
        self.operands = list(operands)
        while self.operands and self.operands[-1] is None:
            self.operands.pop()
        self.definition: OpDef | None = inferred.definition
        self.signature: Signature | None = inferred.signature
        self.results = tuple(Value(layout, self) for layout in inferred.results)

    @property
    def values(self) -> list[Value]:
        """The operands that are neither literal nor absent."""
        return [x for x in self.operands if type(x) is Value]

    @property
    def is_collective(self) -> bool:
        return not self.definition and self.name.startswith(dialects.COLLECTIVE)

    @property
    def has_side_effects(self) -> bool:
        if self.definition:
            return self.definition.side_effects
        return self.name == "graph.store" or self.is_collective


def types_of(operands: Sequence[Operand]) -> tuple[Type | None, ...]:
    return tuple(x.type if type(x) is Value else None if x is None else type(x) for x in operands)


@final
class Graph:
    """A function on one device. Building it checks each operation, and infers its types."""

    def __init__(self, device: Device, symbols: Symbols | None = None) -> None:
        self.device = device
        self.symbols = symbols  # of which any extent, stride or offset may be an expression
        self.inputs: list[Value] = []
        self.operations: list[Operation] = []
        self.outputs: list[Value] = []
        self.location = ""  # of the operations that are added next

    def __iter__(self) -> Iterator[Operation]:
        return iter(self.operations)

    def __str__(self) -> str:
        return _text_of(self)

    def input(self, kind: Type) -> Value:
        self.inputs.append(Value(kind))
        return self.inputs[-1]

    def add(self, name: str, /, *operands: Operand, **attributes: Any) -> Operation:
        """Appends an operation. A name without a dialect is the catalogue's."""
        name = name if "." in name else f"dsdk.{name}"
        self.operations.append(Operation(self, name, operands, attributes))
        return self.operations[-1]

    def call(self, name: str, /, *operands: Operand, **attributes: Any) -> Value:
        """Appends an operation, and gives its first result."""
        return self.add(name, *operands, **attributes).results[0]

    def constant(self, data: Data) -> Value:
        return self.call("graph.constant", data=data)

    def view(self, value: Value, layout: Layout, offset: int = 0) -> Value:
        """Other elements of the memory that holds `value`, `offset` bytes from its first."""
        if layout == value.type and same(offset, 0):
            return value
        source, start = value.source
        if layout == source.type and same(start + offset, 0):
            return source
        return self.call(
            "graph.view", source, layout=layout, offset=start + offset if layout.size else 0
        )

    def number(self, n: Any) -> Operand:
        """An operand for a number that may be symbolic."""
        if self.symbols and symbols_of(n := simplified(n)) is self.symbols:
            return self.call("graph.extent", value=n)
        plain: complex = n.__class__(n)
        return plain

    def substituted(self, values: Sequence[int], symbols: Symbols | None) -> "Graph":
        """A copy with these values for its symbols: ints, or expressions of other `symbols`."""
        assert self.symbols is not None
        given = [x.type for x in self.inputs], [op.attributes for op in self]
        types, attributes = substitute(given, self.symbols, values)
        graph = Graph(self.device, symbols)
        new: dict[Any, Any] = dict(zip(self.inputs, map(graph.input, types), strict=True))
        for op, own in zip(self, attributes, strict=True):
            graph.location = op.location
            operands: list[Any] = [new[x] if type(x) is Value else x for x in op.operands]
            if op.name == "graph.extent":
                results: Sequence[Any] = [graph.number(own["value"])]
            elif op.name == "graph.view":
                results = [graph.view(operands[0], **own)]
            else:
                results = graph.add(op.name, *operands, **own).results
            new.update(zip(op.results, results, strict=True))
        graph.outputs = [new[x] for x in self.outputs]
        return graph


def _type(kind: Type) -> str:
    if not isinstance(kind, Layout):
        return kind.__name__
    strides = "" if kind.contiguous else f"{{{','.join(map(str, kind.strides))}}}"
    return views.describe(kind) + strides


def _attribute(value: Any) -> str:
    if isinstance(value, Layout):
        return _type(value)
    if isinstance(value, Data):
        return str(value.host().tolist()) if value.layout.size <= 4 else f"#{value.key.hex()[:8]}"
    return str(value) if isinstance(value, np.dtype) else repr(value)


def _text_of(graph: Graph) -> str:
    """One line for each operation. Strides, where they are not dense, stand in braces."""
    numbers = {value: number for number, value in enumerate(graph.inputs)}

    def shown(x: Operand) -> str:
        return f"%{numbers.get(x, '?')}" if isinstance(x, Value) else repr(x)

    inputs = ", ".join(f"{shown(x)}: {_type(x.type)}" for x in graph.inputs)
    lines = [f"graph({inputs}) on {graph.device} {{"]
    for op in graph:
        arguments = [*map(shown, op.operands)]
        for key, value in op.attributes.items():
            if op.is_collective:
                arguments += [repr(value)] * (key == "call")
            elif not (key == "layout" and op.results[0].type == value and len(op.operands) < 2):
                arguments.append(f"{key}={_attribute(value)}")
        numbers.update({x: n for n, x in enumerate(op.results, len(numbers))})
        line = f"{op.name}({', '.join(arguments)})"
        if op.results:
            types = ", ".join(_type(x.type) for x in op.results)
            line = f"{', '.join(map(shown, op.results))} = {line} : {types}"
        location = " ".join(op.location.split())
        lines.append(f"  {line}  // {location}" if location else f"  {line}")
    return "\n".join([*lines, f"  return {', '.join(map(shown, graph.outputs))}".rstrip(), "}"])
