"""The tuner's choice against the best of an exhaustive run, on a small transformer under Paddle.

A cap on custom_cpu's memory rules some layouts out. The choice is scored by its time in the
exhaustive run, which measures every layout afresh. Arguments go to the tuner, as in `--tensor 1`.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from harness import Timing, report

EXAMPLE = Path(__file__).parents[1] / "examples" / "train_paddle_parallel.py"
LIMIT = 36 << 20
SPACE = f"--devices 2 --batch 16 --micro-batch 2,4,8 --memory-limit {LIMIT} --timeout 120"
LAUNCH = (
    "-m paddle.distributed.launch --host 127.0.0.1 --nproc_per_node {devices} --log_dir {folder}"
)
MODEL = "--steps 8 --layers 4 --width 128 --length 96 --batch {batch} --tensor {tensor} "
MODEL += "--pipeline {pipeline} --micro-batch {micro_batch} --recompute {recompute}"
FIELDS = ("data", "tensor", "pipeline", "micro_batch", "recompute")


def tune(*options: str) -> tuple[tuple[int, ...], dict[tuple[int, ...], Any]]:
    """The best layout, and the trial of each that was run."""
    variables = {"DEVICE_SDK_OPTIONS": f"custom_cpu.memory_limit={LIMIT}", "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder:
        tuner = [sys.executable, "-m", "device_sdk", "tune", "--output-dir", folder, *SPACE.split()]
        command = [sys.executable, *LAUNCH.split(), str(EXAMPLE), *MODEL.split()]
        subprocess.run([*tuner, *options, *command], env=os.environ | variables, check=True)
        record = json.loads(Path(folder, "trials.json").read_text())
    trials = {tuple(x[name] for name in FIELDS): x for x in record["trials"]}
    return tuple(record["best"][name] for name in FIELDS), trials


if __name__ == "__main__":
    subprocess.run(
        [sys.executable, "-m", "device_sdk", "build-bridge", "paddle", "--cache-only"], check=True
    )
    choice, tried = tune(*sys.argv[1:])
    best, every = tune("--exhaustive", *sys.argv[1:])
    ruled_out = sum(x["status"] == "out of memory" for x in every.values())
    if not ruled_out:
        sys.exit("The cap has ruled out no layout.")
    print(f"The tuner ran {len(tried)} of {len(every)} layouts. The cap rules out {ruled_out}.")
    times = {"choice": every[choice]["metric"], "best": every[best]["metric"]}
    report("a training step", {name: Timing([x]) for name, x in times.items()}, time_at_most=1.1)
