"""Serves a `Plugin` subclass as a dsdk_core_table."""

import functools
import logging
import os
import re
import sys
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Protocol

from device_sdk.abi import EXTENSIONS, C, ffi
from device_sdk.errors import PluginLoadError
from device_sdk.plugin import (
    _collective_table,
    _graph_table,
    _kernel_table,
    _memory_table,
    _op_table,
    _profiler_table,
    _stream_table,
    _symbolic_table,
)
from device_sdk.plugin._callbacks import Arena, Handles, fit, text_of
from device_sdk.plugin._config import Config, Host, Option, Threading
from device_sdk.plugin._devices import Device, DeviceInfo
from device_sdk.plugin._objects import (
    OK,
    DeviceClass,
    add_allocation,
    allocations,
    checked,
    devices,
    listed,
    releases,
    submission,
)


class Served(Protocol):
    """What the tables use of a `Plugin`, which documents it. Declarations are checked when read."""

    name: ClassVar[str]
    version: ClassVar[str]
    threading: ClassVar[Threading]
    options: ClassVar[Sequence[Option]]
    device_class: DeviceClass
    kernels: Any
    ops: Any
    patterns: Any
    compiler: Any
    host: Host

    def discover(self, config: Config) -> Sequence[DeviceInfo]: ...
    def open(self, index: int, config: Config) -> Device[Any]: ...
    def close(self) -> None: ...


@dataclass
class _Created:
    plugin: Served
    infos: list[DeviceInfo]
    extensions: dict[tuple[bytes, int], Any]
    arena: Arena  # owns the extensions


_plugins = Handles[_Created]("dsdk_plugin *")
_for_ever = Arena()


class _Host:
    """Goes quiet when the plugin is destroyed, since a vendor's thread may still hold it."""

    def __init__(self, table: Any) -> None:
        self.table = table

    def log(self, level: int, message: str) -> None:
        levels = (C.DSDK_LOG_DEBUG, C.DSDK_LOG_INFO, C.DSDK_LOG_WARNING)
        self._call("log", levels[(level >= logging.INFO) + (level >= logging.WARNING)], message)

    def report_device_lost(self, index: int, message: str) -> None:
        self._call("report_device_lost", index, message)

    def _call(self, service: str, number: int, message: str) -> None:
        if table := self.table:
            getattr(table, service)(table.context, number, message.encode(errors="replace"))


@functools.cache
def table_address(plugin_class: type[Served]) -> int:
    for attribute in ("name", "version"):
        if not isinstance(getattr(plugin_class, attribute, None), str):
            raise PluginLoadError(f"{plugin_class.__name__}.{attribute} must be set to a string")
    if not re.fullmatch("[a-z][a-z0-9_]{0,62}", plugin_class.name):
        raise PluginLoadError(f"the name {plugin_class.name!r} must match [a-z][a-z0-9_]{{0,62}}")
    options = [
        _for_ever.struct("dsdk_option_spec", key=x.key, help=x.help, per_device=x.per_device)
        for x in listed(plugin_class.options, Option, "options")
    ]
    management = (destroy_plugin, get_extension, describe_device, open_device, close_device)
    memory = (allocate, deallocate, upload, download)
    table = _for_ever.struct(
        "dsdk_core_table",
        *management,
        *memory,
        abi_major=C.DSDK_ABI_MAJOR,
        abi_minor=C.DSDK_ABI_MINOR,
        name=plugin_class.name,
        version=plugin_class.version,
        threading=plugin_class.threading,
        option_count=len(options),
        options=options,
        create_plugin=functools.partial(create_plugin, plugin_class),
    )
    return int(ffi.cast("uintptr_t", table))


def _config(config: Any) -> Config:
    options = (config.options[i] for i in range(config.option_count))
    folder = Path(os.fsdecode(ffi.string(config.cache_dir)))
    return Config({text_of(option.key): text_of(option.value) for option in options}, folder)


def create_plugin(
    plugin_class: type[Served], host: Any, config: Any, handle: Any, device_count: Any, sink: Any
) -> int:
    plugin = plugin_class()
    plugin.host = services = _Host(host)
    try:
        found = plugin.discover(_config(config))
        try:
            created = _assemble(plugin, found)
        except BaseException:
            plugin.close()
            raise
    except BaseException:
        services.table = None
        raise
    device_count[0] = len(created.infos)
    handle[0] = _plugins.add(created)
    return OK


