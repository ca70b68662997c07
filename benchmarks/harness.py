"""Times contenders side by side.

Rounds are interleaved, so that drift in the machine's speed touches all alike, and each turn
starts after a pause in which the others' spinning threads fall asleep. A turn is one warm-up call
and then the mean of `calls` calls. The figure is the median over the rounds.
"""

import os
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

THREADS = len(os.sched_getaffinity(0))
_PAUSE = 0.25  # seconds; OpenBLAS spins for about a tenth of a second


@dataclass(frozen=True)
class Timing:
    rounds: list[float]  # seconds for one call
    what = "time"

    @property
    def median(self) -> float:
        return statistics.median(self.rounds)

    def __str__(self) -> str:
        scale, unit = (1e3, "ms") if self.median >= 1e-3 else (1e6, "us")
        return f"{self.median:.3g} s" if self.median >= 1 else f"{self.median * scale:.3g} {unit}"


class Bytes(Timing):
    what = "memory"

    def __str__(self) -> str:
        return f"{self.median / 2**20:.1f} MiB"


def race(
    contenders: Mapping[str, Callable[[], object]], *, calls: int = 1, rounds: int = 9
) -> dict[str, Timing]:
    """Each callable must wait for its own work."""
    timings = {name: Timing([]) for name in contenders}
    for _ in range(rounds):
        for name, function in contenders.items():
            time.sleep(_PAUSE)
            function()
            start = time.perf_counter()
            for _ in range(calls):
                function()
            timings[name].rounds.append((time.perf_counter() - start) / calls)
    return timings


def report(
    work: str,
    timings: Mapping[str, Timing],
    *,
    time_at_most: float | None = None,
    rate_at_least: float | None = None,
) -> None:
    """Prints the first contender against the fastest of the others, with the ratio's spread."""
    ours, *others = timings.values()
    peer = min(others, key=lambda timing: timing.median)
    ratios = sorted(a / b for a, b in zip(ours.rounds, peer.rounds, strict=True))
    if rate_at_least is not None:
        ratios = sorted(1 / ratio for ratio in ratios)
    ratio = statistics.median(ratios)
    what, verdict = ours.what, ""
    if rate_at_least is not None:
        met = "met" if ratio >= rate_at_least else "NOT MET"
        what, verdict = "rate", f"; target at least {rate_at_least:g}x: {met}"
    elif time_at_most is not None:
        met = "met" if ratio <= time_at_most else "NOT MET"
        verdict = f"; target at most {time_at_most:g}x: {met}"
    print(f"{work}: " + ", ".join(f"{name} {timing}" for name, timing in timings.items()))
    print(f"    {ratio:.2f}x the {what} ({ratios[0]:.2f} to {ratios[-1]:.2f}){verdict}", flush=True)
