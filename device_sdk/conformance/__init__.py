"""The conformance suite."""

from device_sdk.conformance.pytest_support import make_tests
from device_sdk.conformance.report import Report
from device_sdk.conformance.runner import check

__all__ = ["Report", "check", "make_tests"]
