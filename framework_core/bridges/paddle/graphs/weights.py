"""Frozen copies of a program's weights, which passes may fold and a plugin may pack.

A copy serves only while the host's count of writes to the original stands still. So a guess that
a tensor is a weight can cost a compilation, but never gives a wrong result.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from device_sdk.host import Layout, transfer
from framework_core.bridges.paddle.graphs.tapes import Traced
from framework_core.core.tensor import Tensor
from framework_core.graph.ir import Operation, Value

_LAYERS = {f"dsdk.{x}" for x in ("matmul", "linear", "conv2d", "batch_norm", "layer_norm")}
_MOVES = ("graph.view", "dsdk.copy", "dsdk.cast")
#: For how many runs a tensor must stay the same, and how that grows when a frozen one changes.
_PATIENCE, _GROWTH = 2, 4

#: The serial of its memory, which is negative for a predictor's parameter; its offset and layout.
Identity = tuple[int, int, Layout]

#: By identity and count of writes. Programs share them, as those of one model's shapes do.
_copies: weakref.WeakValueDictionary[tuple[Identity, int], Tensor] = weakref.WeakValueDictionary()


def _is_bias(x: Value, add: Operation) -> bool:
    layout = x.layout
    is_vector = layout.high - layout.low == max(layout.shape, default=1) * layout.dtype.itemsize
    makers = (other.source[0].maker for other in add.values if other is not x)
    return is_vector and any(maker and maker.name in _LAYERS for maker in makers)


def likely_weights(traced: Traced) -> list[int]:
    """The inputs that only layers read, and never as their data."""
    users: dict[Value, list[Operation]] = defaultdict(list)
    for operation in traced.graph:
        for x in operation.values:
            users[x].append(operation)

    def is_weight(x: Value) -> bool:
        return bool(users[x]) and all(
            is_weight(user.results[0])
            if user.name in _MOVES
            else _is_bias(x, user)
            if user.name == "dsdk.add"
            else user.name in _LAYERS and user.operands[0] is not x
            for user in users[x]
        )

    pairs = zip(traced.graph.inputs, traced.sources, strict=True)
    return [source for x, source in pairs if isinstance(x.type, Layout) and is_weight(x)]


def _frozen_copy(x: Tensor) -> Tensor:
    """A copy of bytes, where the plugin has that, spares its compiler a graph for each shape."""
    copy = Tensor._allocate(x.device, x._layout)
    if not copy._copy_from(x):
        copy._upload(transfer.read(x))
    copy._freeze()
    return copy


@dataclass(slots=True)
class _Weight:
    writes: int
    due: float  # the run from which it is frozen
    copy: Tensor | None = None


class Weights:
    """Those of one program."""

    def __init__(self, is_alive: Callable[[int], int]) -> None:
        self._is_alive = is_alive
        self._known: dict[Identity, _Weight] = {}
        self._patience, self._run, self._last_change = _PATIENCE, 0, 0
        self._has_changed = self._has_grown = False

    def start_run(self) -> None:
        self._run += 1
        if self._has_grown:
            for identity in [x for x in self._known if not self._is_alive(x[0])]:
                self._drop(identity)
        self._has_grown = False

    def _drop(self, identity: Identity) -> None:
        if self._known.pop(identity).copy is not None:
            if self._last_change != self._run:
                self._patience *= _GROWTH
            self._has_changed, self._last_change = True, self._run

    def _meet(self, identity: Identity, x: Tensor) -> _Weight:
        """A predictor's parameter is frozen at once, unless it has been seen to change."""
        is_new = identity not in self._known
        if not is_new:
            self._drop(identity)
        self._has_grown |= is_new
        wait = float("inf") if x._is_shared else 0 if is_new and identity[0] < 0 else self._patience
        weight = self._known[identity] = _Weight(x._writes, self._run + wait)
        return weight

    def frozen(
        self, inputs: Sequence[Tensor], serials: Sequence[int], positions: Iterable[int]
    ) -> dict[int, Tensor]:
        """The copies for those `positions` that have one. A serial of 0 is this run's own work."""
        found = {}
        for i in positions:
            if not serials[i]:
                continue
            x = inputs[i]
            identity = serials[i], x._offset, x._layout
            weight = self._known.get(identity)
            if weight is None or weight.writes != x._writes:
                weight = self._meet(identity, x)
            if weight.copy is None and weight.due <= self._run:
                weight.copy = _copies.get((identity, weight.writes))
                if weight.copy is None:
                    weight.copy = _copies.setdefault((identity, weight.writes), _frozen_copy(x))
            if weight.copy is not None:
                found[i] = weight.copy
        return found

    def take_change(self) -> bool:
        """Whether a frozen weight has been written to or freed since this was last asked."""
        has_changed, self._has_changed = self._has_changed, False
        return has_changed
