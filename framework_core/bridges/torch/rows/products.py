"""Matrix products and attention."""

import math
from typing import Any

import framework_core as fc
from device_sdk import InvalidArgumentError, dtypes
from device_sdk._native import Layout
from framework_core.autograd.layer_rules import attention_weights
from framework_core.bridges.torch.rows.table import (
    Declined,
    cast,
    filled,
    row,
    rows,
    same_dtype,
    wide,
)
from framework_core.tensor import Tensor, op


def _product(a: Tensor, b: Tensor, *ranks: int) -> Tensor:
    same_dtype(a, b)
    if (a.ndim, b.ndim) != ranks or a.shape[:-2] != b.shape[:-2]:
        raise InvalidArgumentError("the shapes do not fit")
    return op.matmul(a, b)


def _plus(x: Tensor, product: Tensor, beta: Any, alpha: Any) -> Any:
    """With a beta of 0, NaN in `x` does not show."""
    same_dtype(x, product)
    x = fc.broadcast_to(x, product.shape)
    product = product if alpha == 1 else product * cast(alpha, x.dtype)
    return product if beta == 0 else product + (x if beta == 1 else x * cast(beta, x.dtype))


@row("addmm")
def _addmm(x: Tensor, a: Tensor, b: Tensor, beta: Any, alpha: Any) -> Any:
    is_layer = a.ndim == b.ndim == 2 and x.shape == b.shape[1:] and x.dtype in dtypes.FLOATS
    if is_layer and alpha == beta == 1:
        same_dtype(x, a, b)
        return op.linear(a, b, x)
    return _plus(x, _product(a, b, 2, 2), beta, alpha)


rows(
    {
        "mm": lambda a, b: _product(a, b, 2, 2),
        "bmm": lambda a, b: _product(a, b, 3, 3),
        "mv": lambda a, b: _product(a, b, 2, 1),
        "dot vdot": lambda a, b: _product(a, b, 1, 1),
        "addmv": lambda x, a, b, *factors: _plus(x, _product(a, b, 2, 1), *factors),
        "baddbmm": lambda x, a, b, *factors: _plus(x, _product(a, b, 3, 3), *factors),
        "addbmm": lambda x, a, b, *factors: _plus(
            x, op.sum(_product(a, b, 3, 3), axes=0), *factors
        ),
    }
)


def _unblinded(mask: Tensor | None, query: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """A query that sees no key gives 0 in PyTorch, and NaN in the catalogue.

    Returns a mask in which such queries see all keys, and which they are.
    """
    if mask is None:
        return None, None
    repeats = zip(mask._layout.strides, mask.shape, strict=True)
    mask = mask[tuple(slice(1 if n > 1 and not stride else None) for stride, n in repeats)]
    blind = op.max(mask, axes=-1, keepdims=True) == -math.inf
    return cast(op.where(blind, 0.0, mask), query.dtype), blind


@row("_scaled_dot_product_fused_attention_overrideable")
def _attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float, causal: bool,
    debug: bool, scale: float | None,
) -> Any:  # fmt: skip
    if dropout or query.ndim != 4:
        raise Declined("the catalogue's attention has no dropout, and the bridge's has four axes")
    mask, blind = _unblinded(mask, query)
    batch, heads, length, _ = query.shape
    how = {"scale": scale, "causal": bool(causal)}
    out = None
    if query._layout.strides[1] < query._layout.strides[2]:  # the heads are joined next
        joined = Layout(query.dtype, (batch, length, heads, value.shape[-1]))
        out = fc.permute_dims(Tensor._allocate(query.device, joined), (0, 2, 1, 3))
    if blind is None:
        result = op.attention(query, key, value, mask, **how, out=out)
    else:
        result = op.where(blind, 0.0, op.attention(query, key, value, mask, **how), out=out)
    # The backward pass computes the weights again, and reads none of the other results.
    sums = filled(0, query.shape[:3], query, dtypes.float32)
    seed, offset = (filled(0, (), query, dtypes.int64) for _ in range(2))
    return result, sums, None, None, length, key.shape[2], seed, offset, None


@row("_scaled_dot_product_fused_attention_overrideable_backward")
def _attention_backward(
    g: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *rest: Any
) -> Any:
    *_, causal, _, _, scale = rest
    dtype, factor = query.dtype, query.shape[-1] ** -0.5 if scale is None else scale
    g, query, key, value = map(wide, (g, query, key, value))
    mask, blind = _unblinded(mask, query)
    g = g if blind is None else op.where(blind, 0.0, g)
    weights = attention_weights(query, key, mask, factor, causal)
    weighted = g @ value.mT * weights
    of_scores = weighted - weights * op.sum(weighted, axes=-1, keepdims=True)
    gradients = (of_scores @ key * factor, of_scores.mT @ query * factor, weights.mT @ g)
    return *(cast(x, dtype) for x in gradients), None
