"""A compiler of fixed shapes gets padded lengths, and the results stay NumPy's."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import interpreter

import framework_core as fc
from framework_core.core.tensor import ops
from framework_core.graph.buckets import bucket_of

RNG = np.random.default_rng(0)
TABLE = RNG.normal(size=(46, 4)).astype(np.float32)
#: Two as they are, three in the bucket 20, and one whose bucket would overrun the table.
LENGTHS = (5, 9, 17, 20, 19, 5, 45)


def softmax(xp, x, axis=-1):
    if xp is fc:
        return ops.softmax(x, axis=axis)
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def transposed(xp, x):
    return xp.permute_dims(x, (0, 2, 1))


def attention(xp, x, table, causal=False):
    x = x / xp.sum(x * x, axis=-1, keepdims=True)  # NaN in the padding
    if xp is fc:
        return ops.attention(x, x, x, scale=1.0, causal=causal)
    seen = np.tri(x.shape[1]) > 0 if causal else True
    return softmax(np, np.where(seen, x @ transposed(np, x), -np.inf)) @ x


def into_a_table(xp, x, table):
    y = table + 0
    y[: x.shape[1]] = x[0]
    return y


def looked_up(xp, x, table):
    indices = xp.astype(x[0, :, 0] == 0, xp.int64) * 1000 + 3  # out of range in the padding
    return xp.take(table, indices, axis=0)


PADDED = {
    "attention": attention,
    "causal attention": lambda xp, x, t: attention(xp, x, t, causal=True),
    "a softmax": lambda xp, x, t: softmax(xp, x + 1, 1),
    "a product": lambda xp, x, t: transposed(xp, x + 1) @ (x + 2),
    "positions": lambda xp, x, t: (
        (x + t[: x.shape[1]]) * xp.arange(x.shape[1], device=x.device)[:, None]
    ),
    "the length": lambda xp, x, t: xp.sum(x + 1, axis=1) / x.shape[1] ** 0.5,
    "a mean": lambda xp, x, t: xp.mean(x + 1, axis=(0, 1)),
    "extremes": lambda xp, x, t: xp.max(-xp.abs(x), axis=1) + xp.min(xp.abs(x), axis=1),
    "truths": lambda xp, x, t: xp.all(x != 0, axis=1) & ~xp.any(x == 0, axis=1),
    "merged rows": lambda xp, x, t: xp.reshape(xp.reshape(x, (-1, 4)) @ t[:4], x.shape) + 1,
    "a sum of merged rows": lambda xp, x, t: xp.sum(xp.reshape(x + 1, (-1, 2)), axis=0),
    "halves": lambda xp, x, t: xp.concat([-x[..., 2:], x[..., :2]], axis=-1) * x,
    "indices": looked_up,
    "a position": lambda xp, x, t: xp.argmin(xp.abs(x), axis=1),
    "a position among ties": lambda xp, x, t: xp.argmax(x * 0 - np.inf, axis=1, keepdims=True),
    "a position in a row": lambda xp, x, t: xp.argmax(xp.reshape(-xp.abs(x), (2, -1)), axis=1),
    "a product of elements": lambda xp, x, t: xp.prod(xp.tanh(x) / 4 + 1, axis=1),
}
EXACT = {
    "the last row": lambda xp, x, t: (x + 1)[:, -1] * 2,
    "a reversal": lambda xp, x, t: xp.flip(x + 1, axis=1) * 2,
    "a longer axis": lambda xp, x, t: xp.concat([x, x], axis=1) * 2,
    "a sort": lambda xp, x, t: xp.sort(x + 1, axis=1) * 2,
    "a position in all rows": lambda xp, x, t: xp.argmin(xp.abs(x)),
    "a row by its index": lambda xp, x, t: xp.take(x + 1, xp.argmax(t[:1, :2], axis=1) - 2, axis=1),
    "a flat result": lambda xp, x, t: xp.reshape(x, (-1,)) * 2 + 1,
    "another reading": lambda xp, x, t: xp.reshape(x + 1, (2, 4, -1)) * 2,
    "rows in another order": lambda xp, x, t: xp.sum(
        xp.reshape(x, (-1, 4)) * xp.reshape(xp.permute_dims(x, (1, 0, 2)), (-1, 4)), axis=0
    ),
    "a write to a table": into_a_table,
}


def compiled_lengths(function, lengths=LENGTHS, compiler=None):
    """Checks each result, and gives the lengths at which something was compiled."""
    compiler = compiler or interpreter.Interpreter(inner_copies=True)
    device = interpreter.create(compiler, kernels=["copy"])
    table, found = fc.asarray(TABLE, device=device), []
    static = fc.to_static(lambda x: function(fc, x, table), dynamic_axes={0: [1]})
    for n in lengths:
        x, before = RNG.normal(size=(2, n, 4)).astype(np.float32), len(compiler.graphs)
        with fc.fallback("error"):
            actual = static(fc.asarray(x, device=device)).numpy()
        expected = function(np, x, TABLE)
        assert actual.shape == expected.shape
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-3)
        found += [n] * (len(compiler.graphs) > before)
    return found


@pytest.mark.parametrize("name", PADDED)
def test_the_lengths_of_a_bucket_share_a_compilation(name):
    assert compiled_lengths(PADDED[name]) == [5, 9, 17, 45]


@pytest.mark.parametrize("name", EXACT)
def test_what_padding_would_change_is_compiled_for_each_length(name):
    assert compiled_lengths(EXACT[name]) == [5, 9, 17, 20, 19, 45]


def test_a_device_that_could_not_mask_gets_the_true_lengths():
    compiler = interpreter.Interpreter(lambda call: None if call.op == "dsdk.where" else 0)
    assert compiled_lengths(PADDED["a product"], compiler=compiler) == [5, 9, 17, 20, 19, 45]
    assert len(compiler.graphs) == 6  # and none for a bucket


@given(st.integers(1, 2**40))
def test_a_bucket_adds_less_than_a_quarter(n):
    assert n <= bucket_of(n) == bucket_of(bucket_of(n)) < 1.25 * n


STEPS = [
    lambda xp, x, axis: xp.cos(x),
    lambda xp, x, axis: x + xp.sum(x, axis=axis, keepdims=True),
    lambda xp, x, axis: x - xp.mean(x, axis=axis, keepdims=True),
    lambda xp, x, axis: xp.min(x, axis=axis, keepdims=True) - x,
    lambda xp, x, axis: softmax(xp, xp.tanh(x), axis),
    lambda xp, x, axis: xp.moveaxis(x, axis, 0),
    lambda xp, x, axis: xp.flip(x, axis=axis),
    lambda xp, x, axis: xp.cumulative_sum(x, axis=axis),
    lambda xp, x, axis: x[(slice(None),) * axis + (slice(None, None, 2),)],
    lambda xp, x, axis: x[(slice(None),) * axis + (slice(1),)],
    lambda xp, x, axis: xp.concat([x, -x], axis=axis),
    lambda xp, x, axis: xp.reshape(x, (1, -1, x.shape[2])),
    lambda xp, x, axis: xp.reshape(x, (x.shape[axis], -1, 1)),
    lambda xp, x, axis: xp.reshape(xp.sin(xp.reshape(x, (-1,))), x.shape),
    lambda xp, x, axis: xp.tanh(x) @ transposed(xp, xp.cos(x)),
]


@settings(max_examples=40)
@given(st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 2)), min_size=1, max_size=5))
def test_random_programs_give_the_same_results(steps):
    def program(xp, x, table):
        for step, axis in steps:
            x = step(xp, x, axis)
        return xp.tanh(x) + 1

    assert compiled_lengths(program, (5, 7, 9, 11))[0] == 5
