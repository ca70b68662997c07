"""How a device runs each op of a program, and which kernels would save the most time."""

import functools
import re
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple, Self

from device_sdk import Device
from device_sdk.compiler import observers
from device_sdk.compiler.steps import Placement, Step
from device_sdk.ops.values import Value
from device_sdk.porting.tool import Tool
from device_sdk.profiler import spans  # noqa: F401 - or the first fallback's time includes this
from device_sdk.runtime import fallback

_ROUTES = {"kernel": "native", "graph": "native", "trivial": "native"}
#: How many of an op's different calls a report lists.
MAX_SHAPES = 8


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


class _Kind(NamedTuple):
    device: str
    op: str
    route: str
    reason: str
    dtype: str
    call: str
    missing: tuple[str, ...]


@dataclass
class _Tally:
    calls: int = 0
    parts: dict[tuple[str, int], float] = field(default_factory=lambda: defaultdict(float))

    @property
    def seconds(self) -> float:
        return sum(self.parts.values())

    def saving(self, kind: _Kind) -> float:
        """All the host's time. On the device, all but the part that a kernel must still do."""
        if kind.route in ("host", "native"):
            return self.seconds * (kind.route == "host")
        own = [
            x for (name, _), x in self.parts.items() if kind.route != "adapted" or name == kind.op
        ]
        return self.seconds - max(own, default=0.0)


def _trait(x: Value) -> str:
    return "scalar" if x.is_scalar else "offset" if x.layout.contiguous else "strides"


def _kind(device: Device, placement: Placement, steps: Sequence[Step]) -> _Kind:
    op, _, inputs, outputs = placement.call
    route = _ROUTES.get(placement.route, placement.route)
    fallbacks = [step.fallback for step in steps if step.fallback]
    reason = placement.reason or "no kernel"
    if route == "native":
        reason = ""
    elif route == "adapted":
        launch = next((step for step in steps if step.op is op), None)
        pairs = zip(inputs, launch.inputs if launch else inputs, strict=True)
        copied = {_trait(x) for x, given in pairs if x and given and x.place() != given.place()}
        reason = f"its kernel takes no {' or '.join(sorted(copied)) or 'such output'}"
        reason += ", which is copied on the host" * bool(fallbacks)
    first = next((x for x in inputs if x and x.dtype.kind != "b"), outputs[0])
    shapes = (
        "scalar"
        if x.is_scalar
        else f"[{','.join(map(str, x.shape))}]{'' if x.layout.contiguous else 's'}"
        for x in inputs
        if x
    )
    call = f"{' '.join(shapes)} -> [{','.join(map(str, outputs[0].shape))}]".lstrip()
    missing = [name for x in fallbacks for name in x.missing or (x.op,) if name != op.name]
    return _Kind(str(device), op.name, route, reason, str(first.dtype), call, tuple(missing))


