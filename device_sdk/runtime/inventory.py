"""What is installed: every plugin with its devices, or with the reason why it has none."""

from dataclasses import dataclass, field

from device_sdk.errors import Error
from device_sdk.runtime.device import DeviceInfo
from device_sdk.runtime.discovery import Source, registry

_EXTENSIONS = ("streams", "kernels", "ops", "graph", "profiler", "collectives")


@dataclass(frozen=True, kw_only=True)
class PluginInfo:
    name: str | None  # None for a file that could not be loaded
    origin: str
    error: str | None = None
    version: str | None = None
    threading: str | None = None
    extensions: tuple[str, ...] = ()
    options: dict[str, str] = field(default_factory=dict)  # each key's help
    devices: dict[str, DeviceInfo] = field(default_factory=dict)  # by NAME:INDEX
    device_errors: dict[str, str] = field(default_factory=dict)  # those that cannot be described


def inspect(source: Source) -> PluginInfo:
    plugin = source.load()
    if plugin is None:
        return PluginInfo(name=source.name, origin=source.origin, error=source.failure)
    error, devices, device_errors = None, {}, {}
    try:
        if (first := registry.find(plugin.name)) is not source:
            error = f"duplicate name: {plugin} is already provided by {first.origin}"
        else:
            for index in range(registry.plugin(plugin.name).device_count):
                try:
                    devices[f"{plugin}:{index}"] = plugin.describe(index)
                except KeyboardInterrupt:
                    raise
                except Error as failure:
                    device_errors[f"{plugin}:{index}"] = str(failure)
            if not devices:
                error = "\n".join(dict.fromkeys(device_errors.values()))
    except KeyboardInterrupt:
        raise
    except Error as failure:
        error = str(failure).removeprefix(f"{plugin} is unavailable: ")
    offered = plugin.features | ({"kernels"} if plugin.kernels else set())
    return PluginInfo(
        name=plugin.name,
        origin=source.origin,
        error=error,
        version=plugin.version,
        threading=plugin.threading,
        extensions=tuple(name for name in _EXTENSIONS if name in offered),
        options={key: spec.help for key, spec in plugin.option_specs.items()},
        devices=devices,
        device_errors=device_errors,
    )


def list_plugins() -> list[PluginInfo]:
    """Loads every plugin, and opens no device. A plugin's failure is in its `error`."""
    return [inspect(source) for source in registry.sources()]
