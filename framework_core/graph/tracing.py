"""The tracer. It stands in for the device, and writes down as a graph what it is asked to do.

Tensors that are made meanwhile are fakes: they have a layout and an identity, but no memory.
Each allocation has a current value in the graph. A view reads from that, and a write replaces it.
"""

import sys
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np

from device_sdk.host import Array, CaptureError, Device, Layout, Stream, views
from device_sdk.host.interception import check_outs, location, tracing
from device_sdk.host.symbolic import Symbols, SymFloat, SymInt, same, symbols_of
from framework_core.core.per_call import Number, Numbers
from framework_core.core.tensor import Tensor
from framework_core.core.variable import Leaf, Scaling
from framework_core.graph.data import Data
from framework_core.graph.dialects import COLLECTIVE
from framework_core.graph.guards import Slot
from framework_core.graph.ir import Graph, Operand, Value


@dataclass(eq=False, slots=True)
class Buffer:
    """One allocation. `whole` spans it, and keeps its identity from being used again."""

    whole: Array
    source: Any = None  # what each run reads it from: see `Tracer.bind`
    value: Value | None = None  # None until it is first used
    input: Value | None = None
    real: Array | None = None  # what a bound fake stands for in the call at hand
    is_merged: bool = False  # it is now read and written as part of the allocation of `real`

    @property
    def is_written(self) -> bool:
        return self.input is not None and self.value is not self.input


class Part(NamedTuple):
    """The source of this rank's part of the sharded tensor that comes from `source`."""

    source: Any


class Origin(NamedTuple):
    """Where in a trace the storage of a sharded tensor was made.

    A sharded tensor takes part in a graph through its plain part: see `ShardedTensor._apart`.
    """

    trace: object
    phase: int  # the function's own is 0, and each backward graph has another
    source: Any = None  # if it stands in for a tensor that each run is given
    offset: int = 0  # of that tensor


