"""The class that an entry point names."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, final

from device_sdk.plugin._config import Config, Host, Option, Threading
from device_sdk.plugin._core_table import table_address
from device_sdk.plugin._devices import Device, DeviceInfo
from device_sdk.plugin._graphs import Compiler
from device_sdk.plugin._kernels import Kernel
from device_sdk.plugin._ops import Op, Pattern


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
        return table_address(type(self))
