"""An ONNX graph as plain Python objects, so that claiming a node costs no protobuf."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from device_sdk import dtypes
from device_sdk.dtypes import DType, HostArray
from device_sdk.errors import UnsupportedError
from device_sdk.plugin.onnx._extents import Extent, Extents, is_static
from device_sdk.symbolic.integers import same

#: A constant up to this size lies in the model, where shape inference and patterns can read it.
_INLINE_BYTES = 1024
_PREDICATES = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN", "IsInf"}
_RESULTS = {
    **dict.fromkeys(_PREDICATES, dtypes.bool_),
    **dict.fromkeys(("ArgMax", "ArgMin", "Shape"), dtypes.int64),
    **dict.fromkeys(("ConvInteger", "MatMulInteger"), dtypes.int32),
    "DequantizeLinear": dtypes.float32,
}


class Dialect(NamedTuple):
    """Which of several spellings a compiler gets."""

    opset: int
    qdq: bool
    keeps_nan: bool  # whether to spell out what ONNX leaves open about NaN


@dataclass(eq=False)
class Wire:
    """A value of the ONNX graph: an input, a constant, or a result of a node."""

    dtype: DType
    shape: Extents = ()  # known for an op's operands and for views, not between a rule's nodes
    node: "Operation | None" = None
    array: HostArray | None = None  # of a constant
    name: str = ""  # of an input or a weight
    has_shape: bool = True


@dataclass(eq=False)
class Operation:
    number: int  # which is higher than those of the nodes that it reads
    operator: str
    inputs: tuple[Wire | None, ...]
    attributes: Mapping[str, Any]
    outputs: list[Wire] = field(default_factory=list)


def is_weight(x: Wire) -> bool:
    return bool(x.name) and x.array is not None and x.array.nbytes > _INLINE_BYTES


def made_by(x: Wire, operator: str) -> Operation | None:
    """The node, if it is such an operator and the shape of its first input is known."""
    node = x.node
    first = node.inputs[0] if node and node.operator == operator else None
    return node if first and first.has_shape else None


def needed_for(results: Iterable[Wire]) -> tuple[list[Operation], list[Wire]]:
    """The nodes that these depend on, in order, and the inputs and constants."""
    nodes: set[Operation] = set()
    leaves: dict[Wire, None] = {}
    stack = list(results)
    while stack:
        x = stack.pop()
        if x.node is None:
            leaves[x] = None
        elif x.node not in nodes:
            nodes.add(x.node)
            stack += filter(None, x.node.inputs)
    return sorted(nodes, key=lambda node: node.number), list(leaves)


class Builder:
    """`o.Add(x, 1)` adds a node, unless there is an equal one, and returns its result.

    A number becomes a constant of the dtype of the other operands, and a tuple an int64 vector.
    """

    def __init__(self, dialect: Dialect, symbolic: Callable[[Extent], Wire]) -> None:
        self.dialect = dialect
        self.results: Sequence[Any] = ()  # the tensors that the current op is to produce
        self._symbolic = symbolic
        self._numbers = itertools.count()
        self._nodes: dict[Any, Operation] = {}
        self._constants: dict[Any, Wire] = {}

    def __getattr__(self, operator: str) -> Callable[..., Wire]:
        if not operator[0].isupper():
            raise AttributeError(operator)
        return functools.partial(self._single, operator)

    def _single(self, operator: str, *operands: Any, **attributes: Any) -> Wire:
        first = 1 if operator == "Where" else 2 if operator == "QuantizeLinear" else 0
        like = next(x.dtype for x in operands[first:] if isinstance(x, Wire))
        inputs = [self._operand(x, like) for x in operands]
        dtype = attributes["to"] if operator == "Cast" else _RESULTS.get(operator, like)
        return self.node(operator, inputs, [dtype], **attributes)[0]

    def _operand(self, x: Any, dtype: DType) -> Wire | None:
        if x is None or isinstance(x, Wire):
            return x
        return self.vector(x) if isinstance(x, tuple) else self.constant(x, dtype)

    def node(
        self,
        operator: str,
        inputs: Sequence[Wire | None],
        results: Sequence[Any],
        **attributes: Any,
    ) -> list[Wire]:
        """Any node, given the dtypes of its results. Another domain's is `DOMAIN.Operator`."""
        for x in attributes.values():
            if not all(map(is_static, x if isinstance(x, tuple) else (x,))):
                raise UnsupportedError(f"the attributes of {operator} cannot be symbolic")
        key = (operator, tuple(inputs), repr(attributes))
        if key not in self._nodes:
            node = Operation(next(self._numbers), operator, tuple(inputs), attributes)
            node.outputs += [Wire(np.dtype(dtype), node=node, has_shape=False) for dtype in results]
            self._nodes[key] = node
        return self._nodes[key].outputs

    def constant(self, value: Any, dtype: Any) -> Wire:
        with np.errstate(over="ignore"):
            array = np.array(value, dtype)
        key = (array.dtype, array.shape, array.tobytes())
        return self._constants.setdefault(key, Wire(array.dtype, array.shape, array=array))

    def vector(self, extents: Extents) -> Wire:
        """As an int64 vector, which the model computes if some are symbolic."""
        parts: list[Wire] = []
        for static, group in itertools.groupby(extents, is_static):
            run = list(group)
            parts += [self.constant(run, np.int64)] if static else map(self._symbolic, run)
        if len(parts) > 1:
            return self.Concat(*parts, axis=0)
        return parts[0] if parts else self.constant([], np.int64)

    def scalar(self, extent: Extent) -> Wire:
        if is_static(extent):
            return self.constant(extent, np.int64)
        return self.Squeeze(self._symbolic(extent), (0,))

    def iota(self, length: Extent) -> Wire:
        return shaped(self.Range(0, self.scalar(length), 1), (length,))

    def cast(self, x: Wire, dtype: Any) -> Wire:
        if x.dtype == dtype:
            return x
        result = self.Cast(x, to=np.dtype(dtype))
        return shaped(result, x.shape) if x.has_shape else result

    def opaque(self, value: Any, like: Wire) -> Wire:
        """A value that a compiler does not take for a constant, since it seems to read `like`."""
        return self.Where(self.Less(like, like), like, value)

    def reshape(self, x: Wire, shape: Extents) -> Wire:
        """Like the methods below, it needs the operand's shape and gives the result's."""
        if (earlier := made_by(x, "Reshape")) and (source := earlier.inputs[0]):
            x = source
        if same(x.shape, shape):
            return x
        if x.array is not None and not is_weight(x) and all(map(is_static, shape)):
            return self.constant(x.array.reshape(shape), x.dtype)
        lone = sum(not is_static(n) for n in shape) == 1
        target = tuple(-1 if lone and not is_static(n) else n for n in shape)
        return shaped(self.Reshape(x, target), shape)

    def expand(self, x: Wire, shape: Extents) -> Wire:
        if same(x.shape, shape):
            return x
        wide = self.cast(x, dtypes.float32) if x.dtype == dtypes.bfloat16 else x  # for runtimes
        return self.cast(shaped(self.Expand(wide, tuple(shape)), shape), x.dtype)

    def transpose(self, x: Wire, order: Sequence[int]) -> Wire:
        if (earlier := made_by(x, "Transpose")) and (source := earlier.inputs[0]):
            x, order = source, [earlier.attributes["perm"][axis] for axis in order]
        shape = tuple(x.shape[axis] for axis in order)
        moved = [axis for axis in order if not same(x.shape[axis], 1)]
        if moved == sorted(moved):
            return self.reshape(x, shape)
        return shaped(self.Transpose(x, perm=tuple(order)), shape)


def shaped(x: Wire, shape: Extents) -> Wire:
    x.shape, x.has_shape = tuple(shape), True
    return x
