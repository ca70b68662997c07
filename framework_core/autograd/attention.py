"""Attention's gradient rule, and attention with dropout as one recorded step."""

from collections.abc import Callable, Sequence
from typing import Any

from device_sdk.host.interception import EVERY_OP, RECORDING, intercepting
from framework_core.core.formula import Rule, as_one_step, reshaped
from framework_core.core.tensor import Tensor
from framework_core.lowering.attention import Attention, Dropout, Generator
from framework_core.lowering.basics import cast

#: Up to this many weights a head, it is faster to keep them than to draw their dropout again.
_KEPT_WEIGHTS = 512 * 512


def _rule(dropout: Callable[..., Dropout | None]) -> Rule:
    return Rule(
        lambda gradients: gradients[0],
        lambda gradients: gradients[1],
        lambda gradients: gradients[2],
        lambda gradients, mask: reshaped(gradients[3], mask.shape),
        lambda g: g,
        gradients=lambda g, call, wanted, dropout: call.gradients(g, wanted, dropout),
        call=lambda query, key, value, mask, scale, causal: Attention(
            query, key, value, mask, scale=scale, causal=causal
        ),
        dropout=dropout,
    )


RULE = _rule(lambda: None)
_RULE_WITH_DROPOUT = _rule(lambda probability, seed, counter: Dropout(probability, seed, counter))


def attention_with_dropout(
    inputs: Sequence[Any], causal: bool, probability: float, generator: Generator
) -> Tensor:
    """A long call is recorded as one step, which saves its operands and the generator's state."""
    query, key, value, mask = inputs
    is_short = query.shape[-2] * key.shape[-2] <= _KEPT_WEIGHTS
    with intercepting(EVERY_OP if is_short else RECORDING | EVERY_OP, 0):
        call = Attention(query, key, value, mask, scale=None, causal=causal, whole=is_short)
        dropout = call.draw(probability, generator)
        result = cast(call.with_dropout(dropout), value.dtype)
    if is_short:
        return result
    operands = {"query": query, "key": key, "value": value, "mask": mask}
    operands |= {"seed": dropout.key, "counter": dropout.counter}
    values = {"scale": None, "causal": causal, "probability": probability}
    return as_one_step("attention", _RULE_WITH_DROPOUT, result, operands, **values)
