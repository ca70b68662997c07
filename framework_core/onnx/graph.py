"""A graph of nodes over numbered values, and the two ways to run it.

Optimised, it runs as segments. A segment is a traced function that starts at some node and goes
on until one needs the value of a tensor. Either that value is then read, and the next segment is
specialised on it, or that node runs outside any trace. Unoptimised, every node runs by itself.

The axes that a model leaves open are symbolic from the first trace. Any other extent or integer
that reaches a segment becomes symbolic once it has changed.
"""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from device_sdk.host import (
    CaptureError,
    DType,
    Error,
    InvalidArgumentError,
    OutOfMemoryError,
    dtypes,
)
from framework_core.core.tensor import Tensor, op
from framework_core.graph import Static, located, pytree
from framework_core.graph.dynamic import Dynamic, Names
from framework_core.lowering.checks import require
from framework_core.onnx import extents
from framework_core.onnx.context import (
    HOST_LIMIT,
    Context,
    Operator,
    Value,
    fits_on_host,
    node_by_node,
    setting,
    tracing,
)
from framework_core.onnx.packed import PackedTensor

#: The number that stands for an optional input that is left out.
ABSENT = 0
#: How many compilations each segment keeps.
SEGMENT_CACHE = 32

Values = dict[int, Any]
#: What Python and NumPy raise when a node's inputs or attributes make no sense.
_INVALID_NODE_ERRORS = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError)

#: While it is set, it receives the IR of every segment that runs, by identity.
collected: ContextVar[dict[int, object] | None] = ContextVar("collected", default=None)


class TensorSpec(NamedTuple):
    """A model's input. An extent is a number, the name of a dynamic one, or None if unknown."""

    dtype: DType
    shape: tuple[int | str | None, ...] | None

    def __str__(self) -> str:
        shown = ("?" if n is None else str(n) for n in self.shape or ())
        return f"{self.dtype}[{'...' if self.shape is None else ','.join(shown)}]"


def fits(spec: TensorSpec, shape: Sequence[int], start: int = 0) -> bool:
    """Whether the ranks agree, and so do the fixed extents from the axis `start` on."""
    if spec.shape is None:
        return True
    pairs = zip(spec.shape[start:], shape[start:], strict=False)
    return len(spec.shape) == len(shape) and all(n == m for n, m in pairs if isinstance(n, int))


@contextlib.contextmanager
def labelled(label: str) -> Iterator[None]:
    """Errors name the node."""
    try:
        yield
    except Error as error:
        error.args = (f"{label}: {error}",)
        raise
    except MemoryError as error:
        raise OutOfMemoryError(f"{label}: the host is out of memory: {error}") from None
    except _INVALID_NODE_ERRORS as error:
        raise InvalidArgumentError(f"{label} is not valid: {error}") from error


@dataclass
class Node:
    label: str
    operator: Operator
    ctx: Context
    inputs: Sequence[int]
    outputs: Sequence[int]
    last_uses: list[int] = field(default_factory=list)

    @functools.cached_property
    def captures(self) -> list[int]:
        """What its subgraphs read from outside themselves."""
        graphs = (a for a in self.ctx.attributes.values() if isinstance(a, Graph))
        return sorted({slot for graph in graphs for slot in graph.captures})


