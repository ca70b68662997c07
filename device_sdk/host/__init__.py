"""The one door through which a framework reaches every plugin. It is provisional: see docs/host.md.

This module has devices, arrays and errors. Each submodule serves one further need of a framework.
"""

from device_sdk._native import Array, Layout
from device_sdk.dtypes import DType, HostArray, Shape
from device_sdk.errors import (
    CaptureError,
    DeviceError,
    DTypeError,
    Error,
    FallbackWarning,
    InvalidArgumentError,
    OutOfMemoryError,
    OutOfRangeError,
    PluginLoadError,
    ScalarOverflowError,
    UnsupportedError,
)
from device_sdk.runtime.device import Device, Event, Stream
from device_sdk.runtime.discovery import get_device
from device_sdk.runtime.fallback import fallback

__all__ = [
    "Array",
    "CaptureError",
    "DType",
    "DTypeError",
    "Device",
    "DeviceError",
    "Error",
    "Event",
    "FallbackWarning",
    "HostArray",
    "InvalidArgumentError",
    "Layout",
    "OutOfMemoryError",
    "OutOfRangeError",
    "PluginLoadError",
    "ScalarOverflowError",
    "Shape",
    "Stream",
    "UnsupportedError",
    "fallback",
    "get_device",
]
