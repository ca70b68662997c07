"""A failure belongs to the work that caused it, however the plugin reports it."""

import contextlib
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import failing
from support.work import keep_busy

import device_sdk as sdk
import framework_core as fc
from device_sdk.abi import C
from device_sdk.runtime.collectives import Collective, Communicator, Kind, create_unique_id
from device_sdk.runtime.discovery import Source
from device_sdk.runtime.plugin import Plugin

TABLE = np.arange(10, 18, dtype=np.float32)
QUEUING = pytest.mark.parametrize("shared_device", failing.KINDS[:-1], indirect=True)


@pytest.fixture(scope="module", params=failing.KINDS)
def shared_device(request):
    device = failing.create(request.param)
    yield device
    with contextlib.suppress(IndexError):
        device._plugin.close()


@pytest.fixture
def device(shared_device):
    yield shared_device
    with contextlib.suppress(IndexError):
        shared_device.synchronize()


def floats(device, values):
    return fc.asarray(np.asarray(values, np.float32), device=device)


def lookup(device, *indices):
    return fc.take(floats(device, TABLE), fc.asarray(np.int32(indices), device=device))


def foreign_fallback(function):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


def refuses(read):
    for _ in range(2):
        with pytest.raises(IndexError, match="out of range"):
            read()


def on_a_new_stream(x):
    with x.device.create_stream():
        return (x + x).numpy()


READS = {
    "itself": lambda x: x.numpy(),
    "a view": lambda x: x[::-1][0].item(),
    "a later op": lambda x: (x + x + 1).numpy(),
    "a copy": lambda x: fc.asarray(x, copy=True).numpy(),
    "another device": lambda x: x.to_device("custom_cpu").numpy(),
    "a peer": lambda x: x.to_device(x.device._plugin.device(x.device._plugin.device_count - 1))[
        0
    ].item(),
    "another stream": on_a_new_stream,
    "another thread": lambda x: foreign_fallback(x.numpy),
    "dlpack": np.from_dlpack,
    "a captured function": lambda x: fc.to_static(lambda y: y + y + y)(x).numpy(),
}


@QUEUING
@pytest.mark.parametrize("known", [False, True])
@pytest.mark.parametrize("way", READS)
def test_a_failed_value_is_never_read(device, way, known):
    bad = lookup(device, 1, 99)
    if known:
        with pytest.raises(IndexError):
            device.synchronize()
    refuses(lambda: READS[way](bad))


@QUEUING
def test_work_behind_a_failure_that_does_not_depend_on_it_is_kept(device):
    count, indices = floats(device, [0]), fc.asarray(np.int32([99]), device=device)
    table, results = floats(device, TABLE), []
    for _ in range(3):
        results.append(fc.take(table, indices))
        count += 1
        results.append(lookup(device, 2))
    assert count.tolist() == [3]
    assert [x.tolist() for x in results[1::2]] == [[12]] * 3
    for bad in results[::2]:
        refuses(bad.numpy)
    device.synchronize()


@QUEUING
def test_only_the_thread_that_caused_a_failure_is_told_by_a_wait(device):
    stream, bad = device.current_stream(), lookup(device, 99)
    event = stream.record()

    def bystander():
        assert stream.record().synchronize()
        assert stream.synchronize()
        device.synchronize()
        return lookup(device, 3).tolist()

    assert foreign_fallback(bystander) == [13]
    refuses(event.synchronize)
    with pytest.raises(IndexError, match="queued earlier"):
        stream.synchronize()
    assert stream.synchronize()
    assert stream.record().synchronize()
    refuses(bad.numpy)


@QUEUING
def test_a_failure_whose_result_was_dropped_is_raised_once_by_its_threads_next_read(device):
    good = floats(device, [1])
    lookup(device, 99)
    assert foreign_fallback(good.tolist) == [1]
    with pytest.raises(IndexError, match="queued earlier"):
        good.tolist()
    assert good.tolist() == [1]


@QUEUING
def test_a_request_with_two_failures_fails_no_other(device):
    good, bad = lookup(device, 1), lookup(device, 98) + lookup(device, 99)
    assert good.tolist() == [11]
    refuses(bad.numpy)
    device.synchronize()


@QUEUING
def test_overwritten_elements_are_readable_and_the_rest_of_a_tensor_always_was(device):
    rows = floats(device, np.zeros((3, 2)))
    rows[1] = lookup(device, 0, 99)
    refuses(rows.numpy)
    assert (rows[0].tolist(), rows[2].tolist()) == ([0, 0], [0, 0])
    rows[1, 0] = 5
    refuses(rows[1].numpy)
    rows[1, 1] = 6
    assert rows.tolist() == [[0, 0], [5, 6], [0, 0]]


@QUEUING
def test_reused_memory_carries_no_failure(device):
    refuses(lookup(device, 99).numpy)
    for block in [fc.empty(1, dtype=fc.float32, device=device) for _ in range(8)]:
        block.numpy()


def test_a_target_that_a_failed_kernel_has_half_written_is_not_read(device):
    target, table = floats(device, [0, 0]), floats(device, TABLE)
    with contextlib.suppress(IndexError):
        fc.core.tensor.op.take(table, fc.asarray(np.int32([1, 99]), device=device), out=target)
    refuses(target.numpy)


