"""Grows graphs of any size whose values are small whole numbers.

Their results are exact in any order, so a bound stays tight through thousands of nodes, and every
value still shows in an output.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from device_sdk import dtypes
from device_sdk import layout as views
from device_sdk.conformance.harness.context import Context
from device_sdk.conformance.harness.graph_builder import Declined, GraphBuilder
from device_sdk.conformance.harness.graph_runs import Workload
from device_sdk.conformance.harness.graph_terms import VIEWS
from device_sdk.dtypes import DType, HostArray, Shape
from device_sdk.errors import Error
from device_sdk.ops.values import Scalar, Value
from device_sdk.verify.subgraph import Subgraph

_LARGEST_INPUT = 5
_SUMS = ("add", "subtract")
_OTHER_DTYPES = (*dtypes.FLOATS, *dtypes.SIGNED)


def _exact_up_to(dtype: DType) -> int:
    """With room for a compiler to regroup sums, and within what 32 bits hold."""
    bits = dtypes.finfo(dtype).nmant if dtype in dtypes.FLOATS else dtype.itemsize * 8 - 2
    return int(2 ** min(bits, 21))


class Grower(GraphBuilder):
    """It knows how large each value may be, and so what may be done with it."""

    def __init__(
        self, context: Context, entropy: Sequence[int], dtype: DType, shape: Shape
    ) -> None:
        super().__init__(context, entropy, dtype, shape)
        self._sizes: dict[int, int] = {}  # by slot, a bound on the magnitude
        self._roles: dict[int, str] = {}  # of the inputs that hold "signs" or a "permutation"
        self._pool: dict[tuple[Any, ...], Value] = {}
        self.made: list[Value] = []

    def choose(self, options: Sequence[Any]) -> Any:
        return options[int(self.rng.random() * len(options))]

    def size(self, x: Value | Scalar) -> int:
        return self._sizes.get(x.slot, _LARGEST_INPUT) if isinstance(x, Value) else _LARGEST_INPUT

    def pooled(self, shape: Shape, dtype: DType, role: str = "") -> Value:
        """One of a few inputs of this kind, of which some are constants."""
        key = (shape, dtype, role, number := self.choose(range(2 if role else 4)))
        if key not in self._pool:
            self._pool[key] = x = self.input(shape, dtype=dtype)
            self._roles[x.slot], x.constant = role, number == 1
        return self._pool[key]

    def node(self, names: Sequence[str], size: int, *operands: Any, **keywords: Any) -> Value:
        """One of the ops, whose result is at most `size`."""
        start = int(self.rng.random() * len(names))
        for name in (*names[start:], *names[:start]):
            if results := self.attempt(self.op(name), operands, keywords):
                self._sizes[results[0].slot] = size
                return results[0]
        raise Declined

    def joined(self, a: Value | Scalar, b: Value | Scalar) -> Value:
        first, second = (a, b) if self.rng.random() < 0.5 else (b, a)
        return self.node(_SUMS, self.size(a) + self.size(b), first, second)

    def _has_room(self, size: int, dtype: DType) -> bool:
        """The room grows with the graph, so that values can meet all along it."""
        return size <= min(200 + 25 * len(self.made), _exact_up_to(dtype))

    def _partner(self, x: Value, waiting: list[Value]) -> Value:
        """A value that nothing has read, else a recent one, an old one or an input."""
        some = (self.choose(own) for own in (self.made[-4:], self.made) if own)
        candidates = [*waiting[-2:], *some]
        for other in candidates[self.choose((0, 0, 0, 1, 2, 3)) :]:
            is_alike = other.dtype == x.dtype and other.shape == x.shape
            if is_alike and self._has_room(self.size(x) + self.size(other), x.dtype):
                waiting[:] = [each for each in waiting if each is not other]
                return other
        return self.pooled(x.shape, x.dtype)

    def _signed(self, x: Value) -> Value:
        return self.node(["multiply"], self.size(x), x, self.pooled(x.shape, x.dtype, "signs"))

    def _larger(self, x: Value, other: Value) -> Value:
        """It hides one operand in places, so `x` is added again."""
        size = max(self.size(x), self.size(other))
        if not self._has_room(size + self.size(x), x.dtype):
            raise Declined
        if self.rng.random() < 0.5:
            return self.joined(self.node(("maximum", "minimum"), size, x, other), x)
        return self.joined(
            self.node(["where"], size, self.node(["less"], 1, x, other), other, x), x
        )

    def _viewed(self, x: Value) -> Value:
        if not self.limits.takes_views or not self.is_whole(x):
            raise Declined
        name = self.choose(("T", "T", "T", *VIEWS))
        try:
            view = VIEWS[name](x)
        except Error:
            raise Declined from None
        if not 1 < view.layout.size <= 4 * math.prod(self.shape) or len(view.shape) > 3:
            raise Declined
        return view

    def _with_its_view(self, x: Value) -> Value:
        if (view := self._viewed(x)).shape != x.shape or not self._has_room(
            2 * self.size(x), x.dtype
        ):
            raise Declined
        return self.joined(x, view)

    def _reduced(self, x: Value) -> Value:
        """A smaller value, which a larger one then reads by broadcasting."""
        axis = self.choose(range(len(x.shape)))
        size = self.size(x) * x.shape[axis]
        name, size = ("sum", size) if self._has_room(size, x.dtype) else ("max", self.size(x))
        small = self.node([name], size, x, axes=axis, keepdims=True)
        return self.joined(
            small, x if self._has_room(2 * size, x.dtype) else self.pooled(x.shape, x.dtype)
        )

    def _product(self, x: Value) -> Value:
        depth = x.shape[-1]
        width = self.choose((depth, depth, *self.shape, 2 * self.shape[-1]))
        return self.node(
            ["matmul"], self.size(x), x, self.pooled((depth, width), x.dtype, "permutation")
        )

    def _converted(self, x: Value) -> Value:
        dtype = self.choose(_OTHER_DTYPES)
        if dtype == x.dtype or 2 * self.size(x) > _exact_up_to(dtype):
            raise Declined
        return self.node(["cast"], self.size(x), x, dtype=dtype)

    def _step(self, x: Value, waiting: list[Value], *, varied: bool) -> Value:
        def plain(x: Value) -> Value:
            return self.node(("negative", "copy"), self.size(x), x)

        def summed(x: Value) -> Value:
            if self.size(x) + _LARGEST_INPUT > _exact_up_to(x.dtype):
                raise Declined
            return self.joined(x, self._partner(x, waiting))

        def larger(x: Value) -> Value:
            return self._larger(x, self._partner(x, []))

        def through_a_view(x: Value) -> Value:
            return (plain if self.rng.random() < 0.3 else summed)(self._viewed(x))

        moves: list[Callable[[Value], Value]] = [*[summed] * 5, plain, self._signed]
        if varied:
            moves += [through_a_view] * 3 + [self._with_its_view, larger, self._reduced]
            moves += [self._product, self._product, self._converted]
        for move in (self.choose(moves), self.choose(moves), summed, self._signed, plain):
            if result := self.maybe(move, x):
                return result
        raise Declined

    def grow(self, count: int, width: int, *, varied: bool) -> None:
        """About `count` nodes, with about `width` values waiting for their first reader.

        If `varied`, values differ in shape and dtype, and are read through views.
        """
        waiting: list[Value] = []
        while len(self.steps) < count:
            if len(waiting) >= width or (waiting and self.rng.random() < 0.3):
                x = waiting.pop(self.choose((-1, -1, 0, self.choose(range(len(waiting))))))
            elif self.made and self.rng.random() < 0.7:
                x = self.choose(self.made)
            else:
                x = self.pooled(self.shape, self.dtype)
            self.made.append(self._step(x, waiting, varied=varied))
            waiting.append(self.made[-1])
        self.keep(*waiting, *(self.choose(self.made) for _ in range(1 + width // 3)))

    def _values(self, x: Value) -> HostArray:
        role, layout = self._roles.get(x.slot), x.layout
        span = views.span(layout)
        values = self.rng.integers(-_LARGEST_INPUT, _LARGEST_INPUT + 1, span.shape)
        if role:
            values = np.where(values < 0, -1, 1)
        seen = views.host_view(values.astype(x.dtype), layout, -layout.low)
        if role == "permutation":  # of the columns, which may repeat or leave out some
            depth, width = x.shape[-2:]
            taken = np.resize(self.rng.permutation(depth), width)
            return np.where(np.arange(depth)[:, None] == taken, seen, np.zeros_like(seen))
        return seen

    def workloads(self, most: int, turns: int = 2) -> Iterator[Workload]:
        """The largest graphs that the compiler's limits make of it all."""
        for step in sorted(self.partitions(), key=lambda x: -len(x.nodes))[:most]:
            given = [x for x in step.inputs if x]
            first = [self._values(x) for x in given]
            later = [
                [
                    old if x.constant else self._values(x)
                    for x, old in zip(given, first, strict=True)
                ]
                for _ in range(turns - 1)
            ]
            outputs = [step.outputs[i] for i in self.rng.permutation(len(step.outputs))]
            yield Subgraph.of_step(step._replace(outputs=outputs)), [first, *later]
