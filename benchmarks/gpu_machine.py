"""Builds, certifies and benchmarks opencl_gpu on a GPU machine that has no network.

`wheels` runs where there is a network, and fetches what the build needs. `step` runs on the GPU
machine, with the Python that has its PyTorch. It does the next jobs, ends within 8 minutes, and
rewrites the report. It exits with 3 while jobs remain, and then with 0 if none failed, or else 1.
"""

import argparse
import contextlib
import hashlib
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SOURCES = ("CMakeLists.txt", "pyproject.toml", "device_sdk", "framework_core", "plugins")
BUILD_TOOLS = ("scikit-build-core>=0.10", "cmake", "ninja")
BENCHMARKS = ("matmul", "minilm", "resnet", "tuned_matmul")
STEP_SECONDS = 450
OPS_IN_A_JOB = 8
UNFINISHED = 3
GROUPS = """
from device_sdk.conformance.cases import AREAS
from device_sdk.ops import CATALOGUE
print(*AREAS); print(*CATALOGUE)
"""
DEVICE = """
import device_sdk
try:
    device = device_sdk.get_device("opencl_gpu")
except device_sdk.Error as error:
    raise SystemExit(error)
print(f"{device} is {device.info.name}, a {device.info.type}, driver {device.info.driver_version}")
"""


class SetUpError(Exception):
    """Without this, no job can run."""


def fetch_wheels(folder, python):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needs = [*BUILD_TOOLS, *project["dependencies"], *project["optional-dependencies"]["onnx"]]
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 29))]
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--dest", folder]
    command += ["--only-binary=:all:", f"--python-version={python}"]
    return subprocess.run(
        [*command, *(f"--platform={tag}_x86_64" for tag in tags), *needs]
    ).returncode


def source_digest():
    digest = hashlib.sha256()
    for name in SOURCES:
        for path in (ROOT / name, *sorted((ROOT / name).rglob("*"))):
            if path.is_file() and "__pycache__" not in path.parts:
                digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


