"""Runs every benchmark, or those named, each in a process of its own."""

import subprocess
import sys
from pathlib import Path

NAMES = (
    "eager",
    "matmul",
    "convolution",
    "graphs",
    "minilm",
    "int8",
    "resnet",
    "decoding",
    "lengths",
    "starting",
    "scaling",
    "opencl",
    "collectives",
    "training",
    "profiling",
    "paddle_bridge",
    "torch_bridge",
)

if __name__ == "__main__":
    for name in sys.argv[1:] or NAMES:
        if name not in NAMES:
            sys.exit(f"There is no benchmark {name!r}. Choose from {', '.join(NAMES)}.")
        subprocess.run([sys.executable, Path(__file__).with_name(f"{name}.py")], check=True)
