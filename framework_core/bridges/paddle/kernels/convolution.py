"""Convolution and pooling in two dimensions."""

from collections.abc import Sequence
from typing import Any

from device_sdk.host import dtypes
from framework_core.array_api.manipulation import moveaxis
from framework_core.bridges.paddle.kernels.table import Ints, Outs, backward, lower_all, lowers
from framework_core.core.tensor import Tensor
from framework_core.core.tensor import ops as o


def _planar(x: Tensor, order: str) -> Tensor:
    return moveaxis(x, 3, 1) if order == "NHWC" else x


def _restored(x: Any, order: str) -> Any:
    return moveaxis(x, 1, 3) if order == "NHWC" and x is not None else x


def _padding(size: Ints, kernel: Ints, strides: Ints, pads: Ints, algorithm: str) -> Ints:
    """(top, left, bottom, right). Paddle lists both ends of one axis together."""
    if algorithm == "VALID":
        return (0, 0, 0, 0)
    if algorithm != "SAME":
        return (*pads, *pads) if len(pads) == 2 else (*pads[::2], *pads[1::2])
    sums = [
        max((-(-n // s) - 1) * s + k - n, 0) for n, k, s in zip(size, kernel, strides, strict=True)
    ]
    return (*(n // 2 for n in sums), *(n - n // 2 for n in sums))


def _steps(
    x: Tensor,
    weight: Tensor,
    strides: Ints,
    pads: Ints,
    algorithm: str,
    dilations: Ints,
    groups: int,
) -> dict[str, Any]:
    padding = _padding(x.shape[2:], weight.shape[2:], strides, pads, algorithm)
    dilation = 1 if algorithm == "SAME" else dilations
    return {"stride": strides, "padding": padding, "dilation": dilation, "groups": groups}


@lowers("conv2d")
def _conv(
    x: Tensor, weight: Tensor, strides: Ints, pads: Ints, algorithm: str, dilations: Ints,
    groups: int, order: str,
) -> Any:  # fmt: skip
    x = _planar(x, order)
    steps = _steps(x, weight, strides, pads, algorithm, dilations, groups)
    return _restored(o.conv2d(x, weight, **steps), order)


@lowers("conv2d_grad")
def _conv_grad(
    x: Tensor, weight: Tensor, g: Tensor, strides: Ints, pads: Ints, algorithm: str,
    dilations: Ints, groups: int, order: str, *, outs: Outs,
) -> Any:  # fmt: skip
    x = _planar(x, order)
    steps = _steps(x, weight, strides, pads, algorithm, dilations, groups)
    dx, dweight = backward("conv2d", _planar(g, order), [x, weight], outs, **steps)
    return _restored(dx, order), dweight


@lowers("conv2d_transpose")
def _transposed(
    x: Tensor, weight: Tensor, strides: Ints, pads: Ints, extra: Ints, size: Ints, algorithm: str,
    groups: int, dilations: Ints, order: str, *, outs: Outs,
) -> Any:  # fmt: skip
    if algorithm == "SAME" or outs[0] is None:
        return "its padding is SAME"
    x, size = _planar(x, order), outs[0].shape[1:3] if order == "NHWC" else outs[0].shape[2:]
    steps = _steps(x, weight, strides, pads, algorithm, dilations, groups)
    return _restored(o.conv2d_input_grad(x, weight, input_size=size, **steps), order)


@lowers("conv2d_transpose_grad")
def _transposed_grad(
    x: Tensor, weight: Tensor, g: Tensor, strides: Ints, pads: Ints, extra: Ints, size: Ints,
    algorithm: str, groups: int, dilations: Ints, order: str, *, outs: Outs,
) -> Any:  # fmt: skip
    if algorithm == "SAME":
        return "its padding is SAME"
    x = _planar(x, order)
    steps = _steps(x, weight, strides, pads, algorithm, dilations, groups)
    dx, dweight = backward("conv2d_input_grad", _planar(g, order), [x, weight], outs, **steps)
    return _restored(dx, order), dweight


# These have the groups before the dilations.
# fmt: off
lower_all(dtypes.FLOATS, {
    "depthwise_conv2d": lambda x, weight, strides, pads, algorithm, groups, dilations, order: _conv(
        x, weight, strides, pads, algorithm, dilations, groups, order),
    "depthwise_conv2d_grad": (
        lambda x, weight, g, strides, pads, algorithm, groups, dilations, order, *, outs:
        _conv_grad(x, weight, g, strides, pads, algorithm, dilations, groups, order, outs=outs)),
})
# fmt: on


def _pooling(size: Ints, attributes: Sequence[Any]) -> tuple[str, dict[str, Any]] | str:
    """The catalogue's op and its keywords, or why there is none."""
    kernel, strides, pads, ceil, exclusive, _, kind, whole, adaptive, algorithm = attributes
    if whole or adaptive:
        parts = (1, 1) if whole else kernel
        if any(not count or n % count for n, count in zip(size, parts, strict=True)):
            return "its windows differ in size"
        kernel = strides = tuple(n // count for n, count in zip(size, parts, strict=True))
        algorithm = "VALID"
    padding = list(_padding(size, kernel, strides, pads, algorithm))
    for axis in (0, 1) if ceil else ():
        extra = -(size[axis] + padding[axis] + padding[axis + 2] - kernel[axis]) % strides[axis]
        if extra and kind == "avg" and not exclusive:
            return "it counts the padding of a window that overhangs"
        padding[axis + 2] += extra
    if any(pad >= extent for pad, extent in zip(padding, kernel * 2, strict=True)):
        return "a window holds only padding"
    keywords = {"kernel_size": kernel, "stride": strides, "padding": tuple(padding)}
    if kind == "max":
        return "max_pool2d", keywords
    return "avg_pool2d", {**keywords, "count_include_pad": not exclusive}


@lowers("pool2d")
def _pool(
    x: Tensor, kernel: Ints, strides: Ints, pads: Ints, ceil: bool, exclusive: bool, order: str,
    kind: str, whole: bool, adaptive: bool, algorithm: str,
) -> Any:  # fmt: skip
    x = _planar(x, order)
    attributes = (kernel, strides, pads, ceil, exclusive, order, kind, whole, adaptive, algorithm)
    found = _pooling(x.shape[2:], attributes)
    if isinstance(found, str):
        return found
    return _restored(getattr(o, found[0])(x, **found[1]), order)


@lowers("pool2d_grad")
def _pool_grad(
    x: Tensor, out: Tensor, g: Tensor, kernel: Ints, strides: Ints, pads: Ints, ceil: bool,
    exclusive: bool, order: str, kind: str, whole: bool, adaptive: bool, algorithm: str,
) -> Any:  # fmt: skip
    x = _planar(x, order)
    attributes = (kernel, strides, pads, ceil, exclusive, order, kind, whole, adaptive, algorithm)
    found = _pooling(x.shape[2:], attributes)
    if isinstance(found, str):
        return found
    return _restored(backward(found[0], _planar(g, order), [x], **found[1])[0], order)
