"""Reductions and scans. A kernel's output keeps the reduced axes, each with extent 1."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from device_sdk import dtypes
from device_sdk import layout as views
from device_sdk._native import Layout
from device_sdk.dtypes import DType, HostArray, Shape
from device_sdk.errors import InvalidArgumentError
from device_sdk.ops import rules
from device_sdk.ops.bounds import EXACT_BUT_FOR_ZEROS, Precision, conditioned
from device_sdk.ops.definition import OpDef, Signature, named
from device_sdk.ops.labels import Labels, all_but, along_axis
from device_sdk.ops.sampling import Draw, Sample


def _reduced(shape: Shape, axes: Shape, keepdims: bool) -> Shape:
    return tuple(1 if a in axes else n for a, n in enumerate(shape) if keepdims or a not in axes)


def _terms(shape: Shape, axes: Shape) -> int:
    return math.prod(shape[axis] for axis in axes)


def _labels(ranks: Sequence[int], rank: int, axes: Any = None, keepdims: bool = False) -> Labels:
    over, given = views.normalize_axes(axes, ranks[0]), range(ranks[0])
    return Labels([given], [None if a in over else a for a in given if keepdims or a not in over])


def _reduction(
    name: str, allowed: tuple[DType, ...], function: Callable[..., Any], doc: str, **fields: Any
) -> OpDef:
    has_identity = name not in ("max", "min")

    def rule(
        x: Layout, *, axes: int | Sequence[int] | None = None, keepdims: bool = False
    ) -> Signature:
        dtype = allowed[0] if len(allowed) == 1 else rules.common_dtype([x], allowed)
        axes = tuple(sorted(views.normalize_axes(axes, len(x.shape))))
        if not has_identity and _terms(x.shape, axes) == 0:
            raise InvalidArgumentError("there is no element to choose from")
        out = Layout(dtype, _reduced(x.shape, axes, True))
        shape = _reduced(x.shape, axes, keepdims)
        return Signature([rules.view(x, dtype)], [out], {"axes": axes}, shape)

    def sample(draw: Draw, dtype: DType) -> Sample:
        shape = draw.shape()
        axes = {draw.axis(shape), *(a for a in range(len(shape)) if draw.flag())} if shape else ()
        if not has_identity and draw.values == "stress":
            shape, axis = draw.lines()
            axes = {axis}
        chosen = tuple(a for a in sorted(axes) if has_identity or shape[a])
        x = draw.array(shape, dtype, tame=bool(op.bound.ulps))
        if name == "prod":
            x = _factors(draw, x, _terms(shape, chosen))
        elif name == "mean" and draw.values == "stress":
            x = dtypes.convert(np.asarray(dtypes.widen(x) * 5000), dtype)  # float16 sums overflow
        return Sample([x], {"axes": chosen, "keepdims": True})

    op = OpDef(
        name=name,
        doc=doc,
        inputs=named("x"),
        attributes={"axes": "ints"},
        dtypes=allowed,
        rule=rule,
        reference=lambda x, axes: function(x, axis=axes, keepdims=True),
        sample=sample,
        labels=_labels,
        kind="composite" if "decomposition" in fields else "primitive",
        **{"combine": name, **fields},
    )
    return op


def _factors(draw: Draw, x: HostArray, terms: int) -> HostArray:
    """Values whose long products neither vanish nor overflow."""
    if x.dtype in dtypes.INTEGERS:
        return x if draw.values == "special" else np.asarray(x | 1)
    wide = dtypes.widen(x)
    ordinary = np.isfinite(wide) & (wide != 0)
    with np.errstate(all="ignore"):
        scaled = wide / np.abs(wide) * np.exp(draw.rng.normal(0, (terms + 1) ** -0.5, x.shape))
    return dtypes.convert(np.where(ordinary, scaled, wide), x.dtype)


def _mean(x: HostArray, axis: Shape, keepdims: bool) -> Any:
    return x.sum(axis, keepdims=keepdims) / _terms(x.shape, axis)


def _sum_error(p: Precision, result: HostArray, x: HostArray, axes: Shape) -> Any:
    return p.summing(_terms(x.shape, axes)) * np.abs(x).sum(axes, keepdims=True)


def _mean_error(p: Precision, result: HostArray, x: HostArray, axes: Shape) -> Any:
    return _sum_error(p, result, x, axes) / _terms(x.shape, axes)


def _prod_error(p: Precision, result: HostArray, x: HostArray, axes: Shape) -> Any:
    # Rounding errors of factors near 1 are biased, so this is the worst case.
    return 2 * p.compute * _terms(x.shape, axes) * np.abs(result)


def _position(name: str, function: Callable[..., Any], which: str) -> OpDef:
    def rule(x: Layout, *, axis: int = -1, keepdims: bool = False) -> Signature:
        rules.common_dtype([x], dtypes.REAL)
        axis = views.normalize_axis(axis, len(x.shape))
        if x.shape[axis] == 0:
            raise InvalidArgumentError("there is no element to choose from")
        out = Layout(dtypes.int64, _reduced(x.shape, (axis,), True))
        return Signature([x], [out], {"axis": axis}, _reduced(x.shape, (axis,), keepdims))

    def sample(draw: Draw, dtype: DType) -> Sample:
        shape, axis = draw.lines()
        x = draw.array(views.with_extent(shape, axis, shape[axis] or 1), dtype)
        return Sample([x], {"axis": axis, "keepdims": True})

    def labels(ranks: Sequence[int], rank: int, axis: int = -1, keepdims: bool = False) -> Labels:
        given = all_but(ranks[0], axis)
        return Labels([given], [a for a in given if keepdims or a is not None])

    return OpDef(
        name=name,
        doc=f"The int64 position of the first {which} element along axis, or of the first NaN. The "
        "output keeps the axis, with extent 1.",
        kind="primitive",
        inputs=named("x"),
        attributes={"axis": "int"},
        dtypes=dtypes.REAL,
        rule=rule,
        reference=lambda x, axis: function(x, axis, keepdims=True),
        sample=sample,
        labels=labels,
        zero_gradient=True,
    )


def _cumsum_sample(draw: Draw, dtype: DType) -> Sample:
    shape = draw.shape(1)
    return Sample([draw.array(shape, dtype, tame=True)], {"axis": draw.axis(shape)})


def _cumsum_error(p: Precision, result: HostArray, x: HostArray, axis: int) -> Any:
    return p.summing(x.shape[axis]) * np.abs(x).cumsum(axis)


def _truth(name: str, function: Callable[..., Any], which: str, extreme: str) -> OpDef:
    def parts(o: Any, x: Any, *, axes: Shape) -> Any:
        if _terms(x.shape, axes) == 0:
            return o.copy(bool(function(())), shape=_reduced(x.shape, axes, True))
        return getattr(o, extreme)(x, axes=axes, keepdims=True)

    doc = f"Whether {which} element is true{_OVER}"
    return _reduction(
        name, (dtypes.bool_,), function, doc, decomposition=parts, monotone=True, zero_gradient=True
    )


def _extreme(name: str, function: Callable[..., Any], which: str) -> OpDef:
    doc = f"The {which} element{_OVER} NaN propagates."
    return _reduction(name, dtypes.REAL, function, doc, bound=EXACT_BUT_FOR_ZEROS, monotone=True)


@rules.in_float32
def _mean_parts(o: Any, x: Any, *, axes: Shape) -> Any:
    return o.divide(o.sum(x, axes=axes, keepdims=True), _terms(x.shape, axes))


_OVER = " over axes, which ascend and may be none. The output keeps them, with extent 1."
_ACCUMULATES = " Integers wrap; half types accumulate in float32."

OPS = (
    _reduction(
        "sum",
        dtypes.NUMBERS,
        np.sum,
        f"The sum{_OVER} 0 of no elements.{_ACCUMULATES}",
        bound=conditioned(1, _sum_error, "S(n) sum |x|"),
        linear=(0,),
        monotone=True,
        precision="float32",
    ),
    _reduction(
        "prod",
        dtypes.NUMBERS,
        np.prod,
        f"The product{_OVER} 1 of no elements.{_ACCUMULATES}",
        bound=conditioned(1, _prod_error, "2 n eps |result|"),
        precision="float32",
    ),
    _extreme("max", np.max, "largest"),
    _extreme("min", np.min, "smallest"),
    _position("argmax", np.argmax, "largest"),
    _position("argmin", np.argmin, "smallest"),
    OpDef(
        name="cumsum",
        doc=f"The inclusive running sum along axis.{_ACCUMULATES}",
        kind="primitive",
        inputs=named("x"),
        attributes={"axis": "int"},
        dtypes=dtypes.NUMBERS,
        rule=rules.keeping_shape(dtypes.NUMBERS),
        reference=np.cumsum,
        sample=_cumsum_sample,
        bound=conditioned(1, _cumsum_error, "S(n) cumsum |x|"),
        monotone=True,
        labels=along_axis,
        precision="float32",
    ),
    _reduction(
        "mean",
        dtypes.INEXACT,
        _mean,
        f"The mean{_OVER} NaN of no elements. Half types accumulate in float32.",
        bound=conditioned(4, _mean_error, "S(n) mean |x|"),
        decomposition=_mean_parts,
        linear=(0,),
        monotone=True,
        combine="sum",
    ),
    _truth("any", np.any, "any", "max"),
    _truth("all", np.all, "every", "min"),
)