def _whole(x: Array) -> Array:
    """A dense array over all of a real tensor's allocation; its base, where that is one."""
    base = x if x._base is None else x._base
    if base._layout.contiguous and not base._layout.is_symbolic and base._layout.high == x._bytes:
        return base._alias()
    dtype = x.dtype if x._bytes % x.dtype.itemsize == 0 else np.dtype(np.uint8)
    return x._view(Layout(dtype, (x._bytes // dtype.itemsize,)), -x._offset)._alias()


class Tracer:
    def __init__(self, symbols: Symbols | None = None) -> None:
        self._symbols = symbols
        self._graph: Graph | None = None
        self.buffers: dict[int, Buffer] = {}
        #: For each of the graph's inputs, its buffer's source, or the position of a number.
        self.sources: list[Any] = []
        self.numbers = Numbers()
        self._bound: dict[int, list[Buffer]] = {}  # by the allocation that they stand for
        self.merged: dict[int, list[Buffer]] = {}  # likewise
        self.made: list[weakref.ref[Tensor]] = []
        self._number_inputs: dict[int, Value] = {}
        #: The gradients that were read or set, as they now are; and those read, as they were.
        self.gradients: dict[Leaf, Tensor | None] = {}
        self.given_gradients: dict[Leaf, Tensor | None] = {}
        #: The same for whether a loss scaler has unscaled them.
        self.scalings: dict[Leaf, Scaling] = {}
        self.given_scalings: dict[Leaf, Scaling] = {}
        self.new_leaves: set[Leaf] = set()
        #: Streams that the function has switched to. Its graph runs on the caller's, after them.
        self.other_streams: set[Stream] = set()
        self.waits = False  # whether the graph must have finished when the call returns
        self.refusal = ""  # of the first attempt to read values
        self.oldest_node = sys.maxsize  # the time of the oldest node that backward went through
        self.origin = Origin(object(), 0)  # of the sharded tensors that are made now
        self.sharded: list[weakref.ref[Tensor]] = []  # those that were made, and their views
        self.communicates = False  # whether it has met a collective or a sharded tensor
        #: What waits for each collective that was started, and has not been waited for.
        self.pending: dict[object, Callable[[], None]] = {}
        #: What the trace relies on besides the state that the function names.
        self.assumptions: dict[int, Slot] = {}

    @property
    def graph(self) -> Graph | None:
        """None until something has happened on a device."""
        return self._graph

    def on(self, device: Device) -> Graph:
        if self._graph is None:
            self._graph = Graph(device, self._symbols)
        elif device is not self._graph.device:
            raise CaptureError(
                f"{location()}: a captured function runs on one device, but this one uses "
                f"{self._graph.device} and {device}"
            )
        return self._graph

    # Tensors and their values.

    def bind(self, like: Tensor, source: Any, layout: Layout | None = None) -> Tensor:
        """A fake for a tensor that each run is given. The tracer does not look into `source`.

        `layout` is the tensor's own, with symbols for what varies.
        """
        if like._is_sharded:
            return self._bind_sharded(like, source)
        fake = self.allocate(Tensor, like.device, layout or like._layout.example, source)
        if like._constant:
            fake._freeze()
        if like._block and not like._is_fake:
            buffer = self.buffers[fake._block]
            buffer.real = like._alias()
            self._bound.setdefault(like._block, []).append(buffer)
            self._merge(like._block)
        assert isinstance(fake, Tensor)
        return fake

    def _bind_sharded(self, like: Any, source: Any) -> Tensor:
        part, form = like._apart()
        whole = form.around(self.bind(part, Part(source)))
        whole._storage.origin = Origin(self.origin.trace, -1, source, like._offset)
        fake: Tensor = whole._view(like._layout, like._offset)._alias()
        if like._constant:
            fake._freeze()
        return fake

    def owns(self, x: Any) -> bool:
        """Whether a tensor's values exist only in this trace."""
        if not x._is_sharded:
            return bool(x._is_fake)
        origin = x._storage.origin
        return origin is not None and origin.trace is self.origin.trace

    def source_of(self, x: Any) -> tuple[Any, int]:
        """From where each run reads a fake's allocation, if it does; and its offset from that."""
        if x._is_sharded:
            origin = x._storage.origin
            return origin.source, x._offset - origin.offset
        buffer = self.buffer(x)
        return buffer.source, x._offset - buffer.whole._offset

    def allocate(
        self, kind: type[Array], device: Device, layout: Layout, source: Any = None
    ) -> Array:
        fake = kind._fake(device, layout)
        if fake._block:
            self.buffers[fake._block] = Buffer(fake._alias(), source)
        if isinstance(fake, Tensor):
            self.made.append(weakref.ref(fake))
        return fake

    def buffer(self, x: Array) -> Buffer:
        found = self.buffers.get(x._block)
        if found is None:
            if x._is_fake:
                raise CaptureError(
                    f"{location()}: this tensor has no values: it belongs to another trace"
                )
            whole = _whole(x)
            found = self.buffers[x._block] = Buffer(whole, whole, real=whole)
            self._merge(x._block)
        return found

    def _merge(self, block: int, target: Buffer | None = None) -> None:
        """Tensors that overlap are separate inputs until one is written to, as `target` will be.

        From then on all of them are views of their allocation, so each sees the others' writes.
        """
        if not (bound := self._bound.get(block)):
            return
        members: list[Any] = [*bound, *([self.buffers[block]] if block in self.buffers else ())]
        written = (x for x in members if x is target or x.is_written)
        if not any(x is not y and x.real._relation(y.real) for x in written for y in members):
            return
        self.merged.setdefault(block, []).extend(self._bound.pop(block))
        for buffer in bound:
            assert buffer.real is not None
            value, buffer.value, buffer.is_merged = buffer.value, buffer.input, True
            if value is not None and value is not buffer.input:
                self.write(buffer.real, value)

    def _resolved(self, x: Array) -> tuple[Array, Buffer]:
        buffer = self.buffer(x)
        if (layout := x._layout).is_symbolic:  # guards may have settled some of its symbols since
            x = x._view(Layout(layout.dtype, layout.shape, layout.strides))
        if not buffer.is_merged:
            return x, buffer
        assert buffer.real is not None
        x = buffer.real._view(x._layout, x._offset - buffer.whole._offset)
        return x, self.buffer(x)

    def contents(self, buffer: Buffer) -> Value:
        if buffer.value is None:
            graph, whole = self.on(buffer.whole.device), buffer.whole
            if buffer.source is None:
                buffer.value = graph.call("graph.empty", layout=whole._layout)
            elif buffer.source is whole and whole._constant:
                buffer.value = graph.constant(Data.of_array(whole))
            else:
                buffer.value = buffer.input = self.input(graph, whole._layout, buffer.source)
        return buffer.value

    def input(self, graph: Graph, kind: Layout | type, source: Any) -> Value:
        self.sources.append(source)
        return graph.input(kind)

    def read(self, x: Array) -> Value:
        graph = self.on(x.device)
        if not x._block:
            return graph.call("graph.empty", layout=x._layout)
        x, buffer = self._resolved(x)
        return graph.view(self.contents(buffer), x._layout, x._offset - buffer.whole._offset)

    def write(self, x: Array, value: Value) -> None:
        if not x._block:
            return
        graph, given = self.on(x.device), self.buffer(x)
        if given.real is not None:
            self._merge(given.real._block, given)
        x, buffer = self._resolved(x)
        for other in (buffer, *self.merged.get(x._block, ())):
            if other is not given:  # autograd must see the write under each name
                other.whole._note_write()
        whole = buffer.whole._layout
        if buffer.source is not None:
            self.contents(buffer)  # which makes the input that it is stored to
        if whole.contiguous and x._layout.contiguous and same(x._layout.high, whole.high):
            buffer.value = graph.view(value, whole)
        else:
            where = {"layout": x._layout, "offset": x._offset - buffer.whole._offset}
            buffer.value = graph.call("graph.update", self.contents(buffer), value, **where)

    def _operand(self, graph: Graph, x: Any) -> Operand:
        if isinstance(x, Array):
            return self.read(x)
        if type(x) in (SymInt, SymFloat):
            return graph.number(x)
        if type(x) is not Number:
            return x  # type: ignore[no-any-return]
        if x.trace.is_over:
            return x.value
        position = self.numbers.position(x)
        if position not in self._number_inputs:
            self._number_inputs[position] = self.input(graph, x.kind, position)
        return self._number_inputs[position]

    # What the native host calls.

    def call(
        self,
        name: str,
        device: Device,
        operands: Sequence[Any],
        outs: Sequence[Array],
        keywords: dict[str, Any],
        kind: type[Array],
    ) -> Any:
        graph = self.on(device)
        graph.location = location()
        keywords.pop("out", None)
        keywords.pop("device", None)
        op = graph.add(name, *[self._operand(graph, x) for x in operands], **keywords)
        if outs:
            assert op.definition is not None
            assert op.signature is not None
            check_outs(op.definition, op.signature, outs)
        results = outs or [self.allocate(kind, device, x.layout) for x in op.results]
        for result, value in zip(results, op.results, strict=True):
            self.write(result, value)
        return None if outs else results[0] if len(results) == 1 else tuple(results)

    def upload(self, x: Array, source: Any) -> None:
        x = _pinned(x)
        span = x if x._layout.contiguous else _span(x)
        if span.size:
            graph = self.on(x.device)
            graph.location = location()
            values = np.frombuffer(source, np.uint8).view(span.dtype).reshape(span.shape)
            self.write(span, graph.constant(Data.of_host(x.device, values)))

    def download(self, x: Array, target: Any) -> None:
        """Only what is known already can be read."""
        if not x._block:
            return
        x = _pinned(x)
        if x._constant and not x._is_fake:
            with tracing(None):
                return x._download(target)
        value = self._resolved(x)[1].value
        data = self.read(_span(x)).data if value is not None else None
        if data is None:
            self.refuse_read(x)
        with tracing(None):
            np.frombuffer(target, np.uint8)[:] = data.host().view(np.uint8)

    def refuse_read(self, x: Array) -> NoReturn:
        message = (
            f"{location()}: the values of {views.describe(x._layout)} are not known while a "
            "function is captured, so it cannot branch on them, take a shape from them or move "
            "them off the device. Use `where`, or do this outside to_static."
        )
        self.refusal = self.refusal or message
        raise CaptureError(message)

    # What Python's side of a step calls.

    def communicate(
        self,
        name: str,
        device: Device,
        call: Callable[..., None],
        sources: Sequence[Array | Value],
        targets: Sequence[Array] | None = None,
    ) -> Sequence[Value]:
        """Adds a collective, whose results go to `targets`. Without those it works in place.

        `call` must be hashable, and its `repr` must tell it from any other.
        """
        graph, self.communicates = self.on(device), True
        graph.location = location()
        operands = [x if isinstance(x, Value) else self.read(x) for x in sources]
        shapes = tuple(Layout(x.dtype, x.shape) for x in targets or ())
        layouts = {} if targets is None else {"layouts": shapes}
        results = graph.add(COLLECTIVE + name, *operands, call=call, **layouts).results
        for x, value in zip(targets or (), results, strict=False):
            self.deliver(x, value)
        return results

    def deliver(self, x: Array, value: Value) -> None:
        """A write that no op has counted."""
        x._note_write()
        self.write(x, value)

    def wait_for_all(self) -> None:
        """No collective outlasts its graph."""
        while self.pending:
            self.pending.pop(next(iter(self.pending)))()

    def assume(self, holder: object, name: str, label: str) -> None:
        """The trace holds only while this attribute keeps its value."""
        self.assumptions[id(holder)] = Slot(getattr, holder, name, getattr(holder, name), label)

    def pinned(self, x: Any) -> Any:
        """An array, a layout, an extent or a tuple of them, for code that knows no symbols."""
        if self._symbols is None:
            return x
        if isinstance(x, Array):
            return _pinned(x) if symbols_of(x._layout, x._offset) else x
        if type(x) is Layout:
            return Layout(x.dtype, self.pinned(x.shape), self.pinned(x.strides))
        if type(x) is tuple:
            return tuple(map(self.pinned, x))
        return int(x) if type(x) is SymInt else x

    def switch_to(self, stream: Stream) -> None:
        self.other_streams.add(stream)
        self.waits = True

    def scaling(self, leaf: Leaf) -> Scaling:
        if leaf not in self.scalings:
            self.scalings[leaf] = self.given_scalings[leaf] = leaf.stored_scaling
        return self.scalings[leaf]

    def gradient(self, leaf: Leaf) -> Tensor | None:
        if leaf not in self.gradients:
            given = self.given_gradients[leaf] = leaf.stored
            self.gradients[leaf] = None if given is None else self.bind(given, leaf)
        return self.gradients[leaf]


def _pinned(x: Array) -> Array:
    """Bytes on the host have no symbols."""
    shape, strides = (tuple(map(int, part)) for part in (x.shape, x._layout.strides))
    return x._view(Layout(x.dtype, shape, strides), int(x._offset) - x._offset)


def _span(x: Array) -> Array:
    return x._view(views.span(x._layout), x._layout.low)
