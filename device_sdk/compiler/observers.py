"""Lets tools stand around the steps of every program, on every thread, while they are in use."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from device_sdk._native import Executable, Program
from device_sdk.compiler.steps import Selection, Step
from device_sdk.runtime.device import Device


class Observer(Protocol):
    def _observes(self, device: Device) -> bool: ...

    def _observe(
        self, device: Device, steps: Sequence[Step], selections: Sequence[Selection]
    ) -> list[Step]:
        """The steps that are to run in place of a program's own."""


#: Plans are cached, so whoever changes this also calls `dispatch.clear_cache`.
active: list[Observer] = []


def as_function(device: Device, step: Step) -> Callable[..., None]:
    """What does a step, given its operands as a program gives them to a Python step."""
    if not isinstance(step.action, Executable):
        assert callable(step.action)
        return step.action
    values = step.values
    scalars = [(i, v.dtype, None) for i, v in enumerate(values) if v and v.is_scalar]
    cells = {scalar[0]: cell for cell, scalar in enumerate(scalars)}
    places = tuple(
        v and (-1 if i in cells else i, cells.get(i, -1), 0, v.layout) for i, v in enumerate(values)
    )
    program = Program(len(values), (), tuple(scalars), ((step.action, places),), ())

    def launch(*operands: Any) -> None:
        arguments = list(operands)
        for position, dtype, _ in scalars:
            arguments[position] = np.frombuffer(operands[position], dtype)[0].item()
        program.run(device, *arguments)

    return launch
