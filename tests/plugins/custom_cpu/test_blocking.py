"""Shapes that cross the plugin's own tile, block and task boundaries.

The values are small whole numbers, so every order of summation gives NumPy's result exactly.
"""

import itertools

import numpy as np
import pytest

import framework_core as fc
from framework_core import functional
from framework_core.tensor import ops

LAYOUTS = ("rows", "columns", "gaps")


def whole_numbers(shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).integers(-2, 3, shape).astype(dtype)


def place(values, layout, device):
    """`values` on the device: row-major, with the last two axes swapped, or reversed with gaps."""
    if layout == "rows":
        return fc.asarray(values, device=device)
    if layout == "columns":
        return fc.asarray(values.swapaxes(-1, -2).copy(), device=device).mT
    return fc.asarray(values[..., ::-1].repeat(2, -1), device=device)[..., ::-2]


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
