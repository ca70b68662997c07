import json
import time

import numpy as np
import onnx
import pytest
from support import ROOT, device_sdk, interpreter, models

import device_sdk as sdk
import framework_core as fc
from device_sdk import porting
from device_sdk.plugin import Kernel
from device_sdk.runtime.fallback import foreign_fallback
from framework_core import functional

X = np.linspace(-1, 1, 12, dtype=np.float32).reshape(3, 4)
MEMORY_ONLY = ROOT / "examples" / "memory_plugin.py"


def declining(device, call):
    raise sdk.UnsupportedError("rank 2 is too many")


def work(x):
    y = functional.relu(fc.exp(x) + x.T.T[::-1])
    return functional.softmax(fc.sin(fc.sin(y)))


@pytest.mark.parametrize("captured", [False, True])
def test_each_op_has_its_route_and_reason(open_device, captured):
    dense_add = Kernel("dsdk.add", interpreter.prepare)
    kernels = [
        "exp",
        "maximum",
        "copy",
        "max",
        "subtract",
        "divide",
        dense_add,
        Kernel("dsdk.sin", declining),
    ]
    x = fc.asarray(X, device=open_device(kernels=kernels))
    function = fc.to_static(work) if captured else work
    with sdk.fallback("allow"):
        expected = function(x).numpy()
        with porting.coverage() as report:
            results = [function(x).numpy() for _ in range(3)]
        function(x)
    np.testing.assert_array_equal(results, [expected] * 3)
    assert {(row.op, row.route, row.calls, row.reason) for row in report.ops} == {
        ("exp", "native", 3, ""),
        ("add", "adapted", 3, "its kernel takes no strides"),
        ("relu", "decomposition", 3, "no kernel"),
        ("sin", "host", 6, '"rank 2 is too many"'),
        ("softmax", "host", 3, "its decomposition needs sum"),
    }
    by_op = {each.op: each for each in report.suggestions}
    assert by_op.keys() == {"add", "relu", "sin", "softmax"}
    assert (by_op["sin"].dtypes, by_op["sin"].shapes) == (("float32",), ("[3,4] -> [3,4]",))
    assert {op for op in by_op if by_op[op].has_kernel} == {"add", "sin"}
    assert "sin, for more kinds of call" in str(report)
    assert by_op["softmax"].alternative == ("sum",)
    assert "interpreter:0: 3 of 18 calls ran natively, and 9 on the host." in str(report)


def test_a_kernel_whose_operands_cannot_be_adapted_is_not_called_missing(open_device):
    device = open_device(kernels=["maximum", Kernel("dsdk.relu", interpreter.prepare)])
    with porting.coverage() as report:
        functional.relu(fc.asarray(X, device=device).T)
    (row,) = report.ops
    assert (row.route, row.reason) == (
        "decomposition",
        "its operands need copies that the device cannot make",
    )
    assert report.suggestions[0].has_kernel


def test_the_ranking_follows_the_time_on_the_host(open_device, monkeypatch):
    x = fc.asarray(X, device=open_device())
    clock = iter(np.cumsum([0, 1, 0, 1, 0, 5, 0, 3]).tolist())
    with (
        sdk.fallback("allow"),
        porting.coverage(x.device) as report,
        monkeypatch.context() as patch,
    ):
        patch.setattr(time, "perf_counter", lambda: next(clock))
        fc.sin(x), fc.sin(x), fc.cos(x), fc.exp(x)
    assert [(x.op, x.saved_seconds) for x in report.suggestions] == [
        ("cos", 5),
        ("exp", 3),
        ("sin", 2),
    ]


def test_compiled_nodes_are_native_and_the_policy_still_holds(open_device):
    x = fc.asarray(
        X, device=open_device(interpreter.Interpreter(lambda call: None if "sin" in call.op else 0))
    )
    with porting.coverage() as report:
        fc.to_static(lambda x: fc.exp(x) * fc.exp(-x))(x)
    assert {(x.op, x.route, x.calls) for x in report.ops} == {
        ("exp", "native", 2),
        ("negative", "native", 1),
        ("multiply", "native", 1),
    }
    assert "no kernel left" in str(report)
    with pytest.raises(sdk.UnsupportedError, match="fallback is off"), porting.coverage():
        fc.sin(x)


def test_another_frameworks_fallback_is_reported_and_obeys_the_policy(open_device):
    arguments = (open_device(), "aten.sort", "aten.sort(float16[3])", "no row")
    with sdk.fallback("allow"), porting.coverage() as report, foreign_fallback(*arguments):
        pass
    assert [(x.op, x.route, x.calls, x.reason) for x in report.ops] == [
        ("aten.sort", "host", 1, "no row")
    ]
    assert report.suggestions[0].dtypes == ("float16",)
    with pytest.raises(sdk.UnsupportedError, match="no row"), foreign_fallback(*arguments):
        pass


def test_the_command_prints_the_report_and_writes_it_as_json(tmp_path):
    onnx.save(models.tiny_encoder(), tmp_path / "model.onnx")
    command = ("coverage", "model.onnx", "--shape", "ids=2x5", "--device", MEMORY_ONLY, "--json")
    printed = device_sdk(
        *command, "report.json", cwd=tmp_path, env={"DEVICE_SDK_FALLBACK": "error"}
    ).stdout
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["schema"], report["calls"]["native"]) == (1, 0)
    (matmul,) = (each for each in report["suggestions"] if each["op"] == "matmul")
    assert (matmul["calls"], matmul["dtypes"]) == (3, ["float32"])
    assert "[10,8] [8,8] -> [10,8]" in matmul["shapes"]
    assert f"1. {report['suggestions'][0]['op']} (" in printed
    assert "would overwrite" in device_sdk(*command, "model.onnx", cwd=tmp_path, status=2).stderr


@pytest.mark.heavy
def test_matrix_multiplication_comes_first_for_minilm_on_a_plugin_with_only_memory():
    path, _ = models.minilm()
    printed = device_sdk(
        "coverage", path, "--shape", "input_ids=1x128", "--device", MEMORY_ONLY
    ).stdout
    assert "  1. matmul (" in printed
