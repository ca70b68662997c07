"""Discovery, the program cache and tuning."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pyopencl as cl
import pytest
from device_sdk_opencl_gpu.kernels import products, tuning
from device_sdk_opencl_gpu.runtime import discovery, health, programs
from plugins.opencl_gpu.driver import Driver

import device_sdk
from plugins.opencl_gpu import cases

ADD = """
import framework_core as fc
x = fc.asarray([1.0, 2.0], dtype=fc.float32, device="opencl_gpu")
with fc.fallback("error"):
    print((x + x).tolist())
"""


def python(code, **variables):
    environment = os.environ | {key: str(value) for key, value in variables.items()}
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.fixture
def platforms(monkeypatch):
    def platform(name, *devices):
        listed = SimpleNamespace(name=name, get_devices=lambda: found)
        found = [Fake(name=n, type=kind, platform=listed) for n, kind in devices]
        return listed

    def no_hardware():
        return cl.Context([])  # raises an OpenCL error

    class Fake(SimpleNamespace):
        def __getattr__(self, name):
            return no_hardware() if self.name == "Dead" else getattr(real, name)

    real = Driver().device.found.device

    kinds = cl.device_type
    fakes = [
        platform("Soft", ("Core", kinds.CPU), ("Dead", kinds.GPU)),
        SimpleNamespace(name="Absent", get_devices=no_hardware),
        platform("Acme", ("Array", kinds.ACCELERATOR), ("Card", kinds.GPU), ("Card", kinds.GPU)),
    ]
    monkeypatch.setattr(cl, "get_platforms", lambda: fakes)


@pytest.mark.parametrize(
    ("wanted", "places"),
    [
        ("", [(2, 1), (2, 2), (2, 0), (0, 0)]),
        ("cpu", [(0, 0)]),
        ("card", [(2, 1), (2, 2)]),
        ("soft", [(0, 0)]),
    ],
)
def test_all_platforms_are_listed_with_gpus_first(platforms, wanted, places):
    assert [found.place for found in discovery.find_devices(wanted)] == places


def test_a_filter_that_matches_nothing_says_what_there_is(platforms):
    listed = r"(?s)device=tpu.*Core \(Soft\), cpu.*Device 1 of the platform Soft failed.*Absent"
    with pytest.raises(device_sdk.PluginLoadError, match=listed):
        discovery.find_devices("tpu")


def test_a_device_has_its_true_name_and_type(open_device):
    cpus = [d for p in cl.get_platforms() for d in p.get_devices() if d.type == cl.device_type.CPU]
    info = open_device(device="cpu").info
    assert (info.type, info.max_allocation) == ("cpu", cpus[0].max_mem_alloc_size)
    assert info.name.startswith(cpus[0].name.strip())


def test_a_wrong_option_value_lists_the_right_ones(open_device):
    with pytest.raises(device_sdk.InvalidArgumentError, match="auto, gpu, cpu, not 'fast'"):
        open_device(variant="fast")


def test_without_a_runtime_the_message_says_how_to_get_one(monkeypatch, open_device):
    monkeypatch.setattr(cl, "get_platforms", lambda: cl.Context([]))
    with pytest.raises(device_sdk.PluginLoadError, match="device-sdk install-pocl"):
        open_device()


def test_listing_builds_nothing_and_writes_nothing(tmp_path):
    code = "import device_sdk; print(device_sdk.list_plugins())"
    process = python(code, DEVICE_SDK_CACHE_DIR=tmp_path)
    assert Driver().device.found.name in process.stdout
    assert not list(tmp_path.iterdir())


@pytest.mark.timeout(120)
def test_a_process_and_its_forked_child_exit_with_work_queued():
    code = """
import os, signal, sys, framework_core as fc
x = fc.ones((1024, 1024), dtype=fc.float32, device="opencl_gpu")
products = [x @ x for _ in range(5)]
uploaded = fc.asarray(list(range(100)), device="opencl_gpu")
if (child := os.fork()) == 0:
    signal.alarm(20)
    sys.exit(7)
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""
    process = python(code)
    assert (process.returncode, process.stdout) == (0, "7\n")