class Coverage(Tool):
    """From `coverage`. Print it, or read `ops` and `suggestions`."""

    def __init__(self, devices: Sequence[str | Device]) -> None:
        super().__init__(devices)
        self._tallies: dict[_Kind, _Tally] = defaultdict(_Tally)

    def __enter__(self) -> Self:
        super().__enter__()
        fallback.listeners.append(self._note)
        return self

    def __exit__(self, *exception: object) -> None:
        fallback.listeners.remove(self._note)
        super().__exit__(*exception)

    def _note(self, device: Device, done: fallback.Fallback, seconds: float) -> None:
        """Another framework has run an op on its CPU."""
        if self._covers(device):
            dtype = re.search(r"\b(?:b?float|u?int|complex)\d+|\bbool\b", done.call)
            reason = done.reason or "no kernel"
            kind = _Kind(
                str(device),
                done.op,
                "host",
                reason,
                dtype[0] if dtype else "any dtype",
                done.call,
                (),
            )
            with self._lock:
                self._tallies[kind].calls += 1
                self._tallies[kind].parts[done.op, 0] += seconds

    def reset(self) -> None:
        """Forgets the calls so far, such as those of a first run that had to compile."""
        with self._lock:
            self._tallies.clear()

    def _around(
        self, device: Device, steps: Sequence[Step], placements: Sequence[Placement]
    ) -> list[Step]:
        owned: dict[int, list[Step]] = defaultdict(list)
        for step in steps:
            for node in step.nodes or (step,):
                owned[node.placement].append(node)
        kinds = [_kind(device, x, owned[number]) for number, x in enumerate(placements)]
        positions: Counter[int] = Counter()
        timed = [Step(functools.partial(self._count, Counter(kinds)), ())]
        for step in steps:
            shares = []  # a partition's time is split evenly among its nodes
            for node in step.nodes or (step,):
                positions[node.placement] += 1
                part = ("", 0) if step.nodes else (node.name, positions[node.placement])
                shares.append((kinds[node.placement], part))
            run = functools.partial(self._time, device, observers.as_function(device, step), shares)
            timed.append(step._replace(action=run) if step.placement >= 0 or step.nodes else step)
        return timed

    def _count(self, kinds: Counter[_Kind]) -> None:
        with self._lock:
            for kind, count in kinds.items() if self._is_active else ():
                self._tallies[kind].calls += count

    def _time(
        self, device: Device, run: Callable[..., None],
        shares: Sequence[tuple[_Kind, tuple[str, int]]], *operands: Any,
    ) -> None:  # fmt: skip
        stream = device.current_stream()
        stream.synchronize()
        start = time.perf_counter()
        run(*operands)
        stream.synchronize()
        each = (time.perf_counter() - start) / len(shares)
        with self._lock:
            for kind, part in shares if self._is_active else ():
                self._tallies[kind].parts[part] += each

    def _grouped(self, key: Callable[[_Kind], Any]) -> list[list[tuple[_Kind, _Tally]]]:
        groups = defaultdict(list)
        with self._lock:
            for kind, tally in self._tallies.items():
                groups[key(kind)].append((kind, tally))
        return list(groups.values())

    @property
    def ops(self) -> list[OpCoverage]:
        """The costliest first."""
        rows = [
            OpCoverage(
                device=kind.device, op=kind.op, route=kind.route, reason=kind.reason,
                calls=sum(x.calls for _, x in group), seconds=sum(x.seconds for _, x in group),
            )
            for group in self._grouped(lambda kind: kind[:4])
            for kind, _ in group[:1]
        ]  # fmt: skip
        return sorted(rows, key=lambda row: -row.seconds)

    @property
    def suggestions(self) -> list[Suggestion]:
        """The one that would save the most time first."""
        found = []
        for group in self._grouped(lambda kind: kind[:2]):
            slow = sorted(
                (x for x in group if x[0].route != "native"), key=lambda x: -x[1].saving(x[0])
            )
            kinds = [kind for kind, _ in slow]
            if kinds:
                found.append(
                    Suggestion(
                        device=kinds[0].device,
                        op=kinds[0].op,
                        saved_seconds=sum(tally.saving(kind) for kind, tally in slow),
                        calls=sum(tally.calls for _, tally in slow),
                        dtypes=tuple(dict.fromkeys(kind.dtype for kind in kinds)),
                        shapes=tuple(dict.fromkeys(kind.call for kind in kinds))[:MAX_SHAPES],
                        has_kernel=any(kind.route in ("native", "adapted") for kind, _ in group),
                        alternative=tuple(dict.fromkeys(x for kind in kinds for x in kind.missing)),
                    )
                )
        return sorted(found, key=lambda each: -each.saved_seconds)

    def to_json(self) -> dict[str, Any]:
        ops = self.ops
        routes = ("native", "adapted", "decomposition", "host")
        return {
            "schema": 1,
            "calls": {route: sum(x.calls for x in ops if x.route == route) for route in routes},
            "seconds": sum(x.seconds for x in ops),
            "ops": [asdict(x) for x in ops],
            "suggestions": [asdict(x) for x in self.suggestions],
        }

    def __str__(self) -> str:
        from device_sdk.porting.coverage_text import text_of  # which imports this module

        return text_of(self)


def coverage(*devices: str | Device) -> Coverage:
    """Within the block, each op on these devices (or on all) is waited for, timed and counted."""
    return Coverage(devices)
