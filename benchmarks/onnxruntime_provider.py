"""MiniLM on custom_cpu through ONNX Runtime's provider interface, against our own `Model.run`."""

import math

import numpy as np
from harness import race, report
from peers import minilm, tokens

import framework_core as fc
import framework_core.onnx
from framework_core.bridges import onnxruntime as bridge


def main() -> None:
    model = framework_core.onnx.load(minilm(), "custom_cpu")
    session = bridge.session(minilm(), "custom_cpu")
    for shape in ((1, 16), (1, 128), (8, 128)):
        feed = tokens(*shape)
        contenders = {
            "the provider": lambda feed=feed: session.run(None, feed)[0],
            "Model.run": lambda feed=feed: model.run(feed)["last_hidden_state"].numpy(),
        }
        np.testing.assert_allclose(*(run() for run in contenders.values()), rtol=0, atol=1e-4)
        timings = race(contenders, calls=max(2, 512 // math.prod(shape)), rounds=21)
        report(f"MiniLM {shape[0]}x{shape[1]}", timings, time_at_most=1.05)


if __name__ == "__main__":
    with fc.fallback("error"):
        main()
