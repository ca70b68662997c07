"""Builds and loads the shim."""

import ctypes
from pathlib import Path
from typing import Any

from device_sdk.host import OutOfRangeError, PluginLoadError, UnsupportedError, bridging
from device_sdk.host.backends import Backend
from framework_core.bridges import building

TESTED = ("2.13",)

#: Registrations last as long as their library does.
_libraries: list[Any] = []


def build() -> Path:
    """Needs PyTorch installed, but does not import it."""
    framework = building.find("torch", "torch", TESTED)
    sources = sorted(Path(__file__).with_name("shim").iterdir())
    # Reading the headers takes nearly all of the build, and higher levels would lengthen it.
    flags = ["-std=c++20", "-O1", "-isystem", str(framework.folder / "include")]
    flags += [f"-L{framework.folder / 'lib'}", "-lc10", "-ltorch_cpu"]
    return building.shim(framework, sources, flags)


def attach(library: Path, plugin: Backend, first: int) -> None:
    """PyTorch is imported by now, so its libraries are found among the loaded ones."""
    import torch

    from framework_core.bridges.torch import checks
    from framework_core.bridges.torch.tracing import untraced

    entry = ctypes.CDLL(str(library)).device_sdk_attach
    entry.restype = ctypes.c_char_p
    table = ctypes.c_void_p(bridging.table_address())
    if failure := entry(table, plugin.device_count, first):
        raise UnsupportedError(f"cannot register a device with PyTorch: {failure.decode()}")

    def open_device(index: int) -> int:
        try:
            return bridging.device_address(plugin.open([index]))
        except PluginLoadError as error:
            raise RuntimeError(str(error)) from error

    def raise_out_of_range(message: str) -> None:
        raise checks.as_in_pytorch(OutOfRangeError(message))

    def handle_signals() -> None:
        """Python runs the handlers of pending signals when it enters a function."""

    _libraries.append(ops := torch.library.Library("device_sdk", "FRAGMENT"))
    for function, schema in (
        (open_device, "(int index) -> int"),
        (raise_out_of_range, "(str message) -> ()"),
        (handle_signals, "() -> ()"),
    ):
        ops.impl(ops.define(function.__name__ + schema), untraced(function), "CPU")
