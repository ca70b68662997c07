"""Refuses values as Paddle's CPU does, without waiting for the device.

A device reports an index that is out of range by the time that anything made from it is read. So a
bad value becomes such an index, and the shim replaces the report by the reason that goes with it.
"""

import enum
from typing import Any

from device_sdk.host import dtypes
from framework_core.core.tensor import Tensor
from framework_core.core.tensor import ops as o


class Refusal(enum.Enum):
    DIVISOR = "Integer division by zero encountered in floor_divide or remainder."
    PROBABILITY = "bernoulli: each probability must lie in [0, 1]."
    BCE_INPUT = "binary_cross_entropy: each element of the input must lie in [0, 1]."

    @property
    def index(self) -> int:
        """It fits a device whose indices have 32 bits."""
        return list(Refusal).index(self) - 2**31


def checked(x: Tensor, valid: Tensor, refusal: Refusal) -> Any:
    """`x`, which cannot be read unless all of `valid` is true."""
    if not x.size:
        return x
    index = o.cast(~o.all(valid), dtype=dtypes.int32) * refusal.index
    return o.take(x[None], index, axis=0)


def is_probability(x: Tensor) -> Any:
    return (x >= 0) & (x <= 1)
