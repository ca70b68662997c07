"""Searches: cases that each make many calls of an op which the plugin runs itself.

A search draws from the op's own sampler and from its traits, so it needs to know no op. It spends
a budget that depends on nothing but its id, and ends at the first call that fails.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from device_sdk import dtypes
from device_sdk.compiler.kernels import claim
from device_sdk.compiler.steps import KernelCall, Plan
from device_sdk.conformance.cases import kernels, periodic, sequences
from device_sdk.conformance.cases.kernels import Outcome
from device_sdk.conformance.harness import costs, leaks, real_calls
from device_sdk.conformance.harness.context import Context
from device_sdk.conformance.harness.forms import LONGEST, STYLES, Form
from device_sdk.conformance.harness.kernel_tests import Failure, KernelParams, KernelTest, Variant
from device_sdk.conformance.harness.result import CaseUnsupported
from device_sdk.dtypes import DType
from device_sdk.errors import Error, OutOfMemoryError
from device_sdk.ops.definition import OpDef
from device_sdk.ops.sampling import Draw
from device_sdk.ops.values import Value

T = TypeVar("T")
_TRIVIAL, _SMALL, _MEDIUM, _LARGE = 2**10, 2**14, 2**17, 2**20  # budgets for one call
_VAST = 2**24
_LAYOUTS = (
    *("dense",) * 7,
    *("swapped", "compact", "pitched", "sliced", "channels_last", "aliased", "uneven") * 2,
    *(
        "offset",
        "misaligned",
        "shared",
        "twins",
        "scalars",
        "singles",
        "spread",
        "overlapping",
        "mixed",
    ),
    *("transposed", "reversed", "gapped", "broadcast", "prefix"),
)
_UNMERGED = ("pitched", "sliced", "compact", "swapped", "gapped")  # whose axes stay apart
_SHARED_STATE = "a wrong result; if it is right alone, executables share state or a cache entry"


class _Found(Exception):
    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


class Search:
    """One round of one search. It has a method for each of `rounds.KINDS`."""

    def __init__(self, context: Context, name: str, dtype: DType, number: int) -> None:
        self.context, self.dtype, self.round = context, dtype, number - 1
        self.op = context.device._plugin.op(name)
        self.rng = np.random.default_rng(context.entropy())
        self.route, self.reason = "", "the suite has no such call of this op"
        self._plans: deque[Plan] = deque(maxlen=64)  # so that many executables live at once
        self._indexes = any(spec.indexes for spec in self.op.inputs)
        self._sums = self.op.bound.conditioning is not None and not self.op.elementwise
        # Whole numbers add up exactly there. In a norm their squares would all round one way.
        is_norm = self.op.kind == "custom" or (
            self.op.decomposition and self.op.precision == "float32"
        )
        self._adds_products = self._sums and not is_norm

    def _any(self, options: Sequence[T]) -> T:
        return options[int(self.rng.integers(len(options)))]

    def _test(self, params: KernelParams) -> KernelTest | None:
        """With its operands on the device, unless the plugin declines it."""
        try:
            test = KernelTest(params, self.context.device)
            test.upload()
            self._plans.append(test.plan())
        except (CaseUnsupported, OutOfMemoryError) as declined:
            self.reason = str(declined)
            return None
        except Error:  # the call is run again, so that it fails as any other does
            self._judge(kernels.run(self.context, KernelTest(params, self.context.device)))
            return None
        return test

    def _judge(self, outcome: Outcome, fault: str = "") -> None:
        self.route = outcome.route
        if failure := outcome.failure:
            failure = dataclasses.replace(failure, fault=failure.fault or fault)
            raise _Found(outcome._replace(failure=failure))

    def attempt(self, params: KernelParams, budget: float = math.inf) -> bool:
        """False if the plugin declines the call, in its layout and dense too."""
        try:
            test = KernelTest(params, self.context.device)
            if budget < math.inf and self._cost(test) > 6 * budget + _LARGE:
                return True  # its form's estimate was far off
            self._judge(kernels.run(self.context, test))
            self._plans.extend(test.plans)
        except CaseUnsupported as declined:
            self.reason = str(declined)
            if params.variant.layout == "dense":
                return False
            dense = params.variant._replace(layout="dense")
            return self.attempt(dataclasses.replace(params, variant=dense), budget)
        return True

    def _cost(self, test: KernelTest) -> float:
        return sum(
            costs.terms_of(self.op, test.drawn, test.keywords, self.context.custom_ops).values()
        )

    def _form(self, values: str = "plain", **keywords: Any) -> Form:
        if values == "whole" and not self._adds_products:
            values = "spiked"
        return Form(self.op, self.dtype, values, self.rng, self.context.custom_ops, **keywords)

    def _taken_form(self, values: str = "plain", **keywords: Any) -> Form:
        """One that the plugin takes, if a few tries find one."""
        for extent in (2, 2, 16, 2, 2, 16, 2, 16):
            form = self._form(values, **keywords)
            if self._test(form.params(form.fitted([extent] * len(form), _SMALL))):
                break
        return form

    def _telling_values(self) -> str:
        """Values among which one lost or misplaced element shows, however many there are."""
        return "plain" if self.op.elementwise else self._any(("whole", "whole", "spiked"))

    def _any_values(self) -> str:
        if self.op.elementwise:
            return self._any(("plain", "plain", "sweep", "special"))
        usual = ("plain", "plain", "whole", "spiked", "patterned", "patterned")
        return self._any((*usual, "stress", "special", "wide" if self._sums else "sweep"))

    def _layout(self) -> str:
        return self._any(_LAYOUTS)

    def _with_other_floats(self, params: KernelParams, factors: Sequence[float]) -> KernelParams:
        changes = [
            (name, self._any(factors))
            for name, kind in self.op.attributes.items()
            if kind == "float"
        ]
        return dataclasses.replace(params, changes=tuple(changes) * (self.op.kind != "custom"))

    def _call(
        self, style: str, budget: float, values: str, layout: str, mode: str = "", **keywords: Any
    ) -> None:
        """One call. If the plugin declines it, a few others like it are tried."""
        for _ in range(3):
            form = self._form(values, **keywords)
            params = form.params(form.drawn(style, budget), layout, mode)
            if self.rng.random() < 0.3:
                params = self._with_other_floats(params, (0.1, 0.01, 3, 10))
            if self.attempt(params, budget if budget > _SMALL else math.inf):
                return
            keywords["usual"] = True

    def limits(self) -> None:
        """Each extent in turn passes 2^16, and takes sizes on the way. The others are small."""
        for rank in (2, 3 + self.round % 2)[: 1 + (self.round > 0 or self.op.combine is not None)]:
            form = self._taken_form(
                self._telling_values(),
                rank=rank + (self.round == 0 and self._is_batched),
                usual=rank == 2 and not self.round % 2,
            )
            for axis in form.axes:
                top = (2**16, 2**17, 2**16, 2**18)[self.round % 4]
                past = min(top + int(self.rng.integers(1, top // 16)), LONGEST)
                octaves = self.rng.integers((8, 11, 13), (11, 13, 17))
                ladder = [self._size_near(1 << int(octave)) for octave in octaves]
                taken = [n for n in sorted((*ladder, past)) if self._stretched(form, axis, n)]
                if past not in taken:
                    self._find_limit(form, axis, max(taken, default=1), past)
            if rank == 2 and not self.op.elementwise:
                self._long_and_wide(form)

    def _long_and_wide(self, form: Form) -> None:
        """One extent is long and ragged while another fills a vector, as in decoding."""
        pairs = [*itertools.permutations(form.axes, 2)]
        for long, wide in (pairs[i] for i in self.rng.permutation(len(pairs))[:12]):
            length = int(self.rng.integers(1024, 2048 << self.round % 3)) | 1
            sizes = [(length, self._any((64, 72, 128)), self._any((1, 1, 2)), 2 * _LARGE)]
            if self._indexes:  # a table with a large vocabulary, and several positions in it
                sizes += [(2**17 - length, 32, others, 10 * _LARGE) for others in (16, 1)]
            for along, across, others, budget in sizes:
                extents = [{long: along, wide: across}.get(a, others) for a in range(len(form))]
                if form.cost(extents) < budget:
                    self.attempt(form.params(extents))

    @property
    def _is_batched(self) -> bool:
        return any(self._form(rank=3).is_batch)

    def _size_near(self, power: int) -> int:
        return power + self._any((0, 0, 1, 1, -1, power // 2, int(self.rng.integers(power // 2))))

    def _along(self, form: Form, axis: int, extent: int) -> list[int]:
        others = (2, 3, 3, 4, 5) if extent > 2**13 else (2, 3, 4, 5, 8, 16, 17)
        extents = [extent if a == axis else self._any(others) for a in range(len(form))]
        return form.fitted(extents, _LARGE if extent > 2**13 else _MEDIUM, keep=axis, even=True)

    def _stretched(self, form: Form, axis: int, extent: int) -> bool:
        extents = self._along(form, axis, extent)
        if form.cost(extents) > 6 * _LARGE:
            return True
        is_strided = self.rng.random() < (0.7 if self.op.elementwise else 0.2)
        return self.attempt(form.params(extents, self._any(_UNMERGED) if is_strided else "dense"))

    def _find_limit(self, form: Form, axis: int, taken: int, declined: int) -> None:
        """Runs the largest extent that the plugin takes, where a buffer is just full."""
        extents = self._along(form, axis, declined)
        while declined - taken > 1:
            extents[axis] = (taken + declined) // 2
            if self._test(form.params(extents)):
                taken = extents[axis]
            else:
                declined = extents[axis]
        extents[axis] = taken
        self.attempt(form.params(extents))

    def mixtures(self) -> None:
        """Sizes, attributes, layouts and values are drawn together, as fast paths are chosen."""
        is_simple, heavy = self.op.elementwise, _LARGE << 2 * (self.round % 4 == 2)
        large = _LARGE // 2 if is_simple else heavy
        self._call("tiled", large, "plain", "dense", rank=2, usual=self.round == 0)
        self._call(self._any(("ragged", "any")), large, self._telling_values(), self._layout())
        rarer = self._any(("compact", "pitched", "channels_last"))
        for layout in ("dense", "swapped", "sliced", rarer):
            style = "tiled" if layout != "dense" and self.round % 3 == 1 else "untiled"
            self._call(style, 2 * _MEDIUM, "plain", layout, rank=2 + (layout == "channels_last"))
        for _ in range(2 if is_simple else 6):
            self._call(self._any(STYLES[:-1]), _MEDIUM, self._any_values(), self._layout())
        for _ in range(20 if is_simple else 30):
            self._call(
                self._any(STYLES),
                _SMALL,
                self._any_values(),
                self._layout(),
                rank=self._any((None, None, None, 4)),
            )
        for rank in (self.rng.integers(5, 9), self.rng.integers(9, 17)):
            form = self._form(rank=int(rank))
            extents = [2 + (self.rng.random() < 0.2) for _ in range(len(form))]
            while math.prod(extents) > 2**12:
                extents[self.rng.integers(len(form))] = 1
            self.attempt(form.params(extents, self._any(("transposed", "gapped", "mixed"))))
        self._call("tails", _TRIVIAL, "plain", "distant" if self.round % 2 else "spread")
        if len(self.op.inputs) > 1:
            for layout in ("shared", "twins", "mirrored", "mirrored twins"):
                self._call("equal", _SMALL << 3 * (self.round % 2), "plain", layout, rank=2)
        for axes in (3 + self.round % 2, 5 + self.round % 2) if is_simple else (4,):
            self._broadcasts(axes)
        if not is_simple:
            self._single_rows()

    def _single_rows(self) -> None:
        """Each extent in turn is 1, which has a path of its own, in each layout of a slice."""
        for layout in ("prefix", "prefix", "prefix", "pitched", "sliced"):
            form = self._form(rank=self._any((3, 4)))
            for axis in self.rng.permutation(len(form))[:6]:
                extents = [1 if a == axis else self._any((2, 3, 8)) for a in range(len(form))]
                if not self.attempt(form.params(extents, layout)):
                    break

    def _broadcasts(self, rank: int) -> None:
        """Each operand in turn is broadcast along each set of its axes."""
        tests = []
        for form in (self._form(rank=rank) for _ in range(4)):
            params = form.params([self._any((2, 3)) for _ in range(len(form))], "compact")
            tests.append(KernelTest(params, self.context.device))
        fullest = max(tests, key=lambda test: sum(x is not None for x in test.drawn))
        base = fullest.params
        places = [
            (i, axes)
            for i, x in enumerate(fullest.drawn)
            for count in range(1, len(x.shape) if x else 0)
            for axes in itertools.combinations(range(len(x.shape) if x else 0), count)
        ]
        for number in self.rng.permutation(len(places))[: 10 if self.op.elementwise else 70]:
            if not self.attempt(dataclasses.replace(base, repeated=places[number])):
                return

    def values(self) -> None:
        """The range of the dtype closely, or patterns; and each scalar that may have a path."""
        if not self.op.elementwise:
            for values in ("patterned", "patterned", "spiked", "special", "stress", "sweep") * 3:
                self._call(
                    self._any(STYLES), _SMALL, values, "dense", usual=self.rng.random() < 0.4
                )
            for number, values in enumerate(("patterned", "patterned", "spiked", "patterned")):
                form = self._form(
                    values, rank=2, usual=number < 3
                )  # and across the blocks of a line
                axis = form.axes[-1] if number < 3 and len(form) < 3 else self._any(form.axes)
                extents = [16] * len(form)
                extents[axis] = self._size_near(2 ** (13 + number % 2))
                self.attempt(
                    form.params(form.fitted(extents, _LARGE // 2, axis, even=True)), _LARGE
                )
            self._patterns_along_each_axis()
            return
        targets = (
            len(dtypes.ALL) - 1 if "dtype" in self.op.keywords and self.op.name != "copy" else 1
        )
        size = 2**16 if self.dtype.itemsize == 2 and len(self.op.inputs) == 1 else 2**15
        for turn in range(targets):
            form = self._form("sweep", rank=1, turn=turn)
            self.attempt(form.params([size if targets == 1 or size > 2**15 else 2**13] * len(form)))
        self._scalars()

    def _patterns_along_each_axis(self) -> None:
        """Whole tiles of any axis are masked, or zero, or alike."""
        for _ in range(4):
            form = self._form("patterned", rank=2)
            for axis in form.axes if len(form) > 2 else ():
                extents = [self._size_near(512) if a == axis else 4 for a in range(len(form))]
                self.attempt(form.params(form.fitted(extents, _SMALL, axis, even=True)))

    def _scalars(self) -> None:
        able = [i for i, spec in enumerate(self.op.inputs) if spec.scalar]
        special = _special_scalars(self.dtype)
        if able and self.dtype in dtypes.REAL_NUMBERS:  # as divisors, each has its own reciprocal
            special += self.rng.integers(5, 128, 24 if self.op.jumps else 3).tolist()
        form = self._form("sweep", rank=1)
        for position in able[::-1][: 1 + self.round]:
            base = form.params([300] * len(form), "singles" if self.round % 2 else "scalars")
            for value in special:
                given = {position: value}
                if len(able) > 2:  # as the two bounds of a clip
                    given = {able[-2]: self._any(special[:4]), **given}
                if not self.attempt(dataclasses.replace(base, scalars=tuple(given.items()))):
                    return

    def models(self) -> None:
        """Calls that real models make. Successive rounds go on through the table."""
        shuffling = np.random.default_rng(
            [self.context.seed, *self.op.name.encode(), *str(self.dtype).encode()]
        )
        calls, kinds = real_calls.in_turn(real_calls.calls_of(self.op), shuffling)
        budgets = [_LARGE << 2 * (self.round % 2), _LARGE, *[_LARGE // 4] * 6]
        budgets = [_LARGE // 2, _MEDIUM, _MEDIUM] if self.op.elementwise else budgets
        first = self.round * len(budgets)
        if not self.round:  # every kind of call, if only in a small size
            budgets += [_MEDIUM] * (min(kinds, 24) - len(budgets))
        for number, budget in enumerate(budgets if calls else (), first):
            values = "whole" if number % 3 == 2 and self._adds_products else "plain"
            entropy, turn = (int(self.rng.integers(2**62)),), int(self.rng.integers(2**20))
            draw = Draw(entropy, "any", values, turn)
            call = real_calls.fitted(self.op, self.dtype, calls[number % len(calls)], draw, budget)
            if call:
                layout = self._any((*("recorded",) * 3, "channels_last", "dense", "prefix"))
                modes = ("", "frozen", "rewritten", "rewritten")[: 4 if budget < _LARGE else 2]
                variant = Variant("any", values, layout, self._any(modes))
                self.attempt(KernelParams(self.op, self.dtype, variant, entropy, turn, call=call))

    def histories(self) -> None:
        """One executable is launched again and again, as its operands change, fail or are freed."""
        for style, mode in itertools.product(
            ("tiled", self._any(STYLES)), ("rewritten", "constant")
        ):
            budget = (
                _MEDIUM << self.round % 2
                if style == "tiled" and not self.op.elementwise
                else _SMALL
            )
            layout = self._any(("dense", "offset", "offset", "swapped"))
            style = "equal" if mode == "constant" and self.rng.random() < 0.3 else style
            self._call(
                style,
                budget,
                "plain",
                "dense" if budget > _SMALL and not self.round else layout,
                mode,
                rank=self._any((2, 2, None)),
            )
        for _ in range(6 * bool(self.op.attributes and not self.op.elementwise)):
            form = self._form(rank=2, usual=True)  # the usual attributes have caches of their own
            extents = form.fitted([self._any((8, 16))] * len(form), 2 * _MEDIUM, even=True)
            self.attempt(form.params(extents, "dense", "rewritten"))
        if self._indexes:
            for budget in (_TRIVIAL, _SMALL, _MEDIUM):
                self._call("any", budget, "plain", self._any(("dense", "offset")), "recovering")
        # Launches that take a while, so that those on different streams overlap.
        budget, style = _MEDIUM if self.op.elementwise else _LARGE, self._any(("tiled", "any"))
        self._call(style, budget, "plain", "dense", "short_run", rank=2, usual=not self.round)
        self._call("any", _MEDIUM, "plain", self._any(("dense", "swapped", "scalars")), "stalled")
        mode = "longer_run" if self.round == 2 else "long_run"
        self._call("tails", _TRIVIAL, "plain", "dense" if self.round % 2 else "scalars", mode)
        self._leaks()

    def _leaks(self) -> None:
        device, form = self.context.device, self._taken_form()
        test = self._test(
            form.params(form.drawn("tails", _TRIVIAL), self._any(("dense", "swapped", "scalars")))
        )
        if test is None:
            return
        arguments, route = test.arguments(), test.plans[0].route

        def launch(times: int) -> None:
            for number in range(times):
                test.plans[0].program.run(device, *arguments)
                if number % 64 == 63:
                    device.synchronize()
            device.synchronize()

        def prepare(times: int) -> None:
            for _ in range(times):
                test.plans.clear()
                test.plan()
                launch(1)

        def free() -> int:
            with contextlib.suppress(Error):
                return device.memory_capacity()[0] + device.memory_stats().reserved
            return 0

        self._plans.clear()
        scenarios = {"launch": (launch, 192), "prepare and release": (prepare, 16)}
        for what, (repeat, count) in list(scenarios.items())[: 1 + (route != "graph")]:
            if lost := leaks.find(repeat, count, device._plugin._host_allocations, free):
                self._judge(
                    Outcome(test, route, Failure(f"each {what} loses {lost}", fault="a leak"))
                )

    def _near(self, form: Form, base: KernelParams, extents: list[int]) -> Iterator[KernelParams]:
        """Calls that differ from `base` in one thing."""
        replace, choices = dataclasses.replace, list(base.choices or ())
        for place, count in form.option_counts.items():
            for step in range(1, min(count, 3)):
                other = (choices[place] + step) % count
                yield replace(base, choices=[*choices[:place], other, *choices[place + 1 :]])
        for axis in range(len(form)):
            yield replace(
                base, choices=form.choices([n + (a == axis) for a, n in enumerate(extents)])
            )
        if len(set(extents)) > 1:
            yield replace(base, choices=form.choices(extents[1:] + extents[:1]))
        if self.op.attributes or "dtype" in self.op.keywords:
            yield from (replace(base, turn=base.turn + step) for step in (1, 2, 3))
        if "float" in self.op.attributes.values():
            yield from (self._with_other_floats(base, (x,)) for x in (1 + 2**-9, 0.1, 30))
        for name, kind in self.op.attributes.items():
            if kind == "ints" and self.op.kind != "custom":
                yield from (replace(base, changes=((name, shift),)) for shift in (1, 2))
        for layout in ("swapped", "compact", "pitched", "misaligned", "aliased", "scalars"):
            yield replace(base, variant=base.variant._replace(layout=layout))
        for dtype in (
            d for d in self.op.dtypes if d.itemsize == self.dtype.itemsize or d in dtypes.HALVES
        ):
            if dtype != self.dtype and not self.context.config.expects_failure(
                f"{self.op.name}/{dtype}"
            ):
                yield replace(base, dtype=dtype)

    def neighbours(self) -> None:
        """Executables that differ in one thing are all prepared, and then take turns."""
        for is_square in (True, False):
            form = self._taken_form(rank=self._any((2, 3)))
            extents = [self._any((4, 6, 8))] * len(form) if is_square else form.drawn("any", _SMALL)
            extents = form.fitted(extents, _SMALL)
            if not (base := self._test(form.params(extents))):
                continue
            near = [*self._near(form, base.params, extents)]
            tests = [base]
            for position in self.rng.permutation(len(near))[:20]:
                with contextlib.suppress(Error, ValueError):  # the change makes no valid call
                    is_cheap = self._cost(KernelTest(near[position], base.device)) < _MEDIUM
                    tests += filter(None, [self._test(near[position]) if is_cheap else None])
            for turn in (tests, tests[::3]):
                self._plans.clear()
                for test in turn:
                    for memory in test.outputs:
                        memory.restore()
                    try:
                        failure = sequences.run_once(self.context, test, test.plans[0])
                    except Error as error:
                        failure = Failure(str(error))
                    self._judge(Outcome(test, test.plans[0].route, failure), _SHARED_STATE)
                for test in set(tests) - set(tests[::3]):
                    test.plans.clear()  # the others must outlive these

    def vast(self) -> None:
        """More than 2^24 elements: along an axis that can be split, and one that has positions."""
        with contextlib.suppress(CaseUnsupported, OutOfMemoryError):
            self._periodic()
        form = self._taken_form(self._telling_values(), rank=1)
        probe = KernelTest(form.params([1] * len(form)), self.context.device)
        counts = (
            self._indexes
            or self.op.combine
            or not any(x.shape for x in probe.drawn if x is not None)
        )
        if counts or (
            probe.outputs[0].layout.dtype == dtypes.int64 != self.dtype and not self.op.elementwise
        ):
            for axis in form.axes:
                extent = _VAST + 2 * int(self.rng.integers(2**10, 2**19))
                extents = [extent if a == axis else 1 for a in range(len(form))]
                if self._indexes:  # several positions, so that one is odd
                    extents = form.fitted([max(n, 24) for n in extents], 1.5 * _VAST, axis)
                if form.cost(extents) < (6.5 if self.round else 1.5) * _VAST:
                    self.attempt(form.params(extents))

    def _periodic(self) -> None:
        for attempt in range(3):
            rank = 1 + self.round % 2 if self.op.elementwise else 2 + self.round % 2
            form = self._taken_form(rank=rank, usual=attempt > 0 or not self.round)
            other = {1: 1, 2: self._any((24, 64)), 3: self._any((4, 5))}.get(len(form), 3)
            for axis in range(len(form)):
                extents = [periodic.PERIOD if a == axis else other for a in range(len(form))]
                test = self._test(form.params(extents)) if form.cost(extents) < _LARGE else None
                if test and periodic.is_periodic(test):
                    largest = max(memory.layout.size for memory in test.memories)
                    periods = (
                        min(_VAST * 33 // 32 // largest, int(14 * _VAST / form.cost(extents))) | 1
                    )
                    failure = periodic.run(test, periods, sequences.profile_of(self.context, test))
                    return self._judge(Outcome(test, test.plans[0].route, failure))
        return None

    def is_own(self) -> bool:
        """Whether the plugin takes any of a few calls of the op in this dtype."""
        self.rng = np.random.default_rng(0)
        has_kernel = (self.op.qualified_name, self.op.version) in self.context.plugin.kernels
        probes = [(2, 3), (2, 64), (3, 4), (1, 256), (4, 32)][: 5 if has_kernel else 2]
        for turn, (rank, extent) in enumerate(probes * (3 if "dtype" in self.op.keywords else 1)):
            form = self._form(rank=rank, usual=turn < 2, turn=turn)
            extents = [extent] * len(form) if len(form) < 4 else [min(extent, 4)] * len(form)
            if self._test(form.params(extents)):
                return True
        return False


def _special_scalars(dtype: DType) -> list[Any]:
    """Successive ones are alike in some bits, or within a tolerance."""
    if dtype in dtypes.INTEGERS:
        info = np.iinfo(dtype)
        whole = [0, 1, -1, 2, 3, 4, -2, 7, 8, -8, 10, info.bits - 1, info.bits, 255, 256, 2**16]
        whole += [2**24, 2**24 + 1, 5, 2**32 + 5, 2**53 + 1, info.max, info.min]
        return [n for n in whole if info.min <= n <= info.max]
    if dtype not in dtypes.FLOATS:
        return [False, True] if dtype == dtypes.bool_ else []
    info = dtypes.finfo(dtype)
    numbers = [
        0.0,
        -0.0,
        -1,
        1,
        1 + float(info.eps),
        2,
        0.5,
        -0.5,
        3,
        -2,
        4,
        6,
        1.5,
        1 / 3,
        0.1,
        10,
    ]
    numbers += [0, 1e-7, float(info.tiny), float(info.max), math.inf, -math.inf, math.nan]
    return [*dtypes.widen(dtypes.convert(np.array(numbers), dtype)).tolist()]


def is_offered(context: Context, op: OpDef) -> bool:
    """Whether the plugin has a kernel for the op, or claims a small call. Nothing is compiled."""
    if (op.qualified_name, op.version) in context.plugin.kernels:
        return True
    kinds = [
        d for d in (dtypes.float32, dtypes.float16, dtypes.int32) if d in op.dtypes
    ] or op.dtypes[:1]
    for dtype, extent in itertools.product(kinds, (3, 32)) if context.plugin.compiler else ():
        with contextlib.suppress(Error):  # the cases report it
            form = Form(op, dtype, "plain", np.random.default_rng(0), {}, rank=2, usual=True)
            params = form.params([extent if len(form) < 4 else 3] * len(form))
            test = KernelTest(params, context.device)
            signature = op.signature(test.drawn, test.keywords)
            inputs = [x and Value(x) for x in signature.inputs]
            outputs = [*map(Value, signature.outputs)]
            if not isinstance(
                claim(context.device, KernelCall(op, signature, inputs, outputs)), str
            ):
                return True
    return False


@functools.cache
def is_own(context: Context, name: str, dtype: DType) -> bool:
    return Search(context, name, dtype, 1).is_own()


def run(context: Context) -> Outcome | str:
    """The first failure, or else the route of the calls. CaseUnsupported if none was taken."""
    name, dtype, variant = context.case.split("/")
    kind, _, number = variant.partition("-")
    search = Search(context, name, np.dtype(dtype), int(number))
    try:
        if not is_own(context, name, search.dtype):
            raise CaseUnsupported("the plugin does not run it itself")
        getattr(search, kind)()
    except _Found as found:
        return found.outcome
    if not search.route:
        raise CaseUnsupported(search.reason)
    return search.route
