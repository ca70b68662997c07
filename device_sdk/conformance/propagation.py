"""Judges a subgraph's outputs from its inputs alone, by carrying the ops' bounds through it.

Each value is an interval that holds whatever a sound device may have there, fused or not.
Elementwise ops, reductions and jumps such as a comparison carry it by interval arithmetic. Through
a matrix product that would grow twentyfold each time, and soon allow anything. So beside the
interval run a few *witnesses*: copies of the computation in which every op errs by about its
bound, at random. After a product or another composite, the interval is a multiple of how far they
have strayed. Like the bound of a sum, that takes rounding errors for a random walk.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from device_sdk import dtypes
from device_sdk._native import Layout
from device_sdk.conformance import compare
from device_sdk.conformance.compare import Mismatch, Profile
from device_sdk.conformance.subgraph import Node, Read, Subgraph
from device_sdk.custom.decomposition import ELEMENTWISE
from device_sdk.custom.intervals import Interval, Intervals, NoIntervalError, hull
from device_sdk.dtypes import DType, HostArray
from device_sdk.ops.bounds import ulp

_WITNESSES = 4
_MARGIN = 8  # times the witnesses' distance
_STEPS = 8  # of interval arithmetic, after which the witnesses narrow an interval again
#: Ops with a float result that jumps. Witnesses take both sides of each jump that is in reach.
_JUMPING = frozenset(
    "floor ceil round trunc sign floor_divide remainder atan2 max_pool2d_grad".split()  # noqa: SIM905
)


class Finding(NamedTuple):
    """An output that is out of bounds."""

    node: Node  # which makes it; the fault may lie in any node that this one depends on
    value: int
    mismatch: Mismatch

    @property
    def summary(self) -> str:
        return f"{self.node}: {self.mismatch.summary}"


class _Value(NamedTuple):
    interval: Interval
    witnesses: tuple[HostArray, ...] = ()  # none if they all have the exact value
    steps: int = 0

    @property
    def is_certain(self) -> bool:
        return self.interval.low is self.interval.high or not np.any(self.interval.uncertain)


def _is_mixing(node: Node) -> bool:
    """Whether the witnesses bound its result."""
    op = node.op
    plain = op.kind == "primitive" and op.name != "matmul"
    continuous = op.name not in _JUMPING and all(x.dtype in dtypes.FLOATS for x in node.outputs)
    return continuous and not plain and op.name not in ELEMENTWISE


def _by_witnesses(exact: HostArray, witnesses: Sequence[HostArray]) -> HostArray:
    """How far a device may be from `exact`; NaN where there is no telling."""
    same = [(w == exact) | (np.isnan(w) & np.isnan(exact)) for w in witnesses]
    spread = np.max(
        [np.where(s, 0, np.abs(w - exact)) for s, w in zip(same, witnesses, strict=True)], 0
    )
    if not spread.ndim or not spread.size:
        return np.asarray(spread * 4 * _MARGIN)
    # A few witnesses may all be close by chance. Those of a whole line are not.
    finite = np.where(np.isfinite(spread), spread, 0)
    usual = np.maximum(np.median(finite, -1, keepdims=True), np.median(finite))
    return np.where(np.isfinite(spread), (spread + usual) * _MARGIN, np.nan)


class _Step(Intervals):
    """One node, on a device with this profile."""

    def __init__(self, node: Node, profile: Profile, given: Sequence[_Value | None]) -> None:
        super().__init__({}, profile.matmul_fraction_bits, profile.repeats)
        self.node, self.profile, self.given = node, profile, given
        self.centres = [x and x.interval.exact for x in given]
        self.uncertain = [x for x in given if x and not x.is_certain]

    def _own_error(self, exact: HostArray, dtype: DType) -> HostArray:
        profile, node = self.profile, self.node
        arguments = (self._operands(), node.attributes, profile.matmul_fraction_bits)
        allowed = node.op.bound.tolerance(dtype, exact, *arguments, profile.repeats)
        if profile.factor != 1 or profile.extra_ulps:
            return np.asarray(allowed * profile.factor + profile.extra_ulps * ulp(exact, dtype))
        return allowed

    def _operands(self) -> list[HostArray | None]:
        if self.node.op.kind != "custom":
            return self.centres
        pairs = zip(self.centres, self.node.inputs, strict=True)  # its bound reads their dtypes
        return [dtypes.convert(x, r.layout.dtype) if r and x is not None else x for x, r in pairs]

    def _by_intervals(self) -> list[Interval]:
        pairs = zip(self.given, self.node.inputs, strict=True)
        held = [x and read and self.hold(read.layout.dtype, *x.interval) for x, read in pairs]
        return [self.interval_of(x) for x in self._apply(self.node.op, self.node.signature, held)]

    def _witness(self, number: int) -> list[HostArray]:
        inputs = [
            x and (x.witnesses or (x.interval.exact,) * _WITNESSES)[number] for x in self.given
        ]
        return self._exact(self.node.op, self.node.signature, inputs)

    def results(self, rng: np.random.Generator | None) -> Iterator[_Value]:
        """Without `rng` there are no witnesses."""
        node, mixing = self.node, _is_mixing(self.node)
        layouts = [*(x.layout for x in node.inputs if x), *node.outputs]
        unknown = node.op.counted or any(x.dtype in dtypes.COMPLEX for x in layouts)
        unknown |= mixing and any(x.interval.exact.dtype.kind != "f" for x in self.uncertain)
        carried: list[Interval] = []
        if self.uncertain and not (mixing or unknown):
            try:
                carried = self._by_intervals()
            except NoIntervalError:
                unknown = True
        exacts = [x.exact for x in carried] or self._exact(node.op, node.signature, self.centres)
        moved = rng and not unknown and any(x and x.witnesses for x in self.given)
        others = [self._witness(number) for number in range(_WITNESSES)] if moved else []
        for position, out in enumerate(node.outputs):
            exact = dtypes.widen(dtypes.convert(exacts[position], _wide(out.dtype)))
            witnesses = [each[position] for each in others] or [exact] * _WITNESSES
            if unknown:
                interval = Interval(exact, exact, exact).untamed(np.ones(exact.shape, bool))
                yield _Value(interval, _at_the_ends(interval, rng))
            else:
                yield self._result(
                    exact, carried[position] if carried else None, witnesses, out, rng
                )

    def _result(
        self, exact: HostArray, carried: Interval | None, witnesses: list[HostArray], out: Layout,
        rng: np.random.Generator | None,
    ) -> _Value:  # fmt: skip
        node, interval = self.node, carried or Interval(exact, exact, exact)
        if out.dtype not in dtypes.FLOATS:
            return _Value(interval, _at_the_ends(interval, rng))
        widened = self.profile.factor != 1 or self.profile.extra_ulps
        own = self._own_error(exact, out.dtype) if rng or widened or not carried else None
        if own is not None and not carried:
            reach = _by_witnesses(exact, witnesses) if self.uncertain else 0.0
            rounded = dtypes.widen(dtypes.convert(exact, out.dtype))
            interval = _stored(exact, reach + own, rounded, out.dtype)
        elif own is not None and widened:
            interval = hull(exact, [interval.low - own, interval.high + own])
        if rng is None or own is None:
            return _Value(interval)
        if node.op.name in _JUMPING:
            return _Value(interval, _at_the_ends(interval, rng))

        # The first witness errs away from zero throughout, as a biased function would.
        noises = [np.sign(exact), *rng.standard_normal((_WITNESSES - 1, *exact.shape), np.float32)]
        rounding = ulp(exact, out.dtype) / 2 if node.op.bound.arithmetic else 0.0
        # A bound on a sum of many errors holds for every element, so it is several deviations.
        own = np.where(np.isfinite(exact), own / (4 if _is_mixing(node) else 1) + rounding, 0)
        pairs = zip(witnesses, noises, strict=True)
        # This also makes them NaN where the interval is wild.
        strays = [np.clip(w + noise * own, interval.low, interval.high) for w, noise in pairs]
        steps = 1 + max((x.steps for x in self.uncertain), default=0) if carried else 0
        if steps >= _STEPS:
            reach, steps = _by_witnesses(exact, strays) + own, 0
            low, high = np.fmax(interval.low, exact - reach), np.fmin(interval.high, exact + reach)
            sane = np.isfinite(interval.low) & np.isfinite(interval.high)
            interval = Interval(
                exact, np.where(sane, low, interval.low), np.where(sane, high, interval.high)
            )
        return _Value(interval, tuple(strays), steps)


def _wide(dtype: DType) -> DType:
    """Complex values are never followed, so their real part will do."""
    return dtypes.float64 if dtype in dtypes.INEXACT else dtype


def _stored(exact: HostArray, reach: Any, rounded: HostArray, dtype: DType) -> Interval:
    """Around `exact`, with what storing in `dtype` may make of it: infinity, or a flushed zero."""
    unknown = ~np.isfinite(reach)
    reach = np.where(np.isfinite(exact) & ~unknown, reach, 0)
    low, high = np.minimum(exact - reach, rounded), np.maximum(exact + reach, rounded)
    info = dtypes.finfo(dtype)
    low = np.where(
        low < -float(info.max), -np.inf, np.where(low > 0, low * (low >= float(info.tiny)), low)
    )
    high = np.where(
        high > float(info.max), np.inf, np.where(high < 0, high * (high <= -float(info.tiny)), high)
    )
    return Interval(exact, low, high).untamed(unknown)


def _at_the_ends(x: Interval, rng: np.random.Generator | None) -> tuple[HostArray, ...]:
    """Witnesses in pairs, of which one has an element's low end and the other its high end."""
    if rng is None or x.low is x.high or not np.any(x.uncertain):
        return ()
    sides = rng.random((_WITNESSES // 2, *x.exact.shape)) < 0.5
    return tuple(np.where(side ^ flip, x.low, x.high) for side in sides for flip in (False, True))


def _of_input(values: HostArray, profile: Profile) -> _Value:
    exact = dtypes.convert(values, _wide(values.dtype))
    if profile.flushes_subnormals and values.dtype in dtypes.FLOATS:
        flushed = np.where(np.abs(exact) < float(dtypes.finfo(values.dtype).tiny), 0.0, exact)
        return _Value(hull(exact, [flushed]))
    return _Value(Interval(exact, exact, exact))


def _outside(name: str, x: Interval, actual: HostArray) -> Mismatch | None:
    if actual.dtype in dtypes.COMPLEX:
        return None
    low, high = (dtypes.widen(dtypes.convert(end, actual.dtype)) for end in (x.low, x.high))
    wide = actual.view(np.uint8) if actual.dtype == bool else dtypes.widen(actual)
    good = ((low <= wide) & (wide <= high)) | x.wild | (np.isnan(wide) & np.isnan(x.exact))
    if np.all(good):
        return None
    return Mismatch(
        name, np.asarray(~good), dtypes.convert(x.exact, actual.dtype), actual, x.radius
    )


def _profiles(graph: Subgraph, profile: Profile | Callable[[Node], Profile]) -> list[Profile]:
    profiles = []
    for node in graph.nodes:
        own = profile if isinstance(profile, Profile) else profile(node)
        repeats = max((compare.repeats_in(x.layout) for x in node.inputs if x), default=1)
        if node.op.name == "cast" and node.outputs[0].dtype in dtypes.HALVES:
            twice = any(
                x and x.layout.dtype not in (dtypes.float32, *dtypes.HALVES) for x in node.inputs
            )
            own = own._replace(extra_ulps=own.extra_ulps + (twice and len(graph.nodes) > 1))
        profiles.append(own._replace(repeats=max(repeats, own.repeats)))
    return profiles


def intervals(
    graph: Subgraph, inputs: Sequence[HostArray], profile: Profile | Callable[[Node], Profile]
) -> dict[int, Interval]:
    """Where each output may lie that does not follow from the inputs by one op."""
    first = len(graph.inputs)
    inner = [any(x and x.value >= first for x in node.inputs) for node in graph.nodes]
    witnessed = any(map(_is_mixing, itertools.compress(graph.nodes, inner)))
    rng = np.random.default_rng(0) if witnessed else None
    readers = Counter(x.value for node in graph.nodes for x in node.inputs if x)
    wanted, values, found = {x.value for x in graph.outputs}, dict[int, _Value](), {}

    def operand(read: Read, own: Profile) -> _Value:
        if read.value < first:
            return _of_input(inputs[read.value], own)
        readers[read.value] -= 1
        x = values[read.value] if readers[read.value] else values.pop(read.value)
        if not graph.is_view(read):
            return x
        arrays = [graph.viewed(a, read) for a in (*x.interval, *x.witnesses)]
        return _Value(Interval(*arrays[:3]), tuple(arrays[3:]), x.steps)

    rows = zip(graph.nodes, graph.results, inner, _profiles(graph, profile), strict=True)
    for node, results, follows, own in rows:
        if follows or any(readers[value] for value in results):
            step = _Step(node, own, [x and operand(x, own) for x in node.inputs])
            for value, result in zip(results, step.results(rng), strict=True):
                if readers[value]:
                    values[value] = result
                if follows and value in wanted:
                    found[value] = result.interval
    return found


def judge(
    graph: Subgraph, inputs: Sequence[HostArray], outputs: Sequence[HostArray],
    profile: Profile | Callable[[Node], Profile],
) -> Finding | None:  # fmt: skip
    """The first output that is out of bounds. `inputs` are as they were before the launch.

    A node that reads only inputs is judged exactly as a kernel is.
    """
    actual = {x.value: values for x, values in zip(graph.outputs, outputs, strict=True)}
    with np.errstate(all="ignore"):
        allowed = intervals(graph, inputs, profile)
        rows = zip(graph.nodes, graph.results, _profiles(graph, profile), strict=True)
        for node, results, own in rows:
            for name, value in zip(node.op.outputs, results, strict=True):
                if value in allowed and (wrong := _outside(name, allowed[value], actual[value])):
                    return Finding(node, value, wrong)
            if any(value in actual and value not in allowed for value in results):
                operands = [x and inputs[x.value] for x in node.inputs]
                seen = [actual.get(value) for value in results]
                if wrong := compare.check(node.op, node.signature, operands, seen, own):
                    return Finding(node, results[node.op.outputs.index(wrong.name)], wrong)
    return None
