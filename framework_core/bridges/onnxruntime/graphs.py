"""Turns the graph that ONNX Runtime lets us walk into protos for the importer."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, GraphProto, NodeProto, TensorProto, TypeProto, ValueInfoProto

from device_sdk.host import HostArray, UnsupportedError, dtypes
from framework_core.bridges.onnxruntime import tensors
from framework_core.bridges.onnxruntime.api import Api, OrtError, ffi, lib, text
from framework_core.onnx import reader
from framework_core.onnx.packed import BITS, byte_count

_PIECE = 2**20  # bytes


def placeholder(name: str, element_type: int, shape: Sequence[int], number: int) -> TensorProto:
    """A tensor without its elements. They are the `number`th of some source's."""
    tensor = TensorProto(name=name, data_type=element_type, dims=shape)
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=str(number))
    return tensor


class Weights(reader.Source):
    """Reads placeholders from memory that is not ours, piece by piece."""

    def __init__(self) -> None:
        super().__init__()
        self.stored: list[HostArray] = []  # the bytes of each

    def contents(self, tensor: TensorProto | onnx.SparseTensorProto) -> reader.Contents:
        if not isinstance(tensor, TensorProto) or not tensor.external_data:
            return super().contents(tensor)
        dtype = reader.dtype_of(tensor.data_type, f"the tensor {tensor.name!r}")
        data = self.stored[int(tensor.external_data[0].value)]

        def pieces() -> Iterator[HostArray]:
            for start in range(0, data.size, _PIECE):
                piece = data[start : start + _PIECE]
                if dtype == dtypes.bool_:
                    yield piece != 0
                else:
                    yield piece if dtype in BITS else piece.view(dtype)

        return reader.Contents(dtype, tuple(tensor.dims), pieces())


@dataclass
class Node:
    handle: Any
    proto: NodeProto
    reads: list[str]  # its inputs, and what its subgraphs read from outside
    is_taken: bool  # by a provider that came earlier, or by an earlier pass of this one
    obstacle: str = ""  # why the proto is not complete

    @property
    def writes(self) -> list[str]:
        return [name for name in self.proto.output if name]

    @property
    def label(self) -> str:
        return f"{self.proto.op_type} node {self.proto.name or self.proto.output[0]!r}"


