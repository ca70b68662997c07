"""Serves a symbolic `Compiler` as a dsdk_symbolic_table."""

from typing import Any

from device_sdk.errors import UnsupportedError
from device_sdk.plugin import _executables
from device_sdk.plugin._callbacks import Arena, text_of
from device_sdk.plugin._calls import read_ints
from device_sdk.plugin._graphs import Compiler, Graph, Symbol, SymbolicExecutable
from device_sdk.plugin._kernels import Executable
from device_sdk.plugin._objects import OK, checked
from device_sdk.symbolic import expressions
from device_sdk.symbolic.integers import Symbols, SymInt
from device_sdk.symbolic.recipes import Recipe


def table(compiler: Compiler | None, arena: Arena) -> Any:
    return (
        arena.struct("dsdk_symbolic_table", specialize) if compiler and compiler.symbolic else None
    )


def specialize(device: Any, call: Any, values: Any, prepared: Any, sink: Any) -> int:
    _executables.function_of(call.executable)(values, prepared)
    return OK


class Extents:
    """The symbols of one graph, of which a static one has none.

    A compiler that compares them, or takes them for ints, leaves guards. Its result then serves
    only the values that meet those, so it cannot be wrong for relying on the example.
    """

    def __init__(self, graph: Any) -> None:
        self._symbols = Symbols()
        given = [graph.symbols[i] for i in range(graph.symbol_count)]
        values = [self._symbols.new(text_of(x.name), x.example, x.min, x.max) for x in given]
        self.symbols = tuple(
            Symbol(text_of(x.name), x.min, x.max, n) for x, n in zip(given, values, strict=True)
        )
        rows = (graph.expressions[i] for i in range(graph.expression_count))
        self.expressions = expressions.evaluate(
            values, ((x.kind, x.left, x.right, x.constant) for x in rows)
        )

    @property
    def are_restricted(self) -> bool:
        """Whether there are guards, which a stored binary would not keep."""
        pairs = zip(self.symbols, self._symbols.symbols, strict=True)
        return bool(self._symbols.guards or self._symbols.conditions) or any(
            a[1:3] != (b.min, b.max) for a, b in pairs
        )

    def add(self, compiled: Any, made_by: str, graph: Graph, prepared: Any) -> None:
        """Fills in a dsdk_prepared."""
        reads, symbols = _executables.reads_of(graph), self._symbols
        if not self.symbols:
            return _executables.add(checked(compiled, Executable, made_by), reads, prepared)
        generic = checked(compiled, SymbolicExecutable, f"for a graph that has symbols, {made_by}")
        recipe = Recipe(symbols, len(self.symbols))
        recipe.check_guards()
        meets_guards = recipe.finish(True)

        def specialize(pointer: Any, prepared: Any) -> None:
            values = read_ints(pointer, len(self.symbols))
            if not meets_guards(values):
                raise UnsupportedError("the compiler relied on other extents")

            def evaluate(n: Any) -> int:
                return int(symbols.evaluate(n.terms, values) if type(n) is SymInt else n)

            executable = checked(generic.specialize(evaluate), Executable, "specialize")
            _executables.add(executable, reads, prepared)

        stand_in = Executable(specialize, release=generic.release)  # type: ignore[arg-type]
        return _executables.add(stand_in, reads, prepared)
