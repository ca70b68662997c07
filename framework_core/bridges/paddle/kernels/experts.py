"""Routing tokens to experts. A token that is dropped has the expert -1.

Paddle's own kernels for any custom device compute on the host, and crash on such a token.
"""

from typing import Any

import numpy as np

from device_sdk.host import InvalidArgumentError, Layout, dtypes
from device_sdk.host.collectives import Collective, Kind
from framework_core.bridges.paddle.distributed.job import WatchedGroup
from framework_core.bridges.paddle.kernels.table import lowers
from framework_core.core.formula import reshaped
from framework_core.core.tensor import Tensor, op
from framework_core.lowering.basics import cast, iota, merged


def _choices(experts: Tensor, count: int) -> Tensor:
    """A row for each token, with 1 for its expert."""
    return cast(merged(experts)[:, None] == iota(count, experts), dtypes.int64)


def _for_its_expert(choices: Tensor, values: Tensor) -> Tensor:
    return op.sum(choices * values, axes=1)


@lowers("number_count", dtypes.SIGNED)
def _count(experts: Tensor, count: int) -> Any:
    return cast(op.sum(_choices(experts, count), axes=0), experts.dtype)


@lowers("assign_pos", dtypes.SIGNED)
def _tokens_by_expert(experts: Tensor, ends: Tensor, length: Tensor) -> Any:
    choices, kept = _choices(experts, ends.size), length.item()
    places = _for_its_expert(choices, merged(ends) - op.cumsum(choices, axis=0))
    places = op.where(merged(experts) < 0, kept, places)
    blank = op.copy(0, shape=(kept + 1,), dtype=dtypes.int64, device=experts.device)
    return cast(
        op.scatter(blank, places, iota(experts.size, experts), axis=0)[:kept], experts.dtype
    )


@lowers("limit_by_capacity", dtypes.SIGNED)
def _limited(counts: Tensor, capacity: Tensor, ranks: int) -> Any:
    """The first ranks' tokens fill an expert."""
    table = reshaped(counts, (ranks, capacity.size))
    room = op.maximum(merged(capacity) - op.cumsum(table, axis=0) + table, 0)
    return reshaped(cast(op.minimum(table, room), counts.dtype), counts.shape)


@lowers("prune_gate_by_capacity", dtypes.SIGNED)
def _pruned(experts: Tensor, counts: Tensor, each: int, ranks: int) -> Any:
    choices = _choices(experts, counts.size)
    excess = _for_its_expert(choices, op.cumsum(choices, axis=0) - merged(counts))
    return op.where(reshaped(excess, experts.shape) > 0, -1, experts)


@lowers("random_routing")
def _second_dropped(chances: Tensor, weights: Tensor, experts: Tensor) -> Any:
    is_second = iota(experts.shape[1], experts) == 1
    return op.where(is_second & (2 * weights < merged(chances)[:, None]), -1, experts)


def _runs(counts: Tensor, ranks: int, *, by_expert: bool) -> tuple[list[tuple[int, slice]], int]:
    """Each rank and expert's rows, in that order, with the rank; and the number of all rows."""
    if counts.dtype not in dtypes.INTEGERS or counts.size % ranks:
        raise InvalidArgumentError(f"the counts must be as many integers for each of {ranks} ranks")
    table = counts.numpy().astype(np.int64).reshape(ranks, -1)
    if (table < 0).any():
        raise InvalidArgumentError("an expert's count of rows cannot be negative")
    ends = (
        np.cumsum(table.T).reshape(-1, ranks).T
        if by_expert
        else np.cumsum(table).reshape(ranks, -1)
    )
    runs = [
        (at[0], slice(int(ends[at] - n), int(ends[at]))) for at, n in np.ndenumerate(table) if n
    ]
    return runs, int(table.sum())


def _exchanged(x: Tensor, sent: Tensor, received: Tensor, group: WatchedGroup, name: str) -> Tensor:
    """Tokens lie in the order of their ranks, and at the experts in the order of those."""
    to_experts = name == "global_scatter"
    sends, needed = _runs(sent, group.size, by_expert=not to_experts)
    receives, rows = _runs(received, group.size, by_expert=to_experts)
    if not x.ndim or x.shape[0] < needed:
        raise InvalidArgumentError(f"{name} is to send {needed} rows of a tensor of {x.shape}")
    result = Tensor._allocate(x.device, Layout(x.dtype, (rows, *x.shape[1:])))
    messages = [Collective(Kind.SEND, x[part], None, peer=peer) for peer, part in sends]
    messages += [Collective(Kind.RECEIVE, None, result[part], peer=peer) for peer, part in receives]
    group.exchange(messages, name)
    return result


@lowers("global_scatter", dtypes.REAL)
def _to_experts(x: Tensor, own: Tensor, experts: Tensor, *, group: WatchedGroup) -> Any:
    return _exchanged(x, own, experts, group, "global_scatter")


@lowers("global_gather", dtypes.REAL)
def _from_experts(x: Tensor, own: Tensor, experts: Tensor, *, group: WatchedGroup) -> Any:
    return _exchanged(x, experts, own, group, "global_gather")
