"""Layer, batch, group and instance normalisation."""

from typing import Any

from framework_core.array_api.creation import zeros_like
from framework_core.bridges.paddle.kernels.common import backward, channels_first, in_order
from framework_core.bridges.paddle.kernels.table import Group, Outs, lowers
from framework_core.core.tensor import Tensor, op
from framework_core.lowering import normalization as norms
from framework_core.lowering.basics import cast, like_operands, merged


@lowers("layer_norm")
def _layer_norm(x: Tensor, scale: Any, bias: Any, epsilon: float, first: int) -> Any:
    y = norms.layer_norm(x, first, scale, bias, epsilon)
    return y, *norms.moments(x, tuple(range(first, x.ndim)))


@lowers("layer_norm_grad", grouped="mean variance g epsilon first")
def _layer_norm_grad(x: Tensor, scale: Any, bias: Any, rest: Group, *, outs: Outs) -> Any:
    statistics = rest.mean, op.rsqrt(rest.variance + rest.epsilon)
    g, rows = merged(rest.g, rest.first), merged(x, rest.first)
    found = norms.layer_norm_grad(g, rows, scale, statistics, [out is not False for out in outs])
    return like_operands(found, (x, scale, bias))


def _uses_batch(x: Tensor, how: Group) -> bool:
    return bool(x.size and not how.is_frozen and (how.is_trained or not how.is_test))


@lowers("batch_norm", grouped="is_test momentum epsilon order is_frozen is_trained")
def _batch_norm(x: Tensor, mean: Any, variance: Any, scale: Any, bias: Any, how: Group) -> Any:
    """It also gives the running statistics, and the batch's mean and inverse deviation."""
    x, nothing = channels_first(x, how.order), mean[:0]
    used, statistics = (mean, variance), [mean, variance, nothing, nothing]
    if _uses_batch(x, how):
        if x.size == mean.size:  # Paddle passes a single value for each channel through
            return (
                in_order(x, how.order),
                mean,
                variance,
                zeros_like(mean),
                zeros_like(mean),
                nothing,
            )
        used = norms.batch_moments(x)
        pairs = zip((mean, variance), used, strict=True)
        running = [norms.moving_average(old, new, how.momentum) for old, new in pairs]
        statistics = [*running, used[0], op.rsqrt(used[1] + how.epsilon)]
    y = cast(op.batch_norm(x, *used, scale, bias, epsilon=how.epsilon), x.dtype)
    return in_order(y, how.order), *statistics, nothing


_SAVED = "mean variance batch_mean inverse reserve"


@lowers(
    "batch_norm_grad", grouped=f"{_SAVED} g momentum epsilon order is_test is_frozen is_trained"
)
def _batch_norm_grad(x: Tensor, scale: Any, bias: Any, rest: Group, *, outs: Outs) -> Any:
    x, g = channels_first(x, rest.order), channels_first(rest.g, rest.order)
    if not _uses_batch(x, rest):
        operands = [x, rest.mean, rest.variance, scale, bias]
        wanted = (outs[0], False, False, *outs[1:])
        dx, _, _, *others = backward("batch_norm", g, operands, wanted, epsilon=rest.epsilon)
        return in_order(dx, rest.order), *others
    if x.size == x.shape[1]:
        return in_order(g, rest.order), zeros_like(rest.inverse), zeros_like(rest.inverse)
    dx, *others = norms.batch_norm_grad(g, x, scale, rest.batch_mean, rest.inverse)
    return in_order(cast(dx, x.dtype), rest.order), *others


@lowers("group_norm")
def _group_norm(x: Tensor, scale: Any, bias: Any, epsilon: float, groups: int, order: str) -> Any:
    x = channels_first(x, order)
    y = norms.group_norm(x, groups, scale, bias, epsilon)
    return in_order(y, order), *norms.moments(norms.grouped(x, groups), (2,))


@lowers("group_norm_grad", grouped="y mean variance g epsilon groups order")
def _group_norm_grad(x: Tensor, scale: Any, bias: Any, rest: Group) -> Any:
    x, g = channels_first(x, rest.order), channels_first(rest.g, rest.order)
    found = norms.group_norm_grad(g, x, rest.groups, scale, rest.epsilon)
    dx, *others = like_operands(found, (x, scale, bias))
    return in_order(dx, rest.order), *others


@lowers("instance_norm")
def _instance_norm(x: Tensor, scale: Any, bias: Any, epsilon: float) -> Any:
    y, mean, variance = _group_norm(x, scale, bias, epsilon, x.shape[1], "NCHW")
    return y, merged(mean), merged(op.rsqrt(variance + epsilon))


@lowers("instance_norm_grad", grouped="mean inverse g epsilon")
def _instance_norm_grad(x: Tensor, scale: Any, bias: Any, rest: Group) -> Any:
    found = norms.group_norm_grad(rest.g, x, x.shape[1], scale, rest.epsilon)
    return like_operands(found, (x, scale, bias))
