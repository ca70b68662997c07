"""Checks of arguments, and checks of values that do not wait for the device."""

from device_sdk.host import InvalidArgumentError, dtypes
from device_sdk.host.ops import Check
from framework_core.core.tensor import Tensor, op


def require(condition: object, message: str) -> None:
    if not condition:
        raise InvalidArgumentError(message)


def guarded(x: Tensor, valid: Tensor, check: Check) -> Tensor:
    """The values of `x`, which can be read only if all of `valid` is true.

    Otherwise they are taken at the index that stands for `check`, which is out of range.
    """
    if not x.size:
        return x
    index = op.cast(~op.all(valid), dtype=dtypes.int32) * check.index
    return op.take(x[None], index, axis=0)


def is_probability(x: Tensor) -> Tensor:
    return (x >= 0) & (x <= 1)
