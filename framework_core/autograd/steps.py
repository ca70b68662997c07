"""Records several ops as one step, which has a gradient rule of its own."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

from device_sdk.host.interception import EVERY_OP, RECORDING, intercepting, interception_flags
from framework_core.autograd.formula import Rule
from framework_core.autograd.graph import Call, Edge
from framework_core.core.tensor import Tensor


def unrecorded() -> AbstractContextManager[Any]:
    """For the step's ops, which neither autograd nor autocast may see."""
    return intercepting(RECORDING | EVERY_OP, 0)


def as_one_step(
    name: str, rule: Rule, result: Tensor, operands: Mapping[str, Tensor | None], **values: Any
) -> Tensor:
    """Returns `result`, a new tensor. The rule's formulas can read `operands` and `values`."""
    given = list(operands.values())
    tracked = {i: x for i, x in enumerate(given) if x is not None and x.requires_grad}
    if tracked and interception_flags() & RECORDING:
        edges = {position: Edge.of(x, name) for position, x in tracked.items()}
        saved = {key: x for key, x in operands.items() if x is not None}
        values |= dict.fromkeys(operands, None)
        values["layouts"] = [None if x is None else x._layout for x in given]
        result._tracker = Call(name, result, rule, edges, values, saved)
    return result
