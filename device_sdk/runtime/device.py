"""Devices, streams and events."""

import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from device_sdk import _native
from device_sdk.errors import InvalidArgumentError
from device_sdk.runtime.options import cache_dir
from device_sdk.runtime.tables import PluginTables

Options = dict[str, str]
_FOR_EVER = 2**64 - 1


@dataclass(frozen=True, kw_only=True)
class DeviceInfo:
    """What a device says of itself."""

    name: str
    type: str  # cpu, gpu, accelerator or simulated
    uuid: str
    driver_version: str
    alignment: int
    max_allocation: int  # 0 for no limit
    cacheable: bool
    flushes_subnormals: bool
    matmul_fraction_bits: int  # 0 for all
    index_bits: int
    has_float64: bool = True  # in arithmetic; without it, float32 is the default dtype
    narrows_int64: bool = False  # whether ops may pass int64 and uint64 through int32
    drops_nan: tuple[str, ...] = ()  # the ops that may lose a NaN
    drops_infinity: tuple[str, ...] = ()  # and those that may get an infinity wrong


def declarations(info: Mapping[str, Any]) -> list[str]:
    """Each way in which a device departs from the catalogue, by the fields of its info."""
    listed = [name for name in ("flushes_subnormals", "narrows_int64") if info.get(name)]
    listed += ["matmul_fraction_bits"] * (0 < info["matmul_fraction_bits"] < 23)
    return listed + [
        f"{x}: {op}" for x in ("drops_nan", "drops_infinity") for op in info.get(x, ())
    ]


def deviations_text(info: Mapping[str, Any]) -> str:
    """The same in words. It is empty if the device declares none."""
    bits, nan, infinity = (
        info.get(x) for x in ("matmul_fraction_bits", "drops_nan", "drops_infinity")
    )
    parts = {
        "subnormals flushed": info["flushes_subnormals"],
        f"matrix products keep {bits} fraction bits": bits not in (0, 23),
        "int64 computed in 32 bits": info.get("narrows_int64"),
        f"NaN dropped by {', '.join(nan or ())}": nan,
        f"infinities dropped by {', '.join(infinity or ())}": infinity,
    }
    return "; ".join(text for text, holds in parts.items() if holds)


@dataclass(frozen=True, kw_only=True)
class MemoryStats:
    """The caching allocator's figures for one device. Sizes are in bytes, as rounded up."""

    allocated: int  # in live tensors
    peak_allocated: int
    reserved: int  # taken from the plugin: allocated, cached, or waiting for queued work
    allocations: int
    cache_hits: int
    retries: int  # times that the cache was released after out-of-memory


class Device(_native.Device):
    """An open device. There is one object for each: get it from `get_device`."""

    def __new__(cls, plugin: PluginTables, index: int, options: Options, info: DeviceInfo) -> Self:
        return super().__new__(cls, plugin, index, options, os.fsencode(cache_dir(plugin.name)))

    def __init__(
        self, plugin: PluginTables, index: int, options: Options, info: DeviceInfo
    ) -> None:
        self.index = index
        self.info = info
        self.options = options
        self._plugin = plugin
        self._name = f"{plugin.name}:{index}"
        self._fallbacks: Counter[str] = Counter()
        self._fallback_reasons: dict[str, str] = {}
        self._warned: set[str] = set()
        self._is_under_test = False  # then the host does not make up for what it has declared

    def __str__(self) -> str:
        return self._name

    def __repr__(self) -> str:
        return f"Device({self._name!r})"

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def memory_stats(self) -> MemoryStats:
        names = MemoryStats.__dataclass_fields__
        return MemoryStats(**dict(zip(names, self._statistics(), strict=True)))

    def memory_capacity(self) -> tuple[int, int]:
        """The free and the total bytes, if the plugin reports them."""
        return self._capacity()

    def fallback_counts(self) -> dict[str, int]:
        """How often each op has run on the host instead of this device."""
        return dict(self._fallbacks)

    def current_stream(self) -> "Stream":
        """The stream on which this thread's ops are queued."""
        return Stream(self, _native.Stream(self, True))

    def create_stream(self) -> "Stream":
        """Another stream. Without the stream extension all work is done at once, on any stream."""
        return Stream(self, _native.Stream(self, False))


def _nanoseconds(timeout: float | None) -> int:
    if timeout is not None and not timeout >= 0:
        raise InvalidArgumentError(f"a time-out is None or at least 0 seconds, not {timeout}")
    return _FOR_EVER if timeout is None else int(min(timeout * 1e9, _FOR_EVER))


class Event:
    """A point in a stream's work, from `Stream.record`."""

    def __init__(self, handle: _native.Event) -> None:
        self._handle = handle

    def synchronize(self, timeout: float | None = None) -> bool:
        """Waits for the work before the event. False on time-out.

        Raises a failure in the recording thread's work that was unreported at the recording.
        """
        return self._handle.wait(_nanoseconds(timeout))

    def query(self) -> bool:
        return self.synchronize(0)


class Stream:
    """An in-order queue of work. Inside `with stream:`, this thread's ops go to it."""

    def __init__(self, device: Device, handle: _native.Stream) -> None:
        self.device = device
        self._handle = handle

    def __repr__(self) -> str:
        return f"<stream {self._handle.index} of {self.device}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def _identity(self) -> tuple[Device, int]:
        return self.device, self._handle.index

    def __enter__(self) -> Self:
        if (tracer := _native.current_tracer()) is not None:
            tracer.switch_to(self)
        self._handle.push()
        return self

    def __exit__(self, *exception: object) -> None:
        self._handle.pop()

    def synchronize(self, timeout: float | None = None) -> bool:
        """Waits for the work so far. False on time-out.

        Raises a failure in this thread's work that no read or wait has yet reported.
        """
        return self._handle.wait(_nanoseconds(timeout))

    def query(self) -> bool:
        return self.synchronize(0)

    def record(self) -> Event:
        return Event(_native.Event(self._handle))

    def wait(self, other: "Event | Stream") -> None:
        """Orders later work after an event, or after another stream's work so far.

        This returns at once, unless `other` belongs to another device: then it waits.
        """
        self._handle.order_after((other.record() if isinstance(other, Stream) else other)._handle)
