"""MiniLM on custom_cpu, against ONNX Runtime with the same number of threads."""

import numpy as np
import onnxruntime
from harness import THREADS, race, report
from huggingface_hub import hf_hub_download

import framework_core as fc
import framework_core.onnx


def main() -> None:
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(path, options)
    model = framework_core.onnx.load(path, device="custom_cpu")
    for shape in ((1, 16), (1, 128), (8, 128)):
        ids = np.random.default_rng(0).integers(1000, 20000, shape)
        feed = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}

        def ours(feed=feed):
            return model.run(feed)["last_hidden_state"].numpy()

        def theirs(feed=feed):
            return session.run(None, feed)[0]

        np.testing.assert_allclose(ours(), theirs(), rtol=0, atol=1e-4)
        timings = race({"custom_cpu": ours, "ONNX Runtime": theirs}, calls=3)
        report(f"MiniLM {shape[0]}x{shape[1]}", timings, time_at_most=1.25)


if __name__ == "__main__":
    with fc.fallback("error"):
        main()
