"""Activations and their gradients. A caller widens half types, so that a result is rounded once."""

import math
from typing import Any

from framework_core.core.tensor import Tensor, op


def leaky_relu(x: Tensor, slope: Any) -> Tensor:
    return op.where(x > 0, x, x * slope)


def elu(x: Tensor, alpha: float) -> Tensor:
    return op.where(x > 0, x, op.expm1(x) * alpha)


def hard_sigmoid(x: Tensor, slope: float, offset: float) -> Tensor:
    return op.clip(x * slope + offset, 0.0, 1.0)


def silu(x: Tensor) -> Tensor:
    return x * op.sigmoid(x)


def silu_grad(g: Tensor, x: Tensor) -> Tensor:
    gate = op.sigmoid(x)
    return g * gate * (x * (1 - gate) + 1)


def relu_grad(g: Tensor, out: Tensor) -> Tensor:
    return op.where(out <= 0, 0.0, g)


def sigmoid_grad(g: Tensor, out: Tensor) -> Tensor:
    return g * out * (1 - out)


def gelu_grad(g: Tensor, x: Tensor) -> Tensor:
    density = op.exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    return g * (op.erf(x * math.sqrt(0.5)) * 0.5 + 0.5 + x * density)


def gelu_tanh_grad(g: Tensor, x: Tensor) -> Tensor:
    twice, square = 2 * math.sqrt(2 / math.pi), x * x
    gate = op.sigmoid(x * (square * (twice * 0.044715) + twice))
    return g * (gate + gate * (1 - gate) * x * (square * (3 * twice * 0.044715) + twice))


def softmax_grad(g: Tensor, out: Tensor, axis: Any) -> Tensor:
    return out * (g - op.sum(g * out, axes=axis, keepdims=True))


def log_softmax_grad(g: Tensor, out: Tensor, axis: Any) -> Tensor:
    return g - op.exp(out) * op.sum(g, axes=axis, keepdims=True)
