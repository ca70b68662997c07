"""Streams, events, copies and threads."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import ROOT, python
from support.spy import is_a
from support.work import keep_busy

import device_sdk as sdk
import framework_core as fc
from device_sdk.abi import C


@pytest.fixture
def device(spy):
    return spy().create().device()


def test_the_current_stream_is_per_thread_and_nests(device):
    default, first, second = device.current_stream(), device.create_stream(), device.create_stream()
    assert len({default, first, second}) == 3
    with first:
        with second, ThreadPoolExecutor(1) as thread:
            assert device.current_stream() == second
            assert thread.submit(device.current_stream).result() == default
        assert device.current_stream() == first
    assert device.current_stream() == default


def test_an_event_orders_two_streams(device):
    with device.create_stream() as producer:
        keep_busy(device)
        x = fc.asarray(np.arange(1000.0), device=device) * 2
        ready = producer.record()
    device.current_stream().wait(ready)
    np.testing.assert_array_equal((x + 1).numpy(), np.arange(1000.0) * 2 + 1)
    assert ready.query()


def test_sources_may_change_as_soon_as_an_upload_returns(device):
    keep_busy(device)
    source, tensors = np.zeros(300), []
    for value in (1, 2, 3):
        source[:] = value
        tensors.append(fc.asarray(source, device=device))
    source[:] = -1
    assert [set(x.tolist()) for x in tensors] == [{1}, {2}, {3}]


def test_copies_larger_than_the_staging_memory(device):
    data = np.random.default_rng(0).integers(0, 255, (75 << 20) + 5, np.uint8)
    assert np.array_equal(fc.asarray(data, device=device).numpy(), data)


def test_a_queued_failure_names_its_op_and_is_reported_once(device):
    x, indices = fc.ones(5, device=device), fc.asarray([5], device=device)
    keep_busy(device)
    fc.take(x, indices)
    y = x + 1
    with pytest.raises(IndexError, match="custom_cpu:0: take, queued earlier, failed"):
        y.numpy()
    assert (x + 1).tolist() == [2] * 5


def test_the_hosts_own_waits_do_not_swallow_a_failure(device):
    with device.create_stream():
        keep_busy(device)
        fc.take(fc.ones(5, device=device), fc.asarray([5], device=device))
    device.empty_cache()
    with pytest.raises(IndexError):
        device.synchronize()


def test_streams_past_the_limit_are_shared_and_dropped_ones_reused(spy):
    watched = spy()
    device = watched.create().device()
    for _ in range(5):
        device.create_stream()
    assert watched.live["create_stream"] == 2
    streams = [device.create_stream() for _ in range(100)]
    assert watched.live["create_stream"] == 64
    for number, stream in enumerate(streams):
        with stream:
            assert fc.full(3, number, device=device).tolist() == [number] * 3


def never_done(slot, arguments, proceed):
    if slot.startswith("wait_"):
        time.sleep(arguments[2] / 1e9)
        return C.DSDK_TIMEOUT
    return proceed()


def test_a_wait_times_out(spy):
    stream = spy(hook=never_done).create().device().current_stream()
    assert not stream.synchronize(0.05)
    assert not stream.record().query()
    with pytest.raises(ValueError, match="time-out"):
        stream.synchronize(-1)


def test_other_threads_run_during_a_wait_and_ctrl_c_ends_it():
    source = """
import os, signal, threading, numpy as np, framework_core as fc
signal.signal(signal.SIGINT, signal.default_int_handler)
a = fc.asarray(np.full((1024, 1024), 1 / 1024, np.float32))
for _ in range(120): b = a @ a
done = a.device.current_stream().record()
threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
try:
    b.numpy()
except KeyboardInterrupt:
    print("interrupted", done.query(), flush=True)
    os._exit(0)
"""
    assert python(source).stdout == "interrupted False\n"


def test_the_queue_of_a_stalled_stream_is_bounded(spy):
    release = threading.Event()

    def hook(slot, arguments, proceed):
        stalled = slot == "wait_event" and not release.is_set()
        return never_done(slot, arguments, proceed) if stalled else proceed()

    watched = spy(hook=hook)
    x = fc.ones(4, device=watched.create().device())
    with ThreadPoolExecutor(1) as thread:
        future = thread.submit(lambda: [(x + x).size for _ in range(3000)])
        while watched.calls.count("wait_event") < 5 and not future.done():
            time.sleep(0.01)
        launched = watched.calls.count("launch")
        release.set()
    assert launched <= 2048
    assert len(future.result()) == 3000


def test_copies_between_any_two_devices(spy, specimen, scaffolded):
    twins = spy(specimen)
    plugin = twins.create()
    synchronous = spy(ROOT / "examples" / "memory_plugin.py").create().device()
    devices = [plugin.device(0), plugin.device(1), spy(scaffolded).create().device(), synchronous]
    data = np.arange(24.0).reshape(4, 6)
    for source, target in itertools.permutations([*devices, sdk.get_device()], 2):
        x = fc.asarray(data, device=source)
        for key in (..., np.s_[1:], np.s_[::-1, 1::2], np.s_[2, 3], np.s_[:0]):
            moved = x[key].to_device(target)
            assert moved.device is target
            np.testing.assert_array_equal(moved.numpy(), data[key], strict=True)
    assert "copy_peer" in twins.calls


def test_operands_on_two_devices_are_refused(device):
    with pytest.raises(ValueError, match="to_device"):
        fc.ones(2) + fc.ones(2, device=device)


def hammer(device, threads, steps):
    """Each thread counts on a stream of its own, from a tensor that all of them share."""
    shared = fc.ones(600, dtype=fc.float32, device=device)
    device.synchronize()

    def count(number):
        with device.create_stream():
            total = fc.asarray(np.full(600, number, np.float32), device=device)
            for step in range(steps):
                total = total + shared
                if step % 16 == 0:
                    assert total[0].item() == number + step + 1
            return set(total.tolist())

    with ThreadPoolExecutor(threads) as pool:
        assert list(pool.map(count, range(threads))) == [{n + steps} for n in range(threads)]


def test_many_threads_on_many_streams():
    hammer(sdk.get_device(), threads=12, steps=1500)


@pytest.mark.parametrize("threading_rule", ["SERIALISED", "CONCURRENT", "DEDICATED"])
def test_the_declared_threading_is_enforced(spy, threading_rule):
    def edit(table):
        if is_a(table, "dsdk_core_table"):
            table.threading = getattr(C, f"DSDK_THREADING_{threading_rule}")

    def dawdle(slot, arguments, proceed):
        time.sleep(0.0003)
        return proceed()

    watched = spy(edit=edit, hook=dawdle)
    hammer(watched.create().device(), threads=4, steps=20)
    watched.plugin.close()
    assert (watched.most_at_once > 1) == (threading_rule == "CONCURRENT")
    if threading_rule == "DEDICATED":
        assert len(watched.threads) == 1
        assert threading.get_ident() not in watched.threads


def test_a_call_from_inside_a_serialised_plugin_is_an_error_and_no_deadlock(spy, scaffolded):
    seen = []

    def hook(slot, arguments, proceed):
        if slot == "allocate":
            with pytest.raises(sdk.DeviceError, match="inside a call") as raised:
                device.synchronize()
            seen.append(raised)
        return proceed()

    device = spy(scaffolded, hook=hook).create().device()
    fc.empty(1, device=device)
    assert seen
