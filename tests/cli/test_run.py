import json
import re

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from support import device_sdk, models

from device_sdk.cli import main

IDS = np.arange(6).reshape(2, 3)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    onnx.save(models.tiny_encoder(), tmp_path / "my model.onnx")
    np.save(tmp_path / "my ids.npy", IDS)
    np.save(tmp_path / "objects.npy", np.array([{}]), allow_pickle=True)
    (tmp_path / "cut.npy").write_bytes((tmp_path / "my ids.npy").read_bytes()[:-9])
    monkeypatch.chdir(tmp_path)
    return tmp_path


def invoke(*arguments):
    return CliRunner().invoke(main, ["run", "my model.onnx", *arguments])


def test_outputs_are_saved(folder):
    result = invoke("--input", "ids=my ids.npy", "--strict", "--output", "out.npz")
    assert result.exit_code == 0, result.output
    assert "0 calls fell back" in result.output
    (expected,) = models.onnxruntime_outputs("my model.onnx", {"ids": IDS})
    np.testing.assert_allclose(np.load("out.npz")["hidden"], expected, atol=1e-5)


def test_sequences_optionals_and_packed_tensors_are_arrays_in_files(folder):
    text = """(seq(int64[3]) s, optional(float[2]) o, int4[2, 3] q) => (t, none, r) {
        t = SequenceErase(s)
        none = Identity(o)
        r = Transpose(q)
    }"""
    onnx.save(models.parsed(text, 21), "my model.onnx")
    result = invoke("--input", "s=my ids.npy", "--input", "q=my ids.npy", "--output", "out.npz")
    assert result.exit_code == 0, result.output
    saved = {name: x.tolist() for name, x in np.load("out.npz").items()}
    assert saved == {"t[0]": [0, 1, 2], "r": IDS.T.tolist()}
    assert "output t[3]: int64[3]" in invoke("--shape", "s=5x3").output


def test_made_up_inputs_differ(folder):
    difference = models.parsed("(float[8] a, float[8] b) => (float[8] c) { c = Sub(a, b) }")
    onnx.save(difference, "my model.onnx")
    assert invoke("--output", "out.npz").exit_code == 0
    assert np.load("out.npz")["c"].all()


@pytest.mark.parametrize("shape", ["1X128", "1 * 128", "(1, 128)", "[1,128]", "1\u00d7128"])
def test_a_shape_makes_up_an_input(folder, shape):
    assert "output hidden: float32[1,128,8]" in invoke("--shape", f"ids={shape}").output


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ([], "--shape ids=1x1"),
        (["--shape", "id=1x2"], "Did you mean 'ids'"),
        (["--shape", "ids=1.5x2"], "such as 1x128"),
        (["--shape", "ids=99999x99999"], "at most"),
        (["--shape", f"ids=0x{10**17}"], "at most"),
        (["--input", "ids=objects.npy"], "Object arrays cannot be loaded"),
        (["--input", "ids=cut.npy"], "not a whole .npy file of numbers"),
        (["--input", "ids=absent.npy"], "No such file"),
        (["--input", "my ids.npy"], "NAME=VALUE"),
        (["--shape", "ids=1x2", "--output", "my model.onnx"], "would overwrite"),
        (["--shape", "ids=1x2", "--output", "absent/out.npz"], "does not exist"),
        (["--shape", "ids=1x2", "--option", "thread=1"], "Did you mean 'threads'"),
        (["--shape", "ids=1x2", "--device", "tpu"], "no plugin named 'tpu'"),
    ],
)
def test_wrong_usage_is_explained(folder, arguments, text):
    result = invoke(*arguments)
    assert (result.exit_code, text in result.output) == (2, True), result.output


def identity(kind):
    onnx.save(
        models.parsed(f"({kind}[2] x) => ({kind}[2] y) {{ y = Identity(x) }}"), "my model.onnx"
    )


@pytest.mark.parametrize(
    ("kind", "given", "expected"),
    [
        ("float", [0.1, -np.inf], np.float32([0.1, -np.inf])),
        ("float", [3, 2**24], np.float32([3, 2**24])),
        ("float16", [np.nan, 65519.0], np.float16([np.nan, 65504])),
        ("bfloat16", [1.001, -3.0], np.float32([1, -3])),
        ("int32", [-(2**31), 7], np.int32([-(2**31), 7])),
        ("int64", np.array([-5, 7], ">i4"), np.int64([-5, 7])),
        ("int64", [1.0, 2.0**62], np.int64([1, 2**62])),
        ("bool", [0, 1], np.array([False, True])),
    ],
)
def test_an_input_is_converted_to_the_models_dtype(folder, kind, given, expected):
    identity(kind)
    np.save("x.npy", given)
    result = invoke("--input", "x=x.npy", "--output", "out.npz")
    assert result.exit_code == 0, result.output
    np.testing.assert_array_equal(np.load("out.npz")["y"], expected, strict=True)


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("float", 1e39),
        ("float", 2**24 + 1),
        ("float", 1j),
        ("double", 2**53 + 1),
        ("float16", 65520.0),
        ("int32", 2**31),
        ("uint64", -1),
        ("int64", 0.5),
        ("int64", 2.0**63),
        ("int64", np.nan),
        ("bool", 2),
    ],
)
def test_a_value_that_would_change_or_overflow_is_refused(folder, kind, value):
    identity(kind)
    np.save("x.npy", [0, value])
    result = invoke("--input", "x=x.npy")
    assert (result.exit_code, f"{value} at [1], which does not fit" in result.output) == (2, True)


def test_strict_refuses_what_would_fall_back(folder, scaffolded):
    arguments = ("run", "my model.onnx", "--shape", "ids=1x2", "--device", scaffolded)
    assert re.search(r"erf +1  no kernel", device_sdk(*arguments).stdout)
    assert "has no kernel for take" in device_sdk(*arguments, "--strict", status=2).stderr


@pytest.mark.heavy
@pytest.mark.parametrize("device", ["custom_cpu", "scaffolded"])
def test_minilm_matches_onnx_runtime(tmp_path, scaffolded, device):
    path, feed = models.minilm()
    assert not feed["attention_mask"].all()
    arguments = ["--device", scaffolded] if device == "scaffolded" else ["--strict"]
    for name, values in feed.items():
        np.save(tmp_path / name, values)
        arguments += ["--input", f"{name}={tmp_path / name}.npy"]
    printed = device_sdk("run", path, *arguments, "--output", tmp_path / "out.npz").stdout
    (expected,) = models.onnxruntime_outputs(path, feed)
    error = np.abs(np.load(tmp_path / "out.npz")["last_hidden_state"] - expected).max()
    print(printed, error)
    assert error <= 1e-4
    fell_back = set(re.findall(r"^  (\w+) +\d+", printed, re.MULTILINE))
    assert fell_back >= {"erf", "take"} if device == "scaffolded" else not fell_back
    assert "matmul" not in fell_back


def test_a_trace_is_written_of_a_run_after_the_first(folder):
    result = invoke("--input", "ids=my ids.npy", "--trace", "my trace.json", "--compare")
    assert result.exit_code == 0, result.output
    events = json.loads((folder / "my trace.json").read_text())["traceEvents"]
    assert sum(event["name"] == "attention" and event["ph"] == "X" for event in events) == 2
    assert re.search(r"^attention +1 ", result.output, re.MULTILINE)
