"""The gather and scatter families. An index out of range is an error."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import framework_core as fc
from device_sdk.host import HostArray, dtypes
from device_sdk.host.ops import Check, check_indices
from device_sdk.host.views import normalize_axis, with_extent
from framework_core.core.formula import widened
from framework_core.core.tensor import Tensor, op
from framework_core.lowering.checks import require
from framework_core.lowering.indexing import corner, gather_elements, gather_nd, scatter_nd
from framework_core.onnx.context import Context, Lowering, Value, leave_trace
from framework_core.onnx.extents import is_symbolic, pinned
from framework_core.onnx.operators.shaping import along


def _gather(ctx: Context, x: Value, indices: Value) -> Any:
    axis = normalize_axis(ctx["axis"], x.ndim)
    if isinstance(indices, np.ndarray):
        if not is_symbolic(indices):
            check_indices(indices, x.shape[axis])
        if indices.ndim == 0:
            return along(x, axis, indices.item())
        if is_symbolic(indices):
            indices = ctx.tensor(indices) if isinstance(x, Tensor) else pinned(indices)
    if is_symbolic(x):
        if isinstance(indices, np.ndarray):
            return np.take(x, indices, axis)
        x = ctx.tensor(x)
    return ctx.op("take", x, indices, axis=axis)


def _gather_elements(ctx: Context, x: Tensor, indices: Tensor) -> Tensor:
    return gather_elements(x, indices, ctx["axis"])


def _gather_nd(ctx: Context, x: Tensor, indices: Tensor) -> Tensor:
    return gather_nd(x, indices, ctx.get("batch_dims", 0))


def _scatter_add(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int) -> Tensor:
    return fc.astype(op.scatter_add(widened(x), indices, updates, axis=axis), x.dtype, copy=False)


def _scatter_mean(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int) -> Tensor:
    whole = x.dtype in dtypes.INTEGERS
    wide = (
        fc.astype(x, fc.uint64 if x.dtype in dtypes.UNSIGNED else fc.int64) if whole else widened(x)
    )
    counts = op.scatter_add(fc.ones_like(wide), indices, 1, axis=axis)
    if whole:  # the terms are divided first, since their sum might overflow
        divisors = op.gather(counts, indices, axis=axis)
        quotients, remainders = (
            op.scatter_add(part(wide, counts), indices, part(updates, divisors), axis=axis)
            for part in (op.floor_divide, op.remainder)
        )
        return fc.astype(quotients + remainders // counts, x.dtype, copy=False)
    sums = op.scatter_add(wide, indices, updates, axis=axis)
    return fc.astype(sums / counts, x.dtype, copy=False)


def _scatter_in_rounds(
    combine: Callable[..., Tensor], x: Tensor, indices: Tensor, updates: Tensor, *, axis: int
) -> Tensor:
    """No op combines duplicates in this way. So in each round the waiting updates compete for
    their targets, and one for each wins. All others aim at a spare element."""
    leave_trace()
    n = x.shape[axis]
    spare = with_extent(x.shape, axis, 1)
    indices = fc.broadcast_to(op.take(fc.arange(n, device=x.device), indices), updates.shape)
    tickets = fc.reshape(fc.arange(updates.size, device=x.device), updates.shape)
    y = fc.concat([x, fc.zeros(spare, dtype=x.dtype, device=x.device)], axis=axis)
    board = fc.zeros_like(y, dtype=dtypes.int64)
    while op.any(indices < n):
        op.scatter(board, indices, tickets, axis=axis, out=board)
        won = op.gather(board, indices, axis=axis) == tickets
        combined = combine(op.gather(y, indices, axis=axis), updates)
        op.scatter(y, op.where(won, indices, n), combined, axis=axis, out=y)
        indices = op.where(won, n, indices)
    result: Tensor = along(y, axis, slice(n))
    return result


_SCATTERS: dict[str, Callable[..., Tensor]] = {
    "none": op.scatter,
    "add": _scatter_add,
    "mean": _scatter_mean,
    "mul": functools.partial(_scatter_in_rounds, op.multiply),
    "max": functools.partial(_scatter_in_rounds, op.maximum),
    "min": functools.partial(_scatter_in_rounds, op.minimum),
}


def _scatter_elements(ctx: Context, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    axis = normalize_axis(ctx["axis"], x.ndim)
    require(indices.shape == updates.shape, "indices and updates must have the same shape")
    scatter = _SCATTERS[ctx.choice("reduction", *_SCATTERS)]
    part = scatter(corner(x, indices, axis), indices, updates, axis=axis)
    if part.shape == x.shape:
        return part
    y = op.copy(x)
    corner(y, indices, axis)[...] = part
    return y


def _scatter_nd(ctx: Context, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    return scatter_nd(_SCATTERS[ctx.choice("reduction", *_SCATTERS)], x, indices, updates)


def _tensor_scatter(
    ctx: Context, cache: Tensor, update: Tensor, starts: Tensor | None = None
) -> Any:
    axis = normalize_axis(ctx["axis"], cache.ndim)
    require(axis > 0, "axis must not be that of the batch")
    require(update.ndim == cache.ndim, "the cache and the update must have the same rank")
    positions = ctx.arange(update.shape[axis], axes_after=cache.ndim - 1 - axis)[(None,) * axis]
    if starts is not None:
        positions = positions + starts[(..., *[None] * (cache.ndim - 1))]
    if ctx.choice("mode", "linear", "circular") == "circular":
        positions = positions % cache.shape[axis]
    elif starts is not None:
        positions = ctx.checked(positions, starts >= 0, Check.POSITION)
    return op.scatter(cache, positions, update, axis=axis)


def checked_lengths(ctx: Context, lengths: Tensor, steps: int) -> Any:
    return ctx.checked(lengths, (lengths >= 0) & (lengths <= steps), Check.LENGTH)


def reversed_sequences(ctx: Context, x: Tensor, lengths: Tensor) -> Tensor:
    """x[time, batch, ...], with the first lengths[batch] steps of each sequence backwards."""
    time = ctx.arange(x.shape[0], axes_after=1)
    sources = op.where(time < lengths, lengths - 1 - time, time)
    return op.gather(x, sources[(..., *[None] * (x.ndim - 2))], axis=0)


def _reverse_sequence(ctx: Context, x: Tensor, lengths: Tensor) -> Tensor:
    time = ctx["time_axis"]
    require({time, ctx["batch_axis"]} == {0, 1}, "time and batch must be the first two axes")
    lengths = checked_lengths(ctx, lengths, x.shape[time])
    return fc.moveaxis(reversed_sequences(ctx, fc.moveaxis(x, time, 0), lengths), 0, time)


def _one_hot(ctx: Context, indices: Tensor, depth: HostArray, values: Tensor) -> Tensor:
    require(depth.size == 1, "the depth must be one value")
    n, axis = int(depth.item()), normalize_axis(ctx["axis"], indices.ndim + 1)
    require(n > 0 and values.shape == (2,), "it needs a positive depth, and two values")
    chosen = fc.expand_dims(ctx.cast(indices, dtypes.int64), axis)
    hot = op.where(chosen < 0, chosen + n, chosen) == ctx.arange(n, axes_after=indices.ndim - axis)
    return op.where(hot, values[1], values[0])


def _trilu(ctx: Context, x: Tensor, k: Value | None = None) -> Tensor:
    require(x.ndim >= 2, "the input must hold matrices")
    diagonals = ctx.arange(x.shape[-1]) - ctx.arange(x.shape[-2], axes_after=1)
    keeps = "greater_equal" if ctx["upper"] else "less_equal"
    return op.where(ctx.op(keeps, diagonals, 0 if k is None else k), x, False)


LOWERINGS: dict[str, Lowering] = {
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "OneHot": _one_hot,
    "ReverseSequence": _reverse_sequence,
    "Scatter": _scatter_elements,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
    "TensorScatter": _tensor_scatter,
    "Trilu": _trilu,
}
