import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from support.quantizing import normal, quantized_layers, small_cnn

from device_sdk.cli import main


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    onnx.save(small_cnn(), tmp_path / "my model.onnx")
    np.savez(tmp_path / "my data.npz", x=normal(7, 2, 6, 6))
    np.savez(tmp_path / "empty.npz")
    (tmp_path / "out.onnx").write_text("older")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def invoke(*arguments, **keywords):
    usual = ["my model.onnx", "--calibration", "my data.npz", "--output", "out.onnx"]
    return CliRunner().invoke(main, ["quantize", *usual, *arguments], **keywords)


def test_the_names_in_the_report_can_be_skipped():
    result = invoke("--percentile", "99.9")
    assert (result.exit_code, result.stderr) == (0, "")
    names = [line.split()[0] for line in result.stdout.partition("\n\n")[0].splitlines()[1:]]
    assert names == quantized_layers(onnx.load("out.onnx")) == ["first", "second", "head"]
    assert invoke("--skip", names[0], "--skip", names[2], "--signed-weights").exit_code == 0
    written = onnx.load("out.onnx")
    assert quantized_layers(written) == ["second"]
    assert onnx.TensorProto.INT8 in {x.data_type for x in written.graph.initializer}


def test_a_terminal_gets_a_progress_bar():
    result = invoke(env={"FORCE_COLOR": "1", "TERM": "xterm", "TTY_COMPATIBLE": "1"})
    assert "Calibrating" in result.stderr
    assert "7/7" in result.stderr
    assert "Calibrating" not in result.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--skip", "haed"], "Did you mean 'head'?"),
        (["--calibration", "empty.npz"], "calibration data is empty"),
        (["--calibration", "none.npz"], "cannot read none.npz"),
        (["--percentile", "101"], "at most 100"),
        (["--output", "my model.onnx"], "would overwrite my model.onnx"),
        (["--output", "./my data.npz"], "would overwrite my data.npz"),
        (["--output", "nowhere/out.onnx"], "its folder does not exist"),
        (["--output", "."], "it is a folder"),
    ],
)
def test_a_mistake_is_named_and_changes_no_file(folder, arguments, message):
    before = {path: path.read_bytes() for path in folder.iterdir()}
    result = invoke(*arguments)
    assert result.exit_code == 2
    assert message in result.stderr
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
