"""The C host. Every call into a plugin releases the GIL, and Ctrl-C ends a wait."""

import os
from collections.abc import Callable
from typing import Any, Self, TypeAlias, final

from device_sdk.dtypes import DType, Shape
from device_sdk.runtime import device as _device

def open_library(path: str | os.PathLike[str], /) -> int:
    """The address of a shared library's core table."""

def close_at_exit(plugin: Plugin, /) -> bool:
    """False if Ctrl-C, now or earlier, made it leave the plugin's queued work unfinished."""

def swap_interception(mask: int, flags: int, /) -> int:
    """Sets this thread's flags within `mask`, and returns all the previous ones.

    1, the default, intercepts ops on tracked arrays; without it their views are not tracked
    either. 2 intercepts every op.
    """

def set_device_observer(function: Callable[[Any], None] | None, /) -> None: ...
def bridge_table_address() -> int:
    """Of the table that host/bridge.h describes."""

def create_unique_id(device: Device, /) -> bytes: ...
def export_recorded(program: Program, arguments: tuple[Array, ...], written: Any, /) -> int:
    """The address of a new `bridge_program`, or 0 if the program needs Python to run."""

def expire_recorded() -> None:
    """No `bridge_program` so far serves another launch."""

def apply_erf(values: Any, complement: bool, /) -> None:
    """Replaces dense float64 values by the C library's erf of them, or erfc."""

def first_in_doubt(places: tuple[Any, ...], start: int, known: tuple[Any, Any, Any], /) -> int:
    """The position of the first place from `start` on that may have changed, or their number.

    A place is `(read, holder, name, value)` or `(view, by_equality, holder, values)`. If that
    holder is a dict or a class, the view is of its keys or values. `known` has the value that
    stands for none, `dict.get` and `getattr`.
    """

def run_recipe(
    calls: tuple[Any, ...], registers: tuple[Any, ...], wanted: int, inputs: tuple[Any, ...], /
) -> Any:
    """One register after the calls, with the inputs in the first ones. None if one gave False."""

def swap_tracer(tracer: Any, /) -> Any:
    """Sets this thread's tracer, or None, and returns the previous one.

    Its methods `call`, `allocate`, `upload`, `download` and `refuse_read` stand in for the device.
    `switch_to` is told of each `with stream:`. An op then takes any object with a
    `_traced_value` as a scalar.
    """

def current_tracer() -> Any: ...

@final
class Layout:
    """A dtype, a shape and strides in elements (row-major by default). Immutable and hashable."""

    dtype: DType
    shape: Shape
    strides: Shape
    size: int
    contiguous: bool
    low: int  # the bytes spanned are [low, high), relative to the first element
    high: int
    is_symbolic: bool  # whether some of those integers are SymInts
    example: Layout  # with their examples in their place
    def __new__(cls, dtype: DType, shape: Shape, strides: Shape = ..., /) -> Self: ...

class Plugin:
    def __new__(cls, table_address: int, /) -> Self: ...
    def _core(self) -> tuple[str, str, tuple[int, int], int, list[tuple[str, str, bool]]]: ...
    def _create(self, options: dict[str, str], cache_dir: bytes, /) -> int: ...
    def _close(self) -> None: ...
    def _describe(
        self, index: int, /
    ) -> tuple[str, int, str, bytes, int, int, int, int, int, str, str]: ...
    def _kernels(self) -> list[tuple[int, str, int, int, int]]: ...
    def _features(self) -> dict[str, int]: ...
    def _compiler(self) -> tuple[int, int, int, int, int, bool, bool] | None: ...
    def _extension(self, name: str, version: int, /) -> int:
        """The address of an extension's table, or 0."""
    def _host_allocations(self) -> int: ...

