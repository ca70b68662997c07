"""The attention of language models: grouped heads, a sliding window, and a KV cache.

The op only reads the cache. `scatter`, which every plugin has, writes new rows into it in place.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from device_sdk import dtypes
from device_sdk import layout as views
from device_sdk._native import Layout
from device_sdk.dtypes import DType, HostArray
from device_sdk.errors import DTypeError, InvalidArgumentError
from device_sdk.ops import rules
from device_sdk.ops.attention import UNSPLIT_QUERIES, block_rows, default_scale
from device_sdk.ops.bounds import Precision, conditioned, underflow
from device_sdk.ops.definition import OpDef, Signature, named
from device_sdk.ops.labels import Labels
from device_sdk.ops.products import check_inner
from device_sdk.ops.sampling import Draw, Sample
from device_sdk.ops.windows import four_axes, reshaped
from device_sdk.symbolic.integers import same


def _rule(
    *given: Any,
    scale: float | None = None,
    causal: bool = False,
    window: int = 0,
    softcap: float = 0.0,
) -> Signature:
    query, key, value, lengths, mask, sinks = given
    dtype = rules.common_dtype((query, key, value), dtypes.FLOATS)
    batch, queries, heads, depth = four_axes(query, "query", "batch, queries, heads, depth")
    _, groups, keys, _ = four_axes(key, "key", "batch, groups, keys, depth")
    check_inner(depth, key.shape[3])
    if key.shape[0] != batch or value.shape[:-1] != key.shape[:-1]:
        raise InvalidArgumentError(f"key and value must both be [{batch}, groups, keys, ...]")
    if groups < 1 or heads % groups:
        raise InvalidArgumentError(f"{heads} query heads do not divide among {groups} key heads")
    if lengths is not None and lengths.dtype not in dtypes.INTEGERS:
        raise DTypeError("lengths must be integers")
    if mask is not None and mask.dtype not in dtypes.FLOATS:
        raise InvalidArgumentError("the mask is added to the scores, so it must be a float tensor")
    window, softcap = views.as_int(window, "window"), float(softcap)
    if not 0 <= window < 2**31 or (window and not causal):
        raise InvalidArgumentError("window must be 0, or with causal a positive number below 2^31")
    if not 0 <= softcap < math.inf:
        raise InvalidArgumentError(f"softcap must be finite and not negative, not {softcap}")
    inputs = [
        *(rules.view(x, dtype) for x in (query, key, value)),
        rules.optional_view(lengths, dtypes.int32, (batch,)),
        rules.optional_view(mask, dtype, (batch, heads, queries, keys)),
        rules.optional_view(sinks, dtype, (heads,)),
    ]
    attributes: dict[str, float] = {
        "scale": default_scale(depth) if scale is None else float(scale),
        "causal": int(bool(causal)),
        "window": window,
        "softcap": softcap,
    }
    return Signature(inputs, [Layout(dtype, (batch, queries, heads, value.shape[3]))], attributes)


class _Heads(NamedTuple):
    """A call's arrays as [batch, heads, ...], with 0 for what lies past a length."""

    query: HostArray
    key: HostArray
    value: HostArray
    weights: HostArray


