"""Runs cases in worker processes, so that a crash or a hang fails one case and no more."""

import os
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from device_sdk import errors
from device_sdk.conformance import cases, models
from device_sdk.conformance import config as configuration
from device_sdk.conformance.cases.rounds import MOST_ROUNDS
from device_sdk.conformance.cases.variants import VARIANTS
from device_sdk.conformance.harness.process import Worker, WorkerDied
from device_sdk.conformance.harness.result import Result
from device_sdk.conformance.harness.waivers import LEVELS, Config
from device_sdk.conformance.report.model import Invocation, Report

# Each crash costs a new process and each hang a time-out, so there is a limit to how many are
# sat through: for one op and dtype, and for the run. A hang counts as several crashes.
_CELL_LIMIT, _RUN_LIMIT, _HANG = 3, 100, 3
_TABLE_CASES = ("abi/kernel_table", "custom/table")
_LOADING = 30  # seconds that a plugin may take to load, however short a case's time-out
_MAX_TIMEOUT = 86400
_SHRUNK = 12  # failures, each of another op


class Task(NamedTuple):
    case: str
    shrink: bool = False
    carried: str = ""  # what the case goes on with


class _Pool:
    """Threads that each drive one worker, and replace it when it dies."""

    def __init__(
        self, settings: Mapping[str, Any], timeout: float, progress: Callable[[Result], None]
    ) -> None:
        self._settings, self._timeout, self._progress = settings, timeout, progress
        self._lock = threading.Lock()
        self._live: set[Worker] = set()
        self._stopping = False
        self._queue: deque[list[Task]] = deque()
        self._incidents: Counter[tuple[str, str]] = Counter()
        self._results: dict[str, Result] = {}
        self.exits: list[Result] = []

    def run(self, batches: Iterable[list[Task]], jobs: int) -> dict[str, Result]:
        self._queue, self._results = deque(batches), {}
        count = max(min(jobs, len(self._queue)), 1)
        with ThreadPoolExecutor(count) as threads:
            try:
                for future in [threads.submit(self._drive) for _ in range(count)]:
                    future.result()
            finally:
                with self._lock:
                    self._stopping = bool(self._live or self._queue)
                    for worker in self._live:
                        worker.interrupt()
        return self._results

    def _record(self, result: Result) -> None:
        with self._lock:
            self._results[result.case] = result
            self._progress(result)

    def _next_batch(self, rest: Sequence[Task] = ()) -> list[Task]:
        """Cases that are past a limit on crashes are recorded as skipped on the way."""
        while not self._stopping:
            try:
                batch, rest = rest or self._queue.popleft(), ()
            except IndexError:
                break
            is_over, left = self._incidents.total() >= _RUN_LIMIT, []
            for task in batch:
                if is_over or self._incidents[cases.cell_of(task.case)] >= _CELL_LIMIT:
                    reason = "earlier cases crashed or hung too often"
                    self._record(Result(task.case, "skipped", reason))
                else:
                    left.append(task)
            if left:
                return left
        return []

    def _drive(self) -> None:
        batch: list[Task] = []
        while batch := self._next_batch(batch):
            settings = {**self._settings, "leads_ranks": cases.is_across_ranks(batch[0].case)}
            with self._lock:
                if self._stopping:
                    return
                self._live.add(worker := Worker.start(settings, self._timeout))
            try:
                while self._serve(worker, batch):
                    if not (batch := self._next_batch()):
                        self.exits.append(_exit(worker))
                        break
            finally:
                with self._lock:
                    self._live.remove(worker)
                worker.close()

    def _serve(self, worker: Worker, batch: list[Task]) -> bool:
        """False if the worker must be replaced. The batch is then cut to its rest."""
        worker.send(batch)
        for position, (case, *_) in enumerate(batch):
            try:
                answer = worker.receive(cases.timeout_factor(case))
                result, tainted = _result_of(case, answer), answer.get("tainted", True)
                is_incident = tainted and cases.is_across_ranks(case)  # as costly as a crash
            except WorkerDied as death:
                result, tainted, is_incident = _result_of_death(case, death), True, True
            if is_incident:
                self._incidents[cases.cell_of(case)] += _HANG if result.fault == "a hang" else 1
            self._record(result)
            if tainted:
                del batch[: position + 1]
                return False
        return True


