"""Shapes that cross the plugin's own tile, block and task boundaries.

The values are small whole numbers, so every order of summation gives NumPy's result exactly.
"""

import itertools

import numpy as np
import pytest
from support.layouts import LAYOUTS, place, whole_numbers

import framework_core as fc
from framework_core import functional
from framework_core.core.tensor import ops


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, np.int16, np.uint8])
@pytest.mark.parametrize(
    ("m", "k", "n"),
    [(1, 70, 1100), (5, 67, 1030), (13, 130, 101), (401, 530, 37), (50, 1030, 270), (200, 90, 1)],
)
def test_matmul_in_every_layout(device, m, k, n, dtype):
    a, b = whole_numbers((m, k), dtype), whole_numbers((k, n), dtype, 1)
    expected = (a.astype(np.float64) @ b.astype(np.float64)).astype(np.int64).astype(dtype)
    lefts, rights = ([place(x, layout, device) for layout in LAYOUTS] for x in (a, b))
    for left, right, layout in itertools.product(lefts, rights, LAYOUTS):
        out = place(np.full((m, n), 7, dtype), layout, device)
        np.testing.assert_array_equal(ops.matmul(left, right, out=out).numpy(), expected)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("m", [1, 9, 400])
def test_linear_adds_the_bias_once_and_activates_after_the_last_term(device, m, dtype, layout):
    x, weight, bias = (whole_numbers(shape) for shape in ((m, 1100), (1100, 150), (150,)))
    given = (fc.asarray(t.astype(dtype), device=device) for t in (x, bias))
    y = functional.linear(
        next(given), place(weight.astype(dtype), layout, device), next(given), activation="relu"
    )
    np.testing.assert_array_equal(y.numpy(), np.maximum(x @ weight + bias, 0))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(("m", "k", "n"), [(3, 4, 7), (2, 300, 1), (2, 300, 70), (150, 300, 70)])
def test_linear_adds_the_residual_once_after_the_activation(device, m, k, n, dtype, layout):
    arrays = [whole_numbers(shape, dtype) for shape in ((m, k), (k, n), (m, n))]
    x, weight, residual = (place(a, layout, device) for a in arrays)
    out = place(np.zeros((m, n), dtype), layout, device)
    ops.linear(x, weight, None, residual, activation="relu", out=out)
    np.testing.assert_array_equal(out.numpy(), np.maximum(arrays[0] @ arrays[1], 0) + arrays[2])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("m", "hidden"), [(2, 5), (16, 300), (515, 2100)])  # the last has 3 bands
def test_feed_forward_covers_every_band_of_rows(device, m, hidden, layout):
    shapes = (m, 9), (9, hidden), (1, hidden), (hidden, 20), (1, 20), (m, 20)
    x, w1, b1, w2, b2, residual = arrays = [whole_numbers(shape) for shape in shapes]
    given = [place(a, layout, device) for a in arrays]
    given[2], given[4] = given[2][0], given[4][0]
    y = functional.feed_forward(*given[:-1], residual=given[-1], activation="relu")
    np.testing.assert_array_equal(y.numpy(), np.maximum(x @ w1 + b1, 0) @ w2 + b2 + residual)


def test_attention_heads_multiply_as_views(device):
    values = whole_numbers((3, 50, 4, 32))
    heads = fc.permute_dims(fc.asarray(values, device=device), (0, 2, 1, 3))
    expected = np.einsum("bqhd,bkhd->bhqk", values, values)
    np.testing.assert_array_equal((heads @ heads.mT).numpy(), expected)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [np.float32, np.int16])
@pytest.mark.parametrize("shape", [(3, 70, 1100), (2, 40_000, 3), (40, 37, 50)])
def test_reductions_and_scans_along_every_axis(device, shape, dtype, layout):
    values = whole_numbers(shape, dtype)
    values.flat[::4999] = np.arange(values.flat[::4999].size) % 7
    x = place(values, layout, device)
    for axes in [(0,), (1,), (2,), (0, 1), (0, 2), (1, 2), (0, 1, 2)]:
        np.testing.assert_array_equal(ops.sum(x, axes=axes).numpy(), values.sum(axes, dtype))
        np.testing.assert_array_equal(ops.max(x, axes=axes).numpy(), values.max(axes))
    for axis in range(3):
        np.testing.assert_array_equal(ops.argmax(x, axis=axis).numpy(), values.argmax(axis))
        np.testing.assert_array_equal(ops.cumsum(x, axis=axis).numpy(), values.cumsum(axis, dtype))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("shape", [(301, 384), (70, 1500), (20_000, 3)])
def test_elementwise_ops_on_broadcast_and_transposed_operands(device, shape, dtype):
    values = whole_numbers(shape, dtype)
    for layout, out_layout in itertools.product(LAYOUTS, LAYOUTS):
        x, out = place(values, layout, device), place(np.zeros_like(values), out_layout, device)
        for part in (np.s_[:1], np.s_[:, :1], np.s_[::-1]):
            actual = ops.subtract(x, x[part], out=out).numpy()
            np.testing.assert_array_equal(actual, values - values[part])


def test_one_other_exponent_among_squares_is_honoured(device):
    for position in (0, 1, 1023, 1024, 2999):
        exponents = np.full(3000, 2, np.float32)
        exponents[position] = 5
        y = fc.pow(3.0, fc.asarray(exponents, device=device))
        np.testing.assert_array_equal(y.numpy(), 3**exponents)


def test_sixteen_axes_that_cannot_be_merged(device):
    values = whole_numbers((2,) * 16)
    x = fc.asarray(values, device=device)
    turned = fc.permute_dims(x, tuple(range(16))[::-1])
    np.testing.assert_array_equal((x + turned).numpy(), values + values.T)
    np.testing.assert_array_equal((x @ turned).numpy(), values @ values.T)
    odd = tuple(range(1, 16, 2))
    np.testing.assert_array_equal(fc.sum(turned, axis=odd).numpy(), values.T.sum(odd))


@pytest.mark.heavy
def test_positions_past_2_to_the_31(create_plugin):
    count = 2**31 + 5
    x = fc.ones((count,), dtype=fc.uint8, device=create_plugin().device(0))
    x[-2] = 7
    x += x
    assert fc.argmax(x).item() == count - 2
    assert ops.sum(x).item() == (2 * count + 12) % 256
    assert fc.take(x, fc.asarray([count - 2, -1], device=x.device)).tolist() == [14, 2]
