"""Calls a plugin directly through cffi, with no allocator, staging or cache in between."""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from device_sdk import abi
from device_sdk.abi import EXTENSIONS, C, ffi, read_struct
from device_sdk.conformance.harness.result import CaseFailed, CaseUnsupported
from device_sdk.dtypes import HostArray
from device_sdk.runtime.discovery import registry
from device_sdk.runtime.options import cache_dir
from device_sdk.runtime.plugin import Plugin

MIB = 1 << 20
CANARY = 0xC5
_STATUSES = "OK FAILED UNSUPPORTED INVALID_ARGUMENT OUT_OF_MEMORY DEVICE_LOST TIMEOUT INDEX_ERROR"


def status_name(status: int) -> str:
    names = [*_STATUSES.split(), "UNAVAILABLE", "CANCELLED"]
    return f"DSDK_{names[status]}" if 0 <= status < len(names) else f"the unknown status {status}"


def pointer(array: HostArray) -> Any:
    return ffi.cast("void *", array.ctypes.data)


class Answer(NamedTuple):
    status: int
    text: str
    correlation_id: int = 0

    def __str__(self) -> str:
        return f"{status_name(self.status)}: {self.text or 'no text'}"

    def require(self, slot: str, *, may_decline: bool = False) -> None:
        if may_decline and self.status == C.DSDK_UNSUPPORTED:
            raise CaseUnsupported(f"{slot}: {self.text}")
        if self.status != C.DSDK_OK:
            raise CaseFailed(f"{slot} returned {self}")


