"""Products with 4- and 8-bit weights across their forms and blocks, on values that are exact."""

import ml_dtypes
import numpy as np
import pytest
from support.layouts import LAYOUTS, place, whole_numbers
from support.packing import frozen, packed_bytes

import device_sdk
import framework_core as fc
from framework_core.core.tensor import ops


def matrix(n, k, bits=4, group_size=32, zero_points=None, dtype=np.float32, seed=0):
    """The three operands, and the weights that they stand for."""
    rng = np.random.default_rng([seed, n, k])
    levels = rng.integers(0, 2**bits, (n, k), np.uint8)
    scales = rng.choice([-0.5, 0.5, 1], (n, k // group_size)).astype(dtype)
    zeros = rng.integers(0, 2**bits, scales.shape).astype(zero_points) if zero_points else None
    middles = zeros.repeat(group_size, 1) if zero_points else 2 ** (bits - 1)
    weights = (levels.astype(float) - middles) * scales.astype(float).repeat(group_size, 1)
    packed = levels[:, 0::2] | levels[:, 1::2] << 4 if bits == 4 else levels
    return (packed, scales, zeros), weights


def roundable(m, k):
    """Every 16 values have a 127, so rounding them to int8 changes nothing."""
    x = whole_numbers((m, k))
    x[:, 5::16] = np.where(x[:, 5::16] < 0, -127, 127)
    return x


def placed(arrays, device, layout="rows"):
    return [None if x is None else place(x, layout, device) for x in arrays]


@pytest.mark.parametrize("input_bits", [0, 8])
@pytest.mark.parametrize(
    ("bits", "group_size", "k", "zero_points"),
    [
        (4, 32, 576, None),
        (4, 16, 304, np.uint8),
        (4, 256, 768, np.float32),
        (8, 32, 288, None),
        (8, 64, 320, np.uint8),
    ],
)
def test_every_form_and_layout(device, bits, group_size, k, zero_points, input_bits):
    how = {"bits": bits, "group_size": group_size, "input_bits": input_bits}
    operands, weights = matrix(149, k, bits, group_size, zero_points)
    for m, layout in zip((1, 2, 2, 7, 13, 541, 50), LAYOUTS * 3, strict=False):
        x, bias, residual = roundable(m, k), whole_numbers((149,)), whole_numbers((m, 149))
        out = place(np.zeros_like(residual), layout, device)
        given, added = placed((x, *operands), device, layout), place(residual, layout, device)
        ops.linear_nbits(*given, fc.asarray(bias, device=device), added, out=out, **how)
        np.testing.assert_array_equal(out.numpy(), x @ weights.T + bias + residual)


@pytest.mark.parametrize("m", [1, 9])
@pytest.mark.parametrize("bits", [4, 8])
def test_the_largest_sums_of_bytes_do_not_overflow(device, m, bits):
    signs = np.array([[1, 1, 1, 1], [-1, -1, -1, -1], [1, 1, -1, -1], [1, -1, 1, -1]])
    weight = np.repeat(np.array([[255], [0]], np.uint8), 8 * bits, 1)
    for pattern in signs:
        x = np.tile(127 * pattern, (m, 16)).astype(np.float32)
        operands = placed((x, weight, np.ones((2, 2), np.float32)), device)
        y = ops.linear_nbits(*operands, bits=bits, input_bits=8)
        levels = np.array([2 ** (bits - 1) - 1, -(2 ** (bits - 1))])
        np.testing.assert_array_equal(y.numpy(), x.sum(1, keepdims=True) * levels)


@pytest.mark.parametrize("rows", [slice(1), slice(1, 2), slice(2, 4), slice(None)])
def test_rounding_keeps_nan_in_its_row_and_takes_any_magnitude(device, rows):
    operands, weights = matrix(70, 160)
    x = roundable(5, 160) * np.float32([[1], [0], [2.0**-110], [2.0**100], [1]])
    x[0, 159] = np.nan
    y = ops.linear_nbits(*placed((x[rows], *operands), device), input_bits=8)
    np.testing.assert_array_equal(y.numpy(), x[rows] @ weights.T)


@pytest.mark.parametrize("m", [1, 11, 600])
@pytest.mark.parametrize("input_bits", [0, 8])
def test_the_gated_layer_goes_through_bands_and_keeps_no_copy(device, m, input_bits):
    shapes = (160, 96), (160, 96), (75, 160)
    matrices = [matrix(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    x, residual = roundable(m, 96) / 1024, whole_numbers((m, 75))
    constants = [a if a is None else frozen(a, device) for found, _ in matrices for a in found]
    given, added = placed((x, residual), device)
    y = ops.gated_feed_forward_nbits(given, *constants, added, input_bits=input_bits).numpy()
    gate, up, down = (weights.T for _, weights in matrices)
    hidden = x @ gate / (1 + np.exp(-x @ gate)) * (x @ up)
    steps = np.abs(hidden).reshape(m, 5, 32).max(-1).repeat(32, 1) / 127
    allowed = 1e-3 + (steps / 2 @ np.abs(down) if input_bits else 0)
    assert (np.abs(y - hidden @ down - residual) <= allowed).all()
    assert packed_bytes(device) == 0


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize(("bits", "group_size", "k"), [(4, 32, 1120), (8, 2048, 4096)])
def test_long_rows_are_taken_in_pieces_and_a_bad_index_fails(device, bits, group_size, k, dtype):
    (table, *others), weights = matrix(5, k, bits, group_size, np.uint8, dtype)

    def take(*indices):
        operands = placed((table, np.array(indices), *others), device)
        return ops.take_nbits(*operands, bits=bits, group_size=group_size).numpy()

    np.testing.assert_array_equal(take(4, -5, 2).astype(float), weights[[4, 0, 2]])
    with pytest.raises(device_sdk.OutOfRangeError, match="index 5"):
        take(0, 5)
