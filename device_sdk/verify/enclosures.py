"""Enclosures: where a node's results may lie on a sound device, given where its operands may.

Each value is an interval that holds whatever a sound device may have there, fused or not.
Elementwise ops, reductions and jumps such as a comparison carry it by interval arithmetic. Through
a matrix product that would grow twentyfold each time, and soon allow anything. So beside the
interval run a few Monte Carlo samples: copies of the computation in which every op errs by about
its bound, at random. After a product or another composite, the interval is a multiple of how far
they have strayed. Like the bound of a sum, that takes rounding errors for a random walk.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from device_sdk import dtypes
from device_sdk._native import Layout
from device_sdk.custom.intervals import Interval, Intervals, NoIntervalError, hull
from device_sdk.dtypes import DType, HostArray, Shape
from device_sdk.ops.bounds import ulp
from device_sdk.verify.compare import NumericProfile
from device_sdk.verify.subgraph import Node

Random = np.random.Generator | None  # without one there are no samples
_SAMPLES = 4
_MARGIN = 8  # times the samples' distance
_STEPS = 8  # of interval arithmetic, after which the samples narrow an interval again
#: The operands in which the sign of a zero makes more difference than the sign of the result.
_SEE_SIGNS = {"divide": [1], "floor_divide": [1], "pow": [0], "rsqrt": [0], "atan2": [0, 1]}
_SEE_SIGNS["signbit"] = [0]
#: Ops that subtract the largest element first, so that no partial result overflows.
_SHIFTED = ("softmax", "log_softmax", "cross_entropy", "attention")


class Enclosure(NamedTuple):
    interval: Interval
    samples: tuple[HostArray, ...] = ()  # none if they all have the exact value
    steps: int = 0
    signed: Any = np.False_  # a mask: where every device has the exact value, a zero's sign too

    @property
    def is_certain(self) -> bool:
        return self.interval.low is self.interval.high or not np.any(self.interval.uncertain)


def is_mixing(node: Node) -> bool:
    """Whether the samples bound its result."""
    op = node.op
    plain = op.kind == "primitive" and op.name != "matmul"
    continuous = not op.jumps and all(x.dtype in dtypes.FLOATS for x in node.outputs)
    return continuous and not plain and not op.elementwise


def _by_samples(exact: HostArray, samples: Sequence[HostArray]) -> HostArray:
    """How far a device may be from `exact`; NaN where there is no telling."""
    same = [(w == exact) | (np.isnan(w) & np.isnan(exact)) for w in samples]
    spread = np.max(
        [np.where(s, 0, np.abs(w - exact)) for s, w in zip(same, samples, strict=True)], 0
    )
    spread = np.where(np.isinf(exact), np.nan, spread)  # a factor of it may be flushed to 0
    if not spread.ndim or not spread.size:
        return np.asarray(spread * 4 * _MARGIN)
    # A few samples may all be close by chance, or all be cut off by a ReLU. Not so all those of a
    # line, or of the tensor, that have moved.
    moved = np.isfinite(spread) & (spread > 0)
    lines = spread.sum(-1, keepdims=True, where=moved) / np.maximum(moved.sum(-1, keepdims=True), 1)
    usual = np.maximum(lines, np.median(spread[moved]) if moved.any() else 0)
    return np.where(np.isfinite(spread), (spread + usual) * _MARGIN, np.nan)


class NodeBounds(Intervals):
    """One node, on a device with this profile."""

    def __init__(
        self, node: Node, profile: NumericProfile, given: Sequence[Enclosure | None], rng: Random
    ) -> None:
        super().__init__({}, profile.matmul_fraction_bits, profile.repeats)
        self.node, self.profile, self.given, self.rng = node, profile, given, rng
        self.centers = [x and x.interval.exact for x in given]
        self.uncertain = [x for x in given if x and not x.is_certain]

    def _own_error(self, exact: HostArray, dtype: DType) -> HostArray:
        profile, node = self.profile, self.node
        arguments = (self._operands(), node.attributes, profile.matmul_fraction_bits)
        allowed = node.op.bound.tolerance(dtype, exact, *arguments, profile.repeats)
        return profile.widened(allowed, exact, dtype)

    def _operands(self) -> list[HostArray | None]:
        if self.node.op.kind != "custom":
            return self.centers
        pairs = zip(self.centers, self.node.inputs, strict=True)  # its bound reads their dtypes
        return [dtypes.convert(x, r.layout.dtype) if r and x is not None else x for x, r in pairs]

    def _pool_gradient(self) -> Interval:
        """A pixel wins most windows when it alone is at its high end, and fewest at its low end."""
        node, steps = self.node, cast("dict[str, Shape]", self.node.attributes)
        x, grad = (each.interval for each in self.given if each)
        spans = [
            (n - 1) * gap + 1
            for n, gap in zip(steps["kernel_size"], steps["dilation"], strict=True)
        ]
        if math.prod(spans) > 25 or np.any(x.wild) or np.any(grad.wild):
            raise NoIntervalError("there are too many possibilities")

        def gets(pixels: HostArray, part: HostArray) -> HostArray:
            return node.op.compute([pixels, part], steps)[0]

        low, high = np.zeros((2, *x.exact.shape))
        for row, column in np.ndindex(*spans):
            chosen = np.zeros(x.exact.shape, bool)
            chosen[..., row :: spans[0], column :: spans[1]] = True
            best, worst = np.where(chosen, x.high, x.low), np.where(chosen, x.low, x.high)
            for end, limit, gain, loss in (
                (low, grad.low, np.minimum, np.maximum),
                (high, grad.high, np.maximum, np.minimum),
            ):
                end[chosen] = (gets(best, gain(limit, 0)) + gets(worst, loss(limit, 0)))[chosen]
        carried = hull(gets(x.exact, grad.exact), [low, high])
        dtype = node.outputs[0].dtype
        return self._with_own_error(node.op, node.signature, self.centers, carried, dtype)

    def _by_intervals(self) -> list[Interval]:
        if self.node.op.name == "max_pool2d_grad":  # through its decomposition, all would be wild
            return [self._pool_gradient()]
        pairs = zip(self.given, self.node.inputs, strict=True)
        held = [x and read and self.hold(read.layout.dtype, *x.interval) for x, read in pairs]
        return [self.interval_of(x) for x in self._apply(self.node.op, self.node.signature, held)]

    def _sample(self, number: int) -> list[HostArray]:
        inputs = [x and (x.samples or (x.interval.exact,) * _SAMPLES)[number] for x in self.given]
        return self._exact(self.node.op, self.node.signature, inputs)

    def results(self) -> Iterator[Enclosure]:
        node, rng, mixing = self.node, self.rng, is_mixing(self.node)
        layouts = [*(x.layout for x in node.inputs if x), *node.outputs]
        unknown = node.op.counted or any(x.dtype in dtypes.COMPLEX for x in layouts)
        unknown |= mixing and any(x.interval.exact.dtype.kind != "f" for x in self.uncertain)
        carried: list[Interval] = []
        # The reference rounds as a float64 device does, and one that fuses ops is more precise.
        is_double = node.op.elementwise and node.outputs[0].dtype == dtypes.float64
        if (self.uncertain or (is_double and node.op.bound.arithmetic)) and not (mixing or unknown):
            try:
                carried = self._by_intervals()
            except NoIntervalError:
                unknown = True
        exacts = [x.exact for x in carried] or self._exact(node.op, node.signature, self.centers)
        moved = rng and not unknown and any(x and x.samples for x in self.given)
        others = [self._sample(number) for number in range(_SAMPLES)] if moved else []
        for position, out in enumerate(node.outputs):
            exact = dtypes.widen(dtypes.convert(exacts[position], _wide(out.dtype)))
            samples = [each[position] for each in others] or [exact] * _SAMPLES
            if unknown:
                interval = Interval(exact, exact, exact).untamed(np.ones(exact.shape, bool))
                yield Enclosure(interval, _at_the_ends(interval, rng))
            else:
                result = self._result(exact, carried[position] if carried else None, samples, out)
                may_be_open = self.profile.deviations or node.op.unspecified
                yield self._excused(result, out.dtype) if may_be_open else result

    def _excused(self, result: Enclosure, dtype: DType) -> Enclosure:
        """With nothing known of what the catalogue leaves open, or the device has declared."""
        node, interval = self.node, result.interval
        masks: list[HostArray] = []
        for end in range(3) if self.uncertain else (0,):
            given = [
                x and (x.interval.exact if spec.indexes else x.interval[end])
                for x, spec in zip(self.given, node.op.inputs, strict=True)
            ]
            if node.op.unspecified:
                masks.append(node.op.unspecified(dtype, *given, **node.attributes))
            if deviations := self.profile.deviations:
                declared = deviations.covered(node.op, node.attributes, given, interval[end], dtype)
                masks += declared.values()
        if not np.any(covered := np.any(masks, 0)):
            return result
        if dtype not in dtypes.FLOATS:
            interval = interval.untamed(covered)
            return Enclosure(interval, _at_the_ends(interval, self.rng))
        # Were the centre still NaN, later nodes would demand NaN.
        exact = np.where(covered, 0.0, interval.exact)
        samples = tuple(np.where(covered, np.nan, x) for x in result.samples)
        return Enclosure(interval._replace(exact=exact).untamed(covered), samples, result.steps)

    def _result(
        self, exact: HostArray, carried: Interval | None, samples: list[HostArray], out: Layout
    ) -> Enclosure:
        node, rng, interval = self.node, self.rng, carried or Interval(exact, exact, exact)
        if out.dtype not in dtypes.FLOATS:
            interval = self._whatever_the_signs(interval)
            if node.op.bound.requantizes:
                slack, limits = self._own_error(exact, out.dtype), np.iinfo(out.dtype)
                low, high = (
                    np.clip(end, limits.min, limits.max).astype(out.dtype)
                    for end in (interval.low - slack, interval.high + slack)
                )
                interval = Interval(exact, low, high)
            return Enclosure(interval, _at_the_ends(interval, rng))
        widened = self.profile.is_widened
        own = self._own_error(exact, out.dtype) if rng or widened or not carried else None
        if own is not None and not carried:
            reach = _by_samples(exact, samples) if self.uncertain else 0.0
            rounded = dtypes.widen(dtypes.convert(exact, out.dtype))
            interval = _stored(exact, reach + own, rounded, out.dtype)
            # An excused element has the centre 0, which gives NaN beside an infinity.
            given, excuses = (x.interval for x in self.uncertain), bool(self.profile.deviations)
            if any(np.any(x.wild & (np.isnan(x.exact) | (x.exact == 0) | excuses)) for x in given):
                interval = interval.untamed(np.isnan(exact))  # a NaN that need not be one
        elif own is not None and widened:
            interval = hull(exact, [interval.low - own, interval.high + own])
        interval = self._whatever_the_signs(self._in_range(interval, out.dtype))
        interval, signed = self._settled(interval, out.dtype)
        if rng is None or own is None:
            return Enclosure(interval, signed=signed)
        if node.op.jumps:  # samples take both sides of each jump that is in reach
            return Enclosure(interval, _at_the_ends(interval, rng), signed=signed)

        # The first sample errs away from zero throughout, as a biased function would.
        noises = [np.sign(exact), *rng.standard_normal((_SAMPLES - 1, *exact.shape), np.float32)]
        rounding = ulp(exact, out.dtype) / 2 if node.op.bound.arithmetic else 0.0
        # A bound on a sum of many errors holds for every element, so it is several deviations.
        own = np.where(np.isfinite(exact), own / (4 if is_mixing(node) else 1) + rounding, 0)
        pairs = zip(samples, noises, strict=True)
        # This also makes them NaN where the interval is wild.
        strays = [np.clip(w + noise * own, interval.low, interval.high) for w, noise in pairs]
        for number, end in ((1, interval.low), (2, interval.high)):  # it may overflow when stored
            strays[number] = np.where(np.isinf(end), end, strays[number])
        steps = 1 + max((x.steps for x in self.uncertain), default=0) if carried else 0
        if steps >= _STEPS:
            reach, steps = _by_samples(exact, strays) + own, 0
            low, high = np.fmax(interval.low, exact - reach), np.fmin(interval.high, exact + reach)
            sane = np.isfinite(interval.low) & np.isfinite(interval.high)
            interval = Interval(
                exact, np.where(sane, low, interval.low), np.where(sane, high, interval.high)
            )
        return Enclosure(interval, tuple(strays), steps, signed)

    def _whatever_the_signs(self, x: Interval) -> Interval:
        """Nothing is known where the result depends on a sign that is open: a zero's or a NaN's."""
        name = self.node.op.name
        for operand in filter(None, (self.given[i] for i in _SEE_SIGNS.get(name, ()))):
            exact, low, high = operand.interval
            if exact.dtype.kind == "f":
                is_open = (low == 0) | (high == 0) | np.isnan(exact) & (name == "signbit")
                x = x.untamed(is_open & ~operand.signed)
        return x

    def _settled(self, x: Interval, dtype: DType) -> tuple[Interval, Any]:
        """Exact operands give an exact result, if it needs no rounding. So a tie stays a tie."""
        op, given = self.node.op, [each for each in self.given if each]
        if not op.elementwise:
            return x, np.False_
        if op.bound.ulps or op.kind == "custom" or self.profile.is_widened:
            return x, np.False_
        sizes, tiny = np.abs(x.exact), float(dtypes.finfo(dtype).tiny)
        settled = dtypes.widen(dtypes.convert(x.exact, dtype)) == x.exact
        settled &= ((sizes >= tiny) | (sizes == 0)) & np.isfinite(sizes) & ~x.wild
        if dtype == dtypes.float64:
            settled &= ~x.uncertain
        for each in self.uncertain:
            settled &= ~each.interval.uncertain
        signed = settled & op.bound.signed_zeros
        for each in given:
            signed = signed & (each.signed | (each.interval.exact.dtype.kind != "f"))
        low, high = (np.where(settled, x.exact, end) for end in (x.low, x.high))
        return Interval(x.exact, low, high), signed

    def _in_range(self, x: Interval, dtype: DType) -> Interval:
        """Allows for partial results, which may overflow or underflow where the whole does not."""
        op = self.node.op
        if dtype in dtypes.HALVES:  # it may be kept in float32, even past the dtype's range
            half = dtypes.finfo(dtype)
            beyond = (np.abs(x.exact) > float(half.max)) & np.isfinite(x.exact)
            slack = np.where(beyond, np.abs(x.exact) * float(half.eps), 0)
            low, high = x.low - slack, x.high + slack
            low, high = np.minimum(low, np.float32(low)), np.maximum(high, np.float32(high))
            x = Interval(x.exact, low, high)
        if op.elementwise and op.kind == "composite" and op.bound.ulps:  # x (1 + erf) comes first
            edge = float(dtypes.finfo(dtype).max) / 2
            low = np.where(x.low < -edge, -np.inf, x.low)
            high = np.where(x.high > edge, np.inf, x.high)
            return Interval(x.exact, low, high)
        if op.elementwise or op.bound.conditioning is None:
            return x
        info = dtypes.finfo(dtypes.float64 if dtype == dtypes.float64 else dtypes.float32)
        lost, limit = 64 * float(info.tiny), math.sqrt(float(info.max)) / 4096
        small = (np.abs(x.exact) < lost / float(info.eps)) & (x.exact != 0)
        x = Interval(x.exact, x.low - small * lost, x.high + small * lost)
        if op.name in _SHIFTED:
            return x
        huge = [c is not None and (np.abs(c) > limit) & np.isfinite(c) for c in self.centers]
        if dtype == dtypes.float16 or not any(map(np.any, huge)):
            return x
        pairs = zip(huge, self.centers, strict=True)
        marked = [c if c is None or not np.any(at) else np.where(at, np.nan, c) for at, c in pairs]
        reached = np.isnan(op.compute(marked, self.node.attributes)[0])
        return x.untamed(reached if reached.shape == x.exact.shape else True)


def _wide(dtype: DType) -> DType:
    """Complex values are never followed, so their real part will do."""
    return dtypes.float64 if dtype in dtypes.INEXACT else dtype


def _stored(exact: HostArray, reach: Any, rounded: HostArray, dtype: DType) -> Interval:
    """Around `exact`, with what storing in `dtype` may make of it: infinity, or a flushed zero."""
    unknown = ~np.isfinite(reach)
    reach = np.where(np.isfinite(exact) & ~unknown, reach, 0)
    low, high = np.minimum(exact - reach, rounded), np.maximum(exact + reach, rounded)
    largest, tiny = float(dtypes.finfo(dtype).max), float(dtypes.finfo(dtype).tiny)
    low = np.where(low < -largest, -np.inf, np.where(low > 0, low * (low >= tiny), low))
    high = np.where(high > largest, np.inf, np.where(high < 0, high * (high <= -tiny), high))
    return Interval(exact, low, high).untamed(unknown)


def _at_the_ends(x: Interval, rng: Random) -> tuple[HostArray, ...]:
    """Samples in pairs, of which one has an element's low end and the other its high end."""
    if rng is None or x.low is x.high or not np.any(x.uncertain):
        return ()
    sides = rng.random((_SAMPLES // 2, *x.exact.shape)) < 0.5
    return tuple(np.where(side ^ flip, x.low, x.high) for side in sides for flip in (False, True))


def of_input(values: HostArray, profile: NumericProfile) -> Enclosure:
    """A zero among them has its sign."""
    exact = dtypes.convert(values, _wide(values.dtype))
    if profile.flushes_subnormals and values.dtype in dtypes.FLOATS:
        flushed = np.where(np.abs(exact) < float(dtypes.finfo(values.dtype).tiny), 0.0, exact)
        return Enclosure(hull(exact, [flushed]), signed=flushed == exact)
    return Enclosure(Interval(exact, exact, exact), signed=np.True_)
