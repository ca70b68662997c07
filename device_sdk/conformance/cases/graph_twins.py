"""Graphs that differ in one place, compiled one after another, so that a cache may confuse them."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from device_sdk.conformance.cases import graph_idioms
from device_sdk.conformance.harness import graph_probes, graph_runs
from device_sdk.conformance.harness.context import Context
from device_sdk.conformance.harness.executables import Executable, Memory, Operands
from device_sdk.conformance.harness.graph_probes import Probe, ProbeBuilder, Setting
from device_sdk.conformance.harness.graph_terms import Term, parse
from device_sdk.conformance.harness.graph_values import PLAIN, Values
from device_sdk.conformance.harness.graph_vocabulary import (
    Vocabulary,
    X,
    Y,
    Z,
    language_of,
    sampled_calls,
    with_other_attributes,
)
from device_sdk.conformance.harness.registry import add_case
from device_sdk.conformance.harness.result import CaseFailed, CaseUnsupported
from device_sdk.verify.subgraph import Output, Read, Subgraph

#: In what the probes differ, and they. Those that the compiler declines are None.
Twins = tuple[str, Iterable[Probe | None]]
_PREFERRED = ("subtract", "multiply", "add", "divide", "maximum", "bitwise_xor", "matmul")
_LONG = 150  # nodes, which is more than a key that looks only at the ends would cover


def _rewired(graph: Subgraph, position: int) -> Iterator[Subgraph]:
    """With one node's operands swapped, or one of them another value. Every value is still read."""
    node, first = graph.nodes[position], graph.results[position][0]
    options: list[tuple[Read | None, ...]] = [node.inputs[::-1]] if len(node.inputs) == 2 else []
    for i, x in enumerate(node.inputs):
        for value in {0, 1, first - 1, first - 2} if x else ():
            if x and 0 <= value < first and graph.layouts[value] == x.layout:
                options.append((*node.inputs[:i], x._replace(value=value), *node.inputs[i + 1 :]))
    for reads in dict.fromkeys(x for x in options if x != node.inputs):
        nodes = (*graph.nodes[:position], node._replace(inputs=reads), *graph.nodes[position + 1 :])
        used = {x.value for each in nodes for x in each.inputs if x}
        if len(used | {x.value for x in graph.outputs}) == len(graph.layouts):
            yield dataclasses.replace(graph, nodes=nodes)


