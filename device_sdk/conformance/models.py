"""`check --model`, as the runner sees it: record the model, run its cases, and save what fails."""

import dataclasses
import itertools
import json
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from device_sdk import files
from device_sdk.conformance import cases
from device_sdk.conformance.cases.model import AREA, PLAN_CASE, Part, Request, runner_of
from device_sdk.conformance.harness.result import Result
from device_sdk.errors import InvalidArgumentError, suggestion
from device_sdk.verify import replay_file

#: Runs batches of tasks in workers. A task is a case, and the text that it is given.
Run = Callable[[Iterable[Sequence[tuple[str, str]]]], dict[str, Result]]
_SAVED = 12  # failures, each of another op


class Model(NamedTuple):
    """What `check` is told of it. A shape is written as on the command line."""

    path: str
    shapes: Mapping[str, str]
    inputs: Mapping[str, str]

    @property
    def flags(self) -> list[str]:
        named = (("--shape", self.shapes), ("--input", self.inputs))
        pairs = ([flag, f"{name}={x}"] for flag, given in named for name, x in given.items())
        return ["--model", self.path, *itertools.chain(*pairs)]

    @classmethod
    def of(
        cls,
        path: str | os.PathLike[str],
        shapes: Mapping[str, str | Sequence[int]],
        inputs: Mapping[str, str | os.PathLike[str]],
    ) -> "Model":
        written = {k: x if isinstance(x, str) else "x".join(map(str, x)) for k, x in shapes.items()}
        return cls(os.fspath(path), written, {k: os.fspath(x) for k, x in inputs.items()})


def files_of(path: Path) -> Iterator[Path]:
    """The model's file, and those that hold its weights."""
    yield from runner_of(str(path)).files_of(files.expanded(path))


def _recorded(request: Request, run: Run) -> tuple[Result, dict[str, Part]]:
    """If the plugin fails while the model is planned, the calls are recorded without it."""
    first = result = run([[(PLAN_CASE, json.dumps(request))]])[PLAN_CASE]
    if not result.carry:
        again = f"{AREA}/plan_on_host"  # which is not skipped after a hang
        result = run([[(again, json.dumps(request._replace(on_host=True)))]]).popitem()[1]
    answer = json.loads(result.carry or "{}")
    if "error" in answer:
        raise InvalidArgumentError(answer["error"])
    parts = {case: Part(*fields) for case, fields in answer.get("cases", {}).items()}
    return dataclasses.replace(first, carry=""), parts


def _selected(parts: Mapping[str, Part], ops: Sequence[str], case: str | None) -> list[str]:
    names = list(dict.fromkeys(cases.cell_of(each)[1] for each in parts))
    wanted = [name.strip().lower().removeprefix("dsdk.") for name in ops]
    for name in set(wanted) - set(names):
        raise InvalidArgumentError(f"the model calls no {name!r}. {suggestion(name, names)}")
    if case == PLAN_CASE:
        return []
    if case and case not in parts:
        raise InvalidArgumentError(f"the model has no case {case!r}. {suggestion(case, parts)}")
    ids = [case] if case else [x for x in parts if cases.cell_of(x)[1] in (wanted or names)]
    return sorted(ids, key=lambda x: ((name := cases.cell_of(x)[1]) == "graph", names.index(name)))


def _to_save(parts: Mapping[str, Part], found: Mapping[str, Result]) -> list[str]:
    """The first failure of each op, and of a subgraph in which no op fails by itself."""
    failed = [case for case, result in found.items() if result.status == "failed"]
    ops = {name for case in failed if (name := cases.cell_of(case)[1]) != "graph"}
    first: dict[str, str] = {}
    for case in failed:
        if (name := cases.cell_of(case)[1]) != "graph" or ops.isdisjoint(parts[case].ops):
            first.setdefault(name, case)
    return list(first.values())[:_SAVED]


def _saved(case: str, part: Part, result: Result, folder: Path, run: Run) -> Result:
    """The failure with its replay file, which is shrunk unless the plugin crashed or hung."""
    survives, task = result.fault not in ("a crash", "a hang"), f"{AREA}/save_{case}"
    try:
        path = replay_file.claim_path(folder, cases.cell_of(case)[1])
    except OSError as error:
        details = [*result.details, f"It could not be saved: {error}"]
        return dataclasses.replace(result, details=details)
    again = run([[(task, json.dumps(part._replace(save_as=str(path), survives=survives)))]])[task]
    if not path.stat().st_size:
        path.unlink()
        return dataclasses.replace(result, details=[*result.details, f"Not saved: {again.message}"])
    is_shrunk = again.status == "failed" and again.fault not in ("a crash", "a hang")
    return dataclasses.replace(again if is_shrunk else result, case=case, replay=str(path))


def check(
    model: Model,
    run: Run,
    ids: list[str],
    *,
    ops: Sequence[str],
    case: str | None,
    quick: bool,
    replays: Path,
) -> dict[str, Result]:
    """The results. `ids` gets the cases as soon as they are known."""
    with tempfile.TemporaryDirectory(prefix="device-sdk-model-") as folder:
        planned, parts = _recorded(Request(*model, folder, quick), run)
        ids[:] = [PLAN_CASE, *(own := _selected(parts, ops, case))]
        found = run([(x, json.dumps(parts[x])) for x in batch] for batch in cases.batches(own))
        found = {each: found[each] for each in own}
        for each in _to_save(parts, found):
            found[each] = _saved(each, parts[each], found[each], replays, run)
    return {PLAN_CASE: planned, **found}
