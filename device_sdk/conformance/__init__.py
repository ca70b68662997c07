"""The conformance suite.

Imports run one way: `runner` and `worker`, then `config` and `report`, `cases`, and `harness`.
"""

from device_sdk.conformance.pytest_support import make_tests
from device_sdk.conformance.report.model import Report
from device_sdk.conformance.runner import check

__all__ = ["Report", "check", "make_tests"]
