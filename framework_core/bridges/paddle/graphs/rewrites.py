"""Puts Paddle's layers into the form that the passes, kernels and compilers fuse."""

import functools
from typing import Any

from device_sdk.host import views
from framework_core.graph.ir import Graph, Value
from framework_core.graph.passes.fusions import WINDOW, is_tensor, on_the_device
from framework_core.graph.passes.rewriting import Emitter, Rule, rewrite, rule

_PRODUCTS = ("dsdk.conv2d", "dsdk.linear", "dsdk.matmul")
_EPILOGUES = ("dsdk.add", "dsdk.batch_norm")


def _ends_layer(x: Any, depth: int = 3) -> bool:
    """Whether it is a product's result, after at most a bias, a norm and a residual."""
    maker = x.maker if isinstance(x, Value) else None
    if maker is None or maker.name in _PRODUCTS:
        return maker is not None
    inner = maker.values if depth and maker.name in _EPILOGUES else ()
    return any(_ends_layer(value, depth - 1) for value in inner)


def _biased(o: Emitter, x: Value, w: Value, b: Any, **window: Any) -> Value | None:
    """Paddle adds a convolution's bias with a kernel of its own."""
    channels = w.layout.shape[0]
    if not is_tensor(b) or b.layout.shape not in ((1, channels, 1, 1), (channels, 1, 1)):
        return None
    flat = views.reshape(b.layout, (channels,))
    return flat and o.conv2d(x, w, o.graph.view(b, flat), **window)


@functools.cache
def _rules() -> list[Rule]:
    """Paddle's relu makes 0 of NaN, which nothing fuses. After a layer, a NaN stays one."""
    return [
        rule(f"add(conv2d(x, w, {WINDOW}), b)", _biased, takes=on_the_device),
        rule("where(greater(x, 0), x, 0)", "relu(x)", when=_ends_layer, takes=on_the_device),
    ]


def normalize_layers(graph: Graph) -> None:
    rewrite(graph, _rules())
