"""The ops of the fast path that `nn.MultiheadAttention` and `nn.Transformer` take in inference."""

from typing import Any, NamedTuple

import torch
from torch.nn import functional


class _Options(NamedTuple):
    mask: Any = None
    with_weights: bool = True
    averaged: bool = True
    mask_type: int | None = None


def attention(query: Any, key: Any, value: Any, width: int, heads: int, *rest: Any) -> Any:
    """The batch comes first. A mask of type 1 is over the keys alone."""
    inner, outer = rest[:2], rest[2:4]  # the weight and the bias of each projection
    mask, with_weights, averaged, mask_type = _Options(*rest[4:])
    first = query.transpose(0, 1)
    operands = [first if x is query else x.transpose(0, 1) for x in (key, value)]
    keywords = {"need_weights": with_weights, "average_attn_weights": averaged}
    if mask is not None and mask_type == 1:
        keywords["key_padding_mask"] = mask
    elif mask is not None:
        keywords["attn_mask"] = mask.flatten(0, 1) if mask.ndim == 4 else mask
    result, weights = functional.multi_head_attention_forward(
        first, *operands, width, heads, *inner, None, None, False, 0.0, *outer, False, **keywords
    )
    return result.transpose(0, 1).contiguous(), weights


def encoder_layer(x: Any, width: int, heads: int, *rest: Any) -> Any:
    projections, (is_gelu, norm_first, epsilon) = rest[:4], rest[4:7]
    first_norm, second_norm, inner, outer = (rest[n : n + 2] for n in range(7, 15, 2))
    mask, mask_type = (*rest[15:], None, None)[:2]
    activation = functional.gelu if is_gelu else functional.relu

    def attend(x: Any) -> Any:
        return attention(x, x, x, width, heads, *projections, mask, False, False, mask_type)[0]

    def feed_forward(x: Any) -> Any:
        return functional.linear(activation(functional.linear(x, *inner)), *outer)

    for block, norm in ((attend, first_norm), (feed_forward, second_norm)):
        if norm_first:
            x = x + block(functional.layer_norm(x, [width], *norm, epsilon))
        else:
            x = functional.layer_norm(x + block(x), [width], *norm, epsilon)
    return x


class _Padded(torch.Tensor):  # type: ignore[misc]
    """Stands for the nested tensor that an encoder hands to its layers in place of a mask."""

    padding: Any

    @classmethod
    def of(cls, x: Any, padding: Any) -> Any:
        if type(x) is tuple:
            return tuple(cls.of(item, padding) for item in x)
        if isinstance(x, torch.Tensor):
            x = x.as_subclass(cls)
            x.padding = padding
        return x

    @classmethod
    def __torch_function__(
        cls, function: Any, _: Any, given: Any = (), keywords: Any = None
    ) -> Any:
        keywords = dict(keywords or {})
        leaves = torch.utils._pytree.tree_leaves((given, keywords))
        padding = next(x.padding for x in leaves if isinstance(x, cls))
        with torch._C.DisableTorchFunctionSubclass():
            if function is torch.Tensor.to_padded_tensor:
                return given[0].masked_fill(padding[..., None], given[1])
            if function is functional.multi_head_attention_forward:
                keywords["key_padding_mask"] = padding
            return cls.of(function(*given, **keywords), padding)


def padded(x: Any, kept: Any, check: bool = True) -> Any:
    return _Padded.of(x.clone(), ~kept)


def is_left_aligned(x: Any, kept: Any) -> bool:
    return not (kept[:, 1:] & ~kept[:, :-1]).any()
