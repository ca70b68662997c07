"""Runs the kernel cases: each variant of each op and dtype, with host fallback off."""

import contextlib
import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from device_sdk import dtypes
from device_sdk._native import Array
from device_sdk.compiler import planner
from device_sdk.compiler.steps import Plan
from device_sdk.conformance.cases import huge, sequences
from device_sdk.conformance.cases.variants import VARIANTS
from device_sdk.conformance.harness.context import Context
from device_sdk.conformance.harness.kernel_tests import (
    OWN_ROUTES,
    Failure,
    KernelParams,
    KernelTest,
)
from device_sdk.conformance.harness.result import CaseUnsupported
from device_sdk.errors import DeviceLostError, Error, OutOfMemoryError
from device_sdk.ops import CATALOGUE
from device_sdk.runtime import transfer
from device_sdk.runtime.device import Device

#: The kernels level demands every primitive in these, as far as it is defined for them.
CORE_DTYPES = (dtypes.bool_, dtypes.int32, dtypes.int64, dtypes.uint32, dtypes.float32)


class Outcome(NamedTuple):
    test: KernelTest
    route: str
    failure: Failure | None


def params_of(context: Context) -> KernelParams:
    name, dtype, number = context.case.split("/")
    op, turn = context.device._plugin.op(name), int(number)
    return KernelParams(op, np.dtype(dtype), VARIANTS[turn], tuple(context.entropy()), turn)


def is_core(test: KernelTest) -> bool:
    """Whether the kernels level demands this test."""
    involved = (test.params.dtype, test.outputs[0].layout.dtype)
    return not test.params.variant.is_huge and all(dtype in CORE_DTYPES for dtype in involved)


@functools.cache
def _ordinary_call_declined(device: Device, name: str, dtype: dtypes.DType, turn: int) -> str:
    """Why the plugin runs neither of two plain calls of an op; empty if it runs one."""
    reason = "no kernel"
    for attempt in range(2):
        test = KernelTest(
            KernelParams(device._plugin.op(name), dtype, VARIANTS[0], (attempt,), turn), device
        )
        test.upload()
        try:
            if test.plan().route != "trivial":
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


def _excuse_inexact_division(test: KernelTest, route: str) -> None:
    """The bound of divide allows what that of quantize does not, so neither kernel is at fault."""
    rounds = test.op.name in ("quantize", "dynamic_quantize")
    if rounds and route == "decomposition" and _divides_inexactly(test.device):
        raise CaseUnsupported("its decomposition needs a correctly rounded divide")


def _excuse_narrowed_bits(test: KernelTest, route: str) -> None:
    """In use, the host's range check would send it to the host."""
    as_int64 = test.op.name == "signbit" and test.params.dtype == dtypes.float64
    if as_int64 and route == "decomposition" and test.device.info.narrows_int64:
        raise CaseUnsupported("its decomposition needs all 64 bits of an int64")


def _huge(context: Context, test: KernelTest, plan: Plan) -> Failure | None:
    return huge.run(test, sequences.profile_of(context, test))


_MODES = {**sequences.MODES, "huge": _huge}


def cannot_run(context: Context, params: KernelParams) -> bool:
    """Whether the op cannot run on the device whatever its operands, so that no test is needed."""
    op, kernels = params.op, context.device._plugin.kernels
    if context.plugin.compiler:
        return False
    return (op.qualified_name, op.version) not in kernels and not (op.decomposition and kernels)


def run(context: Context, test: KernelTest) -> Outcome:
    """Raises CaseUnsupported if the plugin declines, or if the host would have to compute."""
    params, route = test.params, ""
    try:
        test.upload()
        plan = test.plan()
        route = plan.route
        if params.variant.is_searched and route not in OWN_ROUTES:
            raise CaseUnsupported("no kernel")
        # No kernel is involved in an empty result: that counts only if the op works otherwise.
        key = (test.device, params.op.name, params.dtype, params.turn * (params.op.name == "cast"))
        if route == "trivial" and (reason := _ordinary_call_declined(*key)):
            raise CaseUnsupported(reason)
        failure = _MODES[params.variant.mode](context, test, plan)
        if failure and failure.mismatch:
            _excuse_inexact_division(test, route)
            _excuse_narrowed_bits(test, route)
        if failure is None and params.pick + 1 < test.picks:
            following = dataclasses.replace(params, pick=params.pick + 1)
            return run(context, KernelTest(following, test.device))
        return Outcome(test, route, failure)
    except (DeviceLostError, KeyboardInterrupt):
        raise
    except Error as error:
        with contextlib.suppress(Error):
            test.device.synchronize()
        may_be_large = params.variant.is_huge or params.variant.is_searched
        if may_be_large and isinstance(error, OutOfMemoryError):
            raise CaseUnsupported("the device has too little memory") from None
        return Outcome(test, route, Failure(str(error)))
