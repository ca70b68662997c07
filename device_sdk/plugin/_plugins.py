"""The class that an entry point names."""

import enum
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, ClassVar, Protocol, final

from device_sdk.abi import C
from device_sdk.plugin._devices import Device, DeviceInfo
from device_sdk.plugin._graphs import Compiler
from device_sdk.plugin._kernels import Kernel
from device_sdk.plugin._ops import Op, Pattern


class Threading(enum.IntEnum):
    """How the host may call a plugin and all its devices. The host enforces it."""

    SERIALISED = C.DSDK_THREADING_SERIALISED  # any thread, one call at a time
    CONCURRENT = C.DSDK_THREADING_CONCURRENT  # any threads at once, on one stream or executable too
    DEDICATED = C.DSDK_THREADING_DEDICATED  # one thread makes every call


@dataclass(frozen=True)
class Option:
    """An option that the plugin understands. The host refuses every key that is not declared."""

    key: str
    help: str  # one line, with the default
    _: KW_ONLY
    per_device: bool = False  # whether `Plugin.open` reads it


@dataclass(frozen=True)
class Config:
    options: Mapping[str, str]  # those that the user set
    cache_dir: Path  # this plugin's own; it may not exist yet, and processes share it


class Host(Protocol):
    """The host's services. Any thread may call them, until `Plugin.close` returns."""

    def log(self, level: int, message: str) -> None:
        """`level` is one of the `logging` module's."""

    def report_device_lost(self, index: int, message: str) -> None:
        """Reports a loss that was noticed outside any call, by a watchdog for example."""


class Plugin(ABC):
    """A backend. Name the subclass in the entry-point group `device_sdk.plugins`.

    The SDK makes a new instance, without arguments, each time that the host creates the plugin.
    It also makes one merely to read the class, so touch the driver in `discover`, not before.
    """

    name: ClassVar[str]  # [a-z][a-z0-9_]*; devices are NAME:INDEX
    version: ClassVar[str]
    threading: ClassVar[Threading] = Threading.SERIALISED
    options: ClassVar[Sequence[Option]] = ()

    # These are read after `discover`, which may set them on the instance.
    device_class: type[Device[Any]]  # the methods that it overrides are what the host is offered
    kernels: Sequence[Kernel] = ()
    ops: Sequence[Op] = ()
    patterns: Sequence[Pattern] = ()  # tried in order, before the host's own
    compiler: Compiler | None = None

    host: Host  # set before `discover`

    @abstractmethod
    def discover(self, config: Config) -> Sequence[DeviceInfo]:
        """Finds the hardware. With none, raise `PluginLoadError` and say how to get it."""

    def open(self, index: int, config: Config) -> Device[Any]:
        """A new instance of `device_class`. `config` has the plugin's options and the device's."""
        return self.device_class()

    def close(self) -> None:  # noqa: B027 - optional
        """The last call, if `discover` succeeded. Every device is closed."""

    @final
    def __dsdk_table__(self) -> int:
        """The address of this plugin's `dsdk_core_table`, valid for the rest of the process."""
        from device_sdk.plugin._core_table import table_address  # which imports this module

        return table_address(type(self))
