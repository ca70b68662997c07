"""linear, feed_forward and attention with a residual, as a caller sees them."""

import numpy as np
import pytest

import framework_core as fc
from device_sdk import InvalidArgumentError
from framework_core import functional
from framework_core.core.tensor import ops

RNG = np.random.default_rng(0)
RESIDUALS = [(2, 3, 5), (3, 5), (2, 1, 5), (2, 3, 1), (5,), ()]


def normal(*shapes):
    return [np.asarray(RNG.standard_normal(shape)) for shape in shapes]


@pytest.fixture(autouse=True)
def no_fallback():
    with fc.fallback("error"):
        yield


@pytest.mark.parametrize("shape", RESIDUALS)
def test_the_residual_broadcasts_and_comes_after_the_activation(shape):
    x, w1, b1, w2, residual = arrays = normal((2, 3, 4), (4, 5), (5,), (5, 5), shape)
    tx, tw1, tb1, tw2, tr = map(fc.asarray, arrays)
    hidden = np.maximum(x @ w1 + b1, 0)
    y = functional.linear(tx, tw1, tb1, residual=tr, activation="relu")
    np.testing.assert_allclose(y.numpy(), hidden + residual)
    y = functional.feed_forward(tx, tw1, tb1, tw2, residual=tr, activation="relu")
    np.testing.assert_allclose(y.numpy(), hidden @ w2 + residual)


@pytest.mark.parametrize("columns", [1, 5])
def test_a_residual_whose_rows_are_unevenly_spaced_is_copied(columns):
    x, weight, residual = arrays = normal((2, 3, 4), (4, 5), (3, 2, columns))
    tx, tw, tr = map(fc.asarray, arrays)
    y = ops.linear(tx, tw, None, fc.permute_dims(tr, (1, 0, 2)))
    np.testing.assert_allclose(y.numpy(), x @ weight + residual.swapaxes(0, 1))


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(3, 4), (4, 5), (5,), (6, 2)], "inner extents 5 and 6"),
        ([(3, 4), (4, 5), (5,), (5,)], r"weight \[k, n\]"),
        ([(3, 4), (4, 5), (5,), (5, 2), (2,), (4, 2)], "broadcast"),
        ([(2, 3, 4), (4, 5), (5,), (5, 2), (2,), (3, 2)], "only some leading axes"),
    ],
)
def test_feed_forward_names_what_does_not_fit(shapes, message):
    with pytest.raises(InvalidArgumentError, match=message):
        ops.feed_forward(*map(fc.asarray, normal(*shapes)))


@pytest.mark.heavy
@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_a_block_and_its_gradients_match_pytorch(activation):
    import torch

    peer = torch.nn.functional
    activate = getattr(peer, activation)
    arrays = normal((2, 3, 4), (4, 4), (4,), (3, 4), (4, 6), (6,), (6, 4), (4,))

    theirs = [torch.tensor(a, requires_grad=True) for a in arrays]
    x, w, b, position, w1, b1, w2, b2 = theirs
    y = activate(x @ w + b) + position
    y = peer.scaled_dot_product_attention(y, y, x, is_causal=True) + y
    expected = activate(y @ w1 + b1) @ w2 + b2 + y
    (expected * expected).sum().backward()

    ours = [fc.asarray(a) for a in arrays]
    for tensor in ours:
        tensor.requires_grad = True
    x, w, b, position, w1, b1, w2, b2 = ours
    y = functional.linear(x, w, b, residual=position, activation=activation)
    y = functional.attention(y, y, x, residual=y, causal=True)
    y = functional.feed_forward(y, w1, b1, w2, b2, residual=y, activation=activation)
    fc.sum(y * y).backward()

    np.testing.assert_allclose(y.detach().numpy(), expected.detach().numpy())
    for tensor, reference in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(tensor.grad.numpy(), reference.grad.numpy())
