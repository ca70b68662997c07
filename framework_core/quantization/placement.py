"""Decides which layers are quantised, and which tensors hold 8 bits."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from device_sdk.host import InvalidArgumentError
from device_sdk.host.arguments import suggestion
from framework_core.quantization.network import Network, kind
from framework_core.quantization.products import Product

#: Operators whose result holds only values of their first input, so that it keeps their grid.
_CARRIERS = ("MaxPool", "Flatten", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Identity")


class Placement(NamedTuple):
    layers: list[Product]
    skipped: list[Product]
    #: Tensors that all nodes read in 8 bits, each with the tensor whose grid it has. Any other
    #: input of a layer is quantised for the layers alone, so a residual path keeps its precision.
    narrow: dict[str, str]

    def grid_of(self, tensor: str) -> str:
        return self.narrow.get(tensor, tensor)

    def calibrated(self) -> list[str]:
        inputs = (self.grid_of(layer.input) for layer in self.layers)
        return list(dict.fromkeys((*inputs, *self.narrow.values())))


def _carried(network: Network, tensor: str) -> Iterator[str]:
    waiting = [tensor]
    while waiting:
        yield (name := waiting.pop())
        readers = network.readers[name]
        waiting += (n.output[0] for n in readers if kind(n) in _CARRIERS and n.input[0] == name)


def place(
    network: Network, products: Sequence[Product], skip: Collection[str], known: Collection[str]
) -> Placement:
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
    narrow: dict[str, str] = {}
    # Runtimes have an integer convolution only if its result is quantised too.
    for layer in (layer for layer in layers if kind(layer.node) == "Conv"):
        if floats.isdisjoint(carried := list(_carried(network, layer.output))):
            narrow |= dict.fromkeys(carried, layer.output)
    return Placement(layers, skipped, narrow)
