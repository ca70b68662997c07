"""Reductions and running totals."""

from collections.abc import Callable
from typing import Any

import framework_core as fc
from device_sdk.host import HostArray, dtypes
from framework_core.array_api.statistics import integer_mean, product, widened
from framework_core.core.tensor import Tensor, op
from framework_core.lowering.basics import extreme_value
from framework_core.lowering.reductions import log_sum_exp, scanned
from framework_core.onnx.context import Context, Lowering, Value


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


LOWERINGS: dict[str, Lowering] = {
    **{f"Reduce{name}": _reduction(reduce) for name, reduce in _REDUCTIONS.items()},
    "ArgMax": _position(op.argmax),
    "ArgMin": _position(op.argmin),
    "CumProd": _running(fc.cumulative_prod),
    "CumSum": _running(fc.cumulative_sum),
}