@dataclass(eq=False, repr=False)
class Graph:
    """Constants are looked up, never passed, so that a trace sees them as constants."""

    nodes: Sequence[Node]
    inputs: Sequence[int]
    outputs: Sequence[int]
    constants: Mapping[int, Value]
    optimize: bool
    declared: Sequence[TensorSpec | None] = ()  # the types that the model states for its outputs
    names: Mapping[int, Names] = field(default_factory=dict)  # of the open axes of its inputs

    def __post_init__(self) -> None:
        nodes, inputs, outputs = self.nodes, self.inputs, self.outputs
        self._segments: dict[int, Static[[Any], tuple[int, Any]]] = {}
        last = {slot: n for n in nodes for slot in (*n.inputs, *n.captures, *n.outputs)}
        for slot in last.keys() - set(outputs):
            last[slot].last_uses.append(slot)
        own = {ABSENT, *inputs, *(slot for node in nodes for slot in node.outputs)}
        self.captures = sorted({*last, *outputs} - own)

    @property
    def trace_count(self) -> int:
        return sum(segment.trace_count for segment in list(self._segments.values()))

    def __call__(self, outer: Mapping[int, Value], *inputs: Value) -> list[Value]:
        """As a subgraph, with the values of the graphs around it."""
        count = len(self.inputs)
        required = sum(slot not in self.constants for slot in self.inputs)
        require(
            required <= len(inputs) <= count, f"its graph has {count} inputs, not {len(inputs)}"
        )
        values = {slot: outer[slot] for slot in self.captures if slot in outer}
        return self.run(values | dict(zip(self.inputs, inputs, strict=False)))

    def run(self, values: Values) -> list[Value]:
        if self.optimize and not (tracing.get() or node_by_node.get()):
            position = 0
            while position < len(self.nodes):
                position, values = self._segment(position, values)
                if position < len(self.nodes):
                    position += self._unblock(self.nodes[position], values)
        else:
            for node in self.nodes:
                step(node, self.constants, values)
        return [values[slot] if slot in values else self.constants[slot] for slot in self.outputs]

    def _segment(self, start: int, values: Values) -> tuple[int, Values]:
        """Each has a cache of its own, so that a model may have any number of them."""
        if (segment := self._segments.get(start)) is None:
            trace = functools.partial(_trace, self.nodes, self.constants, start)
            dynamic = Dynamic(functools.partial(_marks, self.names), automatic=True)
            segment = Static(trace, cache_size=SEGMENT_CACHE, guarded=False, dynamic=dynamic)
            segment = self._segments.setdefault(start, segment)
        given = _as_lists(values)
        position, results = segment(given)
        if (seen := collected.get()) is not None:
            with contextlib.suppress(InvalidArgumentError):  # it does nothing on the device
                graph = segment.graph(given)
                seen[id(graph)] = graph
        return position, _as_arrays(results)

    def _unblock(self, node: Node, values: Values) -> bool:
        """Deals with a node that ended a segment. Returns whether it has run."""
        known = (node.inputs[i] for i in node.operator.known if i < len(node.inputs))
        wanted = {slot: x for slot in known if isinstance(x := values.get(slot), Tensor)}
        if wanted and all(x.size <= HOST_LIMIT for x in wanted.values()):
            with labelled(node.label):
                values.update((slot, x.numpy()) for slot, x in wanted.items())
            return False
        step(node, self.constants, values)
        # These depend on data, so neither a value nor an alignment may specialise the next segment.
        for slot in values.keys() & node.outputs:
            x = node.ctx.uploaded(values[slot])
            values[slot] = op.copy(x) if isinstance(x, Tensor) and x._offset else x
        return True


def step(node: Node, constants: Mapping[int, Value], values: Values) -> None:
    """Runs one node, and drops what no other reads. If it fails, `values` is as it was."""
    ctx = node.ctx
    if node.captures:
        ctx = replace(ctx, outer={slot: values[slot] for slot in node.captures if slot in values})
    inputs = [values[slot] if slot in values else constants.get(slot) for slot in node.inputs]
    with labelled(node.label), located(node.label):
        results: Any = node.operator(ctx, inputs)
        require(len(results) >= len(node.outputs), "it has too many outputs")
        for slot, x in zip(node.outputs, results, strict=False):
            if isinstance(x, Tensor | PackedTensor | list | None):
                values[slot] = x
            else:
                array = np.asarray(x)
                values[slot] = array if fits_on_host(array.size) else ctx.tensor(array)
    for slot in node.last_uses:
        values.pop(slot, None)


class _Integers(NamedTuple):
    """A host value on its way into or out of a segment, which then sees each item as an int."""

    items: list[int]
    shape: str  # as text, which no trace takes for an extent
    dtype: str


def _as_lists(values: Values) -> dict[int, Any]:
    def listed(x: Any) -> Any:
        if type(x) is not np.ndarray or (dtype := extents.dtype_of(x)) not in dtypes.SIGNED:
            return x
        return _Integers(x.ravel().tolist(), " ".join(map(str, x.shape)), dtype.name)

    return {slot: x if type(x) is Tensor else listed(x) for slot, x in values.items()}


def _as_arrays(values: Mapping[int, Any]) -> Values:
    return {
        slot: extents.integers(x.items, [*map(int, x.shape.split())], np.dtype(x.dtype))
        if type(x) is _Integers
        else x
        for slot, x in values.items()
    }


def _marks(names: Mapping[int, Names], arguments: Any, keywords: Any) -> list[Names]:
    marks: list[Names] = []
    for slot, x in arguments[0].items():
        leaves: list[Any] = []
        pytree.flatten(x, leaves)
        own = x.items[0] if type(x) is _Integers and not x.shape else x  # a number is its own axis
        marks += [names.get(slot, {}) if leaf is own else {} for leaf in leaves]
    return marks


def _trace(
    nodes: Sequence[Node], constants: Mapping[int, Value], start: int, given: Mapping[int, Any]
) -> tuple[int, dict[int, Any]]:
    """Runs nodes as far as it can. Returns where it stopped, and the values that are live there."""
    values = _as_arrays(given)
    with setting(tracing, True):
        for position in range(start, len(nodes)):
            try:
                step(nodes[position], constants, values)
            except CaptureError:
                return position, _as_lists(values)
    return len(nodes), _as_lists(values)
