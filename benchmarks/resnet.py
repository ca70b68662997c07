"""ResNet-50 on custom_cpu, against the faster of ONNX Runtime and OpenVINO.

It is ONNX's light_resnet50 with seeded random weights: in float32, and in int8 from ONNX Runtime's
quantiser and from ours.
"""

import tempfile
from pathlib import Path

import numpy as np
import onnx
from harness import race, report
from onnxruntime import quantization
from peers import runtimes, support

import framework_core as fc
import framework_core.onnx
from framework_core.quantization import quantize_onnx

IMAGES = np.random.default_rng(1).standard_normal((4, 3, 224, 224), np.float32)


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, name):
        self.feeds = ({name: image[None]} for image in IMAGES)

    def get_next(self):
        return next(self.feeds, None)


def quantize_with_onnxruntime(proto, path) -> None:
    """As its manual advises for x86: uint8 activations, and int8 weights scaled by channel."""
    proto = onnx.version_converter.convert_version(proto, 13)
    for node in proto.graph.node:
        if node.op_type == "Sum":  # which it would leave in float
            node.op_type = "Add"
    onnx.save(proto, path)
    quantization.quant_pre_process(path, path, skip_symbolic_shape=True)
    samples, unsigned = Calibration(proto.graph.input[0].name), quantization.QuantType.QUInt8
    quantization.quantize_static(path, path, samples, per_channel=True, activation_type=unsigned)


def compare(work, path, expected, tolerance) -> None:
    model = framework_core.onnx.load(path, "custom_cpu")
    feed = dict.fromkeys(model.inputs, IMAGES[:1])

    def ours():
        return model.run(feed)[model.outputs[0]].numpy()

    assert np.linalg.norm(ours() - expected) < tolerance * np.linalg.norm(expected)
    timings = race({"custom_cpu": ours, **runtimes(path, feed)}, calls=5, rounds=15)
    report(f"ResNet-50, one image, {work}", timings, time_at_most=1)


def main() -> None:
    models = support("models")
    proto = models.light_network("resnet50")
    name = proto.graph.input[0].name
    (expected,) = models.onnxruntime_outputs(proto, {name: IMAGES[:1]})
    with tempfile.TemporaryDirectory() as folder:
        plain, theirs, ours = (Path(folder, f"{number}.onnx") for number in range(3))
        onnx.save(proto, plain)
        quantize_with_onnxruntime(proto, theirs)
        quantize_onnx(plain, {name: IMAGES}, ours, signed_weights=True)
        compare("float32", plain, expected, 1e-5)
        compare("int8 from ONNX Runtime's quantiser", theirs, expected, 0.05)
        compare("int8 from ours", ours, expected, 0.05)


if __name__ == "__main__":
    with fc.fallback("error"):
        main()
