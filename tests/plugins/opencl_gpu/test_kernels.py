"""The kernels on the installed runtime. Conformance covers the other dtypes."""

import dataclasses
import functools
import math

import numpy as np
import pyopencl as cl
import pytest
from device_sdk_opencl_gpu.kernels import KERNELS
from plugins.opencl_gpu.driver import Driver

import framework_core as fc
from device_sdk import UnsupportedError, dtypes
from device_sdk.ops import PRIMITIVES
from plugins.opencl_gpu import cases

driver_for = functools.cache(Driver)


@pytest.mark.parametrize("family", cases.FAMILIES)
def test_the_cpu_variant_agrees_with_numpy(family):
    family(driver_for(variant="cpu"), dtypes.float32)


@pytest.mark.parametrize("family", [cases.reductions, cases.products])
def test_the_gpu_variant_agrees_with_numpy(family):
    family(driver_for(variant="gpu"), dtypes.float32)


def test_gelu_is_within_three_epsilons_of_its_argument():
    x = np.append(np.linspace(-12, 12, 50_001), [1e-30, -1e-30, 3e38, -3e38]).astype(np.float32)
    expected = [value / 2 * math.erfc(-value / math.sqrt(2)) for value in x.tolist()]
    actual = driver_for(variant="cpu").run("gelu", [x], np.empty_like(x))
    assert (abs(actual - np.array(expected)) <= 3 * np.finfo(np.float32).eps * abs(x)).all()


def test_every_primitive_has_a_kernel():
    assert {f"dsdk.{op}" for op in PRIMITIVES} <= {kernel.op for kernel in KERNELS}


def test_a_new_shape_causes_no_new_build():
    driver = Driver(variant="cpu")

    def run(m, k, n):
        a, b = cases.draw((m, k), dtypes.float32), cases.draw((n, k), dtypes.float32).T
        cases.check(driver, "matmul", [a, b], a @ b, a.dtype)
        cases.check(driver, "copy", [b], b, a.dtype)
        cases.check(driver, "add", [b, b], b + b, a.dtype)
        cases.check(driver, "sum", [a], a.sum(1, keepdims=True), a.dtype, axes=(1,))
        return len(driver.device.programs)

    assert [run(*shape) for shape in [(2, 2, 2), (1, 70000, 1), (90, 50, 70), (1, 3, 9)]] == [4] * 4


def test_float64_is_declined_where_it_is_absent():
    driver = Driver(variant="cpu")
    driver.device.profile = dataclasses.replace(driver.device.profile, has_float64=False)
    x = np.arange(5.0)
    for op, inputs in [("add", [x, x]), ("cast", [x.astype(np.float32)]), ("iota", [])]:
        with pytest.raises(UnsupportedError, match="no float64"):
            driver.prepare(op, inputs, x)
    cases.check(driver, "cast", [x.astype(np.float32)], x, dtypes.float16)


def test_an_operand_that_spans_2_to_the_31_gets_64_bit_indices():
    driver, x = Driver(variant="cpu"), np.zeros(2, np.float32)
    far = np.lib.stride_tricks.as_strided(x, (2,), (4 * 2**31,))  # prepared, and never read
    driver.prepare("negative", [far], x)
    assert [program.index_dtype for program in driver.device.programs.values()] == [np.int64]


def test_a_kernel_that_needs_a_smaller_work_group_gets_one(monkeypatch):
    driver, x = Driver(variant="gpu"), np.arange(1000, dtype=np.float32)
    monkeypatch.setattr(cl.Kernel, "get_work_group_info", lambda kernel, query, device: 200)
    cases.check(driver, "negative", [x], -x, x.dtype)
    assert [program.group for program in driver.device.programs.values()] == [128]


def test_scatter_add_gives_the_bits_of_a_sum_in_order():
    rng = np.random.default_rng(0)
    indices, updates = rng.integers(0, 7, 5000), rng.standard_normal(5000, np.float32)
    expected = np.zeros(7, np.float32)
    np.add.at(expected, indices, updates)
    inputs = [np.zeros(7, np.float32), indices, updates]
    cases.check(driver_for(variant="cpu"), "scatter_add", inputs, expected, updates.dtype, axis=0)


@pytest.mark.heavy
def test_more_than_2_to_the_31_elements(open_device):
    x = fc.zeros(2**31 + 3, dtype=fc.uint8, device=open_device())
    x[-2:] = 5
    x += 1
    assert x[-4:].tolist() == [1, 1, 6, 6]
    assert fc.argmax(x).item() == 2**31 + 1
