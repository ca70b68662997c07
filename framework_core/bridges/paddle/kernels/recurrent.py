"""The kernel behind SimpleRNN, GRU and LSTM."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import framework_core as fc
from device_sdk.host import CaptureError, dtypes
from device_sdk.host.interception import current_tracer
from framework_core import random
from framework_core.bridges.paddle.kernels.common import KeyedGenerator
from framework_core.bridges.paddle.kernels.table import Group, lowers
from framework_core.core.tensor import Tensor, op
from framework_core.lowering import recurrent
from framework_core.lowering.basics import cast
from framework_core.lowering.checks import require
from framework_core.lowering.random import rescaled
from framework_core.lowering.recurrent import Cell, Sequences, State

_HOW = "p is_bidirectional inputs hidden layers mode seed is_test"
#: Each mode's step, slopes and activations.
_MODES: dict[str, tuple[Any, Any, Any]] = {
    "LSTM": (Cell.lstm, recurrent.lstm_slopes, (op.sigmoid, op.tanh, op.tanh)),
    "GRU": (Cell.gru, recurrent.gru_slopes, (op.sigmoid, op.tanh)),
    "RNN_TANH": (Cell.rnn, recurrent.rnn_slopes, (op.tanh,)),
    "RNN_RELU": (Cell.rnn, recurrent.rnn_slopes, (op.relu,)),
}


class _Pass(NamedTuple):
    """One layer in one direction."""

    x: Tensor
    projected: Tensor
    cell: Cell
    sequences: Sequences
    history: dict[int, State]
    last: State


def _drops(how: Group) -> bool:
    return bool(how.p and not how.is_test and how.layers > 1)


def _dropped(x: Tensor, mask: Tensor, how: Group) -> Tensor:
    return op.where(cast(mask, dtypes.bool_), rescaled(x, how.p), 0.0)


def _forward(
    x: Tensor, first: Sequence[Tensor], weights: Sequence[Tensor], masks: Any, how: Group
) -> tuple[Tensor, list[_Pass]]:
    """`weights` has each pass's two matrices, and then each pass's two biases."""
    if current_tracer() and len(x) > recurrent.MAX_UNROLLED:
        raise CaptureError("the sequences are too long for a graph")
    step, _, activations = _MODES[how.mode]
    directions, passes = 1 + how.is_bidirectional, list[_Pass]()
    count = how.layers * directions
    require(len(weights) == 4 * count, f"rnn: it needs {4 * count} weights and biases")
    for state in first:
        shape = (count, x.shape[1], how.hidden)
        require(state.shape == shape, f"rnn: an initial state must have the shape {list(shape)}")
    for layer in range(how.layers):
        x, outputs = _dropped(x, masks[layer - 1], how) if layer and _drops(how) else x, []
        for i in range(layer * directions, (layer + 1) * directions):
            (w, r), (b, recurrent_b) = (weights[2 * k : 2 * k + 2] for k in (i, count + i))
            cell, history = Cell(op.copy(r.T), recurrent_b, activations), dict[int, State]()
            projected, sequences = op.linear(x, w.T, b), Sequences(how.lengths, i % directions == 1)
            y, *last = recurrent.unrolled(
                functools.partial(step, cell), projected, [s[i] for s in first], sequences, history
            )
            outputs.append(y)
            passes.append(_Pass(x, projected, cell, sequences, history, last))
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
    y, passes = _forward(x, first, weights, masks, how)
    dropout_state = fc.zeros((0,), dtype=fc.uint8, device=x.device)
    return y, dropout_state, _stacked([each.last for each in passes]), masks


@lowers("rnn_grad", grouped=f"lengths y dropout_state masks g g_last {_HOW}", wide=True)
def _rnn_grad(x: Tensor, first: Sequence[Tensor], weights: Sequence[Tensor], how: Group) -> Any:
    """It runs the layers again, so that the forward kernel need keep nothing."""
    if not x.size:
        return fc.zeros_like(x), list(how.g_last), [fc.zeros_like(w) for w in weights]
    _, passes = _forward(x, first, weights, how.masks, how)
    g, directions, count = how.g, 1 + how.is_bidirectional, len(passes)
    of_weights: list[Any] = [None] * len(weights)
    of_first: list[State] = [[] for _ in passes]
    for layer in reversed(range(how.layers)):
        shares = []
        for i, part in enumerate(recurrent.parts(g, directions), layer * directions):
            run = passes[i]
            before = _stacked([run.history[time] for time in range(len(x))])
            slopes = _MODES[how.mode][1](run.cell, run.projected, *before)
            of_inputs, of_product, of_first[i] = recurrent.unrolled_grad(
                run.cell, slopes, part, [each[i] for each in how.g_last], run.sequences
            )
            for k, pair in enumerate(((of_inputs, run.x), (of_product, before[0])), 2 * i):
                of_weights[k], of_weights[2 * count + k] = recurrent.weight_grads(*pair)
            shares.append(of_inputs @ weights[2 * i])
        g = shares[0] + shares[1] if directions == 2 else shares[0]
        g = _dropped(g, how.masks[layer - 1], how) if layer and _drops(how) else g
    return g, _stacked(of_first), of_weights