class Arena(abi.Arena):
    """Owns what a plugin is given. As a context manager it overwrites all that at the end."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for array in self._arrays:
            ffi.buffer(array)[:] = bytes([CANARY]) * ffi.sizeof(array)


class Driver(Arena):
    """One instance of a plugin. It remembers what it creates, and `close` destroys the rest."""

    def __init__(self, plugin: Plugin, index: int, growth: int) -> None:
        super().__init__(growth)
        self.core = read_struct("dsdk_core_table", ffi.cast("void *", plugin.table_address))
        self.index = index
        self._options = registry.options_of(plugin)
        self._device_options = registry.options_of(plugin, index)
        self._cache = os.fsencode(cache_dir(plugin.name))
        concurrent = self.core.threading == C.DSDK_THREADING_CONCURRENT
        self._turn: Any = contextlib.nullcontext() if concurrent else threading.Lock()
        self._lent: dict[int, HostArray] = {}
        self._devices: list[RawDevice] = []
        self._misuse = ""

        handle, count = ffi.new("dsdk_plugin **"), ffi.new("uint32_t *")
        config = self._config(self._options)
        self.call(self.core, "create_plugin", self._host(), config, handle, count)
        self.handle, self.device_count = handle[0], count[0]
        self.memory = self.extension("MEMORY") or ffi.new("dsdk_memory_table *")
        self.streams = self.extension("STREAM")

    def _config(self, options: Mapping[str, str]) -> Any:
        pairs = options.items()
        items = [self.struct("dsdk_option", key=k.encode(), value=v.encode()) for k, v in pairs]
        return self.struct(
            "dsdk_config", option_count=len(items), options=items, cache_dir=self._cache
        )

    def _host(self) -> Any:
        def allocate(context: Any, size: int, alignment: int) -> Any:
            block = np.full(size + alignment + 32, CANARY, np.uint8)
            start = -block.ctypes.data % max(alignment, 16)
            self._lent[block.ctypes.data + start] = block[start + size :]
            return pointer(block[start:])

        def deallocate(context: Any, address: Any) -> None:
            tail = self._lent.pop(int(ffi.cast("uintptr_t", address)), None)
            if address and (tail is None or (tail != CANARY).any()):
                self._misuse = "it overran host memory, or returned some that it did not hold"

        return self.struct(
            "dsdk_host",
            abi_major=C.DSDK_ABI_MAJOR,
            abi_minor=C.DSDK_ABI_MINOR + bool(self.growth),
            allocate=allocate,
            deallocate=deallocate,
            log=lambda *_: None,
            report_device_lost=lambda *_: None,
        )

    def lent_blocks(self) -> int:
        return len(self._lent)

    def invoke(self, table: Any, slot: str, *arguments: Any) -> Any:
        """Calls a function that takes no sink."""
        with self._turn:
            return getattr(table, slot)(*arguments)

    def attempt(
        self, table: Any, slot: str, *arguments: Any, capacity: int = 2048, correlation_id: int = 0
    ) -> Answer:
        text = ffi.new("char[]", b"\0" + bytes([CANARY]) * (capacity + 255))
        arena = Arena(self.growth)
        sink = arena.struct(
            "dsdk_sink", capacity=capacity, text=text, correlation_id=correlation_id
        )
        status = self.invoke(table, slot, *arguments, sink)
        written = ffi.unpack(text, capacity + 256)
        if written[capacity:] != bytes([CANARY]) * 256:
            raise CaseFailed(f"{slot} wrote past the {capacity} bytes of its sink")
        if b"\0" not in written[:capacity]:
            raise CaseFailed(f"{slot} left its sink's text without a NUL")
        return Answer(status, ffi.string(text).decode(errors="replace"), sink.correlation_id)

    def call(self, table: Any, slot: str, *arguments: Any, correlation_id: int = 0) -> None:
        """Calls a function that must succeed, unless it is optional."""
        optional = ffi.typeof(table) is ffi.typeof("dsdk_memory_table *")
        if optional and not getattr(table, slot):
            raise CaseUnsupported(f"the plugin has no {slot}")
        answer = self.attempt(table, slot, *arguments, correlation_id=correlation_id)
        answer.require(slot, may_decline=optional)

    def find_extension(self, name: bytes, version: int) -> Any:
        if not self.core.get_extension:
            return ffi.NULL
        return self.invoke(self.core, "get_extension", self.handle, name, version)

    def extension(self, word: str) -> Any:
        address = self.find_extension(*EXTENSIONS[word])
        return read_struct(f"dsdk_{word.lower()}_table", address) if address else None

    def kernels(self) -> Iterator[tuple[str, Any]]:
        """Each kernel's op, and the kernel."""
        table = self.extension("KERNEL")
        for position in range(table.kernel_count if table else 0):
            kernel = read_struct("dsdk_kernel", table.kernels[position])
            yield ffi.string(kernel.op).decode(errors="replace"), kernel

    def describe(self, index: int | None = None) -> Any:
        info = self.struct("dsdk_device_info")
        index = self.index if index is None else index
        self.call(self.core, "describe_device", self.handle, index, info)
        return info

    def _attempt_to_open(self, index: int) -> Answer:
        config = self._config(self._options | (self._device_options if index == self.index else {}))
        handle = ffi.new("dsdk_device **")
        answer = self.attempt(self.core, "open_device", self.handle, index, config, handle)
        if answer.status == C.DSDK_OK:
            self._devices.append(RawDevice(self, handle[0], self.describe(index)))
        return answer

    def open(self) -> "RawDevice":
        self._attempt_to_open(self.index).require("open_device")
        return self._devices[-1]

    def open_other(self, step: int = 1) -> "RawDevice | None":
        """The device `step` places on, or the next that is available, short of this one."""
        for distance in range(step, self.device_count):
            answer = self._attempt_to_open((self.index + distance) % self.device_count)
            if answer.status == C.DSDK_OK:
                return self._devices[-1]
            if answer.status != C.DSDK_UNAVAILABLE:
                raise CaseFailed(f"open_device gave {answer}")
        return None

    def close(self) -> None:
        for device in self._devices:
            device.close()
        self.invoke(self.core, "destroy_plugin", self.handle)
        if self._lent:
            self._misuse = f"it kept {len(self._lent)} blocks of host memory after destroy_plugin"
        if self._misuse:
            raise CaseFailed(self._misuse, "a leak, or a wrong free")


