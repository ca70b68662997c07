"""The ONNX model that a compiler is given."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import device_sdk
from device_sdk.dtypes import HostArray
from device_sdk.errors import PluginLoadError, UnsupportedError
from device_sdk.plugin._graphs import Compilation
from device_sdk.plugin.onnx._builder import Wire, is_weight, needed_for
from device_sdk.plugin.onnx._extents import is_static

if TYPE_CHECKING:
    from onnx import ModelProto, TensorProto
else:  # onnx is optional, and slow to import
    ModelProto = TensorProto = Any

_PROTOBUF_BYTES = 2**31 - 1
_PAGE = 4096


def import_onnx() -> Any:
    try:
        import onnx
    except ImportError as error:
        raise PluginLoadError("it needs the package onnx: pip install onnx") from error
    return onnx


def _refer(tensor: TensorProto, **entries: object) -> None:
    del tensor.external_data[:]
    tensor.data_location = tensor.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))


@dataclass(frozen=True)
class Model:
    """One partition. In `proto`, each of `weights` is external data at the location `#NAME`.

    That is how the onnx package marks a tensor that is held in memory. The arrays are the device's
    own, dense and read-only, and stay valid for as long as the compiled model is used.
    """

    proto: ModelProto
    weights: Mapping[str, HostArray]
    weight_ids: Mapping[str, int]  # in a process, one id means one weight in whichever model
    compilation: Compilation  # for progress, and to store a binary

    def _serialized(self, place: Callable[[TensorProto, HostArray], None]) -> bytes:
        proto = type(self.proto)()
        proto.CopyFrom(self.proto)
        for tensor in proto.graph.initializer:
            if tensor.name in self.weights:
                place(tensor, self.weights[tensor.name])
        return bytes(proto.SerializeToString())

    def by_address(self) -> bytes:
        """The model, with each weight's address in this process, as OpenVINO reads it."""

        def place(tensor: TensorProto, x: HostArray) -> None:
            _refer(tensor, location="*/_ORT_MEM_ADDR_/*", offset=x.ctypes.data, length=x.nbytes)

        return self._serialized(place)

    def serialize(self) -> bytes:
        """The model with a copy of its weights inside. Past 2 GiB it declines the graph."""
        size = sum(x.nbytes + 16 for x in self.weights.values()) + self.proto.ByteSize()
        if size > _PROTOBUF_BYTES:
            raise UnsupportedError("a model of over 2 GiB needs its weights as external data")

        def place(tensor: TensorProto, x: HostArray) -> None:
            del tensor.external_data[:]
            tensor.data_location, tensor.raw_data = tensor.DEFAULT, x.tobytes()

        return self._serialized(place)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the model, and beside it its weights as `PATH.data`."""
        data = Path(f"{os.fspath(path)}.data")
        with data.open("wb") as file:

            def place(tensor: TensorProto, x: HostArray) -> None:
                offset = file.seek(-file.tell() % _PAGE, os.SEEK_CUR)
                _refer(tensor, location=data.name, offset=offset, length=x.nbytes)
                file.write(x.reshape(-1).view(np.uint8).data)

            Path(path).write_bytes(self._serialized(place))


def to_proto(inputs: Sequence[Wire], outputs: Sequence[Wire], opset: int) -> ModelProto:
    """Each output must be a node's result, and none may appear twice."""
    onnx = import_onnx()
    helper, code = onnx.helper, onnx.helper.np_dtype_to_tensor_dtype
    nodes, leaves = needed_for(outputs)
    names = {x: x.name or f"constant_{number}" for number, x in enumerate(leaves)}
    for number, node in enumerate(nodes):
        stem = f"{node.operator.rpartition('.')[2]}_{number}"
        names |= {x: f"{stem}_{i}" for i, x in enumerate(node.outputs)}
    names |= {x: f"output_{number}" for number, x in enumerate(outputs)}

    def described(x: Wire) -> Any:
        shape = [n if is_static(n) else str(n) for n in x.shape]
        return helper.make_tensor_value_info(names[x], code(x.dtype), shape)

    graph = helper.make_graph([], "partition", map(described, inputs), map(described, outputs))
    domains = {"": opset}
    for number, node in enumerate(nodes):
        domain, _, operator = node.operator.rpartition(".")
        domains.setdefault(domain, 1)
        reads = [names[x] if x else "" for x in node.inputs]
        while reads and not reads[-1]:
            reads.pop()
        given = {k: code(x) if isinstance(x, np.dtype) else x for k, x in node.attributes.items()}
        writes, name = [names[x] for x in node.outputs], f"{operator}_{number}"
        graph.node.append(helper.make_node(operator, reads, writes, name, domain=domain, **given))
    for x in leaves:
        if is_weight(x):
            tensor = graph.initializer.add(name=x.name, data_type=code(x.dtype), dims=x.shape)
            _refer(tensor, location=f"#{x.name}")
        elif x.array is not None:
            graph.initializer.append(onnx.numpy_helper.from_array(x.array, names[x]))
    imports = [helper.make_opsetid(*pair) for pair in domains.items()]
    proto: ModelProto = helper.make_model(
        graph,
        opset_imports=imports,
        ir_version=helper.find_min_ir_version_for(imports[:1]),
        producer_name="device-sdk",
        producer_version=device_sdk.__version__,
    )
    return proto
