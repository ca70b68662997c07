"""The host's own rules, by pass."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

from device_sdk.host import Device, Layout, dtypes, ops, patterns, views
from device_sdk.host.backends import Backend
from device_sdk.host.symbolic import same
from framework_core.graph.ir import Operation, Value
from framework_core.graph.passes.matching import number_of, qualified
from framework_core.graph.passes.rewriting import Emitter, Rule, Takes, always, natively, rule

ACTIVATIONS = [name for name in ops.ACTIVATIONS if name != "none"]
_WINDOW_KEYS = ("stride", "padding", "dilation", "groups")
#: A convolution's attributes in a pattern, each bound to its own name.
WINDOW = ", ".join(f"{key}={key}" for key in _WINDOW_KEYS)
_WIDE = (dtypes.float32, dtypes.float64)


def is_tensor(x: Any, rank: int | None = None) -> bool:
    return isinstance(x, Value) and isinstance(x.type, Layout) and rank in (None, len(x.type.shape))


def are_constant(*operands: Any) -> bool:
    return all(x is None or (is_tensor(x) and x.data is not None) for x in operands)


def factor_of(x: Any) -> float | None:
    """A constant by which one can scale earlier or later, with no more than rounding to show."""
    number = number_of(x)
    return float(number) if isinstance(number, int | float) and 1e-6 <= abs(number) <= 1e6 else None


def on_the_device(device: Device, op: Operation, route: str) -> bool:
    return route != "host"


def _recognizable(device: Device, op: Operation, route: str) -> bool:
    """The device runs it, or has a pattern that it may become part of."""
    terms = patterns.walk(*(pattern.match for pattern in Backend.of(device).patterns()))
    named = (qualified(x.op) for x in terms if isinstance(x, patterns.Apply))
    return route != "host" or op.name in named


@functools.cache
def identities() -> list[Rule]:
    by_one = ("multiply(x, 1)", "divide(x, 1)")
    return [
        *(rule(match, "x", takes=always, when=_is_exact) for match in by_one),
        rule("copy(x)", "x", takes=always),
        rule("cast(x, dtype=dtype)", "x", takes=always),
        rule("pow(x, 2)", "multiply(x, x)", takes=on_the_device, when=_is_exact),
    ]


def _is_exact(x: Any) -> bool:
    """Complex products of infinities make NaN."""
    return is_tensor(x) and x.layout.dtype not in dtypes.COMPLEX


def _halved(x: str, gate: str) -> Iterator[str]:
    """The ways to write x * 0.5 * (gate + 1)."""
    gate = f"add({gate}, 1)"
    yield f"multiply(multiply({x}, {gate}), 0.5)"
    yield f"divide(multiply({x}, {gate}), 2)"
    yield f"multiply(multiply({x}, 0.5), {gate})"
    yield f"multiply({x}, multiply({gate}, 0.5))"


@functools.cache
def recognitions() -> list[Rule]:
    root, scale = math.sqrt(2), math.sqrt(2 / math.pi)
    erfs = (f"erf(divide(x, {root}))", f"erf(multiply(x, {1 / root}))")
    cubes = (
        "multiply(pow(x, 3), 0.044715)",
        "multiply(multiply(multiply(x, x), x), 0.044715)",
        "multiply(multiply(multiply(x, 0.044715), x), x)",
    )
    tanhs = [f"tanh(multiply(add(x, {cube}), {scale}))" for cube in cubes]
    tanhs.append(
        f"tanh(multiply(multiply(x, {scale}), add(multiply(multiply(x, x), 0.044715), 1)))"
    )
    forms = [(m, "gelu(x)") for gate in erfs for m in _halved("x", gate)]
    forms += [(m, "gelu_tanh(x)") for gate in tanhs for m in _halved("x", gate)]

    centred = "c = subtract(x, mean(x, axes=-1, keepdims=True)); "
    variance = "add(mean(multiply(c, c), axes=-1, keepdims=True), e)"
    forms += [
        (f"{centred}divide(c, sqrt({variance}))", "layer_norm(x, epsilon=e)"),
        (f"{centred}multiply(c, rsqrt({variance}))", "layer_norm(x, epsilon=e)"),
        (f"{centred}multiply(c, divide(1, sqrt({variance})))", "layer_norm(x, epsilon=e)"),
        ("multiply(layer_norm(x, epsilon=e), w)", "layer_norm(x, w, epsilon=e)"),
        ("add(layer_norm(x, w, epsilon=e), b)", "layer_norm(x, w, b, epsilon=e)"),
    ]
    return [rule(match, new, takes=_recognizable) for match, new in forms]


def _normalized_convolution(
    o: Emitter, x: Value, w: Value, b: Any, e: float, **names: Any
) -> Value | None:
    mean, variance, gain, shift = (names[key] for key in ("mean", "variance", "gain", "shift"))
    if not are_constant(w, b, mean, variance, gain, shift) or w.layout.dtype not in _WIDE:
        return None
    scale = o.divide(1.0 if gain is None else gain, o.sqrt(o.add(variance, e)))
    bias = o.multiply(o.subtract(0.0 if b is None else b, mean), scale)
    by_filter = o.graph.view(scale, Layout(w.layout.dtype, (*scale.layout.shape, 1, 1, 1)))
    w, window = o.multiply(w, by_filter), {key: names[key] for key in _WINDOW_KEYS}
    return o.conv2d(x, w, bias if shift is None else o.add(bias, shift), **window)


@functools.cache
def convolutions() -> list[Rule]:
    match = f"batch_norm(conv2d(x, w, b, {WINDOW}), mean, variance, gain, shift, epsilon=e)"
    return [rule(match, _normalized_convolution, takes=on_the_device)]


def _attention(
    o: Emitter, q: Any, kt: Any, v: Any, mask: Any = None, **scales: Any
) -> Value | None:
    factors = {name: factor_of(x) for name, x in scales.items()}
    if None in factors.values() or not is_tensor(kt) or (rank := len(kt.layout.shape)) < 2:
        return None
    scale = math.prod(1 / x if name == "over" else x for name, x in factors.items() if x)
    key = o.graph.view(kt, views.permute(kt.layout, (*range(rank - 2), -1, -2)))
    return o.attention(q, key, v, mask, scale=float(scale))


def with_residual(op: str, operands: str, attributes: str = "", takes: Takes = natively) -> Rule:
    """An add after `op`. The residual gets the result's shape, which any kernel can walk."""
    named = [f"{key}={key}" for key in attributes.split()]
    inner = ", ".join([*operands.split(), *named])

    def build(o: Emitter, residual: Any, **names: Any) -> Value | None:
        if not is_tensor(residual):
            return None
        given = [names[name] for name in operands.split()]
        keywords = {key: names[key] for key in attributes.split()}
        shape = o(op, *given, **keywords).layout.shape
        spread = o.graph.view(residual, views.broadcast_to(residual.layout, shape))
        return o(op, *given, spread, **keywords)

    return rule(f"add({op}({inner}), residual)", build, takes=takes)