class Device:
    _address: int  # its bridge_device
    _alignment_cap: int
    def __new__(
        cls, plugin: Plugin, index: int, options: dict[str, str], cache_dir: bytes, /
    ) -> Self: ...
    def synchronize(self) -> None: ...
    def empty_cache(self) -> None: ...
    def _statistics(self) -> tuple[int, int, int, int, int, int]: ...
    def _capacity(self) -> tuple[int, int]: ...
    def _start_profile(self, capacity: int, /) -> None: ...
    def _stop_profile(self, wait: bool, /) -> None: ...
    def _take_profile(self) -> tuple[Any, ...]: ...
    def _record_fallback(self, label: int, start: int, /) -> None: ...

@final
class Stream:
    index: int
    def __new__(cls, device: Device, current: bool, /) -> Self: ...
    def wait(self, timeout_ns: int, /) -> bool: ...
    def order_after(self, event: Event, /) -> None: ...
    def push(self) -> None: ...
    def pop(self) -> None: ...

@final
class Event:
    def __new__(cls, stream: Stream, /) -> Self: ...
    def wait(self, timeout_ns: int, /) -> bool: ...

class Array:
    """A view of device memory. Byte operations act on its whole span, on the current stream."""

    @property
    def device(self) -> _device.Device: ...
    @property
    def shape(self) -> Shape: ...
    @property
    def dtype(self) -> DType: ...
    @property
    def ndim(self) -> int: ...
    @property
    def size(self) -> int: ...
    _layout: Layout
    _offset: int
    _alignment: int  # 0 at offset 0
    _constant: bool
    _is_shared: bool  # whether its allocation is imported or mapped
    _writes: int  # grows whenever an op or a copy writes to any part of the allocation
    _block: int  # identifies the allocation while it lives; 0 if there is none
    _bytes: int  # of the allocation
    _sharers: int  # how many arrays have the allocation
    _is_fake: bool
    _is_read_only: bool
    _tracker: Any  # None, or a framework's object. A view shows its base's; setting it unlinks it.
    @property
    def _base(self) -> Self | None:
        """The array without a base from which `_view` led to this one."""
    @classmethod
    def _allocate(cls, device: Device, layout: Layout, /) -> Self: ...
    @classmethod
    def _import(cls, device: Device, layout: Layout, memory: Any, /) -> Self: ...
    @classmethod
    def _fake(cls, device: Device, layout: Layout, /) -> Self:
        """An array without memory, which stands for a traced value."""
    def _embody(self, real: Array, /) -> None:
        """Makes this fake share the elements of `real`; as its view, if that is tracked."""
    def _note_write(self) -> None:
        """Adds to `_writes`."""
    @classmethod
    def _at(cls, device: Device, address: int, layout: Layout, /) -> Self:
        """The view whose first element has this address of a bridge's."""
    def _give_address(self) -> int:
        """A new address for the allocation's first byte. The bridge's table deallocates it."""
    def _view(self, layout: Layout, byte_shift: int = 0, /) -> Self: ...
    def _alias(self) -> Self:
        """The same elements, with neither base nor tracker."""
    def _read_only(self) -> Self:
        """An alias through which, and through whose views, nothing can be written."""
    def _upload(self, source: Any, /) -> None: ...
    def _download(self, target: Any, /) -> None: ...
    def _copy_from(self, source: Array, /) -> bool:
        """False if the plugin cannot make the copy itself."""
    def _fill(self, byte: int, /) -> bool: ...
    def _map(self) -> int:
        """The first element's host address, after the current stream's work and `_await`."""
    def _await(self) -> None:
        """Waits for the work that writes it, and raises a failure that it depends on."""
    def _salvage(self) -> None:
        """Lets its span be read as failed work has left it."""
    def _freeze(self) -> None:
        """Promises that the allocation's bytes will not change."""
    def _relation(self, other: Array, /) -> int:
        """0 for disjoint views, 1 for identical ones, 2 for any other overlap."""

