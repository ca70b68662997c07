"""`device-sdk bench`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "memory_plugin.py"

SLOW_PLUGIN = f"""
import runpy, time
from device_sdk import OutOfMemoryError
from device_sdk.plugin import Executable, Kernel

RamPlugin = runpy.run_path({str(EXAMPLE)!r})["plugin"]

class Small(RamPlugin.device_class):
    def allocate(self, size):
        if size > 2**20:
            raise OutOfMemoryError("full")
        return bytearray(size)

def prepare(device, call):
    return Executable(lambda launch: time.sleep(0.01))

class plugin(RamPlugin):
    device_class = Small
    kernels = [Kernel("dsdk.add", prepare), Kernel("dsdk.matmul", prepare)]
"""


def bench(*arguments):
    command = [sys.executable, "-m", "device_sdk", "bench", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def results(tmp_path, *arguments):
    process = bench(*arguments, "--json", tmp_path / "bench.json")
    assert process.returncode == 0, process.stderr
    rows = json.loads((tmp_path / "bench.json").read_text())["results"]
    assert all(row["name"] in process.stdout for row in rows)
    return {row["name"]: row for row in rows}


def test_the_figures_follow_from_a_kernel_that_takes_ten_milliseconds(tmp_path):
    (tmp_path / "slow.py").write_text(SLOW_PLUGIN)
    rows = results(tmp_path, tmp_path / "slow.py")
    assert 10_000 <= rows["launch, queued"]["value"] < 30_000
    assert rows["add"]["operands"] == "float32[256,256]"  # the largest that fits
    assert 1 / 3 < rows["add"]["value"] / (3 * 4 * 256**2 / 0.01 / 1e9) <= 1
    assert 1 / 3 < rows["matmul"]["value"] / (2 * 256**3 / 0.01 / 1e9) <= 1
    assert rows["upload"]["value"] > 0
    assert (rows["exp"]["value"], rows["exp"]["note"]) == (None, "no kernel")
    assert rows["copy on the device"]["note"] == "not offered"


@pytest.mark.heavy
@pytest.mark.parametrize("target", ["custom_cpu", "opencl_gpu:0"])
def test_the_reference_plugins_have_every_figure(tmp_path, target):
    assert all(row["value"] > 0 for row in results(tmp_path, target).values())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["no_such"], "no plugin named"), (["--option", "speed=11"], "no option 'speed'")],
)
def test_wrong_usage_is_explained(arguments, message):
    process = bench(*arguments)
    assert process.returncode == 2
    assert message in process.stderr
