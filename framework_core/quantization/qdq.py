"""Writes QuantizeLinear and DequantizeLinear nodes around the layers."""

from collections.abc import Mapping, Sequence

import numpy as np
from onnx import NodeProto, helper

from device_sdk.host import HostArray
from framework_core.quantization import qparams
from framework_core.quantization.network import Network, rewired
from framework_core.quantization.plan import Plan
from framework_core.quantization.products import Product

#: The lowest and the highest value of each calibrated tensor.
Ranges = Mapping[str, tuple[float, float]]


class Writer:
    def __init__(self, network: Network, plan: Plan, ranges: Ranges, signed_weights: bool) -> None:
        self._network, self._plan, self._signed = network, plan, signed_weights
        self._qparams: dict[str, list[str]] = {}
        for name, ends in ranges.items():
            scale, zero = qparams.activation_qparams(*np.array(ends, np.float32))
            zero = zero.astype(np.uint8)
            self._qparams[name] = self._constants(name, scale=scale, zero_point=zero)
        self._stored: dict[tuple[str, int, bytes], list[str]] = {}
        self._parameters = {layer.name: self._parameter_nodes(layer) for layer in plan.layers}

    def _constants(self, stem: str, **values: HostArray) -> list[str]:
        return [self._network.add_constant(f"{stem}_{key}", x) for key, x in values.items()]

    def _node(self, kind: str, stem: str, inputs: Sequence[str], **attributes: int) -> NodeProto:
        output = self._network.fresh(f"{stem}_{kind.removesuffix('Linear').lower()}d")
        name = self._network.fresh(f"{stem}_{kind}")
        return helper.make_node(kind, inputs, [output], name, None, None, None, **attributes)

    def _dequantized(self, name: str, codes: HostArray, scale: HostArray, axis: int) -> NodeProto:
        """Layers that share a weight share its codes, unless their scales had to differ."""
        if (key := (name, axis, scale.tobytes())) not in self._stored:
            zero: HostArray = np.zeros(scale.shape, codes.dtype)
            if codes.dtype == np.int8 and not self._signed:
                # ONNX Runtime's products of uint8 and int8 saturate on x86 without VNNI.
                codes, zero = (x.view(np.uint8) ^ np.uint8(128) for x in (codes, zero))
            self._stored[key] = self._constants(name, quantized=codes, scale=scale, zero_point=zero)
        return self._node("DequantizeLinear", name, self._stored[key], axis=axis)

    def _parameter_nodes(self, layer: Product) -> list[NodeProto]:
        """The nodes that give the weight and, in int32, the bias."""
        network, inputs = self._network, layer.node.input
        step = network.value(self._qparams[self._plan.qparams_source(layer.input)][0])
        weight, bias = np.moveaxis(network.value(inputs[1]), layer.axis, 0), layer.bias(network)
        steps = None if bias is None else bias.astype(np.float64) / step
        codes, scale = qparams.weight_codes(weight, steps)
        nodes = [self._dequantized(inputs[1], np.moveaxis(codes, 0, layer.axis), scale, layer.axis)]
        if steps is not None:
            sums = np.rint(steps / scale).astype(np.int32)
            nodes.append(self._dequantized(inputs[2], sums, step * scale, 0))
        return nodes

    def _pair(self, tensor: str) -> list[NodeProto]:
        constants = self._qparams[self._plan.qparams_source(tensor)]
        down = self._node("QuantizeLinear", tensor, [tensor, *constants])
        return [down, self._node("DequantizeLinear", tensor, [down.output[0], *constants])]

    def _layer(self, layer: Product, inputs: Sequence[str]) -> list[NodeProto]:
        parameters = self._parameters[layer.name]
        given = [inputs[0], *(node.output[0] for node in parameters)]
        return [*parameters, rewired(layer.node, [*given, *inputs[len(given) :]])]

    def model(self) -> tuple[list[NodeProto], dict[str, str]]:
        """All nodes, and for each quantised tensor the name of its rounded values."""
        layers = {id(layer.node): layer for layer in self._plan.layers}
        quantized = self._plan.quantized
        nodes: list[NodeProto] = []
        rounded: dict[str, str] = {}

        def read(tensor: str) -> str:
            if tensor not in rounded:
                nodes.extend(self._pair(tensor))
                rounded[tensor] = nodes[-1].output[0]
            return rounded[tensor]

        for node in self._network.nodes:
            inputs = [read(name) if name in quantized else name for name in node.input]
            if (layer := layers.get(id(node))) is None:
                nodes.append(rewired(node, inputs))
            else:
                nodes.extend(self._layer(layer, [read(layer.input), *inputs[1:]]))
        return nodes, {name: rounded[name] for name in quantized if name in rounded}

    def alone(self, layer: Product) -> tuple[list[NodeProto], str]:
        """Nodes that read the layer's float inputs, and the name of their result."""
        nodes = self._pair(layer.input)
        nodes += self._layer(layer, [nodes[-1].output[0], *layer.node.input[1:]])
        nodes += [layer.clamp] if layer.clamp else []
        nodes += self._pair(layer.output) if layer.output in self._plan.quantized else []
        return nodes, nodes[-1].output[0]
