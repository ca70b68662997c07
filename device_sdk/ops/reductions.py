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
from device_sdk.ops.bounds import EXACT, EXACT_BUT_FOR_ZEROS, Bound, Precision
from device_sdk.ops.definition import Input, OpDef, Signature
from device_sdk.ops.sampling import Draw, Sample


def _reduced(shape: Shape, axes: Shape, keepdims: bool) -> Shape:
    return tuple(1 if a in axes else n for a, n in enumerate(shape) if keepdims or a not in axes)


def _terms(shape: Shape, axes: Shape) -> int:
    return math.prod(shape[axis] for axis in axes)


def _reduction(
    name: str, allowed: tuple[DType, ...], function: Callable[..., Any], doc: str, bound: Bound,
    decomposition: Callable[..., Any] | None = None, *, has_identity: bool = True,
) -> OpDef:  # fmt: skip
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

    def reference(x: HostArray, *, axes: Shape) -> Any:
        return function(x, axis=axes, keepdims=True)

    def sample(draw: Draw, dtype: DType) -> Sample:
        shape = draw.shape()
        axes = {draw.axis(shape), *(a for a in range(len(shape)) if draw.flag())} if shape else ()
        if not has_identity and draw.values == "stress":
            shape, axis = draw.lines()
            axes = {axis}
        chosen = tuple(a for a in sorted(axes) if has_identity or shape[a])
        x = draw.array(shape, dtype, tame=bool(bound.ulps))
        if name == "prod":
            x = _factors(draw, x, _terms(shape, chosen))
        elif name == "mean" and draw.values == "stress":
            x = dtypes.convert(np.asarray(dtypes.widen(x) * 5000), dtype)  # float16 sums overflow
        return Sample([x], {"axes": chosen, "keepdims": True})

    return OpDef(
        name, "composite" if decomposition else "primitive", doc, (Input("x"),), allowed, rule,
        reference, sample, bound, decomposition, {"axes": "ints"},
    )  # fmt: skip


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

    doc = (
        f"The int64 position of the first {which} element along axis, or of the first NaN. The "
        "output keeps the axis, with extent 1."
    )
    return OpDef(
        name, "primitive", doc, (Input("x"),), dtypes.REAL, rule,
        lambda x, axis: function(x, axis, keepdims=True), sample, attributes={"axis": "int"},
    )  # fmt: skip


def _cumsum_rule(x: Layout, *, axis: int = -1) -> Signature:
    out = Layout(rules.common_dtype([x], dtypes.NUMBERS), x.shape)
    return Signature([x], [out], {"axis": views.normalize_axis(axis, len(x.shape))})


def _cumsum_sample(draw: Draw, dtype: DType) -> Sample:
    shape = draw.shape(1)
    return Sample([draw.array(shape, dtype, tame=True)], {"axis": draw.axis(shape)})


def _cumsum_error(p: Precision, result: HostArray, x: HostArray, axis: int) -> Any:
    return p.summing(x.shape[axis]) * np.abs(x).cumsum(axis)


def _truth_parts(reduction: str, identity: bool) -> Callable[..., Any]:
    def parts(o: Any, x: Any, *, axes: Shape) -> Any:
        if _terms(x.shape, axes) == 0:
            return o.copy(identity, shape=_reduced(x.shape, axes, True))
        return getattr(o, reduction)(x, axes=axes, keepdims=True)

    return parts


@rules.in_float32
def _mean_parts(o: Any, x: Any, *, axes: Shape) -> Any:
    return o.divide(o.sum(x, axes=axes, keepdims=True), float(_terms(x.shape, axes)))


_OVER = " over axes, which ascend and may be none. The output keeps them, with extent 1."
_ACCUMULATES = " Integers wrap; half types accumulate in float32."

# fmt: off
OPS = (
    _reduction("sum", dtypes.NUMBERS, np.sum, f"The sum{_OVER} 0 of no elements.{_ACCUMULATES}",
               Bound(1, _sum_error, "S(n) sum |x|", signed_zeros=False)),
    _reduction("prod", dtypes.NUMBERS, np.prod,
               f"The product{_OVER} 1 of no elements.{_ACCUMULATES}",
               Bound(1, _prod_error, "2 n eps |result|", signed_zeros=False)),
    _reduction("max", dtypes.REAL, np.max, f"The largest element{_OVER} NaN propagates.",
               EXACT_BUT_FOR_ZEROS, has_identity=False),
    _reduction("min", dtypes.REAL, np.min, f"The smallest element{_OVER} NaN propagates.",
               EXACT_BUT_FOR_ZEROS, has_identity=False),
    _position("argmax", np.argmax, "largest"),
    _position("argmin", np.argmin, "smallest"),
    OpDef("cumsum", "primitive", f"The inclusive running sum along axis.{_ACCUMULATES}",
          (Input("x"),), dtypes.NUMBERS, _cumsum_rule, np.cumsum, _cumsum_sample,
          Bound(1, _cumsum_error, "S(n) cumsum |x|", signed_zeros=False),
          attributes={"axis": "int"}),
    _reduction("mean", dtypes.INEXACT, _mean,
               f"The mean{_OVER} NaN of no elements. Half types accumulate in float32.",
               Bound(4, _mean_error, "S(n) mean |x|", signed_zeros=False), _mean_parts),
    _reduction("any", (dtypes.bool_,), np.any, f"Whether any element is true{_OVER}", EXACT,
               _truth_parts("max", False)),
    _reduction("all", (dtypes.bool_,), np.all, f"Whether every element is true{_OVER}", EXACT,
               _truth_parts("min", True)),
)
# fmt: on
