"""Compiles a graph that has symbols, and specialises it, by calling the plugin directly."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from device_sdk.abi import ffi
from device_sdk.compiler.kernels import integers_of
from device_sdk.conformance.harness.executables import (
    Compilation,
    Compiler,
    Executable,
    Memory,
    Records,
    accepted,
)
from device_sdk.conformance.harness.result import CaseUnsupported
from device_sdk.symbolic.expressions import Expressions
from device_sdk.symbolic.integers import Symbols, common_factor, example
from device_sdk.symbolic.recipes import Recipe, substitute
from device_sdk.verify.subgraph import Read, Subgraph

Values = tuple[int, ...]


def _integers(read: Read) -> tuple[int, ...]:
    return (*read.layout.shape, *read.layout.strides, read.offset)


class SymbolicGraph:
    """A subgraph whose layouts hold the symbols."""

    def __init__(self, graph: Subgraph, symbols: Symbols) -> None:
        self.graph, self.symbols = graph, symbols
        recipe = Recipe(symbols, len(symbols.symbols))
        recipe.check_guards()
        self._at = recipe.finish(graph)
        self.table = Expressions(symbols, (n for x in self._reads() for n in _integers(x)))

    def at(self, values: Values) -> Subgraph | None:
        """None if its nodes are not valid calls there."""
        graph: Subgraph | None = self._at(values)
        return graph

    def _whole(self, value: int) -> Read:
        return Read(value, self.graph.layouts[value])

    def _reads(self) -> Iterator[Read]:
        yield from map(self._whole, range(len(self.graph.layouts)))
        yield from (x for node in self.graph.nodes for x in node.inputs if x)

    def describe(self, records: Records, constants: dict[int, Memory]) -> Any:
        """Its dsdk_graph. `records` are those of its example."""
        graph, table, whole = self.graph, self.table, records.whole_graph(constants)

        def numbers(integers: Sequence[int]) -> Any:
            return records.array("uint32_t", np.frombuffer(table.numbers(integers), "u4").tolist())

        def annotate(tensors: Any, reads: Sequence[Read | None]) -> None:
            for position, read in enumerate(reads):
                if read is not None:
                    tensor = ffi.cast("dsdk_tensor *", tensors[position])
                    tensor.expressions = numbers(_integers(read))
                    tensor.strides = records.array("int64_t", [*map(example, read.layout.strides)])
                    bits = tensor.alignment | common_factor(read.offset)
                    tensor.alignment = bits & -bits

        annotate(whole.call.inputs, [*map(self._whole, range(len(graph.inputs)))])
        annotate(whole.call.outputs, [self._whole(x.value) for x in graph.outputs])
        for position, node in enumerate(graph.nodes):
            call = whole.nodes[position].call
            annotate(call.inputs, node.inputs)
            annotate(call.outputs, [*map(self._whole, graph.results[position])])
            for number, name in enumerate(node.op.attributes):
                if varying := integers_of(node.attributes[name]):
                    attribute = ffi.cast("dsdk_attribute *", call.attributes[number])
                    attribute.expressions = numbers(varying)
        symbols = [
            records.struct(
                "dsdk_symbol", name=x.name.encode(), min=x.min, max=x.max, example=x.example
            )
            for x in table.symbols
        ]
        whole.symbol_count, whole.symbols = len(symbols), records.array("dsdk_symbol *", symbols)
        whole.expression_count = len(table.table)
        whole.expressions = ffi.cast("dsdk_expression *", records.array("char", table.packed))
        return whole


class Generic:
    """What the compiler has made of a symbolic graph. It ends its specialisations, then itself."""

    def __init__(
        self,
        compiler: Compiler,
        symbolic: SymbolicGraph,
        constants: dict[int, Memory],
        source: Compilation | bytes,
    ) -> None:
        self._compiler, self.symbolic, device = compiler, symbolic, compiler.device
        self._table, self._made = device.driver.extension("SYMBOLIC"), list[Executable]()
        graph = symbolic.at(symbolic.symbols.examples)
        assert graph is not None
        self._compiled = compiler.require(graph, constants, source, symbolic.describe)

    def specialize(self, values: Values) -> Executable | None:
        """None if the plugin declines these values, or the graph does not allow them."""
        symbolic, device = self.symbolic, self._compiler.device
        if (graph := symbolic.at(values)) is None:
            return None
        numbers = substitute(symbolic.table.values, symbolic.symbols, values)
        with Records(device, graph) as records, contextlib.suppress(CaseUnsupported):
            call, prepared = records.call(), records.struct("dsdk_prepared")
            call.executable, listed = self._compiled.handle, records.array("int64_t", numbers)
            answer = device.attempt("specialize", call, listed, prepared, table=self._table)
            accepted(answer, "specialize")
            self._made.append(Executable(device, graph, self._compiler.table, prepared))
            return self._made[-1]
        return None

    def release(self, executable: Executable) -> None:
        self._made.remove(executable)
        executable.release()

    def close(self) -> None:
        for executable in (*self._made, self._compiled):
            executable.release()
