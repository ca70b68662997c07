"""Runs the kernel cases: each variant of each op and dtype, with host fallback off."""

import contextlib
import dataclasses
import functools
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from device_sdk import dtypes
from device_sdk._native import Array
from device_sdk.compiler import planner
from device_sdk.compiler.steps import Plan
from device_sdk.conformance import huge, stall
from device_sdk.conformance.cases import VARIANTS
from device_sdk.conformance.compare import Profile
from device_sdk.conformance.context import Context
from device_sdk.conformance.result import CaseUnsupported
from device_sdk.conformance.trial import Recipe, Trial, Verdict
from device_sdk.errors import DeviceLostError, Error, OutOfMemoryError, OutOfRangeError
from device_sdk.ops import CATALOGUE
from device_sdk.runtime import transfer
from device_sdk.runtime.device import Device

#: The kernels level demands every primitive in these, as far as it is defined for them.
CORE_DTYPES = (dtypes.bool_, dtypes.int32, dtypes.int64, dtypes.uint32, dtypes.float32)


class Outcome(NamedTuple):
    trial: Trial
    route: str
    verdict: Verdict | None


def recipe_of(context: Context) -> Recipe:
    name, dtype, number = context.case.split("/")
    op, turn = context.device._plugin.op(name), int(number)
    return Recipe(op, np.dtype(dtype), VARIANTS[turn], tuple(context.entropy()), turn)


def is_core(trial: Trial) -> bool:
    """Whether the kernels level demands this trial."""
    involved = (trial.recipe.dtype, trial.outputs[0].layout.dtype)
    return not trial.recipe.variant.is_huge and all(dtype in CORE_DTYPES for dtype in involved)


def profile_of(context: Context, recipe: Recipe) -> Profile:
    return context.profile(recipe.op, recipe.dtype)


@functools.cache
def _ordinary_call_declined(device: Device, name: str, dtype: dtypes.DType, turn: int) -> str:
    """Why the plugin runs neither of two plain calls of an op; empty if it runs one."""
    reason = "no kernel"
    for attempt in range(2):
        trial = Trial(Recipe(device._plugin.op(name), dtype, VARIANTS[0], (attempt,), turn), device)
        trial.upload()
        try:
            if trial.plan().route != "trivial":
                return ""
        except CaseUnsupported as declined:
            reason = str(declined)
    return reason


@functools.cache
def _divides_inexactly(device: Device) -> bool:
    a, b = np.random.default_rng(0).uniform(1, 256, (2, 4096)).astype(np.float32)
    operands = [transfer.from_host(Array, device, x) for x in (a, b)]
    plan = planner.plan(CATALOGUE["divide"], device, operands, (), {})
    return not plan.fallbacks and bool(
        np.any(transfer.read(plan.program.run(device, *operands)) != a / b)
    )


def _excuse_inexact_division(trial: Trial, route: str, verdict: Verdict | None) -> None:
    """The bound of divide allows what that of quantize does not, so neither kernel is at fault."""
    rounds = trial.op.name in ("quantize", "dynamic_quantize")
    if (
        rounds
        and verdict
        and verdict.mismatch
        and route == "decomposition"
        and _divides_inexactly(trial.device)
    ):
        raise CaseUnsupported("its decomposition needs a correctly rounded divide")


def _run_once(context: Context, trial: Trial, plan: Plan) -> Verdict | None:
    plan.program.run(trial.device, *trial.arguments())
    return trial.judge(profile_of(context, trial.recipe))


def _siblings(trial: Trial, count: int) -> list[Trial]:
    """Trials that the same program serves, with other values in other memory."""
    rerolls = range(trial.recipe.reroll + 100, trial.recipe.reroll + 100 + count)
    return [Trial(dataclasses.replace(trial.recipe, reroll=n), trial.device) for n in rerolls]


