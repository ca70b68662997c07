"""Ops that work along axes: reductions, sorting and indexing."""

import math

from device_sdk import dtypes
from device_sdk.plugin.onnx._builder import Builder, Wire
from device_sdk.plugin.onnx._rules.rule import SINGLE, UNCHANGED, Rule, as_number, is_float


def _nans(o: Builder, x: Wire) -> Wire | None:
    """1 where x is NaN. ONNX does not say how NaN compares in a reduction or a sort."""
    return o.cast(o.IsNaN(x), dtypes.int32) if is_float(x) and o.dialect.keeps_nan else None


def _total(name: str) -> Rule:
    return Rule(lambda o, x, axes: getattr(o, name)(x, axes) if axes else x, SINGLE)


def _extreme(name: str) -> Rule:
    def emit(o: Builder, x: Wire, *, axes: tuple[int, ...]) -> Wire:
        if not axes:
            return x
        result: Wire = getattr(o, name)(as_number(o, x), axes)
        nans = _nans(o, x)
        return o.Where(o.Equal(o.ReduceMax(nans, axes), 1), math.nan, result) if nans else result

    return Rule(emit)


def _position(name: str) -> Rule:
    def emit(o: Builder, x: Wire, *, axis: int) -> Wire:
        result: Wire = getattr(o, name)(as_number(o, x), axis=axis)
        if not (nans := _nans(o, x)):
            return result
        return o.Where(o.Equal(o.ReduceMax(nans, (axis,)), 1), o.ArgMax(nans, axis=axis), result)

    return Rule(emit)


def _argsort(o: Builder, x: Wire, *, axis: int) -> Wire:
    def stably(keys: Wire) -> Wire:
        inputs = [keys, o.vector((x.shape[axis],))]
        return o.node("TopK", inputs, [keys.dtype, dtypes.int64], axis=axis, largest=0)[1]

    if not (nans := _nans(o, x)):
        return stably(as_number(o, x))
    order = stably(o.Where(o.IsNaN(x), math.inf, x))
    return o.GatherElements(order, stably(o.GatherElements(nans, order, axis=axis)), axis=axis)


RULES: dict[str, Rule] = {
    "sum": _total("ReduceSum"),
    "prod": _total("ReduceProd"),
    "mean": _total("ReduceMean"),
    "max": _extreme("ReduceMax"),
    "min": _extreme("ReduceMin"),
    "any": _extreme("ReduceMax"),
    "all": _extreme("ReduceMin"),
    "argmax": _position("ArgMax"),
    "argmin": _position("ArgMin"),
    "cumsum": Rule(lambda o, x, axis: o.CumSum(x, o.scalar(axis)), SINGLE),
    "argsort": Rule(_argsort),
    "sort": Rule(lambda o, x, axis: o.GatherElements(x, _argsort(o, x, axis=axis), axis=axis)),
    "take": Rule(lambda o, *x, axis: o.Gather(*x, axis=axis), UNCHANGED),
    "gather": Rule(lambda o, *x, axis: o.GatherElements(*x, axis=axis), UNCHANGED),
    "scatter": Rule(lambda o, *x, axis: o.ScatterElements(*x, axis=axis), UNCHANGED),
    "scatter_add": Rule(
        lambda o, *x, axis: o.ScatterElements(*x, axis=axis, reduction="add"), SINGLE
    ),
}
