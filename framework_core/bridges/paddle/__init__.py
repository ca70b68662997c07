"""Any plugin as a CustomDevice of stock PaddlePaddle: `register` it, and then import paddle."""

import atexit
import contextlib
import ctypes
import importlib
import os
import sys
import sysconfig
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType, SimpleNamespace

from device_sdk.host import (
    Device,
    InvalidArgumentError,
    PluginLoadError,
    UnsupportedError,
    bridging,
    get_device,
)
from device_sdk.host.backends import Backend, parse_target
from device_sdk.host.interception import skip_package
from framework_core.bridges import building, profiling
from framework_core.bridges.paddle import calls, distributed, embeddings, kernels
from framework_core.bridges.paddle.distributed import launching
from framework_core.bridges.paddle.graphs import programs, steps

__all__ = ["kernel_counts", "register"]

_TESTED = ("3.3",)
#: Paddle reads these as its own devices.
_TAKEN = ("cpu", "gpu", "xpu", "ipu", "cuda", "dcu")
_ROOT = "CUSTOM_DEVICE_ROOT"

_state = SimpleNamespace(plugin=None, shim=None, lowerings=())


def register(name: str | os.PathLike[str] | Device, /, *, graphs: bool = True) -> str:
    """Makes a plugin's devices Paddle's default ones, and returns their type's name in Paddle.

    `name` is a plugin's name or file, or one of its devices. A process can register one plugin,
    and only before it imports paddle. Without `graphs`, a program's kernels run one at a time.
    """
    device = _default_device(name)
    plugin, index = Backend.of(device), device.index
    if _state.plugin is not None:
        if _state.plugin != plugin:
            raise UnsupportedError(
                f"{_state.plugin} is registered with Paddle, and a process has room for one"
            )
        return plugin.name
    if "paddle" in sys.modules:
        raise UnsupportedError(
            "Paddle looks for devices only while it is imported, which it already is. Call "
            "register before `import paddle`, and before importing any package that imports it."
        )
    if plugin.name in _TAKEN:
        raise InvalidArgumentError(f"Paddle has a device named {plugin.name}; rename the plugin")
    framework = building.find("paddle", "paddlepaddle", _TESTED)
    library = _build(framework)
    launching.choose_backend(plugin, index)
    offer = (plugin.name, bridging.table_address(), plugin.device_count, index)
    with _offering(offer, library, framework):
        paddle = importlib.import_module("paddle")
    if plugin.name not in (paddle.device.get_all_custom_device_type() or ()):
        raise PluginLoadError(f"Paddle {paddle.__version__} did not load {library}")
    paddle.set_device("cpu")  # until the kernels are there
    shim = ctypes.PyDLL(str(library))
    atexit.register(shim.dsdk_paddle_close)
    _state.lowerings = _add_kernels(shim, plugin, graphs)
    distributed.install(paddle, shim, plugin)
    _state.plugin, _state.shim = plugin, shim
    skip_package("paddle")
    _allow_bfloat16_amp(paddle, plugin.name)
    embeddings.install(paddle, plugin.name)
    paddle.set_device(f"{plugin.name}:{index}")
    return plugin.name


def kernel_counts() -> dict[str, int]:
    """Each Paddle kernel that is lowered to catalogue ops, and how often it has run so."""
    if _state.shim is None:
        raise UnsupportedError("no plugin is registered with Paddle")
    counts = Counter(dict.fromkeys(_state.lowerings, 0))
    for name, count in _state.shim.dsdk_paddle_counts():
        counts[name] += count
    return dict(counts)


def _default_device(name: str | os.PathLike[str] | Device) -> Device:
    """The only one that is opened now. Paddle's launcher gives each rank its own by a flag."""
    if isinstance(name, Device):
        return name
    plugin, index = parse_target(name)
    with launching.own_cores(plugin):
        index = launching.device_index(plugin) if index is None else index
        return get_device(plugin.name) if index is None else plugin.open([index])


def _allow_bfloat16_amp(paddle: ModuleType, name: str) -> None:
    """Paddle has a closed list of device types for it, and computes in float32 on any other."""
    amp = vars(importlib.import_module("paddle.amp.auto_cast"))
    is_listed = amp["_is_custom_device_bfloat16_supported"]
    amp["_is_custom_device_bfloat16_supported"] = lambda: (
        paddle.get_device().partition(":")[0] == name or is_listed()
    )


def _build(paddle: building.Framework | None = None) -> Path:
    paddle = paddle or building.find("paddle", "paddlepaddle", _TESTED)
    python, headers = Path(sysconfig.get_path("include")), paddle.folder / "include"
    needs = {python / "Python.h": "Install Python's headers (apt install python3-dev)."}
    flags = ["-std=c++17", "-DPADDLE_WITH_CUSTOM_DEVICE", f"-I{python}"]
    flags += [f"-isystem{x}" for x in (headers, headers / "third_party")]
    flags += [f"-L{paddle.folder / 'libs'}", "-l:libphi_core.so", "-l:libcommon.so"]
    return building.shim(paddle, sorted(Path(__file__).with_name("shim").iterdir()), flags, needs)


@contextlib.contextmanager
def _offering(offer: object, library: Path, paddle: building.Framework) -> Iterator[None]:
    """Only for the import: a child process must not load the shim unless it registers too.

    Paddle loads devices from one folder, so the shim is listed beside those that it would load.
    """
    before = os.environ.get(_ROOT)
    usual = str(paddle.folder.with_name("paddle_custom_device")) if before is None else before
    with tempfile.TemporaryDirectory() as folder:
        for file in (library, *(Path(usual).glob("*.so") if usual else ())):
            if not Path(folder, file.name).is_symlink():
                Path(folder, file.name).symlink_to(file.absolute())
        os.environ[_ROOT], vars(sys)["_device_sdk_paddle"] = folder, offer
        try:
            yield
        finally:
            del os.environ[_ROOT], vars(sys)["_device_sdk_paddle"]
            if before is not None:
                os.environ[_ROOT] = before


def _add_kernels(shim: ctypes.PyDLL, plugin: Backend, graphs: bool) -> list[str]:
    def card(index: int) -> tuple[Device, int, str]:
        device = plugin.open([index])
        return device, bridging.device_address(device), device.info.name

    for function in ("start", "add", "add_foreign", "counts"):
        getattr(shim, f"dsdk_paddle_{function}").restype = ctypes.py_object
    shim.dsdk_paddle_is_alive.argtypes = [ctypes.c_int64]
    runner = programs.Runner(shim.dsdk_paddle_is_alive)
    graph_hooks = (steps.describe, runner.flush, runner.forget) if graphs else (None,) * 3
    tracer, lowerings = profiling.Tracer(plugin.name, "Paddle"), set()
    cpu_kernels = shim.dsdk_paddle_start(
        ctypes.py_object((*calls.TENSOR_HOOKS, *calls.FALLBACK_HOOKS, *graph_hooks, tracer, card))
    )
    for name, dtype, model, lowering in kernels.entries(cpu_kernels):
        shim.dsdk_paddle_add(
            *(text.encode() for text in (name, dtype, model)),
            ctypes.py_object(lowering.function if lowering else None),
            ctypes.py_object(lowering.keywords if lowering else ()),
            bool(lowering and lowering.takes_views),
            name in kernels.SHARING,
        )
        if lowering:
            lowerings.add(name)
    shim.dsdk_paddle_add_foreign(ctypes.py_object(kernels.computes))
    for check, (code, reason) in calls.FAILED_CHECKS.items():
        for marker in check.markers:
            shim.dsdk_paddle_add_check(marker.encode(), reason.encode(), code)
    return sorted(lowerings)
