"""An exception in a Python plugin becomes a status, and its text reaches the caller."""

import os
import signal
import time

import numpy as np
import pytest
from plugin.queued_plugin import QueuedDevice, QueuedPlugin, ThreadStream, kernel

import device_sdk
import framework_core as fc
from device_sdk import plugin as sdk
from device_sdk.abi import C, ffi


def launching(function):
    """A plugin whose kernel for `negative` calls `function`."""

    class Launching(QueuedPlugin):
        kernels = (sdk.Kernel("dsdk.negative", lambda *_: sdk.Executable(lambda _: function())),)

    return Launching


def raising(error):
    def vendor_function(*arguments):
        raise error

    return vendor_function


def negate(plugin):
    return fc.negative(fc.asarray([1.0], device=plugin.device()))


@pytest.mark.parametrize(
    ("raised", "caught"),
    [
        (ZeroDivisionError, device_sdk.DeviceError),
        (IndexError, device_sdk.DeviceError),
        (SystemExit, device_sdk.DeviceError),
        (GeneratorExit, device_sdk.DeviceError),
        (MemoryError, device_sdk.OutOfMemoryError),
        (KeyboardInterrupt, KeyboardInterrupt),
    ],
)
def test_any_exception_fails_the_call_with_its_traceback(create, raised, caught):
    with pytest.raises(caught, match=f"{raised.__name__}: oops") as failure:
        negate(create(launching(raising(raised("oops")))))
    assert "in vendor_function\n    raise error" in str(failure.value)


@pytest.mark.parametrize(
    "kind",
    ["Unsupported", "InvalidArgument", "OutOfMemory", "OutOfRange", "DeviceLost", "Device"],
)
def test_the_sdks_own_errors_keep_their_type_and_need_no_traceback(create, kind):
    error = getattr(device_sdk, f"{kind}Error")
    with pytest.raises(error, match=r"negative failed: oops$"):
        negate(create(launching(raising(error("oops")))))


def test_ctrl_c_inside_a_plugin_interrupts_the_caller(create):
    def interrupted():
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(5)

    plugin = create(launching(interrupted))
    with pytest.raises(KeyboardInterrupt):
        negate(plugin)
    assert fc.asarray([2.0], device=plugin.device()).item() == 2


def test_a_long_traceback_keeps_its_summary_and_its_innermost_frame(create):
    def even(depth):
        return odd(depth - 1) if depth else raising(ValueError("é at the bottom"))()

    def odd(depth):
        return even(depth)

    with pytest.raises(device_sdk.DeviceError) as failure:
        negate(create(launching(lambda: even(200))))
    start, end = str(failure.value).split("[...]")
    assert "ValueError: é at the bottom" in start
    assert "in vendor_function" in end


@pytest.mark.parametrize("capacity", [1, 2, 14, 100])
def test_a_small_sink_is_not_overrun(capacity):
    class Failing(QueuedPlugin):
        discover = raising(ValueError("é" * 500))

    table = ffi.cast("dsdk_core_table *", Failing().__dsdk_table__())
    text, folder = ffi.new("char[]", b"#" * 200), ffi.new("char[]", b"unused")
    sink = ffi.new("dsdk_sink *", [ffi.sizeof("dsdk_sink"), capacity, text])
    config = ffi.new("dsdk_config *", {"size": ffi.sizeof("dsdk_config"), "cache_dir": folder})
    outputs = ffi.new("dsdk_plugin **"), ffi.new("uint32_t *")
    assert table.create_plugin(ffi.new("dsdk_host *"), config, *outputs, sink) == C.DSDK_FAILED
    assert len(ffi.string(text)) < capacity
    assert "ValueError: é".startswith(ffi.string(text).decode()[:13])
    assert ffi.buffer(text)[capacity:200] == b"#" * (200 - capacity)


