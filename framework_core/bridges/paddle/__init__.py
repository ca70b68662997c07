"""Any plugin as a CustomDevice of stock PaddlePaddle: `register` it, and then import paddle."""

import atexit
import contextlib
import ctypes
import importlib
import os
import sys
import sysconfig
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace

from device_sdk import Device, InvalidArgumentError, PluginLoadError, UnsupportedError, bridging
from device_sdk.runtime import discovery, origins
from framework_core.bridges import building
from framework_core.bridges.paddle import calls, kernels

__all__ = ["kernel_counts", "register"]

_TESTED = ("3.3",)
#: Paddle reads these as its own devices.
_TAKEN = ("cpu", "gpu", "xpu", "ipu", "cuda", "dcu")
_FLAGS = {
    # One allocator for each device, whatever the stream, which the shim then replaces.
    "FLAGS_use_system_allocator": "1",
    # The shim falls back itself, since Paddle's way is silent, and wrong on a view.
    "FLAGS_enable_api_kernel_fallback": "0",
    # A program runs on its caller's thread, whose fallback policy and source line then hold.
    "FLAGS_enable_pir_in_executor_trace_run": "1",
    "FLAGS_new_executor_serial_run": "1",
}

_state = SimpleNamespace(device=None, shim=None, rows=())


def register(name: str | os.PathLike[str] | Device, /) -> str:
    """Makes a plugin's devices Paddle's default ones, and returns their type's name in Paddle.

    `name` is a plugin's name or file, or one of its devices. A process can register one plugin,
    and only before it imports paddle.
    """
    device = name if isinstance(name, Device) else discovery.open_target(os.fspath(name), {})
    plugin = device._plugin
    if _state.device is not None:
        if _state.device._plugin is not plugin:
            raise UnsupportedError(
                f"{_state.device._plugin} is registered with Paddle, and a process has room for one"
            )
        return str(plugin.name)
    if "paddle" in sys.modules:
        raise UnsupportedError(
            "Paddle looks for devices only while it is imported, which it already is. Call "
            "register before `import paddle`, and before importing any package that imports it."
        )
    if plugin.name in _TAKEN:
        raise InvalidArgumentError(f"Paddle has a device named {plugin.name}; rename the plugin")
    library = _build(building.find("paddle", "paddlepaddle", _TESTED))
    devices = [plugin.device(index) for index in range(plugin.device_count)]
    offer = (plugin.name, bridging.bridge_table_address(), [(x, x._address) for x in devices])
    with _offering(offer, library.parent):
        paddle = importlib.import_module("paddle")
    if plugin.name not in (paddle.device.get_all_custom_device_type() or ()):
        raise PluginLoadError(f"Paddle {paddle.__version__} did not load {library}")
    paddle.set_device("cpu")  # until the kernels are there
    shim = ctypes.PyDLL(str(library))
    atexit.register(shim.dsdk_paddle_close)
    _state.rows = _add_kernels(shim, plugin.name)
    _state.device, _state.shim = device, shim
    origins.skip_package("paddle")
    paddle.set_device(f"{plugin.name}:{devices.index(device)}")
    return plugin.name


def kernel_counts() -> dict[str, int]:
    """Each Paddle kernel that is lowered to catalogue ops, and how often it has run so."""
    if _state.shim is None:
        raise UnsupportedError("no plugin is registered with Paddle")
    counts = Counter(dict.fromkeys(_state.rows, 0))
    for name, count in _state.shim.dsdk_paddle_counts():
        counts[name] += count
    return dict(counts)


def _build(paddle: building.Framework) -> Path:
    python, headers = Path(sysconfig.get_path("include")), paddle.folder / "include"
    if not (python / "Python.h").exists():
        raise PluginLoadError(
            f"the paddle bridge is compiled on first use, which needs Python.h in {python}. "
            "Install Python's headers (apt install python3-dev)."
        )
    flags = ["-std=c++17", "-DPADDLE_WITH_CUSTOM_DEVICE", f"-I{python}"]
    flags += [f"-isystem{x}" for x in (headers, headers / "third_party")]
    flags += [f"-L{paddle.folder / 'libs'}", "-l:libphi_core.so", "-l:libcommon.so"]
    return building.shim(paddle, sorted(Path(__file__).with_name("shim").iterdir()), flags)


@contextlib.contextmanager
def _offering(offer: object, folder: Path) -> Iterator[None]:
    """Only for the import: a child process must not load the shim unless it registers too."""
    variables = {**_FLAGS, "CUSTOM_DEVICE_ROOT": str(folder)}
    before = {key: os.environ[key] for key in variables if key in os.environ}
    os.environ.update(variables)
    vars(sys)["_device_sdk_paddle"] = offer
    try:
        yield
    finally:
        del vars(sys)["_device_sdk_paddle"]
        for key in variables:
            os.environ.pop(key, None)
        os.environ.update(before)


def _add_kernels(shim: ctypes.PyDLL, device_type: str) -> list[str]:
    for function in ("start", "add", "add_foreign", "counts"):
        getattr(shim, f"dsdk_paddle_{function}").restype = ctypes.py_object
    rows = set()
    survey = shim.dsdk_paddle_start(device_type.encode(), ctypes.py_object(calls.HOOKS))
    for name, dtype, model, row in kernels.entries(survey):
        shim.dsdk_paddle_add(
            *(text.encode() for text in (device_type, name, dtype, model)),
            ctypes.py_object(row.function if row else None),
            ctypes.py_object(row.keywords if row else ()),
            bool(row and row.takes_views),
        )
        if row:
            rows.add(name)
    shim.dsdk_paddle_add_foreign(device_type.encode(), ctypes.py_object(kernels.computes))
    return sorted(rows)
