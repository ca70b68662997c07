"""The graph compiler. Its binary is JSON: one step for each node, over the graph's values.

A graph is compiled once for all shapes. `link` then fills in its extents, and plans its memory.
"""

import functools
import json
from collections.abc import Callable

import numpy as np
from device_sdk.plugin import (
    Call,
    Compilation,
    Compiler,
    Executable,
    Graph,
    Launch,
    SymbolicExecutable,
)

from .driver import View
from .ops import ACCEPTS, OPS, check
from .runtime import CardDevice

Evaluate = Callable[[int], int]


def place_values(graph: Graph, evaluate: Evaluate) -> tuple[dict[int, tuple[int, int]], int]:
    """The slot and the offset of each value, and the size of the scratch memory.

    The slots are the graph's inputs, its outputs, and then the scratch memory.
    """
    bound = [*range(len(graph.inputs)), *graph.results]
    places = {value: (slot, 0) for slot, value in enumerate(bound)}
    end = 0
    for value, x in enumerate(graph.values):
        if value not in places:
            axes = zip(map(evaluate, x.shape), map(evaluate, x.strides), strict=True)
            reach = np.array([(n - 1) * step * x.dtype.itemsize for n, step in axes], np.int64)
            places[value] = len(bound), end - int(reach[reach < 0].sum())
            end += (int(abs(reach).sum()) + x.dtype.itemsize + 15) // 16 * 16
    return places, end


def link(device: CardDevice, graph: Graph, steps: list, evaluate: Evaluate) -> Executable:
    """`evaluate` gives any extent, stride or offset of the graph as a number."""
    places, scratch_size = place_values(graph, evaluate)
    program = []
    for node, (op, values) in zip(graph.nodes, steps, strict=True):
        tensors, shifts = (*node.call.inputs, *node.call.outputs), (*node.offsets, 0)
        operands = []
        for x, value, shift in zip(tensors, values, shifts, strict=True):
            slot, offset = places[value]
            layout = x.dtype, [*map(evaluate, x.shape)], [*map(evaluate, x.strides)]
            operands.append((slot, offset + evaluate(shift), *layout))
        program.append((functools.partial(OPS[op], **node.call.attributes), operands))

    def launch(given: Launch[int]) -> None:
        slots = (*given.inputs, *given.outputs, given.workspace)

        def view(slot: int, offset: int, dtype: np.dtype, shape: list, strides: list) -> View:
            memory, start, scalar = slots[slot]
            return View(memory, start + offset, scalar, dtype, shape, strides)

        for function, operands in program:
            *inputs, out = (view(*operand) for operand in operands)
            device.card.run(function, inputs, out)

    return Executable(launch, workspace_size=scratch_size)


class CardCompiler(Compiler):
    accepts = ACCEPTS
    symbolic = True

    def claim(self, device: CardDevice, call: Call) -> int:
        check(call)
        return 0  # one group: any claimed nodes may share a graph

    def compile(
        self, device: CardDevice, graph: Graph, compilation: Compilation
    ) -> Executable | SymbolicExecutable:
        steps = []
        for node in graph.nodes:
            steps.append((node.call.op, (*node.inputs, *node.outputs)))
            compilation.progress(len(steps) / len(graph.nodes))  # raises if the user cancels
        binary = json.dumps(steps).encode()
        compilation.store(binary)
        return self.load(device, graph, binary)

    def load(
        self, device: CardDevice, graph: Graph, binary: bytes
    ) -> Executable | SymbolicExecutable:
        specialize = functools.partial(link, device, graph, json.loads(binary))
        return SymbolicExecutable(specialize) if graph.symbols else specialize(int)
