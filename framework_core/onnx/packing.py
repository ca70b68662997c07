"""Converts packed tensors on the device. An element's bits, as an integer, are its code."""

import functools
import math
from typing import Any

import numpy as np

import framework_core as fc
from device_sdk.host import DType, HostArray, dtypes
from framework_core.core.tensor import Tensor, op
from framework_core.lowering.padding import padded
from framework_core.onnx.context import Context
from framework_core.onnx.packed import BITS, PackedTensor, byte_count, wider


def is_integer(dtype: DType) -> bool:
    return wider(dtype) == fc.int8


def _regrouped(ctx: Context, fields: Tensor, old: int, new: int, count: int) -> Tensor:
    """The first `count` int32 fields of `new` bits in a vector's bit stream, low bits first."""
    word = math.lcm(old, new)
    words = fc.astype(fields, dtypes.int32, copy=False)
    if word > old:
        parts = fc.reshape(padded(words, {0: (0, -words.size % (word // old))}), (-1, word // old))
        words = parts[:, 0]
        for i in range(1, word // old):
            words = words | parts[:, i] << i * old
    if word > new:
        shifts = ctx.tensor(np.arange(0, word, new, dtype=np.int32))
        words = fc.reshape(words[:, None] >> shifts & (1 << new) - 1, -1)
    return words[:count]


def codes(ctx: Context, x: PackedTensor) -> Tensor:
    return fc.reshape(_regrouped(ctx, ctx.tensor(x.data), 8, BITS[x.dtype], x.size), x.shape)


def from_codes(ctx: Context, x: Tensor, dtype: DType) -> PackedTensor:
    data = _regrouped(ctx, fc.reshape(x, -1), BITS[dtype], 8, byte_count(dtype, x.shape))
    return PackedTensor(fc.astype(data, fc.uint8), dtype, x.shape)


def _values(dtype: DType) -> HostArray:
    """Of each code."""
    every = np.arange(1 << BITS[dtype], dtype=np.uint8).view(dtype)
    with np.errstate(invalid="ignore"):
        return every.astype(wider(dtype))


def unpacked(ctx: Context, x: Any) -> Any:
    """A packed tensor's exact values, as int8 or float32. Any other value is passed on."""
    if not isinstance(x, PackedTensor):
        return x
    if not isinstance(x.data, Tensor):
        return _values(x.dtype)[x.numpy().view(np.uint8), ...]
    return op.take(ctx.tensor(_values(x.dtype)), codes(ctx, x), axis=0)


@functools.cache
def _rounding(
    dtype: DType, source: DType, saturate: bool, mode: str
) -> tuple[HostArray, HostArray]:
    """The least magnitude that rounds to each level, and the codes of the levels.

    The levels are the finite magnitudes and an overflow, filled up to a power of 2. The codes go
    on with one for NaN, and then again for negative numbers.
    """
    values = _values(dtype).astype(np.float64)
    levels = np.unique(np.abs(values[np.isfinite(values)]))
    has_zero, highest = levels[0] == 0, levels[-1]
    step = highest - levels[-2] if has_zero else highest
    lower, upper = levels, np.append(levels[1:], highest + step)
    with np.errstate(over="ignore", invalid="ignore"):
        if has_zero:  # ties go to even
            edges = ((lower + upper) / 2).astype(source)
            edges[::2] = np.nextafter(edges[::2], source.type(np.inf))
        else:  # powers of 2, below the first of which there is an underflow
            above = np.nextafter(lower.astype(source), source.type(np.inf))
            edges = {"up": above, "down": upper, "nearest": lower * 1.5}[mode].astype(source)
            edges = np.append(
                source.type(levels[0]), edges[:-1] if saturate else [*edges[:-1], above[-1]]
            )
            levels = np.append(levels[0] if saturate else np.nan, levels)
        size = 1 << len(levels).bit_length()
        overflow = highest if saturate else np.inf
        results = np.concatenate([levels, np.full(size - len(levels), overflow), [np.nan]])
        table = np.append(results, -results if has_zero else results).astype(dtype).view(np.uint8)
    edges = np.concatenate([[0], edges, np.full(size - 1 - len(edges), np.inf)]).astype(source)
    return edges, table


def packed(ctx: Context, x: Tensor, dtype: DType) -> PackedTensor:
    """As Cast converts: integers wrap, and floats follow the attributes saturate and round_mode."""
    if is_integer(dtype):
        return from_codes(ctx, ctx.cast(x, dtypes.int32) & (1 << BITS[dtype]) - 1, dtype)
    x = x if x.dtype == dtypes.float64 else ctx.cast(x, dtypes.float32)
    mode = ctx.choice("round_mode", "up", "down", "nearest")
    edges, table = map(ctx.tensor, _rounding(dtype, x.dtype, bool(ctx.get("saturate", 1)), mode))
    size, magnitude = edges.size, abs(x)
    level = fc.zeros_like(x, dtype=dtypes.int32)
    for bit in reversed(range(size.bit_length() - 1)):  # a binary search
        higher = level + (1 << bit)
        level = op.where(op.take(edges, higher) <= magnitude, higher, level)
    level = op.where(op.isnan(x), size, level)
    return from_codes(ctx, op.take(table, op.where(op.signbit(x), level + size + 1, level)), dtype)


def limits(dtype: DType) -> tuple[int, int]:
    values = _values(dtype)
    return int(values.min()), int(values.max())
