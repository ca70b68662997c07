"""One launch of one op on guarded operands, and the check of its results."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from device_sdk import dtypes
from device_sdk._native import Layout
from device_sdk.compiler.planner import Builder
from device_sdk.compiler.steps import KernelCall, Plan, Route, Step
from device_sdk.conformance.harness import layouts, real_calls
from device_sdk.conformance.harness.result import CaseUnsupported
from device_sdk.dtypes import DType, HostArray
from device_sdk.ops import sample_values
from device_sdk.ops.definition import OpDef
from device_sdk.ops.sampling import Draw
from device_sdk.ops.values import IDENTICAL
from device_sdk.runtime.device import Device
from device_sdk.runtime.guard_bytes import POISONS, Guarded
from device_sdk.verify import compare
from device_sdk.verify.compare import Mismatch, NumericProfile

T = TypeVar("T")
#: By layout, the bytes in front of an operand: more than an offset of 32 or 24 bits spans.
_SKIPPED = {"far": 2**32, "spread": 2**24 + 2**16, "distant": 2**26 + 2**16}
#: The routes by which the plugin runs an op itself.
OWN_ROUTES = ("kernel", "adapted", "graph")


class Variant(NamedTuple):
    """How one sample is drawn, laid out in memory and launched."""

    sizes: str
    values: str
    layout: str = "dense"
    mode: str = ""

    @property
    def is_huge(self) -> bool:
        return self.layout == "far" or self.mode == "huge"

    @property
    def is_searched(self) -> bool:
        """Whether a search made it up. Then only the plugin's own way to run the op counts."""
        return self.sizes == "any"

    @property
    def conditions(self) -> str:
        return ", ".join(filter(None, (f"{self.values} values", self.layout, self.mode)))

    def __str__(self) -> str:
        return f"{self.sizes} sizes, {self.conditions}"


@dataclass(frozen=True)
class KernelParams:
    """All that determines a test."""

    op: OpDef
    dtype: DType
    variant: Variant
    entropy: tuple[int, ...]
    turn: int = 0
    choices: Sequence[int] | None = None  # to replay, in place of drawing
    redraw: int = 0  # other values, in the same shapes and layouts
    pick: int = 0  # which operand is the scalar, or is written in place
    call: real_calls.RealCall | None = None  # in place of the op's sampler
    scalars: tuple[tuple[int, Any], ...] = ()  # operands by position, in place of drawn ones
    changes: tuple[tuple[str, Any], ...] = ()  # a float attribute's factor, or a list's rotation
    repeated: tuple[int, tuple[int, ...]] | None = None  # an operand, and its broadcast axes


@dataclass(frozen=True)
class Failure:
    """What a test found wrong."""

    message: str
    mismatch: Mismatch | None = None
    fault: str = ""  # the likely kind, if the way that it was found tells

    def after(self, history: str) -> "Failure":
        return replace(self, message=f"with {history}: {self.message}")


class _OnDevice(Builder):
    """Gives up at the first op that the host would have to compute, since most cases end so."""

    def __init__(self, device: Device, arguments: Sequence[Any], params: KernelParams) -> None:
        super().__init__(device, arguments)
        self._tested, self._declined, self._variant = params.op, "", params.variant

    def _by_plugin(self, call: KernelCall) -> tuple[Route | None, list[str], list[Step]]:
        answer = super()._by_plugin(call)
        if call.op is self._tested:
            self._declined = "; ".join(dict.fromkeys(answer[1]))
            if self._variant.is_searched and not answer[0]:
                raise CaseUnsupported(self._declined.replace('"', "") or "no kernel")
        return answer

    def _on_host(self, call: KernelCall, reason: str, **keywords: Any) -> Route:
        if call.op.name == "copy":  # another kernel may do without it
            return super()._on_host(call, reason, **keywords)
        if call.op is not self._tested:
            reason = f"its decomposition needs {call.op.name}" + f": {reason}" * bool(reason)
        raise CaseUnsupported((self._declined or reason).replace('"', "") or "no kernel")


def _is_whole(x: HostArray | None) -> bool:
    return x is None or x.dtype not in dtypes.INEXACT or bool(np.all(np.rint(x) == x))