def _result_of(case: str, answer: Mapping[str, Any]) -> Result:
    if "error" in answer:
        return Result(case, "failed", answer["error"])
    return Result(**answer["result"])


def _result_of_death(case: str, death: WorkerDied) -> Result:
    details = list(death.details)
    if cases.is_kernel_case(case) and not cases.is_search(case):
        details.insert(0, str(VARIANTS[int(case.rpartition("/")[2])]))
    return Result(case, "failed", str(death), fault=death.fault, details=details)


def _exit(worker: Worker) -> Result:
    try:
        worker.send([Task(cases.EXIT_CASE)])
        result = _result_of(cases.EXIT_CASE, worker.receive())
        worker.finish()
    except WorkerDied as death:
        return _result_of_death(cases.EXIT_CASE, death)
    return result


def _describe(settings: Mapping[str, Any], timeout: float) -> tuple[dict[str, Any], Result]:
    worker = Worker.start({**settings, "describe": True}, timeout)
    try:
        answer: dict[str, Any] = worker.receive()
        if "error" in answer:
            raise getattr(errors, answer["class"], errors.PluginLoadError)(answer["error"])
        if settings.get("lists_ops"):
            try:
                answer |= worker.receive()
            except WorkerDied as death:  # in `claim`
                return answer, _result_of_death(cases.EXIT_CASE, death)
        return answer, _exit(worker)
    except WorkerDied as death:
        message = f"{settings['target']} cannot be loaded: {death}\n{death.output}"
        raise errors.PluginLoadError(message.strip()) from None
    finally:
        worker.close()


def files_of(target: str, options: Mapping[str, str], timeout: float) -> Iterator[str]:
    """The files that a worker reads to open the device. One is started when they are asked for."""
    settings = {"target": target, "options": dict(options), "seed": 0, "config": "", "replay": ""}
    timeout = timeout if _LOADING < timeout <= _MAX_TIMEOUT else _LOADING
    yield from _describe(settings | {"timeout": timeout, "lists_files": True}, timeout)[0]["files"]


def _to_shrink(results: Iterable[Result], config: Config) -> list[str]:
    first: dict[str, str] = {}
    for result in results:
        survived = result.status == "failed" and result.fault not in ("a crash", "a hang")
        wanted = cases.is_kernel_case(result.case) and not config.expects_failure(result.case)
        if survived and wanted and not cases.is_huge(result.case):
            first.setdefault(cases.group_of(result.case), result.case)
    return list(first.values())[:_SHRUNK]


