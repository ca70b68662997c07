"""The operators of language models, against ONNX Runtime."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import models
from support.nodes import agree, both, floats, one_node, random_bytes, run

import device_sdk as sdk
from framework_core.onnx import load

brief = settings(max_examples=20)
flags = st.booleans()


def packed(n, k, bits, block, zeros):
    groups = -(-k // block)
    zero_points = {
        "none": None,
        "packed": random_bytes(n, -(-groups * bits // 8)),
        "float": floats(n, groups, seed=1) + 2 ** (bits - 1),
    }
    return random_bytes(n, groups, block * bits // 8), floats(n, groups), zero_points[zeros]


@brief
@given(
    st.sampled_from([(4, "none"), (4, "packed"), (4, "float"), (8, "none"), (8, "packed")])
    | st.sampled_from([(2, "none"), (2, "packed")]),
    st.sampled_from([16, 32, 128]),
    st.sampled_from([32, 96, 100, 384]),
    st.sampled_from([(), (1,), (2, 3)]),
    flags,
)
def test_matmul_nbits(kind, block, k, leading, biased):
    (bits, zeros), n = kind, 7
    inputs = [floats(*leading, k), *packed(n, k, bits, block, zeros), None]
    agree(
        "MatMulNBits",
        [*inputs, floats(n) if biased else None],
        K=k,
        N=n,
        bits=bits,
        block_size=block,
    )


@pytest.mark.parametrize(("level", "input_bits"), [(0, 0), (1, 0), (4, 8)])
def test_only_accuracy_level_4_lets_the_input_be_rounded(level, input_bits):
    inputs = [floats(3, 64), *packed(5, 64, 4, 32, "none")]
    attributes = {"K": 64, "N": 5, "block_size": 32, "accuracy_level": level}
    agree("MatMulNBits", inputs, **attributes, tolerance=0.02 if input_bits else 2e-5)
    model, feed = one_node("MatMulNBits", inputs, **attributes)
    assert f"input_bits={input_bits}" in str(*load(model).graphs(feed))


def test_packed_zero_points_are_unpacked_once_and_weights_never():
    inputs = [floats(1, 2048), *packed(1100, 2048, 4, 32, "packed")]
    model, feed = one_node("MatMulNBits", inputs, K=2048, N=1100, block_size=32)
    (graph,) = load(model).graphs(feed)
    assert [op.name for op in graph if op.definition] == ["dsdk.linear_nbits"]


@brief
@given(
    st.sampled_from([2, 4, 8]),
    st.sampled_from([16, 32]),
    st.sampled_from([64, 96, 40]),
    st.sampled_from([(), (3,)]),
    flags,
)
def test_gather_block_quantized(bits, block, k, middle, has_zeros):
    groups = -(-k // block)
    indices = np.array([[0, 8, -1], [-9, 9, -10]])
    zeros = random_bytes(9, *middle, -(-groups * bits // 8)) if has_zeros else None
    inputs = [random_bytes(9, *middle, k * bits // 8), indices, floats(9, *middle, groups), zeros]
    agree("GatherBlockQuantized", inputs, fed=2, bits=bits, block_size=block, quantize_axis=-1)


@pytest.mark.parametrize(("axis", "scale"), [(-1, (8,)), (1, (3, 8)), (1, (8,)), (-1, (3, 1))])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_rms_norms(axis, scale, dtype):
    inputs = [(floats(2, 3, 8) * 300).astype(dtype), floats(*scale).astype(dtype)]
    options = {"domain": "", "axis": axis, "epsilon": 0.1, "tolerance": 8 * np.finfo(dtype).eps}
    agree("SimplifiedLayerNormalization", inputs, "y inverse", **options)
    agree("RMSNormalization", inputs, **options)


@pytest.mark.parametrize("skip", [(2, 3, 8), (1, 3, 8), (3, 8)])
@pytest.mark.parametrize("outputs", ["y", "y - - sum", "y mean inverse sum"])
def test_skip_simplified_layer_normalization(skip, outputs):
    for bias in (None, floats(8, seed=2)):
        inputs = [floats(2, 3, 8), floats(*skip, seed=1), floats(8), bias]
        agree("SkipSimplifiedLayerNormalization", inputs, outputs, fed=2, epsilon=0.01)


@brief
@given(flags, flags, st.sampled_from([0, 4, 8]), flags)
def test_rotary_embedding(heads_first, interleaved, rotated, one_position):
    x = floats(2, 3, 5, 8) if heads_first else floats(2, 5, 24)
    tables = [floats(11, (rotated or 8) // 2, seed=seed) for seed in (1, 2)]
    ids = np.array([[3, 0, 10, 1, 1], [4, 5, 6, 7, 8]])
    options = {"interleaved": interleaved, "rotary_embedding_dim": rotated}
    options["num_heads"] = 3 * bool(rotated)
    agree("RotaryEmbedding", [x, np.array([6]) if one_position else ids, *tables], fed=2, **options)
    agree("RotaryEmbedding", [x, *tables, ids], domain="", **options | {"num_heads": 3})


@pytest.mark.parametrize("position", [-1, 11])
def test_a_position_outside_the_table_is_an_error(position):
    with pytest.raises(IndexError):
        run("RotaryEmbedding", [floats(1, 1, 8), [[position]], floats(11, 4), floats(11, 4)], fed=2)


#: New tokens, rows of the past, the total length, and each batch entry's own length.
STEPS = {
    "prompt": (5, 0, 5, [5, 5]),
    "padded prompt": (5, 0, 5, [5, 3]),
    "token": (1, 6, 7, [7, 7]),
    "ragged token": (1, 6, 7, [4, 7]),
    "second prompt": (3, 6, 9, [9]),
    "token into a fixed buffer": (1, 12, 7, [7, 5]),
    "prompt into a fixed buffer": (4, 12, 4, [4, 4]),
}
VARIANTS = "packed rotary interleaved partial ids window softcap scale bias sinks smooth"


def grouped_inputs(step, groups, variants):
    (tokens, past, total, lengths), heads, depth = STEPS[step], 4, 32
    batch, lengths = len(lengths), np.array(lengths, np.int32)
    qkv = [floats(batch, tokens, n * depth, seed=i) for i, n in enumerate((heads, groups, groups))]
    qkv = [np.concatenate(qkv, -1), None, None] if "packed" in variants else qkv
    caches = [floats(batch, groups, past, depth, seed=seed) for seed in (3, 4)]
    rotates = bool({"rotary", "interleaved", "partial", "ids"} & variants)
    tables = [floats(30, 8 if "partial" in variants else 16, seed=seed) for seed in (5, 6)]
    ids = np.arange(batch * tokens).reshape(batch, tokens) * 2 + 1
    inputs = [
        *(*qkv, *caches, lengths - 1, np.array(total, np.int32)),
        *(tables if rotates else (None, None)),
        ids if "ids" in variants else None,
        floats(batch, 1, tokens, total) if "bias" in variants else None,
        floats(heads) if "sinks" in variants else None,
    ]
    attributes = {
        "num_heads": heads,
        "kv_num_heads": groups,
        "do_rotary": rotates,
        "rotary_interleaved": "interleaved" in variants,
        "local_window_size": 3 if "window" in variants else -1,
        "softcap": 1.5 * ("softcap" in variants),
        "scale": 0.05 * ("scale" in variants),
        "smooth_softmax": "smooth" in variants,
    }
    return inputs, attributes


def check_grouped(step, inputs, attributes):
    outputs = both("GroupQueryAttention", inputs, "y key value", fed=7, **attributes)
    for entry, length in enumerate(STEPS[step][3]):  # what lies past a length is unspecified
        for actual, expected in outputs:
            valid = (entry, ..., slice(length), slice(None))
            np.testing.assert_allclose(actual[valid], expected[valid], 0, 5e-5)


@pytest.mark.parametrize("step", STEPS)
@settings(max_examples=8)
@given(st.sampled_from([1, 2, 4]), st.sets(st.sampled_from(VARIANTS.split())))
def test_group_query_attention(step, groups, variants):
    check_grouped(step, *grouped_inputs(step, groups, variants))


@pytest.mark.parametrize("step", ["padded prompt", "ragged token"])
def test_group_query_attention_in_both_directions(step):
    inputs, attributes = grouped_inputs(step, 2, {"rotary"})
    check_grouped(step, inputs, attributes | {"causal": 0})


def test_group_query_attention_of_a_padded_chunk():
    inputs, attributes = grouped_inputs("prompt into a fixed buffer", 2, {"rotary"})
    inputs[5:7] = np.array([7, 5], np.int32), np.array(12, np.int32)
    inputs += [None] * 4 + [np.array([4, 2], np.int32)]
    actual, expected = both("GroupQueryAttention", inputs, "y k v", fed=7, **attributes)[0]
    np.testing.assert_allclose(actual[0], expected[0], 0, 5e-5)
    np.testing.assert_allclose(actual[1, :2], expected[1, :2], 0, 5e-5)


def test_group_query_attention_normalises_heads_before_it_rotates_them():
    """ONNX Runtime's CPU kernel lacks the norms, so it gets heads that are normalised already."""
    inputs, attributes = grouped_inputs("token", 2, {"rotary"})
    weights = [floats(32, seed=seed) for seed in (7, 8)]
    actual = run("GroupQueryAttention", [*inputs, None, None, *weights], "y k v", **attributes)
    for i, weight in enumerate(weights):
        heads = inputs[i].reshape(2, 1, -1, 32)
        heads = heads / np.sqrt((heads**2).mean(-1, keepdims=True) + 1e-6) * weight
        inputs[i] = heads.reshape(2, 1, -1)
    model, feed = one_node("GroupQueryAttention", inputs, "y k v", fed=7, **attributes)
    for ours, theirs in zip(actual, models.onnxruntime_outputs(model, feed), strict=True):
        np.testing.assert_allclose(ours, theirs, 0, 5e-5)


