"""Decides which layouts are worth a trial, from the results so far."""

from collections.abc import Callable
from dataclasses import dataclass, field

from device_sdk.tuner.space import ParallelLayout, Space
from device_sdk.tuner.trials import Result

#: An estimate must exceed the limit by this factor, and a slower figure the best by this one.
_MEMORY_MARGIN, _NOISE = 1.1, 1.15


def size(count: float) -> str:
    scale, unit = (2**30, "GiB") if count >= 2**30 else (2**20, "MiB")
    return f"{count / scale:.1f} {unit}"


@dataclass
class Search:
    """It compares only layouts of equal degrees, since a framework may shard what it likes.

    `state` is the memory that the model needs on one device before it has any activations.
    """

    space: Space
    maximize: bool = False
    memory_limit: int | None = None
    state: int | None = None
    exhaustive: bool = False
    results: dict[ParallelLayout, Result] = field(default_factory=dict)

    def run(self, trial: Callable[[ParallelLayout], Result | None]) -> None:
        """`trial` may give None, to leave a layout untried."""
        for layout in self.space.layouts():
            reason = "" if self.exhaustive else self._too_large(layout) or self._too_slow(layout)
            if result := Result("pruned", note=reason) if reason else trial(layout):
                if self.memory_limit and (result.peak_memory or 0) > self.memory_limit:
                    result = result._replace(status="out of memory", note="it exceeds the limit")
                self.results[layout] = result

    def ranking(self) -> list[ParallelLayout]:
        """Those that ran, with the best first."""
        return sorted((x for x, own in self.results.items() if own.status == "ok"), key=self._cost)

    def _cost(self, layout: ParallelLayout) -> float:
        metric = self.results[layout].metric
        assert metric is not None
        return 1 / max(metric, 1e-300) if self.maximize else metric

    def _alike(self, layout: ParallelLayout, status: str) -> list[ParallelLayout]:
        found = (x for x, result in self.results.items() if result.status == status)
        return [x for x in found if x.degrees == layout.degrees]

    def _too_large(self, layout: ParallelLayout) -> str:
        for other in self._alike(layout, "out of memory"):
            if other.micro_batch <= layout.micro_batch and other.recompute >= layout.recompute:
                return f"a micro-batch of {other.micro_batch} ran out of memory"
        if self.memory_limit is None:
            return ""
        if (share := (self.state or 0) / (layout.tensor * layout.pipeline)) > self.memory_limit:
            return f"its share of the state is {size(share)}"
        if (estimate := self._estimate(layout)) > self.memory_limit * _MEMORY_MARGIN:
            return f"it would need about {size(estimate)}"
        return ""

    def _estimate(self, layout: ParallelLayout) -> float:
        """On the line through the two largest peaks that were measured, or else 0."""
        peaks = {
            x.samples_held(self.space.batch): peak
            for x in self._alike(layout, "ok")
            if x.recompute == layout.recompute and (peak := self.results[x].peak_memory)
        }
        if len(peaks) < 2:
            return 0
        (fewer, low), (more, high) = sorted(peaks.items())[-2:]
        return high + (high - low) / (more - fewer) * (layout.samples_held(self.space.batch) - more)

    def _too_slow(self, layout: ParallelLayout) -> str:
        fitting = self._alike(layout, "ok")
        plain = [x.micro_batch for x in fitting if not x.recompute]
        if layout.recompute and layout.micro_batch <= max(plain, default=0):
            return f"a micro-batch of {max(plain)} fits without recomputation"
        for recompute in sorted({False, layout.recompute}):
            smaller = [x for x in fitting if x.recompute == recompute]
            if smaller and self._cost(last := smaller[-1]) > _NOISE * min(map(self._cost, smaller)):
                return f"a micro-batch of {last.micro_batch} was slower than a smaller one"
        return ""
