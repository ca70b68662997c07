import gc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.spy import is_a
from support.work import keep_busy

import device_sdk as sdk
import framework_core as fc
from device_sdk._native import Layout
from device_sdk.abi import C

MIB = 1 << 20


def empty(size, device):
    return fc.empty(size, dtype=fc.uint8, device=device)


def test_freed_memory_is_reused_without_asking_the_plugin(spy):
    watched = spy()
    device = watched.create().device()
    for _ in range(50):
        empty(1000, device)
    assert watched.calls.count("allocate") == 1
    stats = device.memory_stats()
    assert (stats.allocations, stats.cache_hits, stats.allocated) == (50, 49, 0)
    assert stats.reserved == stats.peak_allocated == 1024
    device.empty_cache()
    assert device.memory_stats().reserved == 0
    assert "allocate" not in watched.live


@given(st.lists(st.integers(0, 3 * MIB), max_size=8))
def test_statistics_follow_live_tensors_and_rounding_wastes_an_eighth(sizes):
    device = sdk.get_device()
    gc.disable()
    try:
        before = device.memory_stats().allocated
        tensors = [empty(size, device) for size in sizes]
        taken = device.memory_stats().allocated - before
        assert sum(sizes) <= taken <= sum(max(256, size * 9 // 8) for size in sizes if size)
        del tensors
        assert device.memory_stats().allocated == before
    finally:
        gc.enable()


def test_a_view_keeps_its_memory(spy):
    device = spy().create().device()
    view = fc.asarray(np.arange(100), device=device)[90:]
    fc.full(100, -1, device=device)
    assert view.tolist() == list(range(90, 100))


def test_out_of_memory_releases_the_cache_and_retries(spy):
    device = spy().create(memory_limit=str(10 * MIB)).device()
    fc.ones(6 * MIB, dtype=fc.uint8, device=device)
    kept = empty(7 * MIB, device)
    assert device.memory_stats().retries == 1
    with pytest.raises(
        MemoryError, match=f"cannot allocate {5 * MIB} bytes, with {7 * MIB} in use"
    ):
        empty(5 * MIB, device)
    del kept
    assert empty(10 * MIB - 4096, device).size


def test_the_exact_size_is_tried_when_the_rounded_one_does_not_fit(spy):
    device = spy().create(memory_limit=str(8 * MIB + 4096)).device()
    assert empty(8 * MIB + 64, device).size


def test_the_largest_allocation_is_refused_at_once():
    with pytest.raises(sdk.OutOfMemoryError):
        fc.empty(2**58)
    with pytest.raises(ValueError, match=r"2\^62"):
        fc.empty((2**40, 2**40))


def test_memory_is_not_cached_if_the_device_forbids_it(spy):
    def hook(slot, arguments, proceed):
        result = proceed()
        if slot == "describe_device":
            arguments[2].flags = C.DSDK_DEVICE_NO_CACHING
        return result

    watched = spy(hook=hook)
    device = watched.create().device()
    for _ in range(5):
        fc.ones(100, device=device)
    device.synchronize()
    assert watched.calls.count("allocate") == watched.calls.count("deallocate") == 5


def test_memory_that_another_stream_still_uses_is_not_reused(spy):
    device = spy().create().device()
    x = fc.asarray(np.full(5000, 7.0), device=device)
    device.synchronize()
    with device.create_stream():
        keep_busy(device)
        y = x + 1
    del x
    others = [fc.zeros(5000, device=device) for _ in range(3)]
    device.synchronize()
    assert (y.numpy() == 8).all()
    hits = device.memory_stats().cache_hits
    others.append(fc.zeros(5000, device=device))
    assert device.memory_stats().cache_hits == hits + 1


def test_a_cache_of_ever_changing_sizes_stays_bounded(spy):
    device = spy().create().device()
    for size in np.geomspace(MIB, 40 * MIB, 200).astype(int).tolist():
        empty(size, device)
        assert device.memory_stats().reserved < (64 + 3 * 45 + 45) * MIB


def test_constant_memory_is_marked_refuses_writes_and_is_not_reused(spy):
    flags = []

    def hook(slot, arguments, proceed):
        if slot == "prepare":
            flags.append(arguments[1].inputs[0].flags)
        return proceed()

    watched = spy(hook=hook)
    x = fc.asarray(np.ones(4), device=watched.create().device())
    fc.exp(x)
    x._freeze()
    fc.exp(x)
    assert flags == [0, C.DSDK_TENSOR_CONSTANT]
    with pytest.raises(ValueError, match="constant"):
        x[1:] += 1
    device = x.device
    del x
    gc.collect()
    device.synchronize()
    assert "deallocate" in watched.calls


def test_a_view_cannot_leave_its_allocation():
    x = fc.zeros(10, dtype=fc.float32)
    for layout, shift in [((11,), 0), ((10,), 4), ((1,), -4), ((1,), 2), ((1,), 2**62)]:
        with pytest.raises(ValueError, match="outside"):
            x._view(Layout(x.dtype, layout), shift)


def test_a_device_without_statistics_says_so(spy):
    def edit(table):
        if is_a(table, "dsdk_memory_table"):
            table.size = 8

    free, total = sdk.get_device().memory_capacity()
    assert 0 < free <= total
    with pytest.raises(sdk.UnsupportedError):
        spy(edit=edit).create().device().memory_capacity()
