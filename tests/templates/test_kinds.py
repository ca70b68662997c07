"""Every kind and language as a vendor meets it: installed, listed, certified, running MiniLM."""

import json
from pathlib import Path

import numpy as np
import pytest
from support import SAMPLED, building, models, sample
from support.scaffolds import VendorEnvironment

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(3000)]

KINDS = ("npu", "mlu", "ipu")
NATIVE = [f"c_{kind}" for kind in KINDS]
PROTOTYPES = [f"python_{kind}" for kind in KINDS]
#: MiniLM-L6 has 8 matrix products in each of its 6 layers.
PRODUCTS = 48


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("kinds")


@pytest.fixture(scope="module")
def vendor(folder):
    """An environment in which all the projects are installed."""
    environment = VendorEnvironment(folder / "venv")
    for name in NATIVE + PROTOTYPES:
        language, kind = name.split("_")
        environment.run(
            "device-sdk", "new", name, "--kind", kind, "--language", language, cwd=folder
        )
    native = [folder / name for name in NATIVE]
    strict = "-Ccmake.define.CMAKE_C_FLAGS=-Werror"
    environment.run("pip", "install", "--no-build-isolation", strict, *native)
    environment.run("pip", "install", *(f"--editable={folder / name}" for name in PROTOTYPES))
    return environment


def test_each_is_found_by_its_entry_point(vendor):
    listed = json.loads(vendor.run("device-sdk", "list", "--json").stdout)["plugins"]
    plugins = {plugin["name"]: plugin for plugin in listed}
    for name in NATIVE + PROTOTYPES:
        types = [info["type"] for info in plugins[name]["devices"].values()]
        assert types == ["simulated"] * (2 if name.endswith("mlu") else 1)


@pytest.mark.parametrize("name", NATIVE)
def test_a_library_exports_one_symbol_and_imports_only_from_the_c_library(vendor, name):
    library = vendor.site / f"device_sdk_{name}" / f"lib{name}.so"
    exported = building.build("nm", "-D", "--defined-only", "-j", library).stdout.split()
    assert exported == ["dsdk_plugin_entry"]
    imported = building.build("nm", "-D", "--undefined-only", library).stdout.splitlines()
    strong = [symbol for kind, symbol in map(str.split, imported) if kind == "U"]
    assert strong
    assert [symbol for symbol in strong if "@GLIBC" not in symbol] == []


#: The areas in which each project must pass cases, so that it shows what its kind is meant to.
AREAS = {
    "c_npu": {"streams", "custom"},
    "c_mlu": {"streams", "devices", "profiler", "collectives"},
    "c_ipu": {"graph", "symbolic"},
    "python_npu": {"memory"},
    "python_mlu": {"devices"},
    "python_ipu": {"graph", "symbolic"},
}


@pytest.mark.parametrize("name", NATIVE + sample(PROTOTYPES, 1))
def test_each_is_certified(vendor, folder, name):
    options = ("--json", folder / f"{name}.json", *["--quick"] * SAMPLED)
    vendor.run("device-sdk", "check", name, *options, cwd=folder / name, timeout=2400)
    report = json.loads((folder / f"{name}.json").read_text())
    assert report["required_level"] == ("graph" if name.endswith("ipu") else "memory")
    assert report["idle_kernels"] == []
    for area in AREAS[name]:
        assert "passed" in {case["state"] for case in report["areas"][area].values()}, area
    assert report["ops"]["matmul"]["float32"]["passed"] > 0


@pytest.fixture(scope="module")
def minilm_runs(vendor, folder):
    """What `run_model.py` found, for all the plugins in one process, and the expected output."""
    path, feed = models.minilm()
    np.savez(folder / "feed.npz", **feed)
    script = Path(__file__).with_name("run_model.py")
    done = vendor.run(vendor.python, "-P", script, path, *NATIVE, *PROTOTYPES, cwd=folder)
    return json.loads(done.stdout), models.onnxruntime_outputs(path, feed)[0]


@pytest.mark.parametrize("name", NATIVE + PROTOTYPES)
def test_minilm_matches_onnx_runtime_with_its_products_on_the_device(minilm_runs, folder, name):
    runs, expected = minilm_runs
    error = np.abs(np.load(folder / f"{name}.npy") - expected).max()
    print(name, error, runs[name])
    assert error <= 1e-3
    assert runs[name]["fallbacks"].keys() <= {"cast", "take", "mean", "sqrt", "erf"}
    launches = runs[name]["launches"]
    if name.endswith("ipu"):
        assert launches
        assert all(launch.startswith("graph(") for launch in launches)
    else:
        assert launches["matmul"] == PRODUCTS


@pytest.mark.parametrize("name", sample(NATIVE, 1))
def test_the_sanitizer_build_is_clean(vendor, folder, name):
    few = ("--ops", "abi,copy,matmul,softmax") if SAMPLED else ()
    vendor.run("sh", "sanitize.sh", "--quick", *few, cwd=folder / name, timeout=2400)
    library = folder / name / "build" / "sanitize" / f"lib{name}.so"
    imported = building.build("nm", "-D", "--undefined-only", library).stdout
    assert ("__asan_" in imported, "__ubsan_" in imported) == (True, True)
