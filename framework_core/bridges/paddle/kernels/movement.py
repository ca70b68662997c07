"""Copies, and the ops that only move elements. In eager mode Paddle makes most views itself."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

import framework_core as fc
from device_sdk.host import dtypes
from framework_core.bridges.paddle.kernels.table import (
    Ints,
    Outs,
    along,
    cast,
    filled,
    lower_all,
    lowers,
    number,
)
from framework_core.core.formula import reshaped, sum_to
from framework_core.core.tensor import Tensor
from framework_core.core.tensor import ops as o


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
    result = filled(g, 0, x.shape)
    target = _window(result, *window)
    target[...] = reshaped(g, target.shape)
    return result


def _pieces(x: Tensor, extents: Sequence[int], axis: int) -> list[Tensor]:
    extents = [x.shape[axis] - sum(extents) - 1 if n == -1 else n for n in extents]
    edges = itertools.pairwise([0, *itertools.accumulate(extents)])
    return [x[along(axis, x.ndim, slice(*pair))] for pair in edges]


def _concat(xs: Sequence[Tensor], axis: int) -> Any:
    return fc.concat([x for x in xs if x.size] or list(xs), axis=axis)


def _concat_grad(xs: Sequence[Tensor], g: Tensor, axis: int) -> Any:
    pieces = _pieces(g, [x.shape[axis] if x.ndim == g.ndim else 0 for x in xs], axis)
    return [piece if x.size else filled(x) for x, piece in zip(xs, pieces, strict=True)]


def _expand(x: Tensor, shape: Ints) -> Any:
    own = (*[1] * (len(shape) - x.ndim), *x.shape)
    return fc.broadcast_to(x, tuple(a if b == -1 else b for a, b in zip(own, shape, strict=True)))


def _tile_grad(x: Tensor, g: Tensor, repeats: Ints) -> Any:
    shape, repeats = ((*[1] * (g.ndim - len(each)), *each) for each in (x.shape, repeats))
    for axis, (count, extent) in enumerate(zip(repeats, shape, strict=True)):
        if count != 1:
            g = o.sum(
                reshaped(g, (*g.shape[:axis], count, extent, *g.shape[axis + 1 :])), axes=axis
            )
    return reshaped(g, x.shape)


def _roll(x: Tensor, shifts: Ints, axes: Ints) -> Any:
    return fc.roll(x, shifts, axis=axes) if axes else fc.roll(x, shifts[0])


def _inside(padded: Tensor, pads: Ints) -> Tensor:
    edges = zip(pads[::2], pads[1::2], padded.shape, strict=True)
    return padded[tuple(slice(before, n - after) for before, after, n in edges)]


def _pad(x: Tensor, pads: Ints, value: Any) -> Any:
    if min(pads, default=0) < 0:
        return "a padding is negative"
    result = filled(x, value, tuple(map(sum, zip(x.shape, pads[::2], pads[1::2], strict=True))))
    _inside(result, pads)[...] = x
    return result


def _unpad(g: Tensor, pads: Ints) -> Any:
    return "a padding is negative" if min(pads, default=0) < 0 else _inside(g, pads)


def _all_pads(pads: Ints, order: str) -> Ints:
    """pad3d lists the last spatial axis first."""
    spatial = (*pads[4:], *pads[2:4], *pads[:2])
    return (0, 0, 0, 0, *spatial) if order == "NCDHW" else (0, 0, *spatial, 0, 0)


def _sliced(x: Tensor, window: Sequence[Ints], dropped: Ints) -> Tensor:
    """The window (starts, ends, steps, axes), without the axes that an integer has indexed."""
    view = _window(x, window[3], *window[:3])
    return reshaped(view, tuple(n for axis, n in enumerate(view.shape) if axis not in dropped))


def _without_leading_ones(value: Tensor, rank: int) -> Tensor:
    while value.ndim > rank and value.shape[0] == 1:
        value = value[0]
    return value


@lowers("set_value_with_tensor", dtypes.REAL)
def _set_value_with_tensor(
    x: Tensor, value: Any, starts: Ints, ends: Ints, steps: Ints, axes: Ints, dropped: Ints,
    added: Ints, *, in_place: bool,
) -> Any:  # fmt: skip
    if added:
        return "its index adds an axis"
    result = x if in_place else o.copy(x)
    target = _sliced(result, (starts, ends, steps, axes), dropped)
    if target.size:
        is_tensor = isinstance(value, Tensor)
        target[...] = _without_leading_ones(value, target.ndim) if is_tensor else value
    return result


@lowers("set_value", dtypes.REAL)
def _set_value(
    x: Tensor, starts: Ints, ends: Ints, steps: Ints, axes: Ints, dropped: Ints, added: Ints,
    shape: Ints, values: Sequence[Any], *, in_place: bool,
) -> Any:  # fmt: skip
    if not values:
        return x
    if len(values) == 1:
        value = number(values[0], x.dtype)
    else:
        value = fc.asarray(np.array(values).astype(x.dtype).reshape(shape), device=x.device)
    window = (starts, ends, steps, axes, dropped, added)
    return _set_value_with_tensor(x, value, *window, in_place=in_place)


@lowers("set_value_grad")
def _set_value_grad(
    g: Tensor, starts: Ints, ends: Ints, steps: Ints, axes: Ints, dropped: Ints, added: Ints, *,
    outs: Outs,
) -> Any:  # fmt: skip
    if added:
        return "its index adds an axis"
    window = (starts, ends, steps, axes)
    rest = o.copy(g)
    _sliced(rest, window, ())[...] = 0.0
    if len(outs) == 1 or not outs[1]:
        return [rest]
    part, shape = _sliced(g, window, dropped), outs[1].shape
    return rest, reshaped(sum_to(part, shape[max(len(shape) - part.ndim, 0) :]), shape)


def _reshape_grad(x: Tensor, g: Tensor, *axes: Ints, outs: Outs) -> Tensor:
    """The old IR passes no x, but an empty tensor whose shape is a 0 and then that of x."""
    return reshaped(g, outs[0].shape if outs[0] else x.shape)


# fmt: off
lower_all(dtypes.ALL, {
    "contiguous assign assign_raw": lambda x: x,
    "squeeze unsqueeze": lambda x, axes, *, outs: (
        reshaped(x, outs[0].shape) if outs[0] else "its shape is not known"),
    "squeeze_grad unsqueeze_grad": _reshape_grad,
    "cast": cast,
    "transpose": lambda x, axes: fc.permute_dims(x, axes),
    "transpose_grad": lambda g, axes: fc.permute_dims(
        g, tuple(sorted(range(g.ndim), key=lambda i: axes[i] % g.ndim))),
    "slice": lambda x, axes, starts, ends, flags, dropped: _sliced(
        x, (starts, ends, (), axes), dropped),
    "slice_grad": lambda x, g, axes, starts, ends, flags, dropped: _spread(
        x, g, axes, starts, ends),
    "strided_slice": lambda x, axes, starts, ends, steps: _window(x, axes, starts, ends, steps),
    "strided_slice_grad": lambda x, g, axes, starts, ends, steps: _spread(
        x, g, axes, starts, ends, steps),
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
})
lower_all(dtypes.REAL, {
    "tril tril_grad": lambda x, diagonal: fc.tril(x, k=diagonal),
    "triu triu_grad": lambda x, diagonal: fc.triu(x, k=diagonal),
    "pad": _pad,
    "pad_grad": lambda g, pads, value: _unpad(g, pads),
    "pad3d": lambda x, pads, mode, value, order: (
        _pad(x, _all_pads(pads, order), value) if mode == "constant" else f"its mode is {mode}"),
    "pad3d_grad": lambda x, g, pads, mode, value, order: (
        _unpad(g, _all_pads(pads, order)) if mode == "constant" else f"its mode is {mode}"),
})
lower_all(dtypes.FLOATS, {
    "expand_grad expand_as_grad": lambda x, g, shape: sum_to(g, x.shape),
    "tile_grad": _tile_grad,
    "set_value_with_scalar_grad": lambda g, *window: _set_value_grad(g, *window, outs=[None]),
})
# fmt: on
