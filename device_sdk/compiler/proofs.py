"""Proves, from the ranges of a launch's inputs, that it meets nothing that its device gets wrong.

A node is *at risk* if a declaration of the device concerns it. It is safe if its 64-bit integers
fit 32 bits, and if it sees no NaN or infinity that it may lose.
"""

import math
from collections import ChainMap
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

from device_sdk import dtypes
from device_sdk.compiler import ranges, restoring
from device_sdk.compiler.ranges import Range, magnitude
from device_sdk.compiler.steps import KernelCall, Step
from device_sdk.ops.deviations import HIGHEST, LOWEST, Deviations, is_long
from device_sdk.ops.values import Value
from device_sdk.symbolic.integers import key

#: What a measured tensor of floats is expected to stay within. It leaves 96 bits for growth.
USUAL = (-(2.0**32), 2.0**32)


def view_of(x: Value) -> Hashable:
    """What is equal for the same elements, and pins no symbol."""
    return x.slot, x.cell, key(x.offset), x.layout


class _Node(NamedTuple):
    position: int
    call: KernelCall
    reads: tuple[int | None, ...]
    results: range
    narrows: bool
    loses: tuple[bool, bool]  # NaN, and infinity

    @property
    def is_at_risk(self) -> bool:
        return self.narrows or any(self.loses)


class Proof:
    """The nodes of one launch, whose values are numbered in the order of their appearance."""

    def __init__(self, steps: Sequence[Step], deviations: Deviations) -> None:
        self.values: list[Value] = []
        self.inputs: dict[Hashable, int] = {}  # by `view_of`
        self.made: dict[int, int] = {}  # by slot
        self.nodes: list[_Node] = []
        self._formulas: dict[int, ranges.Formula] = {}  # made while planning, as they leave guards
        for position, step in enumerate(steps):
            call, reads = step.call, tuple(x and self._read(x) for x in step.inputs)
            results = range(len(self.values), len(self.values) + len(step.outputs))
            self.values += step.outputs
            self.made.update((x.slot, n) for x, n in zip(step.outputs, results, strict=True))
            narrows = deviations.narrows(x.dtype for x in step.values if x)
            loses = (False, False) if step.restored else restoring.losses(deviations, call)
            self.nodes.append(_Node(position, call, reads, results, narrows, loses))

    def number_of(self, x: Value) -> int:
        """Of a node's output or of an input, in a launch that overwrites none."""
        return self.made[x.slot] if x.slot in self.made else self.inputs[view_of(x)]

    def _read(self, x: Value) -> int:
        if x.slot in self.made:
            return self.made[x.slot]
        if view_of(x) not in self.inputs:
            self.inputs[view_of(x)] = len(self.values)
            self.values.append(x)
        return self.inputs[view_of(x)]

    def support(
        self, measured: Collection[int] = (), wanted: Collection[int] = ()
    ) -> tuple[list[_Node], set[int]]:
        """The nodes and the values on which the nodes at risk, and the `wanted` values, depend."""
        nodes, needed = [], set(wanted)
        for node in reversed(self.nodes):
            op, _, inputs, outputs = node.call
            derived = any(n in needed and n not in measured for n in node.results)
            derived |= node.narrows and any(is_long(x.dtype) for x in outputs)
            if derived or node.is_at_risk:
                nodes.append(node)
                for i, (x, number) in enumerate(zip(inputs, node.reads, strict=True)):
                    if x and number is not None:
                        flows = ranges.depends_on(op, i, outputs[0].dtype)
                        tested = is_long(x.dtype) if x.dtype in dtypes.BITS else any(node.loses)
                        if (flows and (derived or any(node.loses))) or (tested and node.is_at_risk):
                            needed.add(number)
        return nodes[::-1], needed

    def _evaluate(self, node: _Node, known: Mapping[int, Range]) -> tuple[list[Range], bool]:
        """The ranges of its results, and whether it is safe."""
        op, signature, inputs, outputs = node.call

        def range_of(x: Value, number: int) -> Range:
            as_made = number in known and self.values[number].dtype == x.dtype
            return known[number] if as_made else ranges.of_dtype(x.dtype)

        given = [x and range_of(x, n or 0) for x, n in zip(inputs, node.reads, strict=True)]
        if node.position not in self._formulas:
            self._formulas[node.position] = ranges.formula_of(op, signature)
        results = self._formulas[node.position](given)
        pairs = [(x, r) for x, r in zip((*inputs, *outputs), (*given, *results), strict=True) if x]
        safe = not node.narrows or (
            op.name != "random_bits"  # its counter advances
            and all(r and LOWEST <= r[0] <= r[1] <= HIGHEST for x, r in pairs if is_long(x.dtype))
        )
        floats = [r for x, r in pairs if x.dtype in dtypes.INEXACT]
        if any(node.loses):
            safe &= None not in floats
        if node.loses[1]:
            safe &= all(map(_is_finite, floats))
        return results, safe

    def unsafe(self, nodes: Sequence[_Node], known: dict[int, Range]) -> list[int]:
        """The positions of the nodes that are not proven safe. `known` gets what is derived."""
        found = []
        for node in nodes:
            results, safe = self._evaluate(node, known)
            found += [node.position] * (not safe)
            for number, x in zip(node.results, results, strict=True):
                known.setdefault(number, x)
        return found

    def plan(self, expected: Mapping[int, Range], *, measures: bool) -> tuple[list[int], list[int]]:
        """Which floats to measure, and the positions of the nodes that stay unproven even so.

        A tensor is measured where its range has been lost, or has grown near to overflow.
        """
        known, measured, unproven = dict(expected), set[int](), []
        for node in self.support()[0]:
            results, safe = self._evaluate(node, known)
            if measures and not (safe and all(map(_is_finite, results))):
                loose = {
                    n: USUAL
                    for n, spec in zip(node.reads, node.call.op.inputs, strict=True)
                    if spec.name != "mask"  # whose sum would often be infinite
                    if n is not None and n not in expected and self._is_loose(n, known)
                }
                better, is_safe = self._evaluate(node, ChainMap[int, Range]({**loose}, known))
                if is_safe and (not safe or _rank(better) > _rank(results)):
                    results, safe = better, True
                    known.update(loose)
                    measured.update(loose)
            if not safe:
                unproven.append(node.position)
                if node.narrows:  # it will run by itself, and its results be measured on the host
                    results = [
                        (0, 1) if is_long(x.dtype) else r
                        for x, r in zip(node.call.outputs, results, strict=True)
                    ]
            known.update(zip(node.results, results, strict=True))
        return sorted(measured & self.support(measured)[1]), unproven

    def _is_loose(self, number: int, known: Mapping[int, Range]) -> bool:
        x, dtype = known.get(number), self.values[number].dtype
        roomy = dtype in (dtypes.float32, dtypes.float64, dtypes.bfloat16)
        return roomy and (x is None or USUAL[1] < magnitude(x) < math.inf)


def _is_finite(x: Range) -> bool:
    return magnitude(x) < math.inf


def _rank(results: Sequence[Range]) -> int:
    return sum((x is not None) + _is_finite(x) for x in results)
