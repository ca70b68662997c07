"""`check --model` tests a model's own calls, and saves a failure as a small replay file."""

import numpy as np
import onnx
import pytest
from support import device_sdk, models, optimizer

import device_sdk as sdk
from device_sdk import conformance
from device_sdk.ops import CATALOGUE
from device_sdk.verify import replay_file

TARGET = optimizer.__file__
SHAPES = {"x": (5, 40)}


@pytest.fixture
def model(tmp_path):
    """Twelve nodes, among which two quotients and two products follow one another."""
    proto = models.parsed("""(float[n, 40] x) => (float[n, 40] y) {
        a = MatMul(x, w)    b = MatMul(a, w)    c = Tanh(b)    d = Exp(c)    e = Div(b, d)
        f = Cos(c)          g = Div(e, f)       h = Sin(g)     i = Sub(h, x) j = Abs(i)
        k = Sqrt(j)         y = Mul(k, x) }""")
    weight = np.random.default_rng(0).normal(0, 0.15, (40, 40)).astype(np.float32)
    proto.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    onnx.save(proto, tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def test_a_wrong_rewrite_is_shrunk_to_a_file_that_replays(model, tmp_path):
    options, folder = {"bug": "quotients regrouped"}, tmp_path / "replays"
    report = conformance.check(
        TARGET, model=model, shapes=SHAPES, replays=folder, options=options, jobs=1
    )
    document = report.to_json()
    states = {name: cell["state"] for name, cell in document["areas"]["model"].items()}
    assert (states["graph"], states["divide"], report.level) == ("failed", "passed", None)
    (failure,) = (x for x in document["failures"] if x["replay"])
    assert [str(x) for x in folder.iterdir()] == [failure["replay"]]
    assert f"--replay {failure['replay']}" in failure["command"]
    graph, inputs = replay_file.load(failure["replay"], CATALOGUE.__getitem__)
    assert [node.op.name for node in graph.nodes] == ["divide", "divide"]
    assert max(x.size for x in inputs) <= 9
    assert conformance.check(TARGET, replay=failure["replay"], options=options).failed == 1


@pytest.mark.heavy
def test_a_sound_plugin_passes_with_real_and_drawn_values(model, tmp_path):
    arguments = ("--model", model, "--shape", "x=5x40", "--replays", tmp_path / "replays")
    assert "model: " in device_sdk("check", "custom_cpu", *arguments).stdout
    assert not (tmp_path / "replays").exists()
    for values in ("real", "drawn", "redrawn"):
        case = f"model/matmul/0/{values}"
        assert conformance.check("custom_cpu", model=model, shapes=SHAPES, case=case).passed == 2


@pytest.mark.heavy
def test_the_calls_are_still_tested_if_compiling_the_model_crashes(model, tmp_path):
    options = {"bug": "it crashes on a product of products"}
    run = conformance.check(TARGET, model=model, shapes=SHAPES, replays=tmp_path, options=options)
    (failure,) = run.to_json()["failures"]
    assert (failure["case"], failure["fault"]) == ("model/plan", "a crash")
    assert f"--model {model} --shape x=5x40" in failure["command"]
    assert run.passed >= 12


@pytest.mark.heavy
def test_a_launch_that_crashes_fails_its_case_and_is_saved(model, tmp_path):
    options = {"bug": "it crashes in a sine of a quotient"}
    run = conformance.check(TARGET, model=model, shapes=SHAPES, replays=tmp_path, options=options)
    (failure,) = (x for x in run.to_json()["failures"] if x["replay"])
    assert (failure["fault"], run.passed >= 12) == ("a crash", True)
    again = conformance.check(TARGET, replay=failure["replay"], options=options)
    assert again.to_json()["failures"][0]["fault"] == "a crash"


@pytest.mark.heavy
def test_a_model_that_cannot_run_is_no_fault_of_the_plugin(model, tmp_path):
    with pytest.raises(sdk.InvalidArgumentError, match="--shape x=1x40"):
        conformance.check("custom_cpu", model=model)
    with pytest.raises(sdk.InvalidArgumentError, match=r"absent\.onnx"):
        conformance.check("custom_cpu", model=tmp_path / "absent.onnx")
    refused = device_sdk("check", "custom_cpu", "--model", model, "--json", model, status=2)
    assert "would overwrite" in refused.stderr


@pytest.mark.heavy
def test_minilm_passes_on_its_own_sentences(tmp_path):
    path, feed = models.minilm()
    for name, values in feed.items():
        np.save(tmp_path / f"{name}.npy", values[:1])
    inputs = {name: tmp_path / f"{name}.npy" for name in feed}
    report = conformance.check(
        "custom_cpu", model=path, inputs=inputs, quick=True, replays=tmp_path
    )
    assert report.to_json()["failures"] == []
    assert report.passed >= 15
