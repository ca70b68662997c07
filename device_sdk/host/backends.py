"""Finds a plugin, opens its devices, and asks what it supports."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from device_sdk.compiler.kernels import Accepts
from device_sdk.ops.definition import OpDef
from device_sdk.ops.expression import Pattern
from device_sdk.runtime import discovery, plugin
from device_sdk.runtime.device import Device, DeviceInfo
from device_sdk.runtime.discovery import default_device, registry, split_device
from device_sdk.runtime.inventory import list_plugins

__all__ = [
    "Backend",
    "default_device",
    "fallback_reasons",
    "list_plugins",
    "open_device",
    "parse_target",
    "set_default_device",
    "split_device",
]


@dataclass(frozen=True)
class Backend:
    """A plugin as a framework sees it. Two are equal if they stand for the same plugin.

    The plugin is started, with its options, when its devices are first counted or opened. Until
    then it appears to support nothing.
    """

    _plugin: plugin.Plugin

    @classmethod
    def find(cls, name: str) -> "Backend":
        """Loads the plugin's code, but does not start it."""
        return cls(registry.find(name).require())

    @classmethod
    def of(cls, device: Device) -> "Backend":
        assert isinstance(device._plugin, plugin.Plugin)
        return cls(device._plugin)

    @classmethod
    def started(cls) -> list["Backend"]:
        """Those that are in use in this process, the oldest first."""
        return [cls(each) for each in plugin._created]

    def __str__(self) -> str:
        return self.name

    @property
    def name(self) -> str:
        return self._plugin.name

    @property
    def version(self) -> str:
        return self._plugin.version

    @property
    def is_started(self) -> bool:
        return self._plugin.device_count > 0

    @property
    def device_count(self) -> int:
        return self._started().device_count

    def open(self, indices: Iterable[int]) -> Device:
        """The first of these devices that works, with a warning if one before it does not."""
        return registry.first_working(self._started(), indices)

    def describe(self, index: int) -> DeviceInfo:
        """What a device says of itself. It is not opened."""
        return self._started().describe(index)

    def configure(self, options: Mapping[str, object]) -> None:
        """Sets its options for the whole process. Once it has started, they cannot change."""
        registry.configure(self.name, options)

    def open_with(self, index: int, options: Mapping[str, str]) -> Device:
        """A device with these options on top of the process's own.

        If they differ from those, it belongs to a further instance of the plugin, which serves all
        who ask for the same options and lasts as long as the process.
        """
        return registry.with_options(self._started(), index, options)

    def _started(self) -> plugin.Plugin:
        return self._plugin if self.is_started else registry.plugin(self.name)

    @property
    def has_kernels(self) -> bool:
        return bool(self._plugin.kernels)

    @property
    def has_compiler(self) -> bool:
        return self._plugin.compiler is not None

    @property
    def compiles_each_shape(self) -> bool:
        """Whether it has a compiler, and that takes no symbolic extents."""
        return bool(self._plugin.compiler and not self._plugin.compiler.is_symbolic)

    @property
    def has_streams(self) -> bool:
        """Without them, every call has finished when it returns."""
        return "streams" in self._plugin.features

    @property
    def maps_memory(self) -> bool:
        """Whether `Array._map` can give the host an address in its memory."""
        return "map" in self._plugin.features

    def op(self, name: str) -> OpDef:
        """An op of the catalogue, or one of the plugin's own by its full name."""
        return self._plugin.op(name)

    def custom_ops(self) -> Mapping[str, OpDef]:
        return self._plugin.custom_ops()

    def patterns(self) -> tuple[Pattern, ...]:
        """The plugin's fusion patterns, in the order in which they are to be tried."""
        return self._plugin.patterns()

    def channels_last_ops(self) -> set[str]:
        """The qualified names of the ops whose kernels are fastest with the channels innermost."""
        return {
            name
            for (name, _), kernels in self._plugin.kernels.items()
            if any(kernel.accepts & Accepts.CHANNELS_LAST for kernel in kernels)
        }


def parse_target(target: str | os.PathLike[str]) -> tuple[Backend, int | None]:
    """What a user means by `NAME`, `NAME:INDEX` or a plugin's file. No index gives None."""
    text = os.fspath(target)
    name, index = (registry.add_file(text), None) if discovery.is_path(text) else split_device(text)
    return Backend.find(name), index


def open_device(target: str | None, options: Mapping[str, str]) -> Device:
    """Sets the options of a target's plugin, and opens its device. None is the default device."""
    return discovery.open_target(target or default_device(), options)


def set_default_device(device: Device) -> None:
    """Makes a device the default, and what its plugin's name means without an index."""
    registry.adopt(device)


def fallback_reasons(device: Device) -> dict[str, str]:
    """For each op that has run on the host in place of this device, the latest reason."""
    return dict(device._fallback_reasons)