def test_a_queued_failure_names_its_op_and_brings_its_traceback(create):
    class Late(QueuedPlugin):
        kernels = (kernel("negative", raising(ValueError("oops"))), *QueuedPlugin.kernels)

    device = create(Late).device()
    x = fc.asarray(np.ones(3, np.float32), device=device)
    _ = -x - x
    with pytest.raises(
        device_sdk.DeviceError, match=r"(?s)negative, queued.*oops.*vendor_function"
    ):
        device.synchronize()
    device.synchronize()


def test_an_exception_where_there_is_no_status_is_logged(create, caplog):
    class Clumsy(QueuedPlugin):
        close = raising(ValueError("oops"))

    create(Clumsy).close()
    assert "destroy_plugin" in caplog.text
    assert "ValueError: oops" in caplog.text


def test_an_interrupt_where_there_is_no_status_is_not_lost(create):
    class Interrupted(QueuedPlugin):
        close = raising(KeyboardInterrupt())

    def close_and_carry_on(plugin):
        plugin.close()
        for _ in range(500):
            time.sleep(0.01)

    with pytest.raises(KeyboardInterrupt):
        close_and_carry_on(create(Interrupted))


def forgetful(base, method):
    return type("Forgetful", (base,), {method: lambda *arguments: None})


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"name": None}, "name must be set"),
        ({"name": "Acme"}, "must match"),
        ({"device_class": None}, "device_class must be a subclass of Device"),
        ({"device_class": sdk.Device}, "abstract"),
        ({"discover": lambda *_: None}, "discover must return a list of DeviceInfo"),
        ({"discover": lambda *_: []}, "no device was found"),
        ({"open": lambda *_: None}, "open must return QueuedDevice"),
        ({"kernels": sdk.Kernel("dsdk.add", len)}, "kernels must be a list of Kernel objects"),
        ({"kernels": None}, "kernels must be a list of Kernel objects"),
        ({"ops": "queued.swish"}, "ops must be a list of Op objects"),
        ({"patterns": [("a", "b")]}, "patterns must hold Pattern objects"),
        ({"compiler": sdk.Compiler}, "must be an instance of a Compiler subclass"),
        ({"device_class": forgetful(QueuedDevice, "read_clock")}, "also needs start_profiling"),
        ({"kernels": [len]}, "must hold Kernel objects"),
        ({"kernels": [sdk.Kernel("dsdk.negative", lambda *_: len)]}, "must return Executable"),
        ({"device_class": forgetful(QueuedDevice, "allocate")}, "allocate must return an object"),
        ({"device_class": forgetful(QueuedDevice, "create_stream")}, "must return Stream"),
    ],
)
def test_a_mistake_in_a_plugin_is_named(create, members, message):
    with pytest.raises(device_sdk.Error, match=message):
        negate(create(type("Mistaken", (QueuedPlugin,), members)))


def test_a_wait_that_returns_nothing_is_not_taken_for_a_time_out(create):
    silent = forgetful(ThreadStream, "wait")

    class Silent(QueuedDevice):
        def create_stream(self):
            return silent()

    device = create(type("Mistaken", (QueuedPlugin,), {"device_class": Silent})).device()
    with pytest.raises(device_sdk.DeviceError, match="wait must return bool"):
        device.current_stream().synchronize()
    del silent.wait  # so that the device can be closed


@pytest.mark.parametrize(
    "declare",
    [
        lambda: sdk.Kernel("add", len),
        lambda: sdk.Kernel("dsdk.add", len, alignment=3),
        lambda: sdk.Op("swish", "x[...] -> out[...]", reference=len),
        lambda: sdk.Op("acme.swish", "x[...] -> out[...]"),
        lambda: sdk.Op("acme.swish", "x[...] -> out[...]", reference=len, dtypes=["float32"]),
        lambda: sdk.DeviceInfo("chip", alignment=0),
        lambda: sdk.DeviceInfo("chip", index_bits=16),
    ],
)
def test_a_wrong_declaration_fails_where_it_is_written(declare):
    with pytest.raises(device_sdk.InvalidArgumentError):
        declare()
