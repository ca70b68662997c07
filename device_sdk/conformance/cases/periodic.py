"""Calls of more than 2^24 elements, at the cost of a small reference.

The operands repeat those of a small call along their first axis, and then so must the result.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from device_sdk import dtypes
from device_sdk._native import Array, Layout
from device_sdk.compiler import planner
from device_sdk.conformance.harness import workspaces
from device_sdk.conformance.harness.kernel_tests import OWN_ROUTES, Failure, KernelTest
from device_sdk.conformance.harness.result import CaseUnsupported
from device_sdk.dtypes import HostArray
from device_sdk.errors import Error
from device_sdk.runtime import transfer
from device_sdk.runtime.guard_bytes import GUARD
from device_sdk.verify import compare

PERIOD = 251  # a prime, so that no wrapped index lands on an equal value
_CHUNK = 1 << 18  # elements that are moved at a time
_FAULT = "a 24-bit index or a launch grid overflows"


def _repeats(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.shape[:1] == (PERIOD,)


def is_periodic(test: KernelTest) -> bool:
    """Whether repeating the operands whose first extent is PERIOD repeats the results."""
    if not all(x.layout.shape[:1] == (PERIOD,) for x in test.outputs):
        return False
    doubled = [np.concatenate([x, x]) if _repeats(x) else x for x in test.operands]
    try:
        once, twice = (
            test.op.evaluate(*given, **test.keywords) for given in (test.operands, doubled)
        )
    except Error:
        return False
    pairs = [
        (dtypes.widen(np.concatenate([a, a])), dtypes.widen(b))
        for a, b in zip(once, twice, strict=True)
    ]
    return all(a.shape == b.shape and np.allclose(a, b, 1e-6, 0, True) for a, b in pairs)


def _pieces(array: Array, periods: int, step: int) -> Iterator[tuple[int, Array]]:
    """Flat views of `step` periods each, with the number of their first."""
    size = array.size // periods
    for first in range(0, periods, step):
        layout = Layout(array.dtype, (min(step, periods - first), size))
        yield first, array._view(layout, first * size * array.dtype.itemsize)


def _repeated(test: KernelTest, pattern: HostArray, periods: int, step: int) -> tuple[Array, Array]:
    """The array, and the guard bytes behind it."""
    layout = Layout(pattern.dtype, (PERIOD * periods, *pattern.shape[1:]))
    whole = Array._allocate(test.device, Layout(np.dtype(np.uint8), (layout.high + GUARD,)))
    array, guard = whole._view(layout), whole._view(Layout(whole.dtype, (GUARD,)), layout.high)
    chunk = np.tile(pattern.reshape(1, -1), (step, 1))
    for first, piece in _pieces(array, periods, step):
        transfer.write(piece, chunk[: piece.shape[0]])
        if first // step % 4 == 3:  # so that little staging memory is needed
            piece._await()
    guard._upload(np.full(GUARD, test.poison, np.uint8))
    return array, guard


def _extremes(rows: HostArray) -> list[HostArray]:
    """Periods between which all of these lie. If they are right, so are the others."""
    stored = rows.view(np.uint8) if rows.dtype == dtypes.bool_ else rows
    return [f.reduce(stored).view(rows.dtype) for f in (np.fmin, np.maximum)]


@np.errstate(all="ignore")
def run(test: KernelTest, periods: int, profile: compare.NumericProfile) -> Failure | None:
    op, device = test.op, test.device
    step = max(_CHUNK // max(x.layout.size for x in test.memories), 1)
    operands = [
        _repeated(test, x, periods, step)[0]
        if _repeats(x)
        else x
        if x is None
        else transfer.from_host(Array, device, x)
        for x in test.operands
    ]
    outputs = [_repeated(test, x.values, periods, step) for x in test.outputs]
    outs = [array for array, _ in outputs]
    plan = planner.plan(op, device, operands, outs, test.keywords)
    if plan.route not in OWN_ROUTES or plan.fallbacks:
        raise CaseUnsupported("it declines a call of that size")
    with workspaces.lent(plan, device, test.poison) as lent:
        plan.program.run(device, *operands, *outs)
    call = op.describe([None if x is None else x._layout for x in operands])
    damage: Sequence[str] = [workspace.damage() for workspace in lent] + [
        "wrote past the end of an output"
        for _, x in outputs
        if (transfer.read(x) != test.poison).any()
    ]
    if found := next(filter(None, damage), ""):
        return Failure(f"{call} {found}", fault=_FAULT)
    signature, inputs = op.lower(test.operands, test.keywords)
    for position, array in enumerate(outs):
        judged = b""
        for first, piece in _pieces(array, periods, step):
            rows = transfer.read(piece)
            if judged.startswith(raw := rows.tobytes()):
                continue
            judged = raw
            for extreme in _extremes(rows):
                seen: list[HostArray | None] = [None] * len(outs)
                seen[position] = extreme.reshape(signature.outputs[position].shape)
                if mismatch := compare.check(op, signature, inputs, seen, profile):
                    rest = f"{first * PERIOD} to {(first + len(rows)) * PERIOD} of its first axis"
                    history = f"{call} repeats this call. In some period from {rest}"
                    return Failure(f"{history}, {mismatch.summary}", mismatch, _FAULT)
    return None
