"""Each subgraph of the conformance suite is a valid model, and gives the reference's result."""

import json

import pytest
from support import SAMPLED, device_sdk, offline, sample

from device_sdk.plugin.onnx._rules import RULES

#: A copy that stands alone goes to a kernel. The graph cases export those among other ops.
OPS = [name.removeprefix("dsdk.") for name in RULES if name != "dsdk.copy"]
#: ONNX Runtime's kernels for these are wrong somewhere, so the scaffold replaces or declines them.
REPLACED = ["where", "sum", "prod", "tanh", "sigmoid", "silu", "log", "asin", "acos"]


def check(folder, compiler, *options):
    source = f"from support.toolchain import *\nplugin = plugin_of({compiler})"
    (folder / "plugin.py").write_text(source)
    arguments = (folder / "plugin.py", "--json", folder / "report.json", *options)
    device_sdk("check", *arguments, env=offline.variables(folder), cwd=folder, timeout=3000)
    return json.loads((folder / "report.json").read_text())


def compiled(report):
    return {op for op, by in report["ops"].items() for x in by.values() if "graph" in x["routes"]}


def passes(folder, compiler, case):
    return check(folder, compiler, "--case", f"graph/{case}", "--jobs", "1")["passed"] == 1


@pytest.mark.parametrize("case", ["ops_float32", "layouts", "aliasing"])
def test_a_graph_case(tmp_path, case):
    assert passes(tmp_path, "OnOnnxRuntime()", case)


@pytest.mark.heavy
@pytest.mark.timeout(3000)
def test_every_case_in_onnx_runtime(tmp_path):
    ops = sample(OPS, 12)
    report = check(
        tmp_path, "OnOnnxRuntime()", *["--quick", "--rounds", "0", "--ops", ",".join(ops)] * SAMPLED
    )
    assert set(ops) - compiled(report) <= set(REPLACED)


@pytest.mark.heavy
def test_what_onnx_runtime_gets_wrong_is_right_in_the_reference_evaluator(tmp_path):
    ops = sample(REPLACED, 2)
    assert compiled(
        check(tmp_path, "OnReference()", "--quick", "--rounds", "0", "--ops", ",".join(ops))
    ) == set(ops)


@pytest.mark.heavy
@pytest.mark.parametrize("opset", sample((18, 19, 21, 22), 1))
def test_the_other_opsets(tmp_path, opset):
    assert passes(tmp_path, f"OnOnnxRuntime(opset={opset})", "ops_float32")
