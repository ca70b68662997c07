"""A graph that is ready to run."""

import contextlib
import functools
import gc
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from device_sdk.host.programs import Program, is_observed, is_validating
from framework_core.core.tensor import Tensor
from framework_core.graph import bufferization, passes
from framework_core.graph.ir import Graph

#: The value of each symbol.
Extents: TypeAlias = tuple[int, ...]
_VARIANTS = 32


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Python's collector would walk a large graph again and again while its plan is made."""
    was_running = gc.isenabled()
    try:
        if was_running:
            gc.disable()
        yield
    finally:
        if was_running:
            gc.enable()


class Compiled:
    """It is optimised and planned at its first run. Any threads may run it at once."""

    def __init__(self, graph: Graph, *, optimize: bool = True) -> None:
        self._graph, self.device = graph, graph.device
        self._passes: Sequence[passes.Pass] = passes.PASSES if optimize else passes.PASSES[:1]
        self._lock = threading.RLock()
        self._ready: tuple[Program, tuple[Any, ...]] | None = None

    @property
    def graph(self) -> Graph:
        """After the passes."""
        with self._lock:
            if self._passes:
                passes.optimize(self._graph, self._passes)
                self._passes = ()
            return self._graph

    def plan(self, inputs: Sequence[Any]) -> tuple[Program, tuple[Any, ...]]:
        with self._lock, _collector_paused():
            if self._ready is None or self._ready[0].is_stale:
                graph = self.graph
                constants = tuple(
                    x.data.array() for x in bufferization.constants_of(graph) if x.data
                )
                self._ready = bufferization.build_program(graph, (*inputs, *constants)), constants
            return self._ready

    def run(self, inputs: Sequence[Any], extents: Extents = ()) -> tuple[Tensor, ...]:
        """Which inputs are frozen, and which are at offset 0, must be as in the first run."""
        ready = self._ready
        if ready is None or ready[0].is_stale:
            ready = self.plan(inputs)
        return ready[0].run(Tensor, (*inputs, *ready[1]))


class _Variant(NamedTuple):
    program: Program
    constants: tuple[Any, ...]
    only: Extents | None  # for one that has no symbols
    graph: Graph  # whose constants later variants can share


class Symbolic:
    """A graph that has symbols. One plan usually serves all their values.

    Passes and planning may leave guards of their own, and the device may decline a call at some
    extents. For such extents the graph is optimised and planned again, without a new trace.
    """

    def __init__(self, graph: Graph, optimize: bool, on_replan: Callable[[], None]) -> None:
        self._source, self.device = graph, graph.device
        self._optimize, self._on_replan = optimize, on_replan
        self._variants: list[_Variant] = []
        self._lock = threading.RLock()

    def _at(self, extents: Extents, *, is_static: bool = False) -> Compiled:
        assert self._source.symbols is not None
        symbols, values = (None, extents) if is_static else self._source.symbols.renewed(extents)
        return Compiled(self._source.substituted(values, symbols), optimize=self._optimize)

    @functools.cached_property
    def graph(self) -> Graph:
        """After the passes, as they are for the extents that it was traced with."""
        assert self._source.symbols is not None
        return self._at(self._source.symbols.examples).graph

    def _find(self, extents: Extents) -> _Variant | None:
        for x in self._variants:
            if x.only in (None, extents) and not x.program.is_stale and x.program.serves(extents):
                return x
        return None

    def _plan(self, inputs: Sequence[Any], extents: Extents) -> _Variant:
        with self._lock, _collector_paused():
            if found := self._find(extents):
                return found
            is_static = is_observed() or is_validating()  # their reports show numbers
            compiled = self._at(extents, is_static=is_static)
            new = _Variant(*compiled.plan(inputs), extents if is_static else None, compiled.graph)
            if kept := [x for x in self._variants if not x.program.is_stale]:
                self._on_replan()
            self._variants = [new, *kept[: _VARIANTS - 1]]
            return new

    def run(self, inputs: Sequence[Any], extents: Extents) -> tuple[Tensor, ...]:
        variant = self._find(extents) or self._plan(inputs, extents)
        return variant.program.run(Tensor, (*inputs, *variant.constants), extents)
