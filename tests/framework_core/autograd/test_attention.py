"""Attention's gradients are computed in blocks of queries."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.gradients import check_gradients, leaf

import framework_core as fc
from device_sdk.ops import CATALOGUE, PRIMITIVES
from device_sdk.ops import attention as catalogue
from device_sdk.ops.evaluation import Numbers
from device_sdk.runtime.discovery import registry
from device_sdk.runtime.plugin import Plugin
from framework_core import functional, nn, random
from framework_core.autograd import attention
from framework_core.autograd.attention import attention_with_dropout
from framework_core.random import default_generator


@pytest.fixture(scope="module")
def small_blocks():
    """Blocks of twice the depth, so that short sequences have many."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(catalogue, "_BLOCK_SCORES", 1)
        patch.setattr(attention, "_KEPT_WEIGHTS", 100)
        yield


@pytest.fixture
def new_device():
    """Opens custom_cpu anew, so that its peak memory is this test's alone."""
    plugins = []

    def create(*, only_primitives=False):
        plugins.append(plugin := Plugin(registry.find("custom_cpu").require().table_address))
        plugin.create({})
        if only_primitives:
            plugin.kernels = {k: v for k, v in plugin.kernels.items() if k[0][5:] in PRIMITIVES}
            plugin.compiler = None
        return plugin.device()

    yield create
    for plugin in plugins:
        plugin.close()


def weights_of(query, key, mask, causal):
    scores = query @ key.mT / np.sqrt(query.shape[-1]) + (0 if mask is None else mask)
    if causal:
        scores = np.where(np.tri(*scores.shape[-2:]), scores, -np.inf)
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def operands_of(queries, keys, mask_axes, key_batch=(2, 3)):
    rng = np.random.default_rng(queries * keys)
    extents = {"b": 2, "h": 3, "q": queries, "k": keys, "1": 1}
    shapes = [(2, 3, queries, 2), (*key_batch, keys, 2), (*key_batch, keys, 3)]
    mask = None if mask_axes is None else rng.standard_normal([extents[a] for a in mask_axes])
    return [*map(rng.standard_normal, shapes), mask]


@given(
    st.integers(1, 21),
    st.integers(1, 21),
    st.sampled_from([None, "", "k", "qk", "q1", "b11k", "hqk", "bhqk"]),
    st.sampled_from([(2, 3), (2, 1), ()]),
    st.booleans(),
)
def test_gradients_match_finite_differences(small_blocks, queries, keys, axes, key_batch, causal):
    check_gradients(
        lambda *x: functional.attention(*x, causal=causal),
        lambda query, key, value, mask: weights_of(query, key, mask, causal) @ value,
        operands_of(queries, keys, axes, key_batch),
    )


@pytest.mark.parametrize(("causal", "queries"), [(False, 19), (True, 19), (False, 5)])
def test_the_backward_pass_drops_what_the_forward_pass_dropped(small_blocks, causal, queries):
    def attend(*operands):
        random.seed(3)
        return attention_with_dropout(operands, causal, 0.25, default_generator)

    query, key, _, mask = operands = operands_of(queries, 17, "b11k")
    # With the identity for values, the result is the weights that were kept.
    kept = attend(*map(fc.asarray, (query, key, np.eye(17), mask))).numpy() != 0
    assert 0.7 < kept[weights_of(query, key, mask, causal) > 0].mean() < 0.8
    assert (kept[..., -1, :] != kept[..., -5, :]).any()
    check_gradients(
        attend, lambda q, k, v, m: weights_of(q, k, m, causal) * kept / 0.75 @ v, operands
    )


def test_a_captured_layer_with_dropout_has_the_eager_gradients(small_blocks):
    layer = nn.MultiheadAttention(4, 2, dropout=0.5, dtype=fc.float64)
    found = []
    for run in (layer, fc.to_static(layer)):
        random.seed(1)
        for _ in range(2):
            x = leaf(np.sin(np.arange(44)).reshape(11, 4))
            fc.sum(run(x, causal=True) ** 2).backward()
            found.append(x.grad.numpy())
    assert not np.allclose(found[0], found[1])
    np.testing.assert_allclose(found[2:], found[:2], rtol=1e-9, atol=1e-12)


def test_the_decomposition_of_a_long_call_matches_numpy(small_blocks, new_device):
    device = new_device(only_primitives=True)
    rng = np.random.default_rng(0)
    query, key, value, mask = map(rng.standard_normal, ((600, 64), (70, 64), (2, 70, 3), (600, 70)))
    given = (fc.asarray(x, device=device) for x in (query, key, value, mask))
    expected = weights_of(query, key, mask, True) @ value
    np.testing.assert_allclose(functional.attention(*given, causal=True).numpy(), expected, 1e-9)


def test_a_custom_op_can_be_evaluated_through_the_same_blocks(small_blocks):
    query, key, value = map(np.random.default_rng(0).standard_normal, ((600, 64), (7, 64), (7, 3)))
    o = Numbers({})
    held = (o.hold(x.dtype, x) for x in (query, key, value))
    result = CATALOGUE["attention"].decomposition(o, *held, None, None, scale=0.125, causal=0)
    np.testing.assert_allclose(o.stack_of(result)[0], weights_of(query, key, None, False) @ value)


@pytest.mark.parametrize("how", ["eager", "decomposed", "dropout", "captured"])
def test_memory_is_linear_in_the_length(small_blocks, new_device, how):
    def step(x):
        if how in ("eager", "decomposed"):
            y = functional.attention(x, x, x, causal=True)
        else:
            y = attention_with_dropout((x, x, x, None), True, 0.1, default_generator)
        fc.sum(y).backward()

    peaks = []
    for length in (640, 1280):
        device = new_device(only_primitives=how == "decomposed")
        x = leaf(np.ones((length, 32)), np.float32, device)
        (fc.to_static(step) if how == "captured" else step)(x)
        peaks.append(device.memory_stats().peak_allocated)
    assert peaks[1] < 2.2 * peaks[0]
    assert peaks[1] < 4 * 1280**2
