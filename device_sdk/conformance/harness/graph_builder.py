"""Seeded graphs, made from the ops that a compiler claims.

The host's own planner adapts operands and draws the partition, so a compiler is given only what it
would be given in use.
"""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from device_sdk import dtypes
from device_sdk._native import Layout
from device_sdk.compiler import partitioning
from device_sdk.compiler.selection import Selector
from device_sdk.compiler.steps import KernelCall, Keywords, Route, Step
from device_sdk.conformance.harness import layouts
from device_sdk.conformance.harness.context import Context
from device_sdk.conformance.harness.result import CaseUnsupported
from device_sdk.dtypes import DType, HostArray, Shape
from device_sdk.errors import DTypeError, InvalidArgumentError, OutOfRangeError
from device_sdk.ops import CATALOGUE
from device_sdk.ops.definition import OpDef
from device_sdk.ops.sampling import Draw
from device_sdk.ops.values import Scalar, Value
from device_sdk.runtime.tables import Compiler, Kernel
from device_sdk.verify.subgraph import Subgraph

_ARGUMENTS = 1 << 30  # slots, of which only those in use cost anything
# These are defined everywhere and do not overflow, so that a long graph still says something.
UNARY = ("negative", "tanh", "sigmoid", "gelu", "gelu_tanh", "erf", "sin", "cos", "abs", "relu")
BINARY = ("subtract", "add", "multiply", "maximum", "minimum")
ALONG_ROWS = ("softmax", "log_softmax", "layer_norm", "cumsum")
PRODUCTS = ("matmul", "linear")
REDUCTIONS = ("sum", "mean", "max", "min")


class Declined(Exception):
    """The compiler has no way to continue the graph as asked."""


class GraphBuilder(Selector):
    """A program whose every step the compiler claims, in one group."""

    def __init__(
        self, context: Context, entropy: Sequence[int], dtype: DType, shape: Shape
    ) -> None:
        super().__init__(context.device, _ARGUMENTS, compiler_first=True)
        if self.compiler is None:
            raise CaseUnsupported("the plugin has no graph compiler")
        self.limits, self.config = self.compiler, context.config
        self.rng, self.dtype, self.shape = np.random.default_rng(entropy), dtype, shape
        self._slots = iter(range(_ARGUMENTS))
        self._kept: set[int] = set()

    def _candidates(self, op: OpDef) -> list[Kernel | Compiler]:
        return [x for x in super()._candidates(op) if isinstance(x, Compiler)]

    def _select(self, call: KernelCall) -> tuple[Route, str]:
        """An op that is not claimed is left out, so there is no need to decompose it."""
        if any(x.layout.size for x in call.outputs) and (route := self._by_plugin(call)[0]):
            return route, ""
        return self._on_host(call, ""), ""

    def input(
        self, shape: Shape | None = None, kind: str = "dense", dtype: DType | None = None
    ) -> Value:
        """An argument, in one of `layouts`' kinds of layout."""
        shape, dtype = self.shape if shape is None else shape, dtype or self.dtype
        if kind == "dense":
            return Value(Layout(dtype, shape), next(self._slots))
        guarded = layouts.lay_out(shape, dtype, kind, self.device._alignment_cap, 0, self.rng)
        alignment = guarded.offset & -guarded.offset
        return Value(guarded.layout, next(self._slots), -1, 0, alignment)

    def constant(self, shape: Shape | None, kind: str) -> Value:
        value = self.input(shape, kind)
        value.constant = True
        return value

    def scalar(self) -> Scalar:
        return Scalar(float if self.dtype in dtypes.INEXACT else int, next(self._slots))

    def attempt(
        self, op: OpDef, operands: Sequence[Any], keywords: Keywords, outs: Sequence[Value] = ()
    ) -> list[Value]:
        """The results; or none, and then nothing is added."""
        start, results = len(self.steps), []
        with contextlib.suppress(DTypeError, InvalidArgumentError, OutOfRangeError):
            results = self.emit(op, operands, keywords, outs)
        sound = not self.config.expected_failures or not any(
            step.op and self.config.expects_failure(f"{step.op.name}/{x.dtype}/0")
            for step in self.steps[start:]
            for x in filter(None, step.values)
        )
        actions = [step.action for step in (*self.steps[:1], *self.steps[start:]) if step.outputs]
        together = all(x == actions[0] for x in actions)
        if results and self.route == "graph" and sound and together:
            self.steps[start:] = [step for step in self.steps[start:] if step.outputs]
            return results
        del self.steps[start:]
        return []

    def one_of(
        self, names: Iterable[str], *operands: Any, out: Value | None = None, **keywords: Any
    ) -> Value:
        """Applies one of the ops, if possible one that the graph does not have yet."""
        used = [step.name for step in self.steps]
        for name in sorted(self.rng.permutation(list(names)).tolist(), key=used.count):
            if results := self.attempt(CATALOGUE[name], operands, keywords, [out] if out else []):
                return results[0]
        raise Declined

    def unary(self, x: Value) -> Value:
        try:
            return self.one_of(UNARY, x)
        except Declined:
            return self.binary(x, self.input(x.shape))

    def binary(self, a: Value | Scalar, b: Value | Scalar, out: Value | None = None) -> Value:
        # The last two would hide an operand wherever the other one wins.
        try:
            return self.one_of(BINARY[:3], a, b, out=out)
        except Declined:
            return self.one_of(BINARY, a, b, out=out)

    def maybe(self, grow: Callable[..., Value], *arguments: Any) -> Value | None:
        """What `grow` makes, or None with nothing added."""
        start = len(self.steps)
        try:
            return grow(*arguments)
        except Declined:
            del self.steps[start:]
            return None

    def keep(self, *values: Value | None) -> None:
        """Makes them outputs."""
        self._kept |= {x.slot for x in values if x}

    def partitions(self) -> list[Step]:
        """As many as the compiler's limits make of the program."""
        aliases = partitioning.Aliases({}, self.is_whole)
        written = (x.slot for step in self.steps for x in step.outputs)
        kept = self._kept.union(slot for slot in written if slot < _ARGUMENTS)
        return [
            x.as_step()
            for x in partitioning.find_partitions(self.steps, self.limits, aliases, kept)
            if isinstance(x, partitioning.Partition) and x.outputs
        ]

    def graph(self) -> Subgraph:
        """The largest partition, with its outputs in any order."""
        if not (steps := self.partitions()):
            raise Declined
        step = max(steps, key=lambda x: len(x.nodes))
        outputs = [step.outputs[i] for i in self.rng.permutation(len(step.outputs))]
        return Subgraph.of_step(step._replace(outputs=outputs))


def inputs_for(graph: Subgraph, entropy: Sequence[int], values: str = "plain") -> list[HostArray]:
    """Values for each input. A broadcast one repeats, and a scalar is never special."""
    draw, plain = Draw(entropy, "small", values), Draw([*entropy, 1], "small", "plain")
    arrays = []
    for x in graph.inputs:
        layout: Layout = x.layout
        stored = tuple(
            n if s else min(n, 1) for n, s in zip(layout.shape, layout.strides, strict=True)
        )
        array = (plain if x.scalar else draw).array(stored, layout.dtype, tame=True)
        arrays.append(np.broadcast_to(array, layout.shape))
    return arrays
