"""Tools for bringing a model up on a device: what to write next, and which op is wrong."""

from device_sdk.porting.compare import Comparison, MismatchError, compare
from device_sdk.porting.coverage import Coverage, OpCoverage, Suggestion, coverage

__all__ = [
    "Comparison",
    "Coverage",
    "MismatchError",
    "OpCoverage",
    "Suggestion",
    "compare",
    "coverage",
]
