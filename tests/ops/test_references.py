"""The catalogue's references, against PyTorch and against published values."""

import math

import numpy as np
import pytest

from device_sdk import dtypes
from device_sdk.ops import (
    CATALOGUE,
    PRIMITIVES,
    elementwise,
    indexing,
    movement,
    normalization,
    products,
    reductions,
    special,
)
from device_sdk.ops.sampling import Draw

FAMILIES = (elementwise, indexing, movement, normalization, products, reductions, special)
OPS = [op.name for family in FAMILIES for op in family.OPS if op.name != "random_bits"]


def test_the_primitives_are_at_most_fifty_and_only_composites_decompose():
    assert len(PRIMITIVES) <= 50
    for op in CATALOGUE.values():
        assert (op.decomposition is not None) == (op.kind == "composite")


def test_random_bits_are_philox():
    """The first is a known answer from Random123; PyTorch's Philox gives the same."""
    bits = CATALOGUE["random_bits"].evaluate(0, 0, length=4)[0]
    assert [f"{word:08x}" for word in bits] == ["6627e8d5", "e169c58d", "bc57ac4c", "9b00dbd8"]
    longer = CATALOGUE["random_bits"].evaluate(0, 2**64 - 1, length=7)[0]
    np.testing.assert_array_equal(longer[4:], bits[:3])


def peers(torch):
    """How PyTorch spells each op, where it does not have a function of the same name."""
    functional = torch.nn.functional

    def over(function):
        # PyTorch takes no axes to mean all of them, and prod takes one axis at a time.
        def reduce(x, axes, keepdims):
            for axis in axes:
                x = function(x, axis, keepdim=True)
            return x

        return reduce

    def wrapped(x, indices, axis):
        return torch.where(indices < 0, indices + x.shape[axis], indices).long()

    activations = {
        "none": lambda x: x,
        "relu": torch.relu,
        "gelu": functional.gelu,
        "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    }

    def linear(x, weight, bias, residual=None, activation="none"):
        y = activations[activation](functional.linear(x, weight.T, bias))
        return y if residual is None else y + residual

    def feed_forward(x, weight1, bias1, weight2, bias2, residual, activation):
        return linear(linear(x, weight1, bias1, None, activation), weight2, bias2, residual)

    def attention(query, key, value, mask, residual, *, scale, causal):
        if causal:
            hidden = torch.full((query.shape[-2], key.shape[-2]), -torch.inf).triu(1).double()
            mask = hidden if mask is None else mask + hidden
        y = functional.scaled_dot_product_attention(query, key, value, mask, scale=scale)
        return y if residual is None else y + residual

    def hyperbolic(name):
        # PyTorch's vectorised forms overflow early, so the last finite stretch comes from libm.
        def function(x):
            y, late = getattr(torch, name)(x), (x.abs() > 709) & (x.abs() < 710.47)
            y[late] = x[late].apply_(getattr(math, name))
            return y

        return function

    def nonzero(x):
        found = torch.nonzero(x)[:, 0]
        return functional.pad(found, (0, len(x) - len(found)))

    return {
        **activations,
        **{name: over(getattr(torch, name)) for name in ("sum", "prod", "mean", "any", "all")},
        "max": over(torch.amax),
        "min": over(torch.amin),
        "argmax": lambda x, axis, keepdims: x.argmax(axis, keepdims),
        "argmin": lambda x, axis, keepdims: x.argmin(axis, keepdims),
        "sinh": hyperbolic("sinh"),
        "cosh": hyperbolic("cosh"),
        "copy": torch.clone,
        "cast": lambda x, dtype: x.to(getattr(torch, dtype.name)),
        "iota": lambda length, dtype: torch.arange(length),
        "equal": torch.eq,
        "bitwise_invert": torch.bitwise_not,
        "sign": lambda x: torch.where(x.isnan(), x, x.sign()),
        "gather": lambda x, i, axis: x.gather(axis, wrapped(x, i, axis)),
        "take": lambda x, i, axis: x.index_select(axis, wrapped(x, i, axis)),
        "scatter": lambda x, i, u, axis: x.scatter(axis, wrapped(x, i, axis), u),
        "scatter_add": lambda x, i, u, axis: x.scatter_add(axis, wrapped(x, i, axis), u),
        "nonzero": nonzero,
        "sort": lambda x, axis: x.sort(axis).values,
        "argsort": lambda x, axis: x.argsort(dim=axis, stable=True),
        "top_k": lambda x, axis, k, largest: x.argsort(
            dim=axis, stable=True, descending=bool(largest)
        ).narrow(axis, 0, k),
        "linear": linear,
        "feed_forward": feed_forward,
        "silu": functional.silu,
        "rms_norm": lambda x, w, epsilon: functional.rms_norm(x, x.shape[-1:], w, epsilon),
        "attention": attention,
        "layer_norm": lambda x, w, b, epsilon: functional.layer_norm(
            x, x.shape[-1:], w, b, epsilon
        ),
    }


@pytest.mark.heavy
@pytest.mark.parametrize("name", OPS)
def test_the_reference_agrees_with_pytorch(name):
    import torch

    op = CATALOGUE[name]
    peer = peers(torch).get(name) or getattr(torch, name)
    kinds = [d for d in (dtypes.float64, dtypes.int64) if d in op.dtypes] or [dtypes.bool_]
    for dtype in kinds:
        for turn in range(24):
            sizes, values = ("small", "prime", "rank")[turn % 3], ("plain", "special")[turn % 2]
            if name.startswith(("gelu", "silu", "linear", "feed")):  # its GELU of infinity is NaN
                values = "plain"
            if name in ("floor_divide", "remainder") and dtype == dtypes.float64:
                values = "plain"  # its vectorised fmod gives NaN for huge quotients
            operands, keywords = op.sample(Draw([turn], sizes, values, turn), dtype)
            if dtype == dtypes.int64 and name in ("floor_divide", "remainder"):
                operands[1] = np.where(np.isin(operands[1], (0, -1)), 3, operands[1])  # it traps
            tensors = [x if x is None else torch.tensor(x) for x in operands]
            expected = peer(*tensors, **keywords)
            expected = expected.double() if expected.dtype == torch.bfloat16 else expected
            actual = dtypes.widen(op.evaluate(*operands, **keywords)[0])
            assert actual.shape == expected.shape
            if actual.dtype.kind in "fc":
                atol = 1e-300 if op.bound.conditioning is None else 1e-12
                np.testing.assert_allclose(actual, expected.numpy(), rtol=1e-9, atol=atol)
            else:
                np.testing.assert_array_equal(actual, expected.numpy())
