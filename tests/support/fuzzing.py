"""Runs seeded cases in another process, under a cap on time and memory.

    def read_damaged(rng, folder):  # at the top level of its file
        (folder / "file").write_bytes(fuzzing.damaged(SOUND, rng))
        read(folder / "file")

    counts = fuzzing.fuzz(read_damaged, range(300))

A case may return, or raise a `device_sdk.Error` that has a message. Any other exception, a crash,
a hang and running out of memory are findings. To repeat one in a debugger, call the target with
`random.Random(seed)`.
"""

import collections
import faulthandler
import inspect
import json
import random
import resource
import runpy
import signal
import sys
import tempfile
import traceback
from pathlib import Path

from device_sdk import Error
from support import ROOT, python

#: Integers at which sizes, offsets and counts go wrong.
EDGES = (0, 1, -1, 2, -2, 3, 7, 64, 65, 127, 128, 255, 256, -129, 2**15, 2**16, 10**6)
EDGES += (2**31 - 1, 2**31, -(2**31), 2**32, 2**40, 2**62, 2**63 - 1, -(2**63))
_IDLE = 30  # a case may take so many times its CPU time by the clock, on a busy machine
_TIMERS = {signal.SIGPROF: "ran out of time", signal.SIGALRM: "hung"}


def damaged(data, rng):
    """A copy with one to four faults, of the kinds that disks, transfers and bad writers make."""
    data = bytearray(data)
    for _ in range(rng.choice((1, 1, 1, 2, 4))):
        at, other = (rng.randrange(len(data) or 1) for _ in range(2))
        span, width = rng.choice((1, 2, 4, 8, 64)), rng.choice((1, 2, 4, 8))
        match rng.choice(("bit", "bit", "byte", "byte", "number", "drop", "add", "copy", "cut")):
            case "bit":
                data[at : at + 1] = bytes(x ^ 1 << rng.randrange(8) for x in data[at : at + 1])
            case "byte":
                data[at : at + 1] = rng.randbytes(1)
            case "number":
                data[at : at + width] = (rng.choice(EDGES) % 256**width).to_bytes(width, "little")
            case "drop":
                del data[at : at + span]
            case "add":
                data[at:at] = rng.randbytes(span)
            case "copy":
                data[at : at + span] = data[other : other + span]
            case "cut":
                del data[at:]
    return bytes(data)


def attempt(target, seeds, *, seconds=5, memory=2**30, env=None):
    """Calls `target(rng, folder)` for each seed, with a new folder. Returns a count of the outcomes
    and the findings by seed. An outcome is an error's type, the string returned, or "result".

    `seconds` is each case's CPU time. `memory` is in bytes, beyond what the imports took.
    """
    counts, findings, left = collections.Counter(), {}, list(seeds)
    while left:
        with tempfile.TemporaryDirectory() as folder:
            job = [inspect.getfile(target), target.__name__, left, seconds, memory, folder]
            source = "import sys; sys.path.insert(0, sys.argv[1]); import support.fuzzing as f"
            done = python(
                f"{source}; f._work()",
                ROOT / "tests",
                input=json.dumps(job),
                env=env,
                status=None,
                timeout=None,
                errors="replace",
            )
            log = Path(folder, "log")
            assert log.exists(), done.stderr
            records = [json.loads(line) for line in log.read_text().splitlines()]
        for seed, (outcome, finding) in zip(left, records, strict=False):
            counts[outcome] += 1
            if finding:
                findings[seed] = finding
        if done.returncode or len(records) < len(left):
            what = _TIMERS.get(-done.returncode, f"crashed with status {done.returncode}")
            findings[left[min(len(records), len(left) - 1)]] = f"{what}\n{done.stderr[-6000:]}"
        left = left[len(records) + 1 :]
    return counts, findings


def fuzz(target, seeds, **limits):
    """As `attempt`, but fails on any finding. Returns the counts: check that they are varied."""
    counts, findings = attempt(target, seeds, **limits)
    shown = "\n".join(f"seed {seed}: {text}" for seed, text in list(findings.items())[:5])
    assert not findings, f"{target.__name__} fails on the seeds {list(findings)}\n{shown}"
    return counts


def _outcome(target, seed, folder):
    try:
        result = target(random.Random(seed), folder)
    except Exception as error:
        clear = isinstance(error, Error) and str(error) and not isinstance(error, MemoryError)
        return type(error).__name__, None if clear else traceback.format_exc()[-6000:]
    return result if isinstance(result, str) else "result", None


def _work():
    """The timers' signals end the process, so they also stop a loop in C."""
    file, name, seeds, seconds, memory, folder = json.load(sys.stdin)
    sys.path.append(str(Path(file).parent))
    target = runpy.run_path(file)[name]
    faulthandler.enable()
    for number in _TIMERS:
        faulthandler.register(number, chain=True)
    taken = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_DATA, (taken + memory, taken + memory))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with Path(folder, "log").open("w") as log:
        for seed in seeds:
            signal.setitimer(signal.ITIMER_PROF, seconds)
            signal.setitimer(signal.ITIMER_REAL, seconds * _IDLE)
            with tempfile.TemporaryDirectory(dir=folder) as own:
                print(json.dumps(_outcome(target, seed, Path(own))), file=log, flush=True)
