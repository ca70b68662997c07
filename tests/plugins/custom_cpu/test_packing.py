"""Constant weights are packed once, and the copy belongs to the constant."""

import threading
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from support.layouts import LAYOUTS, whole_numbers
from support.packing import frozen, packed_bytes

import framework_core as fc
from framework_core import functional
from framework_core.core.tensor import ops


def check_product(x, weight, values):
    y = fc.asarray(x, device=weight.device) @ weight
    np.testing.assert_array_equal(y.numpy(), x.astype(np.float64) @ values.astype(np.float64))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, np.int16])
@pytest.mark.parametrize(("k", "n"), [(70, 125), (530, 150)])
def test_one_copy_serves_every_number_of_rows(device, k, n, dtype, layout):
    values = whole_numbers((k, n), dtype)
    weight, sizes = frozen(values, device, layout), set()
    for m in (5, 1, 2, 16, 151):
        check_product(whole_numbers((m, k), dtype), weight, values)
        sizes.add(packed_bytes(device))
    (size,) = sizes
    assert 1 <= size / (k * n * max(values.itemsize, 4)) < 1.25


def test_the_ops_share_a_copy_and_it_goes_with_its_constant(device):
    values, x = whole_numbers((64, 64)), whole_numbers((5, 64))
    weight, given = frozen(values, device), fc.asarray(x, device=device)
    check_product(x, weight, values)
    y = functional.linear(given, weight, residual=given)
    z = functional.feed_forward(given, weight, None, weight, activation="relu")
    np.testing.assert_array_equal(y.numpy(), x @ values + x)
    np.testing.assert_array_equal(z.numpy(), np.maximum(x @ values, 0) @ values)
    assert packed_bytes(device) == values.nbytes
    del weight
    assert packed_bytes(device) == 0


def test_other_weights_are_read_afresh(device):
    values, x = whole_numbers((64, 64)), whole_numbers((20, 64))
    weight = fc.asarray(values, device=device)
    check_product(x, weight, values)
    weight += 1
    check_product(x, weight, values + 1)
    assert packed_bytes(device) == 0


def test_a_new_constant_never_meets_the_copy_of_an_old_one(device):
    for seed in range(4):
        values = whole_numbers((64, 64), seed=seed)
        check_product(whole_numbers((5, 64)), frozen(values, device), values)
        device.synchronize()


def test_each_view_has_its_own_copy_and_their_total_is_bounded(device):
    values, x = whole_numbers((128, 128)), whole_numbers((7, 96))
    weight = frozen(values, device)
    for start in range(16):
        part = np.s_[start : start + 96, :96]
        check_product(x, weight[part], values[part])
        check_product(x, weight[part].T, values[part].T)
    assert 4 * values.nbytes < packed_bytes(device) <= 5 * values.nbytes


def test_without_room_for_a_copy_the_result_is_the_same(create_plugin):
    rng = np.random.default_rng(0)
    values, x = rng.standard_normal((1024, 1024), np.float32), rng.random((9, 1024), np.float32)
    results = {}
    for limit in (6 << 20, 16 << 20):
        device = create_plugin(threads=2, memory_limit=limit).device(0)
        weight = frozen(values, device)
        y = (fc.asarray(x, device=device) @ weight).numpy()
        results[packed_bytes(device)] = y
    assert list(results) == [0, values.nbytes]
    np.testing.assert_array_equal(*results.values())
    np.testing.assert_allclose(results[0], x.astype(np.float64) @ values, 0, 1e-4)


def test_a_device_that_holds_much_keeps_its_copies_and_makes_no_more(create_plugin):
    device = create_plugin(packing_limit=9 << 20).device(0)
    values, x = whole_numbers((512, 1024)), whole_numbers((9, 512))
    first = frozen(values, device)
    check_product(x, first, values)
    others = [frozen(values, device) for _ in range(3)]
    for weight in (first, *others):
        check_product(x, weight, values)
    assert packed_bytes(device) == values.nbytes


@pytest.mark.parametrize("layout", ["rows", "columns"])
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize(("k", "n"), [(67, 1131), (2101, 37), (261, 4133)])
def test_a_few_rows_read_a_constant_where_it_is(device, k, n, dtype, layout):
    values = whole_numbers((k, n), dtype)
    weight = frozen(values, device, layout)
    for m in (1, 2, 3, 4):
        x = whole_numbers((m, k), dtype)
        bias, residual = whole_numbers((n,), dtype), whole_numbers((m, n), dtype)
        added = [fc.asarray(a, device=device) for a in (bias, residual)] if m % 2 else []
        y = ops.linear(fc.asarray(x, device=device), weight, *added).numpy()
        expected = x.astype(float) @ values.astype(float) + m % 2 * (bias + residual).astype(float)
        np.testing.assert_array_equal(y, expected.astype(dtype))
    assert packed_bytes(device) == 0


def test_copies_give_way_to_an_allocation_while_other_streams_read_them(create_plugin):
    device = create_plugin(threads=2, memory_limit=12 << 20).device(0)
    values, done = whole_numbers((1024, 1024)), threading.Event()
    weight, x = frozen(values, device), whole_numbers((5, 1024))
    check_product(x, weight, values)
    assert packed_bytes(device) == values.nbytes

    def multiply():
        with device.create_stream():
            while not done.is_set():
                check_product(x, weight, values)

    with ThreadPoolExecutor(2) as executor:
        running = [executor.submit(multiply) for _ in range(2)]
        try:
            for _ in range(10):
                large = fc.asarray(np.ones(5 << 20, np.uint8), device=device)
                assert packed_bytes(device) < values.nbytes
                del large
                device.empty_cache()
                check_product(x, weight, values)
        finally:
            done.set()
        for future in running:
            future.result()


def test_streams_that_start_together_make_one_copy(device):
    values, start = whole_numbers((512, 512)), threading.Barrier(4)
    weight = frozen(values, device)
    device.synchronize()

    def work(rows):
        with device.create_stream():
            start.wait()
            check_product(whole_numbers((rows, 512)), weight, values)

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(work, (1, 8, 8, 30)))
    assert packed_bytes(device) == values.nbytes


@pytest.mark.parametrize(
    ("dtype", "layout", "copies"),
    [(np.float32, "rows", 0), (np.float32, "gaps", 1), (np.float16, "rows", 1)],
)
def test_a_convolution_keeps_a_weight_that_it_cannot_read_in_place(device, dtype, layout, copies):
    values = whole_numbers((8, 4, 3, 3), dtype)
    weight = frozen(values, device, layout)
    for side in (5, 9):
        x = whole_numbers((2, 4, side, side), dtype)
        windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (2, 3))
        y = functional.conv2d(fc.asarray(x, device=device), weight)
        np.testing.assert_array_equal(y.numpy(), np.einsum("nchwij,fcij->nfhw", windows, values))
        assert packed_bytes(device) == copies * values.size * 4