def _assemble(plugin: Served, found: Any) -> _Created:
    if not isinstance(found, list | tuple) or not all(isinstance(x, DeviceInfo) for x in found):
        raise PluginLoadError(f"discover must return a list of DeviceInfo, not {found!r}")
    if not found:
        raise PluginLoadError("no device was found")
    device_class = getattr(plugin, "device_class", None)
    if not isinstance(device_class, type) or not issubclass(device_class, Device):
        raise PluginLoadError(f"{type(plugin).__name__}.device_class must be a subclass of Device")
    arena = Arena()
    tables = {  # each is None if the plugin lacks it
        "MEMORY": _memory_table.table(device_class, arena),
        "STREAM": _stream_table.table(device_class, arena),
        "KERNEL": _kernel_table.table(plugin.kernels, arena),
        "OP": _op_table.table(plugin.ops, plugin.patterns, arena),
        "GRAPH": _graph_table.table(plugin.compiler, arena),
        "SYMBOLIC": _symbolic_table.table(plugin.compiler, arena),
        "PROFILER": _profiler_table.table(device_class, arena),
        "COLLECTIVE": _collective_table.table(device_class, arena),
    }
    extensions = {EXTENSIONS[word]: table for word, table in tables.items()}
    return _Created(plugin, list(found), extensions, arena)


def destroy_plugin(handle: Any) -> None:
    plugin = _plugins.pop(handle).plugin
    try:
        plugin.close()
    finally:
        if isinstance(plugin.host, _Host):
            plugin.host.table = None


def get_extension(handle: Any, name: Any, version: int) -> Any:
    return _plugins[handle].extensions.get((ffi.string(name), version)) or ffi.NULL


def describe_device(handle: Any, index: int, out: Any, sink: Any) -> int:
    created = _plugins[handle]
    info = created.infos[index]
    derived = uuid.uuid5(uuid.NAMESPACE_OID, f"{created.plugin.name}:{index}:{info.name}")
    flags = C.DSDK_DEVICE_NO_CACHING * (not info.cacheable)
    flags |= C.DSDK_DEVICE_FLUSHES_SUBNORMALS * info.flushes_subnormals
    flags |= C.DSDK_DEVICE_NO_FLOAT64 * (not info.has_float64)
    flags |= C.DSDK_DEVICE_NARROWS_INT64 * info.narrows_int64
    ours = ffi.new("dsdk_device_info *")
    ours.size = out.size
    ours.name = fit(info.name, len(ours.name))
    ours.driver_version = fit(info.driver_version, len(ours.driver_version))
    ours.uuid = list((info.uuid or derived).bytes)
    for field in ("type", "alignment", "max_allocation", "matmul_fraction_bits"):
        created.arena.assign(ours, **{field: getattr(info, field)})
    ours.flags = flags
    ours.drops_nan = " ".join(info.drops_nan).encode()
    ours.drops_infinity = " ".join(info.drops_infinity).encode()
    ours.index_bits = 32 if info.index_bits == 32 else 0
    ffi.memmove(out, ours, min(out.size, ffi.sizeof("dsdk_device_info")))
    return OK


def open_device(handle: Any, index: int, config: Any, device: Any, sink: Any) -> int:
    plugin = _plugins[handle].plugin
    opened = plugin.open(index, _config(config))
    device[0] = devices.add(checked(opened, plugin.device_class, "open"))
    return OK


def close_device(device: Any) -> None:
    devices.pop(device).close()


def allocate(device: Any, size: int, memory: Any, sink: Any) -> int:
    if size > sys.maxsize:  # Python's buffers would raise OverflowError
        raise MemoryError(f"no allocation can hold {size} bytes")
    memory[0] = add_allocation(devices[device].allocate(size), "allocate")
    return OK


def deallocate(device: Any, memory: int) -> None:
    try:
        devices[device].deallocate(allocations.pop(memory).memory)
    finally:
        if release := releases.pop(memory, None):
            release()


def upload(device: Any, stream: Any, dst: int, offset: int, src: Any, size: int, sink: Any) -> int:
    source = memoryview(ffi.buffer(src, size)).toreadonly()
    devices[device].upload(allocations[dst].memory, offset, source, submission(stream, sink))
    return OK


def download(
    device: Any, stream: Any, dst: Any, src: int, offset: int, size: int, sink: Any
) -> int:
    target = memoryview(ffi.buffer(dst, size))
    devices[device].download(target, allocations[src].memory, offset, submission(stream, sink))
    return OK
