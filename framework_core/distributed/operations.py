"""Collectives as ops: each runs at once, or becomes an operation of the graph that is traced.

A graph holds a `_Call`, which its program calls with dense arrays on every run.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from device_sdk.host import Array, Device
from device_sdk.host.collectives import Collective, Kind, Reduction
from device_sdk.host.interception import current_tracer
from framework_core.core.per_call import untraced
from framework_core.distributed import job
from framework_core.distributed.groups import Group

#: What waits for each collective that a running program has started, by where its array lies.
_started: dict[tuple[int, int], Callable[[], None]] = {}


@dataclass(frozen=True, repr=False)
class _Call:
    group: Group

    def __repr__(self) -> str:
        is_world = self.group is job.current().world
        named = [] if is_world else [f"group={list(self.group.ranks)}"]
        return ", ".join([*self._details(), *named]) or "group=None"

    def _details(self) -> list[str]:
        return []


@dataclass(frozen=True, repr=False)
class _Run(_Call):
    #: For each collective: its kind, whether it has a source and a target, its reduction and peer.
    forms: tuple[tuple[Kind, bool, bool, Reduction, int], ...]

    def _details(self) -> list[str]:
        details = []
        for kind, _, _, reduction, peer in self.forms:
            if kind in (Kind.ALL_REDUCE, Kind.REDUCE, Kind.REDUCE_SCATTER):
                details.append(f"op={reduction.name.lower()}")
            if kind in (Kind.REDUCE, Kind.BROADCAST):
                details.append(f"root={peer}")
            if kind in (Kind.SEND, Kind.RECEIVE):
                details.append(f"{'to' if kind is Kind.SEND else 'from'}={peer}")
        return details

    def _collectives(self, arrays: tuple[Array, ...]) -> list[Collective]:
        """The sources come first. One array serves a collective in place as both."""
        count = sum(form[1] for form in self.forms)
        sources, targets = iter(arrays), iter(arrays[count:] or arrays)
        return [
            Collective(
                kind, next(sources) if src else None, next(targets) if dst else None, op, peer
            )
            for kind, src, dst, op, peer in self.forms
        ]

    def __call__(self, *arrays: Array) -> None:
        self.group._run(*self._collectives(arrays))


class _Start(_Run):
    def __call__(self, *arrays: Array) -> None:
        _started[arrays[0]._block, arrays[0]._offset] = self.group._start(
            *self._collectives(arrays)
        )


class _Wait(_Call):
    def __call__(self, x: Array) -> None:
        if wait := _started.pop((x._block, x._offset), None):  # empty arrays all lie in one place
            wait()


class _Barrier(_Call):
    def __call__(self) -> None:
        self.group._barrier(job.current().device)


def _forms(*collectives: Collective) -> tuple[tuple[Kind, bool, bool, Reduction, int], ...]:
    return tuple(
        (x.kind, x.src is not None, x.dst is not None, x.reduction, x.peer) for x in collectives
    )


def run(group: Group, *collectives: Collective) -> None:
    """One collective, or any sends and receives."""
    if (tracer := current_tracer()) is None:
        return group._run(*collectives)
    sources = [x.src for x in collectives if x.src is not None]
    targets = [x.dst for x in collectives if x.dst is not None]
    first, call = collectives[0], _Run(group, _forms(*collectives))
    name = first.kind.name.lower() if len(collectives) == 1 else "exchange"
    device = [*sources, *targets][0].device
    if first.src is first.dst:
        tracer.deliver(first.dst, *tracer.communicate(name, device, call, sources))
    else:
        tracer.communicate(name, device, call, sources, targets)
    return None


def barrier(group: Group) -> None:
    if (tracer := current_tracer()) is None:
        return _Barrier(group)()
    device = tracer.graph.device if tracer.graph else job.current().device
    tracer.communicate("barrier", device, _Barrier(group), [], [])
    return None


class Pending:
    """A collective that was started. Leave its tensor alone until `wait` has returned."""

    def __init__(self, device: Device, wait: Callable[[], None] | None = None) -> None:
        self._device, self._wait = device, wait

    def wait(self) -> None:
        """Orders the current stream's later work after the collective."""
        tracer = current_tracer()
        if tracer is not None and self in tracer.pending:
            tracer.pending.pop(self)()
        elif self._wait is not None:
            with untraced():
                self._wait()
                if tracer is not None:  # so that a replay on another stream is after it too
                    tracer.switch_to(self._device.current_stream())


def start(group: Group, collective: Collective) -> Pending:
    """For a collective in place."""
    x: Any = collective.dst
    if (tracer := current_tracer()) is None:
        return Pending(x.device, group._start(collective))
    name, pending = f"start_{collective.kind.name.lower()}", Pending(x.device)
    started = tracer.communicate(name, x.device, _Start(group, _forms(collective)), [x])
    tracer.pending[pending] = lambda: tracer.deliver(
        x, *tracer.communicate("wait", x.device, _Wait(group), started)
    )
    return pending
