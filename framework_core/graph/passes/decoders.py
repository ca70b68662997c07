"""Rules that find the layers of language models, however a framework has spelled them out."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from device_sdk.host import Layout, dtypes, ops, views
from framework_core.graph.ir import Graph, Value
from framework_core.graph.passes.fusions import is_tensor, on_the_device, with_residual
from framework_core.graph.passes.matching import number_of
from framework_core.graph.passes.rewriting import Emitter, Rule, rule

_PACKING = "bits group_size input_bits"


def _are_same(a: Value, b: Value) -> bool:
    return a.source == b.source and a.layout == b.layout


def _unreshaped(x: Value) -> Value:
    """What `x` is a dense view of all of, or else itself."""
    source, offset = x.source
    dense = x.layout.contiguous and source.layout.contiguous and not offset
    return source if dense and (x.layout.dtype, x.layout.size) == _extent(source) else x


def _extent(x: Value) -> tuple[Any, int]:
    return x.layout.dtype, x.layout.size


def _rms_norm(o: Emitter, x: Any, squares: Value, e: Any) -> Value | None:
    product = _unreshaped(squares).made_by("dsdk.multiply")
    if not (product and is_tensor(x) and all(map(is_tensor, product.operands))):
        return None
    given = _unreshaped(x)
    is_square = all(_are_same(_unreshaped(factor), given) for factor in product.values)
    fits = is_square and x.layout.shape == squares.layout.shape and _extent(x) == _extent(squares)
    return o.rms_norm(x, epsilon=e) if fits else None


def _in_half(name: str, attributes: str = "") -> Rule:
    """An op between a cast from a half type and one back. It computes in float32 anyway."""

    def build(o: Emitter, wide: Value, dtype: Any, **keywords: Any) -> Value | None:
        cast = wide.made_by("dsdk.cast")
        x = cast.values[0] if cast and wide.layout.dtype == dtypes.float32 else None
        return o(name, x, **keywords) if x and x.layout.dtype in dtypes.HALVES else None

    return rule(f"cast({name}(wide{attributes}), dtype=dtype)", build)


def _rearranged(graph: Graph, x: Value, frame: Layout, wanted: Layout) -> Value | None:
    """`x` has the axes of `frame`. This gives it those of `wanted`, if that only reorders them."""
    steps = views.broadcast_to(x.layout, frame.shape).strides
    axes = [axis for axis in zip(frame.shape, frame.strides, steps, strict=True) if axis[0] != 1]
    strides = []
    for extent, stride in zip(wanted.shape, wanted.strides, strict=True):
        found = next((i for i, axis in enumerate(axes) if axis[:2] == (extent, stride)), None)
        if found is None and extent != 1:
            return None
        strides.append(0 if found is None else axes.pop(found)[2])
    return None if axes else graph.view(x, Layout(x.layout.dtype, wanted.shape, tuple(strides)))


def _operands(graph: Graph, y: Value | None, name: str) -> Sequence[Value]:
    """Those of the elementwise op that makes `y` or a transpose of it, with the axes of `y`."""
    if y is None or y.source[1] or not (op := y.source[0].made_by(f"dsdk.{name}")):
        return ()
    if not all(is_tensor(x) and x.layout.dtype == y.layout.dtype for x in op.values):
        return ()
    found = [_rearranged(graph, x, y.source[0].layout, y.layout) for x in op.values]
    return [x for x in found if x] if all(found) and len(found) == len(op.operands) else ()


def _uncopied(graph: Graph, y: Value | None) -> Value | None:
    while found := _operands(graph, y, "copy"):
        y = found[0]
    return y


def _part(graph: Graph, y: Value, key: slice) -> Value | None:
    """The piece of a concatenation that `y[..., key]` is."""
    (whole, start), (wanted, shift) = y.source, views.index(y.layout, (..., key))
    for _ in range(2):
        if not (update := whole.made_by("graph.update")):
            return None
        frame = update.attributes["layout"]
        if update.attributes["offset"] == start + shift and frame.dtype == wanted.dtype:
            return _uncopied(graph, _rearranged(graph, update.values[1], frame, wanted))
        whole = update.values[0]
    return None


def _is_quarter_turn(graph: Graph, y: Value, x: Value, first: slice, second: slice) -> bool:
    """Whether `y` has the pair (-b, a) where `x` has (a, b)."""
    negated = _operands(graph, _part(graph, y, first), "negative")
    kept = _part(graph, y, second)
    a, b = (graph.view(x, *views.index(x.layout, (..., key))) for key in (first, second))
    return bool(negated and kept and _are_same(negated[0], b) and _are_same(kept, a))


def _rotary_embedding(o: Emitter, straight: Any, turned: Any) -> Value | None:
    if not (
        is_tensor(straight) and is_tensor(turned) and turned.source[0].made_by("dsdk.multiply")
    ):
        return None
    shape = straight.layout.shape
    if not shape or shape != turned.layout.shape:
        return None
    left, right = (_operands(o.graph, y, "multiply") for y in (straight, turned))
    for y, sin in (right, right[::-1]) if left and right else ():
        if not y.source[0].made_by("graph.update") or shape[-1] % 2:
            continue
        halves = slice(shape[-1] // 2), slice(shape[-1] // 2, None)
        for x, cos in (left, left[::-1]):
            for interleaved, keys in enumerate((halves, (slice(0, None, 2), slice(1, None, 2)))):
                if _is_quarter_turn(o.graph, y, x, *keys):
                    return o.rotary_embedding(x, cos, sin, interleaved=bool(interleaved))
    return None


@functools.cache
def recognitions() -> list[Rule]:
    mean = "add(mean(squares, axes=-1, keepdims=True), e)"
    norms = (
        f"multiply(x, rsqrt({mean}))",
        f"multiply(x, divide(1, sqrt({mean})))",
        f"divide(x, sqrt({mean}))",
    )
    return [
        *(rule(match, _rms_norm) for match in norms),
        _in_half("rms_norm", ", epsilon=epsilon"),
        rule("multiply(rms_norm(x, epsilon=e), w)", "rms_norm(x, w, epsilon=e)"),
        rule("multiply(x, sigmoid(x))", "silu(x)"),
        _in_half("silu"),
        rule("add(straight, turned)", _rotary_embedding),
    ]


def _unrepeated(graph: Graph, x: Value) -> Value | None:
    """The [batch, groups, keys, depth] of which `x` repeats each head."""
    copy = _unreshaped(x).made_by("dsdk.copy")
    if not (copy and is_tensor(x, 4) and is_tensor(copy.operands[0])):
        return None
    if _extent(x) != _extent(copy.results[0]):
        return None
    source, (batch, heads, *rest) = copy.values[0], x.layout.shape
    spread = views.broadcast_to(source.layout, copy.results[0].layout.shape)
    for each, stride in zip(spread.shape, spread.strides, strict=True):
        if not stride and each > 1 and heads % each == 0 and spread.dtype == x.layout.dtype:
            split = views.reshape(spread, (batch, heads // each, each, *rest))
            if split and not split.strides[2]:
                return graph.view(source, *views.index(split, (slice(None), slice(None), 0)))
    return None


def _has_no_blind_query(mask: Value) -> bool:
    """Whether it is where(max(m) == -inf, 0, m), as a front end makes it."""
    where = mask.made_by("dsdk.where")
    test = where and where.values[0].made_by("dsdk.equal")
    top = test and test.values[0].made_by("dsdk.max")
    if not (where and test and top and top.signature):
        return False
    numbers = number_of(where.operands[1]), number_of(test.operands[1])
    over_keys = top.signature.attributes["axes"] == (len(mask.layout.shape) - 1,)
    return over_keys and numbers == (0, -math.inf) and top.values[0] is where.operands[2]


def _grouped_attention(o: Emitter, q: Value, k: Value, v: Value, mask: Any, **how: Any) -> Any:
    """The two ops differ on a query that sees no key, and on where a causal triangle starts."""
    key, value = _unrepeated(o.graph, k), _unrepeated(o.graph, v)
    if not (key and value and is_tensor(q, 4)) or q.layout.shape[1] != k.layout.shape[1]:
        return None
    if (mask and not _has_no_blind_query(mask)) or (
        how["causal"] and q.layout.shape[2] != k.layout.shape[2]
    ):
        return None
    query = o.graph.view(q, views.permute(q.layout, (0, 2, 1, 3)))
    y = o.grouped_attention(query, key, value, None, mask, **how)
    return o.copy(o.graph.view(y, views.permute(y.layout, (0, 2, 1, 3))))


def _broadcast_attention(o: Emitter, q: Value, k: Value, v: Value, mask: Any, **how: Any) -> Any:
    """Each group's heads get an axis, along which the keys and values repeat without a copy."""
    key, value = _unrepeated(o.graph, k), _unrepeated(o.graph, v)
    if not (key and value and is_tensor(q, 4)) or q.layout.shape[:2] != k.layout.shape[:2]:
        return None
    (batch, heads, queries, _), groups = q.layout.shape, key.layout.shape[1]

    def split(x: Value, layout: Layout) -> Value:
        shape = (batch, groups, layout.shape[1] // groups, *layout.shape[2:])
        return o.graph.view(x, views.reshape(layout, shape) or layout)

    if value.layout.shape[:2] != (batch, groups):
        return None
    scores = (batch, heads, queries, k.layout.shape[2])
    mask = mask and split(mask, views.broadcast_to(mask.layout, scores))
    y = o.attention(*(split(x, x.layout) for x in (q, key, value)), mask, **how)
    return o.graph.view(y, Layout(y.layout.dtype, (*scores[:3], y.layout.shape[-1])))


@functools.cache
def repeated_heads() -> list[Rule]:
    match = "attention(q, k, v, mask, scale=scale, causal=causal)"
    return [rule(match, _grouped_attention), rule(match, _broadcast_attention)]


@functools.cache
def gated_layers() -> list[Rule]:
    """Their decompositions are the ops that they replace, so every device gets them."""
    packing = ", ".join(f"{key}={key}" for key in _PACKING.split())
    packed = {name: f"{name}, {name}_scales, {name}_zeros" for name in ("gate", "up", "down")}
    matrices = ", ".join(packed.values())
    kinds = {
        "gated_feed_forward(x, gate, up, down, activation={!r})": {
            name: f"matmul({{}}, {name})" for name in packed
        },
        f"gated_feed_forward_nbits(x, {matrices}, activation={{!r}}, {packing})": {
            name: f"linear_nbits({{}}, {operands}, {packing})" for name, operands in packed.items()
        },
    }
    gates = [(name, f"{name}(g)") for name in ops.GATES] + [("silu", "multiply(g, sigmoid(g))")]
    rules = []
    for fused, products in kinds.items():
        gate, up = (products[name].format("x") for name in ("gate", "up"))
        for activation, activated in gates:
            match = f"g = {gate}; " + products["down"].format(f"multiply({activated}, {up})")
            rules.append(rule(match, fused.format(activation), takes=on_the_device))
    names, how = matrices.replace(",", ""), f"activation {_PACKING}"
    return [
        *rules,
        with_residual("gated_feed_forward", "x gate up down", "activation", on_the_device),
        with_residual("gated_feed_forward_nbits", f"x {names}", how, on_the_device),
        with_residual("linear_nbits", "x weight scales zeros bias", _PACKING),
    ]
