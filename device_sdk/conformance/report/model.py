"""What a run found: counts, the level reached, and the op-by-dtype matrix."""

import dataclasses
import itertools
import platform
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import device_sdk
from device_sdk.conformance import cases
from device_sdk.conformance.harness import ranks
from device_sdk.conformance.harness.collectives import KINDS
from device_sdk.conformance.harness.result import Result
from device_sdk.conformance.harness.waivers import LEVELS, Config, Waiver
from device_sdk.ops import PRIMITIVES, PRIMITIVES_VERSION
from device_sdk.runtime.device import declarations

SCHEMA = 1
Document = Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class Invocation:
    target: str
    options: Mapping[str, str]
    config: str | None
    replay: str | None
    seed: int
    rounds: int | None = None  # of each search, if the user has set them
    mode: str  # full, quick or partial
    required: str | None
    seconds: float
    model_flags: Sequence[str] = ()


@dataclass(frozen=True)
class Cell:
    """The results of one op in one dtype, or of one hand-written case."""

    results: Sequence[Result]

    @property
    def counts(self) -> Counter[str]:
        return Counter(result.status for result in self.results)

    @property
    def state(self) -> str:
        counts = self.counts
        if counts["failed"] or counts["skipped"]:
            return "failed"
        if counts["expected_failure"]:
            return "expected_failure"
        if not counts["passed"]:
            return "unsupported"
        if counts["unsupported"]:
            return "partial"
        routes = self.routes.keys() - {"trivial"}
        if routes <= {"decomposition", "graph"} and routes:
            return "compiled" if "graph" in routes else "decomposed"
        return "passed"

    @property
    def routes(self) -> dict[str, int]:
        """How many of the cases that passed ran each way."""
        return dict(Counter(r.route for r in self.results if r.status == "passed" and r.route))

    @property
    def reasons(self) -> list[str]:
        """Why cases were declined, the commonest first."""
        declined = Counter(r.message for r in self.results if r.status == "unsupported")
        return [reason for reason, _ in declined.most_common(3)]

    def to_json(self) -> dict[str, Any]:
        """Every key is always there, and the counts are named as the report's own."""
        counts = self.counts
        return {
            "state": self.state,
            **{status: counts[status] for status in ("passed", "failed", "unsupported", "skipped")},
            "expected_failures": counts["expected_failure"],
            "reasons": self.reasons,
            "routes": self.routes,
        }


