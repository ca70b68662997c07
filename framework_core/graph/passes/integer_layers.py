"""Rules that move what follows an integer product into its layer, up to the next quantize."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from device_sdk.host import Layout, dtypes, views
from device_sdk.host.ops import CATALOGUE
from framework_core.graph.data import Data
from framework_core.graph.ir import Graph, Operation, Value
from framework_core.graph.passes.fusions import ACTIVATIONS, are_constant, factor_of, is_tensor
from framework_core.graph.passes.integer_products import LAYERS, is_quantized
from framework_core.graph.passes.rewriting import Emitter, Rule, rewrite, rule

_OPERANDS = [spec.name for spec in CATALOGUE["quantized_linear"].inputs]


def _only_maker(y: Any) -> Operation | None:
    """What makes y, perhaps in another shape, if nothing else reads that."""
    if not is_tensor(y):
        return None
    source, offset = y.source
    whole = y.layout.contiguous and not offset and y.layout.size == source.layout.size
    same = whole and y.layout.dtype == source.layout.dtype
    return source.maker if same and y.uses == source.uses == 1 else None


class _Layer:
    """A call of a layer op, which `y` is the result of. `rebuilt` gives it in the shape of `y`."""

    def __init__(self, o: Emitter, op: Operation, y: Value) -> None:
        self.o, self.name = o, LAYERS.get(op.name, op.name)
        self.operands: dict[str, Any] = dict.fromkeys(_OPERANDS)
        self.operands.update(zip(_OPERANDS, op.operands, strict=False))
        self.attributes = {"activation": "none", **op.attributes}
        self.shape, self.seen_as = op.results[0].layout.shape, y.layout.shape
        self.axis = 1 if self.name.endswith("conv2d") else len(self.shape) - 1

    @property
    def is_affine(self) -> bool:
        return self.attributes["activation"] == "none" and self.operands["residual"] is None

    def constant(self, number: Any, dtype: Any = np.float32) -> Value:
        graph = self.o.graph
        with np.errstate(over="ignore"):
            return graph.constant(Data.of_host(graph.device, np.array(number, dtype)))

    def spread(self, x: Any) -> Value | None:
        """Something that broadcasts against `y`, in the shape of the layer's own result."""
        x = self.constant(x) if isinstance(x, int | float) else x
        if not is_tensor(x) or x.layout.dtype != dtypes.float32:
            return None
        layout = views.reshape(views.broadcast_to(x.layout, self.seen_as), self.shape)
        return layout and self.o.graph.view(x, layout)

    def by_channel(self, x: Any) -> Value | None:
        """The same as one element, or one for each channel, if it varies along no other axis."""
        if not (x := self.spread(x)):
            return None
        pairs = list(zip(x.layout.shape, x.layout.strides, strict=True))
        varying = [axis for axis, (extent, stride) in enumerate(pairs) if extent > 1 and stride]
        if varying not in ([], [self.axis]):
            return None
        shape, strides = (tuple(pairs[axis][i] for axis in varying) for i in (0, 1))
        return self.o.graph.view(x, Layout(dtypes.float32, shape, strides))

    def rebuilt(self, **changes: Any) -> Value:
        attributes = {key: changes.pop(key, value) for key, value in self.attributes.items()}
        y = self.o(self.name, *{**self.operands, **changes}.values(), **attributes)
        return self.o.graph.view(y, Layout(y.layout.dtype, self.seen_as))


def _product(o: Emitter, sums: Any) -> _Layer | None:
    op = _only_maker(sums)
    return _Layer(o, op, sums) if op and op.name in LAYERS else None


def _scaled_sums(o: Emitter, sums: Any, scale: Any, dtype: Any) -> Value | None:
    if not (layer := _product(o, sums)) or dtype != dtypes.float32:
        return None
    if is_tensor(scale) and (both := scale.made_by("dsdk.multiply")):
        # The constant one belongs to the weight, so that a kernel may pack it with that.
        ordered = sorted(both.operands, key=lambda x: not isinstance(x, Value) or are_constant(x))
        for first, second in (ordered, ordered[::-1]):
            x_scale, weight_scale = layer.by_channel(first), layer.by_channel(second)
            if x_scale and weight_scale and not x_scale.layout.shape:
                return layer.rebuilt(x_scale=x_scale, weight_scale=weight_scale)
    weight_scale = layer.by_channel(scale)
    return weight_scale and layer.rebuilt(x_scale=layer.constant(1), weight_scale=weight_scale)