def check(
    target: str | os.PathLike[str],
    *,
    ops: Sequence[str] = (),
    case: str | None = None,
    replay: str | os.PathLike[str] | None = None,
    model: str | os.PathLike[str] | None = None,
    shapes: Mapping[str, str | Sequence[int]] | None = None,
    inputs: Mapping[str, str | os.PathLike[str]] | None = None,
    replays: str | os.PathLike[str] = ".",
    quick: bool = False,
    huge: bool = False,
    rounds: int | None = None,
    seed: int = 0,
    jobs: int | None = None,
    timeout: float = 120,
    options: Mapping[str, str] | None = None,
    config: str | os.PathLike[str] | None = None,
    require: str | None = None,
    progress: Callable[[int, int, int], None] | None = None,
) -> Report:
    """Runs the suite on a plugin, a device or a file. The arguments are `device-sdk check`'s.

    `progress` is called with the number of cases done, failed, and in all.
    """
    started, target = time.monotonic(), os.fspath(target)
    if seed < 0 or not 0 < timeout <= _MAX_TIMEOUT or (jobs is not None and jobs < 1):
        raise errors.InvalidArgumentError("need seed >= 0, jobs >= 1 and 0 < timeout <= 86400")
    if rounds is not None and not 0 <= rounds <= MOST_ROUNDS:
        raise errors.InvalidArgumentError(f"need 0 <= rounds <= {MOST_ROUNDS}")
    if require not in (None, *LEVELS):
        hint = errors.suggestion(str(require), LEVELS)
        raise errors.InvalidArgumentError(f"there is no level {require!r}. {hint}")
    if replay is not None and (ops or case):
        raise errors.InvalidArgumentError("a replay runs alone, so no op or case can be selected")
    if replay is not None and model is not None:
        raise errors.InvalidArgumentError("give either a replay or a model")
    if model is None and (shapes or inputs):
        raise errors.InvalidArgumentError("shapes and inputs are a model's, and there is none")
    if require and model is not None:
        raise errors.InvalidArgumentError("a level is judged on all ops, not on a model's")
    asked = None if model is None else models.Model.of(model, shapes or {}, inputs or {})
    partial = bool(ops or case or asked or replay is not None)
    if require and partial:
        raise errors.InvalidArgumentError("a level is judged on all ops, so none can be selected")
    text = "" if config is None else configuration.read(Path(config))
    given, saved = dict(options or {}), "" if replay is None else os.fspath(Path(replay))
    settings: dict[str, Any] = {"target": target, "options": given, "seed": seed, "config": text}
    settings |= {"timeout": timeout, "describe": False}
    description, first_exit = _describe(
        settings | {"replay": saved, "lists_ops": not (saved or case or asked or rounds == 0)},
        max(timeout, _LOADING),
    )
    own_ops = description.pop("own_ops", ())
    custom = description["plugin"]["custom_ops"]
    if description.pop("table_is_sound"):
        if config is not None:
            configuration.read(Path(config), custom)
    elif any("." in name.lower().removeprefix("dsdk.") for name in (*ops, case or "")):
        ops, case = ["custom"], None  # which says why there is no such op
    vendor = configuration.parse(text)

    if saved or asked:
        ids = [cases.REPLAY_CASE] if saved else []
    elif case:
        ids = [each for each in [cases.check_case(case, custom)] if each != cases.EXIT_CASE]
    else:
        ids = cases.select(ops, custom, quick=quick, huge=huge, own_ops=own_ops, rounds=rounds)
    # A kernel that is registered wrongly would otherwise look like no kernel.
    if description.pop("has_odd_table") and ops:
        ids[:0] = [each for each in _TABLE_CASES if each not in ids]

    tally: Counter[str] = Counter()

    def count(result: Result) -> None:
        tally[result.status] += 1
        if progress and tally.total() <= len(ids):
            progress(tally.total(), tally["failed"], len(ids))

    pool = _Pool(settings, timeout, count)
    jobs = jobs or len(os.sched_getaffinity(0))
    if asked:

        def run(batches: Iterable[Sequence[tuple[str, str]]]) -> dict[str, Result]:
            return pool.run(([Task(x, carried=text) for x, text in b] for b in batches), jobs)

        found = models.check(
            asked, run, ids, ops=ops, case=case, quick=quick, replays=Path(replays)
        )
    else:
        tasks = ([Task(each, carried=saved) for each in batch] for batch in cases.batches(ids))
        found = pool.run(tasks, jobs)
        found |= pool.run(
            ([Task(r.case, carried=r.carry)] for r in found.values() if r.carry), jobs
        )
    exits = [first_exit, *pool.exits]
    to_shrink = _to_shrink((found[each] for each in ids), vendor)
    for each, shrunk in pool.run(([Task(each, shrink=True)] for each in to_shrink), jobs).items():
        if shrunk.status == "failed" and shrunk.fault not in ("a crash", "a hang"):
            found[each] = shrunk
    # A graph case that crashed runs again part by part, and its last output names the part.
    crashed = [x for x in ids if cases.group_of(x) == "graph" and found[x].fault == "a crash"]
    for each, shrunk in pool.run(([Task(x, shrink=True)] for x in crashed[:2]), jobs).items():
        if shrunk.fault == "a crash":
            found[each] = shrunk

    # A search with nothing to try says no more than the op's other cases do.
    idle = {x for x in ids if cases.is_search(x) and found[x].status == "unsupported" and not case}
    results = [found[each] for each in ids if each not in idle]
    worst_exit = next((each for each in exits if each.status == "failed"), first_exit)
    if worst_exit.status == "failed" or case == cases.EXIT_CASE or not partial or "abi" in ops:
        results.append(worst_exit)
    invocation = Invocation(
        target=target,
        options=given,
        config=None if config is None else os.fspath(config),
        seed=seed,
        rounds=rounds,
        replay=None if replay is None else os.fspath(replay),
        model_flags=asked.flags if asked else (),
        mode="partial" if partial else "quick" if quick else "full",
        required=require or vendor.level,
        seconds=round(time.monotonic() - started, 2),
    )
    return Report(invocation, description, vendor, results)