@pytest.mark.parametrize(
    ("position", "value", "attributes", "error", "message"),
    [
        (6, np.array(9, np.int32), {}, sdk.InvalidArgumentError, "6 past tokens and 1 new"),
        (5, np.array([6, 7], np.int32), {}, IndexError, "7"),
        (3, floats(2, 2, 6, 16), {}, sdk.InvalidArgumentError, "the past must be"),
        (9, None, {"num_heads": 3}, sdk.InvalidArgumentError, "make no 3 heads"),
        (9, None, {"do_rotary": 1}, sdk.InvalidArgumentError, "cos and sin"),
        (9, None, {"k_quant_type": "PER_TENSOR"}, sdk.UnsupportedError, "quantised KV cache"),
        (9, None, {"sliding_window_cache": 1}, sdk.UnsupportedError, "sliding_window_cache"),
    ],
)
def test_group_query_attention_names_what_is_wrong(position, value, attributes, error, message):
    inputs, usual = grouped_inputs("token", 2, set())
    inputs[position] = value
    with pytest.raises(error, match=message):
        run("GroupQueryAttention", inputs, "y k v", fed=7, **usual | attributes)


@settings(max_examples=40)
@given(
    st.sampled_from(["self", "past", "token", "cross", "cached cross"]),
    st.sampled_from(["none", "lengths", "keys", "pairs"]),
    flags,
    flags,
    flags,
)
def test_multi_head_attention(kind, masking, biased, added, causal):
    tokens, past = 1 if kind == "token" else 3, 4 * (kind in ("past", "token"))
    keys = 5 if "cross" in kind else tokens
    shape = (2, 2, keys, 8) if kind == "cached cross" else (2, keys, 16)
    visible = (floats(2, tokens, past + keys) > -0.5) | (np.arange(past + keys) == 0)
    masks = {"none": None, "lengths": [past + keys, 2], "keys": visible[:, 0], "pairs": visible}
    inputs = [
        *(floats(2, tokens, 16), floats(*shape, seed=1), floats(*shape, seed=2)),
        floats(48) if biased else None,
        None if masking == "none" else np.array(masks[masking], np.int32),
        floats(1, 2, tokens, past + keys) if added else None,
        *(floats(2, 2, past, 8, seed=seed) if past else None for seed in (3, 4)),
    ]
    outputs = "y" if kind == "cached cross" else "y key value"
    options = {"num_heads": 2, "unidirectional": causal, "scale": 0.2 * added}
    agree("MultiHeadAttention", inputs, outputs, fed=8, **options)


def test_multi_head_attention_takes_packed_inputs():
    """ONNX Runtime's CPU kernel takes them only apart."""
    qkv = floats(2, 3, 2, 3, 8)
    apart = [qkv[:, :, :, i].reshape(2, 3, 16) for i in range(3)]
    ((_, expected),) = both("MultiHeadAttention", apart, num_heads=2)
    for inputs in ([qkv], [apart[0], qkv[:, :, :, 1:]]):
        np.testing.assert_allclose(
            *run("MultiHeadAttention", inputs, num_heads=2), expected, 0, 1e-5
        )
