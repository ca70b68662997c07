"""Each subgraph of the conformance suite is a valid model, and gives the reference's result."""

import json

import pytest
from support import SAMPLED, device_sdk, offline, sample

from device_sdk.plugin.onnx._rules import RULES

OPS = [name.removeprefix("dsdk.") for name in RULES]
#: ONNX Runtime's kernels for these are wrong somewhere, so the scaffold replaces or declines them.
REPLACED = ["where", "sum", "prod", "tanh", "sigmoid", "silu", "acos"]


def check(folder, compiler, *options):
    source = f"from support.toolchain import *\nplugin = plugin_of({compiler})"
    (folder / "plugin.py").write_text(source)
    arguments = (folder / "plugin.py", "--json", folder / "report.json", *options)
    device_sdk("check", *arguments, env=offline.variables(folder), cwd=folder, timeout=3000)
    return json.loads((folder / "report.json").read_text())


def compiled(report):
    return {op for op, by in report["ops"].items() for x in by.values() if "graph" in x["routes"]}


def test_the_graph_area(tmp_path):
    report = check(tmp_path, "OnOnnxRuntime()", "--quick", "--ops", "graph", "--jobs", "1")
    passed = {name for name, x in report["areas"]["graph"].items() if x["state"] == "passed"}
    assert {"views", "layouts", "aliasing", "constants", "ops_float32", "cancellation"} <= passed


@pytest.mark.heavy
@pytest.mark.timeout(3000)
def test_every_case_in_onnx_runtime(tmp_path):
    ops = sample(OPS, 20)
    report = check(tmp_path, "OnOnnxRuntime()", *["--quick", "--ops", ",".join(ops)] * SAMPLED)
    assert set(ops) - compiled(report) <= set(REPLACED)


@pytest.mark.heavy
def test_what_onnx_runtime_gets_wrong_is_right_in_the_reference_evaluator(tmp_path):
    ops = sample(REPLACED, 2)
    assert compiled(check(tmp_path, "OnReference()", "--quick", "--ops", ",".join(ops))) == set(ops)


@pytest.mark.heavy
@pytest.mark.parametrize("opset", sample((18, 19, 21, 22), 1))
def test_the_other_opsets(tmp_path, opset):
    report = check(tmp_path, f"OnOnnxRuntime(opset={opset})", "--quick", "--ops", "graph")
    assert report["areas"]["graph"]["ops_float32"]["state"] == "passed"
