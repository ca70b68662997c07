"""Shrinks a failing test, shows it, and names the likely kind of fault."""

import dataclasses
import math
import re
import time
from collections.abc import Iterator
from typing import Any

from device_sdk import layout as views
from device_sdk.conformance.cases import kernels
from device_sdk.conformance.cases.kernels import Outcome
from device_sdk.conformance.harness import diagnosis
from device_sdk.conformance.harness.context import Context
from device_sdk.conformance.harness.diagnosis import show, wrong_elements
from device_sdk.conformance.harness.kernel_tests import KernelParams, KernelTest
from device_sdk.conformance.harness.result import CaseUnsupported
from device_sdk.errors import Error

#: For shrinking one failure: of this process's CPU time, and on a busy machine or a slow device.
_CPU_SECONDS, _SECONDS = 1.5, 10

_BY_MODE = {
    "bad_index": "an index out of range goes unnoticed, or touches memory",
    "huge": "a 32-bit index or launch grid overflows; if by design, declare `index_bits=32`",
    "repeated": "an executable remembers a scalar, handle or offset of an earlier launch",
    "stalled": "the kernel does not wait its turn on the stream, or keeps a pointer into the call",
    "concurrent": "launches of one executable share state",
    "recovering": "a bad index goes unnoticed, or leaves state behind",
    "rewritten": "something that was derived from an operand is kept after the operand changed",
    "constant": "what is kept of a constant is found again for another one, or is wrong",
    "frozen": "the path for constant operands is wrong",
    **dict.fromkeys(
        ("short_run", "long_run", "longer_run"),
        "launches leave state behind, share it, or overrun a ring buffer or a counter",
    ),
}


def _simpler(params: KernelParams) -> Iterator[KernelParams]:
    variant, choices = params.variant, list(params.choices or ())
    for change in ({"mode": ""}, {"layout": "dense"}, {"layout": "offset"}, {"values": "plain"}):
        simpler = variant._replace(**change)
        if params.scalars and simpler.layout != variant.layout:
            continue
        if simpler != variant and (variant.layout, simpler.layout) != ("dense", "offset"):
            yield dataclasses.replace(params, variant=simpler)
    for position, value in enumerate(choices):
        for smaller in sorted({1, 2, 3, value // 2, value * 3 // 4, value - 1} - {-1}):
            if smaller < value:
                replaced = [*choices[:position], smaller, *choices[position + 1 :]]
                yield dataclasses.replace(params, choices=replaced)


def _has_empty_operand(test: KernelTest) -> bool:
    return not all(memory.layout.size for memory in test.memories)


def _still_failing(
    context: Context, params: KernelParams, than: KernelParams, *, empty: bool
) -> Outcome | None:
    """Other shapes get other values, so a fault that depends on them takes several tries."""
    tries = 2 if params.variant.values == "plain" else 6 if params.variant.is_searched else 40
    for redraw in range(than.redraw, than.redraw + tries):
        try:
            test = KernelTest(dataclasses.replace(params, redraw=redraw), context.device)
            if params.variant == than.variant and test.choices >= list(than.choices or ()):
                return None
            if _has_empty_operand(test) and not empty:
                return None  # it would look like a fault in handling empty operands
            outcome = kernels.run(context, test)
        except (CaseUnsupported, Error, ValueError):  # the choices make no valid call
            return None
        if outcome.failure:
            return outcome
    return None


def shrink(context: Context, outcome: Outcome) -> Outcome:
    budget, deadline = time.process_time() + _CPU_SECONDS, time.monotonic() + _SECONDS
    while not outcome.test.params.variant.is_huge:
        params = dataclasses.replace(outcome.test.params, choices=outcome.test.choices)
        candidates = (
            _still_failing(context, simpler, params, empty=_has_empty_operand(outcome.test))
            for simpler in _simpler(params)
            if time.process_time() < budget and time.monotonic() < deadline
        )
        smaller = next(filter(None, candidates), None)
        if smaller is None:
            break
        outcome = smaller
    return outcome


def likely_fault(outcome: Outcome, *, shrunk: bool) -> str:
    """Once shrunk, whatever is still unusual about a test is needed for its failure."""
    test, route, failure = outcome
    assert failure
    variant = test.params.variant
    shapes = [memory.layout.shape for memory in test.memories]
    if failure.fault:
        fault = failure.fault
    elif failure.mismatch is None and variant.mode not in ("bad_index", "huge"):
        is_damage = re.match(r"(with .*: )?it ", failure.message)
        fault = diagnosis.by_damage(failure.message) if is_damage else "a call failed"
    elif variant.mode and (shrunk or variant.mode in ("bad_index", "huge")):
        fault = _BY_MODE[variant.mode]
    elif variant.layout != "dense" and (shrunk or variant.is_huge):
        fault = diagnosis.BY_LAYOUT.get(variant.layout, diagnosis.BY_STRIDES)
    elif _has_empty_operand(test):
        fault = "an empty operand is mishandled"
    elif shrunk and max(map(len, shapes)) > 4:
        fault = "a limit on the rank that prepare does not declare"
    else:
        plain, mismatch = variant.values == "plain", failure.mismatch
        fault = diagnosis.by_values(mismatch, test.poison, plain=plain) if mismatch else ""
        if shrunk and max(map(math.prod, shapes)) > 255 and variant.is_searched:
            fault += (
                "; " * bool(fault) + "it needs this size: a narrow field, a grid or a fast path"
            )
        if not fault and shrunk and max(max(shape, default=0) for shape in shapes) > 7:
            fault = "a tail, a partial tile or a lane of a reduction is lost"
    others = {
        "adapted": "; the copy kernel ran too",
        "graph": "; it ran as a compiled graph",
        "decomposition": "; it ran as other ops",
    }
    return (fault or "a wrong result") + others.get(route, "")


def details(outcome: Outcome) -> list[str]:
    """The call, its operands, and the expected and actual values."""
    test, _, failure = outcome
    attributes = test.op.lower(test.operands, test.keywords)[0].attributes
    keywords = "".join(f", {key}={value}" for key, value in attributes.items())
    lines = [f"{test.params.variant.conditions}{keywords}"]
    if call := test.params.call:
        lines[0] += f"; from a call of {call.model}"
    if test.params.variant.mode == "huge":
        return lines

    def described(name: str, memory: Any) -> str:
        where = f"strides {memory.layout.strides}, offset {memory.offset}"
        return f"{name}: {views.describe(memory.layout)}, {where}"

    for spec, memory, x in zip(test.op.inputs, test.inputs, test.operands, strict=False):
        lines.append(
            f"{described(spec.name, memory)}\n{show(x)}" if memory else f"{spec.name}: {x}"
        )
    for name, memory in zip(test.op.outputs, test.outputs, strict=True):
        lines.append(described(name, memory) + ", in place" * (memory in test.inputs))
    if failure and failure.mismatch:
        lines.append(f"expected:\n{show(failure.mismatch.expected)}")
        lines.append(f"actual:\n{show(failure.mismatch.actual)}")
        named = {spec.name: x for spec, x in zip(test.op.inputs, test.operands, strict=False)}
        lines.append(wrong_elements(failure.mismatch, named))
    return lines
