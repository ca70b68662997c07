"""The operations that neural networks are made of. Images are [batch, channels, height, width]."""

import math
from collections.abc import Sequence
from typing import Any

from device_sdk.host import InvalidArgumentError, dtypes
from device_sdk.host.arguments import one_of
from framework_core import random
from framework_core.array_api.manipulation import broadcast_to
from framework_core.array_api.statistics import narrowed
from framework_core.autograd import no_grad
from framework_core.core.arguments import checked
from framework_core.core.formula import reshaped, widened
from framework_core.core.tensor import Tensor, op, ops
from framework_core.lowering import activations, reductions
from framework_core.lowering.checks import require
from framework_core.lowering.indexing import as_indices, nonnegative
from framework_core.lowering.losses import counted_labels, huber, logistic_loss
from framework_core.lowering.normalization import batch_moments, moving_average
from framework_core.lowering.random import rescaled

__all__ = [
    "attention",
    "avg_pool2d",
    "batch_norm",
    "binary_cross_entropy_with_logits",
    "conv2d",
    "cross_entropy",
    "dropout",
    "embedding",
    "feed_forward",
    "gelu",
    "gelu_tanh",
    "huber_loss",
    "l1_loss",
    "layer_norm",
    "leaky_relu",
    "linear",
    "log_softmax",
    "max_pool2d",
    "mse_loss",
    "relu",
    "sigmoid",
    "silu",
    "softmax",
    "top_k",
]

#: One number for both axes, or (height, width). Padding may also be (top, left, bottom, right).
Size = int | Sequence[int]

relu, sigmoid, gelu, gelu_tanh = ops.relu, ops.sigmoid, ops.gelu, ops.gelu_tanh


@checked
def leaky_relu(x: Tensor, /, *, slope: float = 0.01) -> Tensor:
    return narrowed(activations.leaky_relu(widened(x), slope), x)


def silu(x: Tensor, /) -> Tensor:
    return narrowed(activations.silu(widened(x)), x)


def softmax(x: Tensor, /, *, axis: int = -1) -> Tensor:
    return op.softmax(x, axis=axis)


def log_softmax(x: Tensor, /, *, axis: int = -1) -> Tensor:
    return op.log_softmax(x, axis=axis)


@checked
def top_k(x: Tensor, /, k: int, *, axis: int = -1) -> tuple[Tensor, Tensor]:
    """The `k` largest values, or all if there are fewer, largest first; and their positions."""
    require(isinstance(k, int) and k >= 0, f"k must be an integer from 0 on, not {k!r}")
    return reductions.top_k(x, k, axis, largest=True)


def layer_norm(
    x: Tensor, /, weight: Tensor | None = None, bias: Tensor | None = None, *, epsilon: float = 1e-5
) -> Tensor:
    """Normalises over the last axis."""
    return op.layer_norm(x, weight, bias, epsilon=epsilon)


def _spread(residual: Tensor | None, x: Tensor, weight: Tensor) -> Tensor | None:
    """The residual with the result's shape, where it has several leading axes to repeat along."""
    if residual is not None and x.ndim > 2:
        return broadcast_to(residual, (*x.shape[:-1], *weight.shape[-1:]))
    return residual


@checked
def linear(
    x: Tensor,
    /,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    residual: Tensor | None = None,
    activation: str = "none",
) -> Tensor:
    """`activation(x @ weight + bias) + residual`, with `weight` of shape [inputs, outputs]."""
    return op.linear(x, weight, bias, _spread(residual, x, weight), activation=activation)


@checked
def feed_forward(
    x: Tensor,
    /,
    weight1: Tensor,
    bias1: Tensor | None,
    weight2: Tensor,
    bias2: Tensor | None = None,
    *,
    activation: str,
    residual: Tensor | None = None,
) -> Tensor:
    """`activation(x @ weight1 + bias1) @ weight2 + bias2 + residual`."""
    residual = _spread(residual, x, weight2)
    return op.feed_forward(x, weight1, bias1, weight2, bias2, residual, activation=activation)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    /,
    mask: Tensor | None = None,
    *,
    residual: Tensor | None = None,
    scale: float | None = None,
    causal: bool = False,
) -> Tensor:
    """Scaled dot-product attention, plus `residual`.

    `mask` is added to the scores, and `scale` is 1 / sqrt(depth) unless it is given.
    """
    return op.attention(query, key, value, mask, residual, scale=scale, causal=causal)


