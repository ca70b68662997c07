"""bfloat16 products, which AVX-512 BF16 takes two terms at a time."""

import itertools

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support.layouts import LAYOUTS, place, whole_numbers
from support.packing import frozen

import framework_core as fc
from framework_core.core.tensor import ops


def rounded(x):
    return x.astype(np.float32).astype(bfloat16).astype(np.float64)


def exact(tensor):
    return tensor.numpy().astype(np.float64)


@pytest.mark.parametrize(
    ("m", "k", "n"), [(1, 1, 1), (7, 3, 33), (2, 513, 70), (55, 1031, 290), (1100, 600, 20)]
)
def test_matmul_in_every_layout(device, m, k, n):
    a, b = whole_numbers((m, k), bfloat16), whole_numbers((k, n), bfloat16, 1)
    expected = rounded(a.astype(float) @ b.astype(float))
    for left, right, put in itertools.product(LAYOUTS, LAYOUTS, (False, True)):
        weight = frozen(b, device, right) if put else place(b, right, device)
        out = place(np.full((m, n), np.nan, bfloat16), left, device)
        np.testing.assert_array_equal(
            exact(ops.matmul(place(a, left, device), weight, out=out)), expected
        )


def test_linear_rounds_once_after_its_bias_activation_and_residual(device):
    arrays = [whole_numbers(s, bfloat16) for s in ((20, 701), (701, 90), (90,), (20, 90))]
    x, weight, bias, residual = (a.astype(float) for a in arrays)
    y = ops.linear(*(fc.asarray(a, device=device) for a in arrays), activation="relu")
    np.testing.assert_array_equal(exact(y), rounded(np.maximum(x @ weight + bias, 0) + residual))


@pytest.mark.parametrize("is_constant", [False, True])
@pytest.mark.parametrize(("left", "right"), [(-130, 100), (100, -130), (-64, -64), (-50, -80)])
def test_subnormal_factors_and_sums_are_kept(device, left, right, is_constant):
    """The instruction flushes them. Each lies in one corner of a matrix that is otherwise usual."""
    a, b = whole_numbers((60, 600), float), whole_numbers((600, 200), float)
    a[57], b[:, 150] = 0, 0
    a[57, 599], b[599, 150] = 2.0**left, 2.0**right
    b[599, :150], b[599, 151:] = 0, 0
    weight = (frozen if is_constant else fc.asarray)(b.astype(bfloat16), device=device)
    y = exact(fc.asarray(a.astype(bfloat16), device=device) @ weight)
    assert y[57, 150] == 2.0 ** (left + right)
    np.testing.assert_array_equal(y, rounded(a @ b))


def test_an_infinity_in_the_odd_last_term_meets_no_padding(device):
    a, b = np.ones((13, 65), bfloat16), np.ones((65, 40), bfloat16)
    a[:, -1], b[-1] = np.inf, np.inf
    y = fc.asarray(a, device=device) @ fc.asarray(b, device=device)
    np.testing.assert_array_equal(exact(y), np.full((13, 40), np.inf))