class Machine:
    """An environment that adds the SDK to this Python's packages, and the time left to use it."""

    def __init__(self, folder, kind, seconds):
        self.folder, self.deadline = folder, time.monotonic() + seconds
        path = [folder / "bin", Path(sys.executable).parent, *os.get_exec_path()]
        self.variables = os.environ | {
            "PATH": os.pathsep.join(map(str, path)),
            "DEVICE_SDK_CACHE_DIR": str(folder / "cache"),
            "DEVICE_SDK_FALLBACK": "error",
            "DEVICE_SDK_OPTIONS": f"opencl_gpu.device={kind}",
        }

    @property
    def seconds_left(self):
        return self.deadline - time.monotonic()

    def python(self, *arguments):
        """The exit status, which is None if the step's time ran out, and the output."""
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            process = subprocess.Popen(
                [self.folder / "bin" / "python", *arguments],
                cwd=self.folder,
                env=self.variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            try:
                status = process.wait(max(self.seconds_left, 0))
            except subprocess.TimeoutExpired:
                status = None
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            log.seek(0)
            return status, log.read().strip()

    def require(self, *arguments):
        status, output = self.python(*arguments)
        if status is None:
            raise TimeoutError
        if status:
            raise SetUpError(output)
        return output

    def build(self, wheels):
        if (self.folder / "built").exists():
            return
        print("Building", flush=True)
        venv.create(self.folder, symlinks=True)
        # This Python may be in a virtual environment, whose packages a new one cannot inherit.
        (site,) = self.folder.glob("lib/python*/site-packages")
        (site / "machine.pth").write_text("\n".join(sys.path[1:]))
        install = ("-m", "pip", "install", "--quiet", "--no-index", "--find-links", wheels)
        self.require(*install, *BUILD_TOOLS)
        objects = f"--config-settings=build-dir={self.folder / 'objects'}"
        self.require(*install, "--no-build-isolation", objects, f"{ROOT}[onnx]")
        (self.folder / "built").touch()

    def jobs(self):
        """Each is a benchmark, or a part of the full check: areas or ops, with commas between."""
        areas, ops = map(str.split, self.require("-c", GROUPS).splitlines()[-2:])
        parts = (",".join(ops[at : at + OPS_IN_A_JOB]) for at in range(0, len(ops), OPS_IN_A_JOB))
        return [*BENCHMARKS, *(f"check {part}" for part in (*areas, *parts))]

    def run(self, job, device):
        if job in BENCHMARKS:
            status, output = self.python(ROOT / "benchmarks" / "beside_cuda.py", job)
            return {"status": status, "output": output}
        file, groups = self.folder / "check.json", job.removeprefix("check ")
        file.unlink(missing_ok=True)
        check = ("-m", "device_sdk", "check", device, "--ops", groups, "--json", file)
        status, output = self.python(*check)
        report = json.loads(file.read_text()) if file.exists() else {}
        counts = {key: report[key] for key in ("passed", "failed", "unsupported") if report}
        return {"status": status, "output": output if status != 0 else "", **counts}


def advance(machine, state, device, seconds, save):
    """Runs jobs until the time is up. The one that it cuts short starts the next step."""
    pending, is_first = state["pending"], machine.seconds_left > seconds / 2
    while pending:
        job, start = pending[0], time.monotonic()
        print(job, flush=True)
        result = machine.run(job, device.split()[0])
        if result["status"] is None and not is_first:
            return
        if result["status"] is None and "," in job:
            pending[:1] = [f"check {op}" for op in job.removeprefix("check ").split(",")]
        else:
            took = round(time.monotonic() - start)
            state["results"][pending.pop(0)] = result | {"seconds": took, "device": device}
        is_first = False
        save()


def outcome(result):
    return {0: "passed", None: "**did not fit in a step**"}.get(result["status"], "**failed**")


def report_of(state):
    results, pending = state["results"], state["pending"]
    checks = [result for job, result in results.items() if job not in BENCHMARKS]
    total = {key: sum(x.get(key, 0) for x in checks) for key in ("passed", "failed", "unsupported")}
    if any(result["status"] != 0 for result in checks):
        verdict = "**not clean**"
    elif pending is None or set(pending) - set(BENCHMARKS):
        verdict = "unfinished"
    else:
        verdict = "clean"
    lines = ["# opencl_gpu on one machine", ""]
    if state["run"]["kind"] != "gpu":
        lines += ["**This is a rehearsal on a CPU. It says nothing about any GPU.**", ""]
    lines += [f"- Source {state['run']['source']}, Python {platform.python_version()}."]
    lines += [f"- {name}." for name in dict.fromkeys(x["device"] for x in results.values())]
    lines += [f"- The full check is {verdict}: {', '.join(f'{n} {k}' for k, n in total.items())}."]
    lines += [f"- Jobs that have yet to run: {'all' if pending is None else len(pending)}.", ""]
    if state["problem"]:
        lines += ["## The set-up failed", "", *indented(state["problem"]), ""]
    lines += ["| Job | Outcome | Seconds |", "|---|---|---|"]
    lines += [f"| {job} | {outcome(x)} | {x['seconds']} |" for job, x in results.items()]
    for job, result in results.items():
        if result["output"]:
            lines += ["", f"## {job}", "", *indented(result["output"])]
    return "\n".join(lines) + "\n"


def indented(output):
    return [f"    {line}" for line in output.splitlines()]


def step(wheels, folder, kind, seconds):
    run, file = {"source": source_digest(), "kind": kind}, folder / "state.json"
    state = {"run": run, "pending": None, "results": {}}
    if file.exists():
        state = json.loads(file.read_text())
    if state["run"] != run and state["results"]:
        sys.exit(f"{folder} has the results of other source code or another kind of device.")
    state |= {"run": run, "problem": ""}
    folder.mkdir(parents=True, exist_ok=True)

    def save():
        file.with_suffix(".new").write_text(json.dumps(state, indent=1))
        file.with_suffix(".new").replace(file)
        (folder / "report.md").write_text(report_of(state))

    name = f"gpu-{sys.implementation.cache_tag}-{run['source']}"
    machine = Machine(ROOT / "build" / name, kind, seconds)
    try:
        machine.build(wheels)
        device = machine.require("-c", DEVICE).splitlines()[-1]
        if not state["results"]:
            state["pending"] = state["pending"] or machine.jobs()
        advance(machine, state, device, seconds, save)
    except SetUpError as error:
        state["problem"] = str(error) or "It gave no output."
    except TimeoutError:
        print("The set-up goes on in the next step.")
    save()
    print(f"{state['problem']}\nThe report is {folder / 'report.md'}".strip())
    if not state["problem"] and state["pending"] != []:
        print("Jobs remain: run this again.")
        return UNFINISHED
    return int(bool(state["problem"]) or any(x["status"] != 0 for x in state["results"].values()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("action", choices=["wheels", "step"])
    add("--wheels", type=Path, default=ROOT / "build/wheels", help="default: build/wheels")
    add("--python", default="3.12", help="the version that the wheels are for; default: 3.12")
    add("--results", type=Path, default=ROOT / "build/gpu", help="default: build/gpu")
    add("--seconds", type=int, default=STEP_SECONDS, help="of a step; default: %(default)s")
    add("--rehearse", action="store_true", help="use OpenCL and PyTorch on the CPU")
    options = parser.parse_args()
    if options.seconds < 1:
        parser.error("--seconds must be at least 1")
    if options.action == "wheels":
        return fetch_wheels(options.wheels, options.python)
    kind = "cpu" if options.rehearse else "gpu"
    return step(options.wheels.resolve(), options.results, kind, options.seconds)


if __name__ == "__main__":
    sys.exit(main())
