"""A composite op takes one entry in the catalogue, new_op/sitecustomize.py, and nothing else."""

import json
import os
import sys
from pathlib import Path

import pytest
from support import ROOT, device_sdk, run
from support.mpi import mpiexec

HERE = Path(__file__).with_name("new_op")
ENVIRONMENT = {"PYTHONPATH": f"{HERE}{os.pathsep}{ROOT / 'tests'}"}


@pytest.mark.parametrize("way", ["eagerly", "differentiated", "captured"])
def test_it_runs(way):
    run(sys.executable, HERE / "use.py", way, env=ENVIRONMENT)


def test_it_shards_over_two_ranks():
    mpiexec(2, HERE / "use.py", "sharded", env=ENVIRONMENT)


def checked(target, tmp_path, status=0, **variables):
    """The report's cell for float32."""
    report = tmp_path / "report.json"
    options = ("--ops", "unit_rows", "--quick", "--jobs", "1", "--json", report)
    device_sdk("check", target, *options, env=ENVIRONMENT | variables, status=status, cwd=tmp_path)
    return json.loads(report.read_text())["ops"]["unit_rows"]["float32"]


@pytest.mark.parametrize(
    ("target", "state"), [(HERE / "plugin.py", "passed"), ("custom_cpu", "decomposed")]
)
def test_it_is_certified(target, state, tmp_path):
    cell = checked(target, tmp_path)
    assert cell["state"] == state, cell
    assert cell["passed"] >= 30


def test_a_wrong_kernel_for_it_is_caught(tmp_path):
    assert checked(HERE / "plugin.py", tmp_path, status=1, FORGET_EPSILON="1")["state"] == "failed"
