"""Layer, batch, group and instance normalisation."""

import math
from typing import Any

from framework_core.array_api.manipulation import moveaxis
from framework_core.bridges.paddle.kernels.table import Ints, Outs, backward, cast, filled, lowers
from framework_core.core.formula import reshaped, widened
from framework_core.core.tensor import Tensor
from framework_core.core.tensor import ops as o


def _moments(x: Tensor, axes: Ints) -> tuple[Any, Any]:
    wide = widened(x)
    mean = o.mean(wide, axes=axes, keepdims=True)
    centred = wide - mean
    return mean, o.mean(centred * centred, axes=axes, keepdims=True)


def _as_rows(x: Tensor, first: int, *parameters: Tensor | None) -> list[Any]:
    rows = reshaped(x, (math.prod(x.shape[:first]), math.prod(x.shape[first:])))
    return [rows, *(p if p is None else reshaped(p, (p.size,)) for p in parameters)]


def _like(results: Any, operands: Any) -> list[Any]:
    pairs = zip(results, operands, strict=True)
    return [y if y is None else cast(reshaped(y, x.shape), x.dtype) for y, x in pairs]


@lowers("layer_norm")
def _layer_norm(
    x: Tensor, scale: Tensor | None, bias: Tensor | None, epsilon: float, first: int
) -> Any:
    operands = _as_rows(x, first, scale, bias)
    (y,) = _like([o.layer_norm(*operands, epsilon=epsilon)], [x])
    return y, *(reshaped(each, x.shape[:first]) for each in _moments(operands[0], (1,)))


@lowers("layer_norm_grad")
def _layer_norm_grad(
    x: Tensor, scale: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor,
    g: Tensor, epsilon: float, first: int, *, outs: Outs,
) -> Any:  # fmt: skip
    operands, g = _as_rows(x, first, scale, bias), _as_rows(g, first)[0]
    return _like(backward("layer_norm", g, operands, outs, epsilon=epsilon), (x, scale, bias))


def _channels_first(x: Tensor, order: str) -> Tensor:
    return moveaxis(x, -1, 1) if order.endswith("C") and x.ndim > 2 else x


def _restored(x: Any, order: str) -> Any:
    return moveaxis(x, 1, -1) if x is not None and order.endswith("C") and x.ndim > 2 else x


@lowers("batch_norm")
def _batch_norm(
    x: Tensor, mean: Tensor, variance: Tensor, scale: Tensor | None, bias: Tensor | None,
    is_test: bool, momentum: float, epsilon: float, order: str, is_frozen: bool, is_trained: bool,
) -> Any:  # fmt: skip
    """It also gives the running statistics, and the batch's mean and inverse deviation."""
    x, nothing = _channels_first(x, order), mean[:0]
    used, statistics = [mean, variance], [mean, variance, nothing, nothing]
    if x.size and not is_frozen and (is_trained or not is_test):
        if x.size == mean.size:  # Paddle passes a single value for each channel through
            return _restored(x, order), mean, variance, filled(mean), filled(mean), nothing
        used = [reshaped(each, mean.shape) for each in _moments(x, (0, *range(2, x.ndim)))]
        pairs = zip((mean, variance), used, strict=True)
        running = [cast(old * momentum + new * (1 - momentum), old.dtype) for old, new in pairs]
        statistics = [*running, used[0], o.rsqrt(used[1] + epsilon)]
    y = cast(o.batch_norm(x, *used, scale, bias, epsilon=epsilon), x.dtype)
    return _restored(y, order), *statistics, nothing


@lowers("batch_norm_grad")
def _batch_norm_grad(
    x: Tensor, scale: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor,
    batch_mean: Tensor, inverse: Tensor, reserve: Any, g: Tensor, momentum: float, epsilon: float,
    order: str, is_test: bool, is_frozen: bool, is_trained: bool, *, outs: Outs,
) -> Any:  # fmt: skip
    x, g = _channels_first(x, order), _channels_first(g, order)
    if not x.size or is_frozen or (is_test and not is_trained):
        wanted = (outs[0], False, False, *outs[1:])
        dx, _, _, *rest = backward(
            "batch_norm", g, [x, mean, variance, scale, bias], wanted, epsilon=epsilon
        )
        return _restored(dx, order), *rest
    if x.size == x.shape[1]:
        return _restored(g, order), filled(inverse), filled(inverse)
    axes, each = (0, *range(2, x.ndim)), (x.shape[1], *[1] * (x.ndim - 2))
    normal = (widened(x) - reshaped(batch_mean, each)) * reshaped(inverse, each)
    g = widened(g)
    moment, total = o.sum(g * normal, axes=axes), o.sum(g, axes=axes)
    share = x.shape[1] / x.size
    centred = g - reshaped(total * share, each) - normal * reshaped(moment * share, each)
    dx = centred * reshaped(inverse if scale is None else inverse * scale, each)
    return _restored(cast(dx, x.dtype), order), moment, total


def _as_groups(x: Tensor, groups: int) -> Tensor:
    """One row for each group of each sample."""
    return reshaped(x, (x.shape[0] * groups, math.prod(x.shape[1:]) // groups))


def _per_channel(parameter: Tensor, x: Tensor) -> Tensor:
    return reshaped(parameter, (parameter.size, *[1] * (x.ndim - 2)))


@lowers("group_norm")
def _group_norm(
    x: Tensor, scale: Tensor | None, bias: Tensor | None, epsilon: float, groups: int, order: str
) -> Any:
    dtype, x = x.dtype, _channels_first(widened(x), order)
    rows = _as_groups(x, groups)
    y = reshaped(o.layer_norm(rows, epsilon=epsilon), x.shape)
    y = y if scale is None else y * _per_channel(scale, x)
    y = y if bias is None else y + _per_channel(bias, x)
    moments = (reshaped(each, (x.shape[0], groups)) for each in _moments(rows, (1,)))
    return _restored(cast(y, dtype), order), *moments


@lowers("group_norm_grad")
def _group_norm_grad(
    x: Tensor, scale: Tensor | None, bias: Tensor | None, y: Any, mean: Any, variance: Any,
    g: Tensor, epsilon: float, groups: int, order: str,
) -> Any:  # fmt: skip
    x, g = _channels_first(x, order), _channels_first(widened(g), order)
    rows, axes = _as_groups(widened(x), groups), (0, *range(2, x.ndim))
    normal = reshaped(o.layer_norm(rows, epsilon=epsilon), x.shape)
    inner = _as_groups(g if scale is None else g * _per_channel(scale, x), groups)
    found = [*backward("layer_norm", inner, [rows], epsilon=epsilon)]
    found += [None if scale is None else o.sum(g * normal, axes=axes)]
    found += [None if bias is None else o.sum(g, axes=axes)]
    dx, *rest = _like(found, (x, scale, bias))
    return _restored(dx, order), *rest


@lowers("instance_norm")
def _instance_norm(x: Tensor, scale: Tensor | None, bias: Tensor | None, epsilon: float) -> Any:
    y, mean, variance = _group_norm(x, scale, bias, epsilon, x.shape[1], "NCHW")
    return y, *(reshaped(each, (mean.size,)) for each in (mean, o.rsqrt(variance + epsilon)))


@lowers("instance_norm_grad")
def _instance_norm_grad(
    x: Tensor, scale: Tensor | None, bias: Tensor | None, mean: Any, inverse: Any, g: Tensor,
    epsilon: float,
) -> Any:  # fmt: skip
    return _group_norm_grad(x, scale, bias, None, None, None, g, epsilon, x.shape[1], "NCHW")
