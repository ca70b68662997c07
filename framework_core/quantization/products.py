"""Finds the layers that can be quantised, and folds into each what only scales and shifts it."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
from onnx import NodeProto

from device_sdk.host import HostArray
from framework_core.quantization.network import Network, attribute, kind, rewired, subgraphs

_QUANTIZED = ("Conv", "Gemm", "MatMul")
_PRODUCTS = (*_QUANTIZED, "ConvTranspose", "Einsum", "LSTM", "GRU", "RNN")


@dataclass
class Product:
    """A Conv, Gemm or MatMul with a constant weight, and the clamp that alone reads its result."""

    node: NodeProto
    axis: int  # of the weight's output channels
    clamp: NodeProto | None = None
    #: The tensors and nodes that it stands for in the original model.
    aliases: set[str] = field(default_factory=set)

    @property
    def name(self) -> str:
        return str(self.node.name)

    @property
    def input(self) -> str:
        return str(self.node.input[0])

    @property
    def output(self) -> str:
        return str((self.clamp or self.node).output[0])

    def bias(self, network: Network) -> HostArray | None:
        """One value for each channel. None also if a Gemm adds something else."""
        name = "".join(self.node.input[2:])
        if not network.is_constant(name) or attribute(self.node, "beta", 1.0) != 1:
            return None
        bias, channels = network.value(name), network.value(self.node.input[1]).shape[self.axis]
        fits = bias.shape in ((channels,), (1, channels)) and attribute(self.node, "alpha", 1) == 1
        return bias.reshape(channels) if fits else None


def _obstacle(network: Network, node: NodeProto) -> str | None:
    """Why a product stays float."""
    if kind(node) not in _QUANTIZED:
        return "only Conv, Gemm and MatMul are quantised"
    if not network.is_constant(node.input[1]) or network.is_constant(node.input[0]):
        return "not an activation times a constant weight"
    weight = network.value(node.input[1])
    if weight.dtype != np.float32:
        return f"the weight is {weight.dtype}, not float32"
    if not weight.size or not (weight.ndim > 2 if kind(node) == "Conv" else weight.ndim == 2):
        return "the weight is empty or not a matrix"
    if kind(node) == "Conv" and any(n and not network.is_constant(n) for n in node.input[2:]):
        return "the bias is not constant"
    return None


def _affine(
    network: Network, node: NodeProto, source: str, rank: int, channels: int
) -> tuple[HostArray, HostArray] | None:
    """The factor and the shift for each channel, if that is all that the node does to `source`."""
    others = [name for name in node.input if name != source]
    foldable = kind(node) in ("BatchNormalization", "Mul", "Add")
    if not (foldable and len(others) == len(node.input) - 1):
        return None
    if not all(map(network.is_constant, others)) or any(node.output[1:]):
        return None
    values = [network.value(name).astype(np.float64) for name in others]
    if kind(node) == "BatchNormalization":
        if attribute(node, "training_mode", 0) or any(x.shape != (channels,) for x in values):
            return None
        gamma, beta, mean, variance = values
        factor = gamma / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
        return factor, beta - mean * factor
    shape = (1,) * (rank - values[0].ndim) + values[0].shape
    if shape not in ((1,) * rank, (1, channels, *[1] * (rank - 2))):
        return None
    each = np.broadcast_to(values[0].reshape(-1), channels)
    return (each, np.zeros(channels)) if kind(node) == "Mul" else (np.ones(channels), each)


def _fold(network: Network, product: Product) -> list[NodeProto]:
    """Returns the nodes that it folds into new weights. Other layers may share the old ones."""
    node, folded = product.node, []
    weight = np.moveaxis(network.value(node.input[1]), product.axis, -1)
    channels, known = weight.shape[-1], product.bias(network)
    plain = attribute(node, "alpha", 1) == attribute(node, "beta", 1) == 1
    if kind(node) == "MatMul" or not plain or (known is None and any(node.input[2:])):
        return []
    factor, bias = np.ones(channels), np.zeros(channels) if known is None else known
    output = node.output[0]
    while (reader := network.sole_reader(output)) is not None:
        if (step := _affine(network, reader, output, weight.ndim, channels)) is None:
            break
        factor, bias, output = factor * step[0], bias * step[0] + step[1], reader.output[0]
        folded.append(reader)
    if folded:
        weight = np.moveaxis((weight * factor).astype(np.float32), -1, product.axis)
        constants = (
            network.add_constant(f"{node.input[1]}_folded", weight),
            network.add_constant(f"{node.name}_bias", bias.astype(np.float32)),
        )
        product.node = rewired(node, [node.input[0], *constants])
        product.node.output[0] = output
    return folded


def _clamp(network: Network, source: str) -> NodeProto | None:
    node = network.sole_reader(source)
    if node is None or kind(node) not in ("Relu", "Clip"):
        return None
    return node if all(network.is_constant(name) for name in node.input[1:] if name) else None


def _sources(network: Network, name: str) -> set[str]:
    """A constant, and those from which it is computed."""
    nodes = [] if name in network.constants else network.needed(network.nodes, [name])
    return {name, *(source for node in nodes for source in node.input)}


def find_products(network: Network) -> tuple[list[Product], list[str]]:
    """The layers in order, each with a name of its own, and what is said of the other products."""
    products, left = [], Counter[tuple[str, str]]()
    uses = Counter(node.name for node in network.nodes)
    replaced: dict[int, NodeProto | None] = {}
    for position, node in enumerate(network.nodes):
        if kind(node) not in _PRODUCTS:
            continue
        if obstacle := _obstacle(network, node):
            left[kind(node), obstacle] += 1
            continue
        if not node.name or uses[node.name] > 1:
            node.name = network.fresh(f"{node.op_type}_{position}")
        product = Product(node, 0 if kind(node) == "Conv" or attribute(node, "transB", 0) else 1)
        with np.errstate(all="ignore"):  # weights that are not finite are refused unless skipped
            folded = _fold(network, product)
        replaced |= {id(node): product.node} | {id(other): None for other in folded}
        product.clamp = _clamp(network, product.node.output[0])
        for part in (node, *folded, *filter(None, [product.clamp])):
            product.aliases |= {part.name, *part.input, *part.output}
        product.aliases |= _sources(network, node.input[1])
        products.append(product)
    inner = (kind(node) for graph in subgraphs(network.nodes) for node in graph.node)
    left.update((name, "inside If, Loop or Scan") for name in inner if name in _PRODUCTS)
    kept = (replaced.get(id(node), node) for node in network.nodes)
    network.nodes = [node for node in kept if node is not None]
    network.index()
    return products, [f"{count} {name}: {why}" for (name, why), count in left.items()]
