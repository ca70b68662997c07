"""Convolution and pooling in two dimensions."""

from typing import Any

from framework_core.bridges.paddle.kernels.common import Ints, channels_first, in_order
from framework_core.bridges.paddle.kernels.table import Group, Outs, lowers
from framework_core.core.tensor import Tensor, op
from framework_core.lowering import pooling
from framework_core.lowering.convolution import Convolution
from framework_core.lowering.windows import Axis, planar, sliding

_PLAIN = "strides pads algorithm dilations groups order"
_DEPTHWISE = "strides pads algorithm groups dilations order"
_TRANSPOSED = "strides pads extra size algorithm groups dilations order"
_POOL = "kernel strides pads ceil exclusive order kind whole adaptive algorithm"


def _axes(size: Ints, kernel: Ints, how: Group, dilations: Ints = (1, 1)) -> list[Axis]:
    """Paddle lists both ends of one axis together, and ignores the dilations under SAME."""
    if how.algorithm == "SAME":
        return [axis.same() for axis in sliding(size, kernel, how.strides)]
    pads = (0, 0) if how.algorithm == "VALID" else how.pads
    before, after = (pads, pads) if len(pads) == 2 else (pads[::2], pads[1::2])
    return sliding(size, kernel, how.strides, dilations, before, after)


def _described(size: Ints, weight: Tensor, how: Group) -> Convolution:
    return Convolution(_axes(size, weight.shape[2:], how, how.dilations), how.groups)


@lowers("conv2d", grouped=_PLAIN)
@lowers("depthwise_conv2d", grouped=_DEPTHWISE)
def _conv(x: Tensor, weight: Tensor, how: Group) -> Any:
    x = channels_first(x, how.order)
    y = _described(x.shape[2:], weight, how).forward(x, weight, using=op.conv2d)
    return in_order(y, how.order)


@lowers("conv2d_transpose", grouped=_TRANSPOSED)
def _transposed(x: Tensor, weight: Tensor, how: Group, *, outs: Outs) -> Any:
    if how.algorithm == "SAME" or outs[0] is None:
        return "its padding is SAME"
    size = outs[0].shape[1:3] if how.order == "NHWC" else outs[0].shape[2:]
    y = _described(size, weight, how).transposed(channels_first(x, how.order), weight)
    return in_order(y, how.order)


@lowers("conv2d_grad", grouped=_PLAIN)
@lowers("depthwise_conv2d_grad", grouped=_DEPTHWISE)
@lowers("conv2d_transpose_grad", grouped=_TRANSPOSED)
def _conv_grad(x: Tensor, weight: Tensor, g: Tensor, how: Group, *, outs: Outs) -> Any:
    transposed, wanted = hasattr(how, "extra"), [out is not False for out in outs]
    if transposed and how.algorithm == "SAME":
        return "its padding is SAME"
    x, g = channels_first(x, how.order), channels_first(g, how.order)
    convolution = _described((g if transposed else x).shape[2:], weight, how)
    if transposed and tuple(axis.windows for axis in convolution.axes) != x.shape[2:]:
        return "its output padding reaches the stride"
    of_x, of_weight = convolution.gradients(g, x, weight, wanted, transposed=transposed)
    return in_order(of_x, how.order), of_weight


def _pool_axes(x: Tensor, how: Group) -> list[Axis] | str:
    """Or why the call is left to the CPU."""
    size = channels_first(x, how.order).shape[2:]
    if how.whole or how.adaptive:
        pairs = list(zip(size, (1, 1) if how.whole else how.kernel, strict=True))
        if any(not count or n % count for n, count in pairs):
            return "its windows differ in size"
        axes = [Axis(n, n // count, n // count) for n, count in pairs]
    else:
        axes = [a.ceiled(always=True) if how.ceil else a for a in _axes(size, how.kernel, how)]
    # The CPU counts no more padding after the image than there is before it.
    overhangs = any(a.overhang or a.after > a.before for a in axes)
    if how.kind == "avg" and not how.exclusive and overhangs:
        return "it counts the padding of a window that overhangs"
    if any(max(a.before, a.after + a.overhang) >= a.kernel for a in axes):
        return "a window holds only padding"
    return axes


@lowers("pool2d", grouped=_POOL)
def _pool(x: Tensor, how: Group) -> Any:
    if isinstance(axes := _pool_axes(x, how), str):
        return axes
    x = channels_first(x, how.order)
    if how.kind == "max":
        return in_order(pooling.max_pool(x, axes), how.order)
    return in_order(pooling.average_pool(x, axes, not how.exclusive), how.order)


@lowers("pool2d_grad", grouped=_POOL)
def _pool_grad(x: Tensor, out: Tensor, g: Tensor, how: Group) -> Any:
    if isinstance(axes := _pool_axes(x, how), str):
        return axes
    x, g = channels_first(x, how.order), channels_first(g, how.order)
    if how.kind == "max":
        return in_order(op.max_pool2d_grad(x, g, **planar(axes, "kernel_size")), how.order)
    return in_order(pooling.average_pool_grad(g, axes, not how.exclusive), how.order)
