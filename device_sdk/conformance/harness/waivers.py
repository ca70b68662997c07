"""What a vendor declares: the level required, expected failures and wider bounds."""

from dataclasses import dataclass

LEVELS = ("memory", "kernels", "fused", "graph")


@dataclass(frozen=True, kw_only=True)
class Waiver:
    """An expected failure, or a wider bound."""

    reason: str
    op: str = ""
    dtypes: tuple[str, ...] = ()  # none means all
    case: str = ""
    factor: float = 1.0
    ulps: float = 0.0

    def covers(self, case: str) -> bool:
        group, name, *_ = case.split("/")
        return case == self.case or (group == self.op and name in (self.dtypes or (name,)))

    @property
    def subject(self) -> str:
        return self.case or self.op + f" ({', '.join(self.dtypes)})" * bool(self.dtypes)


@dataclass(frozen=True)
class Config:
    level: str | None = None
    expected_failures: tuple[Waiver, ...] = ()
    wider_bounds: tuple[Waiver, ...] = ()

    def expects_failure(self, case: str) -> Waiver | None:
        return next((waiver for waiver in self.expected_failures if waiver.covers(case)), None)

    def widening(self, op: str, dtype: str) -> tuple[float, float]:
        """The factor on a bound, and the ULPs that are added to it."""
        waiver = next((w for w in self.wider_bounds if w.covers(f"{op}/{dtype}")), None)
        return (waiver.factor, waiver.ulps) if waiver else (1.0, 0.0)
