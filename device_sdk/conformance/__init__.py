"""The conformance suite."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from device_sdk.conformance.pytest_support import make_tests
    from device_sdk.conformance.report import Report
    from device_sdk.conformance.runner import check

__all__ = ["Report", "check", "make_tests"]

_MODULES = {"Report": "report", "check": "runner", "make_tests": "pytest_support"}


def __getattr__(name: str) -> Any:
    """The cases are loaded on first use, since `replay` needs none of them."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
