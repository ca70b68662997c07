"""A graph that is ready to run."""

import contextlib
import gc
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from device_sdk.host.programs import Program
from framework_core.core.tensor import Tensor
from framework_core.graph import bufferization, passes
from framework_core.graph.ir import Graph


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
        self._graph = graph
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

    def _plan(self, inputs: Sequence[Any]) -> tuple[Program, tuple[Any, ...]]:
        with self._lock, _collector_paused():
            if self._ready is None or self._ready[0].is_stale:
                graph = self.graph
                constants = tuple(
                    x.data.array() for x in bufferization.constants_of(graph) if x.data
                )
                self._ready = bufferization.build_program(graph, (*inputs, *constants)), constants
            return self._ready

    def run(self, inputs: Sequence[Any]) -> tuple[Tensor, ...]:
        """Which inputs are frozen, and which are at offset 0, must be as in the first run."""
        ready = self._ready
        if ready is None or ready[0].is_stale:
            ready = self._plan(inputs)
        return ready[0].run(Tensor, (*inputs, *ready[1]))
