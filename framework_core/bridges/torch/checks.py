"""A failed value check, or a bad index, as the exception that PyTorch raises for it."""

from device_sdk.host import OutOfRangeError
from device_sdk.host.ops import Check

#: They keep the words by which programs know PyTorch's own errors.
_TEXTS = {
    Check.POSITION: "index out of range: this op takes no negative index",
    Check.DIVISOR: "ZeroDivisionError: an integer was divided by zero",
    Check.PROBABILITY: "bernoulli: every probability must be between 0 and 1",
    Check.BCE_INPUT: "binary_cross_entropy: all elements of input should be between 0 and 1",
    Check.BCE_TARGET: "binary_cross_entropy: all elements of target should be between 0 and 1",
    Check.DEVIATION: "normal expects all elements of std >= 0.0",
    Check.WEIGHTS: "multinomial: probability tensor contains either `inf`, `nan` or element < 0",
    Check.TOTAL_WEIGHT: "invalid multinomial distribution (sum of probabilities <= 0)",
}


class IndexRangeError(OutOfRangeError, RuntimeError):
    """For a bad index, some of PyTorch's ops raise `IndexError` and others `RuntimeError`."""


def as_in_pytorch(error: OutOfRangeError) -> Exception:
    if isinstance(error, IndexRangeError):
        return error
    check = next((c for c in _TEXTS if any(marker in str(error) for marker in c.markers)), None)
    kind = IndexRangeError if check in (None, Check.POSITION) else RuntimeError
    translated = kind(_TEXTS[check] if check else str(error))
    for note in getattr(error, "__notes__", ()):
        translated.add_note(note)
    return translated.with_traceback(error.__traceback__)
