"""Scaled dot-product attention, for the calls that `choose_attention` in the shim keeps whole."""

from collections.abc import Sequence
from typing import Any

import framework_core as fc
from device_sdk.host import Layout, dtypes
from framework_core.bridges.torch.ops.random import _Source
from framework_core.bridges.torch.ops.table import lowers
from framework_core.core.tensor import Tensor, op
from framework_core.lowering.attention import Attention, Dropout, blind_queries
from framework_core.lowering.basics import cast, filled, like_operands, working


def _unblinded(mask: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """A mask in which the queries that see no key see all keys, and which queries those are."""
    if mask is None:
        return None, None
    repeats = zip(mask._layout.strides, mask.shape, strict=True)
    mask = mask[tuple(slice(1 if n > 1 and not stride else None) for stride, n in repeats)]
    blind = blind_queries(mask)
    return op.where(blind, 0.0, mask), blind


def _grouped(query: Tensor, key: Tensor, *operands: Tensor | None) -> list[Any]:
    """Where query heads share keys, gives each group an axis along which its keys broadcast."""
    heads, groups = query.shape[-3], key.shape[-3]

    def split(x: Tensor | None) -> Tensor | None:
        if x is None or x.ndim < 3 or groups in (1, heads):
            return x
        outer = min(groups, x.shape[-3])
        return fc.reshape(x, (*x.shape[:-3], outer, x.shape[-3] // outer, *x.shape[-2:]))

    return [split(x) for x in (query, key, *operands)]


def _output(query: Tensor, width: int) -> Tensor:
    """Its heads lie side by side if the query's do, because they are then joined next."""
    *batch, heads, length, _ = query.shape
    if query._layout.strides[-3] >= query._layout.strides[-2]:
        return Tensor._allocate(query.device, Layout(query.dtype, (*batch, heads, length, width)))
    joined = Tensor._allocate(query.device, Layout(query.dtype, (*batch, length, heads, width)))
    return fc.moveaxis(joined, -2, -3)


def _is_grouped(query: Tensor, key: Tensor, mask: Tensor | None, causal: bool) -> bool:
    """Whether the call is one of `grouped_attention`, whose queries are the last tokens."""
    shares_keys = query.ndim == 4 and key.shape[1] != query.shape[1]
    is_exact = mask is None or mask.dtype == query.dtype
    return shares_keys and is_exact and (not causal or query.shape[2] == key.shape[2])


def _attend(operands: Sequence[Any], dropout: float, causal: bool, scale: Any) -> Dropout | None:
    """Writes to the last operand."""
    q, k, v, mask, out = _grouped(*operands)
    (mask, blind), draws = _unblinded(mask), None
    if dropout:
        call = Attention(q, k, v, mask, scale=scale, causal=causal)
        draws = call.draw(dropout, _Source(None, q.device.index))
        attended = call.with_dropout(draws)
    else:
        if mask is not None and mask.dtype != q.dtype:  # a half type would round the mask
            q = cast(q, working(q.dtype))
        direct = out if blind is None else None
        attended = op.attention(q, k, v, mask, scale=scale, causal=bool(causal), out=direct)
    if blind is not None:
        op.where(blind, 0.0, cast(attended, out.dtype), out=out)
    elif dropout:
        op.copy(attended, dtype=out.dtype, out=out)
    return draws


@lowers("_scaled_dot_product_fused_attention_overrideable")
def _attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *rest: Any) -> Any:
    dropout, causal, _, scale = rest
    result, draws = _output(query, value.shape[-1]), None
    if not dropout and _is_grouped(query, key, mask, causal):
        q, out = (fc.moveaxis(x, 1, 2) for x in (query, result))
        op.grouped_attention(q, key, value, None, mask, scale=scale, causal=bool(causal), out=out)
    else:
        draws = _attend((query, key, value, mask, result), dropout, causal, scale)
    if draws:
        seed, offset = (cast(x, dtypes.int64) for x in (draws.key, draws.counter))
    else:
        seed, offset = (filled(0, (), query, dtypes.int64) for _ in range(2))
    # The backward pass computes the weights again, and does not read their sums.
    sums = filled(0, (1, *query.shape[:-1])[-3:], query, dtypes.float32)
    return result, sums, None, None, query.shape[-2], key.shape[-2], seed, offset, None


@lowers("_scaled_dot_product_fused_attention_overrideable_backward")
def _attention_backward(
    g: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Any, needed: list[bool], *rest: Any
) -> Any:
    *_, dropout, causal, seed, offset, scale = rest
    q, k, v, given, g = _grouped(query, key, value, mask, g)
    bias, blind = _unblinded(given)
    if bias is not None:
        g = op.where(blind, 0.0, g)
        bias = fc.broadcast_to(bias, given.shape)
    draws = Dropout(dropout, *(cast(x, dtypes.uint64) for x in (seed, offset))) if dropout else None
    wanted = [position for position, is_needed in enumerate(needed) if is_needed]
    gradients = Attention(q, k, v, bias, scale=scale, causal=causal).gradients(g, wanted, draws)
    return like_operands(gradients, (query, key, value, mask))
