"""Probes: terms as graphs that the compiler has claimed, and many of them side by side in one.

A compilation may take a second, and a probe costs it little more. Probes share inputs but never a
node, so that merging equal nodes cannot hide a rewrite that needs a value to have one reader.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from device_sdk import dtypes
from device_sdk import layout as views
from device_sdk._native import Layout
from device_sdk.compiler.kernels import Accepts
from device_sdk.compiler.steps import Claim
from device_sdk.conformance.harness import graph_values
from device_sdk.conformance.harness.context import Context
from device_sdk.conformance.harness.graph_builder import PRODUCTS, Declined, GraphBuilder
from device_sdk.conformance.harness.graph_terms import LEAVES, VIEWS, Term, Terms
from device_sdk.conformance.harness.graph_values import Leaf, Numbers, Style, Values
from device_sdk.dtypes import DType, HostArray, Shape
from device_sdk.errors import Error
from device_sdk.ops.values import Scalar, Value
from device_sdk.runtime.tables import Compiler
from device_sdk.verify.subgraph import Input, Node, Output, Subgraph

_KINDS = ("dense", "transposed", "offset", "gapped", "misaligned", "reversed")
MOST_PROBES = 200  # in one graph


class Setting(NamedTuple):
    """What a term leaves open."""

    dtype: DType
    shape: Shape
    numbers: Numbers = "splat"
    strided: bool = False  # inputs and outputs have any layout
    in_place: bool = False  # outputs overwrite inputs


class Feed(NamedTuple):
    """An input of a graph: a view of a leaf."""

    leaf: Leaf
    stored: Layout  # of the leaf
    offset: int
    spec: Input
    style: Style

    def values(self, source: Values, bank: int, turn: int) -> HostArray:
        whole, stored = source.of(self.leaf, self.style, bank, turn), self.stored
        if self.spec.scalar:
            return np.broadcast_to(whole, self.spec.layout.shape)
        if (self.spec.layout, self.offset) == (stored, 0):
            return whole
        memory = np.zeros(stored.high - stored.low, np.uint8)
        views.host_view(memory, stored, -stored.low)[...] = whole
        return views.host_view(memory, self.spec.layout, self.offset - stored.low)


class Probe(NamedTuple):
    graph: Subgraph
    feeds: Sequence[Feed]  # for each input
    group: int


def _style(graph: Subgraph) -> Style:
    if not all(node.op.elementwise for node in graph.nodes):
        return "tame" if any(node.op.name == "prod" for node in graph.nodes) else "rows"
    is_constant, meetings = [x.constant for x in graph.inputs], 0
    for node in graph.nodes:
        given = {is_constant[x.value] for x in node.inputs if x}
        is_constant += [given == {True}] * len(node.outputs)
        meetings += len(given) > 1
    return "exact" if meetings > 1 else "any"


def in_place(graph: Subgraph, rng: np.random.Generator) -> Subgraph:
    """Each output overwrites some input that has its layout, where its op allows that."""
    free, outputs = list(range(len(graph.inputs))), []
    for out in graph.outputs:
        node, wanted = graph.nodes[graph.makers[out.value]], graph.layouts[out.value]
        pairs = zip(node.op.inputs, node.inputs, strict=True)
        barred = {x.value for spec, x in pairs if x and not spec.in_place}
        fitting = [v for v in free if graph.inputs[v] == Input(wanted, out.alignment)]
        fitting = [v for v in fitting if v not in barred and wanted.size]
        alias = fitting[rng.integers(len(fitting))] if fitting else None
        free = [v for v in free if v != alias]
        outputs.append(out._replace(alias=alias))
    return dataclasses.replace(graph, outputs=tuple(outputs))


class ProbeBuilder(GraphBuilder):
    def __init__(self, context: Context, entropy: Sequence[int]) -> None:
        super().__init__(context, entropy, dtypes.float32, ())
        self._setting = Setting(self.dtype, ())
        self._outputs: Terms = ()
        self._made: dict[Term, Value] = {}
        self._named: dict[Term, Value | Scalar] = {}  # a leaf stays what it was at its first use
        self._placed: dict[tuple[Leaf, bool], Value | Scalar] = {}
        self._leaves: dict[int, tuple[Leaf, Layout]] = {}  # by slot, with how it is stored

    def probe(self, terms: Terms, setting: Setting) -> Probe | None:
        """None unless the host would give it to the compiler as one graph."""
        self.steps, self.selections, self._kept, self._made = [], [], set(), {}
        self._setting, self._outputs, self._named = setting, terms, {}
        try:
            for term in terms:
                if term.name == "unused":
                    self._value(term.operands[0])
                else:
                    self.keep(self._value(term))
        except Declined:
            return None
        step = next(iter(self.partitions()), None)
        if step is None or len(step.nodes) != len(self.steps):
            return None
        graph, feeds = Subgraph.of_step(step), []
        style = _style(graph)
        for x, spec in zip(filter(None, step.inputs), graph.inputs, strict=True):
            leaf, stored = self._leaves[self.scalars[x.cell][0] if x.is_scalar else x.slot]
            leaf = leaf._replace(dtype=x.dtype)  # which a rule chooses for a scalar
            feeds.append(Feed(leaf, stored, x.offset, spec, style))
        if setting.in_place and self.limits.accepts & Accepts.ALIASING:
            graph = in_place(graph, self.rng)
        assert isinstance(step.action, Claim)
        return Probe(graph, feeds, step.action.group)

    def claims(self, terms: Terms, dtype: DType, shape: Shape) -> bool:
        return self.probe(terms, Setting(dtype, shape)) is not None

    def _value(self, term: Term) -> Value:
        if term not in self._made:
            self._made[term] = self._view(term) if term.name in VIEWS else self._call(term)
        return self._made[term]

    def _view(self, term: Term) -> Value:
        (x,) = self._operands(term)
        if not isinstance(x, Value):
            raise Declined
        try:
            return VIEWS[term.name](x)
        except Error:
            raise Declined from None

    def _call(self, term: Term) -> Value:
        op, operands = self.op(term.name), self._operands(term)
        if any(spec.indexes for spec in op.inputs[1:2]):
            source, indices = operands[:2]
            drawn = self._leaves.get(getattr(indices, "slot", -1))
            shortest = min(getattr(source, "shape", ()), default=0)
            if not (drawn and (drawn[0].term.given or 0 < drawn[0].extent <= shortest)):
                raise Declined  # they are computed, or were not drawn as this operand's indices
        keywords = {key: x for key, x in term.keywords if key != "again"}
        start, results = len(self.steps), self.attempt(op, operands, keywords)
        if len(results) == 1 and self._setting.strided and term in self._outputs:
            del self.steps[start:]
            out = self.input(results[0].shape, self.rng.choice(_KINDS), results[0].dtype)
            results = self.attempt(op, operands, keywords, [out])
        if not results:
            raise Declined
        if term in self._outputs:
            self.keep(*results)
        return results[0]

    def _operands(self, term: Term) -> list[Any]:
        """Leaves come last, to fit the others."""
        operands: list[Any] = [self._value(x) if x.is_call else None for x in term.operands]
        for position, x in enumerate(term.operands):
            if given := x.given:
                first = given.arrays[0]
                operands[position] = self._place(Leaf(x, first.dtype, first.shape, given.constant))
        beside = [x for x in operands if x]
        like = max((x.shape for x in beside), key=len, default=self._setting.shape)
        own = self._setting.shape
        if len(like) == len(own) and all(n in (1, m) for n, m in zip(like, own, strict=True)):
            like = own
        dtype = next((x.dtype for x in beside if x.dtype.kind != "b"), self._setting.dtype)
        for position, x in enumerate(term.operands):
            if x in self._named:
                operands[position] = self._named[x]
            elif not operands[position] and x.name != "None":
                shape = self._factor(operands, position) if term.name in PRODUCTS else like
                operands[position] = self._leaf(x, dtype, shape)
                self._named |= {x: operands[position]} if x.kind else {}
        return operands

    def _factor(self, operands: Sequence[Any], position: int) -> Shape:
        """The shape that fits an operand of a product. A weight is square if the setting is."""
        own = self._setting.shape
        if not all(isinstance(x, Value) and x.shape for x in operands[: min(position, 2)]):
            raise Declined
        if position == 0:
            return (*own[:-1], *operands[1].shape[-2:][:1]) if operands[1] else own
        *rows, depth = operands[0].shape
        if position > 1:
            return (*rows, operands[1].shape[-1])
        is_square = len(set(own[-2:])) == 1
        return depth, 24 if depth > 1024 else depth if is_square else depth + (depth & -depth)

    def _leaf(self, term: Term, dtype: DType, like: Shape) -> Value | Scalar:
        if kind := term.kind:
            leaf = Leaf(term, dtype, LEAVES[kind](like), term.name[0].isupper())
            if kind in ("i", "j"):
                if not min(like, default=0):
                    raise Declined
                leaf = leaf._replace(dtype=dtypes.int64, extent=min(like))
            elif kind in ("p", "q"):
                leaf = leaf._replace(dtype=dtypes.bool_)
            return self._place(leaf, is_scalar=kind in ("s", "t"))
        if graph_values.number(term.name, dtype) is None:
            raise Declined
        numbers = self._setting.numbers
        shape = like if numbers in ("full", "nearly") else ()
        leaf = Leaf(term, dtype, shape, numbers != "scalar", numbers=numbers)
        return self._place(leaf, is_scalar=numbers == "scalar")

    def _place(self, leaf: Leaf, *, is_scalar: bool = False) -> Value | Scalar:
        key = (leaf, self._setting.strided)
        if key not in self._placed:
            kind = self.rng.choice(_KINDS) if self._setting.strided else "dense"
            value = self.input(leaf.shape, kind, leaf.dtype)
            value.constant = leaf.constant
            self._leaves[value.slot] = leaf, value.layout
            number = {"b": bool, "i": int, "u": int}.get(leaf.dtype.kind, float)
            self._placed[key] = Scalar(number, value.slot) if is_scalar else value
        return self._placed[key]


class Batch:
    """Probes side by side. Those that would share a node read different banks of inputs."""

    def __init__(self, limits: Compiler) -> None:
        self.probes: list[Probe] = []
        self._limits, self._node_count, self._output_count = limits, 0, 0
        self._heads: list[set[Any]] = []  # of each bank, the nodes that read only inputs
        self._inputs: dict[tuple[Feed, int], int] = {}  # the value of each feed in each bank
        self._numbers: list[list[int]] = []  # the values of each probe's inputs

    def add(self, probe: Probe) -> bool:
        """False if there is no room."""
        graph, feeds, limits = probe.graph, probe.feeds, self._limits
        heads = {
            (node.op.name, frozenset(feeds[x.value].leaf for x in node.inputs if x))
            for node, sources in zip(graph.nodes, graph.sources, strict=True)
            if not sources
        }
        free = (bank for bank, taken in enumerate(self._heads) if heads.isdisjoint(taken))
        bank = next(free, len(self._heads))
        # An input that is overwritten is the probe's own.
        private = {x.alias: -1 - len(self.probes) for x in graph.outputs}
        keys = [(feed, private.get(value, bank)) for value, feed in enumerate(feeds)]
        nodes = self._node_count + len(graph.nodes)
        outputs = self._output_count + len(graph.outputs)
        operands = len(self._inputs) + sum(key not in self._inputs for key in keys) + outputs
        is_full = 0 < limits.max_nodes < nodes or 0 < limits.max_operands < operands
        if self.probes and (is_full or len(self.probes) == MOST_PROBES):
            return False
        self._heads += [set()] * (bank == len(self._heads))
        self._heads[bank] |= heads
        self._numbers.append([self._inputs.setdefault(key, len(self._inputs)) for key in keys])
        self._node_count, self._output_count = nodes, outputs
        self.probes.append(probe)
        return True

    def graph(self, rng: np.random.Generator) -> Subgraph:
        """Its outputs come in any order."""
        nodes: list[Node] = []
        outputs: list[Output] = []
        count = len(self._inputs)
        for (graph, _, _), given in zip(self.probes, self._numbers, strict=True):
            made = len(graph.layouts) - len(given)
            numbers, count = [*given, *range(count, count + made)], count + made
            for node in graph.nodes:
                reads = [x and x._replace(value=numbers[x.value]) for x in node.inputs]
                nodes.append(node._replace(inputs=tuple(reads)))
            for value, alignment, alias in graph.outputs:
                twin = None if alias is None else numbers[alias]
                outputs.append(Output(numbers[value], alignment, twin))
        shuffled = tuple(outputs[i] for i in rng.permutation(len(outputs)))
        return Subgraph(tuple(feed.spec for feed, _ in self._inputs), tuple(nodes), shuffled)

    def inputs(self, source: Values, turn: int) -> list[HostArray]:
        return [feed.values(source, bank, turn) for feed, bank in self._inputs]


def batches(probes: Iterable[Probe], limits: Compiler) -> Iterator[Batch]:
    """As few as the compiler's groups and limits allow."""
    filling: dict[int, Batch] = defaultdict(lambda: Batch(limits))
    for probe in probes:
        if not filling[probe.group].add(probe):
            yield filling.pop(probe.group)
            filling[probe.group].add(probe)
    yield from filling.values()
