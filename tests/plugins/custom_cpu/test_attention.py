"""The attention kernel across its blocks of queries and keys, against NumPy in float64."""

import numpy as np
import pytest
from support.layouts import LAYOUTS, place

import framework_core as fc
from framework_core.core.tensor import ops


def normal(*shapes, dtype=np.float32):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def expected(query, key, value, mask=0.0, causal=False):
    scores = query.astype(np.float64) @ key.swapaxes(-1, -2) * query.shape[-1] ** -0.5 + mask
    if causal:
        scores = np.where(np.tri(*scores.shape[-2:], dtype=bool), scores, -np.inf)
    with np.errstate(invalid="ignore"):
        weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ value


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("queries", "keys", "depth", "width", "dtype", "tolerance"),
    [
        (1, 1100, 64, 64, np.float32, 1e-5),
        (3, 515, 20, 7, np.float64, 1e-13),
        (301, 530, 17, 33, np.float32, 1e-5),
        (290, 270, 8, 16, np.float16, 4e-3),
    ],
)
def test_every_layout(device, queries, keys, depth, width, dtype, tolerance, layout, causal):
    shapes = (queries, depth), (keys, depth), (keys, width), (queries, keys), (queries, width)
    *arrays, residual = normal(*((2, *shape) for shape in shapes), dtype=dtype)
    out = place(np.zeros_like(residual), layout, device)
    ops.attention(*(place(a, layout, device) for a in (*arrays, residual)), causal=causal, out=out)
    np.testing.assert_allclose(out.numpy(), expected(*arrays, causal) + residual, 0, tolerance)


@pytest.mark.parametrize("mask_shape", [(2, 1, 1, 50), (50, 50), (2, 1, 50, 1), ()])
def test_heads_are_views_and_the_mask_broadcasts(device, mask_shape):
    packed, mask = normal((2, 50, 3, 4, 16), mask_shape)
    heads = fc.permute_dims(fc.asarray(packed, device=device), (2, 0, 3, 1, 4))
    out = fc.permute_dims(fc.zeros((2, 50, 4, 16), dtype=fc.float32, device=device), (0, 2, 1, 3))
    ops.attention(heads[0], heads[1], heads[2], fc.asarray(mask, device=device), out=out)
    wanted = expected(*packed.transpose(2, 0, 3, 1, 4), mask)
    np.testing.assert_allclose(out.numpy(), wanted, 0, 1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_whole_blocks_of_keys_may_be_hidden_or_dwarfed(device, dtype):
    query, key, value = normal((6, 16), (800, 16), (800, 16), dtype=dtype)
    mask = np.zeros((6, 800), dtype)
    mask[0, :600] = mask[1, 100:] = mask[2] = -np.inf
    mask[3, :700] = np.finfo(dtype).min
    mask[4] = np.arange(800) // 100 * 10
    mask[5, 3] = np.nan
    y = ops.attention(*(fc.asarray(a, device=device) for a in (query, key, value, mask))).numpy()
    np.testing.assert_allclose(y, expected(query, key, value, mask), 0, 1e-5)
    assert np.isnan(y).any(-1).tolist() == [False, False, True, False, False, True]


def test_the_scores_are_never_in_device_memory(create_plugin):
    device = create_plugin(threads=2, memory_limit=4 << 20).device(0)
    (values,) = normal((2000, 8))  # their scores take 16 MB
    x = fc.asarray(values, device=device)
    y = ops.attention(x, x, x)[:50].numpy()
    np.testing.assert_allclose(y, expected(values[:50], values, values), 0, 1e-5)


def test_heads_that_are_too_deep_are_decomposed(device):
    arrays = normal((4, 1025), (5, 1025), (5, 3))
    y = ops.attention(*(fc.asarray(a, device=device) for a in arrays))
    np.testing.assert_allclose(y.numpy(), expected(*arrays), 0, 1e-5)


def expected_of_groups(query, key, value, length, window):
    """For one batch entry, as [queries, heads, width]."""
    key, value = (x[:, :length].repeat(query.shape[1] // len(key), 0) for x in (key, value))
    behind = np.arange(length - len(query), length)[:, None] - np.arange(length)
    mask = np.where((behind >= 0) & (behind < (window or length)), 0, -np.inf)
    return np.nan_to_num(expected(query.swapaxes(0, 1), key, value, mask)).swapaxes(0, 1)


@pytest.mark.parametrize("window", [0, 150])
@pytest.mark.parametrize(
    ("queries", "heads", "dtype", "tolerance"),
    [
        (1, 6, np.float32, 1e-5),
        (2, 8, np.float16, 4e-3),
        (5, 6, np.float64, 1e-13),
        (200, 6, np.float32, 1e-5),
        (7, 62, np.float32, 1e-5),
    ],
)
def test_groups_read_a_cache_up_to_its_lengths(device, queries, heads, dtype, tolerance, window):
    lengths = np.array([700, 131, 3], np.int32)
    query, cache = normal((3, queries, heads, 24), (2, 3, 900, 2, 24), dtype=dtype)
    cache[:, np.arange(900) >= lengths[:, None]] = np.nan
    keys, values = fc.permute_dims(fc.asarray(cache, device=device), (0, 1, 3, 2, 4))
    given, ends = (fc.asarray(x, device=device) for x in (query, lengths))
    y = ops.grouped_attention(given, keys, values, ends, causal=True, window=window).numpy()
    for i, length in enumerate(lengths):
        wanted = expected_of_groups(query[i], *cache[:, i].swapaxes(1, 2), length, window)
        np.testing.assert_allclose(y[i], wanted, 0, tolerance)


@pytest.mark.parametrize(("queries", "window"), [(1, 0), (90, 0), (90, 300)])
def test_the_number_of_threads_changes_no_result(create_plugin, queries, window):
    arrays = normal((1, queries, 3, 32), (1, 1, 1000, 32), (1, 1, 1000, 32))
    results = []
    for threads in (1, 7):
        device = create_plugin(threads=threads).device(0)
        operands = (fc.asarray(x, device=device) for x in arrays)
        results.append(ops.grouped_attention(*operands, causal=True, window=window).numpy())
    np.testing.assert_array_equal(*results)
