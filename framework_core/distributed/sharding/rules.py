"""The sharding rules: for each op, which axes of its operands and its result go together.

Axes with one label are split alike, and each rank then runs the op on its parts. An axis labelled
None is never split. Splitting a label that the result lacks leaves a term of a sum on each rank.
An op that is not in the table runs on whole operands.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from device_sdk.host import views
from device_sdk.ops import elementwise, special

Axes: TypeAlias = Sequence[int | str | None]


class Labels(NamedTuple):
    """An operand's labels end at its last axis, as in broadcasting; further ones are ignored."""

    operands: Sequence[Axes]
    result: Axes
    added: Sequence[int] = ()  # operands that are added to a split sum, so by one rank only
    linear: Sequence[int] = ()  # if all these operands are terms of sums, so is the result


#: From the ranks of the operands and of the result, and the call's keywords.
Rule: TypeAlias = Callable[..., Labels]


def _each(*linear: int) -> Rule:
    return lambda ranks, rank, **_: Labels([range(rank)] * len(ranks), range(rank), (), linear)


def _but(rank: int, axis: int, label: str | None = None) -> Axes:
    return [label if a == axis % rank else a for a in range(rank)]


def _along(ranks: Sequence[int], rank: int, axis: int = -1, **_: Any) -> Labels:
    """The op needs all of one axis."""
    return Labels([_but(rank, axis)] * len(ranks), _but(rank, axis))


def _reduction(*linear: int) -> Rule:
    def rule(ranks: Sequence[int], rank: int, axes: Any = None, keepdims: bool = False) -> Labels:
        over, given = views.normalize_axes(axes, ranks[0]), range(ranks[0])
        result = [None if a in over else a for a in given if keepdims or a not in over]
        return Labels([given], result, (), linear)

    return rule


def _position(ranks: Sequence[int], rank: int, axis: int = -1, keepdims: bool = False) -> Labels:
    given = _but(ranks[0], axis)
    return Labels([given], [a for a in given if keepdims or a is not None])


def _gather(ranks: Sequence[int], rank: int, axis: int = -1) -> Labels:
    return Labels([_but(rank, axis), range(rank)], range(rank))


def _scatter_add(ranks: Sequence[int], rank: int, axis: int = -1) -> Labels:
    updates = _but(rank, axis, "updates")
    return Labels([_but(rank, axis), updates, updates], _but(rank, axis), [0])


def _take(ranks: Sequence[int], rank: int, axis: int = 0) -> Labels:
    axis %= ranks[0]
    picks = [f"index {a}" for a in range(ranks[1])]
    return Labels([range(ranks[0]), picks], [*range(axis), *picks, *range(axis + 1, ranks[0])])


def _matmul(ranks: Sequence[int], rank: int) -> Labels:
    rows, columns = ["m"] * (ranks[0] > 1), ["n"] * (ranks[1] > 1)
    batch = range(rank - len(rows + columns))
    return Labels([[*batch, *rows, "k"], [*batch, "k", *columns]], [*batch, *rows, *columns])


def _linear(ranks: Sequence[int], rank: int, activation: str = "none") -> Labels:
    rows, k = range(rank - 1), "k" if activation == "none" else None
    return Labels([[*rows, k], [k, "n"], "n", [*rows, "n"]], [*rows, "n"], [2, 3])


def _feed_forward(ranks: Sequence[int], rank: int, **_: Any) -> Labels:
    x, y = ([*range(rank - 1), last] for last in (None, "n"))
    return Labels([x, [None, "h"], "h", "hn", "n", y], y, [4, 5])


def _attention(ranks: Sequence[int], rank: int, causal: bool = False, **_: Any) -> Labels:
    batch, q = range(rank - 2), None if causal else "q"
    queries, result = [*batch, q, None], [*batch, q, "e"]
    return Labels([queries, [*batch, None, None], [*batch, None, "e"], queries, result], result)


def _fixed(*operands: str, result: str, added: Sequence[int] = ()) -> Rule:
    """A letter for each axis, and "." for None. With groups, channels and filters stay whole."""

    def rule(ranks: Sequence[int], rank: int, groups: int = 1, **_: Any) -> Labels:
        whole = "." if groups == 1 else ".cf"
        *given, made = ([None if a in whole else a for a in axes] for axes in (*operands, result))
        return Labels(given, made, added)

    return rule


def _batch_norm(ranks: Sequence[int], rank: int, **_: Any) -> Labels:
    return Labels([range(rank), *[[1]] * 4], range(rank))


def _scaled(ranks: Sequence[int], rank: int, axis: int = 0) -> Labels:
    channel = [axis % rank] if rank else []
    return Labels([range(rank), channel, channel], range(rank))


def _integer_matmul(ranks: Sequence[int], rank: int) -> Labels:
    product = _matmul(ranks, rank)
    return Labels([*product.operands, [None], ["n" if ranks[1] > 1 else None]], product.result)


def _quantized_linear(ranks: Sequence[int], rank: int, **_: Any) -> Labels:
    x, y = ([*range(rank - 1), last] for last in (None, "n"))
    one = [None]
    return Labels([x, [None, "n"], one, "n", one, "n", "n", y, one, one], y)


#: For each reduction, the one that combines the results of the ranks.
REDUCTIONS = {name: name for name in ("sum", "prod", "max", "min", "any", "all")} | {"mean": "sum"}

RULES: dict[str, Rule] = {
    **{op.name: _each() for op in (*elementwise.OPS, *special.OPS)},
    "cast": _each(),
    "copy": _each(0),
    "negative": _each(0),
    "add": _each(0, 1),
    "subtract": _each(0, 1),
    **dict.fromkeys(REDUCTIONS, _reduction()),
    **dict.fromkeys(("sum", "mean"), _reduction(0)),
    **dict.fromkeys(("argmax", "argmin"), _position),
    **dict.fromkeys(("cumsum", "sort", "argsort", "scatter"), _along),
    **dict.fromkeys(("softmax", "log_softmax", "layer_norm"), _along),
    "gather": _gather,
    "scatter_add": _scatter_add,
    "take": _take,
    "matmul": _matmul,
    "linear": _linear,
    "feed_forward": _feed_forward,
    "attention": _attention,
    "batch_norm": _batch_norm,
    "cross_entropy": _fixed("n.", "n", result="n"),
    "conv2d": _fixed("nc..", "fc..", "f", result="nf..", added=[2]),
    "fused_conv2d": _fixed("n...", "f...", "f", "nf..", result="nf.."),
    "conv2d_input_grad": _fixed("nf..", "fc..", result="nc.."),
    "conv2d_weight_grad": _fixed("nc..", "nf..", result="fc.."),
    **dict.fromkeys(("quantize", "dequantize"), _scaled),
    "integer_matmul": _integer_matmul,
    "integer_conv2d": _fixed("nc..", "fc..", ".", "f", result="nf.."),
    "quantized_linear": _quantized_linear,
    "quantized_conv2d": _fixed("n...", "f...", *".f.ff", "nf..", *"..", result="nf.."),
    **dict.fromkeys(
        ("max_pool2d", "max_pool2d_grad", "avg_pool2d", "avg_pool2d_grad"),
        _fixed("nc..", "nc..", result="nc.."),
    ),
}