class Report:
    """The outcome of `check`. `ok` is what the command's exit status says."""

    def __init__(
        self, run: Invocation, description: Document, config: Config, results: Iterable[Result]
    ) -> None:
        self._invocation, self._description, self._config = run, description, config
        self._results = [self._waived(result) for result in results]
        grouped: dict[str, dict[str, list[Result]]] = defaultdict(lambda: defaultdict(list))
        for result in self._results:
            group, name = cases.cell_of(result.case)
            grouped[group][name].append(result)
        self._cells = {g: {n: Cell(r) for n, r in row.items()} for g, row in grouped.items()}

        counts = Counter(result.status for result in self._results)
        self.passed, self.failed = counts["passed"], counts["failed"]
        self.unsupported, self.skipped = counts["unsupported"], counts["skipped"]
        self.expected_failures = counts["expected_failure"]
        #: Those of "memory", "kernels", "fused" and "graph" that the plugin has reached.
        self.levels = () if run.mode == "partial" else self._levels()
        #: The last of them, or "none". None if only part of the suite ran.
        self.level = None if run.mode == "partial" else ("none", *self.levels)[-1]

    def _waived(self, result: Result) -> Result:
        if result.status in ("failed", "skipped") and self._config.expects_failure(result.case):
            return dataclasses.replace(result, status="expected_failure")
        return result

    def _lacking(self) -> list[str]:
        """The primitives that the kernels level still needs, with dtypes if some already pass."""
        lacking = []
        for name in PRIMITIVES:
            row = self._cells.get(name, {})
            core = {dtype: [r for r in cell.results if r.core] for dtype, cell in row.items()}
            short = [d for d, results in core.items() if any(r.status != "passed" for r in results)]
            begun = any(cell.counts["passed"] for cell in row.values())
            lacking += [f"{name} ({' '.join(short)})" if begun else name] * bool(short)
        return lacking

    def _area(self, *areas: str) -> list[Result]:
        return [result for result in self._results if cases.group_of(result.case) in areas]

    def _levels(self) -> tuple[str, ...]:
        sound = {"passed", "unsupported"}
        if not {result.status for result in self._area(*cases.CORE_AREAS)} <= sound:
            return ()
        if self.failed or self.skipped:
            return ("memory",)
        kernels = not self._lacking()
        fused = kernels and any(
            result.status == "passed" and result.route in ("kernel", "graph")
            for result in self._results
            if cases.is_kernel_case(result.case) and cases.group_of(result.case) not in PRIMITIVES
        )
        graph = self._compiled_something() and {r.status for r in self._area("graph")} <= sound
        return tuple(itertools.compress(LEVELS, (True, kernels, fused, graph)))

    def _compiled_something(self) -> bool:
        return any(
            r.status != "unsupported" and r.case != "graph/table" for r in self._area("graph")
        )

    def _is_compiler_idle(self) -> bool:
        """Whether it declined every graph, so that nothing is known of it."""
        tried = "graph" in self._description["plugin"]["features"] and len(self._area("graph")) > 1
        return tried and not self._compiled_something()

    def _certified_ranks(self) -> list[int] | None:
        """With how many ranks the collectives are proven. None if absent, or not run."""
        results = self._area(ranks.AREA)
        if len(results) < 2 or all(result.message == ranks.ABSENT for result in results):
            return None
        if any(result.status not in ("passed", "unsupported") for result in results):
            return []
        moved = {r.route for r in results if cases.cell_of(r.case)[1] in KINDS}
        return [size for size in ranks.SIZES if any(str(size) in route for route in moved)]

    @property
    def _level_met(self) -> bool:
        required = self._invocation.required
        return not (required and self.level) or required in self.levels

    @property
    def ok(self) -> bool:
        return not self.failed and not self.skipped and self._level_met

    def _command(self, case: str, replay: str) -> str:
        """The command that repeats one case."""
        run = self._invocation
        words = ["device-sdk", "check", run.target, "--seed", str(run.seed)]
        if replay := replay or run.replay or "":
            words[3:] = ["--replay", replay]
        else:
            words += run.model_flags
            words += ["--case", case] if case != cases.EXIT_CASE else ["--quick"]
        for key, value in run.options.items():
            words += ["--option", f"{key}={value}"]
        return shlex.join(words + (["--config", run.config] if run.config else []))

    def _tally(self, waiver: Waiver) -> Counter[str]:
        cells = self._cells.get(waiver.op or cases.group_of(waiver.case), {}).values()
        return Counter(r.status for cell in cells for r in cell.results if waiver.covers(r.case))

    def _idle_kernels(self) -> list[str]:
        """Ops whose kernel declined every case, so that nothing is known of it."""
        idle = []
        for op, row in self._cells.items():
            results = [result for cell in row.values() for result in cell.results]
            ran = any(r.route in ("kernel", "adapted") or r.status == "failed" for r in results)
            has_kernel = not {op, f"dsdk.{op}"}.isdisjoint(self._description["plugin"]["kernels"])
            idle += [op] * (has_kernel and len(results) > 1 and not ran)
        return idle

    def _unneeded(self, declared: Sequence[str]) -> list[str]:
        """The declarations that excused no result. A part of the suite cannot tell."""
        needed = {name for result in self._results for name in result.needed}
        return [x for x in declared if x not in needed and self._invocation.mode != "partial"]

    def to_json(self) -> dict[str, Any]:
        """The document that `--json` writes."""
        run = self._invocation
        declared = [(waiver, self._tally(waiver)) for waiver in self._config.expected_failures]
        profile = declarations(self._description["device"])

        def cells(kernels: bool) -> dict[str, Any]:
            return {
                group: {name: cell.to_json() for name, cell in row.items()}
                for group, row in self._cells.items()
                if cases.is_op(group) == kernels
            }

        return {
            "schema": SCHEMA,
            "ok": self.ok,
            "passed": self.passed,
            "failed": self.failed,
            "unsupported": self.unsupported,
            "expected_failures": self.expected_failures,
            "skipped": self.skipped,
            "level": self.level,
            "levels": list(self.levels),
            "required_level": run.required,
            "missing_primitives": self._lacking(),
            "idle_kernels": self._idle_kernels(),
            "idle_compiler": self._is_compiler_idle(),
            "certified_ranks": self._certified_ranks(),
            "mode": run.mode,
            "rounds": run.rounds,
            "seed": run.seed,
            "seconds": run.seconds,
            "versions": {
                "device_sdk": device_sdk.__version__,
                "primitives": PRIMITIVES_VERSION,
                "python": platform.python_version(),
                "numpy": np.__version__,
                "platform": platform.platform(),
            },
            **self._description,
            "declarations": profile,
            "unneeded_declarations": self._unneeded(profile),
            "declared_failures": [
                {"subject": w.subject, "reason": w.reason, "cases": n["expected_failure"]}
                for w, n in declared
            ],
            "unexpected_passes": [
                w.subject for w, n in declared if n["passed"] and not n["expected_failure"]
            ],
            "wider_bounds": [
                {"subject": w.subject, "reason": w.reason, "factor": w.factor, "ulps": w.ulps}
                for w in self._config.wider_bounds
            ],
            "areas": cells(kernels=False),
            "ops": cells(kernels=True),
            "failures": [
                {
                    "case": result.case,
                    "message": result.message,
                    "fault": result.fault,
                    "details": result.details,
                    "command": self._command(result.case, result.replay),
                    "replay": result.replay or None,
                }
                for result in self._results
                if result.status == "failed"
            ],
        }
