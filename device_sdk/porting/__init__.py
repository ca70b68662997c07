"""Tools for bringing a model up on a device: what to write next, and which op is wrong."""

from device_sdk.porting.compare import Comparison, MismatchError, compare
from device_sdk.porting.coverage import Coverage, coverage
from device_sdk.porting.coverage_report import OpCoverage, Suggestion

__all__ = [
    "Comparison",
    "Coverage",
    "MismatchError",
    "OpCoverage",
    "Suggestion",
    "compare",
    "coverage",
]
