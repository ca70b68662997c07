"""Gradient rules, written in catalogue ops. `core.formula` explains the notation.

A composite needs no rule: it has one only where that is faster or more exact than going back
through its decomposition, or saves less. Where a function has a kink, the choice is PyTorch's:
ties share the gradient evenly.
"""

import functools
import math
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

from device_sdk.host import Array, Shape, views
from device_sdk.host.ops import CATALOGUE
from device_sdk.host.views import with_extent
from framework_core.array_api.long_products import product_gradient
from framework_core.array_api.manipulation import broadcast_to
from framework_core.autograd import composite, layer_rules
from framework_core.core.formula import Rule, reshaped, unrecorded, zeros
from framework_core.core.tensor import Tensor
from framework_core.core.tensor import ops as o
from framework_core.lowering.basics import cast
from framework_core.lowering.indexing import take_grad


def _like(x: Any, g: Tensor) -> Any:
    """An operand, which may be a scalar, as a tensor of the gradient's dtype."""
    if not isinstance(x, Tensor):
        return o.copy(x, dtype=g.dtype, device=g.device)
    return cast(x, g.dtype)


def _pow_base(g: Tensor, a: Tensor, b: Any) -> Any:
    if isinstance(b, Tensor):
        b = _like(b, g)
        return o.where(b == 0, 0.0, g * b * a ** (b - 1))
    return zeros(g.shape, g) if b == 0 else g * b * (a if b == 2 else a ** (b - 1))


def _pow_exponent(g: Tensor, a: Any, b: Tensor, out: Tensor) -> Any:
    a = _like(a, g)
    return o.where((a == 0) & (b >= 0), 0.0, g * out * o.log(a))


def _choice(loses: Callable[..., Any]) -> Rule:
    def share(g: Tensor, a: Any, b: Any) -> Any:
        return o.where(loses(a, b), 0.0, o.where(a == b, g * 0.5, g))

    return Rule(share, lambda g, a, b: share(g, b, a))


def _share(g: Tensor, part: Any, whole: Tensor) -> Any:
    """g * part / whole, which is 0 where the whole is."""
    return o.where(whole == 0, 0.0, g * (part / whole))


def _reduced_axes(layouts: Any, axes: Any) -> Shape:
    return views.normalize_axes(axes, len(layouts[0].shape))


def _kept(x: Tensor, layouts: Any, over: Shape) -> Tensor:
    return reshaped(x, tuple(1 if a in over else n for a, n in enumerate(layouts[0].shape)))


def _reduction(partial: Callable[..., Any], *, wide: bool = False) -> Rule:
    """`over` is the reduced axes, and `each` is the gradient with those axes kept."""
    return Rule(
        partial,
        wide=wide,
        over=_reduced_axes,
        each=lambda g, layouts, over: _kept(g, layouts, over),
    )


def _mean(each: Tensor, layouts: Any, over: Shape) -> Tensor:
    shape = layouts[0].shape
    return broadcast_to(each * (1 / max(math.prod(shape[axis] for axis in over), 1)), shape)


def _extreme(each: Tensor, x: Tensor, out: Tensor, layouts: Any, over: Shape) -> Any:
    wins = (x == _kept(out, layouts, over)) | o.isnan(x)
    count = o.sum(o.cast(wins, dtype=each.dtype), axes=over, keepdims=True)
    return o.where(wins, each / count, 0.0)


def _cumsum(g: Tensor, axis: int) -> Any:
    backwards = (*[slice(None)] * (axis % g.ndim), slice(None, None, -1))
    return o.cumsum(g[backwards], axis=axis)[backwards]


def _gather(g: Tensor, indices: Tensor, axis: int, layouts: Any) -> Any:
    shape = with_extent(g.shape, axis % g.ndim, layouts[0].shape[axis])
    return o.scatter_add(zeros(shape, g), indices, g, axis=axis)


def _take(g: Tensor, indices: Tensor, axis: int, layouts: Any) -> Tensor:
    return take_grad(g, indices, layouts[0].shape, axis)


def _scattered(g: Tensor, indices: Tensor, updates: Tensor, out: Tensor, axis: int) -> Any:
    """Any of several updates to one place may have won, so the result is asked which did."""
    updates = _like(updates, out)
    won = (o.gather(out, indices, axis=axis) == updates) | o.isnan(updates)
    ones = o.cast(won, dtype=g.dtype)
    winners = o.scatter_add(zeros(g.shape, g), indices, ones, axis=axis)
    return o.where(won, o.gather(g / winners, indices, axis=axis), 0.0)


def _same(g: Tensor) -> Tensor:
    return g


