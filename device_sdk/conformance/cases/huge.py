"""Kernel cases with more than 2^31 elements.

The host cannot hold a reference of that size, so operands repeat a short pattern, or are one value
but for their last element, and the result is known from a small call.
"""

import os

import numpy as np

from device_sdk import dtypes
from device_sdk._native import Array, Layout
from device_sdk.compiler import planner
from device_sdk.compiler.steps import Plan
from device_sdk.conformance.harness.kernel_tests import Failure, KernelTest
from device_sdk.conformance.harness.result import CaseUnsupported
from device_sdk.dtypes import DType, HostArray
from device_sdk.ops.sampling import Draw
from device_sdk.runtime import transfer
from device_sdk.runtime.device import Device
from device_sdk.verify import compare

_PERIOD = 1_000_003  # a prime, so that no wrapped index lands on an equal value
_PERIODS = 2**31 // _PERIOD + 2
_LENGTH = _PERIOD * _PERIODS
_SEARCHES = ("sum", "max", "min", "argmax", "argmin", "gather", "take")


def _piece(array: Array, period: int) -> Array:
    return array._view(Layout(array.dtype, (_PERIOD,)), period * _PERIOD * array.dtype.itemsize)


def _allocate(device: Device, kinds: list[DType]) -> list[Array]:
    needed = sum(dtype.itemsize for dtype in kinds) * _LENGTH
    if needed > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 3:
        raise CaseUnsupported("its operands would take over a third of this machine's memory")
    device.empty_cache()
    return [Array._allocate(device, Layout(dtype, (_LENGTH,))) for dtype in kinds]


def _repeat(array: Array, pattern: HostArray) -> None:
    for period in range(_PERIODS):
        transfer.write(_piece(array, period), pattern)


def _plan(test: KernelTest, operands: list[Array], outs: list[Array], **keywords: object) -> Plan:
    plan = planner.plan(test.op, test.device, operands, outs, keywords)
    if plan.route not in ("kernel", "graph"):
        raise CaseUnsupported(
            plan.fallbacks[0].reason if plan.fallbacks else "no kernel of its own"
        )
    return plan


def _periodic(test: KernelTest, profile: compare.NumericProfile) -> Failure | None:
    op, draw = test.op, Draw(test.params.entropy, "small", "plain")
    keywords = {"dtype": dtypes.UNSIGNED[0]} if op.name == "cast" else {}
    patterns = [draw.array((_PERIOD,), x.dtype) for x in test.operands]
    if op.name == "cast":
        patterns = [dtypes.convert(np.abs(dtypes.widen(x)), x.dtype) for x in patterns]
    signature, inputs = op.lower(patterns, keywords)
    kinds = [x.dtype for x in patterns] + [signature.outputs[0].dtype]
    *operands, out = _allocate(test.device, kinds)
    plan = _plan(test, operands, [out], **keywords)
    for array, pattern in zip(operands, patterns, strict=True):
        _repeat(array, pattern)
    checked = (0, 1, _PERIODS // 2, _PERIODS - 2, _PERIODS - 1)
    for period in checked:
        _piece(out, period)._upload(np.full(_PERIOD * out.dtype.itemsize, test.poison, np.uint8))
    plan.program.run(test.device, *operands, out)
    for period in checked:
        actual = transfer.read(_piece(out, period))
        if mismatch := compare.check(op, signature, inputs, [actual], profile):
            return Failure(f"from element {period * _PERIOD} on, {mismatch.summary}", mismatch)
    return None


def _search(test: KernelTest) -> Failure | None:
    """Only the last element stands out, and the op must find it."""
    name, device, dtype = test.op.name, test.device, test.params.dtype
    (x,) = _allocate(device, [dtype])
    operands = [x]
    if test.op.inputs[-1].indexes:
        operands.append(transfer.from_host(Array, device, np.array([_LENGTH - 1])))
    plan = _plan(test, operands, [])
    usual = name.endswith("min")
    pattern = np.full(_PERIOD, usual, dtype)
    _repeat(x, pattern)
    pattern[-1] = not usual
    transfer.write(_piece(x, _PERIODS - 1), pattern)
    actual = transfer.read(plan.program.run(device, *operands)).item()
    expected = _LENGTH - 1 if name.startswith("arg") else int(not usual)
    if actual == expected:
        return None
    return Failure(f"over {_LENGTH} elements the result is {actual}, expected {expected}")


def run(test: KernelTest, profile: compare.NumericProfile) -> Failure | None:
    if test.op.elementwise:
        return _periodic(test, profile)
    if test.op.name in _SEARCHES:
        return _search(test)
    raise CaseUnsupported("the suite has no huge case for this op")
