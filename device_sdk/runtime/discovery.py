"""Finds plugins by entry point and by path, and loads each on first use."""

import contextlib
import functools
import hashlib
import os
import re
import sys
import threading
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from device_sdk import _native
from device_sdk.errors import Error, InvalidArgumentError, PluginLoadError, suggestion
from device_sdk.runtime import options
from device_sdk.runtime.device import Device
from device_sdk.runtime.plugin import Plugin

ENTRY_POINT_GROUP = "device_sdk.plugins"

_python_plugins: list[object] = []  # their tables must outlive every call

#: By a plugin's table: the sizes and times of its files, as they were when it was loaded. So a
#: compiler that was rebuilt does not get its old binaries, even if its version stays the same.
code_stamps: dict[int, list[tuple[int, int]]] = {}
#: Those files, of all plugins.
code_files: set[Path] = set()
_files_by_table: dict[int, list[Path]] = {}


def _stamps(files: Iterable[Path]) -> list[tuple[int, int]]:
    return sorted((s.st_size, s.st_mtime_ns) for s in map(Path.stat, files))


def _note_code(table_address: int, files: Collection[Path]) -> None:
    _files_by_table[table_address] = [file.absolute() for file in files]
    code_files.update(_files_by_table[table_address])
    with contextlib.suppress(OSError):
        code_stamps[table_address] = _stamps(files)


@functools.cache
def code_digests(table_address: int) -> list[str]:
    """Of a plugin's files. Unlike their stamps, they are the same wherever it is installed.

    If a file has changed since it was loaded, they match those of no other process.
    """
    files, digests = _files_by_table.get(table_address, []), []
    with contextlib.suppress(OSError):
        for file in files:
            with file.open("rb") as stream:
                digests.append(hashlib.file_digest(stream, "sha256").hexdigest())
        if _stamps(files) == code_stamps.get(table_address, []):
            return sorted(digests)
    return [os.urandom(16).hex()]


def _files_of(kind: type) -> list[Path]:
    """The file that defines a class, or all those of its package."""
    top = sys.modules.get(kind.__module__.partition(".")[0])
    if folders := getattr(top, "__path__", None):
        files = (file for folder in folders for file in Path(folder).rglob("*"))
        return [file for file in files if file.suffix != ".pyc" and file.is_file()]
    return [Path(file)] if (file := getattr(top, "__file__", None)) else []


def _table_address(located: Any) -> int:
    if isinstance(located, str | os.PathLike):
        address, files = _native.open_library(Path(located).absolute()), [Path(located)]
    elif hasattr(located, "__dsdk_table__"):
        _python_plugins.append(located)
        address = int(located.__dsdk_table__())
        files = _files_of(type(located))
    else:
        raise PluginLoadError(f"its entry point returned {located!r}, not a path or a plugin")
    _note_code(address, files)
    return address


def _locate_file(path: Path) -> Any:
    """A shared library as it is, or what the callable `plugin` of a Python file returns."""
    if not path.is_file():
        raise PluginLoadError(
            f"{path} is no library, but a folder" if path.exists() else f"{path} does not exist"
        )
    if path.suffix.lower() != ".py":
        return path
    from importlib.machinery import SourceFileLoader
    from importlib.util import module_from_spec, spec_from_loader

    loader = SourceFileLoader(f"_device_sdk_plugin_{len(sys.modules)}", str(path))
    spec = spec_from_loader(loader.name, loader)
    assert spec is not None
    module = sys.modules[loader.name] = module_from_spec(spec)
    loader.exec_module(module)
    if not callable(getattr(module, "plugin", None)):
        raise PluginLoadError(f"{path} must set `plugin` to a plugin's class")
    return module.plugin()


@dataclass(eq=False)
class Source:
    """A place that should provide a plugin."""

    origin: str
    locate: Callable[[], Any]
    name: str | None = None  # a file's is known only once it is loaded
    plugin: Plugin | None = None
    failure: str | None = None

    @classmethod
    def of_file(cls, path: str | os.PathLike[str]) -> "Source":
        file = Path(os.path.expanduser(path)).absolute()  # noqa: PTH111 - needs no home
        return cls(str(file), lambda: _locate_file(file))

    def load(self) -> Plugin | None:
        """Loads the code and checks the table, without creating the plugin."""
        if self.plugin is None and self.failure is None:
            try:
                plugin = Plugin(_table_address(self.locate()))
                if self.name not in (None, plugin.name):
                    raise PluginLoadError(f"its table names it {plugin.name}, not {self.name}")
                self.name, self.plugin = plugin.name, plugin
            except KeyboardInterrupt:
                raise
            except (Exception, SystemExit) as error:  # a vendor's import may raise anything
                kind = "" if isinstance(error, Error) else f"{type(error).__name__}: "
                self.failure = f"{kind}{error}"
        return self.plugin

    def require(self) -> Plugin:
        plugin = self.load()
        if plugin is None:
            raise PluginLoadError(f"cannot load {self.name or 'a plugin'} from {self}")
        return plugin

    def __str__(self) -> str:
        return f"{self.origin}: {self.failure}" if self.failure else self.origin


