"""Works out from the ranks' reports who has held up a job, and in which call."""

from collections.abc import Iterator, Mapping
from typing import TypedDict


class LogReport(TypedDict):
    """One rank's calls in one group. They are numbered from 1."""

    ranks: list[int]
    count: int
    digest: int
    texts: list[str]  # each distinct call once
    latest: list[int]  # the last calls, as positions in `texts`
    waiting: int | None  # the first that has not finished


class Report(TypedDict):
    cause: str | None  # the failure that the rank has seen for itself
    end: str | None  # how it has left the job
    logs: dict[str, LogReport]


def _calls(log: LogReport) -> dict[int, str]:
    first = log["count"] - len(log["latest"]) + 1
    return {number: log["texts"][x] for number, x in enumerate(log["latest"], first)}


def _call(name: str, log: LogReport, number: int) -> str:
    text = _calls(log).get(number)
    return f"{text}, which is call {number} of {name}" if text else f"call {number} of {name}"


def _disagreement(name: str, logs: Mapping[int, LogReport]) -> Iterator[str]:
    """The earliest. The rank that is furthest has a call to compare with each of the others'."""
    leader = max(logs, key=lambda rank: logs[rank]["count"])
    model = _calls(logs[leader])
    differences = [
        (number, sorted([(leader, model[number]), (rank, text)]))
        for rank, log in logs.items()
        for number, text in _calls(log).items()
        if model.get(number, text) != text
    ]
    if differences:
        number, ((rank, text), (other, theirs)) = min(differences)
        yield (
            f"the ranks disagree about call {number} of {name}: rank {rank} called {text}, and "
            f"rank {other} {theirs}"
        )


def _whereabouts(report: Report) -> str:
    if report["end"]:
        return report["end"]
    waits = (_call(name, x, x["waiting"]) for name, x in report["logs"].items() if x["waiting"])
    return next((f"it waits in {call}" for call in waits), "it hangs or is busy elsewhere")


def _absences(
    name: str, logs: Mapping[int, LogReport], reports: Mapping[int, Report]
) -> Iterator[str]:
    waits = [(log["waiting"], rank) for rank, log in logs.items() if log["waiting"]]
    if not waits:
        return
    number, waiter = min(waits)
    call = _call(name, logs[waiter], number)
    for rank in logs[waiter]["ranks"]:
        if rank not in reports:
            new = ", or has made no call yet" if number == 1 else ""
            yield f"rank {rank} is missing from {call}: it has died, is frozen or cut off{new}"
        elif rank not in logs or logs[rank]["count"] < number:
            yield f"rank {rank} has not called {call}: {_whereabouts(reports[rank])}"


def findings(reports: Mapping[int, Report]) -> list[str]:
    """A rank without a report has not answered."""
    groups: dict[str, dict[int, LogReport]] = {}
    for rank, report in sorted(reports.items()):
        for name, log in report["logs"].items():
            groups.setdefault(name, {})[rank] = log
    disagreements = [x for name, logs in groups.items() for x in _disagreement(name, logs)]
    absences = [x for name, logs in groups.items() for x in _absences(name, logs, reports)]
    # A rank that waits for another is not the first cause.
    return disagreements + sorted(absences, key=lambda finding: ": it waits in " in finding)
