"""A device and its memory."""

import enum
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Generic, Self
from uuid import UUID

from device_sdk.abi import C
from device_sdk.errors import InvalidArgumentError, UnsupportedError
from device_sdk.plugin._collectives import Communicator, Membership
from device_sdk.plugin._kernels import Memory
from device_sdk.plugin._streams import QueuedError, Stream, Submission
from device_sdk.plugin._traces import TraceRecord

_LIST_BYTES = 512  # of dsdk_device_info.drops_nan


class DeviceType(enum.IntEnum):
    ACCELERATOR = C.DSDK_DEVICE_ACCELERATOR
    CPU = C.DSDK_DEVICE_CPU
    GPU = C.DSDK_DEVICE_GPU
    SIMULATED = C.DSDK_DEVICE_SIMULATED


@dataclass(frozen=True)
class DeviceInfo:
    """What a device states about itself before it is opened."""

    name: str
    _: KW_ONLY
    type: DeviceType = DeviceType.ACCELERATOR
    driver_version: str = "unknown"
    uuid: UUID | None = None  # by default derived from the plugin's name, this name and the index
    alignment: int = 16  # of every allocation, in bytes
    max_allocation: int = 0  # in bytes; 0 for no limit
    cacheable: bool = True  # whether the host may keep freed memory for reuse
    flushes_subnormals: bool = False
    matmul_fraction_bits: int = 0  # that products keep of a float32: 10 for TF32, 0 for all
    index_bits: int = 64  # with 32, kernels get no operand that spans 2^31 elements or more
    has_float64: bool = True  # in arithmetic; without it, float32 is the default dtype
    narrows_int64: bool = False  # whether ops may pass int64 and uint64 through int32
    drops_nan: tuple[str, ...] = ()  # the ops that may lose a NaN
    drops_infinity: tuple[str, ...] = ()  # and those that may get an infinity wrong

    def __post_init__(self) -> None:
        if self.alignment < 1 or self.alignment.bit_count() != 1:
            raise InvalidArgumentError(f"alignment must be a power of two, not {self.alignment}")
        if self.index_bits not in (32, 64):
            raise InvalidArgumentError(f"index_bits must be 32 or 64, not {self.index_bits}")
        for field in ("drops_nan", "drops_infinity"):
            names = getattr(self, field)
            if isinstance(names, str) or not all(isinstance(name, str) for name in names):
                raise InvalidArgumentError(f"{field} must be a tuple of op names, not {names!r}")
            if len(" ".join(names).encode()) >= _LIST_BYTES:
                raise InvalidArgumentError(f"{field} must take fewer than {_LIST_BYTES} bytes")


class Device(ABC, Generic[Memory]):
    """An open device. `Memory` is whatever object stands for one of its allocations.

    Three methods are mandatory. The host is offered each of the others only if a subclass
    overrides it. Offsets and sizes count bytes, and a size is never 0.

    Without streams, a copy is done on return. With them it is queued on `on.stream`, and the host
    memory stays valid until the stream has passed it. Do not use a memoryview after that.
    """

    @abstractmethod
    def allocate(self, size: int) -> Memory:
        """Memory with undefined contents. The host caches, so this may be slow."""

    @abstractmethod
    def upload(self, dst: Memory, offset: int, src: memoryview, on: Submission) -> None:
        """Copies all of `src` into `dst`, starting at `offset`."""

    @abstractmethod
    def download(self, dst: memoryview, src: Memory, offset: int, on: Submission) -> None:
        """Fills `dst` from `src`, starting at `offset`."""

    def deallocate(self, memory: Memory) -> None:
        """No queued work uses `memory`. The SDK drops its reference afterwards."""

    def close(self) -> None:
        """The last call. All work has finished, and all that was created here is destroyed."""

    def create_stream(self) -> Stream:
        """Override this to make the device asynchronous."""
        raise UnsupportedError("the device has no streams")

    def next_failure(self) -> QueuedError | None:
        """One failure of work, on any stream, that a wait has seen finish; or None if none is left.

        Give every one once, and a stream's in order. Overriding this promises that work behind a
        failure does run, so the host never has to wait for a stream to keep failures apart.
        """
        raise UnsupportedError("the device does not list its failures")

    def copy(
        self, dst: Memory, dst_offset: int, src: Memory, src_offset: int, size: int, on: Submission
    ) -> None:
        """Copies between two ranges of this device, which do not overlap."""
        raise UnsupportedError("the device cannot copy")

    def copy_peer(
        self,
        dst: Memory,
        dst_offset: int,
        peer: Self,
        src: Memory,
        src_offset: int,
        size: int,
        on: Submission,
    ) -> None:
        """Copies from another device of this plugin. The work that wrote `src` has finished."""
        raise UnsupportedError("the device cannot copy from a peer")

    def fill(self, dst: Memory, offset: int, value: int, size: int, on: Submission) -> None:
        """Sets `size` bytes to `value`."""
        raise UnsupportedError("the device cannot fill")

    def allocate_pinned(self, size: int) -> memoryview:
        """Writable host memory that the device transfers quickly. The host stages copies there."""
        raise UnsupportedError("the device has no pinned memory")

    def deallocate_pinned(self, memory: memoryview) -> None:
        """Gets the very object that `allocate_pinned` returned."""

    def map(self, memory: Memory) -> memoryview:
        """The allocation's own bytes, writable, and coherent whenever no queued work uses them."""
        raise UnsupportedError("the device's memory cannot be mapped")

    def import_memory(self, host: memoryview) -> Memory:
        """Wraps host memory without a copy. It stays valid until `deallocate` returns."""
        raise UnsupportedError("the device cannot use host memory")

    def statistics(self) -> tuple[int, int]:
        """The free and the total bytes of the device."""
        raise UnsupportedError("the device does not know its capacity")

    def start_profiling(self, capacity: int) -> None:
        """Records the work that is queued from now on, and forgets any older record.

        At most `capacity` records wait to be collected; further ones are dropped and counted.
        A profiler is this method and the next three.
        """
        raise UnsupportedError("the device has no profiler")

    def stop_profiling(self) -> None:
        """Work that is queued from now on is not recorded. Records stay until collected."""
        raise UnsupportedError("the device has no profiler")

    def collect_records(self) -> tuple[Sequence[TraceRecord], int]:
        """The records of finished work, each once, and the number dropped since the last call.

        It does not wait for the rest.
        """
        raise UnsupportedError("the device has no profiler")

    def read_clock(self) -> int:
        """The device's clock now, without waiting for queued work. Any origin, any steady rate."""
        raise UnsupportedError("the device has no profiler")

    def create_unique_id(self) -> bytes:
        """Names a new communicator, in at most 1024 bytes. It may never be used.

        The collectives extension is this method and the next.
        """
        raise UnsupportedError("the device has no collectives")

    def create_communicator(self, membership: Membership) -> Communicator[Memory]:
        """Every rank calls this at about the same time, and it may wait for them.

        For ranks that the library cannot connect, raise `UnsupportedError`.
        """
        raise UnsupportedError("the device has no collectives")
