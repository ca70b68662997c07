"""The 8-bit kernels on the installed runtime."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from plugins.opencl_gpu.cases import check
from plugins.opencl_gpu.driver import Constant, Driver
from plugins.opencl_gpu.int8_cases import float32, int8, int32, uint8
from support import SAMPLED, windows

from plugins.opencl_gpu import int8_cases as cases

TINY = np.finfo(float32).tiny
whole_job_only = pytest.mark.skipif(SAMPLED, reason="it builds a program of its own")


@pytest.fixture(
    scope="module",
    params=["cpu", *[pytest.param("gpu", marks=pytest.mark.heavy)] * (not SAMPLED)],
)
def driver(request):
    return Driver(variant=request.param)


def test_conversions_agree_with_numpy(driver):
    cases.conversions(driver)
    cases.ranges(driver)


def test_quotients_near_ties_round_as_ieee_division_does(driver):
    cases.check_ties(driver)


@given(st.lists(st.floats(width=32), min_size=1, max_size=20))
def test_dynamic_quantize_of_any_floats(driver, values):
    cases.check_dynamic(driver, np.array(values, float32))


def test_the_smallest_range_that_has_a_scale_of_its_own(driver):
    least = np.array([255 * TINY], float32)
    for x in (least, np.nextafter(least, 0)):
        cases.check_dynamic(driver, x)


@pytest.mark.heavy
@settings(max_examples=25)
@given(st.integers(1, 270), st.integers(0, 600), st.integers(1, 140), st.integers(0, 59))
def test_products_of_any_shape(driver, m, k, n, turn):
    cases.check_matmul(driver, m, k, n, turn)


@pytest.mark.heavy
@pytest.mark.parametrize(("m", "k", "n"), [(70, 1031, 1100), (1, 40_001, 1)])
def test_the_largest_products_are_exact_and_wrap(driver, m, k, n):
    a, b = np.full((m, k), 255, uint8), np.full((k, n), -128, int8)
    inputs = [a, b, None, np.full(n, 127, int8)]
    check(driver, "integer_matmul", inputs, np.full((m, n), -255 * 255 * k), int32)


@pytest.mark.heavy
def test_a_constant_weight_is_packed_once_for_any_rows_and_zero_points(driver):
    driver = Driver(variant=driver.device.profile.variant)
    weight = cases.whole_range((33, 128), int8, 1).view(Constant)
    for rows in (1, 7, 300):
        x, zero = cases.whole_range((rows, 33), uint8), cases.whole_range((128,), int8)
        expected = x @ (np.asarray(weight, np.int64) - zero)
        check(driver, "integer_matmul", [x, weight, None, zero], expected, int32)
        free, total = driver.device.statistics()
        assert total - free == weight.nbytes


@pytest.mark.heavy
@whole_job_only
@settings(max_examples=100)
@given(windows.layers(), st.integers(0, 59))
def test_convolutions_of_any_geometry(driver, layer, turn):
    cases.check_convolution(driver, *layer, turn)


@pytest.mark.heavy
@whole_job_only
def test_three_programs_serve_every_shape_and_signedness(driver):
    for turn, layer in enumerate(windows.LAYERS):
        cases.check_convolution(driver, *layer, turn)
    for family in cases.FAMILIES:
        family(driver)
    assert sum("bytes.cl" in files for files, *_ in driver.device.programs) == 3
