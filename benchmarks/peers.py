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
