"""One Ctrl-C ends a process, whatever it has queued."""

import signal

import pytest
from support import python

import framework_core as fc
from device_sdk.plugin import Executable, Kernel

#: It queues many minutes of work, so a process that waits for it meets the test's time-out.
BUSY = """
import atexit, os, signal, sys, threading, time
signal.signal(signal.SIGINT, signal.default_int_handler)
unflushed = open(sys.argv[1], "w")
atexit.register(unflushed.write, "kept")
import numpy as np, framework_core as fc
a = fc.asarray(np.full((4096, 4096), 1 / 4096, np.float32))
for _ in range(900): b = a @ a
later = fc.ones(1, dtype=fc.float32) + fc.asarray(np.ones(1, np.float32))
asked = threading.Event()  # since Python 3.12 starts no thread during the exit
def press_when_asked():
    asked.wait()
    time.sleep(0.2)
    os.kill(os.getpid(), signal.SIGINT)
threading.Thread(target=press_when_asked, daemon=True).start()
press = asked.set
"""
ENDINGS = {
    "in a read": ("press(); later.numpy()", -signal.SIGINT),
    "caught in a sleep": (
        "try: press(); time.sleep(600)\nexcept KeyboardInterrupt: sys.exit(7)",
        7,
    ),
    "in the exit": ("atexit.register(press)", 130),
    "under another handler": (
        "signal.signal(signal.SIGINT, lambda *_: sys.exit(5)); press(); fc.synchronize()",
        5,
    ),
}
CASES = [
    pytest.param(device, ending, marks=[pytest.mark.heavy] * (device != "custom_cpu"))
    for device in ("custom_cpu", "opencl_gpu")
    for ending in ENDINGS
]


@pytest.mark.parametrize(("device", "ending"), CASES)
def test_one_ctrl_c_ends_a_busy_process_and_loses_no_file(device, ending, tmp_path):
    source, status = ENDINGS[ending]
    env = {"DEVICE_SDK_DEVICE": device}
    done = python(BUSY + source, tmp_path / "log", env=env, status=None, timeout=90)
    # Inside a plugin's Python it is a CancelledError, and Python exits with 1 for any subclass.
    is_cancelled = status == -signal.SIGINT and "errors.CancelledError" in done.stderr
    assert done.returncode == (1 if is_cancelled else status), done.stderr
    assert f"interrupted: {device} has unfinished work" in done.stderr
    assert (tmp_path / "log").read_text() == "kept"


def test_a_process_that_goes_on_after_ctrl_c_closes_its_devices_as_usual():
    source = """
import signal, framework_core as fc
signal.signal(signal.SIGINT, signal.default_int_handler)
x = fc.ones(2)
try: signal.raise_signal(signal.SIGINT)
except KeyboardInterrupt: print((x + x).tolist(), signal.getsignal(signal.SIGINT).__name__)
"""
    done = python(source)
    assert (done.stdout, done.stderr) == ("[2.0, 2.0] default_int_handler\n", "")


def test_a_handlers_exception_passes_through_a_python_plugin_unchanged(open_device):
    def expire(number, frame):
        raise TimeoutError("the application's own")

    def prepare(device, call):
        return Executable(lambda on: signal.raise_signal(signal.SIGUSR1))

    x = fc.asarray([1.0], device=open_device(kernels=[Kernel("dsdk.negative", prepare)]))
    previous = signal.signal(signal.SIGUSR1, expire)
    try:
        with pytest.raises(TimeoutError, match="the application's own"):
            fc.negative(x)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert x.tolist() == [1.0]
