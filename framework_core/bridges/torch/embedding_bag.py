"""`nn.EmbeddingBag` as a lookup and a scatter, through which autograd goes."""

from typing import Any

import torch

from framework_core.bridges.torch.arguments import composite

_SUM, _MEAN, _MAX = range(3)


def embedding_bag(
    weight: Any,
    indices: Any,
    offsets: Any,
    by_frequency: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    factors: Any = None,
    has_end: bool = False,
    padding: int | None = None,
) -> Any:
    """The bags' vectors, each index's bag, the bags' sizes, and the rows that had the maxima."""
    fits = weight.ndim == 2 and indices.ndim == offsets.ndim == 1 and len(offsets) and len(indices)
    fits = fits and weight.is_floating_point() and mode in (_SUM, _MEAN, _MAX)
    fits = fits and (padding is None or -len(weight) <= padding < len(weight))
    if factors is not None:
        fits = fits and (mode, factors.shape, factors.dtype) == (_SUM, indices.shape, weight.dtype)
    if not fits or ((by_frequency or sparse) and weight.requires_grad):
        given = weight, indices, offsets, by_frequency, mode, sparse, factors, has_end, padding
        return composite("embedding_bag.padding_idx", *given)
    are_inside = (offsets[0] == 0) & (offsets[-1] <= len(indices))
    torch._assert_async(are_inside, "embedding_bag: offsets must start at 0 and stay in the input")
    count, places = len(offsets) - has_end, torch.arange(len(indices), device=indices.device)
    bags = torch.searchsorted(offsets, places, right=True) - 1
    if padding is not None:  # one more bag takes what is left out
        bags = bags.masked_fill(indices == padding % len(weight), count)
    sizes = bags.new_zeros(count + 1).index_add(0, bags, torch.ones_like(bags))[:count]
    rows = torch.embedding(weight, indices).to(torch.promote_types(weight.dtype, torch.float32))
    totals = rows.new_zeros(count + 1, rows.shape[1])
    if mode != _MAX:
        totals = totals.index_add(0, bags, rows if factors is None else rows * factors[:, None])
        totals = totals[:count] / sizes.clamp(min=1)[:, None] if mode == _MEAN else totals[:count]
        return totals.to(weight.dtype, copy=True), bags, sizes, sizes.clone()
    values, is_empty = rows.detach(), (sizes == 0)[:, None]
    spread = bags[:, None].expand_as(rows)
    peaks = totals.scatter_reduce(0, spread, values, "amax", include_self=False)[bags]
    holders = torch.where((values == peaks) | values.isnan(), places[:, None], len(places))
    first = totals.long().scatter_reduce(0, spread, holders, "amin", include_self=False)[:count]
    largest = rows.gather(0, first).masked_fill(is_empty, 0).to(weight.dtype)
    return largest, bags, sizes, indices[first].masked_fill(is_empty, 0)
