"""The shapes of graph that the graph cases try. Each function builds one.

Its docstring says what must hold.
"""

import dataclasses
from collections.abc import Callable

from device_sdk import dtypes
from device_sdk.compiler.kernels import Accepts
from device_sdk.conformance.harness.graph_builder import (
    ALONG_ROWS,
    PRODUCTS,
    REDUCTIONS,
    Declined,
    GraphBuilder,
)
from device_sdk.conformance.harness.result import CaseUnsupported
from device_sdk.ops.values import Value
from device_sdk.verify.subgraph import Subgraph


def _having(g: GraphBuilder, wanted: Callable[[Subgraph], object]) -> Subgraph:
    if not wanted(graph := g.graph()):
        raise Declined
    return graph


def _several_nodes(g: GraphBuilder) -> Subgraph:
    return _having(g, lambda graph: len(graph.nodes) > 1)


def chain(g: GraphBuilder) -> Subgraph:
    """Each node of a chain gets the result of the one before."""
    x = g.input()
    for _ in range(4):
        x = g.maybe(g.binary, x, g.input()) or x
        x = g.unary(x)
    g.keep(x)
    return _several_nodes(g)


def diamond(g: GraphBuilder) -> Subgraph:
    """A value lives until its last reader, and one node may read it twice."""
    x = g.input()
    top = g.binary(x, g.input())
    joined = g.binary(g.unary(top), g.binary(g.input(), top))
    twice = g.one_of(("add", "multiply"), joined, joined)
    g.keep(g.binary(g.binary(twice, top), x))
    return _several_nodes(g)


def outputs(g: GraphBuilder) -> Subgraph:
    """Outputs come in any order and dtype, and an output may be read inside the graph too."""
    x, y = g.input(), g.input()
    first = g.binary(x, y)
    second, third = g.unary(first), g.binary(y, first)
    g.keep(first, second, g.binary(second, third), g.maybe(g.one_of, ["less"], third, x))
    return _having(g, lambda graph: len(graph.outputs) > 1)


def views(g: GraphBuilder) -> Subgraph:
    """A node may read another's output transposed, sliced, reversed, broadcast or reshaped."""
    if not g.limits.takes_views:
        raise CaseUnsupported("the compiler takes no views")
    a = g.binary(g.input(), g.input())
    rows, columns = a.shape
    for grow in (
        lambda: g.unary(a.permute((1, 0))),
        lambda: g.binary(a[1:], a[:-1]),
        lambda: g.binary(a, a[2:3]),
        lambda: g.binary(a[:, 3:4], a),
        lambda: g.binary(a[::-1], a),
        lambda: g.binary(a.reshape((columns, rows)).permute((1, 0)), a),
        lambda: g.unary(a[1::2, 1:]),
    ):
        g.keep(g.maybe(grow))
    return _having(
        g, lambda graph: any(x and graph.is_view(x) for n in graph.nodes for x in n.inputs)
    )


def layouts(g: GraphBuilder) -> Subgraph:
    """Inputs and outputs have any strides and offsets that the table accepts."""
    x = g.binary(g.input(), g.input())
    operands = [
        g.input(kind=kind) for kind in ("transposed", "offset", "gapped", "misaligned", "reversed")
    ]
    for operand in (*operands, g.input(g.shape[1:], "offset"), g.input((g.shape[0], 1))):
        x = g.maybe(g.binary, operand, x) or x
    for kind in ("transposed", "misaligned"):
        g.maybe(g.binary, x, g.input(), g.input(kind=kind))
    g.keep(x)
    return _having(
        g, lambda graph: any(x.alignment or not x.layout.contiguous for x in graph.inputs)
    )


def scalars(g: GraphBuilder) -> Subgraph:
    """Host scalars are read at each launch, and each where it belongs."""
    x = g.binary(g.unary(g.binary(g.input(), g.scalar())), g.scalar())
    g.keep(g.binary(g.scalar(), x))
    return _having(g, lambda graph: any(x.scalar for x in graph.inputs))


def conversions(g: GraphBuilder) -> Subgraph:
    """A value inside a graph has its own dtype: a cast rounds, and a comparison gives a bool."""
    x = g.binary(g.input(), g.input())

    def through(dtype: dtypes.DType) -> Value:
        narrow = g.one_of(["cast"], x, dtype=dtype)
        return g.binary(g.one_of(["cast"], narrow, dtype=g.dtype), g.input())

    for dtype in (dtypes.float16, dtypes.bfloat16, dtypes.int32, dtypes.bool_):
        g.keep(g.maybe(through, dtype))
    g.keep(g.maybe(lambda: g.one_of(["where"], g.one_of(["less"], x, g.input()), x, g.input())))
    return _having(g, lambda graph: len({x.dtype for x in graph.layouts}) > 1)


def layers(g: GraphBuilder) -> Subgraph:
    """Products, reductions and normalisations work among other nodes."""
    x, width = g.input(), g.shape[1]
    count = 0
    for grow in (
        lambda x: g.one_of(PRODUCTS, x, g.input((width, width))),
        lambda x: g.binary(x, g.one_of(REDUCTIONS, x, axes=-1, keepdims=True)),
        lambda x: g.one_of(ALONG_ROWS, x),
        lambda x: g.one_of(PRODUCTS, x, g.input((width, width))),
    ):
        if grown := g.maybe(grow, x):
            x = g.maybe(g.binary, grown, g.input((width,))) or grown
            count += 1
    g.keep(x if count else None)
    return _several_nodes(g)


def aliasing(g: GraphBuilder) -> Subgraph:
    """An output may be an input, which every node still sees as it was before the launch."""
    if not g.limits.accepts & Accepts.ALIASING:
        raise CaseUnsupported("the compiler accepts no aliasing")
    x, y = g.input(), g.input()
    first = g.binary(x, y)
    g.keep(first, g.binary(y, g.binary(g.unary(first), x)))
    graph = g.graph()
    ordered, count = enumerate(sorted(graph.outputs)), len(graph.inputs)
    aliased = tuple(out._replace(alias=n if n < count else None) for n, out in ordered)
    return dataclasses.replace(graph, outputs=aliased)


def with_constants(g: GraphBuilder) -> Subgraph:
    """A graph with several frozen inputs, some of which do not depend on its number of rows."""
    x, width = g.input(), g.shape[1]

    def layer(x: Value, kind: str) -> Value:
        weight = g.constant((width, width), kind)
        x = g.maybe(g.one_of, PRODUCTS, x, weight) or x
        return g.maybe(g.binary, x, g.constant(None, kind)) or x

    g.keep(layer(layer(layer(x, "dense"), "offset"), "offset"))
    return _having(g, lambda graph: any(x.constant for x in graph.inputs))


SHAPES = (chain, diamond, outputs, views, layouts, scalars, conversions, layers, aliasing)
