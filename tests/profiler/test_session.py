"""Starting and stopping: which devices and threads are covered, and what failures cost."""

import os
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from profiler.clocked import ClockedPlugin, RamPlugin
from support import python

import framework_core as fc
from device_sdk import DTypeError, InvalidArgumentError, PluginLoadError, UnsupportedError
from device_sdk.plugin import TraceKind
from device_sdk.profiler import ProfilerError, annotate, profile

ONES = np.ones(1024, np.float32)


def counts(p, kind):
    return Counter(x.name for x in p.events if x.kind == kind)


def test_only_what_is_queued_inside_the_block_is_recorded():
    x = fc.asarray(ONES)
    for _ in range(2):
        fc.sin(x)
        with profile() as p:
            fc.exp(x)
        fc.cos(x)
        assert counts(p, "launch") == counts(p, "kernel") == {"exp": 1}


def test_named_devices_exclude_the_others(clocked):
    with profile(clocked[0]) as p:
        fc.asarray(ONES)
        fc.asarray(ONES, device=clocked[0])
    assert {x.device for x in p.events} == {x.name for x in p.devices} == {"clocked:0"}
    with pytest.raises(PluginLoadError, match="absent"), profile("absent"):
        pass


def test_a_device_may_be_opened_and_closed_inside_the_block(create):
    with profile() as p:
        for _ in range(2):
            plugin = create()
            fc.asarray(ONES, device=plugin.device())
            plugin.close()
    assert [x.device for x in p.events if x.kind == "copy"] == ["clocked:0", "clocked:0 #2"]


def test_a_clock_of_any_origin_and_rate_is_mapped_onto_the_hosts(clocked):
    device, own = clocked
    own.origin, own.pause = time.monotonic_ns(), 0.004
    with profile(device) as p:
        for _ in range(5):
            fc.asarray(ONES, device=device)
    assert own.read_clock() < 2**63, "it has wrapped"
    copies = [(x.start, x.end) for x in p.events if x.kind == "copy"]
    errors = np.array(copies) + p._began - np.array(own.spans)
    assert np.median(np.abs(errors)) < 200_000


def test_a_plugin_without_the_extension_is_timed_from_the_host_and_says_so(create):
    device = create(RamPlugin).device()
    with profile(device) as p:
        fc.asarray(ONES, device=device)
    (row,) = p.summary()
    assert (row.name, row.calls, row.bytes, row.device_time) == ("upload", 1, 4096, None)
    assert row.host_time > 0
    assert p.devices[0].timing == "host"
    assert "host-side timing only (the plugin has no profiler extension)" in p.table()


@pytest.mark.parametrize("function", ["start", "collect", "read_clock"])
def test_a_failing_profiler_is_reported_and_the_program_goes_on(clocked, function):
    device, own = clocked
    own.failures[function] = UnsupportedError("the counters are locked")
    with profile(device) as p:
        x = fc.asarray(ONES, device=device)
    assert x.numpy().sum() == 1024
    assert counts(p, "copy call") == {"upload": 1}
    assert f"{function} failed: the counters are locked" in p.table()


@pytest.mark.parametrize("function", ["start", "collect"])
def test_an_interrupt_inside_the_plugins_profiler_is_raised_and_stops_it(clocked, function):
    device, own = clocked
    own.failures[function] = KeyboardInterrupt()
    with pytest.raises(KeyboardInterrupt), profile(device):
        pass
    assert not own.capacity
    with profile(device) as p:
        fc.asarray(ONES, device=device)
    assert counts(p, "copy") == {"upload": 1}


def test_a_wrong_clock_or_record_is_named(clocked):
    device, own = clocked
    with profile(device) as p:
        own.add(TraceKind.RANGE, own.read_clock() ^ 2**60, own.read_clock() ^ 2**60, name="far")
        own.add(TraceKind.RANGE, *[own.read_clock(), own.read_clock()][::-1], name="backwards")
    assert not counts(p, "device range")
    assert p.devices[0].note == "2 records with impossible times are left out"
    own.rate = 0
    with profile(device) as p:
        pass
    assert (p.devices[0].timing, p.devices[0].note) == (
        "host",
        "the device's clock did not advance",
    )


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_exception_ends_the_profile_and_keeps_its_records(clocked, error):
    device, own = clocked
    p = profile(device)

    @annotate("doomed")
    def fail():
        fc.asarray(ONES, device=device)
        raise error

    with pytest.raises(error), p:
        fail()
    assert not own.capacity
    assert (counts(p, "copy"), counts(p, "range")) == ({"upload": 1}, {"doomed": 1})


