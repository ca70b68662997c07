"""MiniLM on custom_cpu, against ONNX Runtime with the same number of threads."""

import numpy as np
from harness import race, report
from peers import minilm, session, tokens

import framework_core as fc
import framework_core.onnx


def main() -> None:
    model, peer = framework_core.onnx.load(minilm(), "custom_cpu"), session(minilm())
    for shape in ((1, 16), (1, 128), (8, 128)):
        feed = tokens(*shape)

        def ours(feed=feed):
            return model.run(feed)["last_hidden_state"].numpy()

        def theirs(feed=feed):
            return peer.run(None, feed)[0]

        np.testing.assert_allclose(ours(), theirs(), rtol=0, atol=1e-4)
        calls = max(3, 1024 // (shape[0] * shape[1]))
        timings = race({"custom_cpu": ours, "ONNX Runtime": theirs}, calls=calls)
        report(f"MiniLM {shape[0]}x{shape[1]}", timings, time_at_most=0.95)


if __name__ == "__main__":
    with fc.fallback("error"):
        main()
