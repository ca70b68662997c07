"""What several benchmarks set up. It imports each peer only when it is asked for."""

import importlib
import sys
from pathlib import Path

import numpy as np
from harness import THREADS

ROOT = Path(__file__).parents[1]


def support(name):
    """A module of the tests' support."""
    sys.path.append(str(ROOT / "tests"))
    return importlib.import_module(f"support.{name}")


def minilm(name="model"):
    from huggingface_hub import hf_hub_download

    return hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx")


def tokens(rows, length):
    ids = np.random.default_rng(0).integers(1000, 20000, (rows, length))
    return {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}


def session(model):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(model, options)


def runtimes(model, feed):
    """Functions that give a model's first output on ONNX Runtime and on OpenVINO.

    OpenVINO is told the shapes, with which it is faster.
    """
    import openvino

    core = openvino.Core()
    graph = core.read_model(model)
    graph.reshape({name: list(x.shape) for name, x in feed.items()})
    options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": THREADS}
    request = core.compile_model(graph, "CPU", options).create_infer_request()
    peer = session(model)
    return {
        "ONNX Runtime": lambda: peer.run(None, feed)[0],
        "OpenVINO": lambda: request.infer(feed, share_inputs=True)[0],
    }
