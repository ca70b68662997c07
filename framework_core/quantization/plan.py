"""Decides which layers are quantised, and which tensors hold 8 bits."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from device_sdk.host import InvalidArgumentError
from device_sdk.host.arguments import suggestion
from framework_core.quantization.network import Network, kind
from framework_core.quantization.products import Product

#: Operators whose result holds only values of their first input, so it keeps their scale.
_PASS_THROUGH = ("MaxPool", "Flatten", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Identity")


class Plan(NamedTuple):
    layers: list[Product]
    skipped: list[Product]
    #: Tensors that all nodes read in 8 bits, each with the tensor whose scale it has. Any
    #: other input is quantised for the layers alone, so a residual path keeps its precision.
    quantized: dict[str, str]

    def qparams_source(self, tensor: str) -> str:
        """The tensor whose scale and zero point this one uses."""
        return self.quantized.get(tensor, tensor)

    def calibrated(self) -> list[str]:
        inputs = (self.qparams_source(layer.input) for layer in self.layers)
        return list(dict.fromkeys((*inputs, *self.quantized.values())))


def _passed_through(network: Network, tensor: str) -> Iterator[str]:
    waiting = [tensor]
    while waiting:
        yield (name := waiting.pop())
        readers = network.readers[name]
        waiting += (n.output[0] for n in readers if kind(n) in _PASS_THROUGH and n.input[0] == name)


def make_plan(
    network: Network, products: Sequence[Product], skip: Collection[str], known: Collection[str]
) -> Plan:
    """A layer's name skips that layer, and a tensor's name every layer that reads or makes it."""
    names = {product.name for product in products}
    for name in skip:
        if name not in names and name not in known:
            hint = suggestion(name, known) if known else ""
            hint = hint if hint.startswith("Did") else suggestion(name, names)
            raise InvalidArgumentError(
                f"cannot skip {name!r}: the model has no such layer or tensor. {hint}"
            )
    tensors = set(skip) - names
    skipped = [p for p in products if p.name in skip or p.aliases & tensors]
    layers = [p for p in products if not (p.name in skip or p.aliases & tensors)]
    floats = {*tensors, *network.outputs, *(product.input for product in skipped)}
    quantized: dict[str, str] = {}
    # Runtimes have an integer convolution only if its result is quantised too.
    for layer in (layer for layer in layers if kind(layer.node) == "Conv"):
        if floats.isdisjoint(passed := list(_passed_through(network, layer.output))):
            quantized |= dict.fromkeys(passed, layer.output)
    return Plan(layers, skipped, quantized)
