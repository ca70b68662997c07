"""Gradients through a captured function: its backward pass is a second graph."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from device_sdk.host import Array, CaptureError, Error, Layout, views
from framework_core.autograd.engine import flow_back
from framework_core.autograd.graph import Edge, Flow, Gradient, Node
from framework_core.core.saved_tensors import Saved
from framework_core.core.tensor import Tensor, ops
from framework_core.core.variable import AutogradError, Leaf
from framework_core.graph.cache import GraphCache, Runnable
from framework_core.graph.compiled import Extents
from framework_core.graph.guards import Guards
from framework_core.graph.ir import Graph, Value
from framework_core.graph.passes.editing import remove_dead_code
from framework_core.graph.tracing import Tracer


class Through(Node):
    """Stands between an argument that is no leaf and its fake tensor."""

    __slots__ = ("edge",)

    def __init__(self, argument: Tensor, fake: Tensor) -> None:
        super().__init__("to_static", fake)
        self.edge = Edge.of(argument, self.name)

    def backward(self, gradient: Gradient, retain: bool) -> Flow:
        return [(self.edge, gradient)]

    def targets(self) -> Iterable[Node | Leaf]:
        return [self.edge.target]


def _gradient_form(result: Any) -> Any:
    return result._gradient_form() if result._is_sharded else None


def _output(target: Node | Leaf, total: Any) -> tuple[Tensor, Any]:
    """A total as a backward graph returns it, and its form if it is sharded."""
    if isinstance(target, Leaf):
        total = target.placed(total)
    return total._own_copy()._apart() if total._is_sharded else (ops.copy(total), None)


class Backward:
    """Traces the way back from `results`, and takes that part out of the tracer's graph.

    It leads to `targets`: leaves, and nodes that are older than the trace. The forward graph must
    hand over `saved`.
    """

    def __init__(
        self, tracer: Tracer, results: Sequence[Tensor], since: int, cache: GraphCache
    ) -> None:
        assert tracer.graph is not None
        self._cache = cache
        graph, tracer.origin = tracer.graph, tracer.origin._replace(phase=tracer.origin.phase + 1)
        #: How each result's gradient is to be sharded, and each target's is; None if it is not.
        self.seed_forms = [_gradient_form(x) for x in results]
        self.total_forms: list[Any] = []
        self.layouts = [
            form.part_layout if form else Layout(x.dtype, x.shape)
            for x, form in zip(results, self.seed_forms, strict=True)
        ]
        self.targets: list[Node | Leaf] = []
        self.saved: list[Value] = []
        self.outputs: list[int] = []  # the positions of those among the forward graph's outputs
        self.shared: list[int] = []  # the positions of the forward graph's inputs that it reads
        self.failure: Error | None = None
        self.guards: Guards | None = None  # on what the gradients of custom ops have read
        self._compiled: dict[Hashable, tuple[Runnable, list[int]]] = {}
        start, known = len(graph.operations), set(tracer.buffers)
        before = [(buffer, buffer.value, buffer.input) for buffer in tracer.buffers.values()]
        stored = {buffer.input for buffer in tracer.buffers.values() if buffer.is_written}
        seeds = [Value(layout) for layout in self.layouts]
        flow = []
        for x, seed, form in zip(results, seeds, self.seed_forms, strict=True):
            fake: Any = tracer.allocate(Tensor, x.device, seed.layout)
            tracer.write(fake, seed)
            flow.append((x, form.around(fake) if form else fake))
        try:
            totals = flow_back(
                [(Edge.of(x, "to_static"), Gradient(g, False)) for x, g in flow], True, since
            )
            self.targets = list(totals)
            tracer.wait_for_all()
            parts = [_output(target, total.value) for target, total in totals.items()]
            self.total_forms = [form for _, form in parts]
            outputs = [tracer.read(part) for part, _ in parts]
            self._graph = self._moved(graph, start, seeds, outputs, stored)
        except Error as error:  # it matters only if the caller asks for gradients
            self.failure = type(error)(*error.args)
        del graph.operations[start:]
        tracer.pending.clear()
        for buffer, value, given in before:
            buffer.value = value if value is not None or given is not None else buffer.input
        # A custom op's gradient has leaves of its own, which are no state of the function.
        tracer.gradients.clear()
        tracer.scalings.clear()
        for block in tracer.buffers.keys() - known:
            if tracer.buffers[block].source is None:
                del tracer.buffers[block]

    def compiled(
        self, given: tuple[int, ...], inputs: Sequence[Any], extents: Extents
    ) -> tuple[Runnable, list[int]]:
        """For the gradients of these results alone; and the targets that those reach.

        Gradients are linear in the results'. So what only the other results lead to is zero, and is
        not computed: 0 times an infinite slope would be NaN.
        """
        key = given, *(x._offset > 0 for x in inputs if isinstance(x, Array))
        if key not in self._compiled:
            whole = self._graph
            if whole.symbols:  # those of the trace are closed
                symbols, values = whole.symbols.renewed(extents)
                whole = whole.substituted(values, symbols)
            graph = Graph(whole.device, whole.symbols)
            seeds = whole.inputs[-len(self.layouts) :]
            live = {seeds[position] for position in given}
            idle = set(seeds) - live
            new = {x: graph.input(x.type) for x in whole.inputs if x not in idle}

            def operand(x: Value) -> Value:
                if x in new:
                    return new[x]
                zero = graph.call("copy", 0, shape=views.span(x.layout).shape, dtype=x.layout.dtype)
                return graph.view(zero, x.layout, -x.layout.low)

            for op in whole:
                if not live.isdisjoint(op.values):
                    live.update(op.results)
                elif not idle.isdisjoint(op.values) and not op.has_side_effects:
                    idle.update(op.results)
                    continue
                graph.location = op.location
                operands = [operand(x) if isinstance(x, Value) else x for x in op.operands]
                new.update(
                    zip(
                        op.results,
                        graph.add(op.name, *operands, **op.attributes).results,
                        strict=True,
                    )
                )
            reached = [i for i, x in enumerate(whole.outputs) if x not in idle]
            graph.outputs = [new[whole.outputs[i]] for i in reached]
            self._compiled[key] = self._cache.compile(graph, inputs), reached
        return self._compiled[key]

    def _moved(
        self, forward: Graph, start: int, seeds: list[Value], outputs: list[Value], stored: set[Any]
    ) -> Graph:
        graph = Graph(forward.device, forward.symbols)
        graph.operations, graph.outputs = forward.operations[start:], outputs
        remove_dead_code(graph)
        own, graph.operations = graph.operations, []
        known = {x: x for x in (*seeds, *(x for op in own for x in op.results))}
        positions = {x: position for position, x in enumerate(forward.inputs)}
        shared: list[Value] = []

        def brought(x: Value) -> Value:
            if x not in known:
                source, offset = x.source
                if source is not x:
                    known[x] = graph.view(brought(source), x.layout, offset)
                elif x.maker and x.maker.name in ("graph.constant", "graph.empty", "graph.extent"):
                    known[x] = graph.call(x.maker.name, **x.maker.attributes)
                elif x in positions and x not in stored:
                    known[x] = Value(x.type)
                    shared.append(known[x])
                    self.shared.append(positions[x])
                else:
                    known[x] = graph.input(x.type)
                    self.saved.append(x)
            return known[x]

        for op in own:
            op.operands = [brought(x) if isinstance(x, Value) else x for x in op.operands]
            graph.operations.append(op)
        graph.inputs += [*shared, *seeds]
        return graph


def trace(
    tracer: Tracer, results: Sequence[Tensor], since: int, cache: GraphCache
) -> list[Backward]:
    """One way back from all the results; or one from each, if there is communication.

    A rank cannot tell by its own graph which collectives serve only a result that gets no gradient,
    and all ranks must leave out the same ones.
    """
    if not tracer.communicates:
        joint = Backward(tracer, results, since, cache)
        if len(results) == 1 or not tracer.communicates:
            return [joint]
    return [Backward(tracer, [x], since, cache) for x in results]


class _Joint(Node):
    """One run. The nodes of its results leave their gradients in `seeds`."""

    __slots__ = ("edges", "extents", "numbers", "recipe", "saved", "seeds")

    def __init__(
        self,
        recipe: Backward,
        inputs: Sequence[Any],
        edges: Sequence[Edge],
        extents: Extents,
        result: Tensor,
    ) -> None:
        super().__init__("to_static", result)
        self.recipe, self.edges, self.extents = recipe, edges, extents
        self.numbers = [None if isinstance(x, Tensor) else x for x in inputs]
        self.saved: Saved[int] | None
        self.saved = Saved({i: x for i, x in enumerate(inputs) if isinstance(x, Tensor)})
        self.seeds: dict[int, Tensor] = {}

    def backward(self, gradient: Gradient, retain: bool) -> Flow:
        recipe, given, self.seeds = self.recipe, self.seeds, {}
        if recipe.failure:
            raise type(recipe.failure)(*recipe.failure.args)
        if recipe.guards and (changed := recipe.guards.change()):
            raise CaptureError(
                f"{changed} has changed since the captured function ran, and the gradient of one "
                "of its custom ops reads it: change it before the call, or make it a tensor"
            )
        if self.saved is None:
            raise AutogradError(
                "backward has already been through to_static and freed what it saved; "
                "pass retain_graph=True to the earlier call"
            )
        if stale := self.saved.changed():
            raise AutogradError(
                "the gradient of a captured function needs an argument or a parameter, "
                f"{views.describe(stale[1]._layout)}, which has since been changed in place. "
                "Change a copy instead."
            )
        tensors = self.saved.tensors()
        inputs = [tensors.get(i, number) for i, number in enumerate(self.numbers)]
        for i in sorted(given):
            form = recipe.seed_forms[i]
            inputs.append(form.part_of(given[i]) if form else ops.copy(given[i]._whole()))
        (compiled, varying), reached = recipe.compiled(tuple(sorted(given)), inputs, self.extents)
        totals = compiled.run([*inputs, *varying], self.extents)
        if not retain:
            self.saved = None
        return [
            (
                self.edges[i],
                Gradient(form.around(x) if (form := recipe.total_forms[i]) else x, True),
            )
            for i, x in zip(reached, totals, strict=True)
        ]

    def targets(self) -> Iterable[Node | Leaf]:
        return [edge.target for edge in self.edges]


class _Result(Node):
    __slots__ = ("joint", "position")

    def __init__(self, joint: _Joint, position: int, result: Tensor) -> None:
        super().__init__("to_static", result)
        self.joint, self.position = joint, position

    def backward(self, gradient: Gradient, retain: bool) -> Flow:
        value = self.joint.seeds[self.position] = gradient.value
        nothing = Tensor._allocate(value.device, Layout(value.dtype, (0,)))
        return [(Edge(self.joint, None), Gradient(nothing, False))]

    def targets(self) -> Iterable[Node | Leaf]:
        return [self.joint]


def record(
    recipe: Backward,
    results: Sequence[Tensor],
    needed: Sequence[Any],
    edges: Sequence[Edge],
    extents: Extents,
) -> None:
    """Gives the results of one run their nodes. It has saved `needed` for the backward graph."""
    joint = _Joint(recipe, needed, edges, extents, results[0])
    for position, result in enumerate(results):
        result._tracker = _Result(joint, position, result)
