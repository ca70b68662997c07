"""Range analysis: between which two numbers all the elements of a result lie.

A range also says that there is no NaN. None is the range of floats of which nothing is known. The
rules are crude, and hold for any order of summation. An op that has none is followed through its
decomposition, and is otherwise unknown, which costs a check but never a wrong result.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from device_sdk import dtypes
from device_sdk._native import Layout
from device_sdk.dtypes import DType, HostArray, Shape
from device_sdk.ops.bounds import MOVED
from device_sdk.ops.definition import OpDef, Signature, as_tuple
from device_sdk.ops.deviations import is_long
from device_sdk.ops.evaluation import Types
from device_sdk.ops.values import Value
from device_sdk.symbolic.integers import SymInt, example

Range: TypeAlias = tuple[float, float] | None
Formula: TypeAlias = Callable[[Sequence[Range]], list[Range]]
_ROUNDING = 2  # a factor that covers the errors of any sum
_POSITIONS = frozenset(("argmax", "argmin", "argsort", "nonzero"))
#: Elementwise ops whose extremes are not at the ends of their operands' ranges, nor at `turns`.
_NOT_AT_CORNERS = frozenset(("tan", "pow", "remainder", "floor_divide", "atan2", "nextafter"))


def of_dtype(dtype: DType) -> Range:
    if dtype in dtypes.INTEGERS:
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (0, 1) if dtype == dtypes.bool_ else None


def of_values(values: HostArray) -> Range:
    if values.dtype in dtypes.COMPLEX:
        return None
    if not values.size:
        return 0, 0
    values = dtypes.widen(values) if values.dtype in dtypes.HALVES else values
    low, high = values.min().item(), values.max().item()
    return None if math.isnan(low) else (low, high)


def magnitude(x: Range) -> float:
    return math.inf if x is None else max(-x[0], x[1])


def depends_on(op: OpDef, position: int, dtype: DType) -> bool:
    """Whether the range of a result of `dtype` depends on that of an operand."""
    chooses = op.inputs[position].indexes or (op.name == "where" and position == 0)
    return not (chooses or dtype == dtypes.bool_ or op.name in _POSITIONS)


def _at_most(extent: Any) -> int:
    """With no guard, since a sum of more terms than this would never end."""
    return 2**40 if type(extent) is SymInt else int(extent)


def _bounded(extent: Any) -> int:
    """For integers, which have little room. A guard holds a symbolic extent to the answer."""
    if type(extent) is not SymInt:
        return int(extent)
    limit: Any = 1 << max(int(example(extent)).bit_length() + 1, 20)
    return int(limit) if limit >= extent else _at_most(extent)


def _hull(*ranges: Any) -> tuple[float, float]:
    return min(x[0] for x in ranges), max(x[1] for x in ranges)


class _Call:
    """An op whose operands, as far as its result depends on them, all have a range."""

    def __init__(
        self, op: OpDef, signature: Signature, shapes: Sequence[Shape], given: Sequence[Range]
    ) -> None:
        self.op, self.attributes, self.dtype = op, signature.attributes, signature.outputs[0].dtype
        self.shapes = shapes  # at their largest
        self.ranges = [x for x in given if x]
        self.sizes = [magnitude(x) if x else 0 for x in given]
        self.largest = (
            math.inf if self.dtype in dtypes.BITS else float(dtypes.finfo(self.dtype).max)
        )

    def within(self, size: float) -> Range:
        """For a result that is made by sums, none of which exceeds `size`."""
        size *= _ROUNDING if self.dtype in dtypes.FLOATS else 1
        return (-size, size) if size < self.largest else None


def _sum(c: _Call) -> Range:
    axes: Any = c.attributes["axes"] if "axes" in c.attributes else [c.attributes["axis"]]
    total = c.within(c.sizes[0] * math.prod(c.shapes[0][axis] for axis in axes))
    return total and (total[0] * (c.ranges[0][0] < 0), total[1])


def _product(c: _Call) -> Range:
    terms = c.shapes[0][-1:] if c.op.name == "matmul" else c.shapes[1][1:]
    return c.within(math.prod(terms) * c.sizes[0] * c.sizes[1] + sum(c.sizes[2:]))


def _scatter_add(c: _Call) -> Range:
    axis: Any = c.attributes["axis"]
    return c.within(c.sizes[0] + c.sizes[2] * c.shapes[2][axis])


def _average_pool(c: _Call) -> Range:
    return c.within(c.sizes[0] * math.prod(c.shapes[0][2:])) and c.within(c.sizes[0])


def _softmax(c: _Call) -> Range:
    if math.isinf(c.sizes[0]):
        return None
    return (0, _ROUNDING) if c.op.name == "softmax" else c.within(2 * c.sizes[0] + 64)


def _layer_norm(c: _Call) -> Range:
    count, epsilon = c.shapes[0][-1], c.attributes["epsilon"]
    size, weight, bias = c.sizes
    if not (isinstance(epsilon, float) and epsilon > 1e-30 and c.within(4 * count * size * size)):
        return None
    return c.within(math.sqrt(count) * max(weight, 1) + bias)


def _attention(c: _Call) -> Range:
    query, key, value, mask, residual = c.sizes
    scale: Any = c.attributes["scale"]
    scores = c.shapes[0][-1] * max(query, 1) * max(key, 1) * max(abs(scale), 1)
    # Scores this small leave even the lowest finite mask finite.
    small = scores < c.largest * float(dtypes.finfo(c.dtype).eps) / 32 and mask <= c.largest
    summed = small and c.within(value * c.shapes[1][-2])
    return c.within(value + residual) if summed else None


def _bits(c: _Call) -> Range:
    limit = 1 << int(max(c.sizes)).bit_length()
    return -limit * any(x[0] < 0 for x in c.ranges), limit - 1


def _quotient(c: _Call) -> Range:
    return -c.sizes[0] * any(x[0] < 0 for x in c.ranges), c.sizes[0]


def _at_corners(c: _Call) -> Range:
    tiny = float(dtypes.finfo(c.dtype).tiny) if c.dtype in dtypes.FLOATS else 0.0  # may be flushed
    points = [
        [low, high, *(t for t in c.op.turns or () if low - tiny <= t <= high + tiny)]
        for low, high in c.ranges
    ]
    corners = np.array([*itertools.product(*points)], np.float64).T
    results = c.op.compute([*corners], c.attributes)[0]
    if c.dtype in dtypes.FLOATS:
        slack = 2.0**-6 * bool(c.op.bound.ulps)
        with np.errstate(all="ignore"):
            results = np.concatenate([results * (1 - slack), results * (1 + slack)])
            rounded = dtypes.widen(dtypes.convert(results, c.dtype))
        # A value that stays in a wider register does not overflow, and then is no worse.
        return of_values(np.concatenate([rounded, results]))
    found = of_values(results)
    rounds = [x for x in (*c.ranges, found) if magnitude(x) > 2**52]  # as a double
    if found is None or rounds:
        return None
    return math.floor(found[0]), math.ceil(found[1])


_Rule = Callable[[_Call], Range]
_RULES: dict[str, _Rule] = {
    **dict.fromkeys(("max", "min", "sort", "max_pool2d"), lambda c: c.ranges[0]),
    **dict.fromkeys(("sum", "cumsum"), _sum),
    **dict.fromkeys(("matmul", "conv2d"), _product),
    **dict.fromkeys(("softmax", "log_softmax"), _softmax),
    **dict.fromkeys(("sin", "cos"), lambda c: None if math.isinf(c.sizes[0]) else (-2, 2)),
    "mean": lambda c: _sum(c) and c.within(c.sizes[0]) if all(c.shapes[0]) else None,
    "scatter_add": _scatter_add,
    "avg_pool2d": _average_pool,
    "layer_norm": _layer_norm,
    "attention": _attention,
}
_INTEGER_RULES: dict[str, _Rule] = {
    **dict.fromkeys(("bitwise_and", "bitwise_or", "bitwise_xor"), _bits),
    "bitwise_invert": lambda c: (-1 - c.ranges[0][1], -1 - c.ranges[0][0]),
    "bitwise_right_shift": lambda c: _hull(c.ranges[0], (0, 0)) if c.sizes[1] < 32 else None,
    "remainder": lambda c: _hull(c.ranges[1], (0, 0)),
    "floor_divide": _quotient,
}


def _rule_of(op: OpDef, dtype: DType) -> _Rule | None:
    if op.bound is MOVED:
        return lambda c: _hull(*c.ranges)
    if rule := _RULES.get(op.name) or (dtype in dtypes.INTEGERS and _INTEGER_RULES.get(op.name)):
        return rule
    smooth = op.elementwise and op.turns is not None and op.name not in _NOT_AT_CORNERS
    return _at_corners if smooth and dtypes.float64 in op.dtypes and op.kind != "custom" else None


def _unwrapped(op: OpDef, signature: Signature) -> Formula:
    """Before integers wrap. It may leave out the later outputs."""
    out, source = signature.outputs[0], next(iter(signature.inputs), None)
    if op.name in _POSITIONS and source:
        axis: Any = signature.attributes.get("axis", 0)
        positions = (0, _bounded(source.shape[axis]))
        return lambda _: [positions] * len(op.outputs)
    if op.name == "iota" and out.dtype not in dtypes.HALVES:
        numbers = (0, _bounded(out.size) * (1 if out.dtype in dtypes.INTEGERS else _ROUNDING))
        return lambda _: [numbers]
    if out.dtype in (dtypes.bool_, *dtypes.COMPLEX) or not source:
        return lambda _: []
    if rule := _rule_of(op, out.dtype):
        used = [bool(x) and depends_on(op, i, out.dtype) for i, x in enumerate(signature.inputs)]
        counts = out.dtype in dtypes.INTEGERS and rule in (_sum, _product, _scatter_add)
        most = _bounded if counts else _at_most
        shapes = [tuple(map(most, x.shape)) if x else () for x in signature.inputs]

        def formula(given: Sequence[Range]) -> list[Range]:
            if None in itertools.compress(given, used):
                return []
            relevant = [x if is_used else None for x, is_used in zip(given, used, strict=True)]
            return [rule(_Call(op, signature, shapes, relevant))]

        return formula
    matters = out.dtype in dtypes.FLOATS or is_long(out.dtype)
    return _Tape(op, signature).play if op.kind == "composite" and matters else lambda _: []


def formula_of(op: OpDef, signature: Signature) -> Formula:
    """What gives the outputs' ranges from the inputs', at any extents that the guards admit."""
    unwrapped, limits = _unwrapped(op, signature), [of_dtype(x.dtype) for x in signature.outputs]

    def formula(given: Sequence[Range]) -> list[Range]:
        return [
            x if x and (not whole or whole[0] <= x[0] <= x[1] <= whole[1]) else whole
            for x, whole in itertools.zip_longest(unwrapped(given), limits)
        ]

    return formula


class _Tape(Types):
    """The `o` of a decomposition, which records the formula of each part."""

    def __init__(self, op: OpDef, signature: Signature) -> None:
        super().__init__({})
        self._dtypes: list[DType] = []  # by slot
        self._parts: list[tuple[Formula, Sequence[Value | None], Sequence[Value]]] = []
        self._inputs = [x and self._new(x) for x in signature.inputs]
        assert op.decomposition is not None
        self._results = as_tuple(op.decomposition(self, *self._inputs, **signature.attributes))

    def _new(self, layout: Layout) -> Value:
        self._dtypes.append(layout.dtype)
        return Value(layout, len(self._dtypes) - 1)

    def _store(self, value: Value, out: Value) -> None:
        self._parts.append(
            (lambda both: [_hull(*both) if all(both) else None], (value, out), [out])
        )

    def _number(self, number: Any, dtype: DType) -> Value:
        known, value = of_number(number, dtype), self._new(Layout(dtype, ()))
        self._parts.append((lambda _: [known], (), [value]))
        return value

    def _apply(self, op: OpDef, signature: Signature, inputs: list[Value | None]) -> list[Value]:
        results = [*map(self._new, signature.outputs)]
        self._parts.append((formula_of(op, signature), inputs, results))
        return results

    def play(self, given: Sequence[Range]) -> list[Range]:
        slots = {x.slot: known for x, known in zip(self._inputs, given, strict=True) if x}

        def range_of(x: Value) -> Range:
            return slots[x.slot] if x.dtype == self._dtypes[x.slot] else of_dtype(x.dtype)

        for formula, inputs, outputs in self._parts:
            results = formula([x and range_of(x) for x in inputs])
            for x, known in zip(outputs, results, strict=True):
                whole = self._dtypes[x.slot]
                slots[x.slot] = known if x.dtype == whole else of_dtype(whole)
        return [*map(range_of, self._results)]


def of_number(number: Any, dtype: DType) -> Range:
    """Of a Python number, as an operand of `dtype`."""
    if type(number) is SymInt:
        size = _bounded(abs(number))  # which also guards its sign
        return of_values(dtypes.convert(np.array([-size * (example(number) < 0), size]), dtype))
    return of_values(dtypes.convert(np.asarray(number), dtype))
