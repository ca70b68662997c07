"""Ordering, time-outs and failures, as the header states them."""

import gc
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pyopencl as cl
import pytest
from plugins.opencl_gpu.driver import ABSENT

import device_sdk
import framework_core as fc
from device_sdk.plugin import Launch, Operand, QueuedError


def take(driver, index, correlation_id, stream=None):
    x, out = np.zeros(5, np.float32), np.zeros(1, np.float32)
    driver.queue("take", [x, np.array([index])], out, stream, correlation_id, axis=0)


def failure_of(waited):
    """The correlation id and the message that a wait reports, or None."""
    try:
        assert waited.wait(60)
    except QueuedError as failure:
        return failure.correlation_id, str(failure.error)
    return None


def test_the_first_failure_sticks_until_the_stream_reports_it(driver):
    before = driver.stream.record()
    take(driver, 4, 1)
    take(driver, -6, 2)
    event = driver.stream.record()
    take(driver, 9, 3)
    first = (2, "index -6 is out of range for an axis of 5")
    assert failure_of(before) is None
    assert [failure_of(event), failure_of(event), failure_of(driver.stream)] == [first] * 3
    take(driver, 0, 4)
    assert failure_of(driver.stream) is None
    assert failure_of(driver.stream.record()) is None
    assert failure_of(event) == first


def test_a_failure_passes_through_an_event_without_blocking(driver, stall):
    clean, failed = driver.device.create_stream(), driver.device.create_stream()
    take(driver, 7, 1, failed)
    take(driver, 5, 2)
    event = driver.stream.record()
    clean.order_after(event)
    failed.order_after(event)
    del event
    assert not clean.wait(0.01)
    stall()
    assert [failure_of(s)[0] for s in (driver.stream, clean, failed)] == [2, 2, 1]
    assert [failure_of(s) for s in (driver.stream, clean, failed)] == [None] * 3


def test_a_wait_that_times_out_clears_nothing_and_leaves_the_core_free(driver, stall):
    take(driver, 5, 1)
    start, used = time.monotonic(), time.thread_time()
    assert not driver.stream.wait(0.3)
    assert time.monotonic() - start >= 0.3
    assert time.thread_time() - used < 0.1
    stall()
    assert failure_of(driver.stream)[0] == 1


def test_copies_are_queued_and_pinned_memory_round_trips(stall, driver):
    device, on = driver.device, driver.on
    source, target = device.allocate_pinned(64), device.allocate_pinned(64)
    source[:], target[:] = bytes(range(64)), bytes(64)
    a, b = device.allocate(100), device.allocate(100)
    device.upload(a, 3, source, on)
    device.fill(a, 4, 255, 2, on)
    device.copy(b, 7, a, 3, 64, on)
    device.download(target, b, 7, on)
    assert not driver.stream.wait(0.01)
    assert bytes(target) == bytes(64)
    stall()
    assert driver.stream.wait(60)
    assert list(target) == [0, 255, 255, *range(3, 64)]


def test_mapped_staging_memory_round_trips(open_device):
    values = np.arange(100_000)
    np.testing.assert_array_equal(
        fc.asarray(values, device=open_device(variant="gpu")).numpy(), values
    )


def test_a_stream_that_is_never_waited_for_keeps_no_history(driver):
    for number in range(50):
        take(driver, 0, number)
        assert driver.stream.record().wait(60)
    assert len(driver.stream.record().reports) <= 1


def test_a_burst_of_small_launches_finishes_without_a_wait(driver):
    x = np.ones(4, np.float32)
    executable = driver.prepare("add", [x, np.float32(1)], x)
    total = driver.queue("add", [x, np.float32(1)], x)
    launch = Launch(driver.stream, 0, [total, Operand(None, 0, x[0].tobytes())], [total], ABSENT)
    for _ in range(998):
        executable.launch(launch)
    deadline = time.monotonic() + 30
    while driver.stream.last.command_execution_status != cl.command_execution_status.COMPLETE:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    driver.device.download(x.view(np.uint8).data, total.memory, 0, driver.on)
    assert driver.stream.wait(60)
    assert x.tolist() == [1000] * 4


def test_a_failed_command_loses_the_device_for_every_stream(driver):
    other = driver.device.create_stream()
    driver.stream.last = SimpleNamespace(command_execution_status=-5)
    for stream in (driver.stream, other):
        with pytest.raises(device_sdk.DeviceLostError, match="error -5"):
            stream.wait(60)


def test_the_host_names_the_op_with_the_bad_index(open_device):
    device = open_device(variant="cpu")
    x = fc.asarray(np.arange(5, dtype=np.float32), device=device)
    y = fc.take(x, fc.asarray([1, 5], device=device)) + 1
    with pytest.raises(IndexError, match=r"take.* index 5 is out of range for an axis of 5"):
        y.numpy()
    assert (x + 1).tolist() == [1, 2, 3, 4, 5]


def test_too_large_an_allocation_is_out_of_memory(driver):
    free, _ = driver.device.statistics()
    memory = driver.device.allocate(1000)
    assert driver.device.statistics()[0] == free - 1000
    with pytest.raises(device_sdk.OutOfMemoryError):
        driver.device.allocate(driver.device.found.device.max_mem_alloc_size + 1)
    driver.device.deallocate(memory)
    assert driver.device.statistics()[0] == free


@pytest.mark.timeout(120)
def test_threads_share_kernels_while_garbage_is_collected(open_device):
    device = open_device(variant="cpu")

    def count(number):
        with (
            device.create_stream() if number % 2 else device.current_stream(),
            fc.fallback("error"),
        ):
            x = fc.asarray(np.zeros(40, np.float32), device=device)
            for _ in range(300):
                cycle = [x := x + number]
                cycle.append(cycle)
                gc.collect(0)
            return x.numpy()

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(count, range(4)))
    np.testing.assert_array_equal(results, np.tile(300 * np.arange(4)[:, None], 40))
