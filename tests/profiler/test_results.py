"""The summary and the trace."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from profiler.clocked import RamPlugin
from support.traces import read_trace

import framework_core as fc
from device_sdk import get_device
from device_sdk.plugin import TraceKind
from device_sdk.profiler import ProfilerError, annotate, profile

MATRIX = np.ones((64, 64), np.float32)
both_plugins = pytest.mark.parametrize("name", ["custom_cpu", "opencl_gpu"])


def rows_of(p):
    return {row.name: row for row in p.summary()}


@both_plugins
def test_the_summary_counts_calls_bytes_and_memory(name):
    device = get_device(name)
    x = fc.asarray(MATRIX, device=device)
    device.synchronize()
    before = device.memory_stats().allocated
    with profile(device) as p:
        kept = [x + x[0] for _ in range(3)]
        del kept
        fc.exp(x).numpy()
    rows, size = rows_of(p), MATRIX.nbytes
    assert (rows["add"].calls, rows["add"].bytes) == (3, 3 * (2 * size + MATRIX[0].nbytes))
    assert (rows["download"].calls, rows["download"].bytes) == (1, size)
    assert rows["add"].peak_memory == p.devices[0].peak_memory == before + 3 * size
    assert rows["exp"].peak_memory == before + size
    assert min(rows["add"].host_time, rows["add"].device_time) > 0
    assert p.devices[0].timing == "device"
    assert any(line.split()[:2] == ["add", "3"] for line in p.table().splitlines())


def test_a_fallback_is_charged_with_its_transfers(create):
    device = create(RamPlugin).device()
    x = fc.asarray(MATRIX, device=device)
    with fc.fallback("allow"), profile(device) as p:
        fc.exp(fc.exp(x))
    (row,) = p.summary()
    assert (row.name, row.calls, row.fallbacks, row.bytes) == ("exp", 2, 2, 4 * MATRIX.nbytes)
    spans = [x.end - x.start for x in p.events if x.kind == "fallback"]
    assert row.host_time == pytest.approx(sum(spans) / 1e9)


def test_a_range_has_the_device_time_of_the_work_queued_in_it(clocked):
    device, own = clocked
    own.pause = 0.002

    @annotate("step")
    def step():
        fc.asarray(MATRIX, device=device)

    step()
    with profile(device) as p, annotate("all"):
        step()
        fc.asarray(MATRIX, device=device)
        step()
    first, middle, last = ((x.end - x.start) / 1e9 for x in p.events if x.kind == "copy")
    assert [(x.name, x.calls, x.device_time) for x in p.ranges()] == [
        ("all", 1, pytest.approx(first + middle + last)),
        ("step", 2, pytest.approx(first + last)),
    ]


def test_overlapping_records_of_one_call_count_once(clocked):
    device, own = clocked
    own.pause = 0.002
    with profile(device) as p:
        fc.asarray(MATRIX, device=device)
        own.records *= 3
    copies = [x.end - x.start for x in p.events if x.kind == "copy"]
    assert len(copies) == 3
    assert rows_of(p)["upload"].device_time == pytest.approx(copies[0] / 1e9)


@both_plugins
def test_a_trace_has_tracks_arrows_and_a_memory_counter(name, tmp_path):
    device = get_device(name)
    x = fc.asarray(MATRIX, device=device)
    device.synchronize()

    def work():
        with device.create_stream(), annotate("aside"):
            fc.exp(x).numpy()

    with profile(device) as p:
        (x + x).numpy()
        with ThreadPoolExecutor(1, "worker") as thread:
            thread.submit(work).result()
    p.write_trace(tmp_path / "trace.json")
    events = read_trace(tmp_path / "trace.json")["traceEvents"]
    kernels = {x["name"]: x for x in events if x.get("cat") == "kernel"}
    assert kernels["add"]["track"] == (str(device), "stream 0")
    assert kernels["exp"]["track"][1] not in ("stream 0", "work")
    threads = {
        op: (x["source"]["name"], x["source"]["track"][1].split()[0]) for op, x in kernels.items()
    }
    assert threads == {"add": ("add", "MainThread"), "exp": ("exp", "worker_0")}
    memory = [x["args"]["bytes"] for x in events if x.get("cat") == "memory"]
    assert max(memory) - memory[0] == MATRIX.nbytes
    assert memory[-1] == memory[0]


def test_every_launch_of_a_replay_is_recorded():
    x = fc.asarray(MATRIX)

    @fc.to_static
    def function(x):
        with annotate("inside"):
            return fc.cumulative_sum(fc.exp(x * x + x), axis=0)

    function(x)
    with profile() as p:
        for _ in range(3):
            function(x)
    rows = {name: row.calls for name, row in rows_of(p).items() if row.device_time}
    assert rows == {"graph(multiply, add, exp)": 3, "cumsum": 3}
    assert p.ranges() == []


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)), max_size=8),
    st.text(st.characters(), max_size=300),
    st.floats(),
)
def test_any_names_and_overlaps_make_a_valid_trace(clocked, tmp_path, spans, name, value):
    device, own = clocked
    with profile(device) as p, annotate(name):
        ticks = [own.read_clock() for _ in range(10)]
        vendors = "é" + name.encode(errors="replace").decode().replace("\0", "")
        for span in spans:
            own.add(TraceKind.RANGE, ticks[min(span)], ticks[max(span)], name=vendors)
        own.add(TraceKind.COUNTER, ticks[0], 0, name="heat", value=value)
    p.write_trace(tmp_path / "trace.json")
    events = read_trace(tmp_path / "trace.json")["traceEvents"]
    shown = [x["name"] for x in events if x.get("cat") == "device range"]
    assert shown == [vendors.encode()[:255].decode(errors="replace")] * len(spans)
    heat = [x["args"]["value"] for x in events if x["name"] == "heat"]
    assert heat == [value] * bool(np.isfinite(value))
    assert all(line.isprintable() for line in p.table().split("\n"))


def test_a_trace_that_cannot_be_written_says_why(tmp_path):
    with profile() as p:
        pass
    with pytest.raises(ProfilerError, match=r"cannot write the trace to .*No such file"):
        p.write_trace(tmp_path / "absent" / "trace.json")


def test_an_annotated_function_is_replayed_until_its_state_changes():
    settings = {"factor": 2}

    @fc.to_static
    @annotate("scaling")
    def function(x):
        return x * settings["factor"]

    results = [function(fc.ones(1)).item() for _ in range(3)]
    settings["factor"] = 3
    assert (results, function(fc.ones(1)).item(), function.trace_count) == ([2, 2, 2], 3, 2)
