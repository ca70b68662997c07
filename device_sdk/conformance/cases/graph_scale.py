"""Large graphs, and large values in graphs: what overflows a field or a table, or spoils a plan."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from device_sdk import dtypes
from device_sdk.conformance.cases import graph_idioms
from device_sdk.conformance.harness import graph_probes, graph_runs
from device_sdk.conformance.harness.context import Context
from device_sdk.conformance.harness.graph_builder import Declined
from device_sdk.conformance.harness.graph_growth import Grower
from device_sdk.conformance.harness.graph_probes import ProbeBuilder, Setting
from device_sdk.conformance.harness.graph_runs import Workload
from device_sdk.conformance.harness.graph_terms import parse
from device_sdk.conformance.harness.graph_values import EXACT, PLAIN
from device_sdk.conformance.harness.graph_vocabulary import language_of
from device_sdk.conformance.harness.registry import add_case
from device_sdk.conformance.harness.result import CaseUnsupported
from device_sdk.dtypes import Shape
from device_sdk.ops.values import Scalar, Value

#: Yields the graphs of a case at some scale. Its docstring says what must hold.
Source = Callable[[Context, int], Iterable[Workload]]
_SIGNED = (*dtypes.FLOATS, *dtypes.SIGNED)


def _grown(
    context: Context, number: int, shape: Shape, grow: Callable[[Grower], object], most: int = 2
) -> Iterable[Workload]:
    """In the compiler's first dtype, and in that shape if it takes awkward ones."""
    for v in language_of(context).values():
        for own in (shape, v.shape) if v.dtype in _SIGNED else ():
            with contextlib.suppress(Declined):
                grow(g := Grower(context, [*context.entropy(), number], v.dtype, own))
                return g.workloads(most)
    return ()


def deep(context: Context, count: int) -> Iterable[Workload]:
    """Values stay apart in a graph of thousands of nodes, and live as long as they are read."""
    width = 1 if count < 2000 else 5
    return _grown(context, 0, (5, 9), lambda g: g.grow(count, width, varied=width > 1))


def wide(context: Context, count: int) -> Iterator[Workload]:
    """A graph may have hundreds of inputs, constants, scalars, outputs, live values or readers."""

    def operands(g: Grower) -> None:
        kinds = (g.input, lambda: g.constant(None, "dense"), g.scalar)
        x = g.input()
        alive = [g.joined(g.input() if n % 3 == 2 else x, kinds[n % 3]()) for n in range(count)]
        for value in reversed(alive):
            g.keep(x := g.joined(x, value))

    def one_kind(make: Callable[[Grower], Value | Scalar]) -> Callable[[Grower], None]:
        def grow(g: Grower) -> None:
            x: Value = g.input()
            for _ in range(min(count, 270)):
                x = g.joined(x, make(g))
            g.keep(x)

        return grow

    def readers(g: Grower) -> None:
        """A count of them that has wrapped around is 0 or 1."""
        x = g.input()
        for times in (256, 257):
            hub = g.joined(g.input(), g.input())
            for _ in range(times):
                x = g.joined(x, hub)
        g.keep(x)

    growers = (operands, one_kind(Grower.scalar), one_kind(lambda g: g.constant(None, "dense")))
    for number, grow in enumerate((*growers, readers) if count < 1000 else growers[:1]):
        yield from _grown(context, number, (3, 7), grow, most=1)


def tangles(context: Context, count: int) -> Iterator[Workload]:
    """Buffers are reused only when they are free and large enough, whatever views are alive."""
    rng = np.random.default_rng(context.entropy())
    for number in range(count):
        nodes, width = int(rng.choice((12, 30, 70, 120))), int(rng.choice((1, 2, 3, 6, 20)))
        shape = ((9, 9), (16, 16), (6, 11), (33, 33))[number % 4]

        def grow(g: Grower, nodes: int = nodes, width: int = width) -> None:
            g.grow(nodes, width, varied=True)

        for graph, rounds in _grown(context, number, shape, grow, most=1):
            in_place = number % 3 == 2 and graph_runs.accepts_aliasing(context)
            yield graph_probes.in_place(graph, rng) if in_place else graph, rounds


