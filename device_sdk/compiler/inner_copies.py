"""Keeps copies from ending a partition, for a compiler that asks for it.

A graph's value has one maker, so a buffer that is written twice would end one. Here each such write
makes a new value instead: a `scatter` of the part into the old value, at positions that are a view
of an `iota`. The buffer itself is written only when a step outside the compiler needs it.
"""

import contextlib
from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from device_sdk import dtypes
from device_sdk._native import Layout
from device_sdk.compiler import kernels
from device_sdk.compiler.selection import Selector
from device_sdk.compiler.steps import Claim, Step
from device_sdk.ops import CATALOGUE
from device_sdk.ops.values import Scalar, Value
from device_sdk.symbolic.integers import same


class _Declined(Exception):
    """The compiler does not claim a step that the rewriting needs."""


@dataclass
class _Buffer:
    """A slot whose writes are put off."""

    whole: Value  # all of it, flat
    is_blank: bool  # whether nothing that its memory holds is still wanted
    writes: list[tuple[Value, Value]] = field(default_factory=list)  # each part, and its target
    image: Value | None = None  # its contents after the first `applied` writes
    applied: int = 0

    def is_all(self, x: Value) -> bool:
        return x.layout.contiguous and same(x.layout.size, self.whole.layout.size)


class _Rewriter:
    def __init__(self, selector: Selector, arguments: Sequence[object]) -> None:
        self.selector, self.arguments = selector, arguments
        self.steps: list[Step] = []
        self.buffers: dict[int, _Buffer] = {}
        self.current: Step  # the claimed step that is being rewritten

    def _whole(self, slot: int, dtype: dtypes.DType) -> Value | None:
        selector = self.selector
        if slot >= selector.argument_count:
            size = selector.temporaries[slot - selector.argument_count]
            return Value(Layout(dtype, (size // dtype.itemsize,)), slot)
        x = self.arguments[slot]
        shared = any(slot in pair for pair in selector.overlaps)
        if isinstance(x, Value) and x.layout.contiguous and x.dtype == dtype and not shared:
            return x.reshape((x.layout.size,))
        return None

    def find_buffers(self, steps: Sequence[Step]) -> None:
        """The slots that are not simply written once and then read."""
        uses: dict[int, list[tuple[Value, bool]]] = defaultdict(list)
        written = set()
        for step in steps:
            for x in filter(None, step.inputs):
                uses[x.slot].append((x, False))
            for x in step.outputs:
                uses[x.slot].append((x, True))
                written |= {x.slot} if isinstance(step.action, Claim) else set()
        for slot in written:
            (first, is_write), *later = uses[slot]
            once = sum(writes for _, writes in uses[slot]) == 1
            alike = all(x.shows(first) for x, _ in later)
            if once and (alike or (is_write and self.selector.is_whole(first))):
                continue
            whole = self._whole(slot, first.dtype)
            if whole and all(x.dtype == first.dtype for x, _ in later):
                self.buffers[slot] = _Buffer(whole, slot >= self.selector.argument_count)

    def _emit(self, name: str, *operands: Value | Scalar, **keywords: object) -> Value:
        """Adds a call that the compiler must claim, in the group of the current step."""
        selector, out = self.selector, keywords.pop("out", None)
        outs = [out] if isinstance(out, Value) else []
        with selector.aside(self.current.origin, self.current.selection) as steps:
            result = selector.emit(CATALOGUE[name], operands, keywords, outs)[0]
        made = [step for step in steps if step.outputs]  # the others check indices, which are ours
        if any(step.action != self.current.action for step in made):
            raise _Declined
        self.steps += made
        return result

    def _image(self, buffer: _Buffer) -> Value:
        size, dtype = buffer.whole.layout.size, buffer.whole.dtype
        for part, target in buffer.writes[buffer.applied :]:
            flat = (part.layout.size,)
            if buffer.is_all(target):
                buffer.image = part.reshape(flat)
                continue
            if buffer.image is None and buffer.is_blank:
                zero = Scalar(bool, -1, False)
                buffer.image = self._emit("copy", zero, shape=(size,), dtype=dtype)
            kind = dtypes.int32 if size < 2**31 else dtypes.int64
            layout = Layout(kind, target.shape, target.layout.strides)
            start = target.offset // dtype.itemsize * kind.itemsize
            positions = self._emit("iota", length=size, dtype=kind).viewed(layout, start)
            operands = (self._emit("copy", positions).reshape(flat), part.reshape(flat))
            buffer.image = self._emit("scatter", buffer.image or buffer.whole, *operands, axis=0)
        buffer.applied = len(buffer.writes)
        assert buffer.image is not None
        return buffer.image

    def _read(self, x: Value | None) -> Value | None:
        buffer = self.buffers.get(x.slot) if x else None
        if not (x and buffer and buffer.writes):
            return x
        part, target = buffer.writes[-1]
        if target.shows(x):
            return part
        return self._image(buffer).viewed(x.layout, x.offset)

    def _flush(self, buffer: _Buffer) -> None:
        if buffer.writes and buffer.is_blank:
            self._emit("copy", self._image(buffer), out=buffer.whole)
        else:
            # Only the parts, so that a step of a long cache stays cheap. The graph may read the
            # buffer, and then cannot write to it: a kernel is quicker than a second graph.
            wholes = [i for i, (_, target) in enumerate(buffer.writes) if buffer.is_all(target)]
            for part, target in buffer.writes[max(wholes, default=0) :]:
                start = len(self.steps)
                self._emit("copy", part, out=target)
                by_kernel = self.selector.reselect(self.steps[-1])
                self.steps[start:] = by_kernel or self.steps[start:]
        buffer.writes, buffer.image, buffer.applied, buffer.is_blank = [], None, 0, False

    def _claimed(self, step: Step) -> None:
        self.current = step
        inputs, outputs = [self._read(x) for x in step.inputs], []
        for x in step.outputs:
            outputs.append(self.selector.temporary(x.layout) if x.slot in self.buffers else x)
            if x.slot in self.buffers:
                self.buffers[x.slot].writes.append((outputs[-1], x))
        self.steps.append(_with_operands(self.selector, step, inputs, outputs))

    def run(self, steps: Sequence[Step], kept: Container[int]) -> list[Step]:
        self.find_buffers(steps)
        for step in steps:
            if isinstance(step.action, Claim):
                self._claimed(step)
                continue
            for x in step.values:
                if x and x.slot in self.buffers:
                    self._flush(self.buffers[x.slot])
            self.steps.append(step)
        wanted = [buffer for slot, buffer in self.buffers.items() if slot in kept]
        for buffer in sorted(wanted, key=lambda buffer: not buffer.is_blank):
            self._flush(buffer)
        return self.steps

    def copy_views(self, steps: Sequence[Step]) -> list[Step]:
        """Has a copy read each view of a node's output."""
        made: dict[int, Value] = {}
        for step in steps:
            if isinstance(step.action, Claim):
                self.current = step
                if step.op is not CATALOGUE["copy"]:
                    inputs = [
                        self._emit("copy", x) if x and not made.get(x.slot, x).shows(x) else x
                        for x in step.inputs
                    ]
                    step = _with_operands(self.selector, step, inputs, step.outputs)
                made |= {x.slot: x for x in step.outputs}
            self.steps.append(step)
        return self.steps


def _with_operands(
    selector: Selector, step: Step, inputs: Sequence[Value | None], outputs: Sequence[Value]
) -> Step:
    changed = step._replace(inputs=inputs, outputs=outputs)
    is_as_claimed = all(a is b for a, b in zip(step.values, changed.values, strict=True))
    if not is_as_claimed and (kernels.claim(selector.device, changed.call),) != step.action:
        raise _Declined
    return changed


def rewrite(selector: Selector, arguments: Sequence[object], kept: Container[int]) -> list[Step]:
    """The selector's steps, rewritten as far as the compiler claims what that takes."""
    assert selector.compiler is not None
    steps = selector.steps
    with contextlib.suppress(_Declined):
        steps = _Rewriter(selector, arguments).run(steps, kept)
    if not selector.compiler.takes_views:
        with contextlib.suppress(_Declined):
            steps = _Rewriter(selector, arguments).copy_views(steps)
    return steps
