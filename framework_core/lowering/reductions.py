"""Reductions, scans and selections that are more than one catalogue op."""

import math
from collections.abc import Callable
from typing import Any

from device_sdk.host import dtypes, programs
from device_sdk.host.views import normalize_axis
from framework_core.array_api.elementwise import isfinite
from framework_core.array_api.manipulation import along, flip
from framework_core.array_api.sorting import argsort
from framework_core.core.formula import reshaped
from framework_core.core.tensor import Tensor, op
from framework_core.lowering.basics import cast


def log_sum_exp(x: Tensor, *, axes: Any, keepdims: bool) -> Tensor:
    if not x.size:
        return op.log(op.sum(x, axes=axes, keepdims=keepdims))
    peak = op.max(x, axes=axes, keepdims=True)
    peak = op.where(isfinite(peak), peak, 0.0)
    logarithm = op.log(op.sum(op.exp(x - peak), axes=axes, keepdims=keepdims))
    return logarithm + reshaped(peak, logarithm.shape)


def scanned(
    scan: Callable[..., Tensor], x: Tensor, axis: int, *, exclusive: bool, reverse: bool
) -> Tensor:
    """`scan` is `cumulative_sum` or `cumulative_prod`."""
    axis = normalize_axis(axis, x.ndim)
    flipped = (axis,) if reverse else ()
    y = scan(flip(x, axis=flipped), axis=axis, dtype=x.dtype, include_initial=exclusive)
    return flip(along(y, axis, slice(x.shape[axis])), axis=flipped)


def _has_top_k(x: Tensor, attributes: dict[str, Any]) -> bool:
    return programs.route(x.device, "top_k", [programs.Value(x._layout, 0)], attributes) != "host"


def top_k(x: Tensor, k: int | None, axis: int, *, largest: bool) -> tuple[Tensor, Tensor]:
    """The first `k` values of a stable sort, or all, and their indices. NaN is the largest."""
    axis = normalize_axis(axis, x.ndim)
    how = {"k": k, "axis": axis, "largest": largest}
    if k is not None and 1 < k < x.shape[axis] and _has_top_k(x, how):
        order = op.top_k(x, **how)
    elif k != 1 or not x.size:
        order = along(argsort(x, axis=axis, descending=largest), axis, slice(k))
    elif largest or x.dtype not in dtypes.FLOATS:
        order = (op.argmax if largest else op.argmin)(x, axis=axis, keepdims=True)
    else:  # argmin would choose a NaN
        least = op.min(op.where(op.isnan(x), math.inf, x), axes=axis, keepdims=True)
        order = op.argmax(cast(x == least, x.dtype), axis=axis, keepdims=True)
    return op.gather(x, order, axis=axis), order


def p_norm(x: Tensor, p: float) -> Tensor:
    """Along the last axis. With a `p` of 0 it counts the elements that are not 0."""
    if p in (math.inf, -math.inf):
        return (op.max if p > 0 else op.min)(abs(x), axes=-1)
    if p == 2:
        return op.sqrt(op.sum(x * x, axes=-1))
    if p in (0, 1):
        return op.sum(abs(x) if p else op.sign(abs(x)), axes=-1)
    return op.pow(op.sum(op.pow(abs(x), float(p)), axes=-1), 1 / p)
