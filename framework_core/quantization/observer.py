"""Finds a tensor's range over many batches, in constant memory."""

import math
import numbers

import numpy as np

from device_sdk.host import HostArray, InvalidArgumentError

# A bin is the upper half of a float32's bits. So bins are at most 0.8% wide at any magnitude, and
# none has to be redrawn when a larger value arrives.
_SHIFT = 16
_BINS, _INFINITY = 1 << _SHIFT, 0x7F80


def check_percentile(percentile: float | None) -> None:
    if percentile is not None and not (
        isinstance(percentile, numbers.Real) and 50 < percentile <= 100
    ):
        raise InvalidArgumentError(
            f"the percentile must be above 50 and at most 100, such as 99.99, not {percentile!r}"
        )


def _quantile_bound(counts: HostArray, opposite: int, percentile: float) -> float:
    """A magnitude beyond which at most 100 - percentile percent of all values lie on one side."""
    beyond = np.cumsum(counts[_INFINITY - 1 :: -1])
    spared = math.floor((int(beyond[-1]) + opposite) * (100 - percentile) / 100)
    edge = _INFINITY - int(np.searchsorted(beyond, spared, side="right"))
    # The lowest bin is that of zero.
    return float(np.uint32(edge << _SHIFT).view(np.float32)) if edge > 1 else 0.0


class Observer:
    """Min-max, or with `percentile` a range that clips the rest of the values at either end."""

    def __init__(self, name: str, percentile: float | None) -> None:
        self._name, self._percentile = name, percentile
        self._low, self._high = math.inf, -math.inf
        self._counts = None if percentile is None else np.zeros(_BINS, np.int64)

    @property
    def has_values(self) -> bool:
        return self._low <= self._high

    def add(self, values: HostArray) -> None:
        if not values.size:
            return
        flat = values.astype(np.float32, copy=False).reshape(-1)
        low, high = float(flat.min()), float(flat.max())
        if not math.isfinite(high - low):
            raise InvalidArgumentError(f"{self._name} holds NaN or infinity, so it has no range")
        self._low, self._high = min(self._low, low), max(self._high, high)
        if self._counts is not None:
            self._counts += np.bincount(flat.view(np.uint32) >> _SHIFT, minlength=_BINS)

    def range(self) -> tuple[float, float]:
        """It includes zero. If the percentile leaves only zero, it is min-max after all."""
        low, high = min(self._low, 0.0), max(self._high, 0.0)
        if self._counts is None or self._percentile is None:
            return low, high
        positive, negative = np.split(self._counts, 2)
        below = _quantile_bound(negative, int(positive.sum()), self._percentile)
        above = _quantile_bound(positive, int(negative.sum()), self._percentile)
        return (max(low, -below), min(high, above)) if below or above else (low, high)
