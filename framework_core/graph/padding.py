"""Rewrites a graph so that longer, padded inputs give its results at the front of longer outputs.

The proof follows each symbolic axis through the graph. An axis is a product of *factors*, as a
number is of digits: a view may regroup them, but must keep each symbol whole. An element is *real*
if each of its symbolic factors is below the true extent. No real element may depend on another
kind. An op's labels show that for the axes that it keeps; along the others, a mask hides the rest.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from device_sdk.host import Layout, dtypes
from device_sdk.host.ops import Labels
from device_sdk.host.symbolic import SymInt, quotient, same, simplified, symbols_of
from framework_core.graph.ir import Graph, Operation, Value, types_of
from framework_core.graph.passes.fusions import is_tensor

#: Of one axis, the major one first. Each is a number above 1, or a symbol.
Factors: TypeAlias = tuple[Any, ...]
Axes: TypeAlias = tuple[Factors, ...]

#: What stands for padding along an axis that the op combines. Infinities are a dtype's ends.
_NEUTRAL: dict[str, float] = {
    **dict.fromkeys(("sum", "mean", "any", "matmul", "linear", "attention"), 0),
    **dict.fromkeys(("prod", "all"), 1),
    **dict.fromkeys(("max", "argmax", "softmax", "log_softmax"), -math.inf),
    **dict.fromkeys(("min", "argmin"), math.inf),
}
#: They give the first of equal elements, which is a real one if all the padding comes last.
_POSITIONS = ("argmax", "argmin")


class UnprovenError(Exception):
    """Padding might change a result."""


class Extra(NamedTuple):
    """A further input: `make(expression at the true extents, the same at the padded ones)`."""

    make: Callable[[Any, Any], Any]
    expression: Any


def _require(condition: object) -> None:
    if not condition:
        raise UnprovenError


def _real_elements(true: Factors, padded: Factors) -> Any:
    mask = np.zeros(padded, bool)
    mask[tuple(map(slice, true))] = True
    return mask.reshape(-1)


def _merged(factors: Sequence[int]) -> Factors:
    merged: list[int] = []
    for n in map(simplified, factors):
        if type(n) is int and merged and type(merged[-1]) is int:
            merged[-1] *= n
        elif not same(n, 1):
            merged.append(n)
    return tuple(merged)


def _plain(shape: Sequence[int]) -> Axes:
    """Axes that are each a number or one symbol, which is what prints as a name."""
    _require(all(repr(n).isidentifier() or repr(n).isdigit() for n in shape))
    return tuple(_merged([n]) for n in shape)


def _viewed(source: Layout, axes: Axes, layout: Layout, offset: int) -> Axes:
    """The factors of a view, if it reads the same elements of the source at any extents."""
    walked = [
        pair for pair in zip(layout.shape, layout.strides, strict=True) if not same(pair[0], 1)
    ]
    if not source.is_symbolic:
        _require(not symbols_of(offset, *(simplified(stride) for _, stride in walked)))
        return _plain(layout.shape)
    _require(source.contiguous and layout.example.size)
    _require(source.dtype.itemsize == layout.dtype.itemsize)
    digits = _merged([n for factors in axes for n in factors])
    steps = [math.prod(digits[i + 1 :]) for i in range(len(digits))]
    low, high, taken = [0] * len(digits), [0] * len(digits), set[int]()

    def locate(stride: Any) -> tuple[int, int]:
        """The digit that a stride moves, and by how much."""
        for i, (size, step) in enumerate(zip(digits, steps, strict=True)):
            by = quotient(stride, step)
            if type(by) is int and (by == 1 if type(size) is SymInt else abs(by) < size):
                return i, by
        raise UnprovenError

    def factors_of(extent: Any, stride: Any) -> Factors:
        if same(stride, 0) or same(extent, 1):
            return _plain([extent])[0]
        i, by = locate(stride)
        if type(count := digits[i]) is SymInt:
            _require(i not in taken)
            taken.add(i)
        else:
            fits = type(extent) is int and (extent - 1) * abs(by) < count
            count = extent if fits else count // by
            _require(count > 1)
            (high if by > 0 else low)[i] += (count - 1) * by
        _require((rest := quotient(extent, count)) is not None)
        return _merged([*factors_of(rest, stride * count), count])

    if not same(offset, 0):
        _require((start := quotient(offset, layout.dtype.itemsize)) is not None)
        i, by = locate(start)
        _require(type(digits[i]) is int)
        low[i] = high[i] = by
    found = tuple(map(factors_of, map(simplified, layout.shape), layout.strides))
    reaches = zip(low, high, digits, strict=True)
    _require(all(type(n) is SymInt or 0 <= first <= last < n for first, last, n in reaches))
    return found


def _labels(op: Operation) -> tuple[Labels, Any]:
    """Also the label, if any, that the result keeps although the op combines its elements."""
    assert op.definition is not None
    name, rank = op.definition.name, len(op.results[0].layout.shape)
    ranks = [len(x.shape) if isinstance(x, Layout) else 0 for x in types_of(op.operands)]
    if name == "attention":  # its causal triangle starts at the top left, so padding leaves it
        *given, result = ([*range(rank - 2), *x] for x in ("qd", "kd", "ke", "qk", "qe", "qe"))
        return Labels(given, result), None
    if name in ("softmax", "log_softmax"):
        return Labels([range(rank)], range(rank)), op.attributes.get("axis", -1) % rank
    if name in _POSITIONS:
        axis = op.attributes.get("axis", -1) % ranks[0]
        kept = [None if a == axis else a for a in range(ranks[0]) if a != axis or rank == ranks[0]]
        return Labels([range(ranks[0])], kept), None
    labels = op.definition.label_axes(ranks, rank, op.attributes)
    if labels is None or len(op.results) > 1 or op.has_side_effects:
        raise UnprovenError
    return labels, None


def _in_dtype(number: float, dtype: Any) -> Any:
    if dtype == dtypes.bool_:
        return number > 0
    if dtype in dtypes.INTEGERS and math.isinf(number):
        return np.iinfo(dtype).max if number > 0 else np.iinfo(dtype).min
    return number


class _Padder:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.extras = graph, list[Extra]()
        self.axes: dict[Value, Axes] = {}
        self._masks: dict[str, Value] = {}
        self.hidden = functools.cache(self._hidden)

    def extra(self, kind: Any, make: Callable[[Any, Any], Any], expression: Any) -> Value:
        self.extras.append(Extra(make, expression))
        return self.graph.input(kind)

    def mask(self, factors: Factors, following: int) -> Value:
        """Which elements of an axis are real, to broadcast over so many later axes."""
        if (key := repr(factors)) not in self._masks:
            layout = Layout(dtypes.bool_, (math.prod(factors),))
            self._masks[key] = self.extra(layout, _real_elements, factors)
        mask = self._masks[key]
        return self.graph.view(mask, Layout(dtypes.bool_, (*mask.layout.shape, *[1] * following)))

    def _hidden(self, x: Value, axis: int, number: float) -> Value:
        """`x`, with that number in the padding of an axis."""
        mask = self.mask(self.axes[x][axis], len(x.layout.shape) - axis - 1)
        y = self.graph.call("where", mask, x, _in_dtype(number, x.layout.dtype))
        _require(y.layout.dtype == x.layout.dtype)
        self.axes[y] = self.axes[x]
        return y

    def computed(self, op: Operation) -> Axes:
        """Masks the operands, and gives the result's factors."""
        assert op.definition is not None
        name, (labels, mixed) = op.definition.name, _labels(op)
        found: dict[Any, Factors] = {}
        for position, x in enumerate(op.operands):
            if not (isinstance(x, Value) and is_tensor(x) and symbols_of(*x.layout.shape)):
                continue
            own = list(labels.operands[position]) if position < len(labels.operands) else []
            _require(len(own) >= len(self.axes[x]))
            is_zero_padded = x.source[0].maker is None and x.source[0].layout.is_symbolic
            for axis, factors in enumerate(self.axes[x]):
                label = own[axis - len(self.axes[x])]
                if not symbols_of(*factors):
                    continue
                _require(label is not None and same(found.setdefault(label, factors), factors))
                if label == mixed or label not in labels.result:
                    _require(name in _NEUTRAL)
                    _require(name not in _POSITIONS or not symbols_of(*factors[1:]))
                    x = self.hidden(x, axis, _NEUTRAL[name])
                elif op.definition.inputs[position].indexes and not is_zero_padded:
                    x = self.hidden(x, axis, 0)  # or it might be out of range
            op.operands[position] = x
        if name == "attention" and "k" in found:
            op.operands += [None] * (4 - len(op.operands))
            bias = op.operands[3] or 0.0
            op.operands[3] = self.graph.call("where", self.mask(found["k"], 0), bias, -math.inf)
        pairs = list(zip(labels.result, op.results[0].layout.shape, strict=True))
        is_spread = name == "copy"  # over its `shape`
        _require(all(is_spread or label in found or not symbols_of(n) for label, n in pairs))
        axes = tuple(found.get(label) or _plain([n])[0] for label, n in pairs)
        _require(all(same(math.prod(x), n) for x, (_, n) in zip(axes, pairs, strict=True)))
        return axes

    def factors_of(self, op: Operation) -> Axes:
        result = op.results[0].layout
        if op.name in ("graph.view", "graph.update"):
            whole, *parts = op.values
            axes = _viewed(whole.layout, self.axes[whole], **op.attributes)
            _require(all(whole.layout.is_symbolic and same(self.axes[x], axes) for x in parts))
            return self.axes[whole] if parts else axes
        if op.name in ("graph.empty", "dsdk.iota"):
            return _plain(result.shape)
        attributes = () if op.name == "dsdk.copy" else op.attributes.values()
        _require(op.definition and not symbols_of(*attributes))
        return self.computed(op)

    def add(self, op: Operation) -> Value | None:
        """Appends an operation after its masks. Gives what stands for its result, if not that."""
        if op.name == "graph.extent":
            number = op.attributes["value"]
            return self.extra(op.results[0].type, lambda true, _: true, number)
        given = [x.type for x in (*op.values, *op.results)]
        if symbols_of(*given, *op.attributes.values()):
            _require(op.results)
            self.axes[op.results[0]] = self.factors_of(op)
        else:
            self.axes.update({x: _plain(x.layout.shape) for x in op.results})
        self.graph.operations.append(op)
        if op.name != "dsdk.mean":
            return None
        count = quotient(op.values[0].layout.size, op.results[0].layout.size)
        if not symbols_of(count):
            return None
        ratio = self.extra(float, lambda true, padded: padded / true, count)
        mean = self.graph.call("multiply", op.results[0], ratio)
        self.axes[mean] = self.axes[op.results[0]]
        return mean


def pad(graph: Graph) -> list[Extra]:
    """Rewrites `graph` for inputs that are padded with zeros, and gives the inputs that it added.

    After `UnprovenError` the graph is of no use.
    """
    padder, replaced = _Padder(graph), dict[Any, Value]()
    for x in filter(is_tensor, graph.inputs):
        _require(x.layout.contiguous or not x.layout.is_symbolic)
        padder.axes[x] = _plain(x.layout.shape)
    operations, graph.operations = graph.operations, []
    for op in operations:
        graph.location = op.location
        op.operands = [replaced.get(x, x) if type(x) is Value else x for x in op.operands]
        if (other := padder.add(op)) is not None:
            replaced[op.results[0]] = other
    graph.outputs = [replaced.get(x, x) for x in graph.outputs]
    for x in graph.outputs:
        _require(x.layout.contiguous or not x.layout.is_symbolic)
        _plain(x.layout.shape)
    return padder.extras
