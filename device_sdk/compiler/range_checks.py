"""The steps that stand around a launch which is right only for some values.

The one before it measures integers and scalars on the host. The one after it reads what the launch
has measured of its own floats. Where the proof fails for those ranges, a slower way gives the
outputs. Both steps are called with the launch's inputs and outputs.
"""

import functools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from device_sdk._native import Array
from device_sdk.compiler import host_steps, ranges
from device_sdk.compiler.proofs import USUAL, Proof
from device_sdk.compiler.ranges import Range
from device_sdk.compiler.steps import Step
from device_sdk.ops import CATALOGUE
from device_sdk.ops.deviations import NARROWS_INT64, Deviations
from device_sdk.runtime import fallback, transfer
from device_sdk.symbolic.recipes import VALUES, Deferred

#: After this many launches in a row whose results had to be made again, it is no longer tried.
_PATIENCE = 3
#: The values of the program's symbols in one run.
Extents = tuple[int, ...]


def _rounded_outwards(x: Range) -> Range:
    """To the next 2^k - 1, or for floats 2^k, so that few different ranges occur."""

    def end(size: float) -> float:
        if isinstance(size, int):
            return (1 << max(size, 0).bit_length()) - 1
        return 0.0 if size <= 0 else size if size > 1e300 else math.ldexp(1, math.frexp(size)[1])

    return x and (-end(-x[0]), end(x[1]))


class RangeCheck:
    """`on_host` and `on_device` give, for each value that is measured, a position in `step.values`.

    `slow(extents, operands)` writes the outputs, or answers False to leave that to the launch.
    """

    def __init__(
        self,
        step: Step,
        proof: Proof,
        known: Mapping[int, Range],
        on_host: Mapping[int, int],
        on_device: Mapping[int, int],
        slow: Callable[[Extents, Sequence[Any]], bool],
    ) -> None:
        self._step, self._on_host, self._on_device, self._slow = step, on_host, on_device, slow
        self._misses = 0
        nodes = proof.support(on_device)[0]

        @functools.lru_cache(maxsize=64)
        def proves(*measured: Range) -> bool:
            numbers = (*on_host, *on_device)
            return not proof.unsafe(nodes, {**known, **dict(zip(numbers, measured, strict=True))})

        self._proves = proves

    def steps(self, *, is_symbolic: bool) -> list[Step]:
        """The launch, with its checks."""
        step = self._step
        checks = (self._before, self._after) if self._on_device else (self._before,)
        actions = [
            Deferred(functools.partial, x, VALUES) if is_symbolic else functools.partial(x, ())
            for x in checks
        ]
        first, *last = (Step(x, step.inputs, step.outputs, origin=step.origin) for x in actions)
        return [first, step, *last]

    def _holds(self, operands: Sequence[Any], sizes: Sequence[Range]) -> bool:
        measured = [
            ranges.of_values(_distinct(operands[i], self._step, i)) for i in self._on_host.values()
        ]
        measured += sizes
        return self._proves(*map(_rounded_outwards, measured)) or self._proves(*measured)

    def _before(self, extents: Extents, *operands: Any) -> int:
        """How many of the following steps the program is to skip."""
        if self._misses < _PATIENCE and self._holds(operands, [USUAL] * len(self._on_device)):
            return 0
        return self._slow(extents, operands) * (1 + bool(self._on_device))

    def _after(self, extents: Extents, *operands: Any) -> None:
        sums = [2 * float(transfer.read(operands[i]).flat[0]) for i in self._on_device.values()]
        if self._holds(operands, [(-x, x) if x < math.inf else None for x in sums]):
            self._misses = 0
        else:
            self._misses += 1
            self._slow(extents, operands)


def _distinct(operand: Array | bytes, step: Step, position: int) -> Any:
    """An operand's elements, without the repeats of broadcasting."""
    if isinstance(operand, bytes):
        scalar = step.inputs[position]
        assert scalar is not None
        return np.frombuffer(operand, scalar.dtype)
    values = transfer.read(operand)
    return values[(*(slice(None if stride else 1) for stride in values.strides), ...)]


def by_reference(launch: Step, operands: Sequence[Any]) -> bool:
    """Computes a launch's one node on the host, if the device may really get an element wrong."""
    (node,), device = launch.nodes, operands[-1].device
    op, signature, inputs, outputs = node.call
    deviations, count = Deviations.of(device.info), len(launch.inputs)
    given = {x.place(): array for x, array in zip(launch.inputs, operands, strict=False) if x}
    written = {x.slot: array for x, array in zip(launch.outputs, operands[count:], strict=True)}
    own = [x and given[x.place()] for x in inputs]
    for spec, x in zip(op.inputs, own, strict=False):
        if spec.indexes and x is not None:
            host_steps.CheckIndices(op, signature.indexed_extent)(x)
    values = [host_steps.fetch(x, view) for x, view in zip(own, signature.inputs, strict=False)]
    causes = [
        name
        for exact, out in zip(op.compute(values, node.attributes), outputs, strict=True)
        for name, mask in deviations.covered(op, node.attributes, values, exact, out.dtype).items()
        if mask.any()
    ]
    if not causes:
        return False
    reason = f"it declares `{causes[0]}`, and these values include one that it would lose"
    if causes[0] == NARROWS_INT64:
        reason = "it computes int64 in 32 bits, and these values need more"
    record = fallback.Fallback(op.name, op.describe(signature.inputs), reason)
    # A compiled node's output may go unread.
    own += [
        written[x.slot] if x.slot in written else Array._allocate(device, x.layout) for x in outputs
    ]
    start = time.perf_counter()
    before = device._fallbacks[op.name]
    kind = host_steps.ByteCopy if op is CATALOGUE["copy"] else host_steps.Reference
    kind(op, signature, record)(*own)
    for listener in tuple(fallback.listeners) if device._fallbacks[op.name] > before else ():
        listener(device, record, time.perf_counter() - start)
    return True