def _run(source: Source, scale: int, context: Context) -> None:
    with graph_runs.opened(context) as compiler:
        reasons = [
            graph_runs.exercise_in_halves(context, compiler, *workload, reloads=True)
            for workload in source(context, scale)
        ]
        if all(reasons):
            raise CaseUnsupported(reasons[0] if reasons else "the compiler claims no such graph")


def _register(name: str, source: Source, scale: int, *, quick: bool) -> None:
    says = source.__doc__
    add_case(f"graph/{name}", _run, source, scale, quick=quick, timeout_factor=10, says=says)


for _source, _small, _large in ((deep, 1100, 4500), (wide, 280, 1100), (tangles, 9, 60)):
    _register(_source.__name__, _source, _small, quick=True)
    _register(f"more_{_source.__name__}", _source, _large, quick=False)
_register("huge", deep, 70_000, quick=False)

_ROWS = "axes=-1, keepdims=True"
_CHAINS = ("(x - y) * (x + row) - col", "x * Y + (x - y) * s")
_REDUCTIONS = (
    f"x - sum(x * y, {_ROWS})",
    f"(x + y) - max(x + y, {_ROWS})",
    "sum(x - y, axes=0) + row",
    "sum(x * y)",
)
_PRODUCTS = ("maximum(x @ Y + ROW, 0)", "(x - y) @ z * s + row")
_VIEWS = ("copy((x + y).T)", "tail(x + y) - head(x - y)", "flipped(x * y) + z")
_SOFTMAX = (graph_idioms.softmax("x"), "softmax(x + y)", "layer_norm(x + y, ROW, ROW2)")
#: A shape, its terms, and their turns. They cross 2^8, 2^12, 2^16, 2^20 and 2^24, or are aligned.
Sized = tuple[Shape, Sequence[str], Sequence[int]]
_SIZES: Sequence[Sized] = (
    ((128, 128), (*_PRODUCTS, *_CHAINS[:1], *_VIEWS[:1]), [PLAIN]),
    ((259, 261), (*_PRODUCTS, *_CHAINS, *_REDUCTIONS, *_VIEWS), [EXACT]),
    ((3, 4099), (*_PRODUCTS, *_REDUCTIONS, *_SOFTMAX), [EXACT]),
    ((2, 66_001), (*_CHAINS, *_REDUCTIONS, *_VIEWS), [EXACT]),
    ((66_001, 2), (*_PRODUCTS, *_CHAINS[:1], *_REDUCTIONS), [EXACT]),
    ((1027, 1031), ("(x - y) * (x + Y)",), [EXACT]),
)
_MORE_SIZES: Sequence[Sized] = (
    ((64, 64), graph_idioms.LAYERS, [PLAIN]),
    ((3, 1031), graph_idioms.LAYERS, [PLAIN]),
    ((2, 12, 40, 64), (*_SOFTMAX, *_PRODUCTS, "(x @ y.T * 0.125 + row) @ z"), [PLAIN]),
    ((1, 32, 28, 28), graph_idioms.IMAGES, [EXACT]),
    ((256, 256), (*_PRODUCTS, *_CHAINS, *_SOFTMAX), [PLAIN]),
    ((197, 768), (*_PRODUCTS, *_REDUCTIONS), [EXACT]),
    ((1, 4096), _PRODUCTS, [PLAIN]),
    ((2, 66_001), _SOFTMAX, [EXACT]),
    ((2051, 2053), ("(x - y) * (x + Y) - (x + y).flipped", "(x - y) * (x + Y)"), [EXACT]),
    ((4099, 4101), ("(x + row) * col",), [EXACT]),
)


def _sizes(sizes: Sequence[Sized], context: Context) -> None:
    """Fused nodes, views and constants are right at the sizes of real models."""
    with graph_runs.opened(context) as compiler:
        builder, ran = ProbeBuilder(context, [context.seed]), 0
        for dtype in list(language_of(context))[:1]:
            for shape, texts, turns in sizes:
                found = (builder.probe(parse(text), Setting(dtype, shape)) for text in texts)
                fitting = [x for x in found if x and graph_runs.fits(compiler, x.graph)]
                ran += graph_runs.run_probes(context, compiler, fitting, turns)
        if not ran:
            raise CaseUnsupported("the compiler claims no such graph")


add_case("graph/sizes", _sizes, _SIZES, timeout_factor=10)
add_case("graph/more_sizes", _sizes, _MORE_SIZES, quick=False, timeout_factor=10)
