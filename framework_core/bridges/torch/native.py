"""Builds and loads the shim."""

import ctypes
from collections.abc import Sequence
from pathlib import Path

from device_sdk import Device, UnsupportedError, bridging
from framework_core.bridges import building

TESTED = ("2.13",)


def build() -> Path:
    """Needs PyTorch installed, but does not import it."""
    framework = building.find("torch", "torch", TESTED)
    sources = sorted(Path(__file__).with_name("shim").iterdir())
    # Optimising would lengthen the build, and PyTorch's libraries do the work.
    flags = ["-std=c++20", "-O0", "-isystem", str(framework.folder / "include")]
    flags += [f"-L{framework.folder / 'lib'}", "-lc10", "-ltorch_cpu"]
    return building.shim(framework, sources, flags)


def attach(library: Path, devices: Sequence[Device]) -> None:
    """PyTorch is imported by now, so its libraries are found among the loaded ones."""
    entry = ctypes.CDLL(str(library)).device_sdk_attach
    entry.restype = ctypes.c_char_p
    addresses = (ctypes.c_void_p * len(devices))(*(device._address for device in devices))
    if failure := entry(ctypes.c_void_p(bridging.bridge_table_address()), addresses, len(devices)):
        raise UnsupportedError(f"cannot register a device with PyTorch: {failure.decode()}")
