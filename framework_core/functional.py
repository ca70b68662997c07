"""The operations that neural networks are made of."""

from framework_core.tensor import Tensor, ops

__all__ = [
    "attention",
    "gelu",
    "gelu_tanh",
    "layer_norm",
    "linear",
    "log_softmax",
    "relu",
    "sigmoid",
    "softmax",
]

relu, sigmoid, gelu, gelu_tanh = ops.relu, ops.sigmoid, ops.gelu, ops.gelu_tanh


def softmax(x: Tensor, /, *, axis: int = -1) -> Tensor:
    result: Tensor = ops.softmax(x, axis=axis)
    return result


def log_softmax(x: Tensor, /, *, axis: int = -1) -> Tensor:
    result: Tensor = ops.log_softmax(x, axis=axis)
    return result


def layer_norm(
    x: Tensor, /, weight: Tensor | None = None, bias: Tensor | None = None, *, epsilon: float = 1e-5
) -> Tensor:
    """Normalises over the last axis."""
    result: Tensor = ops.layer_norm(x, weight, bias, epsilon=epsilon)
    return result


def linear(
    x: Tensor, /, weight: Tensor, bias: Tensor | None = None, *, activation: str = "none"
) -> Tensor:
    """`activation(x @ weight + bias)`, with `weight` of shape [inputs, outputs]."""
    result: Tensor = ops.linear(x, weight, bias, activation=activation)
    return result


def attention(
    query: Tensor, key: Tensor, value: Tensor, /, mask: Tensor | None = None, *,
    scale: float | None = None, causal: bool = False,
) -> Tensor:  # fmt: skip
    """Scaled dot-product attention. `mask` is added to the scores; `scale` is 1 / sqrt(depth)."""
    result: Tensor = ops.attention(query, key, value, mask, scale=scale, causal=causal)
    return result
