"""Operators that sort, or whose result's size depends on the data."""

import math

import framework_core as fc
from device_sdk.host import HostArray, dtypes
from device_sdk.host.views import normalize_axis
from framework_core.array_api.indexing import flat_nonzero
from framework_core.core.tensor import Tensor, op
from framework_core.lowering.checks import require
from framework_core.lowering.reductions import top_k
from framework_core.onnx.context import Context, Lowering, leave_trace


def _top_k(ctx: Context, x: Tensor, given_k: HostArray | None = None) -> tuple[Tensor, Tensor]:
    axis, largest = normalize_axis(ctx["axis"], x.ndim), bool(ctx.get("largest", 1))
    k = ctx["k"] if given_k is None else given_k.item()
    require(0 <= k <= x.shape[axis], f"k is {k}, but the axis has {x.shape[axis]} elements")
    return top_k(x, k, axis, largest=largest)


def _non_zero(ctx: Context, x: Tensor) -> Tensor:
    leave_trace()
    return fc.stack(fc.nonzero(x)) if x.ndim else fc.nonzero(x[None])[0][None][:0]


def _compress(ctx: Context, x: Tensor, condition: Tensor) -> Tensor:
    leave_trace()
    return fc.take(x, flat_nonzero(condition), axis=ctx.get("axis"))


def _unique(ctx: Context, x: Tensor) -> tuple[Tensor, ...]:
    """Slices are ranked column by column, each breaking the ties of those before it."""
    leave_trace()
    x, axis = (x, ctx["axis"]) if "axis" in ctx.attributes else (fc.reshape(x, -1), 0)
    slices = fc.moveaxis(x, axis, 0)
    count = len(slices)
    ranks = fc.zeros(count, dtype=dtypes.int64, device=x.device)
    columns = math.prod(slices.shape[1:]) if count > 1 else 0
    for column in fc.reshape(slices, (count, columns)).T if columns else ():
        keys = ranks * count + fc.unique_inverse(column).inverse_indices
        ranks = fc.unique_inverse(keys).inverse_indices
    _, first, inverse, counts = fc.unique_all(ranks)
    if not ctx["sorted"]:
        order = fc.argsort(first)
        first, inverse, counts = first[order], fc.argsort(order)[inverse], counts[order]
    return op.take(x, first, axis=axis), first, inverse, counts


LOWERINGS: dict[str, Lowering] = {
    "Compress": _compress,
    "NonZero": _non_zero,
    "TopK": _top_k,
    "Unique": _unique,
}
