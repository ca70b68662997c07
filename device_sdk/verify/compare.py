"""Judges a device's outputs against the reference, within the op's bound."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, final

import numpy as np

from device_sdk import dtypes
from device_sdk._native import Layout
from device_sdk.dtypes import DType, HostArray
from device_sdk.ops.bounds import Bound, ulp
from device_sdk.ops.definition import OpDef, Signature
from device_sdk.ops.deviations import NARROWS_INT64, Deviations, entry, is_long, names_of
from device_sdk.runtime.device import DeviceInfo

Operands = Sequence[HostArray | None]
_MOST_CANDIDATES = 24  # each costs another judgement


class NumericProfile(NamedTuple):
    """What a bound depends on besides the values: the device, its vendor and the layouts."""

    flushes_subnormals: bool = False
    matmul_fraction_bits: int = 0
    factor: float = 1.0
    extra_ulps: float = 0.0
    repeats: int = 1  # of one element, in the operand that is broadcast most
    deviations: Deviations = Deviations()
    needed: set[str] | None = None  # gathers the declarations without which a result was wrong

    @classmethod
    def of(cls, info: DeviceInfo, factor: float = 1.0, extra_ulps: float = 0.0) -> Self:
        rounding = info.flushes_subnormals, info.matmul_fraction_bits, factor, extra_ulps
        return cls(*rounding, deviations=Deviations.of(info))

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
    advice: str = ""  # what the device could declare to be within bounds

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
        ) + f"; {self.advice}" * bool(self.advice)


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


def _mismatch(
    op: OpDef,
    signature: Signature,
    inputs: Operands,
    results: Sequence[HostArray],
    outputs: Operands,
    profile: NumericProfile,
) -> Mismatch | None:
    def judge(given: Operands, exact: HostArray, actual: HostArray) -> tuple[Any, Any]:
        device = profile.matmul_fraction_bits, profile.repeats
        tolerance = op.bound.tolerance(actual.dtype, exact, given, signature.attributes, *device)
        return _within(op.bound, exact, actual, tolerance, profile)

    for position, (exact, actual) in enumerate(zip(results, outputs, strict=True)):
        if actual is None:
            continue
        good, tolerance = judge(inputs, exact, actual)
        if profile.flushes_subnormals and op.bound.arithmetic and not np.all(good):
            flushed = [_flushed(x) for x in inputs]
            other = op.compute(flushed, signature.attributes)[position]
            good |= judge(flushed, other, actual)[0]
        if op.unspecified and not np.all(good):
            good |= op.unspecified(actual.dtype, *inputs, **signature.attributes)
        if op.counted and position == 0:
            good[int(results[-1]) :] = True
        if profile.deviations and not np.all(good):
            masks = profile.deviations.covered(
                op, signature.attributes, inputs, exact, actual.dtype
            )
            for name, mask in masks.items():
                if profile.needed is not None and np.any(mask & ~good):
                    profile.needed.add(name)
                good = good | mask
        if not np.all(good):
            expected = dtypes.convert(exact, actual.dtype)
            wrong, allowed = np.asarray(~good), np.asarray(tolerance)
            return Mismatch(op.outputs[position], wrong, expected, actual, allowed)
    return None


#: A declaration's name, and what adds it to a profile.
_Candidate = tuple[str, Callable[[NumericProfile], NumericProfile]]


def _candidates(
    calls: Sequence[tuple[OpDef, Mapping[str, Any]]], kinds: set[DType]
) -> Iterator[_Candidate]:
    """What might explain a failure of these calls, the narrowest claim first."""

    def setting(**fields: Any) -> Callable[[NumericProfile], NumericProfile]:
        return lambda p: p._replace(**fields)

    def listing(field: str, name: str) -> Callable[[NumericProfile], NumericProfile]:
        def add(p: NumericProfile) -> NumericProfile:
            longer: Any = {field: (*getattr(p.deviations, field), name)}
            return p._replace(deviations=p.deviations._replace(**longer))

        return add

    if any(map(is_long, kinds)):
        yield NARROWS_INT64, lambda p: p._replace(deviations=Deviations(True, *p.deviations[1:]))
    if kinds.isdisjoint(dtypes.FLOATS):
        return
    yield "flushes_subnormals", setting(flushes_subnormals=True)
    for field in ("drops_nan", "drops_infinity"):
        for name in dict.fromkeys(name for call in calls for name in names_of(*call)):
            yield entry(field, name), listing(field, name)
    if any(op.precision == "half" for op, _ in calls):
        for bits in (10, 7):  # the last setting holds
            yield f"matmul_fraction_bits={bits}", setting(matmul_fraction_bits=bits)


def advice(
    calls: Sequence[tuple[OpDef, Mapping[str, Any]]],
    kinds: set[DType],
    passes: Callable[[Callable[[NumericProfile], NumericProfile]], bool],
) -> str:
    """Names the fewest declarations with which a failure of calls in these dtypes would pass.

    `passes(change)` judges again, with the profile changed.
    """

    def suffice(chosen: Sequence[_Candidate]) -> bool:
        def change(profile: NumericProfile) -> NumericProfile:
            for _, declare in chosen:
                profile = declare(profile)
            return profile._replace(needed=None)

        return passes(change)

    chosen = list(_candidates(calls, kinds))
    if not 0 < len(chosen) <= _MOST_CANDIDATES or not suffice(chosen):
        return ""
    for candidate in chosen[::-1]:
        if suffice(fewer := [x for x in chosen if x is not candidate]):
            chosen = fewer
    names = " and ".join(f"`{name}`" for name, _ in chosen)
    return f"if that is by design, declare {names} in the device's profile" * bool(chosen)


def _is_single_precision(
    op: OpDef, signature: Signature, inputs: Operands, outputs: Operands, profile: NumericProfile
) -> bool:
    """Whether float64 results are those of a sound computation in float32."""

    def single(x: HostArray | None) -> HostArray | None:
        return dtypes.convert(x, dtypes.float32) if x is not None and x.dtype == np.float64 else x

    doubles = [x for x in outputs if x is not None and x.dtype == np.float64]
    if not doubles or not all(np.array_equal(x, x.astype(np.float32), True) for x in doubles):
        return False
    given, seen = [*map(single, inputs)], [*map(single, outputs)]
    results = op.compute(given, signature.attributes)
    return not _mismatch(op, signature, given, results, seen, profile._replace(needed=None))


@np.errstate(all="ignore")
def check(
    op: OpDef, signature: Signature, inputs: Operands, outputs: Operands, profile: NumericProfile
) -> Mismatch | None:
    """The first output that is out of bounds. Operands are as a kernel sees them.

    An output that is None is not judged.
    """
    results = op.compute(inputs, signature.attributes)
    judged = functools.partial(_mismatch, op, signature, inputs, results, outputs)
    if mismatch := judged(profile):
        kinds = {x.dtype for x in (*inputs, *outputs) if x is not None}
        text = advice([(op, signature.attributes)], kinds, lambda more: not judged(more(profile)))
        if not text and _is_single_precision(op, signature, inputs, outputs, profile):
            text = "if it computes in float32, decline float64 and declare `has_float64=False`"
        return replace(mismatch, advice=text)
    if profile.needed is not None:
        for field in ("flushes_subnormals", "matmul_fraction_bits"):
            applies = op.precision == "half" or field == "flushes_subnormals"
            if applies and getattr(profile, field) and field not in profile.needed:
                without: Any = {field: 0, "needed": None}
                profile.needed.update([field] * bool(judged(profile._replace(**without))))
    return None
