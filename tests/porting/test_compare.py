import functools
import re
import runpy
import shlex
import threading

import numpy as np
import onnx
import pytest
from support import ROOT, SAMPLED, building, device_sdk, interpreter, models, sample

import device_sdk as sdk
import framework_core as fc
import framework_core.onnx
from device_sdk import porting
from device_sdk.ops import CATALOGUE
from framework_core import optim, random

X = np.linspace(-1, 1, 12, dtype=np.float32).reshape(3, 4)


@pytest.fixture
def wrong_sine(open_device, monkeypatch):
    """Opens devices whose sine is a thousandth too large."""
    compute = interpreter.compute

    def wrong(call, inputs):
        results = compute(call, inputs)
        return [results[0] * np.float32(1.001)] if call.op == "dsdk.sin" else results

    monkeypatch.setattr(interpreter, "compute", wrong)
    return open_device


def chain(x):
    y = fc.exp(x) + 1
    y = fc.sin(y)
    return fc.cos(y) * 2


@pytest.mark.parametrize("kind", ["eager", "captured", "compiled"])
def test_the_first_wrong_op_is_named_with_its_line(wrong_sine, tmp_path, kind):
    compiled = kind == "compiled"
    device = wrong_sine(interpreter.Interpreter()) if compiled else wrong_sine(kernels=CATALOGUE)
    function, x = chain if kind == "eager" else fc.to_static(chain), fc.asarray(X, device=device)
    function(x)  # what was planned before the block is checked too
    for name in ("sin.replay", "sin-2.replay"):
        with (
            pytest.raises(porting.MismatchError) as caught,
            porting.compare(folder=tmp_path / "new"),
        ):
            function(x)
        error = caught.value
        assert (error.op, error.path) == ("sin", tmp_path / "new" / name)
        assert error.path.stat().st_mode & 0o777 == 0o600
        assert error.origin == f"{__file__}:{chain.__code__.co_firstlineno + 2}"
        assert error.origin in str(error)
    np.testing.assert_allclose(function(x).numpy(), np.cos(np.sin(np.exp(X) + 1) * 1.001) * 2, 1e-5)


def test_forcing_the_op_onto_the_host_mends_the_result(wrong_sine, monkeypatch):
    monkeypatch.setenv("DEVICE_SDK_FORCE_HOST", "sin")
    x = fc.asarray(X, device=wrong_sine(interpreter.Interpreter()))
    with porting.compare(folder=None) as comparison:
        result = fc.to_static(chain)(x)
    np.testing.assert_allclose(result.numpy(), np.cos(np.sin(np.exp(X) + 1)) * 2, rtol=1e-5)
    assert comparison.checked == 2


def test_other_threads_are_checked_and_other_devices_are_not(wrong_sine):
    x, errors = fc.asarray(X, device=wrong_sine(kernels=CATALOGUE)), []

    def work():
        with pytest.raises(porting.MismatchError) as caught:
            chain(x)
        errors.append(caught.value)

    with porting.compare("custom_cpu", folder=None) as comparison:
        chain(x)
    assert comparison.checked == 0
    with porting.compare(x.device, folder=None):
        thread = threading.Thread(target=work)
        thread.start(), thread.join()
    assert [(error.op, error.path) for error in errors] == [("sin", None)]


def test_a_kernel_that_changes_its_input_is_caught(open_device, monkeypatch):
    compute = interpreter.compute

    def careless(call, inputs):
        results = compute(call, inputs)
        inputs[0][0, 0] = 0
        return results

    monkeypatch.setattr(interpreter, "compute", careless)
    x = fc.asarray(X, device=open_device(kernels=["exp"]))
    with (
        pytest.raises(porting.MismatchError, match="changed its input 0"),
        porting.compare(folder=None),
    ):
        fc.exp(x)


def test_a_folder_that_cannot_be_written_does_not_hide_the_finding(wrong_sine, tmp_path):
    (tmp_path / "file").touch()
    x = fc.asarray(X, device=wrong_sine(kernels=CATALOGUE))
    with pytest.raises(sdk.InvalidArgumentError, match="not a folder"):
        porting.compare(folder=tmp_path / "file")
    with (
        pytest.raises(porting.MismatchError, match=r"(?s)sin is wrong.*could not be saved"),
        porting.compare(folder=tmp_path / "file" / "inner"),
    ):
        chain(x)


