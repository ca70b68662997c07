"""The symbolic extension: one compiled graph is right at every shape that it is specialised for."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from device_sdk import dtypes
from device_sdk._native import Layout
from device_sdk.compiler.kernels import Accepts
from device_sdk.conformance.harness import graph_runs, leaks
from device_sdk.conformance.harness.context import Context
from device_sdk.conformance.harness.executables import Compilation, Compiler, Executable, Operands
from device_sdk.conformance.harness.graph_builder import (
    ALONG_ROWS,
    PRODUCTS,
    REDUCTIONS,
    Declined,
    GraphBuilder,
    inputs_for,
)
from device_sdk.conformance.harness.registry import add_case
from device_sdk.conformance.harness.result import CaseFailed, CaseUnsupported
from device_sdk.conformance.harness.symbolic_graphs import Generic, SymbolicGraph, Values
from device_sdk.dtypes import DType
from device_sdk.errors import OutOfRangeError
from device_sdk.ops.values import Value
from device_sdk.symbolic.integers import Symbols

Growths = Sequence[Callable[[], Value]]
#: The ways to grow a graph on [rows, columns]. It gets a third symbol to use as it likes.
Generator = Callable[[GraphBuilder, int], Growths]

_WIDTH = 8  # of weights
#: Examples that tempt a compiler: all equal, as a weight's width is too; apart; and 1.
_EXAMPLES = ((_WIDTH, _WIDTH, _WIDTH), (13, 37, 3), (1, 6, 1))
_EXTENTS = (1, 2, 3, 5, _WIDTH, 16, 17, 33, 64, 65)
#: Each symbol in turn takes these, while the others stay small.
_LONG = (257, 4099, 65_539)
_MAX_BYTES = 1 << 22
_RELIES = "it relies on the example, or evaluates an expression wrongly"
_SHARES = "the specialisations of one graph share something that depends on the shape"


def _elementwise(g: GraphBuilder, third: int) -> Growths:
    """Extents that are equal in the example may differ, and one that is 1 there may grow."""
    (rows, columns), x = g.shape, g.binary(g.input(), g.input())
    gapped = Value(Layout(g.dtype, g.shape, (columns + third, 1)), g.input().slot)
    return (
        lambda: g.unary(g.binary(g.binary(x, g.input((columns,))), g.input((rows, 1)))),
        lambda: g.binary(g.input((columns, rows)).permute((1, 0)), g.binary(x, g.scalar())),
        lambda: g.binary(gapped, x),
        lambda: g.unary(g.unary(g.input((third, rows)))),
    )


def _layers(g: GraphBuilder, third: int) -> Growths:
    """Any extent of a product or a reduction may vary, and inner values grow with it."""
    (rows, columns), x = g.shape, g.binary(g.input(), g.input())
    stack = g.input((third, rows, _WIDTH))

    def attention() -> Value:
        scores = g.one_of(["matmul"], stack, g.unary(stack).permute((0, 2, 1)))
        return g.one_of(["matmul"], g.maybe(g.one_of, ["softmax"], scores) or scores, stack)

    return (
        lambda: g.unary(g.one_of(PRODUCTS, x, g.input((columns, third)))),
        lambda: g.unary(g.one_of(PRODUCTS, stack, g.constant((_WIDTH, _WIDTH), "dense"))),
        lambda: g.binary(x, g.one_of(REDUCTIONS, x, axes=0, keepdims=True)),
        lambda: g.binary(g.one_of(REDUCTIONS, x, axes=-1, keepdims=True), x),
        lambda: g.unary(g.one_of(ALONG_ROWS, x)),
        lambda: g.one_of(["attention"], stack, stack, g.unary(stack), causal=True),
        attention,
    )


def _views(g: GraphBuilder, third: int) -> Growths:
    """Offsets, strides and attributes vary too, and may be sums, products and floor divisions."""
    rows, columns = g.shape
    x = g.binary(*(g.input((rows + third, columns)) for _ in range(2)))
    viewed: Growths = (
        lambda: g.binary(x[third:], x[:rows]),
        lambda: g.unary(x[:, ::2]),
        lambda: g.binary(x[::-1], x[-1]),
        lambda: g.unary(x.reshape((columns, rows + third)).permute((1, 0))),
        lambda: g.unary(x.reshape((-1,))[(rows + 3 * third) // 4 :]),
    )
    return (
        lambda: g.binary(x, g.one_of(["iota"], length=columns, dtype=g.dtype)),
        lambda: g.unary(g.input(((rows + 2) // 3, columns * third))),
        *(viewed if g.limits.takes_views else ()),
    )


def _in_place(g: GraphBuilder, third: int) -> Growths:
    """An output may still overwrite an input."""
    x, y = g.input(), g.input()
    if not g.limits.accepts & Accepts.ALIASING:
        raise CaseUnsupported("the compiler accepts no aliasing")
    return (lambda: g.binary(g.unary(g.binary(x, y)), x, out=x),)


def _generated(context: Context, generator: Generator, examples: Values) -> Iterator[SymbolicGraph]:
    """First with all the growths that the compiler claims, and then with each by itself."""

    def grown(dtype: DType, part: slice) -> tuple[SymbolicGraph | None, int]:
        symbols = Symbols()
        rows, columns, third = map(symbols.new, ("rows", "columns", "third"), examples)
        g = GraphBuilder(context, context.entropy(), dtype, (rows, columns))
        growths: Growths = ()
        with contextlib.suppress(Declined, OutOfRangeError):
            g.keep(*map(g.maybe, (growths := generator(g, third))[part]))
            if (found := SymbolicGraph(g.graph(), symbols)).table.symbols:
                return found, len(growths)
        return None, len(growths)

    for dtype in (dtypes.float32, *dtypes.HALVES):
        whole, count = grown(dtype, slice(None))
        if whole:
            yield whole
            yield from filter(None, (grown(dtype, slice(i, i + 1))[0] for i in range(count)))
            return


def _values(context: Context, symbolic: SymbolicGraph, *, thorough: bool) -> Iterator[Values]:
    rng = np.random.default_rng(context.entropy())
    drawn = [tuple(rng.choice(_EXTENTS, 3).tolist()) for _ in range(8 if thorough else 3)]
    lengths = _LONG if thorough else _LONG[:1]
    long = [(*(3, 2)[:i], n, *(3, 2)[i:]) for n in lengths for i in range(3)]
    for values in (symbolic.symbols.examples, (1, 1, 1), (_WIDTH,) * 3, *drawn, *long):
        graph = symbolic.at(values)
        if graph and max(x.high - x.low for x in graph.layouts) <= _MAX_BYTES:
            yield values


@contextlib.contextmanager
def _opened(context: Context) -> Iterator[Compiler]:
    limits = context.device._plugin.compiler
    if not (limits and limits.is_symbolic):
        raise CaseUnsupported("the plugin takes no symbolic extents")
    with graph_runs.opened(context) as compiler:
        yield compiler


class _Runs:
    """One compiled graph, whose constants all its launches share."""

    def __init__(self, context: Context, compiler: Compiler, symbolic: SymbolicGraph) -> None:
        self._context, self._compiler, self._symbolic = context, compiler, symbolic
        graph: Any = symbolic.at(symbolic.symbols.examples)
        self._first = Operands(compiler.device, graph, inputs_for(graph, context.entropy()))
        self._turns = itertools.count()

    def compiled(self, source: Compilation | bytes) -> contextlib.closing[Generic]:
        constants = self._first.constants
        return contextlib.closing(Generic(self._compiler, self._symbolic, constants, source))

    def check(self, executable: Executable, values: Values, fault: str) -> None:
        context, graph, first = self._context, executable.graph, self._first
        arrays = inputs_for(graph, [*context.entropy(), turn := next(self._turns)])
        arrays = [first.arrays[i] if i in first.constants else x for i, x in enumerate(arrays)]
        operands = Operands(self._compiler.device, graph, arrays, turn, first.constants.items())
        named = (f"{x.name}={values[x.position]}" for x in self._symbolic.table.symbols)
        when = f", at {', '.join(named)} after compiling for {self._symbolic.symbols.examples}"
        graph_runs.run_judged(context, executable, operands, when, fault)
        for memory in dict.fromkeys((*operands.inputs, *operands.outputs)):
            if memory and not memory.constant_id:
                memory.device.deallocate(memory.handle)


def _exercise(runs: _Runs, source: Any, values: Sequence[Values]) -> int:
    """Each is run when it is new, and again when all exist. Returns how many the plugin took."""
    with runs.compiled(source) as generic:
        made = []
        for each in values:
            if executable := generic.specialize(each):
                runs.check(executable, each, _RELIES)
                made.append((executable, each))
        for executable, each in made[::2]:
            runs.check(executable, each, _SHARES)
            generic.release(executable)
        for executable, each in made[1:2]:
            runs.check(executable, each, _SHARES)
    return len(made)


def _shapes(generator: Generator, thorough: bool, context: Context) -> None:
    count, reason = 0, "the compiler claims no such graph, or declines each shape of it"
    with _opened(context) as compiler:
        for examples in _EXAMPLES[1:] if thorough else _EXAMPLES[:1]:
            for position, symbolic in enumerate(_generated(context, generator, examples)):
                values = list(_values(context, symbolic, thorough=thorough))
                runs = _Runs(context, compiler, symbolic)
                try:
                    count += _exercise(runs, Compilation(), values)
                except CaseUnsupported as declined:
                    reason = str(declined)
                else:
                    if not position:  # it has taken all the growths together
                        break
        if not count:
            raise CaseUnsupported(reason)


def _any_graph(context: Context, examples: Values) -> SymbolicGraph:
    for generator in (_layers, _elementwise):
        if symbolic := next(_generated(context, generator, examples), None):
            return symbolic
    raise CaseUnsupported("the compiler claims no such graph")


def binary(context: Context) -> None:
    """A stored binary serves the same graph with another example."""
    with _opened(context) as compiler:
        first, second = (_any_graph(context, examples) for examples in ((5, 6, 7), (12, 9, 2)))
        with _Runs(context, compiler, first).compiled(compilation := Compilation()):
            pass
        if not (compilation.binary and compiler.table.load):
            raise CaseUnsupported("the compiler stores no binary")
        values = [(12, 9, 2), (5, 6, 7), (33, 2, 3)]
        if not _exercise(_Runs(context, compiler, second), compilation.binary, values):
            raise CaseUnsupported("the compiler declines each shape")


def many(context: Context) -> None:
    """Hundreds of shapes follow each other, as the tokens of a decoder do, and none leaks."""
    with _opened(context) as compiler:
        runs = _Runs(context, compiler, _any_graph(context, (9, 4, 2)))
        with runs.compiled(Compilation()) as generic:
            lengths = itertools.cycle(range(1, 261))

            def specialize(times: int, *, checks: bool = False) -> None:
                for length in itertools.islice(lengths, times):
                    if not (executable := generic.specialize(values := (length, 4, 2))):
                        raise CaseUnsupported("the compiler declines a shape")
                    if checks and length % 64 == 1:
                        runs.check(executable, values, _SHARES)
                    generic.release(executable)

            specialize(260, checks=True)
            device = compiler.device
            gauges = device.driver.lent_blocks, device.free_bytes
            if lost := leaks.find(specialize, 4, *gauges, compiles=True):
                raise CaseFailed(f"each specialisation that is released loses {lost}", "a leak")


for _generator in (_elementwise, _layers, _views, _in_place):
    _add = functools.partial(add_case, timeout_factor=2, says=_generator.__doc__)
    _add(f"symbolic/{_generator.__name__[1:]}", _shapes, _generator, False)
    _add(f"symbolic/more{_generator.__name__}", _shapes, _generator, True, quick=False)
add_case("symbolic/binary", binary)
add_case("symbolic/many", many, timeout_factor=2)