class KernelTest:
    """Construction only draws and lays out, on the host."""

    def __init__(self, params: KernelParams, device: Device) -> None:
        self.params, self.device, self.op = params, device, params.op
        variant = params.variant
        draw = Draw(params.entropy, variant.sizes, variant.values, params.turn, params.choices)
        draw.signalling = len(self.op.inputs) == 1
        if params.redraw:
            draw.rng = np.random.default_rng([*params.entropy, 2, params.redraw])
        if params.call:
            operands, self.keywords = real_calls.sample(self.op, params.dtype, params.call, draw)
        else:
            operands, self.keywords = self.op.sample(draw, params.dtype)
        self.choices = [] if params.call else draw.choices
        self.plans: list[Plan] = []  # which keep their executables alive
        self._is_mirrored = False  # whether the second operand is a view of the first
        self.picks = 1  # how many there are to try
        self.poison = POISONS[params.turn % 3 == 2]
        #: The operands as the host holds them: arrays, Python scalars and None.
        self.operands: list[Any] = [x if x is None else np.asarray(x) for x in operands]
        self._rng = np.random.default_rng([*params.entropy, 3])
        #: The operands as they were drawn.
        self.drawn = [x if x is None else Layout(x.dtype, x.shape) for x in self.operands]
        if params.changes:
            self._change_attributes()
        if variant.mode == "bad_index":
            self._corrupt_an_index()
        if variant.layout in ("scalars", "singles"):
            self._make_scalars()
        self._lay_out()

    def sibling(self, number: int, **changes: str) -> "KernelTest":
        """A test that the same program serves, with other values in other memory."""
        variant, redraw = self.params.variant._replace(**changes), self.params.redraw + 100 + number
        return KernelTest(replace(self.params, variant=variant, redraw=redraw), self.device)

    def _change_attributes(self) -> None:
        attributes: Any = self.op.signature(self.drawn, self.keywords).attributes
        for name, by in self.params.changes:
            if name in self.op.keywords:
                x = attributes[name]
                self.keywords = {
                    **self.keywords,
                    name: x[by:] + x[:by] if isinstance(x, tuple) else x * by,
                }

    def _pick(self, candidates: Sequence[T]) -> T:
        if self.params.variant.is_searched:
            return candidates[self.params.turn % len(candidates)]
        self.picks = len(candidates)
        return candidates[self.params.pick % self.picks]

    def _corrupt_an_index(self) -> None:
        extent = self.op.lower(self.operands, self.keywords)[0].indexed_extent
        indices = next(x for s, x in zip(self.op.inputs, self.operands, strict=True) if s.indexes)
        # The last two look valid to a kernel that narrows an index, or wraps it more than once.
        is_wide = indices.dtype == dtypes.int64 and not self.device.info.narrows_int64
        far = 2**32 if is_wide else np.iinfo(np.int32).min
        bad = (extent, -extent - 1, extent, far, 2 * extent, -2 * extent)[self.params.turn % 6]
        # A sibling's layouts must not depend on whether it has a bad index.
        rng = copy.deepcopy(self._rng) if self.params.variant.is_searched else self._rng
        indices.flat[rng.choice((indices.size - 1, rng.integers(indices.size)))] = bad

    def _make_scalars(self) -> None:
        """Host scalars, or for "singles" tensors of one element."""
        able = [i for i, spec in enumerate(self.op.inputs) if spec.scalar and self.operands[i].size]
        chosen = dict(self.params.scalars or ([(self._pick(able), None)] if able else []))
        for position, value in chosen.items():
            array = self.operands[position]
            value = dtypes.widen(array).flat[0].item() if value is None else value
            if self.params.scalars and len(self.operands) == 2:
                other = self.operands[1 - position]
                self.operands[1 - position] = sample_values.around(self._rng, other, value)
            is_single = self.params.variant.layout == "singles"
            self.operands[position] = np.array(value, array.dtype) if is_single else value
            if len(self.operands) == 1:  # a fill
                self.keywords = {"shape": array.shape, "dtype": array.dtype}

    def _lay_out(self) -> None:
        op, layout = self.op, self.params.variant.layout
        described = [
            Layout(x.dtype, x.shape) if isinstance(x, np.ndarray) else x if x is None else type(x)
            for x in self.operands
        ]
        signature = op.signature(described, self.keywords)
        shapes = [x.shape for x in signature.outputs]
        if signature.result_shape is not None:
            shapes[0] = signature.result_shape
        kinds = layouts.choose_common_kinds(layout, len(self.operands), len(shapes), self._rng)
        out_kinds = kinds[len(self.operands) :] if self.params.variant.is_searched else kinds[::-1]

        def lay_out(shape: dtypes.Shape, dtype: DType, kind: str, repeats: bool) -> Guarded:
            if kind in ("broadcast", "compact", "overlapping"):
                kind = kind if repeats and (op.elementwise or kind != "overlapping") else "offset"
            alignment = self.device._alignment_cap
            return layouts.lay_out(shape, dtype, kind, alignment, self.poison, self._rng)

        self.inputs: list[Guarded | None] = []
        for i, (x, kind) in enumerate(zip(self.operands, kinds, strict=False)):
            guarded = None
            if isinstance(x, np.ndarray):
                # Repeating a scatter's indices would make duplicates, and a product overflow.
                repeats = not (op.name == "scatter" and op.inputs[i].indexes) and op.name != "prod"
                guarded = lay_out(x.shape, x.dtype, kind, repeats)
                if order := self._order_of(i, x.ndim):
                    order = order if repeats else tuple(rank or x.ndim for rank in order)
                    recorded = Layout(x.dtype, x.shape, layouts.in_order(x.shape, order))
                    guarded = Guarded(recorded, 0, self.poison)
                self.operands[i] = layouts.store(guarded, x)
            self.inputs.append(guarded)
        self.outputs = [
            lay_out(shape, out.dtype, kind, False)
            for shape, out, kind in zip(shapes, signature.outputs, out_kinds, strict=False)
        ]
        if layout in ("twins", "mirrored twins"):
            self._make_twins()
        if layout == "aliased" or (layout == "twins" and self.params.turn % 2):
            twins = [
                x
                for x, spec in zip(self.inputs, op.inputs, strict=False)
                if x and spec.in_place and x.layout == self.outputs[0].layout
            ]
            if twins:
                self.outputs[0] = self._pick(twins)

    def _order_of(self, position: int, rank: int) -> dtypes.Shape:
        """The ranks of an operand's strides, if the test prescribes them."""
        params, order = self.params, list(range(rank, 0, -1))
        if params.variant.layout == "recorded" and params.call:
            return params.call.orders[position]
        if params.variant.layout.startswith("mirrored") and position == 1 and rank > 1:
            return (*order[:-2], 1, 2)
        if params.variant.layout == "compact" and params.repeated:
            operand, axes = params.repeated
            return tuple(n * (position != operand or a not in axes) for a, n in enumerate(order))
        return ()

    def _make_twins(self) -> None:
        """The first two operands are one tensor, as in x * x, if they can be."""
        first, second, *_ = *self.inputs, None, None
        if not (first and second) or self.op.inputs[1].indexes:
            return
        if first.layout == second.layout:
            self.inputs[0], self.operands[0] = second, self.operands[1]
        elif self._order_of(1, len(second.layout.shape)):  # as in x @ x.T
            turned = second.values.swapaxes(-1, -2)
            if (first.layout.shape, first.layout.dtype) == (turned.shape, turned.dtype):
                self.operands[0] = layouts.store(first, turned)
                self._is_mirrored = True

    @property
    def memories(self) -> list[Guarded]:
        return list(dict.fromkeys(x for x in (*self.inputs, *self.outputs) if x))

    @property
    def constants(self) -> list[int]:
        """The positions of the inputs that are frozen: as in a layer, mostly not the first."""
        given = [i for i, x in enumerate(self.inputs) if x]
        if self.params.variant.mode not in ("constant", "frozen"):
            return []
        weights = [i for i in given if not self.op.inputs[i].indexes]
        return given if self.params.turn % 5 == 4 else weights[1:] or weights

    def upload(self) -> None:
        """A constant that is on the device stays where it is."""
        layout = self.params.variant.layout
        constants = [x for position in self.constants if (x := self.inputs[position])]
        if is_shared := layout in ("shared", "mirrored"):
            Guarded.upload_together(self.device, self.memories)
        for memory in () if is_shared else self.memories:
            if memory not in constants or not hasattr(memory, "array"):
                memory.upload(self.device, _SKIPPED.get(layout, 0))
        if self._is_mirrored and (first := self.inputs[0]) and (second := self.inputs[1]):
            second.array = first.array._view(second.layout)
        for memory in constants:
            memory.array._freeze()

    def arguments(self) -> list[Any]:
        given = [g.array if g else x for g, x in zip(self.inputs, self.operands, strict=True)]
        return given + [output.array for output in self.outputs]

    def plan(self) -> Plan:
        """Raises CaseUnsupported if the host would have to compute."""
        builder, count = _OnDevice(self.device, self.arguments(), self.params), len(self.operands)
        for position, memory in enumerate(self.inputs):
            if memory is self.outputs[0]:
                builder.overlaps[count, position] = IDENTICAL
        builder.emit(self.op, builder.arguments[:count], self.keywords, builder.arguments[count:])
        plan = builder.finish()
        for first in plan.fallbacks:
            reason = first.reason.replace('"', "") or "no kernel"
            raise CaseUnsupported(reason if first.op == self.op.name else f"{first.op}: {reason}")
        self.plans.append(plan)
        return plan

    def damage(self) -> tuple[list[HostArray], Failure | None]:
        """The outputs' values, and a failure if a byte outside them has changed."""
        names = [spec.name for spec in self.op.inputs][: len(self.inputs)] + list(self.op.outputs)
        seen = {m: m.inspect(writable=m in self.outputs) for m in self.memories}
        values = [seen[output][0] for output in self.outputs]
        for name, memory in list(zip(names, (*self.inputs, *self.outputs), strict=True))[::-1]:
            if memory and seen[memory][1]:
                return values, Failure(f"it {seen[memory][1]} {name}")
        return values, None

    def judge(self, profile: NumericProfile) -> Failure | None:
        values, failure = self.damage()
        if failure:
            return failure
        signature, inputs = self.op.lower(self.operands, self.keywords)
        outputs = [x.reshape(out.shape) for x, out in zip(values, signature.outputs, strict=True)]
        repeats = max((compare.repeats_in(x.layout) for x in self.memories), default=1)
        if self.params.variant.values == "whole" and repeats == 1 and all(map(_is_whole, inputs)):
            repeats = 0  # no order of summing rounds, so the bound does not grow with the terms
        profile = profile._replace(repeats=repeats)
        mismatch = compare.check(self.op, signature, inputs, outputs, profile)
        return mismatch and Failure(mismatch.summary, mismatch)
