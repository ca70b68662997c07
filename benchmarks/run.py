"""Runs every benchmark, or those named, each in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import device_sdk

NAMES = (
    "eager",
    "matmul",
    "convolution",
    "graphs",
    "minilm",
    "int8",
    "resnet",
    "decoding",
    "language_models",
    "lengths",
    "onnx_compiler",
    "onnxruntime_provider",
    "starting",
    "scaling",
    "opencl",
    "collectives",
    "training",
    "attention",
    "profiling",
    "paddle_bridge",
    "tuner",
    "torch_bridge",
    "torch_distributed",
    "torch_compile",
    "torch_training",
)

#: Where these are set, they hold NumPy's BLAS back.
HANDICAPS = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")

if __name__ == "__main__":
    for variable in HANDICAPS:
        os.environ.pop(variable, None)
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    print(f"custom_cpu is {device_sdk.get_device('custom_cpu').info.name}", flush=True)
    for name in sys.argv[1:] or NAMES:
        if name not in NAMES:
            sys.exit(f"There is no benchmark {name!r}. Choose from {', '.join(NAMES)}.")
        subprocess.run([sys.executable, Path(__file__).with_name(f"{name}.py")], check=True)
