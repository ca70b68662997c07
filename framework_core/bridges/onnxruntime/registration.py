"""Shows a plugin's devices to a copy of ONNX Runtime."""

import itertools
import re
import warnings
from types import ModuleType
from typing import Any

from device_sdk.host import Error, OutOfMemoryError, UnsupportedError
from device_sdk.host.backends import Backend
from framework_core.bridges.onnxruntime import hooks
from framework_core.bridges.onnxruntime.api import LIBRARY, ffi, lib
from framework_core.bridges.onnxruntime.provider import SUFFIX

#: ONNX Runtime's device id for each device's memory, by the device's name.
memory_ids: dict[str, int] = {}
#: They stay clear of the ids of other providers whose memory has no vendor, such as WebGPU's.
_next_id = itertools.count(1000)
_registered: set[str] = set()
_TYPES = {"cpu": lib.OrtHardwareDeviceType_CPU, "gpu": lib.OrtHardwareDeviceType_GPU}


def provider_name(plugin: Backend) -> str:
    return plugin.name + SUFFIX


def _semantic(version: str) -> str:
    """A plugin's version is any text, but ONNX Runtime insists on three numbers."""
    numbers = [*re.findall(r"[0-9]{1,9}", version), "0", "0", "0"]
    return ".".join(str(int(n)) for n in numbers[:3])


def _cut(text: str) -> bytes:
    return text.encode()[:255].decode(errors="ignore").encode()


def _offered(plugin: Backend, index: int, has_device_memory: bool) -> dict[str, Any] | None:
    try:
        info = plugin.describe(index)
    except Error as error:
        warnings.warn(f"{plugin}:{index} is left out: {error}", RuntimeWarning, stacklevel=2)
        return None
    if (name := f"{plugin}:{index}") not in memory_ids:
        memory_ids[name] = next(_next_id)
    return {
        "name": _cut(info.name),
        "driver": _cut(info.driver_version),
        "type": _TYPES.get(info.type, lib.OrtHardwareDeviceType_NPU),
        "index": index,
        "memory_id": memory_ids[name] * has_device_memory,
    }


def register(plugin: Backend, runtime: ModuleType, *, has_device_memory: bool) -> None:
    """`runtime` is onnxruntime, or a package with a copy of it. One thread may call at a time."""
    if not hasattr(runtime, "register_execution_provider_library"):
        raise UnsupportedError(
            f"{runtime.__name__} {runtime.__version__} takes no plugin providers: upgrade it"
        )
    hooks.install()
    indices, limit = range(plugin.device_count), lib.DSDK_ORT_MAX_DEVICES
    for first in indices[::limit]:
        if (name := f"{runtime.__name__}.{plugin}.{first}") in _registered:
            continue
        described = (_offered(plugin, i, has_device_memory) for i in indices[first:][:limit])
        devices = [*filter(None, described)]
        texts = name, provider_name(plugin), plugin.name, _semantic(plugin.version)
        offer = ffi.new("dsdk_ort_offer *", [*map(_cut, texts), len(devices), devices])
        if not lib.dsdk_ort_add_offer(offer):
            raise OutOfMemoryError("no host memory is left")
        try:
            runtime.register_execution_provider_library(name, LIBRARY)
        except Exception as error:  # its errors share no class
            raise UnsupportedError(f"cannot register {plugin}: {error}") from None
        _registered.add(name)
