"""Measures the suite on a set of planted bugs: which `--quick` catches, the full run, or neither.

`bugs.json` lists each bug's `name`, `plugin` (a file beside it), `kind` and `ops`. The variable BUG
names the bug that is active, and without it the plugin is sound. To save time, a run has only the
cases of the bug's ops and areas, and ends at the first failure that the sound plugin does not have.
"""

import argparse
import json
import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from threading import Lock
from unittest import mock

from device_sdk.conformance import cases
from device_sdk.conformance.harness.process import Worker, WorkerDied
from device_sdk.conformance.runner import Task

AREAS = {"kernel": (), "compiler": ("graph",)}  # for any other kind, those of the runtime
_starting = Lock()


class Session:
    """A worker with one bug, or none."""

    def __init__(self, plugin, bug, seed, timeout):
        settings = {"target": str(plugin), "options": {}, "config": "", "replay": "", "seed": seed}
        settings |= {"timeout": timeout, "describe": True, "lists_ops": True}
        with _starting, mock.patch.dict(os.environ, BUG=bug):
            if not bug:
                del os.environ["BUG"]
            self._worker = Worker.start(settings, timeout)
        self.custom = self._worker.receive()["plugin"]["custom_ops"]
        self.own_ops = self._worker.receive()["own_ops"]
        self.close = self._worker.close

    def failure(self, case, carried=""):
        """Its message, or nothing."""
        self.carry = ""
        try:
            self._worker.send([Task(case, carried=carried)])
            result = self._worker.receive(cases.timeout_factor(case))["result"]
        except WorkerDied as death:
            return str(death)
        self.carry = result["carry"]
        return result["message"] if result["status"] == "failed" else ""


def verdict(folder, bug, arguments):
    """The run that catches the bug, the case, and its message."""

    def session(name):
        return Session(folder / bug["plugin"], name, arguments.seed, arguments.timeout)

    def outcome(own, name, case):
        failure = own.failure(case)
        if own.carry and not failure:  # it goes on in a second process
            with closing(session(name)) as later:
                return later.failure(case, own.carry)
        return failure

    faulty, done = session(bug["name"]), set()
    try:
        known = {*faulty.own_ops, *faulty.custom, *cases.AREAS}
        groups = [*AREAS.get(bug["kind"], cases.CORE_AREAS), *(x for x in bug["ops"] if x in known)]
        for mode in ("quick", "full")[: 2 - arguments.quick]:
            depth = {"quick": mode == "quick", "own_ops": faulty.own_ops}
            ids = [x for group in groups for x in cases.select([group], faulty.custom, **depth)]
            if arguments.whole or not groups:
                ids += cases.select((), faulty.custom, **depth)
            for case in dict.fromkeys(ids):
                if case in done or cases.is_across_ranks(case):
                    continue
                done.add(case)
                if message := outcome(faulty, bug["name"], case):
                    with closing(session("")) as sound:
                        if not outcome(sound, "", case):
                            return mode, case, message
                    print(f"The sound {bug['plugin']} fails {case}: {message}", flush=True)
                    faulty.close()
                    faulty = session(bug["name"])
        return "missed", "", ""
    finally:
        faulty.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bugs", type=Path, help="the set's bugs.json")
    parser.add_argument("names", nargs="*", help="only these bugs, or those of these kinds")
    parser.add_argument("--whole", action="store_true", help="go on with all the other cases")
    parser.add_argument("--quick", action="store_true", help="leave out the full run")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--timeout", type=float, default=120)
    arguments = parser.parse_args()
    bugs = json.loads(arguments.bugs.read_text())
    bugs = [x for x in bugs if not arguments.names or {x["name"], x["kind"]} & {*arguments.names}]

    def measure(bug):
        mode, case, message = verdict(arguments.bugs.resolve().parent, bug, arguments)
        print(f"{bug['name']:36} {bug['kind']:9} {mode:7} {case:36} {message[:70]!r}", flush=True)
        return mode

    with ThreadPoolExecutor(arguments.jobs) as threads:
        tally = Counter(threads.map(measure, bugs))
    quick, full = tally["quick"], tally["quick"] + tally["full"]
    print(f"Of {len(bugs)} bugs, --quick catches {quick} and the full run {full}.")


if __name__ == "__main__":
    main()
