"""The private way in for the shims of other frameworks: see bridge.h."""

from pathlib import Path

from device_sdk._native import bridge_table_address

__all__ = ["HEADERS", "bridge_table_address"]

#: bridge.h, and what it includes.
HEADERS = (
    Path(__file__).with_name("bridge.h"),
    Path(__file__).parents[1] / "include" / "device_sdk.h",
)