@functools.cache
def attentions() -> list[Rule]:
    rules = []
    for q, kt in itertools.product(("multiply(q, early)", "q"), ("multiply(kt, late)", "kt")):
        product = f"matmul({q}, {kt})"
        for scores in (f"multiply({product}, times)", f"divide({product}, over)", product):
            for logits in (f"add({scores}, mask)", scores):
                rules.append(rule(f"matmul(softmax({logits}, axis=-1), v)", _attention))
    return [*rules, with_residual("attention", "q k v mask", "scale causal")]


def _biased(o: Emitter, x: Any, w: Any, b: Any) -> Value | None:
    """A bias varies along the last axis alone, whatever its rank."""
    if not is_tensor(b) or not b.layout.shape or not same(b.layout.size, b.layout.shape[-1]):
        return None
    flat = views.reshape(b.layout, (b.layout.size,))
    return flat and o.linear(x, w, o.graph.view(b, flat))


@functools.cache
def linears() -> list[Rule]:
    rules = [rule("add(matmul(x, w), b)", _biased)]
    for name in ACTIVATIONS:
        rules.append(rule(f"{name}(matmul(x, w))", f"linear(x, w, activation={name!r})"))
        rules.append(rule(f"{name}(linear(x, w, b))", f"linear(x, w, b, activation={name!r})"))
    rules.append(with_residual("linear", "x w b", "activation"))
    return [*rules, rule("add(matmul(x, w), residual)", "linear(x, w, None, residual)")]


def _scaled(o: Emitter, x: Any, w: Any, b: Any = None, **scale: Any) -> Value | None:
    ((name, given),) = scale.items()
    factor = factor_of(given)
    if factor is None or not are_constant(w, b) or w.layout.dtype not in _WIDE:
        return None
    scaling = o.divide if name == "over" else o.multiply
    if b is None:
        return o.matmul(x, scaling(w, factor))
    return o.linear(x, scaling(w, factor), b if name == "before" else scaling(b, factor))


@functools.cache
def scales() -> list[Rule]:
    forms = (
        "multiply({}(x, w{}), times)",
        "divide({}(x, w{}), over)",
        "{}(multiply(x, before), w{})",
    )
    products = (("matmul", ""), ("linear", ", b"))
    return [rule(f.format(*p), _scaled, takes=on_the_device) for f in forms for p in products]


@functools.cache
def convolution_layers() -> list[Rule]:
    forms = [(f"add(conv2d(x, w, b, {WINDOW}), r)", f"fused_conv2d(x, w, b, r, {WINDOW})")]
    for name in ACTIVATIONS:
        last = f"{WINDOW}, activation={name!r}"
        forms += [
            (f"{name}(conv2d(x, w, b, {WINDOW}))", f"fused_conv2d(x, w, b, {last})"),
            (f"{name}(fused_conv2d(x, w, b, r, {WINDOW}))", f"fused_conv2d(x, w, b, r, {last})"),
        ]
    return [rule(*form, when=lambda r=None, **_: r is None or is_tensor(r)) for form in forms]


@functools.cache
def feed_forwards() -> list[Rule]:
    hidden = "linear(x, w1, b1, activation=a)"
    forms = (
        (f"linear({hidden}, w2, b2, r)", "feed_forward(x, w1, b1, w2, b2, r, activation=a)"),
        (f"matmul({hidden}, w2)", "feed_forward(x, w1, b1, w2, activation=a)"),
    )
    rules = [rule(match, new, when=lambda a, **_: a != "none") for match, new in forms]
    return [*rules, with_residual("feed_forward", "x w1 b1 w2 b2", "activation")]
