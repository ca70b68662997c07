"""Finds the nodes that the importer refuses, or that a device would hand to the host.

The graph is traced with symbolic extents and optimised, as a run would do it, and the device is
asked about each op that is left. So a node that a fusion absorbs needs no kernel of its own. No
weight is uploaded, and nothing runs.
"""

import functools
import os
from collections import ChainMap
from collections.abc import Collection, Iterable, Mapping, MutableMapping
from typing import Any, TypeVar

from onnx import GraphProto, NodeProto, TensorProto, TypeProto, ValueInfoProto

from device_sdk.host import (
    Array,
    CaptureError,
    Device,
    DeviceError,
    DType,
    DTypeError,
    Error,
    HostArray,
    InvalidArgumentError,
    Layout,
    OutOfRangeError,
    Shape,
    UnsupportedError,
    interception,
    transfer,
)
from device_sdk.host.symbolic import Symbols
from framework_core.bridges.onnxruntime.graphs import Graph, Node
from framework_core.bridges.onnxruntime.tensors import stored_layout
from framework_core.core.tensor import Tensor
from framework_core.graph import ir, passes
from framework_core.graph.data import Data
from framework_core.graph.passes.rewriting import Router
from framework_core.graph.tracing import Tracer
from framework_core.onnx import context, library, reader
from framework_core.onnx.graph import Graph as Loaded
from framework_core.onnx.loader import Loader
from framework_core.onnx.packed import BITS, PackedTensor
from framework_core.onnx.specs import spec_of

A = TypeVar("A", bound=Array)
#: The examples for an open first axis, and for any other.
BATCH, LENGTH = 2, 32
#: Leaving a node can undo a fusion, or uncover its twin that had been merged with it.
_ROUNDS = 4
_UNKNOWN = object()


def example_shape(
    declared: Iterable[int | str | None], named: dict[str, int], symbols: Symbols | None = None
) -> Shape:
    """`named` has the extents of some names, and gets those of the others."""

    def extent(axis: int, name: str | None) -> int:
        if name in named:
            return named[name]
        n = LENGTH if axis else BATCH
        n = symbols.new("n", n) if symbols else n
        return named.setdefault(name, n) if name else n

    return tuple(n if isinstance(n, int) else extent(axis, n) for axis, n in enumerate(declared))


class _LazyUploader(transfer.Uploader):
    """Gives constants of the trace, whose elements are read only if a pass asks for them."""

    def __init__(self, device: Device, tracer: Tracer) -> None:
        self._graph, self._tracer = tracer.on(device), tracer

    def array(self, kind: type[A], dtype: DType, shape: Shape, pieces: Iterable[HostArray]) -> A:
        device, layout = self._graph.device, Layout(dtype, shape)
        read = functools.cache(reader.Contents(dtype, shape, pieces).array)
        data = Data.derived(device, layout, os.urandom(16).hex(), [], read)
        fake = kind._allocate(device, layout)
        self._tracer.write(fake, self._graph.constant(data))
        return fake


