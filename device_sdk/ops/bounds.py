"""How far a device's result may be from the double-precision reference."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from device_sdk import dtypes
from device_sdk.dtypes import DType, HostArray


@dataclass(frozen=True)
class Precision:
    """The relative size of one rounding error, at each place where a device rounds."""

    storage: float  # to the operands' dtype
    compute: float  # in the accumulator: float32 for the half types
    product: float  # of a matrix product's operands, on hardware that shortens them
    repeats: int = 1  # how often broadcasting repeats one element of an operand

    @classmethod
    def of(cls, dtype: DType, matmul_fraction_bits: int = 0, repeats: int = 1) -> "Precision":
        info = dtypes.finfo(dtype)
        shortened = 0 < matmul_fraction_bits < info.nmant <= 23
        return cls(
            storage=float(info.eps),
            compute=min(float(info.eps), 2.0**-23),
            product=2.0**-matmul_fraction_bits if shortened else 0.0,
            repeats=repeats,
        )

    def summing(self, terms: int) -> float:
        """The error of a sum in any order, relative to the sum of the terms' magnitudes.

        Rounding errors behave like a random walk, so past a few terms they grow with the square
        root. The worst case, linear growth, would hide a lost term. Equal terms round alike,
        though, so that steps of the walk come in runs.
        """
        return self.compute * min(terms, 4 + 2 * math.sqrt(terms * self.repeats))

    def summing_at_worst(self, terms: int) -> float:
        """The same where one term may dwarf the others, which are then all lost one way."""
        return max(self.summing(terms), self.compute * terms / 2)


@dataclass(frozen=True)
class Bound:
    """`ulps` units in the last place of the result, plus what `conditioning` allows.

    With neither, the result is the correctly rounded one. An integer result has no `ulps`, and
    is exact unless the op `requantizes`: then `conditioning` gives whole steps.
    `conditioning(precision, result, *inputs, **attributes)` gives an absolute error for each
    element, and `formula` says the same for the reference page.
    """

    ulps: float = 0
    conditioning: Callable[..., Any] | None = None
    formula: str = ""
    signed_zeros: bool = True  # whether a zero must have the reference's sign
    arithmetic: bool = True  # False where elements only move, so that no subnormal is flushed
    requantizes: bool = False  # whether an integer output is the rounding of an inexact value

    def __str__(self) -> str:
        parts = [f"{self.ulps:g} ULP"] * bool(self.ulps) + [self.formula] * bool(self.formula)
        return " + ".join(parts) or "exact"

    def tolerance(
        self,
        dtype: DType,
        result: HostArray,
        inputs: Sequence[HostArray | None],
        attributes: Mapping[str, Any],
        matmul_fraction_bits: int = 0,
        repeats: int = 1,
    ) -> HostArray:
        """The absolute error allowed in each element of an output of `dtype`."""
        with np.errstate(all="ignore"):
            ulps = self.ulps
            if dtype not in dtypes.INEXACT:
                if not self.requantizes:
                    return np.zeros(())
                dtype, ulps = dtypes.float32, 0
            if dtype in dtypes.HALVES:
                ulps = min(ulps, 1)  # computed in float32, then rounded once
            elif ulps and dtypes.finfo(dtype).bits == 64:
                ulps += 1  # the reference is no more precise than the device
            allowed: HostArray = np.asarray(ulps * ulp(result, dtype))
            if self.conditioning is not None:
                precision = Precision.of(dtype, matmul_fraction_bits, repeats)
                wide = (None if x is None else dtypes.widen(x) for x in inputs)
                extra = self.conditioning(precision, result, *wide, **attributes)
                allowed = allowed + np.nan_to_num(extra, nan=0.0, posinf=0.0)
        return np.asarray(allowed)


def conditioned(ulps: float, error: Callable[..., Any], formula: str) -> Bound:
    """The usual bound of an op that accumulates, where a zero may have either sign."""
    return Bound(ulps, error, formula, signed_zeros=False)


def ulp(values: HostArray, dtype: DType) -> HostArray:
    """The spacing of `dtype` at each value's magnitude."""
    info = dtypes.finfo(dtype)
    magnitude = np.abs(values).astype(np.float64, copy=False)
    exponent = np.frexp(np.fmin(np.fmax(magnitude, float(info.tiny)), float(info.max)))[1]
    return np.asarray(np.ldexp(float(info.eps), exponent - 1))


def underflow(precision: Precision) -> float:
    """The smallest normal number of the accumulator: what an intermediate may lose entirely."""
    return 2.0**-126 if precision.compute > 2.0**-30 else 2.0**-1022


EXACT = Bound()
MOVED = Bound(arithmetic=False)
EXACT_BUT_FOR_ZEROS = Bound(signed_zeros=False)
