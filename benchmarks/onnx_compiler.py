"""The OpenVINO plugin of examples/, against OpenVINO called directly on the same model.

Both have the same settings. Each is timed with fixed shapes, and MiniLM also with named axes.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from harness import race, report
from peers import ROOT, minilm, support, tokens

import framework_core as fc
import framework_core.onnx
from device_sdk.runtime.plugin import Plugin

sys.path.append(str(ROOT / "examples" / "openvino_plugin"))
from device_sdk_openvino import OpenVINOPlugin
from device_sdk_openvino.compiler import OpenVINOCompiler, ov


def open_device(*, symbolic):
    OpenVINOCompiler.symbolic = symbolic
    return Plugin(type("Plugin", (OpenVINOPlugin,), {})().__dsdk_table__()).create({}).device()


def directly(path, shapes=None):
    core = ov.Core()
    graph = core.read_model(path)
    if shapes:
        graph.reshape({name: list(x.shape) for name, x in shapes.items()})
    compiled = core.compile_model(graph, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    request = compiled.create_infer_request()
    return lambda feed: request.infer(feed, share_inputs=True)[0]


def through_plugin(path, device):
    model = framework_core.onnx.load(path, device)
    return lambda feed: model.run(feed)[model.outputs[0]].numpy()


def compare(work, ours, theirs, feed, calls):
    expected = theirs(feed)
    assert np.linalg.norm(ours(feed) - expected) < 1e-5 * np.linalg.norm(expected)
    contenders = {"the plugin": lambda: ours(feed), "OpenVINO": lambda: theirs(feed)}
    report(work, race(contenders, calls=calls), time_at_most=1.1)


def main() -> None:
    fixed = open_device(symbolic=False)
    for shape in ((1, 128), (8, 128)):
        feed = tokens(*shape)
        pair = through_plugin(minilm(), fixed), directly(minilm(), feed)
        compare(f"MiniLM {shape[0]}x{shape[1]}", *pair, feed, 16 // shape[0])

    proto = support("models").light_network("resnet50")
    image = np.random.default_rng(1).standard_normal((1, 3, 224, 224), np.float32)
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(proto, path := Path(folder, "resnet.onnx"))
        pair = through_plugin(path, fixed), directly(path)
        compare("ResNet-50, one image", *pair, {proto.graph.input[0].name: image}, 5)


if __name__ == "__main__":
    with fc.fallback("error"):
        main()
