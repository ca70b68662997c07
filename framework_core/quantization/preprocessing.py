"""Brings a float model into the form that is quantised: self-contained, flat, and recent enough."""

import copy
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import onnx
import onnx.inliner
import onnx.version_converter
from google.protobuf.message import Message
from onnx import ModelProto, TensorProto

from device_sdk.host import Device, HostArray, InvalidArgumentError, UnsupportedError, files
from framework_core.io.safetensors import PathLike
from framework_core.onnx import library, load, reader
from framework_core.quantization.network import Network, attribute, kind, subgraphs

_OPSET, _IR_VERSION = 13, 7  # the first with a scale for each channel
MESSAGE_LIMIT = 2**31 - 2**26  # bytes of weights that fit one message beside their graph
_QUANTIZED = ("Quantize", "Dequantize", "QLinear", "MatMulInteger", "ConvInteger", "DynamicQuant")


def external_tensors(proto: ModelProto) -> Iterator[TensorProto]:
    for graph in (proto.graph, *subgraphs(proto.graph.node)):
        attributes = (a.t for node in graph.node for a in node.attribute if a.HasField("t"))
        tensors = (*graph.initializer, *attributes)
        yield from (x for x in tensors if x.data_location == TensorProto.EXTERNAL)


def check_text(message: Message) -> None:
    """Protobuf gives a string that is not UTF-8 as bytes, and refuses to write it."""
    for field in message.DESCRIPTOR.fields:
        if field.type in (field.TYPE_STRING, field.TYPE_MESSAGE):
            value = getattr(message, field.name)
            single = isinstance(value, str | bytes | Message)
            if single and not message.HasField(field.name):
                continue
            for each in [value] if single else value:
                if isinstance(each, bytes):
                    raise InvalidArgumentError(f"the model is damaged: {each[:80]!r} is not UTF-8")
                if isinstance(each, Message):
                    check_text(each)


def check_output(output: Path, sources: Iterable[PathLike]) -> None:
    if output.is_dir() or not output.parent.is_dir():
        problem = "it is a folder" if output.is_dir() else "its folder does not exist"
        raise InvalidArgumentError(f"cannot write {output}: {problem}")
    files.check_outputs({"the output": output}, sources)


def read(model: reader.ModelLike) -> ModelProto:
    """A copy with all its weights inside."""
    with reader.open_model(model, lazy=False) as (given, source):
        proto = copy.deepcopy(given) if given is model else given
    check_text(proto)
    external = list(external_tensors(proto))
    sizes = (math.prod(x.dims) * reader.dtype_of(x.data_type, x.name).itemsize for x in external)
    if sum(sizes) > MESSAGE_LIMIT:
        raise UnsupportedError("a model with 2 GB of weights or more cannot be quantised")
    for tensor in external:
        tensor.CopyFrom(onnx.numpy_helper.from_array(source.array(tensor), tensor.name))
    return proto


def _refuse_quantized(proto: ModelProto) -> None:
    for body in (proto.graph, *subgraphs(proto.graph.node), *proto.functions):
        for node in (node for node in body.node if node.op_type.startswith(_QUANTIZED)):
            raise InvalidArgumentError(
                f"the model is already quantised: it has a {node.op_type} node. "
                "Start from the float model"
            )


def check_names(graph: onnx.GraphProto) -> None:
    """To run a model, the latest value of a name will do. To rewrite it, there must be one."""
    given = {x.name for x in (*graph.input, *graph.initializer)}
    given.update(x.values.name for x in graph.sparse_initializer)
    counts = Counter([*given, *(name for node in graph.node for name in node.output if name)])
    for name in (name for name, count in counts.items() if count > 1):
        raise InvalidArgumentError(f"the model is not valid: it makes {name!r} more than once")


def _upgraded(proto: ModelProto) -> ModelProto:
    if (opset := library.opsets_of(proto).get("", _OPSET)) >= _OPSET:
        return proto
    try:
        result = onnx.version_converter.convert_version(proto, _OPSET)
    except library.ONNX_ERRORS as error:
        raise UnsupportedError(
            f"a scale for each channel needs opset {_OPSET}, and the model cannot be converted "
            f"from opset {opset}: {error}"
        ) from None
    result.ir_version = max(result.ir_version, _IR_VERSION)
    return result


def normalized(proto: ModelProto, device: Device) -> ModelProto:
    """With functions put in line, at opset 13 or later, and with its outputs' shapes stated."""
    _refuse_quantized(proto)
    load(proto, device, optimize=False)  # which says what is wrong with a model, by node
    check_names(proto.graph)
    try:
        proto = onnx.inliner.inline_local_functions(proto) if proto.functions else proto
        if not all(info.type.tensor_type.HasField("shape") for info in proto.graph.output):
            proto = onnx.shape_inference.infer_shapes(proto)
    except library.ONNX_ERRORS as error:
        raise InvalidArgumentError(f"the model is not valid: {error}") from None
    return _upgraded(proto)


def unflatten_softmaxes(network: Network, feed: Mapping[str, HostArray]) -> None:
    """The upgrade puts a softmax of unknown rank between Flatten and Reshape, which hides attention
    from every runtime. A run shows the rank, and so whether the axis was the last anyway."""
    makers = {name: node for node in network.nodes for name in node.output}
    found = []
    for node in (node for node in network.nodes if kind(node) == "Flatten"):
        softmax = network.sole_reader(node.output[0])
        if softmax is None or kind(softmax) not in ("Softmax", "LogSoftmax"):
            continue
        back = network.sole_reader(softmax.output[0])
        if back is None or kind(back) != "Reshape" or attribute(softmax, "axis", -1) not in (1, -1):
            continue
        shape = makers.get(back.input[1])
        if shape and kind(shape) == "Shape" and shape.input == node.input and not shape.attribute:
            found.append((node, softmax, back))
    if not found or not all(x.type.tensor_type.HasField("shape") for x in network.inputs):
        return
    shapes = network.load(network.nodes, [back.input[1] for *_, back in found]).run(feed)
    for node, softmax, back in found:
        if attribute(node, "axis", 1) in (-1, shapes[back.input[1]].size - 1):
            direct = onnx.helper.make_node(softmax.op_type, node.input, back.output, axis=-1)
            back.CopyFrom(direct)
    network.nodes = network.needed(network.nodes, network.outputs)
    network.index()
