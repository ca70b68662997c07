"""Lets a framework see ops before they run: to record gradients, to cast, or to trace a graph.

A call goes to the interceptor first, then to the thread's tracer, and only then to the device.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from device_sdk._native import (
    Array,
    current_tracer,
    first_in_doubt,
    swap_interception,
    swap_tracer,
)
from device_sdk.compiler import selection
from device_sdk.ops.definition import OpDef, Signature
from device_sdk.runtime.origins import located, location, skip_package

__all__ = [
    "EVERY_OP",
    "RECORDING",
    "check_outs",
    "current_tracer",
    "first_in_doubt",
    "intercepting",
    "interception_flags",
    "located",
    "location",
    "set_interceptor",
    "skip_package",
    "tracing",
]

#: Which of a thread's ops the interceptor gets: those on an array with a `_tracker`, or all.
RECORDING, EVERY_OP = 1, 2


def set_interceptor(kind: type[Array], function: Callable[..., Any]) -> None:
    """`function(name, operands, keywords, flags)` takes the place of the ops bound to `kind`.

    It gets only the calls that the thread's flags ask for. Those are 0 while it runs.
    """
    setattr(kind, "_intercept", function)  # noqa: B010 - which the native op looks up


def interception_flags() -> int:
    """This thread's flags. It starts with RECORDING."""
    return swap_interception(0, 0)


@contextmanager
def intercepting(mask: int, flags: int) -> Iterator[None]:
    """Within the block, this thread's flags in `mask` are those of `flags`."""
    previous = swap_interception(mask, flags)
    try:
        yield
    finally:
        swap_interception(mask, previous)


@contextmanager
def tracing(tracer: Any) -> Iterator[None]:
    """Within the block, `tracer` stands in for the device on this thread. None ends that."""
    previous = swap_tracer(tracer)
    try:
        yield
    finally:
        swap_tracer(previous)


def check_outs(op: OpDef, signature: Signature, outs: Sequence[Array]) -> None:
    """For a tracer: raises what the host would if a call's results cannot be written to `outs`."""
    selection.check_outputs(op, signature, [(x._layout, x._constant) for x in outs])
