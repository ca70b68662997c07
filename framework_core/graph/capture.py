"""One trace of a function, and how its effects are repeated from the graph."""

import gc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from device_sdk import CaptureError
from device_sdk._native import Array, Layout, swap_interception
from framework_core.autograd.graph import Edge, Node, base_of, now
from framework_core.autograd.variable import RECORDING, Leaf
from framework_core.graph import gradients, trees
from framework_core.graph.compiled import Compiled
from framework_core.graph.numbers import Number
from framework_core.graph.tracing import Buffer, Tracer, tracing
from framework_core.graph.watching import Watch
from framework_core.tensor import Tensor

#: Gives a value from what one run has: see `_Run`.
Getter = Callable[["_Run"], Any]


class _Argument(NamedTuple):
    position: int  # among the call's distinct tensors


class _Run:
    __slots__ = ("numbers", "outputs", "tensors", "tracked")

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors = tensors
        self.numbers: list[Any] = []
        self.outputs: Sequence[Tensor] = ()
        self.tracked: list[Tensor] = []


def traits(x: Tensor | None) -> Any:
    """All that planning depends on."""
    return x is not None and (x._layout, x.device, x._offset > 0, x._constant)


def _viewed(x: Tensor, layout: Layout, shift: int) -> Tensor:
    return x if x._layout == layout and not shift else x._view(layout, shift)