class _Makers:
    """The twins of one vocabulary."""

    def __init__(self, context: Context, builder: ProbeBuilder, v: Vocabulary) -> None:
        self.context, self.builder, self.v = context, builder, v
        binary = {x.term.name: x.term for x in v.of_arity(2)}
        self.calls = [binary[name] for name in _PREFERRED if name in binary] or [*binary.values()]

    def probe(self, *terms: Term, **fields: Any) -> Probe | None:
        return self.builder.probe(terms, Setting(self.v.dtype, self.v.shape)._replace(**fields))

    def _structural(self, f: Term, g: Term) -> Iterator[Twins]:
        inner = g(X, Y)
        if base := self.probe(f(inner, Z), g(f(inner, Z), X), f(Y, inner)):
            graph = base.graph
            others = graph.outputs[1:]

            def alike(graphs: Iterable[Subgraph]) -> list[Probe]:
                return [base._replace(graph=x) for x in (graph, *graphs)]

            yield "nothing", alike([graph])
            rewired = (itertools.islice(_rewired(graph, i), 3) for i in range(len(graph.nodes)))
            yield "which value a node reads", alike(itertools.chain(*rewired))
            ends = graph.outputs[::-1], (Output(len(graph.inputs)), *others), others
            yield "its outputs", alike(dataclasses.replace(graph, outputs=x) for x in ends)
            if graph_runs.accepts_aliasing(self.context):
                rng = self.builder.rng
                yield "its aliases", alike(graph_probes.in_place(graph, rng) for _ in range(2))

    def _long(self, f: Term, g: Term) -> Iterator[Twins]:
        limit = min(_LONG, self.builder.limits.max_nodes or _LONG)

        def chain(odd: int) -> Probe | None:
            x = X
            for position in range(limit):
                x = (g if position == odd else f)(x, (Y, Z, X)[position % 3])
            return self.probe(x)

        if plain := chain(-1):
            places = (limit * 5 // 8, limit - 1)
            wired = (x for i in places for x in itertools.islice(_rewired(plain.graph, i), 1))
            others = [*map(chain, places), *(plain._replace(graph=x) for x in wired)]
            yield "one node of many", [plain, *others]

    def all(self) -> Iterator[Twins]:
        v, probe = self.v, self.probe
        for a, b in itertools.combinations(v.forms, 2):
            if a.term.name == b.term.name and a.term.operands == b.term.operands and a.cost <= 1.3:
                yield "an attribute", [probe(x.term(v.through(X))) for x in (a, b)]
        for text in graph_idioms.FINE_ATTRIBUTES:
            yield "an attribute", [probe(x) for x in parse(text)]
        if not self.calls:
            return
        f, g = self.calls[0], self.calls[1 % len(self.calls)]
        inner = g(X, Y)
        yield from self._structural(f, g)
        yield "an op", [probe(a(b(X, Y), Z)) for a, b in ((f, f), (f, g), (g, f), (g, g))]
        for views in (("head", "tail"), ("evens", "odds", "top"), ("first_row", "last_col")):
            yield "a view", [probe(f(Term(name, (inner,)), Z)) for name in views]
        yield "a view", [probe(f(x, Z)) for x in (inner, Term("T", (inner,)))]
        for what, leaves in (
            ("an input's strides", "z, z.T, row, col, one"),
            ("whether an input is a scalar or a constant", "one, s, ONE, z, Z"),
            ("a constant's contents", "Z, Z2, Z_middle, Z_last, Z_reordered, Z.T"),
            ("a constant's value", "2, 3, 3.000001, 0, -0.0"),
        ):
            short = [f(X, g(Y, leaf)) for leaf in parse(leaves)]
            yield what, [*map(probe, short)]
            yield what, [probe(g(f(g(x, X), Y), x)) for x in short]  # a cache may skip small graphs
        products = "x @ Y, x @ Y2, x @ Y_last, x @ Y.T, x @ Y.left, x.left @ Y.head, x @ y"
        yield "its weights", [probe(x) for x in parse(products)]
        yield "its layouts", [probe(f(inner, X), strided=True) for _ in range(4)]
        shapes = ((4, 6), (6, 4), (24,), (260, 6), (4, 262), (4, 3, 2))
        yield "its shapes", [probe(f(inner, Term("row")), shape=shape) for shape in shapes]
        total = f(X, Term("sum", (inner,), (("axes", 0),)))
        yield "its shapes", [probe(total, shape=shape) for shape in shapes[:2]]
        others = list(language_of(self.context))
        yield "its dtype", [probe(f(inner, X), dtype=dtype) for dtype in others]
        yield from self._long(f, g)

    def attributes(self, count: int) -> Iterator[Twins]:
        for op, call in sampled_calls(self.context, self.builder, self.v.dtype, count):
            if others := list(with_other_attributes(op, call)):
                yield "an attribute", [self.probe(x) for x in (call, *others)]

    def many(self) -> Iterator[Twins]:
        """More executables than a table of 256 holds."""
        for f in self.calls[:1]:
            yield "its shapes", [self.probe(f(f(X, Y), X), shape=(n,)) for n in range(1, 270)]


def _confusable(context: Context, groups: Iterable[Twins]) -> None:
    source = Values(np.random.default_rng(context.entropy()))
    with graph_runs.opened(context) as compiler:
        built: list[tuple[Executable, Operands]] = []
        weights: dict[object, Memory] = {}  # later graphs read other views of these

        def build(probe: Probe, bank: int, fault: str) -> None:
            inputs = [feed.values(source, bank, PLAIN) for feed in probe.feeds]
            keys = {
                i: (feed.leaf, feed.stored, feed.style, feed.spec.alignment, bank)
                for i, feed in enumerate(probe.feeds)
                if feed.spec.constant and not feed.offset
            }
            tied = [
                (i, weights[key].viewed_as(layout))
                for i, key in keys.items()
                if key in weights and (layout := probe.feeds[i].spec.layout) != weights[key].layout
            ]
            operands = Operands(compiler.device, probe.graph, inputs, shared=tied)
            for i, memory in operands.constants.items():
                if i in keys and not bank and memory.layout == probe.feeds[i].stored:
                    weights[keys[i]] = memory
            with contextlib.suppress(CaseUnsupported):
                built.append((graph_runs.build(context, compiler, operands), operands))
                graph_runs.run_judged(context, *built[-1], "", fault)

        def run_again(pairs: Sequence[tuple[Executable, Operands]], when: str) -> None:
            for executable, operands in pairs:
                fresh = graph_runs.refill(operands, operands.arrays)
                graph_runs.run_judged(context, executable, fresh, when, "executables share state")

        with_constants: dict[bool, Probe] = {}  # a product, and another
        for what, probes in groups:
            for number, probe in enumerate(filter(None, probes)):
                fault = f"a cache takes it for an earlier graph that differs in {what}"
                if any(x.constant and x.layout.contiguous for x in probe.graph.inputs):
                    with_constants.setdefault(what == "its weights", probe)
                try:
                    build(probe, 0, fault * bool(number))
                except CaseFailed as failure:
                    if number:
                        failure.details += (f"It follows a graph that differs in {what}.",)
                    raise
        if not built:
            raise CaseUnsupported("the compiler claims no such graph")
        run_again(built[::2], ", after later graphs were compiled")
        for executable, _ in built[::2]:
            executable.release()
        run_again(built[1::2], ", after other executables were released")
        for probe, bank in itertools.product(with_constants.values(), (1, 2, 3)):
            built.clear()
            build(probe, bank, "a constant is known by its address, which a later one has")
            for executable, operands in built:
                executable.release()
                graph_runs.free(operands)


def _makers(context: Context) -> list[_Makers]:
    builder = ProbeBuilder(context, [context.seed])
    return [_Makers(context, builder, v) for v in language_of(context).values()]


def twins(context: Context) -> None:
    """Graphs that differ in one place get executables of their own, and these stay apart."""
    first = _makers(context)[:1]
    _confusable(context, (x for m in first for x in (*m.all(), *m.attributes(2))))


def more_twins(context: Context) -> None:
    """Graphs that differ in one attribute stay apart, and so do hundreds of executables."""
    makers = _makers(context)
    groups = [x for m in makers[:1] for x in (*m.attributes(4), *m.many())]
    _confusable(context, [*groups, *(x for m in makers[1:2] for x in m.all())])


add_case("graph/twins", twins, timeout_factor=10)
add_case("graph/more_twins", more_twins, quick=False, timeout_factor=10)