class Graph:
    """Some nodes of ONNX Runtime, in topological order. It is valid as long as they are."""

    def __init__(self, api: Api, graph: Any, nodes: Iterable[Any] | None = None) -> None:
        """Other `nodes` than the graph's own take only their opsets from it."""
        self._api, self.weights = api, Weights()
        self.opsets = self._opsets(graph)
        self._scopes: list[dict[str, Any]] = [{}]  # the handles of the values, by name
        self.outputs = [] if nodes else self.names(api.items("Graph_GetOutputs", graph))
        self.nodes = [self._outer_node(x) for x in nodes or api.items("Graph_GetNodes", graph)]
        (values,) = self._scopes
        #: A value that is no tensor has an empty type.
        self.types = {name: self._type(value) for name, value in values.items()}
        self.constants = {
            name: self._initializer(value)
            for name, value in values.items()
            if api.get("ValueInfo_IsConstantInitializer", value)
        }

    def proto(
        self, nodes: Sequence[Node], inputs: Iterable[str], outputs: Iterable[str]
    ) -> GraphProto:
        """With the constants that these nodes read."""
        read = dict.fromkeys(name for node in nodes for name in node.reads)
        return GraphProto(
            node=[node.proto for node in nodes],
            input=[ValueInfoProto(name=name, type=self.types[name]) for name in inputs],
            output=[ValueInfoProto(name=name, type=self.types[name]) for name in outputs],
            initializer=[self.constants[name] for name in read if name in self.constants],
        )

    def names(self, values: Iterable[Any]) -> list[str]:
        """An optional one that is left out has an empty name."""
        names = []
        for value in values:
            names.append(self._api.text("GetValueInfoName", value) if value else "")
            if names[-1]:
                self._scopes[-1].setdefault(names[-1], value)
        return names

    def _opsets(self, graph: Any) -> dict[str, int]:
        count = self._api.get("Graph_GetNumOperatorSets", graph)
        domains, versions = ffi.new("char *[]", count), ffi.new("int64_t[]", count)
        self._api.Graph_GetOperatorSets(graph, domains, versions, count)
        return dict(zip(map(text, domains), versions, strict=True))

    def _type(self, value: Any) -> TypeProto:
        api, proto = self._api, TypeProto()
        try:
            info = api.get("GetValueInfoTypeInfo", value)
        except OrtError:  # nothing is known of it
            return proto
        if not info or api.get("GetOnnxTypeFromTypeInfo", info) != lib.ONNX_TYPE_TENSOR:
            return proto
        info = api.get("CastTypeInfoToTensorInfo", info)
        proto.tensor_type.elem_type = tensors.onnx_type(api.get("GetTensorElementType", info))
        if api.TensorTypeAndShape_HasShape(info):
            rank = api.get("GetDimensionsCount", info)
            extents, names = ffi.new("int64_t[]", rank), ffi.new("char *[]", rank)
            api.GetDimensions(info, extents, rank)
            api.GetSymbolicDimensions(info, names, rank)
            shape = proto.tensor_type.shape
            shape.SetInParent()
            for n, name in zip(extents, names, strict=True):
                shape.dim.add(dim_value=n) if n >= 0 else shape.dim.add(dim_param=text(name))
        return proto

    def _tensor(self, value: Any) -> tuple[int, tuple[int, ...], HostArray]:
        """The element type, the shape and the bytes. A type that we lack has no bytes."""
        described = ffi.new("dsdk_ort_tensor *")
        fields = (ffi.addressof(described, name) for name in ("type", "shape", "rank"))
        self._api.GetTensorElementTypeAndShapeDataReference(value, *fields)
        kind, shape = tensors.onnx_type(described.type), tensors.shape_of(described)
        if kind in (TensorProto.UNDEFINED, TensorProto.STRING):
            return kind, shape, np.empty(0, np.uint8)
        address = int(ffi.cast("uintptr_t", self._api.get("GetTensorData", value)))
        count = byte_count(onnx.helper.tensor_dtype_to_np_dtype(kind), shape)
        return kind, shape, tensors.host_bytes(address, count)

    def _initializer(self, value: Any) -> TensorProto:
        kind, shape, data = self._tensor(self._api.get("ValueInfo_GetInitializerValue", value))
        self.weights.stored.append(data)
        name = self._api.text("GetValueInfoName", value)
        return placeholder(name, kind, shape, len(self.weights.stored) - 1)

    def _outer_node(self, handle: Any) -> Node:
        api, proto = self._api, self._bare(handle)
        implicit = self.names(api.items("Node_GetImplicitInputs", handle))
        reads = [*dict.fromkeys(filter(None, (*proto.input, *implicit)))]
        node = Node(handle, proto, reads, bool(api.text("Node_GetEpName", handle)))
        try:
            if not node.is_taken:
                self._add_attributes(handle, proto)
        except UnsupportedError as error:
            node.obstacle = str(error)
            del self._scopes[1:]
        return node

    def _bare(self, handle: Any) -> NodeProto:
        api = self._api
        return NodeProto(
            name=api.text("Node_GetName", handle),
            op_type=api.text("Node_GetOperatorType", handle),
            domain=api.text("Node_GetDomain", handle),
            input=self.names(api.items("Node_GetInputs", handle)),
            output=self.names(api.items("Node_GetOutputs", handle)),
        )

    def _add_attributes(self, handle: Any, proto: NodeProto) -> None:
        """They come in the order of a hash table."""
        api, found = self._api, dict[str, AttributeProto]()
        for attribute in api.items("Node_GetAttributes", handle):
            name = api.text("OpAttr_GetName", attribute)
            try:
                found[name] = self._attribute(name, attribute)
            except OrtError:
                raise UnsupportedError(f"ONNX Runtime does not show its attribute {name}") from None
        if count := api.get("Node_GetNumSubgraphs", handle):
            graphs, names = ffi.new("OrtGraph *[]", count), ffi.new("char *[]", count)
            api.Node_GetSubgraphs(handle, graphs, count, names)
            for name, graph in sorted(zip(map(text, names), graphs, strict=True)):
                found[name].g.CopyFrom(self._subgraph(graph))
        proto.attribute.extend(found[name] for name in sorted(found))

    def _attribute(self, name: str, handle: Any) -> AttributeProto:
        api, kind = self._api, self._api.get("OpAttr_GetType", handle)
        if kind == lib.ORT_OP_ATTR_GRAPH:
            return AttributeProto(name=name, type=AttributeProto.GRAPH)
        if kind == lib.ORT_OP_ATTR_TENSOR:
            value = api.get("OpAttr_GetTensorAttributeAsOrtValue", handle)
            element_type, shape, data = self._tensor(value)
            tensor = TensorProto(data_type=element_type, dims=shape, raw_data=data.tobytes())
            api.ReleaseValue(value)
            return AttributeProto(name=name, type=AttributeProto.TENSOR, t=tensor)
        size = ffi.new("size_t *")  # asking with no room fails, but gives the size
        api.ReleaseStatus(api.table.ReadOpAttr(handle, kind, ffi.NULL, 0, size))
        raw = bytearray(size[0])
        api.ReadOpAttr(handle, kind, ffi.from_buffer(raw), len(raw), size)
        proto = AttributeProto(name=name)
        match kind:
            case lib.ORT_OP_ATTR_INT:
                proto.type, (proto.i,) = proto.INT, memoryview(raw).cast("q")
            case lib.ORT_OP_ATTR_FLOAT:
                proto.type, (proto.f,) = proto.FLOAT, memoryview(raw).cast("f")
            case lib.ORT_OP_ATTR_STRING:
                proto.type, proto.s = proto.STRING, bytes(raw)
            case lib.ORT_OP_ATTR_INTS:
                proto.type, proto.ints[:] = proto.INTS, np.frombuffer(raw, np.int64).tolist()
            case lib.ORT_OP_ATTR_FLOATS:
                proto.type, proto.floats[:] = proto.FLOATS, np.frombuffer(raw, np.float32).tolist()
            case lib.ORT_OP_ATTR_STRINGS:
                proto.type, proto.strings[:] = proto.STRINGS, bytes(raw).split(b"\0")[:-1]
            case _:
                raise OrtError
        return proto

    def _subgraph(self, graph: Any) -> GraphProto:
        api, proto = self._api, GraphProto()
        self._scopes.append({})
        inputs = self.names(api.items("Graph_GetInputs", graph))
        for handle in api.items("Graph_GetNodes", graph):
            if api.text("Node_GetEpName", handle):
                raise UnsupportedError("a provider has claimed a part of its subgraphs")
            proto.node.append(self._bare(handle))
            self._add_attributes(handle, proto.node[-1])
        outputs = self.names(api.items("Graph_GetOutputs", graph))
        infos = {
            k: ValueInfoProto(name=k, type=self._type(x)) for k, x in self._scopes.pop().items()
        }
        proto.input.extend(infos[name] for name in inputs)
        proto.output.extend(infos[name] for name in outputs)
        proto.value_info.extend(infos.values())
        proto.initializer.extend(map(self._initializer, api.items("Graph_GetInitializers", graph)))
        return proto
