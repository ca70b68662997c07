"""The files that a process has read to get a device, which no output may replace."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

from device_sdk.runtime.device import Device
from device_sdk.runtime.discovery import code_files, registry


def files_of(device: Device) -> Iterator[str]:
    """The plugins' own files, all libraries and modules, and what the device's options may name."""
    yield from map(os.fspath, code_files)
    yield from (source.origin for source in registry.sources())
    yield from device.options.values()
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        yield from map(os.fsdecode, line.split(maxsplit=5)[5:])
    for module in list(sys.modules.values()):
        if isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str):
            yield file