def _repeated(context: Context, trial: Trial, plan: Plan) -> Verdict | None:
    """An executable must not remember the handles, offsets or scalars of an earlier launch."""
    (earlier,) = _siblings(trial, 1)
    earlier.upload()
    plan.program.run(trial.device, *earlier.arguments())
    return _run_once(context, trial, plan)


def _stalled(context: Context, trial: Trial, plan: Plan) -> Verdict | None:
    """The operands arrive behind other work, on a second stream, so an early kernel reads zeros.

    A second launch follows at once, and overwrites whatever the first failed to copy.
    """
    (later,) = _siblings(trial, 1)
    later.upload()
    trial.device.synchronize()

    def queue() -> None:
        for memory in trial.memories:
            memory.restore()
        for each in (trial, later):
            plan.program.run(trial.device, *each.arguments())

    for memory in trial.memories:
        memory.wipe()
    trial.device.synchronize()
    with trial.device.create_stream() as stream:
        stall.behind_copies(context, stream, queue)
        return trial.judge(profile_of(context, trial.recipe))


def _concurrent(context: Context, trial: Trial, plan: Plan) -> Verdict | None:
    """Threads launch one executable on streams of their own."""

    def work(own: Trial) -> Verdict | None:
        with trial.device.create_stream():
            own.upload()
            arguments = own.arguments()
            for _ in range(6):
                plan.program.run(trial.device, *arguments)
            return own.judge(profile_of(context, trial.recipe))

    with ThreadPoolExecutor(2) as threads:
        verdicts = list(threads.map(work, [trial, *_siblings(trial, 1)]))
    return next(filter(None, verdicts), None)


def _bad_index(context: Context, trial: Trial, plan: Plan) -> Verdict | None:
    try:
        plan.program.run(trial.device, *trial.arguments())
        trial.device.synchronize()
    except OutOfRangeError:
        for memory in trial.memories:
            memory.array._salvage()
        return trial.damage()[1]
    return Verdict("an index out of range was not reported as DSDK_INDEX_ERROR")


def _huge(context: Context, trial: Trial, plan: Plan) -> Verdict | None:
    return huge.run(trial, profile_of(context, trial.recipe))


_TWISTS = {
    "": _run_once,
    "repeated": _repeated,
    "stalled": _stalled,
    "concurrent": _concurrent,
    "bad_index": _bad_index,
    "huge": _huge,
}


def has_no_way(context: Context, recipe: Recipe) -> bool:
    """Whether the op cannot run on the device whatever its operands, so that no trial is needed."""
    op, kernels = recipe.op, context.device._plugin.kernels
    if context.plugin.compiler:
        return False
    return (op.qualified_name, op.version) not in kernels and not (op.decomposition and kernels)


def run(context: Context, trial: Trial) -> Outcome:
    """Raises CaseUnsupported if the plugin declines, or if the host would have to compute."""
    recipe, route = trial.recipe, ""
    try:
        trial.upload()
        plan = trial.plan()
        route = plan.route
        # No kernel is involved in an empty result: that counts only if the op works otherwise.
        key = (trial.device, recipe.op.name, recipe.dtype, recipe.turn * (recipe.op.name == "cast"))
        if route == "trivial" and (reason := _ordinary_call_declined(*key)):
            raise CaseUnsupported(reason)
        verdict = _TWISTS[recipe.variant.twist](context, trial, plan)
        _excuse_inexact_division(trial, route, verdict)
        if verdict is None and recipe.pick + 1 < trial.picks:
            following = dataclasses.replace(recipe, pick=recipe.pick + 1)
            return run(context, Trial(following, trial.device))
        return Outcome(trial, route, verdict)
    except (DeviceLostError, KeyboardInterrupt):
        raise
    except Error as error:
        with contextlib.suppress(Error):
            trial.device.synchronize()
        if recipe.variant.is_huge and isinstance(error, OutOfMemoryError):
            raise CaseUnsupported("the device has too little memory") from None
        return Outcome(trial, route, Verdict(str(error)))
