"""What the shim's collective slots call. The stream that Paddle has named is the current one."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum

from device_sdk.host import DType, InvalidArgumentError, Layout, UnsupportedError, dtypes
from device_sdk.host.collectives import Collective, Kind, Reduction
from framework_core.bridges.paddle.distributed.job import Job, WatchedGroup
from framework_core.core.tensor import Tensor, op
from framework_core.distributed.collectives import all_reduce

#: By Paddle's C_DataType, which starts with an undefined one.
_DTYPES = dict(
    enumerate(
        map(
            dtypes.as_dtype,
            "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64 "  # noqa: SIM905
            "bfloat16 complex64 complex128".split(),
        ),
        1,
    )
)
#: By Paddle's C_CCLReduceOp.
_SLOT_REDUCTIONS = (Reduction.SUM, Reduction.SUM, Reduction.MAX, Reduction.MIN, Reduction.PRODUCT)
_AVERAGE = 1
#: An address, a count of elements, and a C_DataType.
Buffer = tuple[int, int, int]


def _dtype(code: int) -> DType:
    if code not in _DTYPES:
        raise InvalidArgumentError("Paddle's collectives on a custom device do not take this dtype")
    return _DTYPES[code]


def _tensor(group: WatchedGroup, buffer: Buffer | None) -> Tensor | None:
    if buffer is None:
        return None
    address, count, code = buffer
    return Tensor._at(group.device, address, Layout(_dtype(code), (count,)))


def divide_by_ranks(total: Tensor, ranks: int) -> None:
    divide = op.divide if total.dtype in dtypes.INEXACT else op.floor_divide
    divide(total, ranks, out=total)


class ReduceType(IntEnum):
    """Paddle's, in kernels and placements."""

    SUM, MAX, MIN, PROD, AVG, ANY, ALL = range(7)


#: By ReduceType.
REDUCTIONS = ("sum", "max", "min", "prod", "sum", "max", "min")


def all_reduced(x: Tensor, kind: ReduceType, group: WatchedGroup) -> Tensor:
    result = op.copy(x)
    all_reduce(result, REDUCTIONS[kind], group=group)
    if kind is ReduceType.AVG:
        divide_by_ranks(result, group.size)
    return result


class _Thread(threading.local):
    def __init__(self) -> None:
        self.offered: WatchedGroup | None = None
        self.depth = 0  # of batches
        self.messages: dict[WatchedGroup, list[Collective]] = {}


class Slots:
    """`on_compute_stream` calls a function, with the stream of Paddle's kernels as the current."""

    def __init__(self, job: Job, on_compute_stream: Callable[[Callable[[], None]], None]) -> None:
        self._job, self._on_compute_stream, self._thread = job, on_compute_stream, _Thread()

    @contextlib.contextmanager
    def offering(self, group: WatchedGroup) -> Iterator[None]:
        """The communicator that Paddle makes in this block is this group."""
        self._thread.offered = group
        try:
            yield
            if self._thread.offered is not None:
                raise InvalidArgumentError(f"{group.name} has the id of an earlier group")
        finally:
            self._thread.offered = None

    def join(self) -> WatchedGroup:
        group, self._thread.offered = self._thread.offered, None
        if group is None:
            raise UnsupportedError(
                "this device joins only the groups that `init_parallel_env`, `new_group`, fleet or "
                "`paddle.distributed.to_static` make, and not after `paddle.enable_static`"
            )
        return group

    def collective(
        self,
        group: WatchedGroup,
        kind: int,
        source: Buffer | None,
        target: Buffer | None,
        reduction: int,
        peer: int,
    ) -> None:
        if not 0 <= peer < group.size:
            raise InvalidArgumentError(f"{group.name} has no member {peer}")
        src = _tensor(group, None if kind == Kind.BROADCAST and peer != group.rank else source)
        dst = _tensor(group, None if kind == Kind.REDUCE and peer != group.rank else target)
        call = Collective(Kind(kind), src, dst, _SLOT_REDUCTIONS[reduction], peer)
        if kind not in (Kind.SEND, Kind.RECEIVE):
            group._run(call)
            if reduction == _AVERAGE and dst is not None:
                divide_by_ranks(dst, group.size)
        elif self._thread.depth:
            self._thread.messages.setdefault(group, []).append(call)
        else:
            group.exchange([call])

    def all_to_all(
        self, group: WatchedGroup, sources: Sequence[Buffer], targets: Sequence[Buffer]
    ) -> None:
        """As messages, since a rank cannot know whether the parts are equal on the others too."""
        sends = (
            Collective(Kind.SEND, _tensor(group, x), None, peer=n)
            for n, x in enumerate(sources)
            if x[1]
        )
        receives = (
            Collective(Kind.RECEIVE, None, _tensor(group, x), peer=n)
            for n, x in enumerate(targets)
            if x[1]
        )
        group.exchange([*sends, *receives], "all_to_all")

    def start_batch(self) -> None:
        self._thread.depth += 1

    def end_batch(self) -> None:
        """Paddle's tasks have their events already. So later kernels are put behind the batch."""
        thread = self._thread
        thread.depth -= 1
        if not thread.depth:
            batch, thread.messages = thread.messages, {}
            for group in sorted(batch, key=lambda group: group.name):
                self._on_compute_stream(functools.partial(group.exchange, batch[group]))
