"""Reductions, running totals, sorting and searching."""

import math
from collections.abc import Callable
from typing import Any

import framework_core as fc
from device_sdk.host import HostArray, dtypes
from device_sdk.host.views import normalize_axis
from framework_core.array_api.indexing import flat_nonzero
from framework_core.array_api.statistics import integer_mean, product
from framework_core.core.formula import widened
from framework_core.core.tensor import Tensor, op
from framework_core.lowering.basics import extreme_value
from framework_core.lowering.checks import require
from framework_core.lowering.reductions import log_sum_exp, scanned, top_k
from framework_core.onnx.context import Context, Lowering, Value, leave_trace


def _extreme(name: str) -> Callable[..., Any]:
    def reduce(ctx: Context, x: Value, **over: Any) -> Any:
        if x.size:
            return ctx.op(name, x, **over)
        shape = ctx.op("any", x, **over).shape
        return fc.full(
            shape, extreme_value(x.dtype, highest=name == "min"), dtype=x.dtype, device=ctx.device
        )

    return reduce


def _mean(ctx: Context, x: Value, **over: Any) -> Any:
    if x.dtype not in dtypes.INTEGERS:
        return ctx.op("mean", x, **over)
    return integer_mean(x, **over, run=ctx.op)


def _prod(ctx: Context, x: Value, **over: Any) -> Any:
    return product(x, **over) if isinstance(x, Tensor) else ctx.op("prod", x, **over)


def _in_floats(function: Callable[..., Tensor]) -> Callable[..., Any]:
    def reduce(ctx: Context, x: Value, **over: Any) -> Any:
        wide = ctx.cast(x, dtypes.float64) if x.dtype in dtypes.INTEGERS else x
        return ctx.cast(function(widened(ctx.tensor(wide)), **over), x.dtype)

    return reduce


_REDUCTIONS = {
    "L1": lambda ctx, x, **over: ctx.op("sum", ctx.op("abs", x), **over),
    "L2": _in_floats(lambda x, **over: op.sqrt(op.sum(x * x, **over))),
    "LogSum": _in_floats(lambda x, **over: op.log(op.sum(x, **over))),
    "LogSumExp": _in_floats(log_sum_exp),
    "Max": _extreme("max"),
    "Mean": _mean,
    "Min": _extreme("min"),
    "Prod": _prod,
    "Sum": lambda ctx, x, **over: ctx.op("sum", x, **over),
    "SumSquare": lambda ctx, x, **over: ctx.op("sum", ctx.op("multiply", x, x), **over),
}


def _reduction(reduce: Callable[..., Any]) -> Lowering:
    def run(ctx: Context, x: Value, axes: HostArray | None = None) -> Any:
        listed = ctx.ints(axes, "axes") or (() if ctx.get("noop_with_empty_axes") else None)
        return reduce(ctx, x, axes=listed, keepdims=bool(ctx["keepdims"]))

    return run


def _position(find: Callable[..., Tensor]) -> Lowering:
    def run(ctx: Context, x: Tensor) -> Any:
        axis, keepdims = ctx["axis"], bool(ctx["keepdims"])
        if not ctx.get("select_last_index"):
            return find(x, axis=axis, keepdims=keepdims)
        return x.shape[axis] - 1 - find(fc.flip(x, axis=axis), axis=axis, keepdims=keepdims)

    return run


def _running(scan: Callable[..., Tensor]) -> Lowering:
    def run(ctx: Context, x: Tensor, given_axis: HostArray) -> Tensor:
        exclusive, reverse = bool(ctx["exclusive"]), bool(ctx["reverse"])
        return scanned(scan, x, given_axis.item(), exclusive=exclusive, reverse=reverse)

    return run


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
    **{f"Reduce{name}": _reduction(reduce) for name, reduce in _REDUCTIONS.items()},
    "ArgMax": _position(op.argmax),
    "ArgMin": _position(op.argmin),
    "CumProd": _running(fc.cumulative_prod),
    "CumSum": _running(fc.cumulative_sum),
    "Compress": _compress,
    "NonZero": _non_zero,
    "TopK": _top_k,
    "Unique": _unique,
}
