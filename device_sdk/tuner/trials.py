"""Runs the training command with one layout, and reads from its logs how that went."""

import itertools
import math
import os
import re
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from device_sdk.errors import InvalidArgumentError
from device_sdk.tuner.space import ParallelLayout, Space

_NUMBER = r"\s*[:=]?\s*(-?\d+(?:,\d+)*(?:\.\d*)?(?:e[-+]?\d+)?)"
STEP_TIME, PEAK_MEMORY = rf"step[ _]time{_NUMBER}", rf"peak[ _]memory{_NUMBER}"
_OUT_OF_MEMORY = re.compile(
    r"out of (device )?memory|MemoryError|Resource_?Exhausted|bad_alloc|cannot allocate memory",
    re.IGNORECASE,
)
_ERROR = re.compile(r"\w*(Error|Exception)\b:|cannot run ")
_PLACEHOLDER = re.compile(r"\{(\w+)\}")
_LONGEST_LINE, _LONGEST_NOTE = 1 << 16, 160
OUTPUT = "output.log"

Status = Literal["ok", "out of memory", "timed out", "failed", "pruned"]


class Result(NamedTuple):
    status: Status
    metric: float | None = None
    peak_memory: int | None = None
    note: str = ""
    seconds: float = 0.0  # that the trial took


def _pattern(what: str, text: str) -> re.Pattern[str]:
    try:
        pattern = re.compile(text, re.IGNORECASE)
    except re.error as error:
        raise InvalidArgumentError(f"the pattern of {what} is wrong: {error}") from None
    if pattern.groups != 1:
        raise InvalidArgumentError(f"the pattern of {what} needs one group, around the number")
    return pattern


def _numbers(pattern: re.Pattern[str], line: str) -> Iterator[float]:
    """NaN for a match that is no such number. A comma could mean thousands or a fraction."""
    for text in pattern.findall(line):
        try:
            number = float(text)
        except ValueError:
            number = math.nan
        yield number if 0 <= number < math.inf else math.nan


def _logs(folder: Path) -> list[Path]:
    """A trial may also leave checkpoints there."""
    named = (x for x in folder.rglob("*") if "log" in x.name and not x.is_symlink())
    return sorted(x for x in named if x.is_file())


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


@dataclass
class Command:
    """`metric` and `memory` are regular expressions, whose one group is a number in the logs."""

    words: Sequence[str]
    space: Space
    timeout: float
    metric: str = STEP_TIME
    memory: str = PEAK_MEMORY
    maximize: bool = False

    def __post_init__(self) -> None:
        self._metric = _pattern("the metric", self.metric)
        self._memory = _pattern("the peak memory", self.memory)

    def _values(self, layout: ParallelLayout) -> dict[str, object]:
        counts = {"devices": self.space.devices, "batch": self.space.batch}
        counts |= {name: int(value) for name, value in layout._asdict().items()}
        return {**counts, "accumulation": layout.accumulation(self.space.batch)}

    def filled(self, layout: ParallelLayout, **more: object) -> list[str]:
        """Braces around any other name stay as they are."""
        values = self._values(layout) | more
        return [_PLACEHOLDER.sub(lambda m: str(values.get(m[1], m[0])), x) for x in self.words]

    def run(self, layout: ParallelLayout, folder: Path) -> Result:
        """None of the trial's processes is left when this returns or raises."""
        more = {"folder": folder.absolute(), "port": _free_port()}
        values = self._values(layout) | more
        variables = {f"DEVICE_SDK_TUNE_{name.upper()}": str(x) for name, x in values.items()}
        supervisor = sys.executable, "-I", "-S", Path(__file__).with_name("supervisor.py")
        start, status = time.monotonic(), None
        with (folder / OUTPUT).open("wb") as output:
            process = subprocess.Popen(
                [*supervisor, *self.filled(layout, **more)],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=os.environ | {"PYTHONUNBUFFERED": "1"} | variables,
                start_new_session=True,  # Ctrl-C is for the tuner, which then ends the trial
            )
        try:
            status = process.wait(self.timeout)
        except subprocess.TimeoutExpired:
            pass
        finally:
            assert process.stdin is not None
            process.stdin.close()
            process.wait()
        return self._judged(folder, status)._replace(seconds=round(time.monotonic() - start, 1))

    def _judged(self, folder: Path, status: int | None) -> Result:
        """A log's figure is the median of its later half, and the trial's is the worst log's."""
        figures, peaks, is_full, error, unread = [], list[float](), False, "", ""
        for file in _logs(folder):
            values = list[float]()
            with file.open(errors="replace") as log:
                while line := log.readline(_LONGEST_LINE):
                    for pattern, numbers in ((self._metric, values), (self._memory, peaks)):
                        read = list(_numbers(pattern, line))
                        numbers += itertools.filterfalse(math.isnan, read)
                        unread = unread or line.strip()[:_LONGEST_NOTE] * any(map(math.isnan, read))
                    is_full |= bool(_OUT_OF_MEMORY.search(line))
                    if not error and (found := _ERROR.search(line)):
                        error = " ".join(line[found.start() :].split())[:_LONGEST_NOTE]
            figures += [statistics.median(values[len(values) // 2 :])] if values else []
        peak = int(max(peaks)) if peaks else None
        if status == 0 and unread:
            return Result("failed", note=f"the figure is not a plain number in {unread!r}")
        if status == 0 and figures:
            return Result("ok", (min if self.maximize else max)(figures), peak)
        if is_full:  # even if the other ranks have then waited until the time-out
            return Result("out of memory")
        if status is None:
            return Result("timed out", note=f"after {self.timeout:g} s")
        if status == 0:
            return Result("failed", note=f"no line of its logs matches {self.metric}")
        return Result("failed", note=f"status {status}" + f"; {error}" * bool(error))
