"""The profiler and the porting tools, which see the work of any framework."""

from device_sdk.porting import MismatchError, compare, coverage
from device_sdk.profiler import annotate, profile

__all__ = ["MismatchError", "annotate", "compare", "coverage", "profile"]
