"""Judges a device's outputs against the reference, within the op's bound."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, final

import numpy as np

from device_sdk import dtypes
from device_sdk._native import Layout
from device_sdk.dtypes import DType, HostArray
from device_sdk.ops.bounds import Bound, ulp
from device_sdk.ops.definition import OpDef, Signature
from device_sdk.ops.movement import does_not_fit
from device_sdk.runtime.device import DeviceInfo

Operands = Sequence[HostArray | None]


class NumericProfile(NamedTuple):
    """What a bound depends on besides the values: the device, its vendor and the layouts."""

    flushes_subnormals: bool = False
    matmul_fraction_bits: int = 0
    factor: float = 1.0
    extra_ulps: float = 0.0
    repeats: int = 1  # of one element, in the operand that is broadcast most

    @classmethod
    def of(cls, info: DeviceInfo, factor: float = 1.0, extra_ulps: float = 0.0) -> Self:
        return cls(info.flushes_subnormals, info.matmul_fraction_bits, factor, extra_ulps)

    @property
    def is_widened(self) -> bool:
        return self.factor != 1 or bool(self.extra_ulps)

    def widened(self, tolerance: HostArray, exact: HostArray, dtype: DType) -> HostArray:
        if not self.is_widened:
            return tolerance
        return np.asarray(tolerance * self.factor + self.extra_ulps * ulp(exact, dtype))


def repeats_in(layout: Layout) -> int:
    """How often an operand's broadcasting repeats each element."""
    pairs = zip(layout.shape, layout.strides, strict=True)
    return math.prod(extent for extent, stride in pairs if not stride)


@final
@dataclass(frozen=True)
class Mismatch:
    name: str  # of the output
    wrong: HostArray  # a mask
    expected: HostArray
    actual: HostArray
    tolerance: HostArray

    @property
    def summary(self) -> str:
        index = tuple(int(i) for i in np.argwhere(self.wrong)[0])
        allowed = np.broadcast_to(self.tolerance, self.wrong.shape)[index]
        margin = f" within {allowed:.3g}" if allowed and np.isfinite(self.expected[index]) else ""
        actual = self.actual.view(np.uint8) if self.actual.dtype == bool else self.actual
        return (
            f"{np.count_nonzero(self.wrong)} of {self.wrong.size} elements differ; "
            f"{self.name}{list(index)} is {actual[index]!s}, "
            f"expected {self.expected[index]!s}{margin}"
        )


def _flushed(x: HostArray | None) -> HostArray | None:
    if x is None or x.dtype not in dtypes.FLOATS:
        return x
    wide = dtypes.widen(x)
    subnormal = np.abs(wide) < float(dtypes.finfo(x.dtype).tiny)
    return np.where(subnormal, wide * 0, wide).astype(x.dtype)


def _close(actual: HostArray, exact: HostArray, tolerance: Any, signed_zeros: bool) -> Any:
    wide, rounded = dtypes.widen(actual), dtypes.widen(dtypes.convert(exact, actual.dtype))
    good = (wide == rounded) | (np.isnan(wide) & np.isnan(rounded))
    good |= np.isposinf(tolerance)  # where a custom op's result is undefined
    if actual.dtype in dtypes.COMPLEX:
        return good | (np.abs(wide - exact) <= tolerance)
    exact = exact.real.astype(np.float64)
    if np.any(tolerance):
        good |= np.abs(wide - exact) <= tolerance
        # A value that may lie past the largest finite one may be infinite.
        reaches = np.abs(exact) + tolerance > float(dtypes.finfo(actual.dtype).max)
        good |= reaches & (wide == np.copysign(np.inf, exact))
    if signed_zeros:
        good &= (exact != 0) | (wide != 0) | (np.signbit(wide) == np.signbit(exact))
    return good


def _within(
    bound: Bound, exact: HostArray, actual: HostArray, tolerance: Any, profile: NumericProfile
) -> tuple[Any, Any]:
    """Which elements are right, and the tolerance as the vendor has widened it."""
    if actual.dtype not in dtypes.INEXACT:  # a value that lies near a tie may round either way
        stored = actual.view(np.uint8) if actual.dtype == bool else actual
        near = (tolerance > 0) & (np.abs(stored.astype(np.float64) - exact) <= tolerance)
        return (stored == dtypes.convert(exact, actual.dtype)) | near, tolerance
    tolerance = profile.widened(tolerance, exact, actual.dtype)
    good = _close(actual, exact, tolerance, bound.signed_zeros)
    if profile.flushes_subnormals and bound.arithmetic:
        good |= (actual == 0) & (np.abs(exact) - tolerance < float(dtypes.finfo(actual.dtype).tiny))
    return good, tolerance


def check(
    op: OpDef, signature: Signature, inputs: Operands, outputs: Operands, profile: NumericProfile
) -> Mismatch | None:
    """The first output that is out of bounds. Operands are as a kernel sees them.

    An output that is None is not judged.
    """

    def judge(given: Operands, exact: HostArray, actual: HostArray) -> tuple[Any, Any]:
        device = profile.matmul_fraction_bits, profile.repeats
        tolerance = op.bound.tolerance(actual.dtype, exact, given, signature.attributes, *device)
        return _within(op.bound, exact, actual, tolerance, profile)

    with np.errstate(all="ignore"):
        results = op.compute(inputs, signature.attributes)
        for position, (exact, actual) in enumerate(zip(results, outputs, strict=True)):
            if actual is None:
                continue
            good, tolerance = judge(inputs, exact, actual)
            if profile.flushes_subnormals and op.bound.arithmetic and not np.all(good):
                flushed = [_flushed(x) for x in inputs]
                other = op.compute(flushed, signature.attributes)[position]
                good |= judge(flushed, other, actual)[0]
            if op.name == "cast" and inputs[0] is not None:
                good |= does_not_fit(inputs[0], actual.dtype)
            if op.counted and position == 0:
                good[int(results[-1]) :] = True
            if not np.all(good):
                expected = dtypes.convert(exact, actual.dtype)
                wrong, allowed = np.asarray(~good), np.asarray(tolerance)
                return Mismatch(op.outputs[position], wrong, expected, actual, allowed)
    return None