def test_a_failure_of_queued_work_stays_for_the_programs_own_wait():
    x, bad = fc.asarray(ONES), fc.asarray([5000])
    with profile() as p:
        fc.take(x, bad)
    assert sum(counts(p, "launch").values()) > 0
    with pytest.raises(IndexError, match="queued earlier"):
        x.device.synchronize()


def test_use_out_of_turn_is_an_error_that_spares_the_running_profile():
    with profile() as p:
        with pytest.raises(ProfilerError, match="another profile is running"), profile():
            pass
        with pytest.raises(ProfilerError, match="only after its with block"):
            p.table()
        fc.asarray(ONES)
    assert counts(p, "copy call") == {"upload": 1}
    with pytest.raises(ProfilerError, match="runs once"), p:
        pass
    with pytest.raises(InvalidArgumentError, match="capacity is from 1"):
        profile(capacity=0)
    with pytest.raises(DTypeError, match="takes a name"):
        annotate(print)


def test_buffers_are_bounded_and_count_what_they_drop(clocked):
    device, _ = clocked
    x = fc.asarray(ONES, device=device)
    with profile(device, capacity=10) as p:
        for _ in range(25):
            with annotate("again"):
                x._upload(ONES)
    kinds = Counter(x.kind for x in p.events)
    assert kinds == {"copy call": 10, "copy": 10, "range": 10, "memory": 1}
    assert (p.devices[0].dropped, p.dropped) == (30, 45)
    assert "45 records were dropped" in p.table()


def test_a_long_run_is_collected_as_it_goes():
    x = fc.asarray(ONES[:4])
    with profile(x.device) as p:
        for _ in range(70_000):  # more than a plugin is asked to hold
            x *= 1.0
    assert p.dropped == 0
    assert counts(p, "kernel") == {"multiply": 70_000}


def test_profiles_may_start_and_stop_while_threads_launch():
    device, stop = fc.asarray(ONES).device, threading.Event()

    def work():
        with device.create_stream():
            x, launches = fc.asarray(ONES), 0
            while not stop.is_set():
                x, launches = x + 1.0, launches + 1
            return x.numpy()[0] == launches + 1

    seen = set()
    with ThreadPoolExecutor(2) as threads:
        results = [threads.submit(work) for _ in range(2)]
        try:
            for _ in range(12):
                with profile(device) as p:
                    time.sleep(0.005)
                kernels = [x.correlation_id for x in p.events if x.kind == "kernel"]
                launches = [x for x in p.events if x.kind == "launch"]
                assert len(set(kernels)) == len(kernels)
                # A call that is under way at the stop may reach only one of the two logs.
                assert len({x.correlation_id for x in launches} - set(kernels)) <= 2
                seen |= {(x.thread, x.stream) for x in launches}
        finally:
            stop.set()
    assert all(result.result() for result in results)
    assert len(seen) == len(dict(seen)) == 2


def test_a_forked_child_leaves_the_profile_to_its_parent(create):
    device = create().device()
    with profile(device) as p:
        child = os.fork()
        if not child:
            try:
                p.__exit__(None)
                with profile() as own:
                    fc.asarray(ONES, device=create(ClockedPlugin).device())
                os._exit([x.thread for x in own.events if x.kind == "copy call"] != [os.getpid()])
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
        fc.asarray(ONES, device=device)
    assert counts(p, "copy") == {"upload": 1}


def test_a_process_may_exit_inside_a_profile():
    source = "import framework_core as fc, device_sdk.profiler as p; p.profile().__enter__();"
    assert python(source + "fc.exp(fc.ones(9))").stderr == ""