class RawDevice:
    """An open device. `stream` is its first stream, or NULL on a synchronous plugin."""

    def __init__(self, driver: Driver, handle: Any, info: Any) -> None:
        self.driver, self.handle, self.info = driver, handle, info
        self.is_open = True
        self.executables: list[Callable[[], None]] = []  # what releases each
        self._allocations: list[int] = []
        self._streams: list[Any] = []
        self._events: list[Any] = []
        self._in_transit: dict[Any, list[HostArray]] = {}  # by stream, until it is waited for
        self.stream = self.create_stream() if driver.streams else ffi.NULL

    def _table_of(self, slot: str) -> Any:
        tables = (self.driver.core, self.driver.memory, self.driver.streams)
        return next(table for table in tables if hasattr(table, slot))

    def invoke(self, slot: str, *arguments: Any, table: Any = None) -> None:
        """This and the next two are the driver's, with the device as the first argument.

        A core, memory or stream function needs no `table`.
        """
        self.driver.invoke(table or self._table_of(slot), slot, self.handle, *arguments)

    def attempt(self, slot: str, *arguments: Any, table: Any = None, **keywords: int) -> Answer:
        table = table or self._table_of(slot)
        return self.driver.attempt(table, slot, self.handle, *arguments, **keywords)

    def call(self, slot: str, *arguments: Any, table: Any = None, **keywords: int) -> None:
        self.driver.call(table or self._table_of(slot), slot, self.handle, *arguments, **keywords)

    def direct(self, slot: str, table: Any = None) -> Callable[..., bool]:
        """`call` for one thread's long loops. It returns False for the status that `may` names."""
        table, driver = table or self._table_of(slot), self.driver
        text = driver.array("char", 2048)
        sink = driver.struct("dsdk_sink", capacity=len(text), text=text)
        optional = table is driver.memory

        def call(*arguments: Any, may: int = C.DSDK_OK) -> bool:
            if optional and not getattr(table, slot):
                raise CaseUnsupported(f"the plugin has no {slot}")
            status = driver.invoke(table, slot, self.handle, *arguments, sink)
            if status not in (C.DSDK_OK, may):
                answer = Answer(status, ffi.string(text).decode(errors="replace"))
                answer.require(slot, may_decline=optional)
            return bool(status == C.DSDK_OK)

        return call

    @functools.cached_property
    def largest_alignment(self) -> int:
        """What a tensor at offset 0 is said to have: as much as anything asks for."""
        compiler = self.driver.extension("GRAPH")
        asked = [kernel.alignment for _, kernel in self.driver.kernels()]
        return int(max(16, self.info.alignment, compiler.alignment if compiler else 0, *asked))

    def usable_size(self, wanted: int) -> int:
        """At most `wanted` bytes, of which a few allocations fit the device."""
        limits = [wanted, self.info.max_allocation or wanted]
        with contextlib.suppress(CaseUnsupported):
            limits.append(self.statistics()[0] // 8)
        return max(min(limits), 4096)

    def statistics(self) -> tuple[int, int]:
        figures = ffi.new("uint64_t[2]")
        self.call("statistics", figures, figures + 1)
        return figures[0], figures[1]

    def free_bytes(self) -> int:
        """0 if the plugin does not say."""
        with contextlib.suppress(CaseUnsupported):
            return self.statistics()[0]
        return 0

    def _made(self, kind: str, slot: str, *arguments: Any) -> Any:
        """The result of a function that writes it through its last argument."""
        result = ffi.new(f"{kind} *")
        self.call(slot, *arguments, result)
        return result[0]

    def allocate(self, size: int) -> int:
        return self.adopt(self._made("dsdk_memory", "allocate", size))

    def allocate_pinned(self, size: int) -> HostArray:
        address = self._made("void *", "allocate_pinned", size)
        return np.frombuffer(ffi.buffer(address, size), np.uint8)

    def mapping(self, memory: int, size: int) -> HostArray:
        host = np.frombuffer(ffi.buffer(self._made("void *", "map", memory), size), np.uint8)
        if host.ctypes.data % self.info.alignment:
            raise CaseFailed("a mapping's address is not aligned")
        return host

    def imported(self, data: HostArray, release: Any, owner: int) -> tuple[int, HostArray]:
        """The handle of an aligned copy of the bytes, and that copy."""
        storage = self.driver.keep(np.zeros(data.size + self.info.alignment, np.uint8))
        host = storage[-storage.ctypes.data % self.info.alignment :][: data.size]
        host[:] = data
        arguments = (pointer(host), data.size, release, ffi.cast("void *", owner))
        return self.adopt(self._made("dsdk_memory", "import_memory", *arguments)), host

    def adopt(self, memory: int) -> int:
        self._allocations.append(memory)
        return memory

    def deallocate(self, memory: int) -> None:
        self._allocations.remove(memory)
        self.invoke("deallocate", memory)

    def _lent(self, data: HostArray, stream: Any) -> Any:
        self._in_transit.setdefault(stream or self.stream, []).append(data)
        return pointer(data)

    def upload(self, memory: int, data: HostArray, offset: int = 0, stream: Any = None) -> None:
        arguments = (memory, offset, self._lent(data, stream), data.nbytes)
        self.call("upload", stream or self.stream, *arguments)

    def download(self, memory: int, into: HostArray, offset: int = 0, stream: Any = None) -> None:
        arguments = (self._lent(into, stream), memory, offset, into.nbytes)
        self.call("download", stream or self.stream, *arguments)

    def allocate_with(self, data: HostArray) -> int:
        memory = self.allocate(data.nbytes)
        self.upload(memory, data)
        self.wait()
        return memory

    def read(self, memory: int, size: int, offset: int = 0, stream: Any = None) -> HostArray:
        data = np.full(size, CANARY, np.uint8)
        self.download(memory, data, offset, stream)
        self.wait(stream)
        return data.copy()  # as it is when the wait returns

    def create_stream(self) -> Any:
        if not self.driver.streams:
            raise CaseUnsupported("the plugin has no streams")
        stream = self._made("dsdk_stream *", "create_stream")
        self._streams.append(stream)
        return stream

    def destroy_stream(self, stream: Any) -> None:
        self._streams.remove(stream)
        self.invoke("destroy_stream", stream)

    def record(self, stream: Any = None) -> Any:
        event = self._made("dsdk_event *", "record_event", stream or self.stream)
        self._events.append(event)
        return event

    def destroy_event(self, event: Any) -> None:
        self._events.remove(event)
        self.invoke("destroy_event", event)

    def order_after(self, stream: Any, event: Any) -> None:
        self.call("order_after", stream, event)

    def is_done(self, slot: str, what: Any, timeout_ns: int = 0) -> bool:
        answer = self.attempt(slot, what, timeout_ns)
        if answer.status != C.DSDK_TIMEOUT:
            answer.require(slot)
        return bool(answer.status == C.DSDK_OK)

    def _wait_for(self, slot: str, what: Any) -> None:
        while self.driver.streams and not self.is_done(slot, what, 5_000_000):
            time.sleep(0)  # the runner ends a wait that never does

    def wait(self, stream: Any = None) -> None:
        arrived = self._in_transit.pop(stream or self.stream, [])
        self._wait_for("wait_stream", stream or self.stream)
        arrived.clear()

    def wait_event(self, event: Any) -> None:
        self._wait_for("wait_event", event)

    def close(self) -> None:
        if not self.is_open:
            return
        self.is_open = False
        for stream in self._streams:
            self._wait_for("wait_stream", stream)
        for release in list(self.executables):
            release()
        for event in list(self._events):
            self.destroy_event(event)
        for memory in list(self._allocations):
            self.deallocate(memory)
        for stream in list(self._streams):
            self.destroy_stream(stream)
        self.invoke("close_device")
