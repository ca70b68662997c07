"""Shrinks a failing trial, shows it, and names the likely kind of fault."""

import dataclasses
import time
from collections.abc import Iterator
from typing import Any

from device_sdk import layout as views
from device_sdk.conformance import kernel_cases, symptoms
from device_sdk.conformance.context import Context
from device_sdk.conformance.kernel_cases import Outcome
from device_sdk.conformance.result import CaseUnsupported
from device_sdk.conformance.symptoms import show, wrong_elements
from device_sdk.conformance.trial import Recipe, Trial
from device_sdk.errors import Error

#: For shrinking one failure: of this process's CPU time, and on a busy machine or a slow device.
_CPU_SECONDS, _SECONDS = 1.5, 10

_BY_TWIST = {
    "bad_index": "an index out of range goes unnoticed, or touches memory",
    "huge": "a 32-bit index or launch grid overflows",
    "repeated": "an executable remembers a scalar, handle or offset of an earlier launch",
    "stalled": "the kernel does not wait its turn on the stream, or keeps a pointer into the call",
    "concurrent": "launches of one executable share state",
}


def _simpler(recipe: Recipe) -> Iterator[Recipe]:
    variant, choices = recipe.variant, list(recipe.choices or ())
    for change in ({"twist": ""}, {"layout": "dense"}, {"layout": "offset"}, {"values": "plain"}):
        simpler = variant._replace(**change)
        if simpler != variant and (variant.layout, simpler.layout) != ("dense", "offset"):
            yield dataclasses.replace(recipe, variant=simpler)
    for position, value in enumerate(choices):
        for smaller in sorted({1, 2, 3, value // 2, value * 3 // 4, value - 1} - {-1}):
            if smaller < value:
                replaced = [*choices[:position], smaller, *choices[position + 1 :]]
                yield dataclasses.replace(recipe, choices=replaced)


def _has_empty_operand(trial: Trial) -> bool:
    return not all(memory.layout.size for memory in trial.memories)


def _still_failing(
    context: Context, recipe: Recipe, than: Recipe, *, empty: bool
) -> Outcome | None:
    """Other shapes get other values, so a fault that depends on them takes several tries."""
    for reroll in range(than.reroll, than.reroll + (2 if recipe.variant.values == "plain" else 40)):
        try:
            trial = Trial(dataclasses.replace(recipe, reroll=reroll), context.device)
            if recipe.variant == than.variant and trial.choices >= list(than.choices or ()):
                return None
            if _has_empty_operand(trial) and not empty:
                return None  # it would look like a fault in handling empty operands
            outcome = kernel_cases.run(context, trial)
        except (CaseUnsupported, Error, ValueError):  # the choices make no valid call
            return None
        if outcome.verdict:
            return outcome
    return None


def shrink(context: Context, outcome: Outcome) -> Outcome:
    budget, deadline = time.process_time() + _CPU_SECONDS, time.monotonic() + _SECONDS
    while not outcome.trial.recipe.variant.is_huge:
        recipe = dataclasses.replace(outcome.trial.recipe, choices=outcome.trial.choices)
        candidates = (
            _still_failing(context, simpler, recipe, empty=_has_empty_operand(outcome.trial))
            for simpler in _simpler(recipe)
            if time.process_time() < budget and time.monotonic() < deadline
        )
        smaller = next(filter(None, candidates), None)
        if smaller is None:
            break
        outcome = smaller
    return outcome


def likely_fault(outcome: Outcome, *, shrunk: bool) -> str:
    """Once shrunk, whatever is still unusual about a trial is needed for its failure."""
    trial, route, verdict = outcome
    assert verdict
    variant = trial.recipe.variant
    shapes = [memory.layout.shape for memory in trial.memories]
    if verdict.mismatch is None and variant.twist not in ("bad_index", "huge"):
        fault = "a call failed"
        if verdict.message.startswith("it "):
            fault = "an input is overwritten" if "changed" in verdict.message else "a stray write"
    elif variant.twist and (shrunk or variant.twist in ("bad_index", "huge")):
        fault = _BY_TWIST[variant.twist]
    elif variant.layout != "dense" and (shrunk or variant.is_huge):
        fault = symptoms.BY_LAYOUT.get(variant.layout, symptoms.BY_STRIDES)
    elif _has_empty_operand(trial):
        fault = "an empty operand is mishandled"
    elif shrunk and max(map(len, shapes)) > 4:
        fault = "a limit on the rank that prepare does not declare"
    else:
        plain, mismatch = variant.values == "plain", verdict.mismatch
        fault = symptoms.by_values(mismatch, trial.poison, plain=plain) if mismatch else ""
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
    trial, _, verdict = outcome
    attributes = trial.op.lower(trial.operands, trial.keywords)[0].attributes
    keywords = "".join(f", {key}={value}" for key, value in attributes.items())
    lines = [f"{trial.recipe.variant.conditions}{keywords}"]
    if trial.recipe.variant.twist == "huge":
        return lines

    def placed(name: str, memory: Any) -> str:
        where = f"strides {memory.layout.strides}, offset {memory.offset}"
        return f"{name}: {views.describe(memory.layout)}, {where}"

    for spec, memory, x in zip(trial.op.inputs, trial.inputs, trial.operands, strict=False):
        lines.append(f"{placed(spec.name, memory)}\n{show(x)}" if memory else f"{spec.name}: {x}")
    for name, memory in zip(trial.op.outputs, trial.outputs, strict=True):
        lines.append(placed(name, memory) + ", in place" * (memory in trial.inputs))
    if verdict and verdict.mismatch:
        lines.append(f"expected:\n{show(verdict.mismatch.expected)}")
        lines.append(f"actual:\n{show(verdict.mismatch.actual)}")
        named = {spec.name: x for spec, x in zip(trial.op.inputs, trial.operands, strict=False)}
        lines.append(wrong_elements(verdict.mismatch, named))
    return lines
