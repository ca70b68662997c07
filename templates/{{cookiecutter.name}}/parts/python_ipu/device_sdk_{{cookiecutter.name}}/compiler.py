"""The graph compiler. Its binary is JSON: one step for each node, over numbered slots.

The slots are the graph's inputs, its outputs, and then the scratch memory.
"""

import functools
import json

import numpy as np
from device_sdk.plugin import Call, Compilation, Compiler, Executable, Graph, Launch

from .driver import View
from .ops import ACCEPTS, OPS, check
from .runtime import CardDevice


def place_values(graph: Graph) -> tuple[dict[int, tuple[int, int]], int]:
    """The slot and the offset of each value, and the size of the scratch memory."""
    bound = [*range(len(graph.inputs)), *graph.results]
    places = {value: (slot, 0) for slot, value in enumerate(bound)}
    end = 0
    for value, x in enumerate(graph.values):
        if value not in places:
            steps = np.array(x.strides, np.int64) * x.dtype.itemsize
            reach = (np.array(x.shape, np.int64) - 1) * steps
            places[value] = len(bound), end - int(reach[reach < 0].sum())
            end += (int(abs(reach).sum()) + x.dtype.itemsize + 15) // 16 * 16
    return places, end


class CardCompiler(Compiler):
    accepts = ACCEPTS

    def claim(self, device: CardDevice, call: Call) -> int:
        check(call)
        return 0  # one group: any claimed nodes may share a graph

    def compile(self, device: CardDevice, graph: Graph, compilation: Compilation) -> Executable:
        places, scratch_size = place_values(graph)
        steps = []
        for node in graph.nodes:
            operands = []
            tensors = (*node.call.inputs, *node.call.outputs)
            values, shifts = (*node.inputs, *node.outputs), (*node.offsets, 0)
            for x, value, shift in zip(tensors, values, shifts, strict=True):
                slot, offset = places[value]
                operands.append((slot, offset + shift, x.dtype.name, x.shape, x.strides))
            steps.append((node.call.op, dict(node.call.attributes), operands))
            compilation.progress(len(steps) / len(graph.nodes))  # raises if the user cancels
        binary = json.dumps({"scratch_size": scratch_size, "steps": steps}).encode()
        compilation.store(binary)
        return self.load(device, graph, binary)

    def load(self, device: CardDevice, graph: Graph, binary: bytes) -> Executable:
        program = json.loads(binary)

        def launch(given: Launch[int]) -> None:
            slots = (*given.inputs, *given.outputs, given.workspace)

            def view(slot: int, offset: int, dtype: str, shape: list, strides: list) -> View:
                memory, start, scalar = slots[slot]
                return View(memory, start + offset, scalar, np.dtype(dtype), shape, strides)

            for op, attributes, operands in program["steps"]:
                *inputs, out = (view(*operand) for operand in operands)
                device.card.run(functools.partial(OPS[op], **attributes), inputs, out)

        return Executable(launch, workspace_size=program["scratch_size"])
