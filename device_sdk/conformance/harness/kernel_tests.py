"""One launch of one op on guarded operands, and the check of its results."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from device_sdk import dtypes
from device_sdk._native import Layout
from device_sdk.compiler.planner import Builder
from device_sdk.compiler.steps import KernelCall, Plan, Route, Step
from device_sdk.conformance.harness import layouts
from device_sdk.conformance.harness.result import CaseUnsupported
from device_sdk.dtypes import DType, HostArray
from device_sdk.ops.definition import OpDef
from device_sdk.ops.sampling import Draw
from device_sdk.ops.values import IDENTICAL
from device_sdk.runtime.device import Device
from device_sdk.runtime.guard_bytes import POISONS, Guarded
from device_sdk.verify import compare
from device_sdk.verify.compare import Mismatch, NumericProfile

T = TypeVar("T")
_FAR = 2**32  # bytes in front of an operand, which no 32-bit offset spans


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


@dataclass(frozen=True)
class Failure:
    """What a test found wrong."""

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


class KernelTest:
    """Construction only draws and lays out, on the host."""

    def __init__(self, params: KernelParams, device: Device) -> None:
        self.params, self.device, self.op = params, device, params.op
        variant = params.variant
        draw = Draw(params.entropy, variant.sizes, variant.values, params.turn, params.choices)
        if params.redraw:
            draw.rng = np.random.default_rng([*params.entropy, 2, params.redraw])
        operands, self.keywords = self.op.sample(draw, params.dtype)
        self.choices = draw.choices
        self.picks = 1  # how many there are to try
        self.poison = POISONS[params.turn % 3 == 2]
        #: The operands as the host holds them: arrays, Python scalars and None.
        self.operands: list[Any] = [x if x is None else np.asarray(x) for x in operands]
        self._rng = np.random.default_rng([*params.entropy, 3])
        if variant.mode == "bad_index":
            self._corrupt_an_index()
        if variant.layout == "scalars":
            self._make_a_scalar()
        self._lay_out()

    def _pick(self, candidates: Sequence[T]) -> T:
        self.picks = len(candidates)
        return candidates[self.params.pick % self.picks]

    def _corrupt_an_index(self) -> None:
        extent = self.op.lower(self.operands, self.keywords)[0].indexed_extent
        indices = next(x for s, x in zip(self.op.inputs, self.operands, strict=True) if s.indexes)
        # The last two look valid to a kernel that narrows an index, or wraps it more than once.
        is_wide = indices.dtype == dtypes.int64 and not self.device.info.narrows_int64
        far = 2**32 if is_wide else np.iinfo(np.int32).min
        bad = (extent, -extent - 1, extent, far, 2 * extent, -2 * extent)[self.params.turn % 6]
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
        op, layout = self.op, self.params.variant.layout
        described = [
            Layout(x.dtype, x.shape) if isinstance(x, np.ndarray) else x if x is None else type(x)
            for x in self.operands
        ]
        signature = op.signature(described, self.keywords)
        shapes = [x.shape for x in signature.outputs]
        if signature.result_shape is not None:
            shapes[0] = signature.result_shape
        kinds = layouts.choose_kinds(layout, len(self.operands) + len(shapes), self._rng)

        def lay_out(shape: dtypes.Shape, dtype: DType, kind: str, repeats: bool) -> Guarded:
            kind = "offset" if kind == "broadcast" and not repeats else kind
            alignment = self.device._alignment_cap
            return layouts.lay_out(shape, dtype, kind, alignment, self.poison, self._rng)

        self.inputs: list[Guarded | None] = []
        for i, (x, kind) in enumerate(zip(self.operands, kinds, strict=False)):
            guarded = None
            if isinstance(x, np.ndarray):
                # Repeating a scatter's indices would make duplicates, and a product overflow.
                repeats = not (op.name == "scatter" and op.inputs[i].indexes) and op.name != "prod"
                guarded = lay_out(x.shape, x.dtype, kind, repeats)
                self.operands[i] = layouts.store(guarded, x)
            self.inputs.append(guarded)
        self.outputs = [
            lay_out(shape, out.dtype, kind, False)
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
            memory.upload(self.device, _FAR if self.params.variant.layout == "far" else 0)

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
        profile = profile._replace(repeats=repeats)
        mismatch = compare.check(self.op, signature, inputs, outputs, profile)
        return mismatch and Failure(mismatch.summary, mismatch)
