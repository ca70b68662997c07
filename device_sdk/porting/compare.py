"""Checks each kernel and compiled partition of a real program against the reference."""

import functools
import os
import shlex
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numpy as np

from device_sdk import Device, DeviceError, DeviceLostError, Error, InvalidArgumentError
from device_sdk._native import Array
from device_sdk.compiler import observers
from device_sdk.compiler.steps import Selection, Step
from device_sdk.porting.tool import Tool
from device_sdk.runtime import origins, transfer
from device_sdk.runtime.discovery import registry
from device_sdk.verify import propagation, replay, replay_file
from device_sdk.verify.compare import NumericProfile

#: Narrowing plans programs of its own, which are not to be checked again.
_narrowing = ContextVar("narrowing", default=False)


class MismatchError(DeviceError):
    """An op's result on the device is outside its bound."""

    op: str  # for a partition in which no single op is to blame, such as "graph(exp, add)"
    origin: str  # the model's node, or where a captured function was traced
    source_line: str  # of the call that was running
    path: Path | None  # of the replay file


class Comparison(Tool):
    """From `compare`."""

    def __init__(self, devices: Sequence[str | Device], folder: Path | None) -> None:
        super().__init__(devices)
        self._folder = folder
        #: How many launches were within their bounds.
        self.checked = 0

    def _observe(
        self, device: Device, steps: Sequence[Step], selections: Sequence[Selection]
    ) -> list[Step]:
        def checked(step: Step) -> Step:
            launch = observers.as_function(device, step)
            return step._replace(action=functools.partial(self._check, device, step, launch))

        return [checked(x) if x.is_launch and not _narrowing.get() else x for x in steps]

    def _check(
        self, device: Device, step: Step, launch: Callable[..., None], *operands: Any
    ) -> None:
        if not self._is_active:
            return launch(*operands)
        given, outputs = operands[: len(step.inputs)], operands[len(step.inputs) :]
        snapshot = replay.record(step, operands)
        kept = [
            (position, x, transfer.read_span(x))
            for position, x in enumerate(given)
            if isinstance(x, Array) and not x._constant and not any(map(x._relation, outputs))
        ]
        try:
            launch(*operands)
            device.current_stream().synchronize()
        except DeviceLostError:
            raise
        except DeviceError as error:
            raise self._mismatch(device, snapshot, step.name, step.origin, str(error)) from None
        profile = NumericProfile.of(device.info)
        finding = propagation.judge(*snapshot, [*map(transfer.read, outputs)], profile)
        # Bounds grow loose through products, so such a partition's nodes are tried singly too.
        is_deep = not all(node.op and node.op.elementwise for node in step.nodes)
        if len(step.nodes) > 1 and (finding or is_deep):
            _narrowing.set(True)
            try:
                snapshot, finding = replay.narrow(device, snapshot, profile) or (snapshot, finding)
            finally:
                _narrowing.set(False)
        if finding:
            name = finding.node.op.name if len(snapshot.graph.nodes) == 1 else step.name
            raise self._mismatch(device, snapshot, name, finding.node.origin, finding.summary)
        for position, x, before in kept:
            if not np.array_equal(transfer.read_span(x), before):
                fault = f"it changed its input {position}"
                raise self._mismatch(device, snapshot, step.name, step.origin, fault)
        with self._lock:
            self.checked += 1

    def _mismatch(
        self, device: Device, snapshot: replay.Snapshot, op: str, origin: str, fault: str
    ) -> MismatchError:
        origin, line = origin or origins.location(), origins.source_line()
        where = (
            origin if origin == line or "site-packages" in line else f"{origin}, run from {line}"
        )
        lines = [
            f"{device}: {op} is wrong, in launch {self.checked + 1}.",
            f"  {fault}",
            f"  at {where}",
        ]
        path = None
        if self._folder is not None:
            try:
                replay_file.save(path := replay_file.claim_path(self._folder, op), *snapshot)
                command = ["device-sdk", "check", registry.target_of(device), "--replay", str(path)]
                lines.append(f"To replay it: {shlex.join(command)}")
            except (OSError, Error) as error:
                if path is not None:
                    path.unlink(missing_ok=True)
                path = None
                lines.append(f"The call could not be saved: {error}")
        names = ",".join(dict.fromkeys(node.op.name for node in snapshot.graph.nodes))
        lines.append(f"To go on without it: DEVICE_SDK_FORCE_HOST={names}")
        mismatch = MismatchError("\n".join(lines))
        mismatch.op, mismatch.origin, mismatch.source_line, mismatch.path = op, origin, line, path
        return mismatch


def compare(*devices: str | Device, folder: str | os.PathLike[str] | None = ".") -> Comparison:
    """Within the block, every launch on these devices (or on all) is checked as it happens.

    The reference gets the launch's own inputs, so errors do not add up. The first launch that is
    out of bounds raises `MismatchError`. It is saved as a new file in `folder`, unless None.
    """
    if folder is not None and Path(folder).is_file():
        raise InvalidArgumentError(f"{folder} is a file, not a folder")
    return Comparison(devices, None if folder is None else Path(folder))