RULES: dict[str, Rule | Callable[[Mapping[str, Any]], Rule]] = {
    "copy": Rule(_same),
    "cast": Rule(_same),
    "negative": Rule(lambda g: -g),
    "abs": Rule(lambda g, x: g * o.sign(x)),
    "exp": Rule(lambda g, out: g * out),
    "expm1": Rule(lambda g, x: g * o.exp(x), wide=True),
    "log": Rule(lambda g, x: g / x),
    "log1p": Rule(lambda g, x: g / (x + 1)),
    "log2": Rule(lambda g, x: g / x * (1 / math.log(2)), wide=True),
    "log10": Rule(lambda g, x: g / x * (1 / math.log(10)), wide=True),
    "sqrt": Rule(lambda g, out: g / (out * 2)),
    "rsqrt": Rule(lambda g, out: g * (out * out * out) * -0.5, wide=True),
    "sin": Rule(lambda g, x: g * o.cos(x)),
    "cos": Rule(lambda g, x: -g * o.sin(x)),
    "tan": Rule(lambda g, out: g * (out * out + 1), wide=True),
    "asin": Rule(lambda g, x: g * o.rsqrt((1 - x) * (1 + x)), wide=True),
    "acos": Rule(lambda g, x: -g * o.rsqrt((1 - x) * (1 + x)), wide=True),
    "atan": Rule(lambda g, x: g / (x * x + 1), wide=True),
    "sinh": Rule(lambda g, x: g * o.cosh(x)),
    "cosh": Rule(lambda g, x: g * o.sinh(x)),
    "tanh": Rule(lambda g, out: g * (1 - out * out), wide=True),
    "asinh": Rule(lambda g, x: g / o.hypot(x, 1.0)),
    "acosh": Rule(lambda g, x: g / (o.sqrt(x - 1) * o.sqrt(x + 1)), wide=True),
    "atanh": Rule(lambda g, x: g / ((1 - x) * (1 + x)), wide=True),
    "erf": Rule(lambda g, x: g * o.exp(-x * x) * (2 / math.sqrt(math.pi)), wide=True),
    "add": Rule(_same, _same),
    "subtract": Rule(_same, lambda g: -g),
    "multiply": Rule(lambda g, b: g * b, lambda g, a: g * a),
    "divide": Rule(lambda g, b: g / b, lambda g, a, b: -g * (a / b / b), wide=True),
    "remainder": Rule(_same, lambda g, a, b: -g * (a // b)),
    "pow": Rule(_pow_base, _pow_exponent, wide=True),
    "maximum": _choice(o.less),
    "minimum": _choice(o.greater),
    "clip": Rule(
        lambda g, x, low, high: o.where((low <= x) & (x <= high), g, 0.0),
        lambda g, x, low, high: o.where((x < low) & (low <= high), g, 0.0),
        lambda g, x, low, high: o.where((x > high) | (low > high), g, 0.0),
    ),
    "where": Rule(
        None,
        lambda g, condition: o.where(condition, g, 0.0),
        lambda g, condition: o.where(condition, 0.0, g),
    ),
    "atan2": Rule(
        lambda g, x, r: _share(g, x / r, r),
        lambda g, y, r: _share(-g, y / r, r),
        r=lambda x, y: o.hypot(x, y),
        wide=True,
    ),
    "hypot": Rule(lambda g, a, out: _share(g, a, out), lambda g, b, out: _share(g, b, out)),
    "logaddexp": Rule(
        lambda g, gap: g * o.sigmoid(gap),
        lambda g, gap: g * o.sigmoid(-gap),
        gap=lambda a, b: o.where(a == b, 0.0, a - b),
        wide=True,
    ),
    "nextafter": Rule(_same, None),
    "sum": _reduction(lambda each, layouts: broadcast_to(each, layouts[0].shape)),
    "mean": _reduction(_mean, wide=True),
    "prod": _reduction(lambda each, x, over: product_gradient(each, x, over), wide=True),
    "max": _reduction(_extreme, wide=True),
    "min": _reduction(_extreme, wide=True),
    "cumsum": Rule(_cumsum),
    "gather": Rule(_gather, None, wide=True),
    "take": Rule(_take, None, wide=True),
    "scatter": Rule(
        lambda g, indices, axis: o.scatter(g, indices, 0.0, axis=axis), None, _scattered
    ),
    "scatter_add": Rule(_same, None, lambda g, indices, axis: o.gather(g, indices, axis=axis)),
    "sort": Rule(lambda g, x, axis: o.scatter(g, o.argsort(x, axis=axis), g, axis=axis)),
    **layer_rules.RULES,
}


def find(name: str, keywords: Mapping[str, Any]) -> Rule:
    """An op's rule. An entry that is a function chooses one by the call's keywords."""
    entry = RULES[name]
    return entry if isinstance(entry, Rule) else entry(keywords)


@functools.cache
def _interface(name: str) -> tuple[tuple[str, ...], dict[str, Any]]:
    """An op's operand names, and the defaults of its keywords."""
    op = CATALOGUE[name]
    operands = tuple(spec.name for spec in op.inputs)
    return operands, op.keywords | dict.fromkeys(operands)


def arguments(
    name: str, operands: Sequence[Any], keywords: Mapping[str, Any], needs: Container[str]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """What formulas may read of a call: all that holds no memory, and the tensors in `needs`."""
    names, defaults = _interface(name)
    layouts = [x._layout if isinstance(x, Array) else None for x in operands]
    values = {**defaults, **keywords, "layouts": layouts}
    tensors: dict[str, Any] = {}
    for key, x in zip(names, operands, strict=False):
        if key in needs:
            (tensors if isinstance(x, Array) else values)[key] = x
    return values, tensors


def gradients(
    name: str,
    grad: Tensor,
    operands: Sequence[Any],
    keywords: Mapping[str, Any],
    result: Tensor | None,
    wanted: Sequence[int],
) -> list[Tensor]:
    """The gradients of the operands at the positions `wanted`, without any recorded graph.

    `result` may be None where `find(...).needs(wanted)` lacks "out". A gradient may share the
    memory of `grad` or of another gradient.
    """
    with unrecorded():
        if name not in RULES:
            composite.check(op := CATALOGUE[name])
            found = composite.by_decomposition(op, operands, {**keywords}, {0: grad}, wanted)
            return [
                found[i] if i in found else zeros(operands[i].shape, operands[i]) for i in wanted
            ]
        rule = find(name, keywords)
        values, tensors = arguments(name, operands, keywords, rule.needs(tuple(wanted)))
        return rule.apply({**values, **tensors, "g": grad, "out": result}, wanted)
