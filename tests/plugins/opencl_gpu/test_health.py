"""Broken runtimes, and machines that are hard on a working one."""

import os
import platform
import re
import resource
import shutil
import sys
from pathlib import Path

import pytest
from device_sdk_opencl_gpu.runtime import discovery, environment, health
from device_sdk_opencl_gpu.runtime.cache import Cache
from plugins.opencl_gpu.driver import LoggingHost
from support import building, python, run, sample

import device_sdk

ADD = """
import framework_core as fc
x = fc.asarray([1.0, 2.0], dtype=fc.float32, device="opencl_gpu")
print((x + x).tolist(), flush=True)
"""
SUM = "[2.0, 4.0]\n"


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("echo out of luck >&2; kill -ABRT $$", r"out of luck\nIts process was killed \(Aborted"),
        ("seq 30; exit 3", r"kernel: Its log follows.\n1\n2\n(?s:.*)30\nIts process exited with 3"),
        ("seq 9000; exit 1", r"follows.\n1\n(?s:.{2900,3100})9000\n"),
        ("echo \"error: unknown target CPU 'generic'\"; exit 1", "too old.*install-pocl"),
        ("echo 'ld: No space left on device'; exit 1", "cannot write its files"),
    ],
)
def test_a_broken_runtime_gives_its_log_and_cause_until_it_is_repaired(
    driver, tmp_path, monkeypatch, script, message
):
    cache = Cache(tmp_path, "", LoggingHost())
    interpreter = tmp_path / "python"
    monkeypatch.setattr(sys, "executable", str(interpreter))

    def attempt(behaviour):
        interpreter.write_text(f"#!/bin/sh\n{behaviour}\n")
        interpreter.chmod(0o755)
        health.require_working(driver.device.found, cache)

    with pytest.raises(device_sdk.PluginLoadError, match=message) as caught:
        attempt(script)
    assert "gcc" not in str(caught.value)
    attempt("exit 0")
    attempt(script)  # the verdict is kept, so the probe is not repeated


def test_a_runtime_without_a_working_linker_does_not_abort_the_process(tmp_path):
    """PoCL runs the first `ld` that it finds. Other runtimes need none."""
    (tmp_path / "ld").symlink_to(shutil.which("false"))
    env = dict.fromkeys(["PATH", "COMPILER_PATH", "DEVICE_SDK_CACHE_DIR"], tmp_path)
    process = python(ADD, env=env, status=None)
    assert process.returncode >= 0
    assert "apt install gcc" in process.stderr or process.stdout == SUM


@pytest.mark.heavy
@pytest.mark.skipif(platform.machine() != "x86_64", reason="it emulates this Python")
def test_pocl_works_on_a_processor_that_its_compiler_does_not_know():
    """No AMD processor is of family 31. PyPI's PoCL builds nothing on one that it does not know."""
    found, *_ = discovery.find_devices("Portable Computing Language")
    probe = Path(health.__file__).with_name("probe.py")
    emulator = ("qemu-x86_64", "-cpu", "EPYC,family=31,model=1")
    run(*emulator, sys.executable, "-P", probe, "kernel", *map(str, found.place))


def test_a_home_that_cannot_be_written_only_costs_time(tmp_path, monkeypatch):
    (tmp_path / "home").touch()  # nothing can be made under a file, even by root
    for name in ("XDG_CACHE_HOME", "POCL_CACHE_DIR", "DEVICE_SDK_CACHE_DIR", "PYOPENCL_NO_CACHE"):
        monkeypatch.delenv(name, raising=False)
    process = python(ADD, env={"HOME": tmp_path / "home", "TMPDIR": tmp_path})
    assert process.stdout == SUM
    assert process.stderr.count("cannot write to the cache") == 1


@pytest.mark.parametrize("is_link", [False, True])
def test_a_shared_folder_that_others_control_is_not_built_in(tmp_path, monkeypatch, is_link):
    monkeypatch.setattr(environment.tempfile, "tempdir", str(tmp_path))
    usual = environment._private_folder()
    assert environment._private_folder() == usual
    if is_link:
        usual.symlink_to(usual.rename(tmp_path / "elsewhere"))
    else:
        usual.chmod(0o777)
    other = environment._private_folder()
    assert other != usual
    assert other.stat().st_mode & 0o777 == 0o700


LIMITED = f"""
import resource, sys, device_sdk, framework_core as fc
kind, field, room = map(int, sys.argv[1:])
used = int(open("/proc/self/statm").read().split()[field]) * resource.getpagesize()
resource.setrlimit(kind, (used + (room << 20),) * 2)
try:
    exec({ADD!r})
    kept = [fc.ones(1 << 25, dtype=fc.uint8, device="opencl_gpu") for _ in range(room // 32)]
except device_sdk.Error as error:
    print(type(error).__name__, error)
"""


@pytest.mark.parametrize(
    ("flag", "room", "outcome"),
    [
        ("-v", 300, "^PluginLoadError"),
        ("-d", 300, "^PluginLoadError"),
        ("-v", 450, "^PluginLoadError"),
        ("-v", 2000, r"^\[2.0, 4.0\]\nOutOfMemoryError"),
        *(
            pytest.param(flag, room, "Error", marks=pytest.mark.heavy)
            for flag, room in sample([("-v", 700), ("-v", 1000), ("-d", 450), ("-d", 800)], 1)
        ),
    ],
)
def test_a_memory_limit_gives_an_error_and_no_abort(flag, room, outcome):
    limit = {"-v": (resource.RLIMIT_AS, 0), "-d": (resource.RLIMIT_DATA, 5)}[flag]
    env = {"DEVICE_SDK_OPTIONS": "opencl_gpu.device=cpu", "POCL_MAX_PTHREAD_COUNT": "2"}
    output = python(LIMITED, *map(str, (*limit, room)), env=env).stdout
    assert re.search(outcome, output)
    assert f"`ulimit {flag}`" in output


@pytest.mark.parametrize(
    ("library", "hint", "is_asked"),
    [
        ("libnvidia-opencl.so.1", "nvidia-smi", True),
        ("libcuda.so.1", "NVIDIA_DRIVER_CAPABILITIES", False),
    ],
)
def test_nvidias_library_is_tried_without_an_icd_file(
    tmp_path, monkeypatch, library, hint, is_asked
):
    """The stand-in has the one function that a loader asks a driver for, and offers nothing."""
    if environment._loads("libcuda.so.1") or environment._loads("libnvidia-opencl.so.1"):
        pytest.skip("NVIDIA's real driver would answer")
    source = (
        'int puts(const char *); void *clGetExtensionFunctionAddress() { puts("asked"); return 0; }'
    )
    building.build("cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / library, input=source)
    for name in ("OCL_ICD_VENDORS", "OCL_ICD_FILENAMES"):
        monkeypatch.delenv(name, raising=False)
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("LD_LIBRARY_PATH")]))
    env = {"LD_LIBRARY_PATH": path, "DEVICE_SDK_OPTIONS": "opencl_gpu.device=nvidia"}
    process = python(ADD, env=env, status=1)
    assert hint in process.stderr
    assert ("asked" in process.stdout) == is_asked
