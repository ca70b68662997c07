"""A hardware plugin SDK: the ABI, the host that loads plugins, and the suite that proves them."""

from device_sdk.errors import (
    CancelledError,
    CaptureError,
    DeviceError,
    DeviceLostError,
    DTypeError,
    Error,
    FallbackWarning,
    InvalidArgumentError,
    OutOfMemoryError,
    OutOfRangeError,
    PluginLoadError,
    UnsupportedError,
)
from device_sdk.runtime.device import Device, DeviceInfo, Event, MemoryStats, Stream
from device_sdk.runtime.discovery import configure, get_device
from device_sdk.runtime.fallback import fallback
from device_sdk.runtime.inventory import PluginInfo, list_plugins

__version__ = "1.0.0"

__all__ = [
    "CancelledError",
    "CaptureError",
    "DTypeError",
    "Device",
    "DeviceError",
    "DeviceInfo",
    "DeviceLostError",
    "Error",
    "Event",
    "FallbackWarning",
    "InvalidArgumentError",
    "MemoryStats",
    "OutOfMemoryError",
    "OutOfRangeError",
    "PluginInfo",
    "PluginLoadError",
    "Stream",
    "UnsupportedError",
    "__version__",
    "configure",
    "fallback",
    "get_device",
    "list_plugins",
]
