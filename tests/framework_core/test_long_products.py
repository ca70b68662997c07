"""Products whose partial results would overflow in a tree, and means whose sums would."""

import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.gradients import leaf
from support.tensors import assert_same

import framework_core as fc
from framework_core import amp
from framework_core.array_api.statistics import integer_mean, running_product

BIG, SMALL = 2.0**100, 2.0**-100
FINITE = [0.0, -0.0, 1.0, -3.0, 0.75, BIG, -BIG, SMALL, 1.5 * SMALL]


def rounded(exact):
    """A fraction as float32."""
    with np.errstate(over="ignore"):
        return np.float32(float(max(min(exact, 2**200), -(2**200))))


@pytest.mark.parametrize(
    ("device", "dtype", "power"),
    [("custom_cpu", np.float32, 1), ("custom_cpu", np.float64, 8), ("opencl_gpu", np.float32, 1)],
)
def test_a_running_product_is_that_of_a_loop(device, dtype, power):
    values = np.array([*FINITE, *FINITE[2:] * 4, math.inf, math.nan])
    x = np.random.default_rng(0).choice(np.copysign(abs(values) ** power, values), (500, 9))
    x[0, :4], x[1, :4] = [0, *[BIG**power] * 3], np.array([SMALL, BIG, BIG, SMALL]) ** power
    with np.errstate(all="ignore"):
        expected = np.cumprod(x.astype(dtype), axis=1)
    actual = fc.cumulative_prod(fc.asarray(x.astype(dtype), device=device), axis=1)
    assert_same(actual, expected, rtol=1e-6)
    numbers = ~np.isnan(expected)
    assert (np.signbit(actual.numpy()) == np.signbit(expected))[numbers].all()


def test_a_running_product_can_recover_and_takes_subnormals():
    x = fc.asarray(np.float32([BIG, BIG, 2.0**-140, 0]))
    assert running_product(x, axis=0, recovers=True).tolist() == [BIG, math.inf, 2.0**60, 0]


@pytest.mark.parametrize(
    ("device", "length"), [*(("custom_cpu", n) for n in (6, 64, 130, 5000)), ("opencl_gpu", 130)]
)
def test_a_product_does_not_depend_on_the_order(device, length):
    x = np.float32([[BIG, SMALL], [BIG, BIG], [1.9, 1 / 1.9]] * 2).reshape(2, 3, 2)
    x = np.tile(x, length // 2)
    x[:, 1, -1] = 0
    expected = np.float32([1, 0, np.prod(x[:, 2].astype(float))])
    assert_same(fc.prod(fc.asarray(x, device=device), axis=(0, 2)), expected, rtol=1e-7 * length)


@settings(max_examples=40)
@given(st.lists(st.sampled_from(FINITE), min_size=1, max_size=7), st.booleans())
def test_gradients_are_the_exact_ones_rounded(values, is_running):
    x, count = leaf(np.abs(values), np.float32), len(values)
    weights = [(i + 1) % 3 if is_running else int(i == count - 1) for i in range(count)]
    if is_running:
        fc.cumulative_prod(x).backward(fc.asarray(weights, dtype=fc.float32))
    else:
        fc.prod(x).backward()

    def slope(k, end):
        return math.prod(Fraction(abs(v)) for i, v in enumerate(values[: end + 1]) if i != k)

    expected = [sum(weights[j] * slope(k, j) for j in range(k, count)) for k in range(count)]
    assert_same(x.grad, np.array([*map(rounded, expected)]), rtol=1e-5, atol=1e-44)


def test_products_and_their_gradients_can_be_captured():
    function = fc.to_static(lambda x: fc.prod(x) + fc.sum(fc.cumulative_prod(x)))
    result = function(x := leaf([2, 0, 3], np.float32))
    result.backward()
    assert (result.item(), x.grad.tolist()) == (2, [1, 14, 0])


def test_autocast_still_widens_a_product():
    with amp.autocast():
        assert_same(fc.prod(fc.full(2, 300, dtype=fc.float16)), np.float32(90000))


@pytest.mark.parametrize("dtype", ["int8", "int32", "uint32", "int64", "uint64"])
def test_an_integer_mean_is_exact(dtype):
    limits = np.iinfo(dtype)
    x = np.random.default_rng(0).integers(limits.min, limits.max, (30, 7), dtype, True)
    x[0], x[1] = limits.min, limits.max
    expected = [int(Fraction(sum(row), 7)) for row in x.tolist()]
    assert_same(integer_mean(fc.asarray(x), 1), np.array(expected, dtype))
