"""Weights of 4 or 8 bits, with a scale and a zero point for each group of a row.

The layout is that of ONNX Runtime's MatMulNBits, so a file's bytes are used as they are.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from device_sdk import dtypes
from device_sdk import layout as views
from device_sdk._native import Layout
from device_sdk.dtypes import DType, HostArray
from device_sdk.errors import InvalidArgumentError
from device_sdk.ops import rules
from device_sdk.ops.bounds import Bound, Precision, conditioned, underflow
from device_sdk.ops.definition import Maybe, OpDef, Signature, named
from device_sdk.ops.indexing import _index_view
from device_sdk.ops.labels import Labels, einsum
from device_sdk.ops.products import check_inner, matrix_extents, perhaps, plus, residual_rows
from device_sdk.ops.quantization import check_dtype, draw_bytes
from device_sdk.ops.sampling import Draw, Sample
from device_sdk.ops.windows import reshaped

_UINT8 = dtypes.BYTES[1]
#: The decomposition unpacks this many weights at a time, and keeps none.
_UNPACKED = 1 << 21


class Packed(NamedTuple):
    """The three operands that stand for one matrix [n, k]: layouts, arrays or values."""

    weight: Any
    scales: Any
    zero_points: Any


def packing(bits: Any, group_size: Any) -> dict[str, int]:
    bits, group_size = views.as_int(bits, "bits"), views.as_int(group_size, "group_size")
    if bits not in (4, 8):
        raise InvalidArgumentError(f"bits must be 4 or 8, not {bits}")
    if group_size < 16 or group_size & (group_size - 1):
        raise InvalidArgumentError(f"group_size must be a power of 2 from 16 on, not {group_size}")
    return {"bits": bits, "group_size": group_size}


def product_attributes(bits: Any, group_size: Any, input_bits: Any) -> dict[str, int]:
    if (input_bits := views.as_int(input_bits, "input_bits")) not in (0, 8):
        raise InvalidArgumentError(f"input_bits must be 0 or 8, not {input_bits}")
    return packing(bits, group_size) | {"input_bits": input_bits}


def checked(matrix: Packed, dtype: DType, bits: int, group_size: int) -> tuple[Packed, int, int]:
    """The operands as a kernel sees them, and the matrix's extents n and k."""
    weight, scales, zero_points = matrix
    check_dtype(weight, "a packed matrix", (_UINT8,))
    if len(weight.shape) != 2 or weight.shape[1] * 8 % (bits * group_size):
        raise InvalidArgumentError(f"a packed matrix must have rows of groups of {group_size}")
    n, k = weight.shape[0], weight.shape[1] * 8 // bits
    if any(x and x.shape != (n, k // group_size) for x in (scales, zero_points)):
        raise InvalidArgumentError(f"scales and zero points must be [{n}, {k // group_size}]")
    if zero_points and zero_points.dtype != _UINT8:
        zero_points = rules.view(zero_points, dtype)
    return Packed(weight, rules.view(scales, dtype), zero_points), n, k


def input_rows(x: Layout, dtype: DType, k: int) -> tuple[Layout, tuple[int, ...]]:
    if not x.shape:
        raise InvalidArgumentError("x must be [..., k]")
    check_inner(x.shape[-1], k)
    return rules.flattened(rules.view(x, dtype), (math.prod(x.shape[:-1]), k), 0)


def _linear_rule(
    x: Layout, *others: Any, bits: int = 4, group_size: int = 32, input_bits: int = 0
) -> Signature:
    matrix, (bias, residual) = Packed(*others[:3]), others[3:]
    attributes = product_attributes(bits, group_size, input_bits)
    dtype = rules.common_dtype((x, matrix.scales, bias, residual), dtypes.FLOATS)
    matrix, n, k = checked(matrix, dtype, bits, group_size)
    flat, dense = input_rows(x, dtype, k)
    out, result = Layout(dtype, (flat.shape[0], n)), (*x.shape[:-1], n)
    residual, copied = residual_rows(residual, out, result, 5)
    inputs = [flat, *matrix, rules.optional_view(bias, dtype, (n,)), residual]
    return Signature(inputs, [out], attributes, result, dense + copied)


def _terms(matrix: Packed, bits: int, group_size: int) -> tuple[Any, Any, Any]:
    """The integers [n, groups, group_size], and scales and zero points that broadcast to them."""
    weight, scales, zero_points = matrix
    integers = np.stack([weight & 15, weight >> 4], -1) if bits == 4 else weight
    zeros = 2.0 ** (bits - 1) if zero_points is None else zero_points[..., None].astype(np.float64)
    return integers.reshape(*scales.shape, group_size), scales[..., None], zeros


def _rows(grouped: HostArray) -> HostArray:
    return grouped.reshape(len(grouped), math.prod(grouped.shape[1:]))


def unpacked(matrix: Packed, bits: int, group_size: int) -> HostArray:
    integers, scales, zeros = _terms(matrix, bits, group_size)
    return _rows((integers - zeros) * scales)


def _linear(x: HostArray, *others: Any, bits: int, group_size: int, input_bits: int) -> Any:
    return plus(plus(x @ unpacked(Packed(*others[:3]), bits, group_size).T, others[3]), others[4])


def product_error(
    p: Precision, x: HostArray, matrix: Packed, bits: int, group_size: int, input_bits: int
) -> Any:
    """Of x times the matrix, transposed. A kernel may subtract the zero points' share last."""
    integers, scales, zeros = _terms(matrix, bits, group_size)
    weights, terms = (
        np.abs(_rows(steps * scales)).T for steps in (integers - zeros, integers + np.abs(zeros))
    )
    error = np.abs(x) @ (p.summing(x.shape[-1] + 4) * terms + (p.storage + 2 * p.product) * weights)
    if input_bits:
        groups = np.abs(x).reshape(len(x), x.shape[1] // group_size, group_size)
        half_steps = (groups.max(-1) / 254 + underflow(p)).repeat(group_size, -1)
        error = error + np.minimum(half_steps @ weights, 4 * np.sqrt(half_steps**2 @ weights**2))
    return error


def _linear_error(p: Precision, result: HostArray, x: HostArray, *others: Any, **how: int) -> Any:
    matrix, bias = Packed(*others[:3]), others[3]
    stored = np.abs(_linear(x, *matrix, None, None, **how)) + (0 if bias is None else np.abs(bias))
    return product_error(p, x, matrix, **how) + 2 * p.storage * stored


def draw_packing(draw: Draw) -> dict[str, int]:
    return {
        "bits": draw.in_turn((4, 4, 8)),
        "group_size": draw.choice((16, 32, 32, 32, 64, 128, 256)),
    }


def draw_product(draw: Draw, dtype: DType) -> dict[str, int]:
    rounds = draw.flag() and dtype != dtypes.float64
    return draw_packing(draw) | {"input_bits": 8 * rounds}


def whole_groups(draw: Draw, extent: int, group_size: int) -> int:
    """An extent of the sample's class, counted in groups while that stays small."""
    fits = draw.sizes == "small" or extent * group_size <= 600
    return group_size * (extent if fits else -(-extent // group_size))


def draw_matrix(draw: Draw, dtype: DType, n: int, k: int, how: dict[str, int]) -> Packed:
    """Its scales have either sign, and keep a product as large as its input."""
    bits, shape = how["bits"], (n, k // how["group_size"])
    size = 2.0 ** (2 - bits) / math.sqrt(max(k, 1))
    scales = size * np.exp2(draw.rng.uniform(-1, 1, shape)) * draw.rng.choice((-1, 1), shape)
    zeros = draw.rng.uniform(0, 2**bits, shape)
    zero_points = draw.choice((None, None, zeros.astype(_UINT8), dtypes.convert(zeros, dtype)))
    weight = draw_bytes(draw, (n, k * bits // 8), _UINT8)
    return Packed(weight, dtypes.convert(scales, dtype), zero_points)


def draw_input(draw: Draw, dtype: DType, m: int, k: int) -> HostArray:
    """With no infinity, and with runs of zeros, which have no scale."""
    x = dtypes.widen(draw.array((m, k), dtype, tame=True))
    x[np.isinf(x)] = 0
    if draw.values == "special":
        x[draw.rng.random(m) < 0.3, :256] = 0
    return dtypes.convert(x, dtype)


def _linear_sample(draw: Draw, dtype: DType) -> Sample:
    (m, k, n), how = matrix_extents(draw), draw_product(draw, dtype)
    m, k = draw.choice((m, m, min(m, 1))), whole_groups(draw, k, how["group_size"])
    added = [perhaps(draw, shape, dtype) for shape in ((n,), (m, n))]
    return Sample(
        [draw_input(draw, dtype, m, k), *draw_matrix(draw, dtype, n, k, how), *added], how
    )


def _planes(o: Any, matrix: Packed, dtype: DType, bits: int) -> list[Any]:
    """The weights [n, k], or with 4 bits those of the even and of the odd columns.

    All that it asks of a plugin in 8 bits is a cast.
    """
    weight, scales, zero_points = matrix
    (n, groups), width = scales.shape, weight.shape[1]
    planes = [reshaped(o, o.cast(weight, dtype=dtype), (n, groups, width // groups))]
    if bits == 4:
        high = o.floor(o.multiply(planes[0], 1 / 16))
        planes = [o.subtract(planes[0], o.multiply(high, 16.0)), high]
    zeros = 2.0 ** (bits - 1) if zero_points is None else zero_points[..., None]
    return [o.multiply(o.subtract(x, zeros), scales[..., None]).reshape((n, width)) for x in planes]


@rules.in_float32
def _linear_parts(o: Any, x: Any, *others: Any, bits: int, **_: int) -> Any:
    matrix, (m, k), n = others[:3], x.shape, others[0].shape[0]
    inputs = [o.copy(x[:, 0::2]), o.copy(x[:, 1::2])] if bits == 4 else [x]

    def product(rows: slice) -> Any:
        planes = _planes(o, Packed(*(t and t[rows] for t in matrix)), x.dtype, bits)
        terms = [o.matmul(a, b.permute((1, 0))) for a, b in zip(inputs, planes, strict=True)]
        return o.add(*terms) if bits == 4 else terms[0]

    if k and n * k <= _UNPACKED:
        y = product(slice(None))
    else:
        y, height = o.copy(0.0, shape=(m, n), dtype=x.dtype), max(_UNPACKED // max(k, 1), 1)
        for start in range(0, n if k else 0, height):
            rows = slice(start, start + height)
            o.copy(product(rows), out=y[:, rows])
    for added in others[3:]:
        y = y if added is None else o.add(y, added)
    return y


def _take_rule(
    table: Layout, indices: Layout, *others: Any, bits: int = 4, group_size: int = 32
) -> Signature:
    attributes = {"axis": 0} | packing(bits, group_size)
    dtype = rules.common_dtype(others[:1], dtypes.FLOATS)
    matrix, n, k = checked(Packed(table, *others), dtype, bits, group_size)
    flat, dense = rules.flattened(_index_view(indices, indices.shape, n), (indices.size,), 1)
    out = Layout(dtype, (indices.size, k))
    return Signature([table, flat, *matrix[1:]], [out], attributes, (*indices.shape, k), dense)


def _take(
    table: HostArray, indices: HostArray, scales: HostArray, zero_points: Maybe, **how: int
) -> HostArray:
    rows = (x if x is None else x[indices] for x in (table, scales, zero_points))
    return unpacked(Packed(*rows), how["bits"], how["group_size"])


def _take_sample(draw: Draw, dtype: DType) -> Sample:
    (count, k), how = draw.extents(2), draw_packing(draw)
    n, k = draw.choice((3, 1, 19, 70)), whole_groups(draw, min(k, 5000), how["group_size"])
    table, *others = draw_matrix(draw, dtype, n, k, how)
    return Sample([table, draw.indices((count,), n), *others], how)


def _take_parts(o: Any, table: Any, indices: Any, *others: Any, bits: int, **_: int) -> Any:
    matrix = Packed(*(x and o.take(x, indices) for x in (table, *others)))
    dtype = matrix.scales.dtype
    planes = _planes(o, matrix, dtypes.float32 if dtype in dtypes.HALVES else dtype, bits)
    y = planes[0]
    if bits == 4:
        is_even = o.equal(o.iota(length=2, dtype=dtypes.int32), 0)
        y = o.where(is_even, *(x[..., None] for x in planes)).reshape((y.shape[0], 2 * y.shape[1]))
    return y if y.dtype == dtype else o.cast(y, dtype=dtype)


def _take_labels(ranks: Sequence[int], rank: int, **_: int) -> Labels:
    whole, picks = [None, None], range(rank - 1)
    return Labels([whole, picks, whole, whole], [*picks, None])


PRODUCT_ATTRIBUTES = {"bits": "int", "group_size": "int", "input_bits": "int"}

OPS = (
    OpDef(
        name="linear_nbits",
        doc="x[m, k] @ W[n, k]^T + bias[n] + residual[m, n]. weight is uint8 [n, k * bits / 8] and "
        "holds unsigned integers q of 4 or 8 bits; of two in a byte, the low half comes first. "
        "W[i, j] = (q[i, j] - zero_points[i, g]) * scales[i, g], where g = j / group_size. "
        "group_size is a power of 2 from 16 on, and divides k. scales has the dtype of x, and "
        "zero_points has that or uint8; without them it is 2^(bits - 1). If input_bits is 8 and "
        "not 0, a kernel may first round each group of a row of x to multiples of its largest "
        "magnitude / 127, or more finely. A NaN in x makes its row NaN, and an infinity makes it "
        "infinite or NaN.",
        inputs=named("x weight scales zero_points? bias? residual?"),
        attributes=PRODUCT_ATTRIBUTES,
        rule=_linear_rule,
        reference=_linear,
        sample=_linear_sample,
        bound=conditioned(
            2,
            _linear_error,
            "the errors of linear, with terms (q + |zero_points|) |scales| |x|; with input_bits, "
            "also 4 times the root of the sum of (|W| step / 2)^2, where step is that of x",
        ),
        decomposition=_linear_parts,
        labels=einsum("*. n. n. n. n *n -> *n"),
    ),
    OpDef(
        name="take_nbits",
        doc="The rows of W[n, k] that the 1-d indices name, in the dtype of scales. table, scales "
        "and zero_points stand for W as in linear_nbits. axis is 0. Indices are int32 or int64 in "
        "[-n, n), and count from the end if negative.",
        inputs=named("table indices scales zero_points?", indexes="indices"),
        attributes={"axis": "int", "bits": "int", "group_size": "int"},
        rule=_take_rule,
        reference=_take,
        sample=_take_sample,
        bound=Bound(2, signed_zeros=False),
        decomposition=_take_parts,
        labels=_take_labels,
    ),
)
