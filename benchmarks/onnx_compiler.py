"""The OpenVINO plugin of examples/, against OpenVINO called directly on the same model.

Both compute in float32, and the peer keeps the fusions that the plugin must switch off. MiniLM is
timed with named axes, the default, and with fixed shapes.
"""

import sys
import tempfile
import time
from pathlib import Path

import lengths
import numpy as np
import onnx
from harness import Timing, race, report
from peers import ROOT, minilm, support, tokens

import framework_core as fc
import framework_core.onnx
from device_sdk.runtime.plugin import Plugin

sys.path.append(str(ROOT / "examples" / "openvino_plugin"))
from device_sdk_openvino import OpenVINOPlugin, ov


def open_device(*, symbolic):
    class Chosen(OpenVINOPlugin):
        def discover(self, config):
            devices = super().discover(config)
            self.compiler.symbolic = symbolic
            return devices

    return Plugin(Chosen().__dsdk_table__()).create({}).device()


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


def new_lengths_directly(shortest):
    """OpenVINO generates code for each new shape, whoever calls it."""
    run, timings = directly(minilm()), {"a new length": Timing([]), "again": Timing([])}
    run(tokens(1, shortest + 50))
    for length in np.random.default_rng(0).permutation(50).tolist():
        feed = tokens(1, shortest + length)
        for timing in timings.values():
            start = time.perf_counter()
            run(feed)
            timing.rounds.append(time.perf_counter() - start)
    report("  OpenVINO called directly", timings)


def main() -> None:
    fixed, named = open_device(symbolic=False), open_device(symbolic=True)
    for rows in (1, 8):
        feed = tokens(rows, 128)
        for work, device, shapes in (("named axes", named, None), ("fixed shapes", fixed, feed)):
            pair = through_plugin(minilm(), device), directly(minilm(), shapes)
            compare(f"MiniLM {rows}x128, {work}", *pair, feed, 16 // rows)
    for shortest in (8, 100):
        lengths.compare("MiniLM", minilm(), named, shortest)
        new_lengths_directly(shortest)

    proto = support("models").light_network("resnet50")
    image = np.random.default_rng(1).standard_normal((1, 3, 224, 224), np.float32)
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(proto, path := Path(folder, "resnet.onnx"))
        pair = through_plugin(path, named), directly(path)
        compare("ResNet-50, one image", *pair, {proto.graph.input[0].name: image}, 5)


if __name__ == "__main__":
    with fc.fallback("error"):
        main()
