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
from device_sdk.conformance.cases import huge
from device_sdk.conformance.cases.variants import VARIANTS
from device_sdk.conformance.harness import stall
from device_sdk.conformance.harness.context import Context
from device_sdk.conformance.harness.kernel_tests import Failure, KernelParams, KernelTest
from device_sdk.conformance.harness.result import CaseUnsupported
from device_sdk.errors import DeviceLostError, Error, OutOfMemoryError, OutOfRangeError
from device_sdk.ops import CATALOGUE
from device_sdk.runtime import transfer
from device_sdk.runtime.device import Device
from device_sdk.verify.compare import NumericProfile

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


def _profile(context: Context, test: KernelTest) -> NumericProfile:
    return context.profile(test.op, test.params.dtype)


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


def _run_once(context: Context, test: KernelTest, plan: Plan) -> Failure | None:
    plan.program.run(test.device, *test.arguments())
    return test.judge(_profile(context, test))


def _siblings(test: KernelTest, count: int) -> list[KernelTest]:
    """Tests that the same program serves, with other values in other memory."""
    redraws = range(test.params.redraw + 100, test.params.redraw + 100 + count)
    return [KernelTest(dataclasses.replace(test.params, redraw=n), test.device) for n in redraws]


def _repeated(context: Context, test: KernelTest, plan: Plan) -> Failure | None:
    """An executable must not remember the handles, offsets or scalars of an earlier launch."""
    (earlier,) = _siblings(test, 1)
    earlier.upload()
    plan.program.run(test.device, *earlier.arguments())
    return _run_once(context, test, plan)


def _stalled(context: Context, test: KernelTest, plan: Plan) -> Failure | None:
    """The operands arrive behind other work, on a second stream, so an early kernel reads zeros.

    A second launch follows at once, and overwrites whatever the first failed to copy.
    """
    (later,) = _siblings(test, 1)
    later.upload()
    test.device.synchronize()

    def queue() -> None:
        for memory in test.memories:
            memory.restore()
        for each in (test, later):
            plan.program.run(test.device, *each.arguments())

    for memory in test.memories:
        memory.wipe()
    test.device.synchronize()
    with test.device.create_stream() as stream:
        stall.behind_copies(context, stream, queue)
        return test.judge(_profile(context, test))


def _concurrent(context: Context, test: KernelTest, plan: Plan) -> Failure | None:
    """Threads launch one executable on streams of their own."""

    def work(own: KernelTest) -> Failure | None:
        with test.device.create_stream():
            own.upload()
            arguments = own.arguments()
            for _ in range(6):
                plan.program.run(test.device, *arguments)
            return own.judge(_profile(context, test))

    with ThreadPoolExecutor(2) as threads:
        failures = list(threads.map(work, [test, *_siblings(test, 1)]))
    return next(filter(None, failures), None)


def _bad_index(context: Context, test: KernelTest, plan: Plan) -> Failure | None:
    try:
        plan.program.run(test.device, *test.arguments())
        test.device.synchronize()
    except OutOfRangeError:
        for memory in test.memories:
            memory.array._salvage()
        return test.damage()[1]
    return Failure("an index out of range was not reported as DSDK_INDEX_ERROR")


def _huge(context: Context, test: KernelTest, plan: Plan) -> Failure | None:
    return huge.run(test, _profile(context, test))


_MODES = {
    "": _run_once,
    "repeated": _repeated,
    "stalled": _stalled,
    "concurrent": _concurrent,
    "bad_index": _bad_index,
    "huge": _huge,
}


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
        if params.variant.is_huge and isinstance(error, OutOfMemoryError):
            raise CaseUnsupported("the device has too little memory") from None
        return Outcome(test, route, Failure(str(error)))
