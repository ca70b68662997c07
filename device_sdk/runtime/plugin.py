"""One instance of a plugin: its options and its devices."""

import atexit
import os
import sys
import threading
import uuid
from collections.abc import Iterable, Mapping
from typing import Self

from device_sdk import _native
from device_sdk.errors import Error, InvalidArgumentError, PluginLoadError, suggestion
from device_sdk.runtime.device import Device, DeviceInfo
from device_sdk.runtime.options import cache_dir
from device_sdk.runtime.tables import PluginTables

_DEVICE_TYPES = {1: "cpu", 2: "gpu", 3: "simulated"}


def _op_names(text: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(x.removeprefix("dsdk.") for x in text.replace(",", " ").split()))


class Plugin(PluginTables):
    """Construction only checks the core table. `create` makes the first call into the plugin."""

    def __init__(self, table_address: int) -> None:
        super().__init__(table_address)
        self.options: dict[str, str] = {}
        self.device_options: dict[int, dict[str, str]] = {}
        self.device_count = 0
        self.devices: dict[int, Device] = {}
        self._lock = threading.RLock()

    def check_options(self, keys: Iterable[str], *, of_device: bool = False) -> None:
        for key in keys:
            if key not in self.option_specs:
                hint = suggestion(key, self.option_specs)
                raise InvalidArgumentError(f"{self} has no option {key!r}. {hint}")
            if of_device and not self.option_specs[key].per_device:
                raise InvalidArgumentError(f"{key!r} is an option of {self}, not of one device")

    def create(self, settings: Mapping[str, str]) -> Self:
        self.check_options(settings)
        try:
            self.device_count = self._create(dict(settings), os.fsencode(cache_dir(self.name)))
        except KeyboardInterrupt:
            raise
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"{self}: {error}") from None
        except Error as error:
            raise PluginLoadError(f"{self} is unavailable: {error}") from None
        self.options = dict(settings)
        self._read_extensions()
        _created.append(self)
        return self

    def describe(self, index: int) -> DeviceInfo:
        described = self._describe(index)
        name, kind, driver, identity, alignment, largest, flags, bits, width, nan, inf = described
        return DeviceInfo(
            name=name,
            type=_DEVICE_TYPES.get(kind, "accelerator"),
            uuid=str(uuid.UUID(bytes=identity)),
            driver_version=driver,
            alignment=alignment,
            max_allocation=largest,
            cacheable=not flags & 1,
            flushes_subnormals=bool(flags & 2),
            has_float64=not flags & 4,
            matmul_fraction_bits=bits,
            index_bits=width or 64,
            narrows_int64=bool(flags & 8),
            drops_nan=_op_names(nan),
            drops_infinity=_op_names(inf),
        )

    def device(self, index: int = 0) -> Device:
        """The device, which is opened on first use."""
        if index >= self.device_count:
            count = f"{self.device_count} device{'s' * (self.device_count != 1)}"
            raise PluginLoadError(f"there is no {self}:{index}; the plugin has {count}")
        with self._lock:
            if index not in self.devices:
                self.devices[index] = self._open(index)
            return self.devices[index]

    def _open(self, index: int) -> Device:
        own = self.device_options.get(index, {})
        self.check_options(own, of_device=True)
        try:
            return Device(self, index, self.options | own, self.describe(index))
        except KeyboardInterrupt:
            raise
        except Error as error:
            kind = InvalidArgumentError if type(error) is InvalidArgumentError else PluginLoadError
            raise kind(f"{self}:{index} cannot be opened: {error}") from None

    def close(self) -> None:
        """Waits for all work and destroys everything. Tensors that remain can only be dropped."""
        if self in _created:
            _created.remove(self)
        self._close()


_created: list[Plugin] = []


# Registered on import, so that the exit handlers of the application, which come later, run first.
@atexit.register
def _close_all() -> None:
    for plugin in _created[::-1]:
        try:
            if not _native.close_at_exit(plugin):
                print(f"device-sdk: interrupted: {plugin} has unfinished work", file=sys.stderr)
        except Error as error:
            print(f"device-sdk: at exit: {error}", file=sys.stderr)


def _after_fork() -> None:
    for plugin in _created:
        plugin._lock = threading.RLock()


os.register_at_fork(after_in_child=_after_fork)
