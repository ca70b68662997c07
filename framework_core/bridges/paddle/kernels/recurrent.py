"""The kernel behind SimpleRNN, GRU and LSTM."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import framework_core as fc
from device_sdk.host import CaptureError, dtypes
from device_sdk.host.interception import current_tracer
from framework_core import random
from framework_core.bridges.paddle.kernels.common import KeyedGenerator
from framework_core.bridges.paddle.kernels.table import Group, lowers
from framework_core.bridges.recurrent import Layer, Weights
from framework_core.core.tensor import Tensor, op
from framework_core.lowering.basics import cast, iota
from framework_core.lowering.checks import require
from framework_core.lowering.random import rescaled
from framework_core.lowering.recurrent import MAX_UNROLLED, State, parts

_HOW = "p is_bidirectional inputs hidden layers mode seed is_test"


class _Pass(NamedTuple):
    """One layer in one direction."""

    layer: Layer
    x: Tensor
    history: State
    last: State


def _drops(how: Group) -> bool:
    return bool(how.p and not how.is_test and how.layers > 1)


def _dropped(x: Tensor, mask: Tensor, how: Group) -> Tensor:
    return op.where(cast(mask, dtypes.bool_), rescaled(x, how.p), 0.0)


def _forward(
    x: Tensor,
    first: Sequence[Tensor],
    weights: Sequence[Tensor],
    masks: Any,
    how: Group,
    *,
    keeps: bool,
) -> tuple[Tensor, list[_Pass]]:
    """`weights` has each pass's two matrices, and then each pass's two biases."""
    if current_tracer() and len(x) > MAX_UNROLLED:
        raise CaptureError("the sequences are too long for a graph")
    directions, passes = 1 + how.is_bidirectional, list[_Pass]()
    count = how.layers * directions
    require(len(weights) == 4 * count, f"rnn: it needs {4 * count} weights and biases")
    for state in first:
        shape = (count, x.shape[1], how.hidden)
        require(state.shape == shape, f"rnn: an initial state must have the shape {list(shape)}")
    running = None if how.lengths is None else (iota(len(x), x)[:, None] < how.lengths)[..., None]
    for layer in range(how.layers):
        x, outputs = _dropped(x, masks[layer - 1], how) if layer and _drops(how) else x, []
        for i in range(layer * directions, (layer + 1) * directions):
            own = Weights(*(w for k in (i, count + i) for w in weights[2 * k : 2 * k + 2]))
            run = Layer(how.mode.lower(), own, running, i % directions == 1)
            y, last, history = run.forward(x, [s[i] for s in first], keeps=keeps)
            outputs.append(y)
            passes.append(_Pass(run, x, history, last))
        x = fc.concat(outputs, axis=-1) if directions == 2 else outputs[0]
    return x, passes


def _stacked(states: Sequence[State]) -> State:
    return [fc.stack(each) for each in zip(*states, strict=True)]


@lowers("rnn", grouped=f"lengths {_HOW}", wide=True)
def _rnn(
    x: Tensor, first: Sequence[Tensor], weights: Sequence[Tensor], how: Group, *, key: int
) -> Any:
    """Its last output, which only the gradient reads, holds the masks of dropout."""
    masks = fc.zeros((1,), dtype=x.dtype, device=x.device)
    if _drops(how):
        shape = (how.layers - 1, *x.shape[:2], how.hidden * (1 + how.is_bidirectional))
        generator = KeyedGenerator(how.seed or key)
        kept = random.bernoulli(shape, 1 - how.p, device=x.device, generator=generator)
        masks = cast(kept, x.dtype)
    y, passes = _forward(x, first, weights, masks, how, keeps=False)
    dropout_state = fc.zeros((0,), dtype=fc.uint8, device=x.device)
    return y, dropout_state, _stacked([each.last for each in passes]), masks


@lowers("rnn_grad", grouped=f"lengths y dropout_state masks g g_last {_HOW}", wide=True)
def _rnn_grad(x: Tensor, first: Sequence[Tensor], weights: Sequence[Tensor], how: Group) -> Any:
    """It runs the layers again, so that the forward kernel need keep nothing."""
    if not x.size:
        return fc.zeros_like(x), list(how.g_last), [fc.zeros_like(w) for w in weights]
    _, passes = _forward(x, first, weights, how.masks, how, keeps=True)
    g, directions, count = how.g, 1 + how.is_bidirectional, len(passes)
    of_weights: list[Any] = [None] * len(weights)
    of_first: list[State] = [[] for _ in passes]
    for layer in reversed(range(how.layers)):
        shares: list[Any] = []
        for i, part in enumerate(parts(g, directions), layer * directions):
            run, g_last = passes[i], [each[i] for each in how.g_last]
            share, of_first[i], own = run.layer.backward(run.x, run.history, part, g_last)
            of_weights[2 * i : 2 * i + 2] = own[:2]
            of_weights[2 * (count + i) : 2 * (count + i) + 2] = own[2:4]
            shares.append(share)
        g = shares[0] + shares[1] if directions == 2 else shares[0]
        g = _dropped(g, how.masks[layer - 1], how) if layer and _drops(how) else g
    return g, _stacked(of_first), of_weights