@pytest.fixture
def builds(monkeypatch):
    """Whether each program so far came from source or from a binary."""
    origins, program = [], cl.Program.__init__

    def counting(self, context, *rest):
        origins.append("source" if len(rest) == 1 else "binary")
        program(self, context, *rest)

    monkeypatch.setattr(cl.Program, "__init__", counting)
    monkeypatch.setattr(health, "problem_of", lambda found: None)
    return origins


def negate(cache, **options):
    x = np.arange(5, dtype=np.float32)
    cases.check(Driver(cache, variant="cpu", **options), "negative", [x], -x, x.dtype)


def test_programs_are_built_lazily_and_then_read_from_disk(tmp_path, builds, monkeypatch):
    Driver(tmp_path)
    assert builds == []
    negate(tmp_path)
    negate(tmp_path)
    negate(tmp_path, index_bits="64")
    monkeypatch.setattr(discovery.Found, "identity", "another driver")
    negate(tmp_path)
    assert builds == ["source", "binary", "source", "source"]


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-9], lambda b: b[:99] + bytes([b[99] ^ 1]) + b[100:]]
)
def test_a_damaged_entry_is_rebuilt(tmp_path, builds, damage):
    negate(tmp_path)
    (entry,) = (tmp_path / "programs").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    negate(tmp_path)
    negate(tmp_path)
    assert builds == ["source", "source", "binary"]


def test_a_cache_that_cannot_be_written_only_costs_time(tmp_path, builds):
    (tmp_path / "file").touch()
    negate(tmp_path / "file")
    assert builds == ["source"]


def test_two_processes_share_a_cold_cache(tmp_path):
    with ThreadPoolExecutor(2) as pool:
        done = list(pool.map(lambda _: python(ADD, DEVICE_SDK_CACHE_DIR=tmp_path), range(2)))
    assert [(p.stdout, p.stderr) for p in done] == [("[2.0, 4.0]\n", "")] * 2
    assert len(list(tmp_path.glob("opencl_gpu/programs/*"))) == 1


def test_a_build_failure_shows_the_compilers_log():
    device = Driver().device
    with pytest.raises(device_sdk.DeviceError, match="no_such_variable"):
        programs.build(device.context, "kernel void f() { no_such_variable++; }", device.cache)


def test_kept_tiles_of_another_form_or_size_are_ignored():
    default = products.DEFAULT_TILES["cpu"]
    assert tuning._decoded(json.dumps(default._asdict()).encode(), "cpu") == default
    for change in ({"novelty": 1}, {"depth": 0}, {"depth": 2**20}, {"depth": "64"}):
        assert tuning._decoded(json.dumps(default._asdict() | change).encode(), "cpu") is None


def test_tuning_shows_progress_and_keeps_the_fastest_right_tiles(
    tmp_path, builds, monkeypatch, capsys
):
    measure = tuning._Trial.seconds
    default = products.DEFAULT_TILES["cpu"]

    def favouring_depth_64(trial, tiles):
        assert measure(trial, tiles) < 60  # the product was right
        return 0.5 if tiles.depth == 64 else 1.0

    monkeypatch.setattr(tuning._Trial, "seconds", favouring_depth_64)
    monkeypatch.setitem(tuning._CHOICES, "cpu", [(("depth",), [(64,), (default.depth,)])])
    best = default._replace(depth=64)
    assert Driver(tmp_path, variant="cpu", tune="on").device.tuned_tiles == best
    assert "2/2" in capsys.readouterr().err
    for tune in ("off", "on"):
        assert Driver(tmp_path, variant="cpu", tune=tune).device.tuned_tiles == best
    assert capsys.readouterr().err == ""
    assert Driver(tmp_path, variant="gpu").device.tuned_tiles is None
