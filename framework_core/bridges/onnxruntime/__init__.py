"""Stock ONNX Runtime on any plugin, as an execution provider. It needs Python in the process."""

import os
import sys
import threading
from importlib.util import find_spec
from typing import Any, TypeAlias

from device_sdk.host import Device, InvalidArgumentError, UnsupportedError, get_device
from device_sdk.host.backends import Backend, parse_target

__all__ = ["memory_of", "register", "session"]

_Target: TypeAlias = str | os.PathLike[str] | Device
_lock = threading.Lock()


def _target(name: _Target) -> tuple[Backend, int | None]:
    if not isinstance(name, str | os.PathLike | Device):
        raise InvalidArgumentError(f"expected a plugin's name, its path or a Device, not {name!r}")
    if not (find_spec("onnx") and find_spec("onnxruntime")):
        raise UnsupportedError(
            'this needs the "onnxruntime" extra of device-sdk: pip install ".[onnxruntime]"'
        )
    return parse_target(str(name) if isinstance(name, Device) else name)


def register(name: _Target, /, **options: object) -> str:
    """Adds a plugin's devices to `onnxruntime.get_ep_devices()`, and returns their `ep_name`.

    The plugin is given by its name or its file's path. `options` are its options for the whole
    process. onnxruntime-genai has a copy of ONNX Runtime of its own, which gets the devices too if
    that package has been imported. Registering a plugin again does only what is still to do.
    """
    plugin, _ = _target(name)
    import onnxruntime

    from framework_core.bridges.onnxruntime import registration

    plugin.configure(options)
    with _lock:
        registration.register(plugin, onnxruntime, has_device_memory=True)
        if genai := sys.modules.get("onnxruntime_genai"):  # whose tensors are all on the host
            registration.register(plugin, genai, has_device_memory=False)
    return registration.provider_name(plugin)


def _registered(device: _Target) -> tuple[str, str]:
    """The provider's name, and the device's."""
    plugin, index = _target(device)
    provider, count = register(device), plugin.device_count
    if index is not None and index >= count:
        raise InvalidArgumentError(f"there is no {plugin}:{index}; the plugin has {count}")
    if index is None:
        index = get_device(plugin.name).index if count > 1 else 0
    return provider, f"{plugin}:{index}"


def session(
    model: Any,
    device: _Target,
    sess_options: Any = None,
    /,
    **provider_options: object,
) -> Any:
    """An `onnxruntime.InferenceSession` on `NAME`, `NAME:INDEX`, a `Device` or a plugin's file.

    `model` is a path, bytes or a `ModelProto`. The provider is added to `sess_options`, so those
    serve one call.
    """
    provider, name = _registered(device)
    import onnxruntime

    options = sess_options or onnxruntime.SessionOptions()
    if options.has_providers():
        raise InvalidArgumentError("these SessionOptions have a provider already: make new ones")
    own = (x for x in onnxruntime.get_ep_devices() if x.ep_name == provider)
    texts = {k: str(int(x) if isinstance(x, bool) else x) for k, x in provider_options.items()}
    options.add_provider_for_devices([x for x in own if x.ep_metadata["device"] == name][:1], texts)
    source = model.SerializeToString() if hasattr(model, "SerializeToString") else model
    return onnxruntime.InferenceSession(source, options, enable_fallback=False)


def memory_of(device: _Target, /) -> tuple[str, int]:
    """The `device_type` and `device_id` by which `OrtValue` and `IOBinding` know its memory."""
    _, name = _registered(device)
    from framework_core.bridges.onnxruntime import registration

    return "gpu", registration.memory_ids[name]
