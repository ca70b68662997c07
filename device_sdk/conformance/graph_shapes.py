"""The shapes of graph that the graph cases try. Each function draws one in a sketch.

Its docstring says what must hold.
"""

import dataclasses
from collections.abc import Callable

from device_sdk import dtypes
from device_sdk.compiler.kernels import Accepts
from device_sdk.conformance.result import CaseUnsupported
from device_sdk.conformance.sketch import ALONG_ROWS, PRODUCTS, REDUCTIONS, Declined, Sketch
from device_sdk.conformance.subgraph import Subgraph
from device_sdk.ops.values import Value


def _having(s: Sketch, wanted: Callable[[Subgraph], object]) -> Subgraph:
    if not wanted(graph := s.graph()):
        raise Declined
    return graph


def _several_nodes(s: Sketch) -> Subgraph:
    return _having(s, lambda graph: len(graph.nodes) > 1)


def chain(s: Sketch) -> Subgraph:
    """Each node of a chain gets the result of the one before."""
    x = s.input()
    for _ in range(4):
        x = s.maybe(s.binary, x, s.input()) or x
        x = s.unary(x)
    s.keep(x)
    return _several_nodes(s)


def diamond(s: Sketch) -> Subgraph:
    """A value lives until its last reader, and one node may read it twice."""
    x = s.input()
    top = s.binary(x, s.input())
    joined = s.binary(s.unary(top), s.binary(s.input(), top))
    twice = s.one_of(("add", "multiply"), joined, joined)
    s.keep(s.binary(s.binary(twice, top), x))
    return _several_nodes(s)


def outputs(s: Sketch) -> Subgraph:
    """Outputs come in any order and dtype, and an output may be read inside the graph too."""
    x, y = s.input(), s.input()
    first = s.binary(x, y)
    second, third = s.unary(first), s.binary(y, first)
    s.keep(first, second, s.binary(second, third), s.maybe(s.one_of, ["less"], third, x))
    return _having(s, lambda graph: len(graph.outputs) > 1)


def views(s: Sketch) -> Subgraph:
    """A node may read another's output transposed, sliced, reversed, broadcast or reshaped."""
    if not s.limits.takes_views:
        raise CaseUnsupported("the compiler takes no views")
    a = s.binary(s.input(), s.input())
    rows, columns = a.shape
    for grow in (
        lambda: s.unary(a.permute((1, 0))),
        lambda: s.binary(a[1:], a[:-1]),
        lambda: s.binary(a, a[2:3]),
        lambda: s.binary(a[:, 3:4], a),
        lambda: s.binary(a[::-1], a),
        lambda: s.binary(a.reshape((columns, rows)).permute((1, 0)), a),
        lambda: s.unary(a[1::2, 1:]),
    ):
        s.keep(s.maybe(grow))
    return _having(s, lambda g: any(x and g.is_view(x) for n in g.nodes for x in n.inputs))


def layouts(s: Sketch) -> Subgraph:
    """Inputs and outputs have any strides and offsets that the table accepts."""
    x = s.binary(s.input(), s.input())
    operands = [
        s.input(kind=kind) for kind in ("transposed", "offset", "gapped", "misaligned", "reversed")
    ]
    for operand in (*operands, s.input(s.shape[1:], "offset"), s.input((s.shape[0], 1))):
        x = s.maybe(s.binary, operand, x) or x
    for kind in ("transposed", "misaligned"):
        s.maybe(s.binary, x, s.input(), s.input(kind=kind))
    s.keep(x)
    return _having(s, lambda g: any(x.alignment or not x.layout.contiguous for x in g.inputs))


def scalars(s: Sketch) -> Subgraph:
    """Host scalars are read at each launch, and each where it belongs."""
    x = s.binary(s.unary(s.binary(s.input(), s.scalar())), s.scalar())
    s.keep(s.binary(s.scalar(), x))
    return _having(s, lambda graph: any(x.scalar for x in graph.inputs))


def conversions(s: Sketch) -> Subgraph:
    """A value inside a graph has its own dtype: a cast rounds, and a comparison gives a bool."""
    x = s.binary(s.input(), s.input())

    def through(dtype: dtypes.DType) -> Value:
        narrow = s.one_of(["cast"], x, dtype=dtype)
        return s.binary(s.one_of(["cast"], narrow, dtype=s.dtype), s.input())

    for dtype in (dtypes.float16, dtypes.bfloat16, dtypes.int32, dtypes.bool_):
        s.keep(s.maybe(through, dtype))
    s.keep(s.maybe(lambda: s.one_of(["where"], s.one_of(["less"], x, s.input()), x, s.input())))
    return _having(s, lambda graph: len({x.dtype for x in graph.layouts}) > 1)


def layers(s: Sketch) -> Subgraph:
    """Products, reductions and normalisations work among other nodes."""
    x, width = s.input(), s.shape[1]
    count = 0
    for grow in (
        lambda x: s.one_of(PRODUCTS, x, s.input((width, width))),
        lambda x: s.binary(x, s.one_of(REDUCTIONS, x, axes=-1, keepdims=True)),
        lambda x: s.one_of(ALONG_ROWS, x),
        lambda x: s.one_of(PRODUCTS, x, s.input((width, width))),
    ):
        if grown := s.maybe(grow, x):
            x = s.maybe(s.binary, grown, s.input((width,))) or grown
            count += 1
    s.keep(x if count else None)
    return _several_nodes(s)


def aliasing(s: Sketch) -> Subgraph:
    """An output may be an input, which every node still sees as it was before the launch."""
    if not s.limits.accepts & Accepts.ALIASING:
        raise CaseUnsupported("the compiler accepts no aliasing")
    x, y = s.input(), s.input()
    first = s.binary(x, y)
    s.keep(first, s.binary(y, s.binary(s.unary(first), x)))
    graph = s.graph()
    ordered, count = enumerate(sorted(graph.outputs)), len(graph.inputs)
    aliased = tuple(out._replace(alias=n if n < count else None) for n, out in ordered)
    return dataclasses.replace(graph, outputs=aliased)


def with_constants(s: Sketch) -> Subgraph:
    """A graph with several frozen inputs, some of which do not depend on its number of rows."""
    x, width = s.input(), s.shape[1]

    def layer(x: Value, kind: str) -> Value:
        weight = s.input((width, width), kind, constant=True)
        x = s.maybe(s.one_of, PRODUCTS, x, weight) or x
        return s.maybe(s.binary, x, s.input(kind=kind, constant=True)) or x

    s.keep(layer(layer(layer(x, "dense"), "offset"), "offset"))
    return _having(s, lambda graph: any(x.constant for x in graph.inputs))


SHAPES = (chain, diamond, outputs, views, layouts, scalars, conversions, layers, aliasing)
