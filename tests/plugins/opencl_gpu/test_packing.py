"""Constant operands of products are packed once, and only while that is safe and affordable."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from plugins.opencl_gpu.cases import check, draw, views
from plugins.opencl_gpu.driver import Constant, Driver

import framework_core as fc
from device_sdk.dtypes import float32
from device_sdk.plugin import Submission


def used(driver):
    free, total = driver.device.statistics()
    return total - free


def multiply(driver, rows, weight):
    x = draw((rows, weight.shape[0]), float32)
    check(driver, "matmul", [x, weight], x @ np.asarray(weight), float32)


@pytest.mark.parametrize("variant", ["cpu", "gpu"])
def test_products_of_any_shape_agree_with_numpy(variant):
    driver = Driver(variant=variant)

    @settings(max_examples=30, deadline=None, derandomize=True)
    @given(st.integers(1, 14), st.integers(1, 140), st.integers(16, 150), st.integers(0, 2))
    def agrees(m, k, n, layout):
        multiply(driver, m, views((k, n), float32)[layout].view(Constant))

    agrees()
    assert used(driver) > 0


def test_one_copy_serves_every_number_of_rows(driver):
    weight = draw((64, 40), float32).T.view(Constant)
    for rows in (1, 7, 300, 1):
        multiply(driver, rows, weight)
        assert used(driver) == weight.nbytes


def test_a_weight_that_may_change_is_not_packed(driver):
    multiply(driver, 7, draw((40, 64), float32))
    assert used(driver) == 0


@pytest.mark.parametrize("memory", [(260_000, 1_000_000), (15 * 2**30, 16 * 2**30)])
def test_a_device_that_is_full_or_holds_a_large_model_reads_the_original(
    driver, monkeypatch, memory
):
    monkeypatch.setattr(driver.device, "statistics", lambda: memory)
    for rows in (1, 7):
        multiply(driver, rows, draw((40, 64), float32).view(Constant))
    monkeypatch.undo()
    assert used(driver) == 0


def test_another_stream_waits_for_the_packing(driver, stall):
    other = driver.device.create_stream()
    x, weight = draw((3, 40), float32), draw((40, 64), float32).view(Constant)
    out = np.zeros((3, 64), float32)
    driver.place(weight, Submission(other, 0))
    assert other.wait(60)
    driver.queue("matmul", [x, weight], out)  # packs, behind the stall
    result = driver.queue("matmul", [x, weight], out, other)
    assert not other.wait(0.05)
    stall()
    assert other.wait(60)
    driver.device.download(out.view(np.uint8).data, result.memory, 0, driver.on)
    assert driver.stream.wait(60)
    np.testing.assert_array_equal(out, x @ np.asarray(weight))


def test_copies_are_bounded_and_go_with_their_allocation(open_device):
    device, values = open_device(variant="cpu"), draw((256, 256), float32)
    x = fc.asarray(values[:2], device=device)

    def free():
        device.synchronize()
        device.empty_cache()
        return device.memory_capacity()[0]

    before = free()
    weight = fc.asarray(values, device=device)
    weight._freeze()
    for n in range(256, 240, -1):
        np.testing.assert_array_equal((x @ weight[:, :n]).numpy(), values[:2] @ values[:, :n])
    assert before - free() == 4 * values.nbytes
    del weight
    assert free() == before
