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
from device_sdk.compiler.steps import Selection, Step
from device_sdk.ops.values import Value
from device_sdk.porting.coverage_report import OpCoverage, Suggestion, text_of
from device_sdk.porting.tool import Tool
from device_sdk.runtime import fallback

_ROUTES = {"kernel": "native", "graph": "native", "trivial": "native"}
#: How many of an op's different calls a report lists.
MAX_SHAPES = 8


class _CallKey(NamedTuple):
    device: str
    op: str
    route: str
    reason: str
    dtype: str
    call: str
    missing: tuple[str, ...]
    has_kernel: bool = False  # even if it has declined this call


#: The calls that one step serves, each with the part of it that the step is.
_Shares = Sequence[tuple[_CallKey, tuple[str, int]]]


@dataclass
class _Tally:
    calls: int = 0
    parts: dict[tuple[str, int], float] = field(default_factory=lambda: defaultdict(float))

    @property
    def seconds(self) -> float:
        return sum(self.parts.values())

    def saving(self, kind: _CallKey) -> float:
        """All the host's time. On the device, all but the part that a kernel must still do."""
        if kind.route in ("host", "native"):
            return self.seconds * (kind.route == "host")
        own = [
            x for (name, _), x in self.parts.items() if kind.route != "adapted" or name == kind.op
        ]
        return self.seconds - max(own, default=0.0)


def _trait(x: Value) -> str:
    return "scalar" if x.is_scalar else "offset" if x.layout.contiguous else "strides"


def _kind(device: Device, selection: Selection, steps: Sequence[Step]) -> _CallKey:
    op, _, inputs, outputs = selection.call
    route = _ROUTES.get(selection.route, selection.route)
    fallbacks = [step.fallback for step in steps if step.fallback]
    reason = selection.reason or "no kernel"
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
    has_kernel = (op.qualified_name, op.version) in device._plugin.kernels
    return _CallKey(
        str(device), op.name, route, reason, str(first.dtype), call, tuple(missing), has_kernel
    )


class Coverage(Tool):
    """From `coverage`. Print it, or read `ops` and `suggestions`."""

    def __init__(self, devices: Sequence[str | Device]) -> None:
        super().__init__(devices)
        self._tallies: dict[_CallKey, _Tally] = defaultdict(_Tally)

    def __enter__(self) -> Self:
        super().__enter__()
        fallback.listeners.append(self._note)
        return self

    def __exit__(self, *exception: object) -> None:
        fallback.listeners.remove(self._note)
        super().__exit__(*exception)

    def _note(self, device: Device, done: fallback.Fallback, seconds: float) -> None:
        """Another framework has run an op on its CPU."""
        if self._observes(device):
            match = re.search(r"\b(?:b?float|u?int|complex)\d+|\bbool\b", done.call)
            dtype, reason = match[0] if match else "any dtype", done.reason or "no kernel"
            kind = _CallKey(str(device), done.op, "host", reason, dtype, done.call, ())
            with self._lock:
                self._tallies[kind].calls += 1
                self._tallies[kind].parts[done.op, 0] += seconds

    def reset(self) -> None:
        """Forgets the calls so far, such as those of a first run that had to compile."""
        with self._lock:
            self._tallies.clear()

    def _observe(
        self, device: Device, steps: Sequence[Step], selections: Sequence[Selection]
    ) -> list[Step]:
        owned: dict[int, list[Step]] = defaultdict(list)
        for step in steps:
            for node in step.nodes or (step,):
                owned[node.selection].append(node)
        kinds = [_kind(device, x, owned[number]) for number, x in enumerate(selections)]
        positions: Counter[int] = Counter()
        timed = [Step(functools.partial(self._count, Counter(kinds)), ())]
        for step in steps:
            if step.selection < 0 and not step.nodes:
                timed.append(step)
                continue
            shares = []  # a partition's time is split evenly among its nodes
            for node in step.nodes or (step,):
                positions[node.selection] += 1
                part = ("", 0) if step.nodes else (node.name, positions[node.selection])
                shares.append((kinds[node.selection], part))
            run = functools.partial(self._time, device, observers.as_function(device, step), shares)
            timed.append(step._replace(action=run))
        return timed

    def _count(self, kinds: Counter[_CallKey]) -> None:
        with self._lock:
            for kind, count in kinds.items() if self._is_active else ():
                self._tallies[kind].calls += count

    def _time(self, device: Device, run: Callable[..., None], shares: _Shares, *given: Any) -> None:
        stream = device.current_stream()
        stream.synchronize()
        start = time.perf_counter()
        run(*given)
        stream.synchronize()
        each = (time.perf_counter() - start) / len(shares)
        with self._lock:
            for kind, part in shares if self._is_active else ():
                self._tallies[kind].parts[part] += each

    def _grouped(self, key: Callable[[_CallKey], Any]) -> list[list[tuple[_CallKey, _Tally]]]:
        groups = defaultdict(list)
        with self._lock:
            for kind, tally in self._tallies.items():
                groups[key(kind)].append((kind, tally))
        return list(groups.values())

    @property
    def ops(self) -> list[OpCoverage]:
        """The costliest first."""
        found = []
        for group in self._grouped(lambda kind: kind[:4]):
            kinds, tallies = zip(*group, strict=True)
            shared = {key: getattr(kinds[0], key) for key in ("device", "op", "route", "reason")}
            calls, seconds = sum(x.calls for x in tallies), sum(x.seconds for x in tallies)
            found.append(OpCoverage(**shared, calls=calls, seconds=seconds))
        return sorted(found, key=lambda each: -each.seconds)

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
                        has_kernel=any(
                            x.has_kernel or x.route in ("native", "adapted") for x, _ in group
                        ),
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
        return text_of(self.ops, self.suggestions)


def coverage(*devices: str | Device) -> Coverage:
    """Within the block, each op on these devices (or on all) is waited for, timed and counted."""
    return Coverage(devices)
