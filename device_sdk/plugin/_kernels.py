"""Kernels: what one is told when it is prepared, and when it is launched."""

import enum
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from device_sdk.abi import C
from device_sdk.dtypes import DType, Shape
from device_sdk.errors import InvalidArgumentError
from device_sdk.plugin._streams import Submission

Memory = TypeVar("Memory")  # whatever stands for one of a device's allocations


class Accepts(enum.Flag):
    """What a kernel takes as it is. The host adapts the rest with the plugin's `dsdk.copy`."""

    DENSE = 0  # row-major, non-empty operands at offset 0, and no output that overlaps an input
    STRIDES = C.DSDK_ACCEPTS_STRIDES  # any that are not negative
    NEGATIVE_STRIDES = C.DSDK_ACCEPTS_NEGATIVE_STRIDES  # together with STRIDES
    OFFSETS = C.DSDK_ACCEPTS_OFFSETS  # any multiple of `Kernel.alignment`
    ALIASING = C.DSDK_ACCEPTS_ALIASING  # the output may be exactly an input, if the op allows
    EMPTY = C.DSDK_ACCEPTS_EMPTY  # empty inputs; with only empty outputs nothing runs
    SCALARS = C.DSDK_ACCEPTS_SCALARS  # host scalars, where the op allows them
    BAD_INDICES = C.DSDK_ACCEPTS_BAD_INDICES  # it skips them, and raises OutOfRangeError
    CHANNELS_LAST = C.DSDK_ACCEPTS_CHANNELS_LAST  # it is fastest on such images


@dataclass(frozen=True)
class Tensor:
    """An operand's layout. The host has already promoted and broadcast."""

    dtype: DType
    shape: Shape
    strides: Shape  # in elements, and signed; 0 where the operand is broadcast
    alignment: int  # a power of two that divides the offset of every launch
    _: KW_ONLY
    is_scalar: bool = False  # one value in host memory; all its strides are 0
    is_constant: bool = False  # its allocation's bytes stay as they are until it is deallocated

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)


@dataclass(frozen=True)
class Call:
    """One use of an op. Operands come in the order of the op's reference entry."""

    op: str  # with its namespace: "dsdk.add"
    inputs: tuple[Tensor | None, ...]  # None for an absent optional input
    outputs: tuple[Tensor, ...]
    attributes: Mapping[str, Any]  # each an int, a float, a str or a tuple of ints
    _: KW_ONLY
    op_version: int = 1


class Operand(NamedTuple, Generic[Memory]):
    """Where an operand's element [0, 0, ...] is. An absent, empty or scalar one has no memory.

    It will always be this triple, so it may be unpacked.
    """

    memory: Memory  # what `Device.allocate` returned, or None
    offset: int  # in bytes
    scalar: bytes | None  # a host scalar's value, as its dtype stores it


@dataclass(slots=True)
class Launch(Submission, Generic[Memory]):
    """What is known only at launch. Outputs hold garbage."""

    inputs: Sequence[Operand[Memory]]
    outputs: Sequence[Operand[Memory]]
    workspace: Operand[Memory]  # scratch for this launch alone; absent if none was asked for


@dataclass(frozen=True)
class Executable:
    """A prepared call. The host launches it any number of times, on any stream of the device."""

    launch: Callable[[Launch[Any]], object]  # runs or queues the op; its result is ignored
    _: KW_ONLY
    workspace_size: int = 0  # in bytes
    release: Callable[[], object] | None = None  # called once, after its work has finished


@dataclass(frozen=True)
class Kernel:
    """An implementation of an op. Of several for one op, the first that does not decline is used.

    `prepare(device, call)` declines by raising `UnsupportedError` with the reason. The host caches
    the answer, so do there all that does not depend on addresses.
    """

    op: str  # with its namespace: "dsdk.add"
    prepare: Callable[[Any, Call], Executable]
    _: KW_ONLY
    accepts: Accepts = Accepts.DENSE
    alignment: int = 0  # that offsets need, in bytes: a power of two, or 0 for the element's
    op_version: int = 1

    def __post_init__(self) -> None:
        if "." not in self.op:
            raise InvalidArgumentError(f"name the op with its namespace, as in 'dsdk.{self.op}'")
        if self.alignment < 0 or self.alignment.bit_count() > 1:
            raise InvalidArgumentError(f"alignment must be a power of two, not {self.alignment}")
