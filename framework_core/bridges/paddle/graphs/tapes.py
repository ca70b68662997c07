"""A run of recorded kernels. It becomes a graph, or else runs one kernel at a time."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from device_sdk.host import Error
from device_sdk.host.interception import located, location, tracing
from framework_core.bridges.paddle.calls import adopt
from framework_core.bridges.paddle.graphs.rewrites import normalize_layers
from framework_core.bridges.paddle.graphs.steps import Step
from framework_core.bridges.paddle.kernels.common import dense
from framework_core.core.formula import reshaped
from framework_core.core.per_call import per_call
from framework_core.core.tensor import Tensor, op
from framework_core.graph.compiled import Compiled
from framework_core.graph.ir import Graph
from framework_core.graph.tracing import Tracer

#: The steps, and then as int64: their operands, the finals, and the inputs' offsets.
Recording = tuple[tuple[Step, ...], bytes, bytes, bytes]


class Traced(NamedTuple):
    graph: Graph
    sources: list[int]  # the position of each of its inputs, among the tape's inputs and keys


class Tape:
    """Results are numbered from 0 in their order, and input i is the value ~i.

    A final is a value that Paddle still holds: an output, or what an input is to hold afterwards.
    """

    def __init__(self, recording: Recording) -> None:
        self.steps = recording[0]
        numbers, finals = (memoryview(x).cast("q").tolist() for x in recording[1:3])
        each = iter(numbers)
        self._operands = [list(itertools.islice(each, x.operand_count)) for x in self.steps]
        pairs = list(zip(finals[::2], finals[1::2], strict=True))
        self._outputs = [value for value, target in pairs if target < 0]
        self._stores = {target: value for value, target in pairs if target >= 0}
        #: The values that no later step needs, after each step.
        self._dropped: list[list[int]] = []
        needed, end = set(finals[::2]), sum(x.result_count for x in self.steps)
        for step, operands in zip(self.steps[::-1], self._operands[::-1], strict=True):
            used = {*operands, *range(end - step.result_count, end)}
            self._dropped.append(list(used - needed))
            needed |= used
            end -= step.result_count
        self._dropped.reverse()

    def _evaluate(
        self, inputs: Sequence[Tensor], keys: Sequence[Any], *, is_traced: bool
    ) -> tuple[list[Tensor], dict[int, Tensor]]:
        """The outputs, and what is to be stored. In a trace a value may stay a strided view."""
        values = {~i: x for i, x in enumerate(inputs)}
        numbers, remaining, line = itertools.count(), iter(keys), location()
        for step, operands, dropped in zip(self.steps, self._operands, self._dropped, strict=True):
            try:
                with located(f"{line} (paddle.{step.name})"):
                    key = next(remaining) if step.is_random else None
                    results = step.call([values[x] for x in operands], key)
                    assert results is not None
                    for x in results:
                        if x is not None:
                            values[next(numbers)] = x if is_traced else dense(x)
            except Error as error:
                error.add_note(f"in Paddle's {step.name}")
                raise
            for number in dropped:
                del values[number]
        stored = {
            target: x
            for target, number in self._stores.items()
            if not ((x := values[number])._layout.contiguous and _is_same(x, inputs[target]))
        }
        return [values[x] for x in self._outputs], stored

    def interpret(self, inputs: Sequence[Tensor], keys: Sequence[int]) -> tuple[int, ...]:
        """Gives the outputs' addresses. An output or a new content may be a view of an input."""
        outputs, stored = self._evaluate(inputs, keys, is_traced=False)
        addresses = tuple(map(adopt, outputs))
        _store(stored, inputs)
        return addresses

    def trace(self, inputs: Sequence[Tensor], frozen: Mapping[int, Tensor]) -> Traced:
        """With `frozen` copies, which become constants, in place of some inputs."""
        tracer, device = Tracer(), self.steps[0].device
        graph = tracer.on(device)
        fakes: list[Any] = [
            tracer.allocate(Tensor, device, x._layout, ~i) for i, x in enumerate(inputs)
        ]
        with tracing(tracer):
            keys = [per_call(int, int) for step in self.steps if step.is_random]
            given = [frozen.get(i, x) for i, x in enumerate(fakes)]
            outputs, stored = self._evaluate(given, keys, is_traced=True)
            graph.outputs = [tracer.read(dense(x)) for x in outputs]
            _store(stored, fakes)
        graph.location = ""
        for buffer in tracer.buffers.values():
            if buffer.is_written:
                graph.add("graph.store", buffer.input, buffer.value)
        normalize_layers(graph)
        return Traced(graph, [~x if x < 0 else len(inputs) + x for x in tracer.sources])


def _is_same(x: Tensor, target: Tensor) -> bool:
    """Whether a dense value is the target's own memory, as after `reshape_`."""
    return x._block == target._block and (x._offset, x.dtype) == (target._offset, target.dtype)


def _store(stored: Mapping[int, Tensor], inputs: Sequence[Tensor]) -> None:
    written = {inputs[target]._block for target in stored}
    apart = {target: op.copy(x) if x._block in written else x for target, x in stored.items()}
    for target, x in apart.items():
        op.copy(x, out=reshaped(inputs[target], x.shape))


class Executable:
    """A tape's graph for one set of frozen weights, which it keeps alive."""

    def __init__(self, traced: Traced, frozen: Mapping[int, Tensor]) -> None:
        self._compiled, self._sources = Compiled(traced.graph), traced.sources
        self.frozen = frozen
        self.stores = any(x.name == "graph.store" for x in traced.graph)

    def run(self, inputs: Sequence[Tensor], keys: Sequence[int]) -> tuple[int, ...]:
        given = (*inputs, *keys)
        outputs = self._compiled.run([given[i] for i in self._sources])
        return tuple([x._give_address() for x in outputs])
