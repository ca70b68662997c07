"""The public int8 MiniLM on custom_cpu, against the faster peer and against our own float32."""

import numpy as np
from harness import race, report
from peers import minilm, runtimes, tokens

import framework_core as fc
import framework_core.onnx


def cosines(a, b):
    """Between the sentence embeddings of two results."""
    a, b = a.mean(axis=1), b.mean(axis=1)
    return (a * b).sum(axis=1) / (np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1))


def main() -> None:
    path = minilm("model_quantized")
    int8, float32 = (framework_core.onnx.load(each, "custom_cpu") for each in (path, minilm()))
    for shape in ((1, 16), (1, 128), (8, 128)):
        feed = tokens(*shape)
        peers = runtimes(path, feed)
        theirs = peers["ONNX Runtime"]

        def ours(feed=feed, model=int8):
            return model.run(feed)["last_hidden_state"].numpy()

        def unquantized(feed=feed):
            return ours(feed, float32)

        # A last bit can move a value to the next level, so two right results are only close.
        assert cosines(ours(), theirs()).min() > 0.99
        gaps = cosines(theirs(), unquantized()) - cosines(ours(), unquantized())
        assert gaps.mean() < 0.005
        contenders = {"custom_cpu": ours, **peers, "our float32": unquantized}
        timings = race(contenders, calls=max(3, 1024 // (shape[0] * shape[1])))
        for others, target in ((peers, 0.9), (["our float32"], 1)):
            chosen = {name: timings[name] for name in ("custom_cpu", *others)}
            report(f"int8 MiniLM {shape[0]}x{shape[1]}", chosen, time_at_most=target)


if __name__ == "__main__":
    with fc.fallback("error"):
        main()
