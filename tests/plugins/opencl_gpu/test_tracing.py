"""The profiler, as the header states it."""

import time

import numpy as np
import pyopencl as cl

from device_sdk.plugin import Submission, TraceKind

X = np.ones(50_000, np.float32)


def fill(driver, correlation_id, stream=None):
    on = Submission(stream or driver.stream, correlation_id)
    driver.device.fill(driver.device.allocate(64), 0, 1, 64, on)


def collected(driver):
    records, dropped = driver.device.collect_records()
    return sorted(record.correlation_id for record in records), dropped


def test_records_lie_in_order_between_two_readings_of_the_clock(driver):
    device = driver.device
    device.start_profiling(100)
    before = device.read_clock()
    driver.queue("negative", [X], X.copy(), correlation_id=7)
    assert driver.stream.wait(60)
    after = device.read_clock()
    records, dropped = device.collect_records()
    assert [(x.kind, x.correlation_id) for x in records] == [
        *[(TraceKind.COPY, 7)] * 2,
        (TraceKind.KERNEL, 7),
    ]
    times = [before, *(t for x in records for t in (x.start, x.end)), after]
    assert (times, dropped) == (sorted(times), 0)
    assert records[-1].end > records[-1].start


def test_only_work_between_start_and_stop_is_recorded_on_old_and_new_streams(driver):
    fill(driver, 1)
    driver.device.start_profiling(100)
    late = driver.device.create_stream()
    fill(driver, 2)
    fill(driver, 3, late)
    driver.device.stop_profiling()
    fill(driver, 4)
    assert driver.stream.wait(60)
    assert late.wait(60)
    assert [collected(driver), collected(driver)] == [([2, 3], 0), ([], 0)]
    assert not driver.stream.queue.properties & cl.command_queue_properties.PROFILING_ENABLE


def test_records_past_the_capacity_are_counted_and_a_start_forgets(driver):
    driver.device.start_profiling(2)
    for number in range(1, 6):
        fill(driver, number)
    assert driver.stream.wait(60)
    assert collected(driver) == ([1, 2], 3)
    fill(driver, 6)
    driver.device.start_profiling(2)
    fill(driver, 7)
    assert driver.stream.wait(60)
    assert collected(driver) == ([7], 0)


def test_nothing_waits_for_queued_work_or_overtakes_it(driver, stall):
    driver.device.start_profiling(10)
    fill(driver, 1)
    first = driver.device.read_clock()
    time.sleep(0.12)
    assert driver.device.read_clock() - first > 100e6
    assert collected(driver) == ([], 0)
    driver.device.stop_profiling()
    fill(driver, 2)
    assert not driver.stream.wait(0.02)
    stall()
    assert driver.stream.wait(60)
    assert collected(driver) == ([1], 0)
