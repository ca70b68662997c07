"""Workspaces that hold poison, between guard bytes."""

import contextlib
from collections.abc import Iterator

import numpy as np

from device_sdk._native import Array, Executable, Layout
from device_sdk.compiler.steps import Plan
from device_sdk.runtime import transfer
from device_sdk.runtime.device import Device

_GUARD = 4096


class Workspace:
    """At an offset of just the device's alignment, which is all that the ABI promises."""

    def __init__(self, device: Device, size: int, poison: int) -> None:
        self._size, self._poison, alignment = size, poison, device.info.alignment
        self._start = alignment + _GUARD * (alignment < _GUARD)
        image = np.full(self._start + size + _GUARD, poison, np.uint8)
        self._whole = transfer.from_host(Array, device, image)
        self.array = self._part(self._start, size)

    def _part(self, start: int, size: int) -> Array:
        return self._whole._view(Layout(self._whole.dtype, (size,)), start)

    def damage(self) -> str:
        guards = {"before the start": 0, "past the end": self._start + self._size}
        for where, start in guards.items():
            now = transfer.read_span(self._part(start, _GUARD if start else self._start))
            if (now != self._poison).any():
                return f"wrote {where} of its workspace of {self._size} bytes"
        return ""


@contextlib.contextmanager
def lent(plan: Plan, device: Device, poison: int) -> Iterator[list[Workspace]]:
    """Within the block, each executable of the plan that wants a workspace gets such a one."""
    actions = {step.action for step in plan.steps if isinstance(step.action, Executable)}
    given = {x: Workspace(device, x.workspace_bytes, poison) for x in actions if x.workspace_bytes}
    try:
        for executable, workspace in given.items():
            executable.lend_workspace(workspace.array)
        yield list(given.values())
    finally:
        for executable in given:
            executable.lend_workspace(None)