class _Trace:
    """One pass over a graph. What it cannot trace is replaced by inputs of the declared types."""

    def __init__(self, device: Device, graph: Graph) -> None:
        self._device, self._graph, self._symbols = device, graph, Symbols()
        self._tracer = Tracer(self._symbols)
        self._ir = self._tracer.on(device)
        self._uploader = _LazyUploader(device, self._tracer)
        self._named: dict[str, int] = {}

    def obstacles(self, skipped: Collection[int]) -> tuple[dict[int, str], ir.Graph]:
        """Why the importer refuses some nodes, by position; and the ops of the others."""
        graph, found, values = self._graph, dict[int, str](), dict[str, Any]()
        with interception.tracing(self._tracer), context.setting(context.tracing, True):
            for position, node in enumerate(graph.nodes):
                start = len(self._ir.operations)
                try:
                    if position not in skipped:
                        self._outer_node(node, values)
                except DeviceError:
                    raise
                except Error as error:
                    found[position] = str(error)
                for op in self._ir.operations[start:]:
                    op.location = str(position)
                if not values.keys() >= set(node.writes):
                    self._keep(values.get(name) for name in node.reads)
            self._keep(values.get(name) for name in graph.outputs)
        return found, self._ir

    def _keep(self, values: Iterable[Any]) -> None:
        for x in values:
            if isinstance(x, list | PackedTensor):
                self._keep(x if isinstance(x, list) else [x.data])
            elif isinstance(x, Tensor):
                self._ir.outputs.append(self._tracer.read(x))

    def _outer_node(self, node: Node, values: dict[str, Any]) -> None:
        graph = self._graph
        library.Library().check_supported([node.proto], graph.opsets)
        inputs = [name for name in node.reads if name not in graph.constants]
        loaded = self._load(graph.proto([node], inputs, node.writes))
        self._node(node.proto, loaded, inputs, values, graph.types, graph.constants)

    def _load(self, proto: GraphProto) -> Loaded:
        loader = Loader(library.Library(), self._device, self._graph.weights, False, self._uploader)
        return loader.model(proto, self._graph.opsets)

    def _example(self, declared: TypeProto | None) -> Any:
        if declared is None or not declared.tensor_type.elem_type:
            return _UNKNOWN
        dtype, shape = spec_of(ValueInfoProto(type=declared), "value")
        symbols = None if dtype in BITS else self._symbols
        extents = example_shape((None, None) if shape is None else shape, self._named, symbols)
        fake = self._tracer.allocate(Tensor, self._device, stored_layout(dtype, extents), object())
        return PackedTensor(fake, dtype, extents) if dtype in BITS else fake

    def _node(
        self,
        proto: NodeProto,
        loaded: Loaded,
        inputs: list[str],
        values: MutableMapping[str, Any],
        types: Mapping[str, TypeProto],
        constants: Mapping[str, TensorProto],
    ) -> None:
        for name in inputs:
            if name not in values:
                values[name] = self._example(types.get(name))
        if bodies := [a.g for a in proto.attribute if a.HasField("g")]:
            for body in bodies:
                self._body(body, values, types, constants)
        elif all(values[name] is not _UNKNOWN for name in inputs):
            try:
                results = loaded({}, *(values[name] for name in inputs))
            except CaptureError:  # it needs the values of a tensor
                return
            except (UnsupportedError, DTypeError, DeviceError):
                raise
            except Error:  # the fault may be the example's
                if all(_is_fixed(types.get(name)) for name in inputs):
                    raise
                return
            values.update(zip(filter(None, proto.output), results, strict=True))

    def _body(
        self,
        body: GraphProto,
        outer: Mapping[str, Any],
        types: Mapping[str, TypeProto],
        constants: Mapping[str, TensorProto],
    ) -> None:
        """Once, whatever the condition or the number of iterations."""
        values = ChainMap({x.name: self._example(x.type) for x in body.input}, dict(outer))
        types = {**types, **{x.name: x.type for x in body.value_info}}
        constants = {**constants, **{x.name: x for x in body.initializer}}
        for proto in body.node:
            reads = [*dict.fromkeys(filter(None, proto.input))]
            inputs = [name for name in reads if name not in constants]
            if any(a.HasField("g") for a in proto.attribute):
                loaded = Loaded((), (), (), {}, optimize=False)
            else:
                single = GraphProto(
                    node=[proto],
                    input=[ValueInfoProto(name=name) for name in inputs],
                    output=[ValueInfoProto(name=name) for name in proto.output if name],
                    initializer=[constants[name] for name in reads if name in constants],
                )
                loaded = self._load(single)
            self._node(proto, loaded, inputs, values, types, constants)
            if not values.keys() >= set(filter(None, proto.output)):
                self._keep(values.get(name) for name in reads)
        self._keep(values.get(x.name) for x in body.output)


def _is_fixed(declared: TypeProto | None) -> bool:
    if declared is None or not declared.tensor_type.HasField("shape"):
        return False
    return all(axis.HasField("dim_value") for axis in declared.tensor_type.shape.dim)


def _missing(graph: ir.Graph, router: Router) -> dict[int, str]:
    try:
        passes.optimize(graph)
    except (InvalidArgumentError, OutOfRangeError):  # of constants, on a path that may never run
        return {}
    calls: dict[int, dict[str, None]] = {}
    for op in graph:
        if op.definition and router.route(op) == "host":
            kinds = ", ".join(dict.fromkeys(x.layout.dtype.name for x in op.values or op.results))
            calls.setdefault(int(op.location), {})[f"{op.definition.name}({kinds})"] = None
    return {position: f"it needs {', '.join(needed)}" for position, needed in calls.items()}


def obstacles(device: Device, graph: Graph, skipped: Collection[int]) -> dict[int, str]:
    """For each further node that cannot run on the device, by position, the reason."""
    found, router = dict[int, str](), Router(device)
    for _ in range(_ROUNDS):
        refused, traced = _Trace(device, graph).obstacles({*skipped, *found})
        missing = _missing(traced, router)
        found |= missing | refused
        if not missing:
            break
    return found
