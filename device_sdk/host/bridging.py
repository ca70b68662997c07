"""For a framework in C or C++, whose own threads reach the host through the table of bridge.h."""

from pathlib import Path

from device_sdk._native import bridge_table_address as table_address
from device_sdk.compiler.recording import Recording
from device_sdk.runtime.device import Device
from device_sdk.runtime.fallback import foreign_fallback
from device_sdk.runtime.options import cache_dir

__all__ = [
    "HEADERS",
    "Recording",
    "cache_dir",
    "device_address",
    "foreign_fallback",
    "table_address",
]

#: bridge.h, and what it includes.
HEADERS = (
    Path(__file__).with_name("bridge.h"),
    Path(__file__).parents[1] / "include" / "device_sdk.h",
)


def device_address(device: Device) -> int:
    """Of the device's `bridge_device`, which lasts as long as its plugin."""
    return device._address