class Capture:
    """Construction traces. If `once` then gives a reason, it serves only the call at hand."""

    def __init__(
        self, function: Callable[..., Any], outline: trees.Outline, leaves: Sequence[Any],
        tensors: Sequence[Tensor], watch: Watch | None, optimize: bool,
    ) -> None:  # fmt: skip
        self.watch, self.once = watch, ""
        self._owners: dict[Any, int] = {}  # of the arguments' leaves and nodes: their positions
        self._kept: dict[Buffer, int] = {}  # the graph's outputs
        self._tracked: list[Getter] = []  # the results that have gradients
        self._backward: gradients.Backward | None = None
        tracer = Tracer()
        with tracing(tracer):
            self._trace(tracer, function, outline, leaves, tensors)
        self._finish(tracer, tensors, optimize)

    # Tracing.

    def _trace(
        self, tracer: Tracer, function: Callable[..., Any], outline: trees.Outline,
        leaves: Sequence[Any], tensors: Sequence[Tensor],
    ) -> None:  # fmt: skip
        phantoms = {id(x): tracer.bind(x, _Argument(i)) for i, x in enumerate(tensors)}
        for position, (x, phantom) in enumerate(zip(tensors, phantoms.values(), strict=True)):
            if x.requires_grad:
                phantom._tracker = x._tracker if x.is_leaf else gradients.Through(x, phantom)
                self._owners[phantom._tracker] = position
        trackers, self._since = [x._tracker for x in phantoms.values()], now()
        given = [phantoms.get(id(x), x) for x in leaves]
        tree = trees.rebuild(outline, iter(given))
        results: list[Any] = []
        self._outline = trees.flatten(function(*tree[0], **tree[1]), results)

        after: list[Any] = []
        if trees.flatten(tree, after) != outline or any(
            a is not b for a, b in zip(after, given, strict=True)
        ):
            raise CaptureError(
                "a captured function cannot change a container that it is given: return a new one"
            )
        if any(x._tracker is not old for x, old in zip(phantoms.values(), trackers, strict=True)):
            raise CaptureError(
                "a captured function cannot change which gradients an argument has: set "
                "requires_grad before the call, and write in place only under no_grad"
            )
        differentiable: dict[int, Tensor] | None = {}
        if tracer.ran_backward or not swap_interception(0, 0) & RECORDING:
            differentiable = None
        self._results = [self._getter(tracer, x, differentiable) for x in results]
        self._new_gradients = [
            (leaf, self._getter(tracer, x, None)) for leaf, x in tracer.gradients.items()
        ]
        self._given_gradients = [(leaf, traits(x)) for leaf, x in tracer.given_gradients.items()]
        tracer.gradients.clear()
        if tracer.graph:
            tracer.graph.outputs = [tracer.contents(buffer) for buffer in self._kept]
        if differentiable:
            self._backward = gradients.Backward(tracer, list(differentiable.values()), self._since)

    def _getter(self, tracer: Tracer, x: Any, differentiable: dict[int, Tensor] | None) -> Getter:
        """How each run gets what is `x` in the trace."""
        if isinstance(x, Number):
            position = x._traced_value
            return lambda run: run.numbers[position]
        if isinstance(x, np.ndarray):
            return lambda run: x.copy()
        if not isinstance(x, Tensor) or (x._block and not x._is_phantom):
            return lambda run: x
        layout, device = x._layout, x.device
        if not x._block:
            return lambda run: Tensor._allocate(device, layout)
        buffer = tracer.buffer(x)
        base = base_of(x)
        is_given = base._tracker in self._owners
        if differentiable is not None and x.requires_grad and not is_given:
            if id(base) not in differentiable:
                differentiable[id(base)] = base
                self._tracked.append(self._getter(tracer, base._alias(), None))
            position, shift = list(differentiable).index(id(base)), x._offset - base._offset
            return lambda run: _viewed(run.tracked[position], layout, shift)
        shift = x._offset - buffer.whole._offset
        if buffer.source is not None:
            whole = self._input(buffer.source)
            if is_given:
                return lambda run: _viewed(whole(run), layout, shift)
            return lambda run: _viewed(whole(run)._alias(), layout, shift)
        tracer.on(device)
        position = self._kept.setdefault(buffer, len(self._kept))
        return lambda run: _viewed(run.outputs[position], layout, shift)

    def _leaf(self, leaf: Leaf, tensors: Sequence[Tensor]) -> Leaf:
        position = self._owners.get(leaf)
        found: Leaf = leaf if position is None else tensors[position]._tracker
        return found

    def _input(self, source: Any) -> Getter:
        if isinstance(source, _Argument):
            return lambda run: run.tensors[source.position]
        if isinstance(source, int):
            return lambda run: run.numbers[source]
        if isinstance(source, Leaf):
            owner = self._owners.get(source)
            return lambda run: (source if owner is None else run.tensors[owner]._tracker).stored
        return lambda run: source

    def _finish(self, tracer: Tracer, tensors: Sequence[Tensor], optimize: bool) -> None:
        def escaped() -> list[Buffer]:
            phantoms = (b for b in tracer.buffers.values() if b.whole._is_phantom)
            return [buffer for buffer in phantoms if buffer.whole._sharers > 1]

        if escaped():
            gc.collect()
        if self.watch:
            self.watch.excuse_tallies()
            if self.watch.has_drawn():
                self.once = (
                    "it draws random numbers from Python or NumPy, not framework_core.random"
                )
            if name := self.watch.change():
                self.once = f"it changes {name}"
        if tracer.oldest_node < self._since:
            self.once = "its backward pass goes on through ops from before the call"
        if any(x.requires_grad and x._block in tracer.buffers for x in tensors):
            self.once = "an argument that requires gradients is also part of its state"
        written = [buffer for buffer in tracer.buffers.values() if buffer.is_written]
        stores = [(buffer.input, buffer.value) for buffer in written]
        for buffer in escaped():  # they become real, and this one run fills them
            self.once = self.once or "it keeps a tensor that it made in Python state"
            value = tracer.contents(buffer)
            buffer.whole._embody()
            stores.append(
                (tracer.input(tracer.on(buffer.whole.device), value.type, buffer.whole), value)
            )

        self._numbers = [
            (
                kind,
                function,
                [(x._traced_value, None) if isinstance(x, Number) else (-1, x) for x in given],
            )
            for kind, function, given in tracer.numbers
        ]
        self._fixed = [x if isinstance(x, Array) else None for x in tracer.sources]
        self._varying = [
            (i, self._input(x)) for i, x in enumerate(tracer.sources) if not isinstance(x, Array)
        ]
        self._state = {
            b.whole._block: b.is_written for b in tracer.buffers.values() if b.source is b.whole
        }
        self._anchors = [b.whole for b in tracer.buffers.values() if b.source is b.whole]
        self._given = (
            [
                (self._input(b.source), b.is_written)
                for b in tracer.buffers.values()
                if b.input is not None and b.source is not b.whole
            ]
            if written
            else []
        )
        self.compiled = None
        if graph := tracer.graph:
            graph.location = ""
            for pair in stores:
                graph.add("graph.store", *pair)
            graph.outputs += self._backward.saved if self._backward else []
            self.compiled = Compiled(graph, optimize=optimize)
        for owner in () if self.once else self._owners:
            if isinstance(owner, gradients.Through):
                del owner.edge  # which would keep the first call's tape for as long as the trace
        self._leaves = {leaf for leaf, _ in self._new_gradients if leaf not in self._owners}

    # Running.

    def serves(self, tensors: Sequence[Tensor]) -> bool:
        """Whether the state that the trace read is as it was."""
        for leaf, then in self._given_gradients:
            if traits(self._leaf(leaf, tensors).stored) != then:
                return False
        return self.watch is None or self.watch.holds()

    def is_entangled(self, tensors: Sequence[Tensor]) -> bool:
        """Whether inputs that the graph takes to be apart are not, and one is written to."""
        if self._leaves and any(x._tracker in self._leaves and x.is_leaf for x in tensors):
            return True
        if not self._given:
            return False
        run = _Run(tensors)
        given = [(get(run), written) for get, written in self._given]
        seen: dict[int, list[tuple[Tensor, bool]]] = {}
        for x, written in given:
            if x._block in self._state and (written or self._state[x._block]):
                return True
            others = seen.setdefault(x._block, [])
            if any((written or too) and x._relation(other) for other, too in others):
                return True
            others.append((x, written))
        return False

    def run(self, tensors: Sequence[Tensor]) -> Any:
        run = _Run(tensors)
        numbers = run.numbers
        for kind, function, given in self._numbers:
            numbers.append(kind(function(*[x if i < 0 else numbers[i] for i, x in given])))
        inputs: list[Any] = self._fixed.copy()
        for position, get in self._varying:
            inputs[position] = get(run)
        if self.compiled:
            run.outputs = self.compiled.run(inputs)
        if self._backward:
            run.tracked = [get(run)._alias() for get in self._tracked]

            def edge_to(target: Node | Leaf) -> Edge:
                owner = self._owners.get(target)
                return Edge(target, None) if owner is None else Edge.of(tensors[owner], "to_static")

            gradients.record(
                self._backward, run.tracked, run.outputs[len(self._kept) :], inputs, edge_to
            )
        results = [get(run) for get in self._results]
        for leaf, gradient in [(leaf, get(run)) for leaf, get in self._new_gradients]:
            self._leaf(leaf, tensors).stored = gradient
        return trees.rebuild(self._outline, iter(results))
