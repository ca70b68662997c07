"""Errors for bad values, raised without waiting for the device.

Every device reports an index that is out of range, and nothing computed from it can be read. So a
bad value is turned into such an index, whose number stands for the reason.
"""

import enum

#: Far from any real index, and within 32 bits.
_FIRST_INDEX = -2_147_000_000


class Check(enum.Enum):
    DIVISOR = "an integer was divided by zero"
    LENGTH = "a sequence's length must be from 0 to the number of steps"
    POSITION = "a position must not be negative"
    PROBABILITY = "a probability must be from 0 to 1"
    BCE_INPUT = "the input of a binary cross-entropy must be from 0 to 1"
    BCE_TARGET = "the target of a binary cross-entropy must be from 0 to 1"
    DEVIATION = "a standard deviation must not be negative"
    WEIGHTS = "the weights of a distribution must be finite and not negative"
    TOTAL_WEIGHT = "the weights of a distribution must not all be 0"

    @property
    def index(self) -> int:
        return _FIRST_INDEX + list(Check).index(self)

    @property
    def markers(self) -> tuple[str, str]:
        """A report of this check's failure holds one: the plugin's index, or the host's reason."""
        return str(self.index), self.value


def explained(report: str) -> str:
    """The report of a bad index, or the reason that its number stands for."""
    return next((check.value for check in Check if str(check.index) in report.split()), report)