@QUEUING
def test_a_captured_function_keeps_the_results_that_do_not_depend_on_its_failure(device):
    table = floats(device, TABLE)

    @fc.to_static
    def both(indices, x):
        return fc.take(table, indices) + 1 + x[:1] + x[1:], x + 1 + x + 2 + x

    for index in (1, 99, 2, -99, 3):
        looked_up, plain = both(
            fc.asarray(np.int32([index]), device=device), floats(device, [1, 1])
        )
        assert plain.tolist() == [6, 6]
        if abs(index) == 99:
            refuses(looked_up.numpy)
        else:
            assert looked_up.tolist() == [13 + index]


@QUEUING
def test_a_failure_outlasts_a_queue_that_is_never_waited_for(device):
    bad, good = lookup(device, 99), floats(device, [0])
    for _ in range(2500):
        bad, good = bad + 1, good + 1
    assert good.tolist() == [2500]
    refuses(bad.numpy)


class Mirror:
    """Random work on slices, beside NumPy arrays in which NaN stands for a failed element."""

    def __init__(self, device, seed):
        self.device, self.random, self.kept = device, random.Random(seed), []
        self.expected = [np.full(6, n, np.float32) for n in range(4)]
        self.tensors = [floats(device, values) for values in self.expected]

    def slices(self, count):
        length = self.random.randint(1, 6)
        for which in self.random.sample(range(4), count):
            start = self.random.randint(0, 6 - length)
            yield (each[which][start : start + length] for each in (self.tensors, self.expected))

    def add(self):
        (target, expected), (source, values) = self.slices(2)
        target += source
        expected[:] = np.nan if np.isnan(total := expected + values).any() else total

    def overwrite(self):
        ((target, expected),) = self.slices(1)
        expected[:] = self.random.randint(0, 9)
        target[...] = floats(self.device, expected)

    def look_up(self):
        ((target, expected),) = self.slices(1)
        indices = [self.random.randint(0, 8) for _ in expected]
        self.kept.append(lookup(self.device, *indices))
        target[...] = self.kept[-1]
        expected[:] = np.nan if 8 in indices else TABLE[indices]

    def read(self):
        ((x, expected),) = self.slices(1)
        if np.isnan(expected).any():
            refuses(x.numpy)
        else:
            np.testing.assert_array_equal(x.numpy(), expected)


@QUEUING
@pytest.mark.parametrize("stream_count", [1, 3])
def test_exactly_the_dependants_fail_in_random_work_of_threads_on_streams(device, stream_count):
    streams = [device.create_stream() for _ in range(stream_count)]
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        for seed in range(8):
            mirror, last = Mirror(device, seed), device.current_stream()

            def step(action, stream, last):
                stream.wait(last)
                with stream:
                    action()

            for _ in range(60):
                actions = (mirror.add, mirror.overwrite, mirror.look_up, mirror.read)
                action, stream = map(mirror.random.choice, (actions, streams))
                mirror.random.choice((first, second)).submit(step, action, stream, last).result()
                last = stream
            for thread in (first, second):
                thread.submit(device.synchronize).exception()


def test_a_plugin_that_lists_its_failures_is_never_waited_for_to_keep_them_apart(spy):
    watched = spy()
    device = watched.create().device()
    keep_busy(device)
    watched.calls.clear()
    results = [lookup(device, 99), lookup(device, 1), foreign_fallback(lambda: lookup(device, 2))]
    assert "wait_stream" not in watched.calls
    assert [x.tolist() for x in results[1:]] == [[11], [12]]
    refuses(results[0].numpy)


def test_any_failure_of_a_1_0_plugin_spares_the_other_threads(spy):
    """The first upload fails once it is queued, and the stream runs nothing until it is cleared."""
    state = threading.local()
    stuck = []

    def hook(slot, arguments, proceed):
        if slot == "upload" and getattr(state, "fails", False):
            stuck.append(arguments[-1].correlation_id)
        if slot in ("upload", "launch", "download") and stuck:
            return C.DSDK_OK
        status = proceed()
        if slot == "wait_stream" and stuck and status == C.DSDK_OK:
            arguments[-1].correlation_id = stuck.pop()
            return C.DSDK_FAILED
        return status

    device = spy(hook=hook, without=["next_failure"]).create().device()
    state.fails = True
    bad = floats(device, [1]) + 1
    assert foreign_fallback(lambda: (floats(device, [2]) + 1).tolist()) == [3]
    for _ in range(2):
        with pytest.raises(sdk.DeviceError, match="upload, queued earlier, failed"):
            bad.numpy()


def test_a_failed_value_reaches_no_other_rank():
    address = Source.of_file(failing.library("frozen")).require().table_address
    device = Plugin(address).create({"ranks": "simulated"}).device()
    with Communicator(device, create_unique_id(device), 0, 2, timeout=1) as ranks:
        good, bad = floats(device, [1]), lookup(device, 99)
        ranks.launch(Collective(Kind.REDUCE, good, good))
        assert good.tolist() == [2]
        bad = lookup(device, 99) + bad
        with pytest.raises(IndexError):
            ranks.launch(Collective(Kind.REDUCE, bad, bad))
        with pytest.raises(sdk.DeviceError, match="aborted"):
            ranks.launch(Collective(Kind.REDUCE, good, good))
    device._plugin.close()
