"""Layer, RMS, batch and group normalisation. Statistics and gradients of half types are float32."""

import math
from collections.abc import Sequence
from typing import Any

from device_sdk.host import Shape
from framework_core.core.formula import reshaped, widened
from framework_core.core.tensor import Tensor, op
from framework_core.lowering.basics import cast, channel_sum, merged, per_channel
from framework_core.lowering.checks import require


def moments(x: Tensor, axes: Shape, *, keepdims: bool = False) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance, over axes that are not negative."""
    x = widened(x)
    mean = op.mean(x, axes=axes, keepdims=keepdims)
    kept = tuple(1 if axis in axes else n for axis, n in enumerate(x.shape))
    # The variance does not change with the centre at the mean, so no gradient goes that way.
    centred = x - reshaped(mean.detach(), kept)
    return mean, op.mean(centred * centred, axes=axes, keepdims=keepdims)


def row_mean(x: Tensor) -> Tensor:
    return op.mean(x, axes=-1, keepdims=True)


def normalized_grad(g: Tensor, weight: Any, normal: Tensor, inverse: Tensor) -> Tensor:
    """Of x in `normal * weight`, where `normal` is `(x - mean) * inverse` along the last axis."""
    g = g if weight is None else g * weight
    return (g - row_mean(g) - normal * row_mean(g * normal)) * inverse


def layer_norm(x: Tensor, first: int, weight: Any, bias: Any, epsilon: float) -> Tensor:
    """Over the axes from `first` on."""
    factors = (None if p is None else merged(p) for p in (weight, bias))
    y = cast(op.layer_norm(merged(x, first), *factors, epsilon=epsilon), x.dtype)
    return y if y.shape == x.shape else reshaped(y, x.shape)


def layer_statistics(x: Tensor, first: int, epsilon: float) -> tuple[Tensor, Tensor]:
    """The mean and the inverse deviation, with the rank of `x`."""
    mean, variance = moments(x, tuple(range(first, x.ndim)), keepdims=True)
    return mean, op.rsqrt(variance + epsilon)


def layer_norm_grad(
    g: Tensor, x: Tensor, weight: Any, statistics: Sequence[Tensor], wanted: Sequence[bool]
) -> list[Tensor | None]:
    """Those of x, the weight and the bias. `g` and `x` have the normalised axes as one."""
    g, leading = widened(g), tuple(range(g.ndim - 1))
    mean, inverse = (widened(reshaped(s, (*x.shape[:-1], 1))) for s in statistics)
    normal = (widened(x) - mean) * inverse
    weight = None if weight is None else widened(merged(weight))
    return [
        normalized_grad(g, weight, normal, inverse) if wanted[0] else None,
        op.sum(g * normal, axes=leading) if wanted[1] else None,
        op.sum(g, axes=leading) if wanted[2] else None,
    ]


def rms_norm(x: Tensor, first: int, weight: Any, epsilon: float) -> Tensor:
    """Over the axes from `first` on."""
    y = op.rms_norm(merged(x, first), None if weight is None else merged(weight), epsilon=epsilon)
    return y if y.shape == x.shape else reshaped(y, x.shape)


def inverse_rms(x: Tensor, first: int, epsilon: float) -> Tensor:
    """With the rank of `x`."""
    wide = widened(x)
    return op.rsqrt(op.mean(wide * wide, axes=tuple(range(first, x.ndim)), keepdims=True) + epsilon)


def rms_norm_grad(
    g: Tensor, x: Tensor, weight: Any, inverse: Tensor, wanted: Sequence[bool]
) -> list[Tensor | None]:
    """Those of x and the weight. `g` and `x` have the normalised axes as one."""
    g, inverse = widened(g), widened(reshaped(inverse, (*x.shape[:-1], 1)))
    normal = widened(x) * inverse
    scaled = g if weight is None else g * widened(merged(weight))
    return [
        (scaled - normal * row_mean(scaled * normal)) * inverse if wanted[0] else None,
        op.sum(g * normal, axes=tuple(range(g.ndim - 1))) if wanted[1] else None,
    ]


def batch_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """Those of each channel."""
    return moments(x, (0, *range(2, x.ndim)))


def moving_average(old: Tensor, new: Tensor, kept: float) -> Tensor:
    average: Tensor = widened(old) * kept + new * (1 - kept)
    return cast(average, old.dtype)


def batch_norm_grad(
    g: Tensor, x: Tensor, weight: Any, mean: Tensor, inverse: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Those of x, the weight and the bias, where the statistics are the batch's own."""
    g, share = widened(g), x.shape[1] / x.size
    normal = (widened(x) - per_channel(mean, x)) * per_channel(inverse, x)
    moment, total = channel_sum(g * normal), channel_sum(g)
    centred = g - per_channel(total * share, x) - normal * per_channel(moment * share, x)
    return centred * per_channel(inverse if weight is None else inverse * weight, x), moment, total


def grouped(x: Tensor, groups: int) -> Tensor:
    """[batch, groups, the elements of a group]."""
    require(x.ndim >= 2, "the input needs axes for the batch and the channels")
    batch, channels = x.shape[:2]
    require(groups > 0 and channels % groups == 0, f"{channels} channels make no {groups} groups")
    return reshaped(x, (batch, groups, math.prod(x.shape[1:]) // groups))


def group_norm(x: Tensor, groups: int, weight: Any, bias: Any, epsilon: float) -> Tensor:
    """The weight and the bias are for each channel. Instance norm has a group for each channel."""
    y = reshaped(op.layer_norm(grouped(widened(x), groups), epsilon=epsilon), x.shape)
    y = y if weight is None else y * per_channel(weight, x)
    return cast(y if bias is None else y + per_channel(bias, x), x.dtype)


def group_norm_grad(
    g: Tensor, x: Tensor, groups: int, weight: Any, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Those of x, the weight and the bias."""
    g, x = widened(g), grouped(widened(x), groups)
    mean, inverse = layer_statistics(x, 2, epsilon)
    normal = (x - mean) * inverse
    scaled = g if weight is None else g * per_channel(weight, g)
    of_x = normalized_grad(grouped(scaled, groups), None, normal, inverse)
    return of_x, channel_sum(g * reshaped(normal, g.shape)), channel_sum(g)
