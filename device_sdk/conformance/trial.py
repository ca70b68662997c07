"""One launch of one op on guarded operands, and its verdict."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from device_sdk import dtypes
from device_sdk._native import Layout
from device_sdk.compiler.planner import Builder
from device_sdk.compiler.steps import KernelCall, Plan, Route, Step
from device_sdk.conformance import compare, placement
from device_sdk.conformance.cases import Variant
from device_sdk.conformance.compare import Mismatch, Profile
from device_sdk.conformance.result import CaseUnsupported
from device_sdk.dtypes import DType, HostArray
from device_sdk.ops.definition import OpDef
from device_sdk.ops.sampling import Draw
from device_sdk.ops.values import IDENTICAL
from device_sdk.runtime.device import Device
from device_sdk.runtime.guard_bytes import POISONS, Guarded

T = TypeVar("T")
_FAR = 2**32  # bytes in front of an operand, which no 32-bit offset spans


@dataclass(frozen=True)
class Recipe:
    """All that determines a trial."""

    op: OpDef
    dtype: DType
    variant: Variant
    entropy: tuple[int, ...]
    turn: int = 0
    choices: Sequence[int] | None = None  # to replay, in place of drawing
    reroll: int = 0  # other values, in the same shapes and layouts
    pick: int = 0  # which operand is the scalar, or is written in place


@dataclass(frozen=True)
class Verdict:
    """What a trial found wrong."""

    message: str
    mismatch: Mismatch | None = None


class _OnDevice(Builder):
    """Gives up at the first op that the host would have to compute, since most cases end so."""

    def __init__(self, device: Device, arguments: Sequence[Any], op: OpDef) -> None:
        super().__init__(device, arguments)
        self._tested, self._declined = op, ""

    def _by_plugin(self, call: KernelCall) -> tuple[Route | None, list[str], list[Step]]:
        answer = super()._by_plugin(call)
        if call.op is self._tested:
            self._declined = "; ".join(dict.fromkeys(answer[1]))
        return answer

    def _on_host(self, call: KernelCall, reason: str, **keywords: Any) -> Route:
        if call.op.name == "copy":  # another kernel may do without it
            return super()._on_host(call, reason, **keywords)
        if call.op is not self._tested:
            reason = f"its decomposition needs {call.op.name}" + f": {reason}" * bool(reason)
        raise CaseUnsupported((self._declined or reason).replace('"', "") or "no kernel")


class Trial:
    """Construction only draws and lays out, on the host."""

    def __init__(self, recipe: Recipe, device: Device) -> None:
        self.recipe, self.device, self.op = recipe, device, recipe.op
        variant = recipe.variant
        draw = Draw(recipe.entropy, variant.sizes, variant.values, recipe.turn, recipe.choices)
        if recipe.reroll:
            draw.rng = np.random.default_rng([*recipe.entropy, 2, recipe.reroll])
        operands, self.keywords = self.op.sample(draw, recipe.dtype)
        self.choices = draw.choices
        self.picks = 1  # how many there are to try
        self.poison = POISONS[recipe.turn % 3 == 2]
        #: The operands as the host holds them: arrays, Python scalars and None.
        self.operands: list[Any] = [x if x is None else np.asarray(x) for x in operands]
        self._rng = np.random.default_rng([*recipe.entropy, 3])
        if variant.twist == "bad_index":
            self._spoil_an_index()
        if variant.layout == "scalars":
            self._make_a_scalar()
        self._lay_out()

    def _pick(self, candidates: Sequence[T]) -> T:
        self.picks = len(candidates)
        return candidates[self.recipe.pick % self.picks]

    def _spoil_an_index(self) -> None:
        extent = self.op.lower(self.operands, self.keywords)[0].indexed_extent
        indices = next(x for s, x in zip(self.op.inputs, self.operands, strict=True) if s.indexes)
        # The last two look valid to a kernel that narrows an index, or wraps it more than once.
        far = 2**32 if indices.dtype == dtypes.int64 else np.iinfo(np.int32).min
        bad = (extent, -extent - 1, extent, far, 2 * extent, -2 * extent)[self.recipe.turn % 6]
        indices.flat[self._rng.choice((indices.size - 1, self._rng.integers(indices.size)))] = bad

    def _make_a_scalar(self) -> None:
        able = [i for i, spec in enumerate(self.op.inputs) if spec.scalar and self.operands[i].size]
        if able:
            position = self._pick(able)
            array = self.operands[position]
            self.operands[position] = dtypes.widen(array).flat[0].item()
            if len(self.operands) == 1:  # a fill
                self.keywords = {"shape": array.shape, "dtype": array.dtype}

    def _lay_out(self) -> None:
        op, layout = self.op, self.recipe.variant.layout
        described = [
            Layout(x.dtype, x.shape) if isinstance(x, np.ndarray) else x if x is None else type(x)
            for x in self.operands
        ]
        signature = op.signature(described, self.keywords)
        shapes = [x.shape for x in signature.outputs]
        if signature.result_shape is not None:
            shapes[0] = signature.result_shape
        kinds = placement.choose_kinds(layout, len(self.operands) + len(shapes), self._rng)

        def place(shape: dtypes.Shape, dtype: DType, kind: str, repeats: bool) -> Guarded:
            kind = "offset" if kind == "broadcast" and not repeats else kind
            alignment = self.device._alignment_cap
            return placement.place(shape, dtype, kind, alignment, self.poison, self._rng)

        self.inputs: list[Guarded | None] = []
        for i, (x, kind) in enumerate(zip(self.operands, kinds, strict=False)):
            guarded = None
            if isinstance(x, np.ndarray):
                # Repeating a scatter's indices would make duplicates, and a product overflow.
                repeats = not (op.name == "scatter" and op.inputs[i].indexes) and op.name != "prod"
                guarded = place(x.shape, x.dtype, kind, repeats)
                self.operands[i] = placement.store(guarded, x)
            self.inputs.append(guarded)
        self.outputs = [
            place(shape, out.dtype, kind, False)
            for shape, out, kind in zip(shapes, signature.outputs, kinds[::-1], strict=False)
        ]
        if layout == "aliased":
            twins = [
                x
                for x, spec in zip(self.inputs, op.inputs, strict=False)
                if x and spec.in_place and x.layout == self.outputs[0].layout
            ]
            if twins:
                self.outputs[0] = self._pick(twins)
        self.memories = list(dict.fromkeys(x for x in (*self.inputs, *self.outputs) if x))

    def upload(self) -> None:
        for memory in self.memories:
            memory.upload(self.device, _FAR if self.recipe.variant.layout == "far" else 0)

    def arguments(self) -> list[Any]:
        given = [g.array if g else x for g, x in zip(self.inputs, self.operands, strict=True)]
        return given + [output.array for output in self.outputs]

    def plan(self) -> Plan:
        """Raises CaseUnsupported if the host would have to compute."""
        builder, count = _OnDevice(self.device, self.arguments(), self.op), len(self.operands)
        if self.outputs[0] in self.inputs:
            builder.overlaps[count, self.inputs.index(self.outputs[0])] = IDENTICAL
        builder.emit(self.op, builder.arguments[:count], self.keywords, builder.arguments[count:])
        plan = builder.finish()
        for first in plan.fallbacks:
            reason = first.reason.replace('"', "") or "no kernel"
            raise CaseUnsupported(reason if first.op == self.op.name else f"{first.op}: {reason}")
        return plan

    def damage(self) -> tuple[list[HostArray], Verdict | None]:
        """The outputs' values, and a verdict if a byte outside them has changed."""
        names = [spec.name for spec in self.op.inputs][: len(self.inputs)] + list(self.op.outputs)
        seen = {m: m.inspect(writable=m in self.outputs) for m in self.memories}
        values = [seen[output][0] for output in self.outputs]
        for name, memory in list(zip(names, (*self.inputs, *self.outputs), strict=True))[::-1]:
            if memory and seen[memory][1]:
                return values, Verdict(f"it {seen[memory][1]} {name}")
        return values, None

    def judge(self, profile: Profile) -> Verdict | None:
        values, verdict = self.damage()
        if verdict:
            return verdict
        signature, inputs = self.op.lower(self.operands, self.keywords)
        outputs = [x.reshape(out.shape) for x, out in zip(values, signature.outputs, strict=True)]
        repeats = max((compare.repeats_in(x.layout) for x in self.memories), default=1)
        profile = profile._replace(repeats=repeats)
        mismatch = compare.check(self.op, signature, inputs, outputs, profile)
        return mismatch and Verdict(mismatch.summary, mismatch)
