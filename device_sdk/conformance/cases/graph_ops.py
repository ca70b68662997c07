"""Every op that a compiler claims, side by side in as few graphs as its groups and limits allow.

Each node reads only inputs, so it is judged as strictly as a kernel, on the same kinds of values.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from device_sdk import dtypes
from device_sdk import layout as views
from device_sdk._native import Layout
from device_sdk.conformance.harness.context import Context
from device_sdk.conformance.harness.graph_builder import GraphBuilder
from device_sdk.conformance.harness.graph_runs import Workload
from device_sdk.conformance.harness.graph_vocabulary import form_of
from device_sdk.conformance.harness.result import CaseUnsupported
from device_sdk.dtypes import DType, HostArray
from device_sdk.ops import CATALOGUE
from device_sdk.ops.definition import OpDef
from device_sdk.ops.sampling import VALUES, Draw, Sample
from device_sdk.ops.values import Value
from device_sdk.verify.subgraph import Subgraph


def _samples(
    op: OpDef, dtype: DType, entropy: Sequence[int], sizes: str, turn: int
) -> list[Sample]:
    """One call with each kind of values; with plain ones where a kind changes the call."""

    plain, *others = (op.sample(Draw(entropy, sizes, values, turn), dtype) for values in VALUES)
    return [plain, *(other if form_of(other) == form_of(plain) else plain for other in others)]


class _OpGroup:
    """The nodes of one group. They share those inputs that have the same values throughout."""

    def __init__(self, context: Context, dtype: DType) -> None:
        self.builder = GraphBuilder(context, [context.seed], dtype, ())
        self._inputs: dict[Any, Value] = {}
        self._arrays: dict[int, Sequence[HostArray]] = {}

    def _input(self, arrays: Sequence[HostArray]) -> Value:
        first = arrays[0]
        key = (first.dtype, first.shape, *(x.tobytes() for x in arrays))
        if key not in self._inputs:
            self._inputs[key] = self.builder.input(first.shape, dtype=first.dtype)
            self._arrays[self._inputs[key].slot] = arrays
        return self._inputs[key]

    def add(self, op: OpDef, samples: Sequence[Sample]) -> bool:
        columns = zip(*(sample.operands for sample in samples), strict=True)
        operands = [None if x[0] is None else self._input([*map(np.asarray, x)]) for x in columns]
        start = len(self.builder.steps)
        results = self.builder.attempt(op, operands, samples[0].keywords)
        if len(self.builder.steps) > start + 1:  # the host would adapt an operand first
            del self.builder.steps[start:]
            return False
        self.builder.keep(*results)
        return bool(results)

    def workloads(self) -> Iterator[Workload]:
        def values(x: Value, turn: int) -> HostArray:
            dense = np.ascontiguousarray(self._arrays[x.slot][turn])
            layout: Layout = x.layout
            return views.host_view(dense, layout, x.offset)

        for step in self.builder.partitions():
            inputs = [x for x in step.inputs if x]
            yield (
                Subgraph.of_step(step),
                [[values(x, n) for x in inputs] for n in range(len(VALUES))],
            )


def _calls(context: Context, dtype: DType) -> Iterator[tuple[OpDef, int]]:
    for op in (*CATALOGUE.values(), *context.custom_ops.values()):
        if dtype in op.dtypes and not op.side_effects:
            # The turn chooses a cast's target, and a layer's activation.
            layer_turns = 4 if "activation" in op.attributes else 1
            turns = len(dtypes.ALL) - 1 if op.name == "cast" else layer_turns
            yield from ((op, turn) for turn in range(turns))


def every_op(context: Context, dtype: DType) -> Iterator[Workload]:
    groups = [_OpGroup(context, dtype)]
    for op, turn in _calls(context, dtype):
        for sizes in ("tile", "small"):
            # Ask with one sample, before the others are drawn.
            plain = op.sample(Draw([context.seed], sizes, "plain", turn), dtype)
            if _OpGroup(context, dtype).add(op, [plain]):
                samples = _samples(op, dtype, [context.seed], sizes, turn)
                if not any(group.add(op, samples) for group in groups):
                    groups.append(_OpGroup(context, dtype))
                    groups[-1].add(op, samples)
                break
    for group in groups:
        yield from group.workloads()


def one_op(context: Context) -> Workload:
    """Any graph at all."""
    for dtype in (dtypes.float32, *dtypes.ALL):
        for workload in every_op(context, dtype):
            return workload
    raise CaseUnsupported("the compiler claims nothing")
