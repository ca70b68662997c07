"""LSTM, GRU and RNN."""

import copy

import pytest
import torch
from bridged import DEVICE, close
from torch import nn
from torch.nn.utils import rnn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import device_sdk as sdk
from framework_core.bridges import programs

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")
LAYERS = {
    "lstm": lambda: nn.LSTM(3, 4),
    "deep_lstm": lambda: nn.LSTM(3, 4, 2, bidirectional=True, batch_first=True),
    "projected_lstm": lambda: nn.LSTM(3, 4, proj_size=2, bias=False),
    "gru": lambda: nn.GRU(3, 4, bidirectional=True),
    "tanh": lambda: nn.RNN(3, 4, bias=False),
    "relu": lambda: nn.RNN(3, 4, nonlinearity="relu"),
}


@pytest.fixture(autouse=True)
def strict():
    with sdk.fallback("error"):
        yield


def agree(compute, layer, x, **bounds):
    actual = compute(copy.deepcopy(layer).to(DEVICE), x.to(DEVICE).requires_grad_())
    close(actual, compute(layer, x.requires_grad_()), **{"rtol": 1e-4, "atol": 1e-5} | bounds)


def with_gradients(results, layer, *inputs, **how):
    results = tree_leaves(results)
    loss = sum((y * torch.linspace(-1, 2, y.numel()).view(y.shape).to(y)).sum() for y in results)
    return results, torch.autograd.grad(loss, [*inputs, *layer.parameters()], **how)


def packed(layer, x):
    lengths = [2, 6, 1, 6, 3, 5]
    y, last = layer(rnn.pack_padded_sequence(x, lengths, enforce_sorted=False))
    return y.data, last


@pytest.mark.parametrize("name", LAYERS)
def test_results_and_gradients_from_a_given_state_match_the_cpus(name):
    def compute(layer, x):
        with torch.no_grad():
            inferred = layer(x)
        state = [y.clone().requires_grad_() for y in tree_leaves(inferred[1])]
        results = layer(x, state if state[1:] else state[0])
        return inferred, results[0].stride(), with_gradients(results, layer, x, *state)

    agree(compute, LAYERS[name](), torch.randn(21 if name == "lstm" else 5, 2, 3))


@pytest.mark.parametrize("name", ["deep_lstm", "projected_lstm", "gru"])
def test_packed_sequences_match_the_cpus(name):
    agree(lambda f, x: with_gradients(packed(f, x), f, x), LAYERS[name](), torch.randn(6, 6, 3))


@pytest.mark.parametrize("name", ["projected_lstm", "gru"])
def test_second_derivatives_match_the_cpus(name):
    def compute(layer, x):
        first = with_gradients(packed(layer, x), layer, x, create_graph=True)[1]
        return with_gradients(first, layer, x)

    agree(compute, LAYERS[name]().double(), torch.randn(6, 6, 3).double(), rtol=1e-9, atol=1e-9)


def test_transforms_and_checkpointing_work():
    def compute(layer, x):
        def run(x):
            return layer(x)[0]

        jacobian = torch.autograd.functional.jacobian(run, x, vectorize=True)
        saving = checkpoint(run, x, use_reentrant=False)
        return (
            jacobian,
            torch.func.grad(lambda x: run(x).sum())(x),
            with_gradients(saving, layer, x),
        )

    agree(compute, LAYERS["gru"](), torch.randn(2, 2, 3))


def test_autocast_and_dropout_take_effect():
    layer, x = nn.LSTM(3, 4, 2, dropout=0.5).to(DEVICE), torch.randn(3, 2, 3, device=DEVICE)
    assert not torch.equal(layer(x)[0], layer(x)[0])
    expected = with_gradients(layer.eval()(x)[0], layer)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        y = layer(x)[0]
    assert y.dtype == torch.bfloat16
    close(with_gradients(y.float(), layer), expected, atol=3e-2, rtol=3e-2)


@torch.no_grad()
def test_new_lengths_and_weights_soon_need_no_new_program():
    layer, counts = nn.LSTM(3, 5, batch_first=True), []
    ours = copy.deepcopy(layer).to(DEVICE)
    for length in (37, 21, 54, 40):
        layer.weight_hh_l0.mul_(1.1), ours.weight_hh_l0.mul_(1.1)
        x, h = torch.randn(2, length, 3), torch.randn(2, 1, 2, 5)
        h = h.unbind() if counts else [h[0]] * 2  # the first call's two states are one tensor
        state = [y.to(DEVICE) for y in h] if counts else [h[0].to(DEVICE)] * 2
        close(ours(x.to(DEVICE), state), layer(x, h))
        counts.append(programs._holder.cache_info().misses)
    assert counts[0] == counts[-1]


def test_operands_that_do_not_fit_are_refused():
    layer, x = nn.GRU(3, 4).to(DEVICE), torch.ones(2, 2, 3, device=DEVICE)
    with pytest.raises(RuntimeError, match="same device"):
        layer(x, torch.zeros(1, 2, 4))
    layer.weight_hh_l0.data = torch.ones(12, 5, device=DEVICE)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        layer(x)
