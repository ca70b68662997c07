"""The fused layers of encoders, against ONNX Runtime."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.nodes import agree, floats, random_bytes, run

import device_sdk as sdk

flags, i32, f32 = st.booleans(), np.int32, np.float32
X, WEIGHTS = floats(2, 3, 8), floats(8, 24) / 3


def masks(keys):
    raw = (random_bytes(2, 3, keys) > 90).astype(i32) | (np.arange(keys) == 0)
    return [None, i32([keys, 2]), i32([keys - 1, keys, 0, 0]), raw[:, 0], raw]


@settings(max_examples=30)
@given(st.integers(0, 4), st.sampled_from([0, 2]), flags, st.sampled_from([None, 1, 2]), flags)
def test_attention(mask, past, causal, biased_batch, scaled):
    keys = 3 + past
    added = None if past or not biased_batch else floats(biased_batch, 2, 3, keys)
    inputs = [X, WEIGHTS, floats(24), masks(keys)[mask], floats(2, 2, 2, past, 4) if past else None]
    options = {"scale": 0.7, "mask_filter_value": -3.0} if scaled else {}
    outputs = "y present" if past else "y"
    agree("Attention", [*inputs, added], outputs, num_heads=2, unidirectional=causal, **options)


@pytest.mark.parametrize("mask", [i32([3, 2, 1, 1]), i32([[0, 0, 0], [0, 1, 1]]), i32([[1], [0]])])
def test_attention_with_padding_on_the_left_or_everywhere(mask):
    """Scores near -10,000 keep only three decimals."""
    agree("Attention", [X, WEIGHTS, floats(24), mask], num_heads=4, tolerance=1e-3)


def test_attention_with_wider_values():
    agree("Attention", [X, floats(8, 20), floats(20)], num_heads=2, qkv_hidden_sizes=[4, 4, 12])


@pytest.mark.parametrize("columns", [(), (24,)])
def test_quantized_attention(columns):
    scales = f32(0.01), np.abs(floats(*columns)) / 200
    inputs = [random_bytes(2, 3, 8), random_bytes(8, 24), floats(24), *scales, i32([3, 2])]
    agree("QAttention", [*inputs, np.uint8(120), random_bytes(*columns)], num_heads=2)


IDS, MASK = i32([[1, 6, 0], [2, 2, 5]]), i32([[1, 1, 1], [1, 0, 0]])
TABLES = [floats(7, 8), floats(5, 8), floats(2, 8), floats(8), floats(8, seed=1)]


@pytest.mark.parametrize("positions", [None, IDS % 5, IDS[:1] % 4])
@pytest.mark.parametrize(("segments", "mask"), [(True, MASK), (False, None)])
def test_embed_layer_norm(segments, mask, positions):
    words, places, kinds, *norm = TABLES
    inputs = [IDS, IDS % 2 if segments else None, words, places, kinds if segments else None, *norm]
    agree("EmbedLayerNormalization", [*inputs, mask, positions], "y lengths sum", epsilon=0.1)


def test_quantized_embed_layer_norm():
    tables = [random_bytes(*x.shape) for x in TABLES]
    qparams = [*f32([0.01, 0.02, 0.03, 0.04, 0.05]), *np.uint8([120, 3, 200, 128, 99])]
    agree("QEmbedLayerNormalization", [IDS, IDS % 2, *tables, MASK, *qparams], "y lengths")


@pytest.mark.parametrize("skip", [(2, 3, 8), (1, 3, 8), (3, 8)])
@pytest.mark.parametrize("count", [1, 2, 3])
def test_skip_layer_norm(skip, count):
    vectors = [floats(8, seed=i) for i in range(count)]
    inputs = [X, floats(*skip, seed=1), *vectors]
    agree("SkipLayerNormalization", inputs, "y mean inverse sum" if count == 3 else "y", fed=2)


def test_skip_layer_norm_sums_halves_in_float32():
    x, ones = np.float16([[[6e4, 5e4, 4e4, 6e4]]]), np.ones(4, np.float16)
    (y,), wide = run("SkipLayerNormalization", [x, x, ones]), x.astype(float)
    np.testing.assert_allclose(y, (wide - wide.mean()) / wide.std(), rtol=1e-3)


@pytest.mark.parametrize(
    ("kind", "inputs", "attributes"),
    [
        ("Gelu", [X * 3], {}),
        ("BiasGelu", [X, floats(8)], {}),
        ("FastGelu", [X * 3], {}),
        ("FastGelu", [X, floats(8)], {}),
        ("QuickGelu", [X * 3], {}),
        ("QuickGelu", [X * 3], {"alpha": 1.0}),
    ],
)
def test_gelus(kind, inputs, attributes):
    agree(kind, inputs, tolerance=1e-6, **attributes)


@pytest.mark.parametrize(
    ("kind", "inputs", "attributes", "text"),
    [
        ("Attention", [X, WEIGHTS[:, :23]], {"num_heads": 2}, "23 columns do not make"),
        ("Attention", [X, WEIGHTS], {"num_heads": 3}, "make no 3 heads"),
        ("Attention", [X, WEIGHTS, None, i32([1, 2, 3])], {"num_heads": 2}, "a batch of 2"),
        ("Attention", [X, WEIGHTS], {"num_heads": 2, "do_rotary": 1}, "not supported"),
        ("EmbedLayerNormalization", [IDS + 1, IDS % 2, *TABLES], {}, "out of range"),
        ("EmbedLayerNormalization", [IDS - 1, IDS % 2, *TABLES], {}, "must not be negative"),
        ("EmbedLayerNormalization", [IDS, None, *TABLES], {}, "go together"),
        ("EmbedLayerNormalization", [i32([[0] * 6])] * 2 + TABLES, {}, "only 5 positions"),
        ("BiasGelu", [X, floats(1)], {}, "as long as the last axis"),
    ],
)
def test_bad_input_is_named(kind, inputs, attributes, text):
    with pytest.raises(sdk.Error, match=text):
        run(kind, inputs, **attributes)
