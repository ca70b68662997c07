"""The validation layer: DEVICE_SDK_VALIDATE=1 checks the contract of every kernel launch.

Each launch runs on guarded copies of its operands, with poisoned outputs, and is waited for. So
a kernel that strays, changes an input or leaves an element unwritten is named at once, before it
damages the program's own tensors.
"""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from device_sdk import layout as views
from device_sdk._native import Array
from device_sdk.compiler import observers
from device_sdk.compiler.steps import Step
from device_sdk.errors import DeviceError, InvalidArgumentError
from device_sdk.runtime import transfer
from device_sdk.runtime.device import Device
from device_sdk.runtime.guard_bytes import POISONS, Guarded


def is_enabled() -> bool:
    text = os.environ.get("DEVICE_SDK_VALIDATE", "").strip().lower()
    if text not in ("", "0", "false", "off", "no", "1", "true", "on", "yes"):
        raise InvalidArgumentError(f"DEVICE_SDK_VALIDATE must be 0 or 1, not {text!r}")
    return text in ("1", "true", "on", "yes")


def guarded(device: Device, step: Step) -> Step:
    """The step, with its executable launched under guard."""
    return step._replace(action=_GuardedLaunch(device, step))


class _GuardedLaunch:
    def __init__(self, device: Device, step: Step) -> None:
        self.launch = observers.as_function(device, step)
        self.name, self.first = step.name, len(step.inputs)
        self.values = step.values
        self.counted = bool(step.op and step.op.counted)
        # Within a graph, there is no telling how much of an output a count covers.
        self.complete = not any(node.op and node.op.counted for node in step.nodes)
        if step.op:
            self.names = [spec.name for spec in step.op.inputs] + list(step.op.outputs)
        else:
            self.names = [f"input {i}" for i in range(self.first)]
            self.names += [f"output {i}" for i in range(len(step.outputs))]

    def __call__(self, *operands: Any) -> None:
        first = self.first
        outputs = operands[first:]
        results = self._launch(operands, POISONS[0])
        # An element that equals the poison may be a true result: a second poison tells.
        suspects = [_filled_with(x, POISONS[0]) for x in self._defined(results)]
        if self.complete and any(mask.any() for mask in suspects):
            again = self._defined(self._launch(operands, POISONS[1]))
            for name, mask, x in zip(self.names[first:], suspects, again, strict=True):
                if len(unwritten := np.argwhere(mask & _filled_with(x, POISONS[1]))):
                    self._fail(outputs[0], f"did not write {name}{unwritten[0].tolist()}")
        for name, output, result in zip(self.names[first:], outputs, results, strict=True):
            if result.dtype == np.bool_ and (result.view(np.uint8) > 1).any():
                self._fail(output, f"wrote a bool that is neither 0 nor 1 to {name}")
            transfer.write(output, result)

    def _defined(self, results: list[Any]) -> list[Any]:
        return [results[0][: max(int(results[1]), 0)], results[1]] if self.counted else results

    def _launch(self, operands: Sequence[Any], poison: int) -> list[Any]:
        first = self.first
        copies: dict[int, Guarded] = {}
        arguments = list(operands)
        for i, (operand, value) in enumerate(zip(operands, self.values, strict=True)):
            if value and isinstance(operand, Array):
                twins = (c for j, c in copies.items() if operand._relation(operands[j]) == 1)
                twin = next(twins, None)
                contents = transfer.read_span(operand) if i < first else None
                copies[i] = twin or Guarded.like(operand, value.alignment, contents, poison)
                arguments[i] = copies[i].array
        written = [copies[i] for i in range(first, len(operands))]
        for i, copy in copies.items():
            if operands[i]._constant:
                copy.array._freeze()
        self.launch(*arguments)
        seen = {i: copy.inspect(writable=copy in written) for i, copy in copies.items()}
        for i, (_, damage) in seen.items():
            if damage:
                self._fail(operands[i], f"{damage} {self.names[i]}")
        return [seen[i][0] for i in range(first, len(operands))]

    def _fail(self, operand: Array, fault: str) -> None:
        shown = ", ".join(views.describe(v.layout) for v in self.values[: self.first] if v)
        raise DeviceError(f"{operand.device}: validation: {self.name}({shown}) {fault}")


def _filled_with(values: Any, byte: int) -> Any:
    raw = np.ascontiguousarray(values).view(np.uint8).reshape(*values.shape, values.itemsize)
    return (raw == byte).all(axis=-1)
