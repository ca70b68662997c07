"""The host and custom_cpu on emulated AArch64, where a char is unsigned and a vector is NEON."""

import json

import pytest
from support import SAMPLED, aarch64, run


@pytest.mark.heavy
@pytest.mark.timeout(3000)
def test_the_c_code_cross_compiles_and_passes_conformance_under_qemu(tmp_path):
    python, library = aarch64.install(tmp_path, "-O0" if SAMPLED else "-O3")
    assert run(python, "-c", "import platform; print(platform.machine())").stdout == "aarch64\n"
    ops = ["--ops", "integer_matmul", "--jobs", "1"] * SAMPLED
    report = tmp_path / "report.json"
    command = (
        "-P",
        "-m",
        "device_sdk",
        "check",
        library,
        "--quick",
        "--rounds=0",
        "--json",
        report,
        *ops,
    )
    run(python, *command, timeout=2800)
    counts = json.loads(report.read_text())
    assert counts["failed"] == 0
    assert counts["passed"] >= (10 if SAMPLED else 8000)
