"""The runtime when a plugin fails, a process forks, or the interpreter exits."""

import gc

import numpy as np
import pytest
from support import python
from support.spy import fail

import device_sdk as sdk
import framework_core as fc
from device_sdk.abi import C, ffi
from device_sdk.compiler import dispatch

DATA = np.arange(12, dtype=np.float32).reshape(3, 4)
RAISED = {
    C.DSDK_FAILED: sdk.DeviceError,
    C.DSDK_INVALID_ARGUMENT: sdk.InvalidArgumentError,
    C.DSDK_OUT_OF_MEMORY: sdk.OutOfMemoryError,
    C.DSDK_DEVICE_LOST: sdk.DeviceLostError,
    77: sdk.DeviceError,
}
STARTING = ("create_plugin", "describe_device", "open_device")


def workload(plugin):
    """Makes every fallible call of the ABI."""
    first, second = plugin.device(0), plugin.device(1)
    x = fc.asarray(DATA, device=first)
    with first.create_stream() as side:
        first.synchronize()
        y = fc.sum(x @ x.T + 1, axis=0)
        done = side.record()
    first.current_stream().wait(done)
    done.synchronize()
    assert y._map()
    zeros = fc.zeros(3, dtype=fc.float32, device=first)
    result = fc.asarray(y + zeros, copy=True).to_device(second).numpy()
    first.empty_cache()
    np.testing.assert_array_equal(result, (DATA @ DATA.T + 1).sum(0))


def failing_at(position, status):
    """A hook that fails one fallible call. A wait fails after waiting, as a real one does."""
    state = {"count": 0, "slot": None}

    def hook(slot, arguments, proceed):
        if not isinstance(arguments[-1], ffi.CData) or "dsdk_sink" not in repr(arguments[-1]):
            return proceed()
        if slot.startswith("wait_") and (result := proceed()) != C.DSDK_OK:
            return result
        state["count"] += 1
        if state["count"] == position:
            state["slot"] = slot
            return fail(arguments, status)
        return C.DSDK_OK if slot.startswith("wait_") else proceed()

    return hook, state


@pytest.mark.parametrize("status", RAISED)
def test_a_failure_at_each_call_in_turn(spy, specimen, status):
    bystander = fc.ones(3)
    failed_slots, raised_slots = set(), set()
    for position in range(1, 500):
        hook, state = failing_at(position, status)
        watched = spy(specimen, hook=hook, without=["dsdk.copy"])
        raised = None
        try:
            workload(watched.create())
        except sdk.Error as error:
            raised = type(error), str(error)
        if state["slot"] is None:
            break
        failed_slots.add(state["slot"])
        if raised:
            raised_slots.add(state["slot"])
            opening = state["slot"] in (*STARTING, "create_stream")
            assert raised[0] is RAISED[status] or (opening and raised[0] is sdk.PluginLoadError)
            assert "injected" in raised[1]
        elif status != C.DSDK_OUT_OF_MEMORY:  # the answer was right: the call was the host's own
            assert state["slot"] in ("record_event", "wait_event")

        watched.hook = None
        if hasattr(watched, "plugin"):
            if status != C.DSDK_DEVICE_LOST:
                workload(watched.plugin)
            dispatch.clear_cache()
            if raised:
                gc.collect(0)
            assert all(d.memory_stats().allocated == 0 for d in watched.plugin.devices.values())
            watched.plugin.close()
            assert watched.plugin._host_allocations() == 0
        assert watched.live == {}
        assert (bystander + 1).tolist() == [2, 2, 2]

    fallible = {
        *STARTING,
        *("allocate", "upload", "download", "copy", "copy_peer", "fill", "allocate_pinned", "map"),
        *("create_stream", "wait_stream", "record_event", "wait_event", "order_after"),
        *("prepare", "launch"),
    }
    assert failed_slots == fallible
    if status != C.DSDK_OUT_OF_MEMORY:
        assert raised_slots == fallible
    else:
        assert not raised_slots & {"allocate", "allocate_pinned", "prepare", "launch", "upload"}


