"""What `__array_namespace_info__` tells a library about this namespace."""

import contextlib
from typing import Any

from device_sdk.host import Device, DType, PluginLoadError, get_device
from device_sdk.host.backends import list_plugins
from device_sdk.host.dtypes import ALL, HALVES
from framework_core.array_api.data_types import default_dtype, isdtype
from framework_core.core.arguments import DeviceLike

_KINDS = {"real floating": float, "complex floating": complex, "integral": int, "indexing": int}


class NamespaceInfo:
    """Every device stores every dtype. Only the defaults differ, where one has no float64."""

    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": 16}

    def default_device(self) -> Device:
        return get_device()

    def default_dtypes(self, *, device: DeviceLike = None) -> dict[str, DType]:
        return {name: default_dtype(kind, get_device(device)) for name, kind in _KINDS.items()}

    def dtypes(self, *, device: DeviceLike = None, kind: Any = None) -> dict[str, DType]:
        """The standard's dtypes by name, which leaves out float16 and bfloat16."""
        get_device(device)
        return {d.name: d for d in ALL if d not in HALVES and (kind is None or isdtype(d, kind))}

    def devices(self) -> tuple[Device, ...]:
        """Loads every plugin, and opens every device that can be opened."""
        found = []
        for name in (name for plugin in list_plugins() for name in plugin.devices):
            with contextlib.suppress(PluginLoadError):
                found.append(get_device(name))
        return tuple(found)


def __array_namespace_info__() -> NamespaceInfo:
    return NamespaceInfo()
