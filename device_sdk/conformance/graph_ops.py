"""Every op that a compiler claims, side by side in as few graphs as its groups and limits allow.

Each node reads only inputs, so it is judged as strictly as a kernel, on the same kinds of values.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from device_sdk import dtypes
from device_sdk import layout as views
from device_sdk._native import Layout
from device_sdk.conformance.context import Context
from device_sdk.conformance.result import CaseUnsupported
from device_sdk.conformance.sketch import Sketch
from device_sdk.conformance.subgraph import Subgraph
from device_sdk.dtypes import DType, HostArray
from device_sdk.ops import CATALOGUE
from device_sdk.ops.definition import OpDef
from device_sdk.ops.sampling import VALUES, Draw, Sample
from device_sdk.ops.values import Value

#: A graph, and the inputs of each of its launches.
Trials = tuple[Subgraph, list[list[HostArray]]]


def _samples(
    op: OpDef, dtype: DType, entropy: Sequence[int], sizes: str, turn: int
) -> list[Sample]:
    """One call with each kind of values; with plain ones where a kind changes the call."""

    def form(sample: Sample) -> Any:
        return [x if x is None else (x.dtype, x.shape) for x in sample.operands], sample.keywords

    plain, *others = (op.sample(Draw(entropy, sizes, values, turn), dtype) for values in VALUES)
    return [plain, *(other if form(other) == form(plain) else plain for other in others)]


class _Sheet:
    """The nodes of one group. They share those inputs that have the same values throughout."""

    def __init__(self, context: Context, dtype: DType) -> None:
        self.sketch = Sketch(context, [context.seed], dtype, ())
        self._inputs: dict[Any, Value] = {}
        self._arrays: dict[int, Sequence[HostArray]] = {}

    def _input(self, arrays: Sequence[HostArray]) -> Value:
        first = arrays[0]
        key = (first.dtype, first.shape, *(x.tobytes() for x in arrays))
        if key not in self._inputs:
            self._inputs[key] = self.sketch.input(first.shape, dtype=first.dtype)
            self._arrays[self._inputs[key].slot] = arrays
        return self._inputs[key]

    def add(self, op: OpDef, samples: Sequence[Sample]) -> bool:
        columns = zip(*(sample.operands for sample in samples), strict=True)
        operands = [None if x[0] is None else self._input([*map(np.asarray, x)]) for x in columns]
        start = len(self.sketch.steps)
        results = self.sketch.attempt(op, operands, samples[0].keywords)
        if len(self.sketch.steps) > start + 1:  # the host would adapt an operand first
            del self.sketch.steps[start:]
            return False
        self.sketch.keep(*results)
        return bool(results)

    def trials(self) -> Iterator[Trials]:
        def values(x: Value, turn: int) -> HostArray:
            dense = np.ascontiguousarray(self._arrays[x.slot][turn])
            layout: Layout = x.layout
            return views.host_view(dense, layout, x.offset)

        for step in self.sketch.partitions():
            inputs = [x for x in step.inputs if x]
            yield (
                Subgraph.of_step(step),
                [[values(x, n) for x in inputs] for n in range(len(VALUES))],
            )


def _calls(context: Context, dtype: DType) -> Iterator[tuple[OpDef, int]]:
    for op in (*CATALOGUE.values(), *context.custom_ops.values()):
        if dtype in op.dtypes and not op.side_effects:
            # The turn chooses a cast's target, and a layer's activation.
            turns = (
                len(dtypes.ALL) - 1
                if op.name == "cast"
                else 4
                if "activation" in op.attributes
                else 1
            )
            yield from ((op, turn) for turn in range(turns))


def every_op(context: Context, dtype: DType) -> Iterator[Trials]:
    sheets = [_Sheet(context, dtype)]
    for op, turn in _calls(context, dtype):
        for sizes in ("tile", "small"):
            # Ask with one sample, before the others are drawn.
            plain = op.sample(Draw([context.seed], sizes, "plain", turn), dtype)
            if _Sheet(context, dtype).add(op, [plain]):
                samples = _samples(op, dtype, [context.seed], sizes, turn)
                if not any(sheet.add(op, samples) for sheet in sheets):
                    sheets.append(_Sheet(context, dtype))
                    sheets[-1].add(op, samples)
                break
    for sheet in sheets:
        yield from sheet.trials()


def one_op(context: Context) -> Trials:
    """Any graph at all."""
    for dtype in (dtypes.float32, *dtypes.ALL):
        for trials in every_op(context, dtype):
            return trials
    raise CaseUnsupported("the compiler claims nothing")
