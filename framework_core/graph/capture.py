"""One trace of a function, and how its effects are repeated from the graph."""

import gc
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from device_sdk.host import Array, CaptureError, Layout
from device_sdk.host.interception import EVERY_OP, RECORDING, intercepting, tracing
from device_sdk.host.symbolic import SymFloat, SymInt, example, same, symbols_of
from framework_core.autograd.graph import Edge, Node, base_of, now
from framework_core.core import custom
from framework_core.core.per_call import Number, Numbers
from framework_core.core.saved_tensors import duplicate
from framework_core.core.tensor import Tensor
from framework_core.core.variable import Leaf
from framework_core.graph import gradients, pytree
from framework_core.graph.cache import GraphCache
from framework_core.graph.compiled import Compiled, Extents, Symbolic, _collector_paused
from framework_core.graph.dynamic import Binding
from framework_core.graph.guards import Guards
from framework_core.graph.proof import Proof, may_have_effects
from framework_core.graph.tracing import Buffer, Part, Tracer

#: Gives a value from what one run has: see `_Run`.
Getter = Callable[["_Run"], Any]

_IDENTITY = (
    "a captured function cannot use `is` or `id` on a tensor argument that is also in its state: "
    "it is traced with a stand-in for the argument. Pass a flag instead."
)


class _Argument(NamedTuple):
    position: int  # among the call's distinct tensors


class _Tracked(NamedTuple):
    """Takes the place of a fake's tape once the backward graph has been traced."""

    position: int  # among the tensors that have gradients