def test_device_loss_is_sticky_and_spares_other_devices(spy):
    def hook(slot, arguments, proceed):
        return (
            fail(arguments, C.DSDK_DEVICE_LOST, "it fell off the bus")
            if slot == "launch"
            else proceed()
        )

    watched = spy()
    plugin = watched.create(devices="2")
    x, other = (fc.ones(3, device=plugin.device(index)) for index in (0, 1))
    watched.hook = hook
    with pytest.raises(sdk.DeviceLostError):
        x + x
    watched.hook = None
    watched.calls.clear()
    device = x.device
    for use in (
        x.numpy,
        device.synchronize,
        device.create_stream,
        lambda: x + x,
        lambda: x[:0] + 1,
    ):
        with pytest.raises(sdk.DeviceLostError, match=r"custom_cpu:0 is lost .* fell off the bus"):
            use()
    assert watched.calls == []
    assert (other + 1).tolist() == [2, 2, 2]
    plugin.close()
    assert watched.live == {}


def test_a_plugin_reports_a_loss_through_the_hosts_table(spy):
    hosts = []

    def hook(slot, arguments, proceed):
        hosts.extend(arguments[:1] if slot == "create_plugin" else ())
        return proceed()

    device = spy(hook=hook).create().device()
    hosts[0].report_device_lost(hosts[0].context, 0, b"the watchdog barked")
    with pytest.raises(sdk.DeviceLostError, match="watchdog"):
        device.synchronize()


def test_a_forked_child_gets_an_error_and_no_hang():
    source = """
import os, sys, warnings, device_sdk, framework_core as fc
warnings.simplefilter("ignore", DeprecationWarning)
a = fc.ones((512, 512), dtype=fc.float32)
for _ in range(20): b = a @ a
if (child := os.fork()) == 0:
    for use in (b.numpy, lambda: a + a, lambda: fc.ones(1), fc.synchronize, a.device.memory_stats):
        try: use()
        except device_sdk.DeviceError as error: print("forked" in str(error), flush=True)
    del a, b
    sys.exit(0)
print(os.waitpid(child, 0)[1], b[0, 0].item())
"""
    assert python(source, timeout=120).stdout.split() == ["True"] * 5 + ["0", "512.0"]


EXITS = {
    "queued work": "for _ in range(20): b = a @ a",
    "a cycle": "cycle = [a + a]; cycle.append(cycle); s = a.device.create_stream(); e = s.record()",
    "a busy daemon": """
import threading, time
def spin():
    try:
        while True: (a @ a).numpy()
    except device_sdk.Error: pass
threading.Thread(target=spin, daemon=True).start(); time.sleep(0.05)""",
    "an exit handler": "import atexit; atexit.register(lambda: (a + a).numpy())",
}


@pytest.mark.parametrize("device", ["custom_cpu", "acme_npu"])
@pytest.mark.parametrize("name", EXITS)
def test_exit_is_clean(name, device, scaffolded):
    source = "import device_sdk, framework_core as fc\na = fc.ones((300, 300), dtype=fc.float32)\n"
    env = {"DEVICE_SDK_PLUGINS": scaffolded, "DEVICE_SDK_DEVICE": device}
    assert python(source + EXITS[name], env=env, timeout=120).stderr == ""


def test_a_failure_that_nothing_waited_for_is_told_at_exit():
    source = """
import framework_core as fc
a = fc.ones((512, 512), dtype=fc.float32)
bad = fc.asarray([999])
for _ in range(20): a @ a
fc.take(a, bad, axis=0)
"""
    assert "at exit: custom_cpu: take, queued earlier, failed" in python(source).stderr


FLAT = """
import resource, sys, numpy as np, framework_core as fc
from framework_core import functional
rng, total, done, marks = np.random.default_rng(0), int(sys.argv[1]), 0, []
base = fc.asarray(rng.standard_normal((96, 96), np.float32))
side = base.device.create_stream()
while done < total:
    m, n = rng.integers(1, 97, 2).tolist()
    x = base[:m, :n]
    for _ in range(12):
        y = fc.sum(functional.softmax(fc.exp(x) * 0.5 + x.T.T) @ x.T, axis=0)
        z = fc.astype(y > 0, fc.float32)
    side.wait(base.device.current_stream())
    with side:
        (fc.asarray(np.ones(m, np.float32)) + z).numpy()
    done += 12 * 8 + 1
    if done * 4 // total > len(marks):
        pages = int(open("/proc/self/statm").read().split()[1])
        marks.append((pages * resource.getpagesize(), base.device.memory_stats().reserved))
print(*marks[1], *marks[-1])
"""


@pytest.mark.heavy
def test_a_million_ops_with_changing_shapes_leave_memory_flat():
    host, device, host_at_end, device_at_end = map(int, python(FLAT, "1000000").stdout.split())
    print(f"host {host} -> {host_at_end} bytes, device {device} -> {device_at_end} bytes")
    assert host_at_end - host < 4 << 20
    assert device_at_end - device < 1 << 20
