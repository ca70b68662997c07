"""The collectives of programs and of tensor parallelism.

Paddle's own for any custom device are missing, lack bfloat16, call gloo, or index out of range for
a class of another rank.
"""

from typing import Any

from device_sdk.host import InvalidArgumentError, dtypes
from framework_core.array_api.manipulation import stack
from framework_core.bridges.paddle.distributed.job import WatchedGroup
from framework_core.bridges.paddle.distributed.slots import (
    REDUCTIONS,
    ReduceType,
    all_reduced,
    divide_by_ranks,
)
from framework_core.bridges.paddle.kernels.table import lowers
from framework_core.core.formula import reshaped
from framework_core.core.tensor import Tensor, op
from framework_core.distributed import collectives
from framework_core.lowering.basics import cast, iota
from framework_core.lowering.indexing import nonnegative


@lowers("c_identity", dtypes.REAL)
def _identity(x: Tensor, ring: int, on_compute_stream: bool, is_parallel: bool) -> Any:
    return x


@lowers("all_reduce", dtypes.REAL)
def _all_reduce(x: Tensor, kind: int, *, group: WatchedGroup) -> Any:
    return all_reduced(x, ReduceType(kind), group)


@lowers("mp_allreduce_sum", dtypes.REAL)
def _sum(x: Tensor, *, group: WatchedGroup) -> Any:
    return all_reduced(x, ReduceType.SUM, group)


@lowers("reduce", dtypes.REAL)
def _reduce(x: Tensor, root: int, kind: int, *, group: WatchedGroup) -> Any:
    collectives.reduce(result := op.copy(x), root, REDUCTIONS[kind], group=group)
    if kind == ReduceType.AVG and root == group.rank:
        divide_by_ranks(result, group.size)
    return result


def _parts(x: Tensor, ranks: int) -> Tensor:
    return reshaped(x, (ranks, x.shape[0] // ranks, *x.shape[1:]))


@lowers("reduce_scatter", dtypes.REAL)
def _reduce_scatter(x: Tensor, ranks: int, *, group: WatchedGroup) -> Any:
    return collectives.reduce_scatter(_parts(x, ranks), group=group)


@lowers("all_to_all", dtypes.REAL)
def _all_to_all(x: Tensor, *, group: WatchedGroup) -> Any:
    return reshaped(collectives.all_to_all(_parts(x, group.size), group=group), x.shape)


@lowers("all_gather", dtypes.ALL)
def _all_gather(x: Tensor, ranks: int, *, group: WatchedGroup) -> Any:
    rows = x.shape[0] if x.ndim else 1
    return reshaped(collectives.all_gather(x, group=group), (ranks * rows, *x.shape[1:]))


@lowers("broadcast", dtypes.REAL)
def _broadcast(x: Tensor, root: int, *, group: WatchedGroup) -> Any:
    collectives.broadcast(result := op.copy(x), root, group=group)
    return result


def _is_label(like: Tensor, labels: Tensor, rank: int) -> Tensor:
    """For each of this rank's classes, which are the last axis."""
    classes = like.shape[-1]
    return iota(classes, like) + rank * classes == cast(labels, dtypes.int64)


@lowers("c_softmax_with_cross_entropy", wide=True)
def _split_cross_entropy(
    logits: Tensor, labels: Tensor, ignored: int, rank: int, ranks: int, *, group: WatchedGroup
) -> Any:
    if labels.shape != (*logits.shape[:-1], 1):
        raise InvalidArgumentError(f"logits {logits.shape} cannot have the labels {labels.shape}")
    # A label that no rank has is an error, and not a loss without its logit.
    labels = op.where(
        labels == ignored, labels, _checked(labels, ignored, logits.shape[-1] * ranks)
    )
    shifted = logits - all_reduced(op.max(logits, axes=-1, keepdims=True), ReduceType.MAX, group)
    powers, picked = op.exp(shifted), op.where(_is_label(logits, labels, rank), shifted, 0.0)
    sums = stack([op.sum(x, axes=-1, keepdims=True) for x in (powers, picked)])
    sums = all_reduced(sums, ReduceType.SUM, group)
    return powers / sums[0], op.where(labels == ignored, 0.0, op.log(sums[0]) - sums[1])


def _checked(labels: Tensor, ignored: int, classes: int) -> Tensor:
    counted = nonnegative(op.where(labels == ignored, 0, labels), classes)
    return cast(op.take(iota(classes, labels), counted), labels.dtype)


@lowers("c_softmax_with_cross_entropy_grad", wide=True)
def _split_cross_entropy_grad(
    softmax: Tensor, labels: Tensor, g: Tensor, ignored: int, rank: int, ranks: int
) -> Any:
    slopes = softmax - cast(_is_label(softmax, labels, rank), softmax.dtype)
    return op.where(labels == ignored, 0.0, slopes * g)
