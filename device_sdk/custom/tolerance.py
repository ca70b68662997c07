"""The error that conformance allows a custom op."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from device_sdk import dtypes
from device_sdk.custom.intervals import NoIntervalError
from device_sdk.dtypes import DType, HostArray
from device_sdk.ops.bounds import Bound, Precision, ulp
from device_sdk.ops.definition import Maybe

#: For each output, its exact values and an absolute error for each element.
Errors = list[tuple[HostArray, HostArray]]

_PERTURBATIONS = 8


def _sensitivity(
    compute: Callable[..., list[HostArray]], inputs: Sequence[Maybe], attributes: Mapping[str, Any]
) -> Errors:
    """How far the reference moves when the operands move by about one rounding error."""
    rng = np.random.default_rng(0)

    def perturbed(x: Maybe) -> Maybe:
        if x is None or x.dtype not in dtypes.INEXACT:
            return x
        step = Precision.of(x.dtype).compute * rng.choice((-1.0, 0.0, 1.0), x.shape)
        return np.asarray(dtypes.widen(x) * (1 + step))

    exact = compute(inputs, attributes)
    moves = [np.zeros(x.shape) for x in exact]
    for _ in range(_PERTURBATIONS):
        others = compute(list(map(perturbed, inputs)), attributes)
        for move, x, other in zip(moves, exact, others, strict=True):
            distance = np.abs(other.astype(np.result_type(other, np.float64)) - x)
            np.maximum(move, np.nan_to_num(distance, nan=0.0, posinf=0.0), out=move)
    return list(zip(exact, moves, strict=True))


def _error_of(result: HostArray, errors: Errors) -> HostArray:
    """The error of the output that `result` is: a bound is asked without the position."""
    fitting = [pair for pair in errors if pair[0].shape == result.shape]
    if len(fitting) == 1:
        return fitting[0][1]
    agreement = [np.isclose(x, result, atol=0, equal_nan=True).sum() for x, _ in fitting]
    best = [error for (_, error), n in zip(fitting, agreement, strict=True) if n == max(agreement)]
    return np.asarray(np.max(best, axis=0))


@dataclass(frozen=True, kw_only=True)
class CustomBound(Bound):
    """`ulps` beyond the error that the decomposition carries to each element.

    Unlike a catalogue op's, it covers integer outputs, and is infinite where a result is undefined.
    Without intervals to go by, `ulps` multiplies the reference's sensitivity to its operands too.
    """

    compute: Callable[..., list[HostArray]]
    propagate: Callable[..., Errors] | None
    steps: int  # calls in the decomposition

    def tolerance(
        self,
        dtype: DType,
        result: HostArray,
        inputs: Sequence[Maybe],
        attributes: Mapping[str, Any],
        matmul_fraction_bits: int = 0,
        repeats: int = 1,
    ) -> HostArray:
        inexact = dtype in dtypes.INEXACT
        with np.errstate(all="ignore"):
            own = super().tolerance(dtype, result, inputs, attributes) if inexact else 0.0
            try:
                if self.propagate is None:
                    raise NoIntervalError("there is no decomposition")
                errors = self.propagate(inputs, attributes, matmul_fraction_bits, repeats)
            except NoIntervalError:
                if not (factor := self.ulps + 8 * self.steps):
                    return np.asarray(own)
                moves = _error_of(result, _sensitivity(self.compute, inputs, attributes))
                if not inexact:
                    return moves
                return np.asarray(own + factor * moves + 8 * self.steps * ulp(result, dtype))
            # In float64 the reference errs as much as the device.
            return np.asarray(own + _error_of(result, errors) * (1 + (dtype == dtypes.float64)))
