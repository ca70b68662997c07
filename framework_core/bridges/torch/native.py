"""Builds and loads the shim."""

import ctypes
from pathlib import Path
from typing import Any

from device_sdk.host import OutOfRangeError, PluginLoadError, UnsupportedError, bridging
from device_sdk.host.backends import Backend
from framework_core.bridges import building

TESTED = ("2.13", "2.14", "2.15", "2.16")

#: The ops whose kernels are in dispatch.cpp.
_IN_THE_SHIM = (
    "adopt(int address, int bytes, int device, ScalarType dtype, int offset, int[] size, "
    "int[] stride) -> Tensor",
    "default_generator(int device) -> Generator",
    "replay(str op) -> ()",
)

#: Registrations last as long as their library does.
_libraries: list[Any] = []


def build() -> Path:
    """Needs PyTorch installed, but does not import it."""
    framework = building.find("torch", "torch", TESTED, tries_newer=True)
    sources = sorted(Path(__file__).with_name("shim").iterdir())
    headers = framework.folder / "include"
    # -O1 would take a fifth longer, and save a replayed op 0.3 microseconds.
    flags = ["-std=c++20", "-Og", f"-isystem{headers}", f"-isystem{headers / 'kineto'}"]
    flags += [f"-L{framework.folder / 'lib'}", "-lc10", "-ltorch_cpu"]
    return building.shim(framework, sources, flags)


def attach(library: Path, plugin: Backend, first: int) -> None:
    """PyTorch is imported by now, so its libraries are found among the loaded ones."""
    import torch

    from framework_core.bridges.torch import checks, profiling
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

    def raise_out_of_range(message: int) -> int:
        text = ctypes.string_at(message).decode(errors="replace")
        raise checks.as_in_pytorch(OutOfRangeError(text))

    def handle_signals(_: int) -> int:
        """Python runs the handlers of pending signals when it enters a function."""
        return 0

    _libraries.append(ops := torch.library.Library("device_sdk", "FRAGMENT"))
    for schema in _IN_THE_SHIM:
        ops.define(schema)
    profiler = profiling.Profiler(plugin.name)
    hooks = open_device, raise_out_of_range, handle_signals
    for hook in (*hooks, profiler.start_profile, profiler.stop_profile):
        name = ops.define(f"{hook.__name__}(int argument) -> int")
        ops.impl(name, untraced(lambda argument, hook=hook: hook(argument)), "CPU")
