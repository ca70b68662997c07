"""What is made of random bits, wherever they come from."""

from device_sdk.host import InvalidArgumentError, dtypes
from framework_core.array_api.statistics import narrowed
from framework_core.core.formula import widened
from framework_core.core.tensor import Tensor
from framework_core.lowering.basics import cast


def check_probability(probability: float) -> None:
    if not 0 <= probability <= 1:
        raise InvalidArgumentError(f"a probability must be from 0 to 1, not {probability}")


def chosen(bits: Tensor, probability: float) -> Tensor:
    """Bools from random uint32 values."""
    count = round(probability * 2**32)
    return bits <= count - 1 if count else bits < 0


def integers(bits: Tensor, low: int, high: int) -> Tensor:
    """From uint32[2, ...]. They are made of 63 bits, so the remainder has no bias to speak of."""
    upper, lower = cast(bits, dtypes.int64)
    values = (upper >> 1) << 32 | lower
    return (values if high - low == 2**63 else values % (high - low)) + low


def rescaled(x: Tensor, probability: float) -> Tensor:
    """Scales what a dropout of this probability keeps, so that the mean stays."""
    return x if probability == 1 else narrowed(widened(x) * (1 / (1 - probability)), x)