def _dequantized_sums(o: Emitter, sums: Value, scale: Value, axis: int) -> Value | None:
    if scale.layout.size > 1:
        trailing = [None] * (len(sums.layout.shape) - 1 - axis)
        scale = o.graph.view(scale, views.index(scale.layout, (..., *trailing))[0])
    return _scaled_sums(o, sums, scale, dtypes.float32)


def _after_a_layer(match: str, build: Callable[..., Value | None]) -> Rule:
    """`build(layer, **names)`, where the `y` of the match is a layer's float result."""

    def builder(o: Emitter, y: Any, **names: Any) -> Value | None:
        op = _only_maker(y)
        if not op or op.name.removeprefix("dsdk.") not in LAYERS.values():
            return None
        return build(_Layer(o, op, y), **names) if y.layout.dtype == dtypes.float32 else None

    return rule(match, builder)


def _added(layer: _Layer, addend: Any) -> Value | None:
    bias = layer.operands["bias"]
    if layer.is_affine and (shift := layer.by_channel(addend)):
        if bias is None:
            return layer.rebuilt(bias=shift)
        if are_constant(bias, shift):
            return layer.rebuilt(bias=layer.o.add(bias, shift))
    residual = layer.spread(addend) if layer.operands["residual"] is None else None
    return residual and layer.rebuilt(residual=residual)


def _rescaled(layer: _Layer, gain: Any, shift: Any = None) -> Value | None:
    """The layer times a constant `gain`, plus `shift`."""
    o, scale, bias = layer.o, layer.operands["weight_scale"], layer.operands["bias"]
    if not layer.is_affine or not are_constant(scale, bias):
        return None
    if bias is not None:
        bias = o.multiply(bias, gain)
        shift = bias if shift is None else o.add(bias, shift)
    return layer.rebuilt(weight_scale=o.multiply(scale, gain), bias=shift)


def _multiplied(layer: _Layer, times: Any = 1, over: Any = 1) -> Value | None:
    above, below = factor_of(times), factor_of(over)
    return _rescaled(layer, layer.constant(above / below)) if above and below else None


def _normalized(
    layer: _Layer, mean: Value, variance: Value, gain: Any, shift: Any, e: float
) -> Value | None:
    channels = layer.shape[: layer.axis + 1]
    if len(channels) != 2 or layer.seen_as[:2] != channels:
        return None
    if not are_constant(mean, variance, gain, shift):
        return None
    o = layer.o
    gain = o.divide(1.0 if gain is None else gain, o.sqrt(o.add(variance, e)))
    shift = o.subtract(0.0 if shift is None else shift, o.multiply(mean, gain))
    return _rescaled(layer, gain, shift)


def _activated(name: str, layer: _Layer) -> Value | None:
    return layer.rebuilt(activation=name) if layer.is_affine else None


def _requantized(layer: _Layer, scale: Value, zero: Any, axis: int) -> Value:
    return layer.rebuilt(out_scale=scale, out_zero=zero or layer.constant(0, np.int8))


@functools.cache
def _rules() -> list[Rule]:
    activations = {f"{name}(y)": name for name in ACTIVATIONS} | {"maximum(y, 0)": "relu"}
    steps: dict[str, Callable[..., Value | None]] = {
        "add(y, addend)": _added,
        "multiply(y, times)": _multiplied,
        "divide(y, over)": _multiplied,
        "batch_norm(y, mean, variance, gain, shift, epsilon=e)": _normalized,
        **{match: functools.partial(_activated, name) for match, name in activations.items()},
        "quantize(y, scale, zero, axis=axis)": _requantized,
    }
    return [
        rule("multiply(cast(sums, dtype=dtype), scale)", _scaled_sums),
        rule("dequantize(sums, scale, axis=axis)", _dequantized_sums),
        *(_after_a_layer(match, build) for match, build in steps.items()),
    ]


def fuse_layers(graph: Graph) -> None:
    if is_quantized(graph):
        rewrite(graph, _rules())


def dequantize_late(graph: Graph) -> None:
    """Moves each dequantize to just before its first reader.

    The tensor then waits in 8 bits, and a compiler can fuse the two.
    """
    waiting: dict[Value, Operation] = {}
    ordered = []
    for op in graph:
        ordered += [waiting.pop(x) for x in op.values if x in waiting]
        if op.name == "dsdk.dequantize":
            waiting[op.results[0]] = op
        else:
            ordered.append(op)
    graph.operations = [*ordered, *waiting.values()]