class Communicator:
    device: _device.Device
    rank: int
    rank_count: int
    digest: int  # of the collectives so far but sends and receives; equal on ranks that agreed
    def __new__(
        cls,
        device: Device,
        unique_id: bytes,
        rank: int,
        rank_count: int,
        machine_count: int,
        timeout_ns: int,
        job_ranks: bytes | None,
        address: str | None,
        share: Callable[[bytes], bytes | str] | None,
        /,
    ) -> Self: ...
    def launch(self, *collectives: tuple[int, Array | None, Array | None, int, int]) -> None:
        """Queues one group on the current stream. UnsupportedError if the plugin declines."""
    def abort(self) -> None: ...
    def close(self) -> None:
        """Waits for its groups and destroys it. Their failure stays with their results."""

#: A layout, an alignment and flags. In a graph also an offset, the constant that it is within or
#: None, its packed expressions, and the packed examples of its strides.
_Operand: TypeAlias = tuple[Layout, int, int, *tuple[Any, ...]]

@final
class Executable:
    """A described call, which a program can launch once it is prepared or compiled."""

    checks_indices: bool  # whether a launch may fail for the values that it is given
    workspace_bytes: int
    def __new__(
        cls,
        label: int,
        input_count: int,
        operands: tuple[_Operand | None, ...],
        attributes: tuple[tuple[str, int, *tuple[int | float | str | bytes, ...]], ...],
        /,
    ) -> Self: ...
    def prepare(self, device: Device, kernel: int, /) -> str | None:
        """The reason, if the kernel declined."""
    def resized(
        self, device: Device, operands: Any, attributes: Any, values: bytes = ..., /
    ) -> Self | bool:
        """The kernel prepared anew, or with `values` the symbolic graph specialised; or False."""
    def claim(self, device: Device, op: str, version: int, /) -> int | str:
        """The group, or the reason why the compiler declined."""
    def lend_workspace(self, array: Array | None, /) -> None:
        """Launches use this memory, until None is lent. No launch may be under way."""

@final
class Compilation:
    """A dsdk_graph. Its lists of numbers are packed as the header has them."""

    fraction: float
    binary: bytes | None  # what the compiler stored
    def __new__(
        cls,
        device: Device,
        call: Executable,
        nodes: tuple[tuple[str, int, Executable, bytes, bytes], ...],
        value_count: int,
        outputs: bytes,
        aliases: bytes,
        constant_ids: bytes,
        symbols: tuple[tuple[str, int, int, int], ...] = ...,
        expression_count: int = ...,
        expressions: bytes = ...,
        /,
    ) -> Self: ...
    def run(self, binary: bytes | None, /) -> str | None:
        """Prepares `call`, from the binary if there is one. The reason, if the plugin declined."""
    def cancel(self) -> None: ...

_Places: TypeAlias = tuple[tuple[int, int, int, Layout] | None, ...]  # slot, cell, byte offset

@final
class Program:
    def __new__(
        cls,
        argument_count: int,
        temporary_bytes: tuple[int, ...],
        scalars: tuple[tuple[int, DType, Any], ...],  # the argument, or -1 and a constant
        steps: tuple[tuple[Executable | Callable[..., None], _Places], ...],
        results: _Places,
        written: tuple[int, ...] = ...,  # the arguments that `replay` counts a write to
        /,
    ) -> Self: ...
    def run(self, device: Device, /, *arguments: Any) -> Any: ...
    def replay(
        self,
        device: Device,
        kind: type[Array],
        arguments: tuple[Any, ...],
        layouts: tuple[Layout | None, ...] = (),
        /,
    ) -> Any:
        """Refuses an argument that does not have its layout."""

@final
class Op:
    __name__: str
    _mode: int
    def __new__(
        cls,
        name: str,
        number: int,
        result_type: type[Array],
        mode: int,
        plans: dict[bytes, Program],
        plan: Callable[..., Program],
        normalise: Callable[..., Any],
        /,
    ) -> Self: ...
    def __call__(self, *operands: Any, **keywords: Any) -> Any: ...