def test_the_command_names_the_node_and_check_replays_it_without_the_model(tmp_path, specimen):
    faulty = building.build_specimen(
        tmp_path / "my plugin", {"variance /= n;": "variance /= n - 1;"}
    )
    model = models.parsed(
        """(float[2, 8] x, float[8] w) => (float[2, 8] z) {
            y = Tanh(x)
            [norm] z = LayerNormalization(y, w)
        }""",
        opset=17,
    )
    onnx.save(model, tmp_path / "model.onnx")
    command = ("run", "model.onnx", "--compare", "--strict", "--device")
    assert "within their bounds: 2." in device_sdk(*command, specimen, cwd=tmp_path).stdout
    printed = device_sdk(*command, faulty, cwd=tmp_path, status=1).stdout
    assert "layer_norm is wrong" in printed
    assert re.search(r"at node .?norm.? \(LayerNormalization\)$", printed, re.MULTILINE)
    (tmp_path / "model.onnx").unlink()
    replay = shlex.split(re.search(r"To replay it: device-sdk (.*)", printed)[1])
    assert "layer_norm" in device_sdk(*replay, cwd=tmp_path, status=1).stdout
    device_sdk("check", specimen, *replay[2:], cwd=tmp_path)


@functools.cache
def minilm():
    path, feed = models.minilm()
    return path, {name: x[:2, :7] for name, x in feed.items()}


def run_minilm(device):
    path, feed = minilm()
    framework_core.onnx.load(path, device).run(feed)


def train_digits(device, static=False):
    example = runpy.run_path(str(ROOT / "examples" / "train_digits.py"))
    random.seed(0)
    model, (pairs, _) = example["make_model"](device), example["digits"]()
    step = functools.partial(example["train_step"], model, optim.AdamW(model.parameters()))
    step = fc.to_static(step) if static else step
    for batch in (pairs[:6], pairs[6:12]):
        step(*(fc.asarray(np.array(column), device=device) for column in zip(*batch, strict=True)))


FAULTS = [
    ("matmul", run_minilm, {"(n + TILE - 1) / TILE": "n / TILE"}),
    (
        "matmul",
        run_minilm,
        {
            "float left = get(&j->x, row * k + p);": (
                "float left = (_Float16)get(&j->x, row * k + p);"
            )
        },
    ),
    ("softmax", run_minilm, {"EACH(k, n) sum +=": "EACH(k, n - 1) sum +="}),
    ("layer_norm", run_minilm, {"(float)attribute->float_value": "1e-5f"}),
    ("layer_norm", run_minilm, {"variance /= n;": "variance /= n - 1;"}),
    (
        "gather",
        run_minilm,
        {"int64_t index = get_int(&j->y, i);": "int64_t index = (uint8_t)get_int(&j->y, i);"},
    ),
    (
        "subtract",
        run_minilm,
        {"FLOAT_MAP(subtract, a - b)": "FLOAT_MAP(subtract, j->x.is_scalar ? b - a : a - b)"},
    ),
    ("mean", train_digits, {"(float)(j->x.count / j->out.count)": "(float)j->x.shape[0]"}),
    (
        "sum",
        train_digits,
        {
            "KERNEL(sum) { return accumulate(j, 1); }": (
                "KERNEL(sum) { j->x.count /= 2; return accumulate(j, 1); }"
            )
        },
    ),
    ("relu", train_digits, {"a < 0 ? 0 : a": "a < 0 ? 0 : a > 1 ? 1 : a"}),
    (
        "multiply",
        train_digits,
        {
            "FLOAT_MAP(multiply, b *a)": (
                "FLOAT_MAP(multiply, a * (j->y.is_scalar ? (_Float16)b : b))"
            )
        },
    ),
]


@pytest.mark.heavy
@pytest.mark.parametrize(("op", "work", "edits"), sample(FAULTS, 2))
def test_a_bug_that_affects_a_real_model_is_traced_to_its_op(spy, tmp_path, op, work, edits):
    device = spy(building.build_specimen(tmp_path, edits)).create().device()
    with (
        pytest.raises(porting.MismatchError) as caught,
        sdk.fallback("allow"),
        porting.compare(folder=None),
    ):
        work(device)
    assert caught.value.op == op


@pytest.mark.heavy
@pytest.mark.parametrize(
    "work", [run_minilm, train_digits, functools.partial(train_digits, static=True)]
)
@pytest.mark.parametrize(
    "name", ["custom_cpu"] if SAMPLED else ["custom_cpu", "opencl_gpu", "specimen"]
)
def test_sound_plugins_raise_no_alarm(spy, specimen, name, work):
    device = spy(specimen).create().device() if name == "specimen" else name
    with (
        sdk.fallback("allow" if name == "specimen" else "error"),
        porting.compare(folder=None) as comparison,
    ):
        work(device)
    assert comparison.checked > 50
