"""Copies, and the ops that only move elements. In eager mode Paddle makes most views itself."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

import framework_core as fc
from device_sdk.host import dtypes
from framework_core.array_api.manipulation import along
from framework_core.bridges.paddle.kernels.common import Ints, number
from framework_core.bridges.paddle.kernels.table import Group, Outs, Table, lower_all, lowers
from framework_core.core.formula import reshaped, sum_to
from framework_core.core.tensor import Tensor, op
from framework_core.lowering.basics import cast, filled
from framework_core.lowering.padding import padded


@lowers("strided_copy", dtypes.ALL)
def _strided_copy(x: Tensor, shape: Ints, strides: Ints, offset: int, *, target: Tensor) -> None:
    target[...] = reshaped(x, shape) if x.size == target.size else x


def _window(x: Tensor, axes: Ints, starts: Ints, ends: Ints, steps: Ints = ()) -> Tensor:
    key = [slice(None)] * x.ndim
    for axis, start, end, step in zip(axes, starts, ends, steps or [1] * len(axes), strict=True):
        key[axis] = slice(start, end, step)
    return x[tuple(key)]


def _spread(x: Tensor, g: Tensor, *window: Ints) -> Any:
    """The gradient of a window of x."""
    result = filled(0, x.shape, g)
    target = _window(result, *window)
    target[...] = reshaped(g, target.shape)
    return result


def _pieces(x: Tensor, extents: Sequence[int], axis: int) -> list[Tensor]:
    extents = [x.shape[axis] - sum(extents) - 1 if n == -1 else n for n in extents]
    edges = itertools.pairwise([0, *itertools.accumulate(extents)])
    return [along(x, axis % x.ndim, slice(*pair)) for pair in edges]


def _concat(xs: Sequence[Tensor], axis: int) -> Any:
    return fc.concat([x for x in xs if x.size] or list(xs), axis=axis)


def _concat_grad(xs: Sequence[Tensor], g: Tensor, axis: int) -> Any:
    pieces = _pieces(g, [x.shape[axis] if x.ndim == g.ndim else 0 for x in xs], axis)
    return [piece if x.size else fc.zeros_like(x) for x, piece in zip(xs, pieces, strict=True)]


def _expand(x: Tensor, shape: Ints) -> Any:
    own = (*[1] * (len(shape) - x.ndim), *x.shape)
    return fc.broadcast_to(x, tuple(a if b == -1 else b for a, b in zip(own, shape, strict=True)))


@lowers("tile_grad")
def _tile_grad(x: Tensor, g: Tensor, repeats: Ints) -> Any:
    shape, repeats = ((*[1] * (g.ndim - len(each)), *each) for each in (x.shape, repeats))
    for axis, (count, extent) in enumerate(zip(repeats, shape, strict=True)):
        if count != 1:
            split = (*g.shape[:axis], count, extent, *g.shape[axis + 1 :])
            g = op.sum(reshaped(g, split), axes=axis)
    return reshaped(g, x.shape)


def _roll(x: Tensor, shifts: Ints, axes: Ints) -> Any:
    return fc.roll(x, shifts, axis=axes) if axes else fc.roll(x, shifts[0])


def _pad(x: Tensor, pads: Ints, value: Any, sign: int) -> Any:
    """With a sign of -1 it crops, which is its gradient."""
    if min(pads, default=0) < 0:
        return "a padding is negative"
    widths = {axis: (sign * pads[2 * axis], sign * pads[2 * axis + 1]) for axis in range(x.ndim)}
    return padded(x, widths, number(value, x.dtype))


def _pad3d(x: Tensor, pads: Ints, mode: str, value: Any, order: str, sign: int) -> Any:
    """It lists the last spatial axis first."""
    if mode != "constant":
        return f"its mode is {mode}"
    spatial = (*pads[4:], *pads[2:4], *pads[:2])
    pads = (0, 0, 0, 0, *spatial) if order == "NCDHW" else (0, 0, *spatial, 0, 0)
    return _pad(x, pads, value, sign)


def _sliced(x: Tensor, dropped: Ints, *window: Ints) -> Tensor:
    """The window, without the axes that an integer has indexed."""
    view = _window(x, *window)
    return reshaped(view, tuple(n for axis, n in enumerate(view.shape) if axis not in dropped))


_SLICE = "starts ends steps axes dropped added"


@lowers("set_value_with_tensor", dtypes.REAL, _SLICE)
def _set_value_with_tensor(x: Tensor, value: Any, key: Group, *, in_place: bool) -> Any:
    if key.added:
        return "its index adds an axis"
    result = x if in_place else op.copy(x)
    target = _sliced(result, key.dropped, key.axes, key.starts, key.ends, key.steps)
    if target.size:
        target[...] = value
    return result


@lowers("set_value", dtypes.REAL, f"{_SLICE} shape values")
def _set_value(x: Tensor, rest: Group, *, in_place: bool) -> Any:
    if not rest.values:
        return x
    if len(rest.values) == 1:
        value = number(rest.values[0], x.dtype)
    else:
        values = np.array(rest.values).astype(x.dtype).reshape(rest.shape)
        value = fc.asarray(values, device=x.device)
    return _set_value_with_tensor(x, value, rest, in_place=in_place)


@lowers("set_value_grad set_value_with_scalar_grad", grouped=_SLICE)
def _set_value_grad(g: Tensor, key: Group, *, outs: Outs) -> Any:
    if key.added:
        return "its index adds an axis"
    window = (key.axes, key.starts, key.ends, key.steps)
    rest = op.copy(g)
    _window(rest, *window)[...] = 0.0
    if len(outs) == 1 or not outs[1]:
        return [rest]
    part, shape = _sliced(g, key.dropped, *window), outs[1].shape
    return rest, reshaped(sum_to(part, shape[max(len(shape) - part.ndim, 0) :]), shape)


def _reshape_grad(x: Tensor, g: Tensor, *axes: Ints, outs: Outs) -> Tensor:
    """The old IR passes no x, but an empty tensor whose shape is a 0 and then that of x."""
    return reshaped(g, outs[0].shape if outs[0] else x.shape)


_OF_ANY_TYPE: Table = {
    "contiguous assign assign_raw": lambda x: x,
    "squeeze unsqueeze": lambda x, axes, *, outs: (
        reshaped(x, outs[0].shape) if outs[0] else "its shape is not known"
    ),
    "squeeze_grad unsqueeze_grad": _reshape_grad,
    "cast": cast,
    "transpose": lambda x, axes: fc.permute_dims(x, axes),
    "transpose_grad": lambda g, axes: fc.permute_dims(
        g, tuple(sorted(range(g.ndim), key=lambda i: axes[i] % g.ndim))
    ),
    "slice": lambda x, axes, starts, ends, flags, dropped: _sliced(x, dropped, axes, starts, ends),
    "slice_grad": lambda x, g, axes, starts, ends, flags, dropped: _spread(
        x, g, axes, starts, ends
    ),
    "strided_slice": _window,
    "strided_slice_grad": lambda x, g, axes, starts, ends, steps: _spread(
        x, g, axes, starts, ends, steps
    ),
    "concat": _concat,
    "concat_grad": _concat_grad,
    "split": _pieces,
    "split_with_num": lambda x, count, axis: _pieces(x, [x.shape[axis] // count] * count, axis),
    "stack": lambda xs, axis: fc.stack(xs, axis=axis),
    "stack_grad unbind": lambda x, axis: fc.unstack(x, axis=axis),
    "unstack": lambda x, axis, count: fc.unstack(x, axis=axis),
    "unstack_grad": lambda gs, axis: fc.stack(gs, axis=axis),
    "expand": _expand,
    "expand_as": lambda x, y, shape: _expand(x, shape if y is None else y.shape),
    "tile": lambda x, repeats: fc.tile(x, repeats),
    "flip": lambda x, axes: fc.flip(x, axis=axes) if x.ndim else x,
    "roll": _roll,
    "roll_grad": lambda x, g, shifts, axes: _roll(g, tuple(-n for n in shifts), axes),
}
lower_all(_OF_ANY_TYPE, dtypes.ALL)
_OF_REALS: Table = {
    "tril tril_grad": lambda x, diagonal: fc.tril(x, k=diagonal),
    "triu triu_grad": lambda x, diagonal: fc.triu(x, k=diagonal),
    "pad": lambda x, pads, value: _pad(x, pads, value, 1),
    "pad_grad": lambda g, pads, value: _pad(g, pads, value, -1),
    "pad3d": lambda x, pads, mode, value, order: _pad3d(x, pads, mode, value, order, 1),
    "pad3d_grad": lambda x, g, pads, mode, value, order: _pad3d(g, pads, mode, value, order, -1),
}
lower_all(_OF_REALS, dtypes.REAL)
lowers("expand_grad expand_as_grad")(lambda x, g, shape: sum_to(g, x.shape))
