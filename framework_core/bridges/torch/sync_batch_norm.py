"""The steps of `nn.SyncBatchNorm`, which PyTorch has for GPUs alone. Channels are on axis 1."""

from collections.abc import Callable
from typing import Any

import torch


def _wide(x: Any) -> Any:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _others(x: Any) -> list[int]:
    return [0, *range(2, x.ndim)]


def _along(values: Any, x: Any) -> Any:
    """One value for each channel, to broadcast with `x`."""
    return values.reshape(-1, *[1] * (x.ndim - 2))


def _statistics(x: Any, epsilon: float) -> tuple[Any, Any]:
    variance, mean = torch.var_mean(_wide(x), _others(x), correction=0)
    return mean, (variance + epsilon).rsqrt()


def _gathered(
    x: Any,
    means: Any,
    inverses: Any,
    running_mean: Any,
    running_variance: Any,
    momentum: float,
    epsilon: float,
    counts: Any,
) -> tuple[Any, Any]:
    """From a row of statistics for each rank. It also updates the running ones."""
    counts = counts.to(means.dtype)[:, None]
    total = counts.sum()
    mean = (means * counts).sum(0) / total
    squares = ((inverses.pow(-2) - epsilon + (means - mean).square()) * counts).sum(0)
    for running, new in ((running_mean, mean), (running_variance, squares / (total - 1))):
        if running is not None:
            running.copy_(_wide(running) * (1 - momentum) + new * momentum)
    return mean, (squares / total + epsilon).rsqrt()


def _normalized(x: Any, weight: Any, bias: Any, mean: Any, inverse: Any, epsilon: float) -> Any:
    y = (x - _along(mean, x)) * _along(inverse if weight is None else inverse * weight, x)
    return (y if bias is None else y + _along(bias, x)).to(x.dtype)


def _sums(g: Any, x: Any, mean: Any, inverse: Any, weight: Any, *wanted: bool) -> tuple[Any, ...]:
    """This rank's part of what the input's gradient needs, and the parameters' gradients."""
    plain, centred = _wide(g).sum(_others(x)), (g * (x - _along(mean, x))).sum(_others(x))
    dtype = mean.dtype if weight is None else weight.dtype
    return plain, centred, (centred * inverse).to(dtype), plain.to(dtype, copy=True)


def _input_gradient(
    g: Any, x: Any, mean: Any, inverse: Any, weight: Any, plain: Any, centred: Any, counts: Any
) -> Any:
    total = counts.sum()
    slope = _along(inverse.square() * centred / total, x)
    rest = g - _along(plain / total, x) - (x - _along(mean, x)) * slope
    return (rest * _along(inverse if weight is None else inverse * weight, x)).to(x.dtype)


KERNELS: dict[str, Callable[..., Any]] = {
    "batch_norm_stats": _statistics,
    "batch_norm_gather_stats_with_counts": _gathered,
    "batch_norm_elemt": _normalized,
    "batch_norm_backward_reduce": _sums,
    "batch_norm_backward_elemt": _input_gradient,
}
