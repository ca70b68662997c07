"""One instance of a plugin: its tables, its options and its devices."""

import atexit
import os
import sys
import threading
import uuid
from collections.abc import Iterable, Mapping
from typing import NamedTuple, Self

from device_sdk import _native
from device_sdk.errors import (
    Error,
    InvalidArgumentError,
    PluginLoadError,
    UnsupportedError,
    suggestion,
)
from device_sdk.ops import CATALOGUE
from device_sdk.ops.definition import OpDef
from device_sdk.ops.expression import Pattern
from device_sdk.runtime import options
from device_sdk.runtime.device import Device, DeviceInfo

_THREADING = ("serialised", "concurrent", "dedicated")
_DEVICE_TYPES = {1: "cpu", 2: "gpu", 3: "simulated"}


class OptionSpec(NamedTuple):
    key: str
    help: str
    per_device: bool


class Kernel(NamedTuple):
    position: int
    op: str
    version: int
    accepts: int
    alignment: int


class Compiler(NamedTuple):
    """What a plugin's graph table declares."""

    flags: int
    accepts: int
    alignment: int
    max_nodes: int  # 0 for no limit
    max_operands: int
    loads: bool

    @property
    def takes_views(self) -> bool:
        return not self.flags & 1


class Plugin(_native.Plugin):
    """Construction only checks the core table. `create` makes the first call into the plugin."""

    def __new__(cls, table_address: int) -> Self:
        return super().__new__(cls, table_address)

    def __init__(self, table_address: int) -> None:
        self.table_address = table_address
        self.name, self.version, self.abi, threads, specs = self._core()
        self.threading = _THREADING[threads]
        self.option_specs = {spec[0]: OptionSpec(*spec) for spec in specs}
        self.options: dict[str, str] = {}
        self.device_options: dict[int, dict[str, str]] = {}
        self.device_count = 0
        self.features: frozenset[str] = frozenset()
        self.kernels: dict[tuple[str, int], list[Kernel]] = {}
        self.compiler: Compiler | None = None
        self.devices: dict[int, Device] = {}
        self._lock = threading.RLock()

    def __str__(self) -> str:
        return self.name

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
            self.device_count = self._create(dict(settings), self._cache_dir())
        except KeyboardInterrupt:
            raise
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"{self}: {error}") from None
        except Error as error:
            raise PluginLoadError(f"{self} is unavailable: {error}") from None
        self.options = dict(settings)
        declared = self._compiler()
        self.compiler = Compiler._make(declared) if declared else None
        features: dict[str, object] = {
            **self._features(),
            "ops": self._extension("dsdk.op", 1),
            "graph": self.compiler,
            "profiler": self._extension("dsdk.profiler", 1),
            "collectives": self._extension("dsdk.collective", 1),
        }
        self.features = frozenset(name for name, present in features.items() if present)
        for kernel in map(Kernel._make, self._kernels()):
            self.kernels.setdefault((kernel.op, kernel.version), []).append(kernel)
        _created.append(self)
        return self

    @property
    def stores_binaries(self) -> bool:
        return bool(self.compiler and self.compiler.loads)

    def custom_ops(self) -> Mapping[str, OpDef]:
        if "ops" not in self.features:
            return {}
        from device_sdk import custom  # which needs cffi

        return custom.ops_of(self)

    def patterns(self) -> tuple[Pattern, ...]:
        if "ops" not in self.features:
            return ()
        from device_sdk import custom

        return custom.patterns_of(self)

    def op(self, name: str) -> OpDef:
        """An op of the catalogue, or one of this plugin's own by its full name."""
        found = CATALOGUE.get(name) or self.custom_ops().get(name)
        if found is None:
            hint = suggestion(name, self.custom_ops() if "." in name else CATALOGUE)
            if "." in name and (owner := name.partition(".")[0]) != self.name:
                hint = f"Its operands must be on a device of {owner}."
            raise UnsupportedError(f"{self} has no op {name!r}. {hint}")
        return found

    def _cache_dir(self) -> bytes:
        return os.fsencode(options.cache_dir(self.name))

    def describe(self, index: int) -> DeviceInfo:
        name, kind, driver, identity, alignment, largest, flags, bits, width = self._describe(index)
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
            options = self.options | own
            return Device(self, index, options, self._cache_dir(), self.describe(index))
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