def _weighed(*operands: Any, scale: float, causal: int, window: int, softcap: float) -> _Heads:
    query, key, value, lengths, mask, sinks = operands
    (batch, queries, heads, _), (groups, keys) = query.shape, key.shape[1:3]
    ends = np.full(batch, keys) if lengths is None else lengths.astype(np.int64).clip(0, keys)
    ends, columns = ends.reshape(batch, 1, 1, 1), np.arange(keys)
    query = query.swapaxes(1, 2)
    key, value = (
        np.where(columns[:, None] < ends, x, 0).repeat(heads // groups, 1) for x in (key, value)
    )
    scores = query @ key.swapaxes(-1, -2) * scale
    scores = np.tanh(scores / softcap) * softcap if softcap else scores
    own = ends - queries + np.arange(queries)[:, None]
    visible = columns <= own if causal else columns < ends
    visible = visible & (columns > own - window) if window else visible
    scores = np.where(visible, scores if mask is None else scores + mask, -np.inf)
    sink = np.array(-np.inf) if sinks is None else sinks[:, None, None]
    top = np.maximum(scores.max(-1, keepdims=True, initial=-np.inf), sink)
    powers = np.exp(scores - top)
    weights = powers / (powers.sum(-1, keepdims=True) + np.exp(sink - top))
    return _Heads(query, key, value, np.where(top == -np.inf, 0, weights))


def _reference(*operands: Any, **attributes: Any) -> Any:
    heads = _weighed(*operands, **attributes)
    return (heads.weights @ heads.value).swapaxes(1, 2)


def _error(p: Precision, _: HostArray, *operands: Any, **attributes: Any) -> Any:
    query, key, value, weights = _weighed(*operands, **attributes)
    mask, sinks = operands[4:]
    magnitude = np.abs(query) @ np.abs(key.swapaxes(-1, -2)) * abs(attributes["scale"])
    rounding = p.compute * (16 if attributes["softcap"] else 4)
    shift = (p.summing(query.shape[-1] + 1) + rounding + 2 * p.product) * magnitude
    shift = shift + p.compute * (4 * attributes["softcap"] + (0 if mask is None else 2 * abs(mask)))
    shift = shift + (0 if sinks is None else 2 * p.compute * np.abs(sinks)[:, None, None])
    shift = np.where(weights > 0, shift, 0)
    relative = shift + (shift * weights).sum(-1, keepdims=True) + p.storage + 2 * p.product
    relative = relative + 2 * p.summing_at_worst(key.shape[-2] + 4) + 8 * p.compute
    return ((weights * relative + underflow(p)) @ np.abs(value)).swapaxes(1, 2)


def _sample(draw: Draw, dtype: DType) -> Sample:
    queries, keys, depth, width = (min(n, 300) for n in draw.extents(4, elements=100_000))
    if draw.sizes in ("long", "large") and draw.flag():  # a step of decoding, in a long context
        queries, keys, depth = draw.choice((1, 1, 3)), draw.choice((513, 1025, 2049)), 64
    keys, width = draw.choice((keys, keys + queries, queries)), draw.choice((depth, depth, width))
    batch, groups, each = (draw.choice(options) for options in ((1, 1, 2), (1, 2, 3), (1, 2, 3, 4)))
    heads, spread = groups * each, 6 if draw.values == "stress" else 1
    query = draw.rng.normal(0, spread, (batch, queries, heads, depth))
    key, value = (draw.rng.normal(0, spread, (batch, groups, keys, n)) for n in (depth, width))
    mask = draw.rng.normal(0, spread, (batch, heads, queries, keys))
    lengths = draw.rng.integers(min(queries, keys), keys + 1, batch).astype(np.int32)
    if draw.values in ("special", "wide"):
        lengths = draw.rng.integers(-1, keys + 3, batch).astype(np.int32)
        hidden = draw.rng.random(mask.shape) < draw.rng.choice((0.5, 0.5, 1), (queries, 1))
        mask[hidden] = -np.inf if draw.values == "special" else -1e4
    has_lengths, has_mask = draw.choice((False, True, True)), draw.choice((False, False, True))
    if has_lengths and draw.values == "special":  # the rest of a cache holds anything
        unwritten = np.arange(keys)[:, None] >= lengths.max()
        key, value = np.where(unwritten, np.nan, key), np.where(unwritten, np.inf, value)
    sinks = draw.choice((None, None, None, dtypes.convert(draw.rng.normal(0, 2, heads), dtype)))
    causal = draw.choice((False, True, True, True))
    keywords = {
        "scale": draw.choice((None, 0.3)),
        "causal": causal,
        "window": draw.choice((0, 0, 1, 3, keys // 2 + 1)) * causal,
        "softcap": draw.choice((0.0, 0.0, 0.0, 2.5)),
    }
    query, key, value, mask = (dtypes.convert(x, dtype) for x in (query, key, value, mask))
    optional = [lengths if has_lengths else None, mask if has_mask else None, sinks]
    return Sample([query, key, value, *optional], keywords)


def _in_steps(o: Any, *operands: Any, scale: float, softcap: float) -> Any:
    """What `attention` cannot express. No row of the bias is all minus infinity."""
    query, key, value, bias, sinks = operands
    scores = o.multiply(o.matmul(query, key.permute((0, 1, 2, 4, 3))), scale)
    if softcap:
        scores = o.multiply(o.tanh(o.divide(scores, softcap)), softcap)
    scores = scores if bias is None else o.add(scores, bias)
    if sinks is None:
        return o.matmul(o.softmax(scores), value)
    top = o.maximum(o.max(scores, axes=-1, keepdims=True), sinks)
    powers = o.exp(o.subtract(scores, top))
    total = o.add(o.sum(powers, axes=-1, keepdims=True), o.exp(o.subtract(sinks, top)))
    return o.divide(o.matmul(powers, value), total)


@rules.in_float32
def _parts(o: Any, *operands: Any, scale: float, causal: int, window: int, softcap: float) -> Any:
    query, key, value, lengths, mask, sinks = operands
    (batch, queries, heads, depth), (_, groups, keys, width) = query.shape, value.shape
    result, each = (batch, queries, heads, width), heads // groups
    if not keys:
        return o.copy(0.0, shape=result, dtype=query.dtype)
    # Every tensor gets the axes [batch, groups, the heads of a group, queries, keys or depth].
    query = query.reshape((batch, queries, groups, each, depth)).permute((0, 2, 3, 1, 4))
    key, value = key[:, :, None], value[:, :, None]
    mask = mask and mask.reshape((batch, groups, each, queries, keys))
    mask = mask and mask[:, *(slice(None if step else 1) for step in mask.layout.strides[1:3])]
    sinks = sinks and sinks.reshape((groups, each, 1, 1))
    is_plain = not (lengths or mask or sinks or window or softcap)
    sees_all = not causal or same(queries, 1)
    if is_plain and (sees_all or same(queries, keys)):
        y = o.attention(query, key, value, scale=scale, causal=not sees_all)
        return reshaped(o, y.permute((0, 3, 1, 2, 4)), result)
    columns, rows = (o.iota(length=n, dtype=dtypes.int32) for n in (keys, queries))
    if lengths is None:
        ends = o.add(columns[-1:], 1)
    else:
        ends = o.minimum(o.maximum(lengths, 0), o.add(columns[-1:], 1))[:, None, None, None, None]
        key, value = (o.where(o.less(columns[:, None], ends), x, 0.0) for x in (key, value))
    own = o.add(o.subtract(rows, o.add(rows[-1:], 1))[:, None], ends)

    def attend(block: slice) -> Any:
        bias, visible = mask and mask[..., block, :], []
        if causal:
            visible.append(o.less_equal(columns, own[..., block, :]))
        elif lengths is not None:
            visible.append(o.less(columns, ends))
        if window:
            visible.append(o.less(o.subtract(own[..., block, :], columns), window))
        if visible:
            shown = bias or o.copy(0.0, dtype=query.dtype)
            bias = o.where(functools.reduce(o.bitwise_and, visible), shown, -math.inf)
        blind = bias and o.equal(o.max(bias, axes=-1, keepdims=True), -math.inf)
        given = (query[..., block, :], key, value, bias and o.where(blind, 0.0, bias))
        if softcap or sinks:
            y = _in_steps(o, *given, sinks, scale=scale, softcap=softcap)
        else:
            y = o.attention(*given, scale=scale)
        return (o.where(blind, 0.0, y) if blind else y).permute((0, 3, 1, 2, 4))

    if queries <= UNSPLIT_QUERIES:
        return reshaped(o, attend(slice(None)), result)
    out = o.copy(0.0, shape=(batch, queries, groups, each, width), dtype=query.dtype)
    height = block_rows((batch, heads), keys, depth)
    for start in range(0, queries, height):
        block = slice(start, start + height)
        o.copy(attend(block), out=out[:, block])
    return out.reshape(result)


def _labels(*_: Any, **__: Any) -> Labels:
    whole = ["b", None, None, None]
    return Labels([whole, whole, ["b", None, None, "e"], ["b"], whole, [None]], [*whole[:3], "e"])


OPS = (
    OpDef(
        name="grouped_attention",
        doc="out[b, q, h, e] from query[b, q, h, d], key[b, g, k, d] and value[b, g, k, e]. Head i "
        "uses the keys and values of group i / (h / g). A batch entry has n keys: k, or its "
        "element of the int32 lengths[b], held to [0, k]. The rows from n on may hold anything, "
        "so key and value can be a cache that scatter fills in place. The queries are the last "
        "tokens: query i has the position p = n - q + i. If causal it sees the keys up to p, and "
        "if window is not 0, only those after p - window. A score is query . key * scale, then "
        "softcap * tanh(score / softcap) if softcap is not 0, plus mask[b, h, q, k]. The softmax "
        "is over the visible scores, and over the head's element of sinks[h], which has no "
        "value. A query that sees no key, or only minus infinity, gives 0.",
        inputs=named("query key value lengths? mask? sinks?"),
        attributes={"scale": "float", "causal": "int", "window": "int", "softcap": "float"},
        rule=_rule,
        reference=_reference,
        sample=_sample,
        bound=conditioned(2, _error, "the errors of both products and the softmax"),
        decomposition=_parts,
        labels=_labels,
        precision="half",
    ),
)
