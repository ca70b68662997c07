"""Interval arithmetic over ops: where a device that runs a decomposition may end up.

Beside each double-precision value stand the lowest and the highest that a device may hold, if each
op stays within its catalogue bound. Both include the unrounded result, so that a fused kernel with
wider intermediates lies inside too. Where a NaN may arise and need not, nothing can be said: the
low end of such a *wild* element is NaN, and its high end infinite.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from device_sdk import dtypes
from device_sdk.dtypes import DType, HostArray
from device_sdk.errors import UnsupportedError
from device_sdk.ops.bounds import Bound, ulp
from device_sdk.ops.definition import Maybe, OpDef, Signature, as_tuple
from device_sdk.ops.evaluation import Numbers
from device_sdk.ops.movement import does_not_fit
from device_sdk.ops.values import Value

#: Ops that round, although their bound has no ULP: it demands the nearest value.
_ROUNDED = frozenset(("add", "subtract", "multiply"))


class NoIntervalError(UnsupportedError):
    """The decomposition has a step that intervals cannot follow."""


class Interval(NamedTuple):
    exact: HostArray
    low: HostArray
    high: HostArray

    @property
    def wild(self) -> Any:
        return np.isnan(self.low) & ~np.isnan(self.high)

    @property
    def uncertain(self) -> Any:
        return (self.low != self.high) & ~np.isnan(self.high)

    @property
    def radius(self) -> HostArray:
        """How far either end is from the exact value."""
        exact, low, high = (x.astype(np.float64) for x in self)
        reach = np.nan_to_num(np.maximum(high - exact, exact - low), nan=np.inf, posinf=np.inf)
        return np.where(self.uncertain, reach, 0.0)

    def untamed(self, mask: Any) -> "Interval":
        """The same, with nothing known where `mask` holds."""
        dtype = self.low.dtype
        ends: Any = (np.nan, np.inf)
        if dtype in dtypes.BITS:
            ends = (
                (False, True) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
            )
        low, high = np.array(ends, dtype)
        return Interval(self.exact, np.where(mask, low, self.low), np.where(mask, high, self.high))


def hull(exact: HostArray, others: Sequence[HostArray]) -> Interval:
    stack = np.array([exact, *others])
    missing = np.isnan(stack)
    return Interval(exact, stack.min(0), stack.max(0)).untamed(missing.any(0) & ~missing.all(0))


def _around(exact: HostArray, radius: Any) -> Interval:
    radius = np.where(np.isfinite(exact), radius, 0.0)
    if exact.dtype.kind != "f":
        return Interval(exact, exact, exact).untamed(radius != 0)
    return hull(exact, [exact - radius, exact + radius])


def _rounded(x: Interval, dtype: DType) -> list[HostArray]:
    """The ends in a float type. Hardware may reach a half type through float32."""
    ends = [x.low, x.high]
    if dtype in dtypes.HALVES:
        ends += [dtypes.convert(end, dtypes.float32) for end in ends]
    return [dtypes.widen(dtypes.convert(end, dtype)) for end in ends]


def _stored(x: Interval, dtype: DType) -> Interval:
    """Adds what rounding to `dtype` may give: neighbours, infinity, or a flushed subnormal."""
    if dtype not in dtypes.FLOATS:
        return x
    tiny = float(dtypes.finfo(dtype).tiny)
    ends = [x.low, x.high, *_rounded(x, dtype)]
    return hull(x.exact, [*ends, *(np.where(np.abs(end) < tiny, 0.0, end) for end in x[1:])])


def _corners(x: Interval | None, turns: Sequence[float]) -> list[Maybe]:
    """The points at which a function that is monotone between `turns` takes its extremes."""
    if x is None or not np.any(x.uncertain):
        return [x and x.exact]
    points: list[Maybe] = [x.low, x.high]
    for turn in turns:
        if np.any(inside := (x.low < turn) & (x.high > turn)):
            points.append(np.where(inside, np.array(turn).astype(x.low.dtype), x.exact))
    return points


def _may_wrap(op: OpDef, signature: Signature, corners: Sequence[Sequence[Any]]) -> Any:
    """Where an integer result is unsure and may leave its range, as the op on floats shows."""
    dtype = signature.outputs[0].dtype
    if dtype not in dtypes.INTEGERS or dtypes.float64 not in op.dtypes:
        return False
    results = []
    for corner in corners:
        pairs = zip(op.inputs, corner, strict=True)
        floats = [x if spec.indexes else x.astype(np.float64) for spec, x in pairs]
        results.append(op.compute(floats, signature.attributes)[0])
    unsure = np.any([(x != results[0]) & ~np.isnan(x) for x in results], 0)
    return unsure & np.any([does_not_fit(x, dtype) for x in results], 0)


class Intervals(Numbers):
    """A slot holds the three arrays of an Interval."""

    def __init__(
        self, custom: Mapping[str, OpDef], matmul_fraction_bits: int, repeats: int
    ) -> None:
        super().__init__(custom)
        self._device = (matmul_fraction_bits, repeats)

    def hold(self, dtype: DType, *stack: HostArray) -> Value:
        if dtype in dtypes.COMPLEX:
            raise NoIntervalError("complex numbers have no order")
        if len(stack) == 1:  # an operand or a number, which is exact but for its storage
            exact = dtypes.convert(stack[0], dtypes.float64 if dtype in dtypes.FLOATS else dtype)
            stack = _stored(Interval(exact, exact, exact), dtype)
        return super().hold(dtype, *stack)

    def interval_of(self, value: Value) -> Interval:
        return Interval(*self.stack_of(value))

    def _apply(self, op: OpDef, signature: Signature, inputs: list[Value | None]) -> list[Value]:
        if any(out.dtype in dtypes.COMPLEX for out in signature.outputs):
            raise NoIntervalError("complex numbers have no order")
        given = [x and self.interval_of(x) for x in inputs]
        centres = [x and x.exact for x in given]
        exact = self._exact(op, signature, centres)
        expands = op.kind == "custom" and op.decomposition is not None
        if op.name == "cast" and given[0] and signature.outputs[0].dtype in dtypes.FLOATS:
            carried = [hull(exact[0], _rounded(given[0], signature.outputs[0].dtype))]
        elif not (expands or any(x and np.any(x.uncertain) for x in given)):
            carried = [Interval(x, x, x) for x in exact]
        elif op.monotone:
            carried = [self._monotone(op, signature, given, exact[0])]
        elif op.elementwise and (op.turns is not None or op.decomposition is None):
            carried = [self._elementwise(op, signature, given, exact[0])]
        elif op.decomposition is not None:
            parts = op.decomposition(self, *inputs, **signature.attributes)
            pairs = zip(exact, as_tuple(parts), strict=True)
            carried = [hull(x, self.interval_of(part)[1:]) for x, part in pairs]
        else:
            carried = [_other(op.name, [x for x in given if x], signature, exact[0])]
        return [
            self.hold(out.dtype, *self._with_own_error(op, signature, centres, x, out.dtype))
            for x, out in zip(carried, signature.outputs, strict=True)
        ]

    def _with_own_error(
        self, op: OpDef, signature: Signature, inputs: Sequence[Maybe], x: Interval, dtype: DType
    ) -> Interval:
        bound = op.bound
        if op.kind == "custom" and op.decomposition is not None:
            bound = Bound(bound.ulps)  # the rest is already carried
        elif op.kind == "custom":  # its bound reads the dtypes off its operands
            pairs = zip(inputs, signature.inputs, strict=True)
            inputs = [v if v is None or t is None else dtypes.convert(v, t.dtype) for v, t in pairs]
        if dtype not in dtypes.FLOATS or not (bound.ulps or op.name in _ROUNDED):
            return _stored(x, dtype)
        own = bound.tolerance(dtype, x.exact, inputs, signature.attributes, *self._device)
        if op.name == "prod":  # in some order, a partial product may leave the range
            info, axes = dtypes.finfo(dtype), signature.attributes["axes"]
            sizes: Any = np.abs(np.asarray(inputs[0]))
            large, small = (f(sizes, 1).prod(axes, keepdims=True) for f in (np.fmax, np.fmin))
            x = x.untamed((large > float(info.max)) | ((small < float(info.tiny)) & (x.exact != 0)))
        # What overflows in double precision too may be finite by another formula.
        largest = float(dtypes.finfo(dtype).max)
        overflowed = np.isinf(x.exact) & _finite(op, inputs)
        low = np.where(overflowed, np.minimum(x.low, largest), x.low - own - ulp(x.low, dtype))
        high = np.where(overflowed, np.maximum(x.high, -largest), x.high + own + ulp(x.high, dtype))
        return _stored(hull(x.exact, [low, high]), dtype)

    def _elementwise(
        self, op: OpDef, signature: Signature, given: Sequence[Any], exact: HostArray
    ) -> Interval:
        if op.name in ("sin", "cos"):
            reach = given[0].radius
            return _around(exact, np.minimum(reach, 2.0)).untamed(np.isinf(reach))
        corners = list(itertools.product(*(_corners(x, op.turns or ()) for x in given)))
        result = hull(exact, [self._exact(op, signature, corner)[0] for corner in corners])
        result = result.untamed(_may_wrap(op, signature, corners))
        if op.turns is None:  # only a bool has no values besides its corners
            result = result.untamed(np.any([x.uncertain for x in given if x.low.dtype != bool], 0))
        if op.name in ("equal", "not_equal"):
            a, b = given
            return result.untamed(
                ~((a.high < b.low) | (b.high < a.low)) & (a.uncertain | b.uncertain)
            )
        if op.name == "tan":  # it rises, except across a pole
            _, low, high = given[0]
            result = result.untamed((high - low > np.pi) | (np.tan(low) > np.tan(high)))
        if op.name == "pow":  # a negative number has only whole powers, and 1 has even NaN's
            a, b = given
            may_be_one = a.uncertain & (a.low <= 1) & (a.high >= 1)
            is_negative = (a.low <= 0) & np.signbit(a.low)
            result = result.untamed(is_negative & b.uncertain | may_be_one & np.isnan(b.exact))
        if op.name == "remainder":  # it jumps wherever the quotient passes a whole number
            quotients = [np.floor(a / b) for a in given[0][1:] for b in given[1][1:]]
            result = result.untamed(np.ptp(quotients, axis=0) > 0)
        return result if op.name == "where" else result.untamed(np.any([x.wild for x in given], 0))

    def _monotone(
        self, op: OpDef, signature: Signature, given: Sequence[Any], exact: HostArray
    ) -> Interval:
        pairs = list(zip(op.inputs, given, strict=True))
        ends = [[x.exact if spec.indexes else x[end] for spec, x in pairs] for end in (1, 2)]
        result = hull(exact, [self._exact(op, signature, end)[0] for end in ends])
        result = result.untamed(_may_wrap(op, signature, ends))
        for unsure in (x.uncertain for spec, x in pairs if spec.indexes):
            result = result.untamed(unsure if op.name == "gather" else np.any(unsure))
        return result


def _finite(op: OpDef, inputs: Sequence[Maybe]) -> Any:
    return op.elementwise and np.all([np.isfinite(x) for x in inputs if x is not None], 0)


def _other(name: str, given: list[Interval], signature: Signature, exact: HostArray) -> Interval:
    x = given[0]
    axes: Any = signature.attributes.get("axis", signature.attributes.get("axes"))
    if name == "matmul":
        y = given[1]
        return _around(exact, x.radius @ np.abs(y.exact) + (np.abs(x.exact) + x.radius) @ y.radius)
    if name == "prod":
        sizes = np.abs(x.exact)
        return _around(exact, (sizes + x.radius).prod(axes, keepdims=True) - np.abs(exact))
    if name in ("argmax", "argmin"):
        beaten = x.high < x.low.max(axes, keepdims=True)
        if name == "argmin":
            beaten = x.low > x.high.min(axes, keepdims=True)
        rivals = (~beaten).sum(axes, keepdims=True) > 1
        unsure = rivals & (x.uncertain & ~beaten).any(axes, keepdims=True)
        return Interval(
            exact, np.where(unsure, 0, exact), np.where(unsure, x.exact.shape[axes] - 1, exact)
        )
    raise NoIntervalError(f"{name} has no rule for operands that are not exact")
