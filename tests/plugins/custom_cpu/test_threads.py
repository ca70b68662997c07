import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import framework_core as fc
from framework_core import functional


def plugin_threads():
    """The folders in /proc of the threads that any instance of the plugin has started."""
    found = set()
    for task in Path("/proc/self/task").iterdir():
        try:
            if (task / "comm").read_text().strip() in ("cpu-pool", "cpu-stream"):
                found.add(task)
        except OSError:  # the thread has just ended
            continue
    return found


def status(task, key):
    lines = (task / "status").read_text().splitlines()
    return next(line.split()[1] for line in lines if line.startswith(f"{key}:"))


def eventually(condition):
    limit = time.monotonic() + 10
    while not condition() and time.monotonic() < limit:
        time.sleep(0.005)
    return condition()


@pytest.fixture
def start(create_plugin):
    """Gives a plugin that has done some work on three threads, and those threads."""

    def start():
        before = plugin_threads()
        plugin = create_plugin(threads=3)
        assert fc.sum(fc.ones((1 << 20,), device=plugin.device(0))).item() == 1 << 20
        threads = plugin_threads() - before
        assert len(threads) == 3
        return plugin, threads

    return start


def test_threads_stay_inside_the_affinity_mask(start):
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(allowed)})
    try:
        _, threads = start()
    finally:
        os.sched_setaffinity(0, allowed)
    assert {status(task, "Cpus_allowed_list") for task in threads} == {str(max(allowed))}


def test_threads_leave_signals_to_the_application(start):
    for task in start()[1]:
        blocked = int(status(task, "SigBlk"), 16)
        assert blocked >> (signal.SIGINT - 1) & 1
        assert not blocked >> (signal.SIGSEGV - 1) & 1


def test_idle_threads_sleep_and_end_with_the_plugin(start):
    plugin, threads = start()
    assert eventually(lambda: all(status(task, "State") == "S" for task in threads))
    plugin.close()
    assert eventually(lambda: not threads & plugin_threads())


def test_a_small_op_on_an_idle_stream_is_done_when_it_returns(create_plugin):
    device = create_plugin().device(0)
    x, stream = fc.ones((16,), device=device), device.current_stream()
    for _ in range(100):
        x += x
        assert stream.query()


def test_streams_of_several_devices_share_the_pool(create_plugin):
    plugin = create_plugin(devices=2, threads=3)

    def work(seed):
        device = plugin.device(seed % 2)
        values = np.random.default_rng(seed).integers(-4, 5, (200, 200)).astype(np.float32)
        with device.create_stream():
            x = fc.asarray(values, device=device)
            total = fc.zeros(x.shape, dtype=x.dtype, device=device)
            for _ in range(20):
                total += x @ x
            np.testing.assert_array_equal(total.numpy(), 20 * values @ values)

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(work, range(8)))


def test_the_number_of_threads_never_changes_a_result(create_plugin):
    values = np.random.default_rng(0).standard_normal((600, 700), np.float32)

    def results(threads):
        x = fc.asarray(values, device=create_plugin(threads=threads).device(0))
        found = x @ x.T, x[:3] @ x.T, x[:3, :600] @ x, fc.sum(x), fc.sum(x, axis=0), fc.exp(x)
        weight = fc.asarray(values, device=x.device, copy=True)
        weight._freeze()
        head = x[:, :40]
        found += x[:100] @ weight.T, functional.attention(head[:100], head, head, causal=True)
        return [y.numpy().tobytes() for y in found]

    assert results(1) == results(2) == results(5)