class Request(NamedTuple):
    """One call that has to be traced."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    tensors: Sequence[Tensor]  # the distinct ones among them
    #: A proof to attempt; or why the trace serves only this call; or "" if it is known to repeat.
    proof: Proof | str
    plain_numbers: bool  # whether per_call gives values, and no stand-ins
    binding: Binding | None = None  # whose layouts begin with those of `tensors`


#: The values of a trace's symbols in one call, and what it has worked out from them.
Match = tuple[Extents, tuple[Any, ...]]
FIXED: Match = ((), ())


class _Run:
    __slots__ = ("match", "numbers", "outputs", "sharded", "tensors", "tracked")

    def __init__(self, tensors: Sequence[Tensor], match: Match = FIXED) -> None:
        self.tensors, self.match = tensors, match
        self.numbers: list[Any] = []
        self.outputs: Sequence[Tensor] = ()
        self.tracked: list[Tensor] = []
        self.sharded: dict[int, Tensor] = {}  # all of each storage that has been put together


def traits(x: Any) -> Any:
    """All that planning depends on."""
    if x is not None and x._is_sharded:
        part, form = x._apart()
        return x._layout, x._offset, x._constant, form, traits(part)
    return x is not None and (x._layout, x.device, x._offset > 0, x._constant)


def _part(x: Any) -> Tensor:
    """What a graph takes for a tensor."""
    part: Tensor = x._apart()[0] if x._is_sharded else x
    return part


def _is_empty(x: Tensor) -> bool:
    """Such a tensor has no allocation by which to follow it, but may have a tape."""
    return not x._block and not x._is_sharded


def _viewed(x: Tensor, layout: Layout, shift: int) -> Tensor:
    return x if x._layout == layout and not shift else x._view(layout, shift)


def _living(buffers: Sequence[Buffer]) -> list[Tensor]:
    """The fakes of these buffers that anything but the tracer still holds."""
    wholes = {buffer.whole._block: buffer.whole for buffer in buffers}
    count = sum(x._sharers - 1 for x in wholes.values())
    found: list[Tensor] = []
    for generation in range(3):  # they are young, unless the function has collected garbage
        if len(found) < count:
            tensors = (x for x in gc.get_objects(generation) if type(x) is Tensor)
            found += [x for x in tensors if wholes.get(x._block, x) is not x]
    return found


def _is_same_tree(tree: Any, outline: pytree.Outline, leaves: Sequence[Any]) -> bool:
    now: list[Any] = []
    return pytree.flatten(tree, now) == outline and all(map(operator.is_, now, leaves))


class Capture:
    """Construction traces. If `once` then gives a reason, it serves only the call at hand.

    Either way, `run_first` or `abandon` must follow.
    """

    def __init__(self, request: Request, cache: GraphCache) -> None:
        self.once = request.proof if isinstance(request.proof, str) else ""
        self.guards: Guards | None = None
        self.compiled: Compiled | Symbolic | None = None
        self._owners: dict[Any, int] = {}  # of the arguments' leaves and nodes: their positions
        self._kept: dict[Buffer, int] = {}  # the graph's outputs
        self._tracked: list[Getter] = []  # the results that have gradients
        self._backwards: list[gradients.Backward] = []  # for those results, in their order
        self._escaped: list[tuple[Tensor, Getter]] = []  # fakes that the first run makes real
        #: The ids of the tensors that `is` could compare an argument with.
        self._compared: Collection[int] = ()
        self._wanted: list[Any] = []  # what a match works out
        binding = request.binding
        tracer = Tracer(binding.symbols if binding and binding.symbols.symbols else None)
        self._first = tracer.numbers
        tracer.numbers.are_plain = request.plain_numbers
        try:
            with _collector_paused():
                with tracing(tracer):
                    self._trace(tracer, request, cache)
                    self._find_escaped(tracer, request)
                self._finish(tracer, request.tensors, cache)
            if binding:
                #: Takes the call's tensors and ints, and gives a `Match` or None.
                self.match = binding.matcher(self._wanted)
        except BaseException:
            self.abandon()
            raise
        finally:
            if binding:
                binding.symbols.close()

    # Tracing.

    def _call(self, tracer: Tracer, request: Request, fakes: dict[int, Tensor]) -> Any:
        """An argument that holds no tensor is passed as it is, and any other as a copy."""
        given, checks = [], []
        for argument in (*request.arguments, *request.keywords.values()):
            leaves: list[Any] = []
            outline = pytree.flatten(argument, leaves)
            if is_copy := any(id(x) in fakes for x in leaves):
                leaves = [fakes.get(id(x), x) for x in leaves]
            given.append(pytree.rebuild(outline, iter(leaves)) if is_copy else argument)
            arrays = [(x, x.tobytes()) for x in leaves if isinstance(x, np.ndarray)]
            checks.append((given[-1], outline, leaves, arrays, is_copy))
        count, proof = len(request.arguments), request.proof
        arguments, keywords = given[:count], dict(zip(request.keywords, given[count:], strict=True))
        if isinstance(proof, Proof):
            tracer.numbers.apart = proof.apart
            result = proof.run(request.function, arguments, keywords)
            self._compared = proof.compared()
            if any(id(x) in self._compared for x in request.tensors):
                raise CaptureError(_IDENTITY)
        else:
            result = request.function(*arguments, **keywords)
        tracer.wait_for_all()
        if proof and (refusal := tracer.refusal or tracer.numbers.refusal):
            raise CaptureError(refusal)  # the function caught it, and went another way than eagerly
        for argument, outline, leaves, arrays, is_copy in checks:
            is_same = _is_same_tree(argument, outline, leaves)
            if is_copy and not is_same:
                raise CaptureError(
                    "a captured function cannot change a container of tensors that it is given: "
                    "return a new one"
                )
            if not is_same or any(x.tobytes() != then for x, then in arrays):
                self.once = "it changes an argument"
        if isinstance(proof, Proof) and not self.once:
            self._prove(proof, tracer, result, checks)
        return result

    def _prove(self, proof: Proof, tracer: Tracer, result: Any, checks: Sequence[Any]) -> None:
        parts = list(pytree.containers(result))
        pytree.flatten(result, parts)
        verdict = proof.conclude(parts, tracer.numbers)
        arrays = {id(x) for check in checks for x, _ in check[3]}
        if isinstance(verdict, str):
            self.once = verdict
        elif not arrays.isdisjoint(map(id, parts)):
            self.once = "it returns a NumPy array that it was given"
        else:
            self.guards = verdict

    def _trace(self, tracer: Tracer, request: Request, cache: GraphCache) -> None:
        fakes: dict[int, Tensor] = {}
        for position, x in enumerate(request.tensors):
            layout = request.binding.described[position] if request.binding else None
            fake = fakes[id(x)] = tracer.bind(x, _Argument(position), layout)
            if x.requires_grad:
                fake._tracker = x._tracker if x.is_leaf else gradients.Through(x, fake)
                self._owners[fake._tracker] = position
        marks, self._since = [(x._tracker, x._constant) for x in fakes.values()], now()
        result = self._call(tracer, request, fakes)
        if marks != [(x._tracker, x._constant) for x in fakes.values()]:
            raise CaptureError(
                "a captured function cannot change which gradients an argument has, or freeze it: "
                "set requires_grad before the call, and write in place only under no_grad"
            )
        leaves: list[Any] = []
        self._outline = pytree.flatten(result, leaves)
        if any(isinstance(x, Tensor) and x._tracker in tracer.new_leaves for x in leaves):
            self.once = self.once or "it returns a new leaf"
        stand_ins = {id(x) for x in fakes.values()}
        is_itself = self.once and not any(
            type(x) in (Number, SymInt, SymFloat) or id(x) in stand_ins for x in leaves
        )

        # All that has a tape and is still alive is a result, or is kept by the function.
        alive = [y for reference in tracer.made if (y := reference()) is not None]
        alive += [y for reference in tracer.sharded if (y := reference()) is not None]
        alive += [x for x in leaves if isinstance(x, Tensor)]
        alive = [base_of(x) for x in alive if tracer.owns(x) or _is_empty(x)]
        taped = list({id(x): x for x in alive if self._has_tape(x)}.values())
        self._given_gradients = [(leaf, traits(x)) for leaf, x in tracer.given_gradients.items()]
        self._given_scalings = list(tracer.given_scalings.items())
        self._new_scalings = list(tracer.scalings.items())
        new_gradients = list(tracer.gradients.items())
        self._tracked = [self._getter(tracer, x._alias()) for x in taped]
        if taped:
            with intercepting(RECORDING, RECORDING):
                self._trace_backward(tracer, taped, cache, bool(request.proof))
        for position, x in enumerate(taped):
            x._tracker = _Tracked(position)
        self._results: list[Getter]
        if is_itself:  # the caller gets the very object, whose fakes become real
            self._outline, self._results = None, [lambda run: result]
        else:
            self._results = [self._result(tracer, x) for x in leaves]
        self._new_gradients = [(leaf, self._result(tracer, x)) for leaf, x in new_gradients]
        tracer.gradients.clear()

    def _trace_backward(
        self, tracer: Tracer, taped: list[Tensor], cache: GraphCache, is_guarded: bool
    ) -> None:
        """The user's gradient functions run now, and so need a proof of their own."""
        given = tracer, taped, self._since, cache
        functions = [op._gradient for op in list(custom._known.values()) if op._gradient]
        if not (functions and is_guarded):
            self._backwards = gradients.trace(*given)
            return
        proof = Proof(functions)
        tracer.numbers.apart = proof.apart
        self._backwards = proof.run(gradients.trace, given, {})
        if isinstance(verdict := proof.conclude((), Numbers()), str):
            self.once = self.once or f"in a custom op's gradient, {verdict}"
        else:
            for backward in self._backwards:
                backward.guards = verdict

    def _has_tape(self, x: Tensor) -> bool:
        """Whether the function has recorded the last step to `x`."""
        return x.requires_grad and isinstance(x._tracker, Node) and x._tracker.time > self._since

    def _result(self, tracer: Tracer, x: Any) -> Getter:
        """How each run gets what is `x` in the trace."""
        if type(x) is Number:
            position, value = x._traced_value, x.value
            return (
                (lambda run: run.numbers[position])
                if x.trace is tracer.numbers
                else lambda run: value
            )
        if type(x) in (SymInt, SymFloat):
            return self._evaluated(x)
        if isinstance(x, np.ndarray) and not self.once:
            return lambda run: x.copy()
        if (
            isinstance(x, Tensor)
            and x._block
            and not x._is_fake
            and symbols_of(x._layout, x._offset)
        ):
            where = self._evaluated((x._layout, x._offset - example(x._offset)))
            return lambda run: x._view(*where(run))
        if not isinstance(x, Tensor) or ((x._block or x._is_sharded) and not tracer.owns(x)):
            return lambda run: x
        if type(x._tracker) is Leaf and x._tracker not in self._owners:
            return lambda run: x  # a new leaf has to stay itself, so it escapes
        return self._getter(tracer, x)

    def _evaluated(self, x: Any) -> Getter:
        """For integers and layouts that hold symbols."""
        position = len(self._wanted)
        self._wanted.append(x)
        return lambda run: run.match[1][position]

    def _view_of(self, whole: Getter, layout: Layout, shift: int) -> Getter:
        if symbols_of(layout, shift):
            where = self._evaluated((layout, shift))
            return lambda run: _viewed(whole(run), *where(run))
        return lambda run: _viewed(whole(run), layout, shift)

    def _getter(self, tracer: Tracer, x: Tensor) -> Getter:
        layout, device, tracker = x._layout, x.device, x._tracker
        if _is_empty(x):
            if type(tracker) is _Tracked:
                return self._view_of(lambda run: run.tracked[tracker.position], layout, 0)
            if tracker in self._owners:
                return self._view_of(self._input(_Argument(self._owners[tracker])), layout, 0)
            empty = self._evaluated(layout) if layout.is_symbolic else lambda run: layout
            return lambda run: Tensor._allocate(device, empty(run))
        if type(tracker) is _Tracked:
            shift = x._offset - base_of(x)._offset
            return self._view_of(lambda run: run.tracked[tracker.position], layout, shift)
        source, shift = tracer.source_of(x)
        if source is not None:
            whole = self._input(source)
            if tracker in self._owners:
                return self._view_of(whole, layout, shift)
            return self._view_of(lambda run: whole(run)._alias(), layout, shift)
        if x._is_sharded:
            return self._view_of(self._storage_getter(tracer, x), layout, shift)
        buffer = tracer.buffer(x)
        tracer.on(device)
        position = self._kept.setdefault(buffer, len(self._kept))
        if same(shift, 0) and tracer.contents(buffer).layout == layout:
            return lambda run: run.outputs[position]
        return self._view_of(lambda run: run.outputs[position], layout, shift)

    def _storage_getter(self, tracer: Tracer, x: Any) -> Getter:
        """For all of a sharded tensor's storage, which its views share in each run too."""
        (part, form), key = x._apart(), id(x._storage)
        get = self._getter(tracer, part)

        def whole(run: _Run) -> Tensor:
            if key not in run.sharded:
                run.sharded[key] = form.around(get(run))
            return run.sharded[key]._alias()

        return whole

    def _find_escaped(self, tracer: Tracer, request: Request) -> None:
        def shared() -> list[Buffer]:
            fakes = (b for b in tracer.buffers.values() if b.whole._is_fake)
            return [buffer for buffer in fakes if buffer.whole._sharers > 1]

        def without_buffers() -> list[Tensor]:
            """Those that are sharded, or empty with a tape."""
            made = (x for each in tracer.made if (x := each()) is not None and _is_empty(x))
            parted = (x for each in tracer.sharded if (x := each()) is not None)
            taped = (x for x in made if x._base is None and type(x._tracker) is _Tracked)
            return [*filter(tracer.owns, parted), *taped]

        if shared() or without_buffers():
            gc.collect(0)
        compares = isinstance(request.proof, Proof) and request.proof.reach.compares_tensors
        for x in (*without_buffers(), *_living(shared())):
            is_whole = x._base is None and not _is_empty(x)
            if compares and is_whole and type(tracer.source_of(x)[0]) is _Argument:
                raise CaptureError(_IDENTITY)
            self.once = self.once or "it keeps a tensor that it made in Python state"
            source = x._alias() if type(x._tracker) is Leaf else x  # a leaf stays one
            self._escaped.append((x, self._getter(tracer, source)))
        self.keeps_numbers = tracer.numbers.end()
        if self.keeps_numbers:
            self.once = self.once or "it keeps a number from per_call in Python state"

    def _leaf(self, leaf: Leaf, tensors: Sequence[Tensor]) -> Leaf:
        position = self._owners.get(leaf)
        found: Leaf = leaf if position is None else tensors[position]._tracker
        return found

    def _input(self, source: Any) -> Getter:
        if isinstance(source, _Argument):
            return lambda run: run.tensors[source.position]
        if isinstance(source, Part):
            whole = self._input(source.source)
            return lambda run: _part(whole(run))
        if isinstance(source, int):
            return lambda run: run.numbers[source]
        if isinstance(source, Leaf):
            owner = self._owners.get(source)
            return lambda run: (source if owner is None else run.tensors[owner]._tracker).stored
        return lambda run: source

    def _finish(self, tracer: Tracer, tensors: Sequence[Tensor], cache: GraphCache) -> None:
        if tracer.oldest_node < self._since:
            self.once = "its backward pass goes on through ops from before the call"
        if any(_part(tensors[i])._block in tracer.buffers for i in self._owners.values()):
            self.once = "an argument that requires gradients is also part of its state"
        self._streams, self._waits = tracer.other_streams, tracer.waits
        if tracer.merged:
            self.once = (
                "it writes to an argument that shares memory with another, or with its state"
            )
        written = [buffer for buffer in tracer.buffers.values() if buffer.is_written]
        self._numbers = [] if self.once else [x.step() for x in tracer.numbers.computations]
        self._extents = {i: self._evaluated(x) for i, x in tracer.numbers.extents.items()}
        self._checks_again = any(may_have_effects(x) for x in tracer.numbers.computations)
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
        for buffer in (x for group in tracer.merged.values() for x in group if x.input is not None):
            with intercepting(RECORDING | EVERY_OP, 0):  # the graph will overwrite the original
                position = tracer.sources.index(buffer.source)
                self._fixed[position] = duplicate(buffer.real)
            self._varying = [pair for pair in self._varying if pair[0] != position]
        if graph := tracer.graph:
            graph.location = ""
            graph.outputs = [tracer.contents(buffer) for buffer in self._kept]
            for buffer in written:
                graph.add("graph.store", buffer.input, buffer.value)
            saved = dict.fromkeys(x for backward in self._backwards for x in backward.saved)
            positions = {x: i for i, x in enumerate(saved, len(graph.outputs))}
            graph.outputs += saved
            for backward in self._backwards:
                backward.outputs = [positions[x] for x in backward.saved]
            self.compiled, varying = cache.compile(graph, self._inputs(self._first_run(tensors)))
            self._fixed += varying
            if not self.once and any(isinstance(x, Array) for x in varying):
                graph.device.current_stream().synchronize()  # other threads' streams will read them
        for owner in () if self.once else self._owners:
            if isinstance(owner, gradients.Through):
                del owner.edge  # which would keep the first call's tape for as long as the trace
        if not self.once:  # then the leaves that it has made are gone
            pairs: Any
            for pairs in (self._given_gradients, self._given_scalings, self._new_gradients):
                pairs[:] = [pair for pair in pairs if pair[0] not in tracer.new_leaves]
        assumed = Guards(tracer.assumptions.values()) if tracer.assumptions else None
        guards = self.guards, assumed, *(x.guards for x in self._backwards[:1])
        self._all_guards = [x for x in guards if x]
        self._leaves = {leaf for leaf, _ in self._new_gradients if leaf not in self._owners}

    # Running.

    def obstacle(self, tensors: Sequence[Tensor]) -> str:
        """What is no longer as the trace found it, or ""."""
        for guards in self._all_guards:
            if changed := guards.change():
                return changed
        if self._compared and any(id(x) in self._compared for x in tensors):
            return "which of its own tensors it is given"
        for leaf, then in self._given_gradients:
            if traits(self._leaf(leaf, tensors).stored) != then:
                return "a gradient"
        for leaf, scaling in self._given_scalings:
            if self._leaf(leaf, tensors).stored_scaling is not scaling:
                return "whether a gradient is unscaled"
        return ""

    def is_entangled(self, tensors: Sequence[Tensor]) -> bool:
        """Whether inputs that the graph takes to be apart are not, and one is written to."""
        for x in tensors if self._leaves else ():
            if x._tracker in self._leaves and x.is_leaf:
                return True
        if not self._given:
            return False
        run = _Run(tensors)
        seen: dict[int, list[tuple[Tensor, bool]]] = {}
        for get, written in self._given:
            x = get(run)
            if x._block in self._state and (written or self._state[x._block]):
                return True
            others = seen.setdefault(x._block, [])
            if others and any((written or too) and x._relation(other) for other, too in others):
                return True
            others.append((x, written))
        return False

    def _first_run(self, tensors: Sequence[Tensor], match: Match = FIXED) -> _Run:
        run = _Run(tensors, match)
        run.numbers = self._first.values
        return run

    def _inputs(self, run: _Run) -> list[Any]:
        inputs: list[Any] = self._fixed.copy()
        for position, get in self._varying:
            inputs[position] = get(run)
        return inputs

    def abandon(self) -> None:
        """The call that was traced will not be run."""
        self._first.undo()
        self._first.end()

    def run_first(self, tensors: Sequence[Tensor], match: Match) -> Any:
        """For the call that was traced, whose numbers have been computed."""
        return self._run(self._first_run(tensors, match))

    def run(self, tensors: Sequence[Tensor], match: Match) -> Any:
        run = _Run(tensors, match)
        numbers = run.numbers
        extents = self._extents
        for step in self._numbers:
            is_extent = extents and len(numbers) in extents
            numbers.append(extents[len(numbers)](run) if is_extent else step(numbers))
        if self._checks_again and self.guards and (changed := self.guards.change()):
            raise CaptureError(
                f"{changed} changed while per_call ran, and the captured function "
                "also reads it directly: read it only through per_call"
            )
        return self._run(run)

    def _run(self, run: _Run) -> Any:
        inputs, tensors = self._inputs(run), run.tensors
        if self.compiled:
            for stream in self._streams:
                stream.device.current_stream().wait(stream)
            run.outputs = self.compiled.run(inputs, run.match[0])
            if self._waits:
                self.compiled.device.current_stream().synchronize()
        if self._backwards:
            run.tracked = [get(run)._alias() for get in self._tracked]

            def edge_to(target: Node | Leaf) -> Edge:
                owner = self._owners.get(target)
                return Edge(target, None) if owner is None else Edge.of(tensors[owner], "to_static")

            for position, backward in enumerate(self._backwards):
                results = run.tracked[position : position + len(backward.layouts)]
                needed = [run.outputs[i] for i in backward.outputs]
                needed += [inputs[i] for i in backward.shared]
                edges = [edge_to(target) for target in backward.targets]
                gradients.record(backward, results, needed, edges, run.match[0])
        if self._outline is None:
            result = self._results[0](run)
        else:
            result = pytree.rebuild(self._outline, iter([get(run) for get in self._results]))
        kept = [(fake, get(run)) for fake, get in self._escaped] if self._escaped else ()
        if self._new_gradients or self._new_scalings:
            self._leave_gradients(run)
        for fake, real in kept:
            if _is_empty(fake):
                fake._tracker = real._tracker
            else:
                fake._embody(real)
        return result

    def _leave_gradients(self, run: _Run) -> None:
        given = {leaf: run.tensors[position]._tracker for leaf, position in self._owners.items()}
        # One may be made from another's old value, so all are fetched before any is set.
        for leaf, gradient in [(leaf, get(run)) for leaf, get in self._new_gradients]:
            given.get(leaf, leaf).stored = gradient
        for leaf, scaling in self._new_scalings:
            given.get(leaf, leaf).stored_scaling = scaling
