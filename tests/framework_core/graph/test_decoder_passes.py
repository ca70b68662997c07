"""The layers of language models are found in their usual spellings, and in nothing that differs."""

import numpy as np
import pytest
from support import decoders

import framework_core as fc
import framework_core.onnx
from device_sdk.ops import CATALOGUE, PRIMITIVES
from framework_core.core.tensor import ops

RNG = np.random.default_rng(0)


@pytest.fixture
def device(open_device, monkeypatch):
    monkeypatch.setattr("framework_core.graph.passes._dumper", lambda: lambda name, graph: None)
    return open_device(kernels=CATALOGUE)


def ops_of(function, device, *shapes, dtype=fc.float32):
    """The names of the optimised graph's ops, once it has given what the plain function does."""
    tensors = [fc.asarray(RNG.normal(size=s), dtype=dtype, device=device) for s in shapes]
    static, tolerance = fc.to_static(function), 2e-5 if dtype == fc.float32 else 0.05
    actual, expected = (fc.astype(f(*tensors), fc.float32).numpy() for f in (static, function))
    np.testing.assert_allclose(actual, expected, tolerance, tolerance)
    return [op.name.removeprefix("dsdk.") for op in static.graph(*tensors) if op.definition]


def mean_square(x, y=None, axis=-1):
    return fc.mean(x * (x if y is None else y), axis=axis, keepdims=True) + 0.1


@pytest.mark.parametrize(
    "f",
    [
        lambda x, w: w * (x * ops.rsqrt(mean_square(x))),
        lambda x, w: x / fc.sqrt(fc.mean(x**2, axis=2, keepdims=True) + 0.1) * w,
        lambda x, w: x * (1 / fc.sqrt(mean_square(x))) * w,
    ],
)
def test_rms_norm_is_recognised(device, f):
    assert ops_of(f, device, (2, 3, 8), (8,)) == ["rms_norm"]


def test_rms_norm_and_silu_of_a_half_type_lose_their_casts(device):
    def f(x, w):
        wide = fc.astype(x, fc.float32)
        y = fc.astype(w * fc.astype(wide * ops.rsqrt(mean_square(wide)), x.dtype), fc.float32)
        return fc.astype(y * ops.sigmoid(y), x.dtype)

    assert ops_of(f, device, (3, 8), (8,), dtype=fc.bfloat16) == ["rms_norm", "silu"]


@pytest.mark.parametrize(
    "f",
    [
        lambda x, y: x * ops.rsqrt(mean_square(y)),
        lambda x, y: x * ops.rsqrt(mean_square(abs(x), abs(y))),
        lambda x, y: x * ops.rsqrt(mean_square(x, axis=0)),
        lambda x, y: x * ops.rsqrt(mean_square(x.T)),
    ],
)
def test_other_norms_are_left_alone(device, f):
    assert "rms_norm" not in ops_of(f, device, (4, 4), (4, 4))


def in_halves(x):
    return fc.concat([-x[..., 4:], x[..., :4]], axis=-1)


def in_pairs(x):
    return fc.reshape(fc.stack([-x[..., 1::2], x[..., ::2]], axis=-1), x.shape)


@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize(
    ("turn", "recognised"),
    [
        (in_halves, True),
        (in_pairs, True),
        (lambda x: fc.concat([x[..., 4:], -x[..., :4]], axis=-1), False),
        (lambda x: fc.concat([-x[..., :4], x[..., 4:]], axis=-1), False),
        (lambda x: fc.concat([-x[..., 3:], x[..., :3]], axis=-1), False),
        (lambda x: in_halves(fc.flip(x, axis=1)), False),
    ],
)
def test_rotary_embedding_is_recognised(device, turn, recognised, tokens):
    def f(x, cos, sin):
        heads = fc.moveaxis(x, 2, 1)[..., :8]
        return sin * turn(heads) + heads * cos

    found = ops_of(f, device, (2, tokens, 3, 10), (tokens, 8), (2, 1, tokens, 8))
    assert found == ["rotary_embedding"] if recognised else "rotary_embedding" not in found


@pytest.mark.parametrize("activation", [lambda x: x * ops.sigmoid(x), ops.gelu, ops.relu])
def test_a_gated_feed_forward_layer_is_one_op(device, activation):
    def f(x, gate, up, down):
        return x + (activation(x @ gate) * (x @ up.T)) @ down

    assert ops_of(f, device, (2, 3, 4), (4, 5), (5, 4), (5, 4)) == ["gated_feed_forward"]


def without_blind_queries(mask):
    return ops.where(fc.max(mask, axis=-1, keepdims=True) == -np.inf, 0.0, mask)


@pytest.mark.parametrize(
    ("masking", "causal", "keys", "expected"),
    [
        (lambda mask: None, False, 5, "grouped_attention"),
        (lambda mask: None, True, 3, "grouped_attention"),
        (without_blind_queries, False, 5, "grouped_attention"),
        (lambda mask: None, True, 5, "attention"),
        (lambda mask: mask * np.inf, False, 5, "attention"),
    ],
)
def test_repeated_heads_are_not_copied(device, masking, causal, keys, expected):
    def f(q, k, v, mask):
        k, v = (fc.repeat(x, 3, axis=1) for x in (k, v))
        return ops.attention(q, k, v, masking(-abs(mask)), causal=causal)

    found = ops_of(f, device, (2, 6, 3, 4), (2, 2, keys, 4), (2, 2, keys, 7), (2, 1, 3, keys))
    assert "copy" not in found[: found.index(expected)]


def test_tiled_heads_are_not_taken_for_repeated_ones(device):
    def f(q, k):
        return ops.attention(q, *[fc.tile(k, (1, 3, 1, 1))] * 2)

    assert "grouped_attention" not in ops_of(f, device, (2, 6, 3, 4), (2, 2, 5, 4))


@pytest.mark.parametrize(
    ("precision", "projections", "gated"),
    [
        ("fp32", ("matmul", "linear"), "gated_feed_forward"),
        ("int4", ("linear_nbits", "linear_nbits"), "gated_feed_forward_nbits"),
    ],
)
def test_a_layer_of_an_exported_model_takes_few_ops(device, precision, projections, gated):
    model = framework_core.onnx.load(decoders.tiny_decoder(precision), device)
    (graph,) = model.graphs(decoders.Decoder(model).feed([[1, 2, 3]]))
    names = [op.name.removeprefix("dsdk.") for op in graph if op.definition]
    second = names[names.index(gated) + 1 : -2]
    assert [name for name in second if name not in ("copy", "scatter")] == [
        *("rms_norm", projections[0], "rotary_embedding", "grouped_attention", projections[1]),
        *("rms_norm", gated),
    ]


def test_nothing_is_fused_for_a_device_that_lacks_the_op(open_device):
    def f(x, w):
        y = x * ops.rsqrt(mean_square(x))
        return (in_halves(y) * w + y * w) * ops.sigmoid(y)

    found = ops_of(f, open_device(kernels=PRIMITIVES), (3, 8), (8,))
    assert {"rms_norm", "rotary_embedding", "silu"}.isdisjoint(found)
