"""Errors that depend on values, raised without waiting for the device.

Every plugin reports an index that is out of range, at the latest when a result is read. So a value
that PyTorch refuses is turned into such an index, whose number says what was wrong.
"""

import enum
import re

from device_sdk.host import OutOfRangeError, dtypes
from framework_core.core.tensor import Tensor, op

_FIRST_CODE = -(2**31)  # which a device with 32-bit indices can hold


class Check(enum.Enum):
    """The texts keep the words by which programs know PyTorch's own errors."""

    NEGATIVE_INDEX = "index out of range: this op takes no negative index"
    ZERO_DIVISOR = "ZeroDivisionError: an integer was divided by zero"
    CHANCE = "bernoulli: every probability must be between 0 and 1"
    BCE_INPUT = "binary_cross_entropy: all elements of input should be between 0 and 1"
    BCE_TARGET = "binary_cross_entropy: all elements of target should be between 0 and 1"
    DEVIATION = "normal expects all elements of std >= 0.0"
    WEIGHTS = "multinomial: probability tensor contains either `inf`, `nan` or element < 0"
    TOTAL_WEIGHT = "invalid multinomial distribution (sum of probabilities <= 0)"

    @property
    def code(self) -> int:
        return _FIRST_CODE + list(Check).index(self)


_BY_CODE = {str(check.code): check for check in Check}


class IndexRangeError(OutOfRangeError, RuntimeError):
    """For a bad index, some of PyTorch's ops raise `IndexError` and others `RuntimeError`."""


def require(valid: Tensor, check: Check, x: Tensor) -> Tensor:
    """The values of `x`, which can be read only if all of `valid` is true."""
    true = op.copy(True, shape=(1,), dtype=dtypes.bool_, device=x.device)
    zero = op.copy(0, shape=(), dtype=dtypes.int32, device=x.device)
    return op.where(op.take(true, op.where(op.all(valid), zero, check.code)), x, False)


def as_in_pytorch(error: OutOfRangeError) -> Exception:
    if isinstance(error, IndexRangeError):
        return error
    check = next((_BY_CODE[n] for n in re.findall(r"-\d+", str(error)) if n in _BY_CODE), None)
    kind = IndexRangeError if check in (None, Check.NEGATIVE_INDEX) else RuntimeError
    translated = kind(check.value if check else str(error))
    for note in getattr(error, "__notes__", ()):
        translated.add_note(note)
    return translated.with_traceback(error.__traceback__)
