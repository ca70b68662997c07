"""MiniLM on custom_cpu, against the faster of ONNX Runtime and OpenVINO."""

import math

import numpy as np
from harness import race, report
from peers import minilm, runtimes, tokens

import framework_core as fc
import framework_core.onnx


def main() -> None:
    model = framework_core.onnx.load(minilm(), "custom_cpu")
    for shape in ((1, 16), (1, 128), (8, 128)):
        feed = tokens(*shape)
        peers = runtimes(minilm(), feed)

        def ours(feed=feed):
            return model.run(feed)["last_hidden_state"].numpy()

        for theirs in peers.values():
            np.testing.assert_allclose(ours(), theirs(), rtol=0, atol=1e-4)
        timings = race({"custom_cpu": ours, **peers}, calls=max(3, 1024 // math.prod(shape)))
        report(f"MiniLM {shape[0]}x{shape[1]}", timings, time_at_most=0.9)


if __name__ == "__main__":
    with fc.fallback("error"):
        main()
