"""Scaled dot-product attention."""

import math
from typing import Any

import numpy as np

from device_sdk import dtypes
from device_sdk import layout as views
from device_sdk._native import Layout
from device_sdk.dtypes import DType, HostArray, Shape
from device_sdk.errors import InvalidArgumentError
from device_sdk.ops import normalization, rules
from device_sdk.ops.bounds import Precision, conditioned, underflow
from device_sdk.ops.definition import Maybe, OpDef, Signature, named
from device_sdk.ops.labels import einsum
from device_sdk.ops.products import check_inner, plus
from device_sdk.ops.sampling import Draw, Sample

#: A block of this many scores costs little memory, and enough time to hide that of its launches.
_BLOCK_SCORES = 1 << 20
#: Up to this many queries the decomposition is one block, which a graph compiler can take whole.
UNSPLIT_QUERIES = 512


def default_scale(depth: int) -> float:
    return float(max(depth, 1) ** -0.5)


def block_rows(batch: Shape, keys: int, depth: int) -> int:
    """How many queries to take at a time, so that memory is linear in the length.

    With fewer than twice the depth, reading the keys and values again would take most of the time.
    """
    rows = max(_BLOCK_SCORES // max(math.prod(batch) * keys, 1), 2 * depth, 1)
    return 1 << (rows - 1).bit_length()


def is_one_block(batch: Shape, queries: int, keys: int, depth: int) -> bool:
    """Small calls are told apart without `block_rows`, which would pin symbolic extents."""
    is_small = math.prod(batch) * queries * keys <= _BLOCK_SCORES or queries <= 2 * depth
    return is_small or queries <= block_rows(batch, keys, depth)


def _attention_rule(*given: Any, scale: float | None = None, causal: bool = False) -> Signature:
    query, key, value, mask, residual = given
    if mask is not None and mask.dtype not in dtypes.FLOATS:
        raise InvalidArgumentError("the mask is added to the scores, so it must be a float tensor")
    dtype = rules.common_dtype((query, key, value, residual), dtypes.FLOATS)
    operands = (query, key, value)
    if min(len(x.shape) for x in operands) < 2:
        raise InvalidArgumentError("query, key and value must be [..., length, depth]")
    (queries, depth), keys = query.shape[-2:], key.shape[-2]
    check_inner(depth, key.shape[-1])
    check_inner(keys, value.shape[-2])
    batch = views.broadcast_shapes(*(x.shape[:-2] for x in operands))
    inputs = [rules.view(x, dtype, batch + x.shape[-2:]) for x in operands]
    scores = rules.optional_view(mask, dtype, (*batch, queries, keys))
    scale = default_scale(depth) if scale is None else float(scale)
    out = Layout(dtype, (*batch, queries, value.shape[-1]))
    attributes: dict[str, float] = {"scale": scale, "causal": int(bool(causal))}
    added = rules.optional_view(residual, dtype, out.shape)
    return Signature([*inputs, scores, added], [out], attributes)


def _weights(query: HostArray, key: HostArray, mask: Maybe, scale: float, causal: int) -> Any:
    scores = query @ key.swapaxes(-1, -2) * scale + (0 if mask is None else mask)
    if causal:
        scores = np.where(np.tri(*scores.shape[-2:], dtype=np.bool_), scores, -np.inf)
    return normalization.softmax(scores, axis=-1)


def _attention(*operands: Any, scale: float, causal: int) -> Any:
    query, key, value, mask, residual = operands
    return plus(_weights(query, key, mask, scale, causal) @ value, residual)


def _attention_sample(draw: Draw, dtype: DType) -> Sample:
    batch = draw.batch()
    extents = draw.extents(4, elements=200_000)
    queries, keys, depth, width = (n if draw.is_free else min(n, 300) for n in extents)
    width = draw.choice((width, depth, depth)) if draw.is_free else width
    shapes = ((queries, depth), (keys, depth), (keys, width), (queries, keys))
    spread = 6 if draw.values == "stress" else 1
    query, key, value, mask = (draw.rng.normal(0, spread, batch + shape) for shape in shapes)
    keywords = {"scale": draw.choice((None, 0.3)), "causal": draw.flag()}
    if draw.values in ("special", "wide"):
        hidden = draw.rng.random(mask.shape) < 0.5
        hidden[..., :1] = False
        mask[hidden] = -np.inf if draw.values == "special" else float(dtypes.finfo(dtype).min)
    elif draw.values == "patterned":  # padding on the left, or a sliding window
        rows, start = np.arange(queries)[:, None], draw.rng.integers(keys)
        rows += 0 if keywords["causal"] else max(keys - queries, 0)  # as behind a cache
        first = np.minimum(start, rows) if draw.rng.random() < 0.5 else rows - start // 4
        hidden = np.arange(keys) < np.minimum(first, keys - 1)
        low = draw.rng.choice((-np.inf, -np.inf, -1e4, -3e4 if dtype == dtypes.float16 else -1e9))
        padded = np.isfinite(low) & (draw.rng.random((*batch, queries, 1)) < 0.3)  # whole queries
        mask = np.where(hidden | padded, low, mask * 0)
    elif draw.values == "spiked":  # a few keys get all the weight
        key = draw.array(key.shape, dtype, tame=True)
    operands = [dtypes.convert(x, dtype) for x in (query, key, value, mask)]
    masked = draw.choice((None, operands[3], operands[3]))
    residual = draw.array((*batch, queries, width), dtype, tame=True) if draw.flag() else None
    return Sample([*operands[:3], masked, residual], keywords)


def _attention_error(p: Precision, _: HostArray, *operands: Any, scale: float, causal: int) -> Any:
    query, key, value, mask, residual = operands
    weights = _weights(query, key, mask, scale, causal)
    magnitude = np.abs(query) @ np.abs(key.swapaxes(-1, -2)) * abs(scale)
    shift = (p.summing(query.shape[-1] + 1) + 4 * p.compute + 2 * p.product) * magnitude
    shift = np.where(weights > 0, shift + (0 if mask is None else 2 * p.compute * np.abs(mask)), 0)
    # An error in a score is a relative error in its weight, and through the sum in all others.
    # The weights may be stored in the operands' dtype on their way to the second product.
    relative = shift + (shift * weights).sum(-1, keepdims=True) + p.storage + 2 * p.product
    relative = relative + 2 * p.summing_at_worst(key.shape[-2] + 4) + 8 * p.compute
    relative = relative + (0 if residual is None else p.storage)  # stored before it is added
    return (weights * relative + underflow(p)) @ np.abs(value)


def _attention_parts(o: Any, *operands: Any, scale: float, causal: int) -> Any:
    query, key, value, mask, residual = operands
    if residual is not None:  # a kernel that declines the residual still does the rest
        return o.add(o.attention(query, key, value, mask, scale=scale, causal=causal), residual)
    dtype, (*batch, queries, depth), keys = query.dtype, query.shape, key.shape[-2]
    if dtype in dtypes.HALVES:
        query, key, value = (o.cast(x, dtype=dtypes.float32) for x in (query, key, value))
    key = key.permute((*range(len(batch)), len(batch) + 1, len(batch)))
    if causal:
        rows, columns = (o.iota(length=n, dtype=dtypes.int32) for n in (queries, keys))

    def attend(block: slice) -> Any:
        scores = o.multiply(o.matmul(query[..., block, :], key), scale)
        if mask is not None:
            scores = o.add(scores, mask[..., block, :])
        if causal:
            scores = o.where(o.less_equal(columns, rows[block, None]), scores, -math.inf)
        return o.matmul(o.softmax(scores), value)

    if queries <= UNSPLIT_QUERIES or is_one_block(tuple(batch), queries, keys, depth):
        result = attend(slice(None))
    else:
        height = block_rows(tuple(batch), keys, depth)
        result = o.copy(0.0, shape=(*batch, queries, value.shape[-1]), dtype=value.dtype)
        for start in range(0, queries, height):
            block = slice(start, start + height)
            o.copy(attend(block), out=result[..., block, :])
    return result if result.dtype == dtype else o.cast(result, dtype=dtype)


OPS = (
    OpDef(
        name="attention",
        doc="softmax(query[..., q, d] @ key[..., k, d]^T * scale + mask[..., q, k]) @ "
        "value[..., k, e] + residual[..., q, e]. All tensors have the same leading axes. If "
        "causal, query i sees the keys up to i. The product is 0 where k is 0, and NaN for a "
        "query that sees only minus infinity.",
        inputs=named("query key value mask? residual?"),
        attributes={"scale": "float", "causal": "int"},
        rule=_attention_rule,
        reference=_attention,
        sample=_attention_sample,
        bound=conditioned(2, _attention_error, "the errors of both products and the softmax"),
        decomposition=_attention_parts,
        labels=einsum(
            "*q. *.. *.e *q. *qe -> *qe", whole=lambda causal=0, **_: "q" if causal else ""
        ),
        precision="half",
    ),
)
