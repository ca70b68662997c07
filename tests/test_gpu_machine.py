"""How benchmarks/gpu_machine.py divides its work into steps, with a stand-in for the machine."""

import importlib.util
import sys
import time
from pathlib import Path

import pytest
from support import ROOT, run, sample

from device_sdk.conformance import cases

spec = importlib.util.spec_from_file_location("gpu_machine", ROOT / "benchmarks/gpu_machine.py")
script = importlib.util.module_from_spec(spec)
spec.loader.exec_module(script)


@pytest.fixture
def machine(tmp_path):
    (tmp_path / "bin").mkdir()
    (python := tmp_path / "bin" / "python").write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"')
    python.chmod(0o755)
    return script.Machine(tmp_path, "cpu", 300)


@pytest.fixture
def steps(monkeypatch, tmp_path):
    """Takes each job's seconds and exit status, and gives the steps' statuses and reports."""

    def steps(jobs, kind="gpu"):
        class Simulated:
            def __init__(self, folder, kind, seconds):
                self.seconds_left = seconds

            def build(self, wheels):
                pass

            def require(self, *arguments):
                return "A simulated card"

            def jobs(self):
                return list(jobs)

            def run(self, job, device):
                seconds, status = jobs.get(job, (1, 0))
                self.seconds_left -= seconds
                if self.seconds_left < 0:
                    return {"status": None, "output": ""}
                return {"status": status, "output": "", "passed": 10, "failed": status}

        monkeypatch.setattr(script, "Machine", Simulated)
        statuses, reports = [], []
        while statuses[-1:] in ([], [3]) and len(statuses) < 10:
            statuses.append(script.step(tmp_path, tmp_path, kind, 100))
            reports.append((tmp_path / "report.md").read_text())
        return statuses, reports

    return steps


def test_a_job_that_is_cut_short_starts_the_next_step(steps):
    statuses, reports = steps({"matmul": (60, 0), "check abi": (60, 0), "check add": (30, 0)})
    assert statuses == [3, 0]
    assert "check is unfinished: 0 passed" in reports[0]
    assert "check is clean: 20 passed, 0 failed" in reports[1]


def test_a_part_that_is_too_long_for_a_step_is_split(steps):
    statuses, reports = steps({"check add,exp": (200, 0)})
    assert statuses == [3, 0]
    assert "| check add | passed |" in reports[1]
    assert "| check exp | passed |" in reports[1]


@pytest.mark.parametrize("job", [(200, 0), (1, 1)])
def test_a_failure_or_a_hang_is_reported_and_the_rest_still_runs(steps, job):
    statuses, reports = steps({"check abi": job, "check add": (1, 0)})
    assert statuses[-1] == 1
    assert "**not clean**" in reports[-1]
    assert "| check add | passed |" in reports[-1]


def test_a_rehearsal_says_so_and_is_never_mixed_with_a_gpus_results(steps):
    assert "rehearsal on a CPU" in steps({"matmul": (1, 0)}, "cpu")[1][0]
    with pytest.raises(SystemExit, match="another kind of device"):
        steps({"matmul": (1, 0)})


def test_the_parts_add_up_to_the_full_check(machine):
    parts = [job[6:].split(",") for job in machine.jobs() if job.startswith("check ")]
    assert sorted(case for part in parts for case in cases.select(part)) == sorted(cases.select())


@pytest.mark.timeout(60)
def test_a_command_and_its_children_end_with_the_step(machine):
    shell = machine.folder / "bin" / "python"
    shell.write_text("#!/bin/sh\nsleep 600 & echo $!; wait")
    machine.deadline = time.monotonic() + 1
    status, child = machine.python()
    assert status is None
    while (stat := Path(f"/proc/{child}/cmdline")).exists() and stat.read_bytes():
        time.sleep(0.01)  # the test's own time-out fails it


@pytest.mark.heavy
@pytest.mark.parametrize("job", sample(["minilm", "resnet"], 1))
def test_a_model_matches_pytorch_and_is_timed(job):
    env = {"DEVICE_SDK_OPTIONS": "opencl_gpu.device=cpu", "DEVICE_SDK_FALLBACK": "error"}
    assert (
        "x the time" in run(sys.executable, ROOT / "benchmarks/beside_cuda.py", job, env=env).stdout
    )