def _entry_points() -> list[Source]:
    from importlib.metadata import EntryPoint, entry_points

    def precedence(point: EntryPoint) -> tuple[bool, str]:
        """Another distribution cannot take over a name that the SDK's own provides."""
        owner = point.dist.name if point.dist else ""
        return owner.replace("_", "-") != "device-sdk", owner or ""

    def source(point: EntryPoint) -> Source:
        origin = f"{point.value} ({precedence(point)[1]})"
        return Source(origin, lambda: point.load()(), point.name)

    return [source(p) for p in sorted(entry_points(group=ENTRY_POINT_GROUP), key=precedence)]


def is_path(target: str) -> bool:
    return os.sep in target or "." in target


def split_device(name: str) -> tuple[str, int | None]:
    match = re.fullmatch(r"([a-z][a-z0-9_-]*)(?::([0-9]{1,9}))?", name.strip().lower())
    if not match:
        hint = ". To load a plugin's file, list it in DEVICE_SDK_PLUGINS" * is_path(name)
        raise InvalidArgumentError(f"{name!r} is not a device: write NAME or NAME:INDEX{hint}")
    return match[1], None if match[2] is None else int(match[2])


class Registry:
    """The plugins of a process. Of two with one name, the first that loads is used."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.settings: list[options.Setting] = []
        self.devices: dict[str, Device] = {}
        self.own: Device | None = None  # see `adopt`
        self._sources: list[Source] | None = None
        self._instances: dict[tuple[Plugin, frozenset[tuple[str, str]]], Plugin] = {}

    def sources(self) -> list[Source]:
        """Files first, then entry points."""
        with self.lock:
            if self._sources is None:
                paths = os.environ.get("DEVICE_SDK_PLUGINS", "").split(os.pathsep)
                files = {s.origin: s for s in map(Source.of_file, filter(str.strip, paths))}
                self._sources = [*files.values(), *_entry_points()]
            return self._sources

    def add_file(self, path: str | os.PathLike[str]) -> str:
        """Loads a plugin from a file, ahead of any other of its name. Returns the name."""
        new = Source.of_file(path)
        with self.lock:
            source = next((s for s in self.sources() if s.origin == new.origin), new)
            name = source.require().name
            for other in self.sources():
                if other is not source and other.name == name and self.is_created(other):
                    raise PluginLoadError(f"{name} is already in use, from {other.origin}")
            self._sources = [source, *(s for s in self.sources() if s is not source)]
        return name

    @staticmethod
    def is_created(source: Source) -> bool:
        return source.plugin is not None and source.plugin.device_count > 0

    def find(self, name: str) -> Source:
        """The source that provides `name`, loaded."""
        with self.lock:
            for source in self.sources():
                if source.name in (None, name) and source.load() and source.name == name:
                    return source
            for source in self.sources():
                if source.name == name:
                    source.require()
            hint = suggestion(name, {s.name for s in self.sources() if s.name})
            nameless = "".join(f"\nCannot load {s}" for s in self.sources() if s.name is None)
            raise PluginLoadError(
                f"there is no plugin named {name!r}. {hint} A plugin must be installed, or be "
                f"given by the path of its library.{nameless}"
            )

    def plugin(self, name: str) -> Plugin:
        """The plugin, created with its options."""
        with self.lock:
            plugin = self.find(name).require()
            if not plugin.device_count:
                plugin.create(self.options_of(plugin))
            return plugin

    def options_of(self, plugin: Plugin, index: int | None = None) -> dict[str, str]:
        """What is set for the plugin as a whole, or for one device alone."""
        settings = options.from_environment() + self.settings
        if index is not None:
            return options.select(settings, f"{plugin.name}:{index}")
        for target, key, _ in settings:
            self._check_applies(target, key, plugin)
        shared = {k: v for k, v in options.select(settings, "").items() if k in plugin.option_specs}
        return shared | options.select(settings, plugin.name)

    def _check_applies(self, target: str, key: str, plugin: Plugin) -> None:
        """An option that no plugin would ever see is a mistake."""
        if target:
            name = split_device(target)[0]
            if all(source.name != name for source in self.sources()):
                self.find(name)
        elif key not in plugin.option_specs:
            known = {k for s in self.sources() if (p := s.load()) for k in p.option_specs}
            if key not in known:
                hint = suggestion(key, known)
                raise InvalidArgumentError(f"DEVICE_SDK_OPTIONS: no plugin has {key!r}. {hint}")

    def configure(self, target: str, settings: Mapping[str, object]) -> None:
        name, index = split_device(target)
        with self.lock:
            plugin = self.find(name).require()
            plugin.check_options(settings, of_device=index is not None)
            texts = {key: options.as_text(value) for key, value in settings.items()}
            device = None if index is None else plugin.devices.get(index)
            active = device.options if device else plugin.options
            in_use = device or (index is None and plugin.device_count)
            if in_use and not texts.items() <= active.items():
                raise InvalidArgumentError(f"{target} is already in use: set its options earlier")
            scope = name if index is None else f"{name}:{index}"
            self.settings += [options.Setting(scope, *pair) for pair in texts.items()]

    def device(self, spec: str) -> Device:
        name, given = split_device(spec)
        with self.lock:
            plugin = self.plugin(name)
            if given is None and self.own and self.own._plugin is plugin:
                given = self.own.index
            indices = range(plugin.device_count) if given is None else [given]
            self.devices[spec] = device = self.first_working(plugin, indices)
        return device

    def first_working(self, plugin: Plugin, indices: Iterable[int]) -> Device:
        """The first of these devices that opens, with a warning if any before it did not."""
        failures: list[str] = []
        with self.lock:
            for index in indices:
                plugin.device_options[index] = self.options_of(plugin, index)
                try:
                    device = plugin.device(index)
                except PluginLoadError as error:
                    failures.append(str(error))
                    continue
                if failures:
                    message = "\n".join([f"Using {device} ({device.info.name}), since", *failures])
                    warnings.warn(message, RuntimeWarning, stacklevel=4)
                return device
        raise PluginLoadError("\n".join(failures))

    def with_options(self, plugin: Plugin, index: int, settings: Mapping[str, str]) -> Device:
        """A started plugin's device if it has these options, else that of a further instance."""
        plugin.check_options(settings)
        with self.lock:
            own = self.options_of(plugin, index)
            if settings.items() <= (plugin.options | own).items():
                return self.first_working(plugin, [index])
            if (key := (plugin, frozenset(settings.items()))) not in self._instances:
                merged = {**plugin.options, **settings}
                self._instances[key] = Plugin(plugin.table_address).create(merged)
            instance = self._instances[key]
            instance.device_options[index] = {k: v for k, v in own.items() if k not in settings}
            return instance.device(index)

    def adopt(self, device: Device) -> None:
        """Makes a rank's device the default, and what its plugin's name means without an index."""
        with self.lock:
            self.own = device
            self.devices.clear()

    def target(self, target: str, settings: Mapping[str, str]) -> tuple[Plugin, int]:
        """What a command's TARGET names, configured but not yet created, and the device index."""
        name, index = (self.add_file(target), 0) if is_path(target) else split_device(target)
        self.configure(name, settings)
        return self.find(name).require(), index or 0

    def target_of(self, device: Device) -> str:
        """How a command names the device: by its plugin's file, if it is the first of one."""
        origins = (s.origin for s in self.sources() if s.plugin is device._plugin)
        return next((x for x in origins if Path(x).is_absolute() and not device.index), str(device))


registry = Registry()
os.register_at_fork(after_in_child=lambda: setattr(registry, "lock", threading.RLock()))


def default_device() -> str:
    if registry.own is not None:
        return str(registry.own)
    return os.environ.get("DEVICE_SDK_DEVICE") or "custom_cpu:0"


def get_device(device: str | Device | None = None) -> Device:
    """The device `NAME` or `NAME:INDEX`; by default DEVICE_SDK_DEVICE, else `custom_cpu:0`.

    `NAME` is the plugin's first device that opens.
    """
    if isinstance(device, Device):
        return device
    if device is None:
        device = default_device()
    if not isinstance(device, str):
        raise InvalidArgumentError(f"{device!r} is not a device: write NAME or NAME:INDEX")
    return registry.devices.get(device) or registry.device(device)


def configure(target: str, /, **settings: object) -> None:
    """Sets options of a plugin (`NAME`) or of one device (`NAME:INDEX`), before its first use."""
    registry.configure(target, settings)


def open_target(target: str, settings: Mapping[str, str]) -> Device:
    """The device that a plugin's name, a device's name or a file's path stands for."""
    plugin, _ = registry.target(target, settings)
    return get_device(plugin.name if is_path(target) else target)
