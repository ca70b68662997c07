"""No output replaces a file that its command reads."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from support import device_sdk, models

from device_sdk.cli import main

EXAMPLE = Path(__file__).parents[2] / "examples" / "memory_plugin.py"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    model = models.parsed("(float[n,2] x) => (float[n,2] y) { y = MatMul(x, w) }")
    for name in ("w", "unused"):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(2, dtype="f4"), name))
    how = {"all_tensors_to_one_file": False, "size_threshold": 0}
    onnx.save(model, "m.onnx", save_as_external_data=True, **how)
    np.save("x.npy", np.ones((1, 2)))
    np.savez("x.npz", x=np.ones((1, 2)))
    Path("conformance.toml").touch()
    Path("other.toml").touch()
    Path("soft").symlink_to("w")
    Path("hard").hardlink_to("w")
    Path("here").symlink_to(".")
    Path("dangling").symlink_to("new")
    return tmp_path


def contents(folder):
    return {path: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.mark.parametrize(
    "command",
    [
        *(f"run m.onnx --trace {name}" for name in ("w", "unused", "soft", "hard", "here/m.onnx")),
        "run m.onnx --input x=~/x.npy --output x.npy",
        "run m.onnx --output new --trace dangling",
        "run ~/m.onnx --output w",
        "coverage m.onnx --json w",
        *(f"quantize m.onnx --calibration x.npz --output {x}" for x in ("soft", "~/x.npz")),
        "check custom_cpu --json conformance.toml",
        "check custom_cpu --config other.toml --html here/other.toml",
        "check custom_cpu --replay x.npz --junit x.npz",
        "check custom_cpu --json new --html here/new",
        "check custom_cpu --json hard --junit w",
    ],
)
def test_a_clash_is_refused_before_anything_is_written(folder, command):
    before = contents(folder)
    result = CliRunner().invoke(main, command.split())
    assert result.exit_code == 2, result.output
    assert "would overwrite" in result.output or "name the same file" in result.output
    assert contents(folder) == before


@pytest.mark.parametrize(
    "command",
    [
        "check plugin.py --json driver.py",
        "bench plugin.py --json plugin.py",
        "run m.onnx --device ./library.so --output library.so",
    ],
)
def test_a_plugin_and_what_it_loads_are_inputs(folder, specimen, command):
    shutil.copy(specimen, "library.so")
    Path("driver.py").touch()
    imports = "\nimport sys\nsys.path.append('.')\nimport driver\n"
    Path("plugin.py").write_text(EXAMPLE.read_text() + imports)
    before = contents(folder)
    assert "would overwrite" in device_sdk(*command.split(), status=2).stderr
    assert contents(folder) == before


def test_an_earlier_output_is_replaced_and_a_stream_may_be_shared():
    run = ["run", "m.onnx", "--input", "x=x.npy"]
    for flags in (["--output", "x.npz"], ["--output", "/dev/null", "--trace", "/dev/null"]):
        result = CliRunner().invoke(main, run + flags)
        assert result.exit_code == 0, result.output
    assert np.load("x.npz")["y"].tolist() == [[1, 1]]
