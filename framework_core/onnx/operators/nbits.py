"""ONNX Runtime's operators on weights of 2, 4 or 8 bits."""

import math
from typing import Any

import numpy as np

import framework_core as fc
from device_sdk.host import UnsupportedError, dtypes
from device_sdk.host.views import normalize_axis
from framework_core.core.tensor import Tensor, op
from framework_core.lowering.basics import filled
from framework_core.lowering.checks import require
from framework_core.lowering.padding import padded
from framework_core.onnx.context import Context, Lowering, Value
from framework_core.onnx.schemas import INT, MICROSOFT, schema

#: The accuracy level at which the input may be rounded to int8.
INT8_ACCURACY = 4


def _interleaved(ctx: Context, even: Tensor, odd: Tensor) -> Tensor:
    """In one op that is no larger than its operands, so that constants are folded."""
    pairs = op.where(ctx.tensor(np.array([True, False])), even[..., None], odd[..., None])
    return fc.reshape(pairs, (*even.shape[:-1], 2 * even.shape[-1]))


def _doubled(ctx: Context, x: Tensor, bits: int) -> Tensor:
    """Packed integers of 2 or 4 bits, with twice as many bits each."""
    if bits == 4:
        return _interleaved(ctx, x & 15, x >> 4)
    return _interleaved(ctx, (x & 3) | (x & 12) << 2, (x >> 4 & 3) | (x >> 6) << 4)


def _operands(ctx: Context, weight: Tensor, scales: Tensor, zero_points: Tensor | None) -> Any:
    """The catalogue's operands and attributes, for matrices with a row for each output."""
    bits, groups = ctx["bits"], scales.shape[1]
    if zero_points is not None and zero_points.dtype == fc.uint8:
        for narrow in (n for n in (2, 4) if n >= bits):
            zero_points = _doubled(ctx, zero_points, narrow)
        zero_points = zero_points[:, :groups]
    if bits == 2:
        weight = _doubled(ctx, weight, 2)
        weight = weight + 0x66 if zero_points is None else weight  # their middle moves from 2 to 8
    return (weight, scales, zero_points), {"bits": max(bits, 4), "group_size": ctx["block_size"]}


def _group_count(ctx: Context, length: int) -> int:
    require(ctx["bits"] in (2, 4, 8), f"bits must be 2, 4 or 8, not {ctx['bits']}")
    require(ctx["block_size"] >= 16, "block_size must be a power of 2 from 16 on")
    count: int = -(-length // ctx["block_size"])
    return count


def _matmul(ctx: Context, a: Tensor, b: Tensor, scales: Tensor, *optional: Value | None) -> Tensor:
    zero_points, order, bias = ctx.tensors(optional, 3)
    if order is not None or ctx["weight_prepacked"]:
        raise UnsupportedError("g_idx and weight_prepacked are not supported")
    n, k = ctx["N"], ctx["K"]
    require(a.ndim and a.shape[-1] == k, f"the last axis of A must have K = {k} elements")
    groups = _group_count(ctx, k)
    if not b.size:
        y = filled(0, (*a.shape[:-1], n), a)
        return y if bias is None else y + bias
    width = groups * ctx["block_size"]
    b, scales = fc.reshape(b, (n, width * ctx["bits"] // 8)), fc.reshape(scales, (n, groups))
    zero_points = None if zero_points is None else fc.reshape(zero_points, (n, -1))
    matrix, packing = _operands(ctx, b, scales, zero_points)
    x = a if width == k else padded(a, {a.ndim - 1: (0, width - k)})
    input_bits = 8 * (ctx["accuracy_level"] == INT8_ACCURACY)
    return op.linear_nbits(x, *matrix, bias, **packing, input_bits=input_bits)


def _packed_rows(
    ctx: Context, data: Tensor, indices: Tensor, scales: Tensor, zero_points: Tensor | None
) -> Tensor:
    """From bytes whose last axis is packed, and is the one that is quantised."""
    _group_count(ctx, 0)
    length = data.shape[-1] * 8 // ctx["bits"]
    groups, rows = _group_count(ctx, length), data.shape[0]
    require(scales.shape == (*data.shape[:-1], groups), "the scales do not fit the data")
    inner, width = math.prod(data.shape[1:-1]), groups * ctx["block_size"]
    data = padded(data, {data.ndim - 1: (0, (width - length) * ctx["bits"] // 8)})
    flat: Any = (
        x if x is None else fc.reshape(x, (rows * inner, -1)) for x in (data, scales, zero_points)
    )
    (table, *others), packing = _operands(ctx, *flat)
    lines = indices if inner == 1 else indices[..., None] * inner + ctx.arange(inner)
    y = op.take_nbits(table, lines, *others, **packing)
    return fc.reshape(y, (*indices.shape, *data.shape[1:-1], width))[..., :length]


def _gather(
    ctx: Context, data: Tensor, indices: Tensor, scales: Tensor, zero_points: Tensor | None = None
) -> Tensor:
    axis, quantized = (normalize_axis(ctx[k], data.ndim) for k in ("gather_axis", "quantize_axis"))
    if data.dtype != fc.uint8 or axis or not 0 < quantized == data.ndim - 1:
        raise UnsupportedError("data must be uint8, gathered on its first axis, packed on its last")
    require(indices.dtype in dtypes.SIGNED, "the indices must be int32 or int64")
    inside = op.clip(indices, -data.shape[0], data.shape[0] - 1)
    y = _packed_rows(ctx, data, inside, scales, zero_points)
    # Unlike Gather, it defines an index that is out of range.
    return op.where((inside == indices)[(..., *[None] * (data.ndim - 1))], y, 0.0)


_PRODUCT = {"K": (INT, True), "N": (INT, True), "block_size": (INT, True), "bits": 4}
_PRODUCT |= {"accuracy_level": 0, "weight_prepacked": 0}
_LOOKUP = {"bits": 4, "block_size": 128, "gather_axis": 0, "quantize_axis": 1}
_TABLE: dict[str, tuple[Lowering, str, dict[str, Any]]] = {
    f"{MICROSOFT}.MatMulNBits": (_matmul, "A B scales zero_points? g_idx? bias?", _PRODUCT),
    f"{MICROSOFT}.GatherBlockQuantized": (_gather, "data indices scales zero_points?", _LOOKUP),
}

LOWERINGS = {name: entry[0] for name, entry in _TABLE.items()}
SCHEMAS = {name: schema(name, *entry[1:]) for name, entry in _TABLE.items()}
