"""examples/openvino_plugin as its user meets it: installed, certified, and running whole models."""

import json
import re
import shutil

import numpy as np
import onnx
import pytest
from support import ROOT, SAMPLED, models, offline, sample
from support.scaffolds import VendorEnvironment

from device_sdk.ops import CATALOGUE

PROJECT = ROOT / "examples" / "openvino_plugin"
pytestmark = pytest.mark.timeout(3600)

#: Each script has `built`, the ONNX operators of every model that OpenVINO was given.
PRELUDE = """
import collections, sys
import numpy as np
import device_sdk
from device_sdk_openvino import OpenVINOCompiler

built, build = [], OpenVINOCompiler.build

def counting(self, device, model):
    built.append(collections.Counter(node.op_type for node in model.proto.graph.node))
    return build(self, device, model)

OpenVINOCompiler.build = counting
"""

ONNX = """
import framework_core.onnx

with device_sdk.fallback("error"):
    model = framework_core.onnx.load(sys.argv[1], "openvino")
    for path in sys.argv[3:]:
        feed = dict(np.load(path))
        expected = feed.pop("expected")
        result = model.run(feed)[model.outputs[0]].numpy()
        assert np.linalg.norm(result - expected) < 1e-5 * np.linalg.norm(expected)
(operators,) = built
assert operators["MatMul"] + operators["Conv"] == int(sys.argv[2]), operators
"""

LENGTHS = """
import resource
import framework_core.onnx

peaks = []
with device_sdk.fallback("error"):
    model = framework_core.onnx.load(sys.argv[1], "openvino")
    for length in range(110, 10, -1):
        model.run({name: np.ones((1, length), np.int64) for name in model.inputs})
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
assert peaks[-1] - peaks[20] < 20, peaks
"""

TORCH = """
import torch
from framework_core.bridges.torch import register

device = register("openvino")
torch.manual_seed(0)
layer = torch.nn.TransformerEncoderLayer(32, 4, 64, activation="gelu", batch_first=True)
model, x = torch.nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 7, 32)
with torch.no_grad(), device_sdk.fallback("error"):
    expected = model(x)
    compiled, x = torch.compile(model.to(device), backend="device_sdk"), x.to(device)
    built.clear()
    torch.testing.assert_close(compiled(x).cpu(), expected)
assert [operators["Softmax"] for operators in built] == [2], built
"""

PADDLE = """
from framework_core.bridges import paddle as bridge

name = bridge.register("openvino")
import paddle

paddle.set_device("cpu")
model, x = paddle.vision.models.LeNet(), paddle.randn([2, 1, 28, 28])
model.eval()
expected = model(x).numpy()
paddle.jit.save(model, "lenet", [paddle.static.InputSpec(x.shape)])
config = paddle.inference.Config("lenet.json", "lenet.pdiparams")
config.enable_custom_device(name)
with device_sdk.fallback("error"):
    predictor = paddle.inference.create_predictor(config)
    predictor.get_input_handle(predictor.get_input_names()[0]).copy_from_cpu(x.numpy())
    predictor.run()
    result = predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu()
np.testing.assert_allclose(result, expected, atol=1e-4)
assert [(operators["Conv"], operators["MatMul"]) for operators in built] == [(2, 3)], built
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return shutil.copytree(PROJECT, tmp_path_factory.mktemp("openvino") / "project")


@pytest.fixture(scope="module")
def vendor(folder):
    environment = VendorEnvironment(folder.parent / "venv")
    environment.run("pip", "install", "--no-deps", folder)
    del environment.variables["DEVICE_SDK_CACHE_DIR"]  # the tests' own has the bridges' shims
    environment.variables |= offline.variables(folder)
    return environment


def script(vendor, folder, source, *arguments):
    vendor.run(vendor.python, "-P", "-c", PRELUDE + source, *arguments, cwd=folder)


def test_it_has_at_most_80_lines_of_its_own():
    sources = (PROJECT / "device_sdk_openvino").glob("*.py")
    assert 0 < sum(len(path.read_text().splitlines()) for path in sources) <= 80


@pytest.mark.heavy
def test_it_is_certified_with_its_profile(vendor, folder):
    ops = ",".join(["memory", "linear", *sample(CATALOGUE, 4)])
    options = ("--json", "report.json", *["--quick", "--rounds", "0", "--ops", ops] * SAMPLED)
    vendor.run("device-sdk", "check", "openvino", *options, cwd=folder, timeout=3400)
    report = json.loads((folder / "report.json").read_text())
    assert (report["device"]["type"], report["expected_failures"]) == ("cpu", 0)
    assert SAMPLED or report["level"] == "graph"
    assert "graph" in report["ops"]["linear"]["float32"]["routes"]
    if SAMPLED:
        for case in ("graph/ops_float32", "graph/rewrites", "symbolic/many"):
            vendor.run("device-sdk", "check", "openvino", "--case", case, cwd=folder)


@pytest.mark.heavy
def test_a_device_that_openvino_lacks_is_refused_by_name(vendor):
    done = vendor.run("device-sdk", "check", "openvino", "--option", "device=ABACUS", status=2)
    assert re.search(r"OpenVINO has \['CPU'.*\], no ABACUS", " ".join(done.stderr.split()))


@pytest.mark.heavy
def test_importing_it_does_not_reach_openvinos_telemetry(vendor, tmp_path):
    (tmp_path / "openvino_telemetry.py").write_text("raise SystemExit('it was imported')")
    source = "import device_sdk; device_sdk.get_device('openvino')"
    vendor.run(vendor.python, "-c", source, cwd=tmp_path)


def run_onnx(vendor, folder, path, products, feeds):
    files = [folder / f"{number}.npz" for number in range(len(feeds))]
    for file, feed in zip(files, feeds, strict=True):
        np.savez(file, **feed, expected=models.onnxruntime_outputs(path, feed)[0])
    script(vendor, folder, ONNX, path, str(products), *files)


@pytest.mark.heavy
def test_minilm_is_one_model_for_all_lengths(vendor, folder):
    path, feed = models.minilm()
    lengths = sample(range(2, feed["input_ids"].shape[1]), 4)
    run_onnx(vendor, folder, path, 48, [{k: x[:, :n] for k, x in feed.items()} for n in lengths])


@pytest.mark.heavy
def test_memory_does_not_grow_with_each_new_length(vendor, folder):
    script(vendor, folder, LENGTHS, models.minilm()[0])


@pytest.mark.heavy
def test_resnet_50_is_one_model(vendor, folder):
    onnx.save(proto := models.light_network("resnet50"), folder / "resnet.onnx")
    image = np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)
    run_onnx(vendor, folder, folder / "resnet.onnx", 54, [{proto.graph.input[0].name: image}])


@pytest.mark.heavy
@pytest.mark.parametrize("source", [TORCH, PADDLE], ids=["torch", "paddle"])
def test_a_frameworks_model_is_one_graph(vendor, folder, source):
    script(vendor, folder, source)
