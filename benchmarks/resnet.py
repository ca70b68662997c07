"""ONNX's light_resnet50, with seeded random weights, on custom_cpu against ONNX Runtime."""

import numpy as np
from harness import race, report
from peers import session, support

import framework_core as fc
import framework_core.onnx


def main() -> None:
    proto = support("models").light_network("resnet50")
    model, peer = framework_core.onnx.load(proto, "custom_cpu"), session(proto.SerializeToString())
    image = np.random.default_rng(1).standard_normal((1, 3, 224, 224), np.float32)
    feed = dict.fromkeys(model.inputs, image)

    def ours():
        return model.run(feed)[model.outputs[0]].numpy()

    def theirs():
        return peer.run(None, feed)[0]

    np.testing.assert_allclose(ours(), theirs(), rtol=0, atol=1e-4 * theirs().std())
    timings = race({"custom_cpu": ours, "ONNX Runtime": theirs}, calls=3)
    report("light_resnet50, one image", timings, time_at_most=1.2)


if __name__ == "__main__":
    with fc.fallback("error"):
        main()
