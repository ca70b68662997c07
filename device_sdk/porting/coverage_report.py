"""The entries of a coverage report, and the report as text."""

from collections.abc import Sequence
from dataclasses import dataclass

_SHOWN = 3  # of an op's shapes


@dataclass(frozen=True, kw_only=True)
class OpCoverage:
    """The calls of one op that took one route for one reason."""

    device: str
    op: str
    route: str  # "native", "adapted" (a kernel, with copies), "decomposition" or "host"
    calls: int
    seconds: float
    reason: str  # why it is not native


@dataclass(frozen=True, kw_only=True)
class Suggestion:
    """A kernel to write, or to make accept more."""

    device: str
    op: str
    saved_seconds: float
    calls: int
    dtypes: tuple[str, ...]
    shapes: tuple[str, ...]  # the costliest calls first
    has_kernel: bool  # then it is to accept more
    alternative: tuple[str, ...]  # the kernels with which its decomposition would run


def _table(rows: Sequence[Sequence[str]], numbers: Sequence[int]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.rjust(width) if column in numbers else cell.ljust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    ]


def _device(name: str, ops: Sequence[OpCoverage], suggestions: Sequence[Suggestion]) -> list[str]:
    calls, total = sum(x.calls for x in ops), sum(x.seconds for x in ops)
    on_host = sum(x.calls for x in ops if x.route == "host")
    native = sum(x.calls for x in ops if x.route == "native")
    rows = [
        (x.op, x.route, str(x.calls), f"{x.seconds * 1e3:.2f}", " ".join(x.reason.split()))
        for x in ops
    ]
    lines = [f"{name}: {native} of {calls} calls ran natively, and {on_host} on the host.", ""]
    lines += _table([("op", "route", "calls", "ms", "why"), *rows], (2, 3))
    if not suggestions:
        return [*lines, "", "There is no kernel left to write."]
    lines += ["", "Kernels to write next, by the time that they would save (s: strided):"]
    for rank, x in enumerate(suggestions, 1):
        share = x.saved_seconds / total if total else 0.0
        saving = f"{x.saved_seconds * 1e3:.2f} ms, {share:.0%}"
        other = f"; or, for its decomposition: {', '.join(x.alternative)}" * bool(x.alternative)
        what = f"{x.op}, for more kinds of call" if x.has_kernel else x.op
        lines.append(f"{rank:3}. {what} ({saving}) in {', '.join(x.dtypes)}{other}")
        lines += [f"       {shape}" for shape in x.shapes[:_SHOWN]]
    return lines


def text_of(ops: Sequence[OpCoverage], suggestions: Sequence[Suggestion]) -> str:
    parts = [
        _device(
            name, [x for x in ops if x.device == name], [x for x in suggestions if x.device == name]
        )
        for name in dict.fromkeys(x.device for x in ops)
    ]
    return "\n\n".join("\n".join(lines) for lines in parts) or "No op has run."
