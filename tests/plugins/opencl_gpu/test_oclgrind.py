"""Every kernel under Oclgrind, which finds stray accesses, races and divergent barriers."""

import os
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest
from device_sdk_opencl_gpu import kernels

from device_sdk import dtypes
from plugins.opencl_gpu import int8_cases

pytestmark = pytest.mark.heavy

HERE = Path(__file__).parent
KERNEL_NAMES = {
    name
    for file in Path(kernels.__file__).parent.glob("*.cl")
    for name in re.findall(r"^KERNEL (\w+)", file.read_text(), re.MULTILINE)
} | {"low_matmul"}  # which low_tiles.cl names
#: These share out long axes and small products, which the cpu variant has no need to.
GPU_ONLY = {
    "low_matmul",
    "add_products",
    "join_shares",
    "list_entries",
    "merge_entries",
    "total_blocks",
    "add_segments",
}
SMALL_DEVICE = ("--max-wgsize", "24", "--local-mem-size", "2048")

CHOSEN = [
    ("gpu", "auto", "float32", ()),
    ("cpu", "64", "float16", ()),
    ("gpu", "64", "float64", SMALL_DEVICE),
    ("cpu", "auto", "float64", SMALL_DEVICE),
]
OTHERS = [(variant, "auto", dtype.name, ()) for variant in ("gpu", "cpu") for dtype in dtypes.REAL]
OTHERS = [run for run in OTHERS if run not in CHOSEN]
INT8 = [
    ("gpu", "64", SMALL_DEVICE),
    ("gpu", "auto", ()),
    ("cpu", "64", ()),
    ("cpu", "auto", SMALL_DEVICE),
]
if os.environ.get("TEST_SAMPLE") == "1":
    CHOSEN, OTHERS = CHOSEN[2:3], random.Random(0).sample(OTHERS, 1)
    INT8 = INT8[:1]


def simulate(folder, flags, *arguments):
    """Returns the program's output and Oclgrind's log. Oclgrind exits with 0 whatever it finds."""
    log = folder / "oclgrind.log"
    environment = os.environ | {
        "DEVICE_SDK_CACHE_DIR": str(folder),
        "PYTHONPATH": str(HERE.parents[1]),
        # Oclgrind misreads some optimised vector code, and what inlining leaves behind.
        "OCLGRIND_BUILD_OPTIONS": "-cl-opt-disable -Dalways_inline=noinline",
    }
    command = ["oclgrind", "--data-races", "--log", log, *flags, sys.executable, "-P", *arguments]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr + log.read_text()
    return process.stdout, log.read_text()


@pytest.mark.parametrize(("variant", "index_bits", "dtype", "flags"), CHOSEN + OTHERS)
def test_the_kernels_are_right_and_leave_the_log_empty(tmp_path, variant, index_bits, dtype, flags):
    output, log = simulate(tmp_path, flags, HERE / "cases.py", variant, index_bits, dtype)
    assert log == ""
    device, launched = output.splitlines()
    assert "Oclgrind" in device
    if dtype.startswith("float"):
        unused = int8_cases.KERNELS | (GPU_ONLY if variant == "cpu" else {"matvec_wide"})
        assert set(launched.split()) == KERNEL_NAMES - unused


@pytest.mark.parametrize(("variant", "index_bits", "flags"), INT8)
def test_the_8_bit_kernels_are_right_and_leave_the_log_empty(tmp_path, variant, index_bits, flags):
    output, log = simulate(tmp_path, flags, HERE / "int8_cases.py", variant, index_bits)
    assert log == ""
    device, launched = output.splitlines()
    assert "Oclgrind" in device
    assert set(launched.split()) >= int8_cases.KERNELS


def test_a_race_does_reach_the_log(tmp_path):
    script = f"""
import pyopencl as cl
from plugins.opencl_gpu.driver import Driver
driver = Driver()
source = {(HERE / "racy.cl").read_text()!r}
program = cl.Program(driver.device.context, source).build(cache_dir=False)
program.racy(driver.stream.queue, (2,), None, driver.device.allocate(4)).wait()
"""
    assert "data race" in simulate(tmp_path, (), "-c", script)[1]