def conv2d(
    x: Tensor,
    /,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: Size = 1,
    padding: Size = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Tensor:
    """`weight` is [filters, channels / groups, height, width]."""
    return op.conv2d(
        x, weight, bias, stride=stride, padding=padding, dilation=dilation, groups=groups
    )


def max_pool2d(
    x: Tensor,
    /,
    kernel_size: Size,
    *,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
) -> Tensor:
    """The stride is the kernel's size unless it is given."""
    return op.max_pool2d(
        x, kernel_size=kernel_size, stride=stride, padding=padding, dilation=dilation
    )


def avg_pool2d(
    x: Tensor,
    /,
    kernel_size: Size,
    *,
    stride: Size | None = None,
    padding: Size = 0,
    count_include_pad: bool = True,
) -> Tensor:
    """The stride is the kernel's size unless it is given."""
    return op.avg_pool2d(
        x,
        kernel_size=kernel_size,
        stride=stride,
        padding=padding,
        count_include_pad=count_include_pad,
    )


@checked
def batch_norm(
    x: Tensor,
    /,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    training: bool = False,
    momentum: float = 0.1,
    epsilon: float = 1e-5,
) -> Tensor:
    """Normalises each channel of x[batch, channels, ...].

    Training uses the batch's statistics, and moves the running ones towards them by `momentum`.
    """
    wide, mean, variance = widened(x), running_mean, running_var
    if training:
        if x.ndim < 2 or not x.shape[1:2] == mean.shape == variance.shape:
            raise InvalidArgumentError("x must be [batch, channels, ...], the others [channels]")
        count = x.shape[0] * math.prod(x.shape[2:])
        if count < 2:
            raise InvalidArgumentError("training needs two values for each channel")
        mean, variance = batch_moments(wide)
    y = op.batch_norm(wide, mean, variance, weight, bias, epsilon=epsilon)
    if training:
        with no_grad():
            unbiased = variance * (count / (count - 1))
            for running, new in ((running_mean, mean), (running_var, unbiased)):
                running[...] = moving_average(running, new, 1 - momentum)
    return y if wide is x else op.cast(y, dtype=x.dtype)


@checked
def embedding(indices: Tensor, /, weight: Tensor) -> Tensor:
    """The rows of `weight` that `indices` names. A negative index counts from the end."""
    return op.take(weight, indices, axis=0)


@checked
def dropout(
    x: Tensor, /, probability: float = 0.5, *, generator: random.Generator | None = None
) -> Tensor:
    """Zeroes each element with this probability, and scales the others to keep the mean."""
    if probability == 0:
        return x
    dropped = random.bernoulli(x.shape, probability, device=x.device, generator=generator)
    return op.where(dropped, 0.0, rescaled(x, probability))


# Losses are computed in at least float32. `reduction` is "mean", "sum" or "none".


def _reduced(losses: Tensor, reduction: str) -> Tensor:
    one_of(reduction, ("mean", "sum", "none"), "reduction")
    result: Tensor = losses if reduction == "none" else getattr(ops, reduction)(losses)
    return result


def _paired(x: Tensor, target: Tensor) -> tuple[Any, Any]:
    """Broadcasting [n] against [n, 1] would give a loss that merely looks right."""
    require(x.shape == target.shape, "the shapes must be the same")
    x = widened(x)
    return x, widened(target) if target.dtype in dtypes.FLOATS else op.cast(target, dtype=x.dtype)


@checked
def cross_entropy(
    logits: Tensor,
    /,
    target: Tensor,
    *,
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Tensor:
    """`logits` is [..., classes], and `target` is [...] and holds class numbers.

    Targets equal to `ignore_index` count for nothing, in the mean too. Any other target outside
    the classes raises `IndexError`, at the latest when the stream is waited for.
    """
    if not logits.ndim or logits.shape[:-1] != target.shape or target.dtype not in dtypes.INTEGERS:
        raise InvalidArgumentError("target must hold one integer for each row of logits")
    if not 0 <= label_smoothing <= 1:
        raise InvalidArgumentError(f"label_smoothing must be from 0 to 1, not {label_smoothing}")
    classes = logits.shape[-1]
    rows = reshaped(widened(logits), (target.size, classes))
    labels, counted = as_indices(reshaped(target, (target.size,))), None
    if ignore_index is None:
        labels = nonnegative(labels, classes)
    else:
        counted, labels = counted_labels(labels, classes, ignore_index)
    losses = op.cross_entropy(rows, labels)
    if label_smoothing:
        uniform = op.mean(op.log_softmax(rows), axes=1)
        losses = losses * (1 - label_smoothing) - uniform * label_smoothing
    if counted is not None:
        losses = op.where(counted, losses, 0.0)
        if reduction == "mean":
            return _reduced(losses, "sum") / _reduced(op.cast(counted, dtype=losses.dtype), "sum")
    return _reduced(reshaped(losses, target.shape), reduction)


@checked
def binary_cross_entropy_with_logits(
    logits: Tensor, /, target: Tensor, *, reduction: str = "mean"
) -> Tensor:
    """`target` holds probabilities."""
    return _reduced(logistic_loss(*_paired(logits, target)), reduction)


@checked
def mse_loss(x: Tensor, /, target: Tensor, *, reduction: str = "mean") -> Tensor:
    error = op.subtract(*_paired(x, target))
    return _reduced(error * error, reduction)


@checked
def l1_loss(x: Tensor, /, target: Tensor, *, reduction: str = "mean") -> Tensor:
    return _reduced(abs(op.subtract(*_paired(x, target))), reduction)


@checked
def huber_loss(
    x: Tensor, /, target: Tensor, *, delta: float = 1.0, reduction: str = "mean"
) -> Tensor:
    """Half the squared error up to `delta`, and linear beyond it."""
    if not delta > 0:
        raise InvalidArgumentError(f"delta must be above 0, not {delta}")
    return _reduced(huber(op.subtract(*_paired(x, target)), delta), reduction)
