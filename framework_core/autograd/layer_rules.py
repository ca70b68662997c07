"""The gradient rules of products, activations, norms, convolution and pooling."""

import math
from collections.abc import Mapping
from typing import Any

from device_sdk.host import Layout
from framework_core.autograd import attention
from framework_core.core.formula import Formula, Rule, reshaped, widened
from framework_core.core.tensor import Tensor, op
from framework_core.lowering import activations
from framework_core.lowering.basics import channel_sum, per_channel
from framework_core.lowering.losses import cross_entropy_grad
from framework_core.lowering.normalization import normalized_grad, row_mean


def _cross_entropy(g: Tensor, logits: Tensor, target: Tensor) -> Any:
    return cross_entropy_grad(g[:, None], op.softmax(logits), target[:, None], 1)


def _rows(x: Tensor) -> Tensor:
    return x if x.ndim == 2 else reshaped(x, (math.prod(x.shape[:-1]), x.shape[-1]))


def _weight(g: Tensor, x: Tensor, layout: Layout) -> Any:
    """The gradient of w in x[..., k] @ w[k, n], stored as w is, so that no copy transposes it."""
    g, x = _rows(g), _rows(x)
    return x.mT @ g if layout.contiguous else (g.mT @ x).mT


def _as_matrices(g: Tensor, layouts: Any) -> Tensor:
    """The gradient with the axes back that matmul drops for vectors."""
    g = g[..., None] if len(layouts[1].shape) == 1 else g
    return g[..., None, :] if len(layouts[0].shape) == 1 else g


def _matmul_left(full: Tensor, b: Tensor) -> Any:
    return full @ (b[None] if b.ndim == 1 else b.mT)


def _matmul_right(full: Tensor, a: Tensor, layouts: Any) -> Any:
    rank = len(layouts[1].shape)
    if rank > 2:
        return (a[:, None] if a.ndim == 1 else a.mT) @ full
    gradient = _weight(full, a, layouts[1])
    return gradient if rank == 2 else gradient[:, 0]


_SLOPES: dict[str, Formula] = {
    "relu": activations.relu_grad,
    "gelu": activations.gelu_grad,
    "gelu_tanh": activations.gelu_tanh_grad,
}


def _before_activation(g: Tensor, x: Tensor, weight: Tensor, bias: Any, activation: str) -> Any:
    """The gradient of x @ weight + bias, which is computed again."""
    if activation == "none":
        return g
    return op.cast(_SLOPES[activation](g, widened(op.linear(x, weight, bias))), dtype=g.dtype)


def _before_relu(g: Tensor, out: Tensor, x: Tensor, weight: Tensor, bias: Any, layouts: Any) -> Any:
    """The result shows where relu cut, unless a residual was added to it."""
    hidden = any(layout is not None for layout in layouts[3:])
    return (
        _before_activation(g, x, weight, bias, "relu") if hidden else activations.relu_grad(g, out)
    )


def _linear(inner: Formula) -> Rule:
    """`inner` is the gradient before the activation."""
    return Rule(
        lambda inner, weight: inner @ weight.mT,
        lambda inner, x, layouts: _weight(inner, x, layouts[1]),
        lambda inner: inner,
        lambda g: g,
        inner=inner,
    )


_LINEAR = {"none": _linear(lambda g: g), "relu": _linear(_before_relu)}
_ACTIVATED_LINEAR = _linear(_before_activation)


def _linear_rule(keywords: Mapping[str, Any]) -> Rule:
    return _LINEAR.get(keywords.get("activation", "none"), _ACTIVATED_LINEAR)


def _convolution(*partials: Formula, **shared: Formula) -> Rule:
    def steps(stride: Any, padding: Any, dilation: Any, groups: int) -> dict[str, Any]:
        return {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}

    return Rule(*partials, wide=False, steps=steps, **shared)


def _input_grad(grad: Tensor, weight: Tensor, x: Layout, steps: dict[str, Any]) -> Any:
    return op.conv2d_input_grad(grad, weight, input_size=x.shape[2:], **steps)


def _weight_grad(x: Tensor, grad: Tensor, weight: Layout, steps: dict[str, Any]) -> Any:
    return op.conv2d_weight_grad(x, grad, kernel_size=weight.shape[2:], **steps)


def _window(kernel_size: Any, stride: Any, padding: Any) -> dict[str, Any]:
    return {"kernel_size": kernel_size, "stride": stride, "padding": padding}


RULES: dict[str, Any] = {
    "relu": Rule(activations.relu_grad),
    "sigmoid": Rule(activations.sigmoid_grad, wide=True),
    "gelu": Rule(activations.gelu_grad, wide=True),
    "gelu_tanh": Rule(activations.gelu_tanh_grad, wide=True),
    "softmax": Rule(activations.softmax_grad, wide=True),
    "log_softmax": Rule(activations.log_softmax_grad, wide=True),
    "cross_entropy": Rule(_cross_entropy, None, wide=True),
    "matmul": Rule(_matmul_left, _matmul_right, full=_as_matrices),
    "linear": _linear_rule,
    "feed_forward": Rule(
        lambda inner, weight1: inner @ weight1.mT,
        lambda inner, x, layouts: _weight(inner, x, layouts[1]),
        lambda inner: inner,
        lambda g, hidden, layouts: _weight(g, hidden, layouts[3]),
        lambda g: g,
        lambda g: g,
        hidden=lambda x, weight1, bias1, activation: op.linear(
            x, weight1, bias1, activation=activation
        ),
        inner=lambda g, x, weight1, bias1, weight2, activation: _before_activation(
            g @ weight2.mT, x, weight1, bias1, activation
        ),
    ),
    "attention": attention.RULE,
    "layer_norm": Rule(
        normalized_grad,
        lambda g, normal: g * normal,
        lambda g: g,
        centred=lambda x: x - row_mean(x),
        inverse=lambda centred, epsilon: op.rsqrt(row_mean(centred * centred) + epsilon),
        normal=lambda centred, inverse: centred * inverse,
        wide=True,
    ),
    "batch_norm": Rule(
        lambda g, scale: g * per_channel(scale, g),
        lambda total, scale: -total * scale,
        lambda moment, scale, inverse: moment * scale * (inverse * inverse * -0.5),
        lambda moment, inverse: moment * inverse,
        lambda total: total,
        inverse=lambda variance, epsilon: op.rsqrt(variance + epsilon),
        scale=lambda inverse, weight: inverse if weight is None else inverse * weight,
        total=channel_sum,
        moment=lambda g, x, mean: channel_sum(g * (x - per_channel(mean, g))),
        wide=True,
    ),
    "conv2d": _convolution(
        lambda g, weight, layouts, steps: _input_grad(g, weight, layouts[0], steps),
        lambda g, x, layouts, steps: _weight_grad(x, g, layouts[1], steps),
        channel_sum,
    ),
    "conv2d_input_grad": _convolution(
        lambda g, weight, steps: op.conv2d(g, weight, **steps),
        lambda g, grad, layouts, steps: _weight_grad(g, grad, layouts[1], steps),
    ),
    "max_pool2d": Rule(
        lambda g, x, window, dilation: op.max_pool2d_grad(x, g, dilation=dilation, **window),
        window=_window,
    ),
    "avg_pool2d": Rule(
        lambda g, layouts, window, count_include_pad: op.avg_pool2d_grad(
            g, input_size=layouts[0].shape[2:], count_include_pad=count_include_pad, **window
        ),
        window=_window,
    ),
}
