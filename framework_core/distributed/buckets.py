"""Gradients, fused into buckets that are averaged while the backward pass goes on."""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from device_sdk.host import Array, CaptureError, Layout, transfer
from device_sdk.host.interception import current_tracer
from framework_core.autograd.engine import Totals
from framework_core.core.tensor import Tensor, ops
from framework_core.core.variable import Leaf
from framework_core.distributed.collectives import start_all_reduce
from framework_core.distributed.groups import Group


class Bucket:
    """Where gradients of one dtype lie in one flat tensor.

    A mark for each follows them. Summed over the ranks, it says whether any had that gradient.
    """

    def __init__(self, like: Tensor) -> None:
        self.dtype, self.device = like.dtype, like.device
        self.slots: dict[Leaf, tuple[Layout, int]] = {}
        self.bytes = 0

    def add(self, parameter: Tensor) -> None:
        self.slots[parameter._tracker] = Layout(self.dtype, parameter.shape), self.bytes
        self.bytes += _size(parameter)
        self.bytes += -self.bytes % max(self.device.info.alignment, self.dtype.itemsize)


def _size(x: Tensor) -> int:
    return x.size * x.dtype.itemsize


def arrange(parameters: Sequence[Tensor], limit: int) -> list[Bucket]:
    """Buckets in the order in which they fill, if gradients come in that of `parameters`."""
    filling: dict[object, Bucket] = {}
    last: dict[Bucket, int] = {}
    for position, x in enumerate(parameters):
        bucket = filling.get(key := (x.dtype, x.device))
        room = min(limit, x.device.info.max_allocation // 2 or limit)
        if bucket is None or bucket.bytes + _size(x) > room:
            bucket = filling[key] = Bucket(x)
        bucket.add(x)
        last[bucket] = position
    return sorted(last, key=last.__getitem__)


@dataclass(frozen=True)
class _Unused:
    """A graph cannot ask whether a parameter has a gradient. It checks that these have none."""

    positions: tuple[int, ...]

    def __call__(self, marks: Array) -> None:
        if transfer.read(marks)[list(self.positions)].any():
            raise CaptureError(
                "this rank's captured step leaves a parameter without a gradient, and another "
                "rank has one for it. Capture the module alone, or call the function within "
                "`accumulating()` and then call `average_gradients()`."
            )


class _Transfer:
    """One bucket on its way. Construction fills it and starts the all-reduce."""

    def __init__(self, bucket: Bucket, group: Group, totals: Totals) -> None:
        dtype, count = bucket.dtype, len(bucket.slots)
        length = bucket.bytes // dtype.itemsize + count
        flat = ops.copy(0.0, shape=(length,), dtype=dtype, device=bucket.device)
        self._marks = flat._view(Layout(dtype, (count,)), bucket.bytes)
        self._marks[...] = 1.0
        self._means = {leaf: flat._view(*slot) for leaf, slot in bucket.slots.items()}
        self._absent: list[tuple[int, Leaf]] = []
        for position, (leaf, mean) in enumerate(self._means.items()):
            value = leaf.grad
            if total := totals.pop(leaf, None):
                new = total.value._whole()
                value = new if value is None else ops.add(value, new)
            if value is None:
                self._marks[position] = 0.0
                self._absent.append((position, leaf))
            else:  # before the sum, which a half type might not hold
                ops.divide(value, float(group.size), out=mean)
        self.pending = start_all_reduce(flat, group=group)

    def finish(self) -> dict[Leaf, Tensor]:
        """Only a rank that lacks a gradient has to wait for the device."""
        self.pending.wait()
        if self._absent and (tracer := current_tracer()):
            check = _Unused(tuple(position for position, _ in self._absent))
            tracer.communicate("check", self._marks.device, check, [self._marks], [])
            for _, leaf in self._absent:
                del self._means[leaf]
        elif self._absent:
            marks = self._marks.numpy()
            for position, leaf in self._absent:
                if not marks[position]:
                    del self._means[leaf]
        return self._means


class Averaging:
    """One round. Buckets start strictly in their order, which is the same on every rank."""

    def __init__(
        self, buckets: Iterable[tuple[Bucket, Group]], last_steps: Mapping[Leaf, int]
    ) -> None:
        """`last_steps` is that of this rank's backward pass, which need not reach every leaf."""
        self._waiting: deque[tuple[int | None, Bucket, Group]] = deque()
        for bucket, group in buckets:
            steps = [last_steps[leaf] for leaf in bucket.slots if leaf in last_steps]
            self._waiting.append((min(steps, default=None), bucket, group))
        self._started: deque[_Transfer] = deque()

    def advance(self, time: int, totals: Totals) -> None:
        """Starts the buckets that no node from `time` back adds to."""
        while self._waiting and ((last := self._waiting[0][0]) is None or last > time):
            _, bucket, group = self._waiting.popleft()
            self._started.append(_Transfer(bucket, group, totals))

    def finish(self, totals: Totals) -> None:
        """Gradients change only if every bucket arrives."""
        self.advance(-1, totals)
        means: dict[Leaf, Tensor] = {}
        while self._started:
            means |= self._started.popleft().finish()
        for leaf, mean in means.items():
            leaf.grad = mean._alias()

    def abandon(self) -> None:
        """Lets what has started end, so that ranks which all failed alike can go on."""
        while self._started:
            self._started.popleft().pending.wait()
