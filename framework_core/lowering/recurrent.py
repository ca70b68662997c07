"""RNN, GRU and LSTM: one layer in one direction, over inputs of [time, batch, features]."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from framework_core.array_api.manipulation import stack
from framework_core.core.tensor import Tensor, op

#: The most steps to trace, since a graph's compilation takes time for each.
MAX_UNROLLED = 32

State = list[Tensor]
Activation = Callable[[Tensor], Tensor]


def parts(x: Tensor, count: int) -> list[Tensor]:
    width = x.shape[-1] // count
    return [x[..., i * width : (i + 1) * width] for i in range(count)]


class Cell(NamedTuple):
    """The recurrent part. Each kind's step takes the projected input and the state.

    `order` says where each gate lies in the weight: reset and update for a GRU, and input, forget,
    cell and output for an LSTM.
    """

    weight: Tensor  # [hidden, gates * hidden]
    bias: Tensor | None
    activations: Sequence[Activation] = (op.sigmoid, op.tanh, op.tanh)
    order: Sequence[int] = (0, 1, 2, 3)
    linear: Callable[[Tensor, Tensor, Tensor | None], Tensor] = op.linear
    limit: float | None = None  # to which each gate's sum is clipped
    resets_late: bool = True  # a GRU's reset gate follows the product
    peepholes: Sequence[Tensor] | None = None  # of the input, forget and output gates
    is_coupled: bool = False  # an LSTM forgets as much as it lets in

    def _gate(self, which: int, x: Tensor) -> Tensor:
        limit = self.limit
        return self.activations[which](x if limit is None else op.clip(x, -limit, limit))

    def recur(self, h: Tensor, part: slice | None = None) -> Tensor:
        if part is None:
            return self.linear(h, self.weight, self.bias)
        return self.linear(h, self.weight[:, part], None if self.bias is None else self.bias[part])

    def rnn(self, x: Tensor, h: Tensor) -> State:
        return [self._gate(0, x + self.recur(h))]

    def gru(self, x: Tensor, h: Tensor) -> State:
        first, rest = slice(2 * len(self.weight)), slice(2 * len(self.weight), None)
        both = self.recur(h, None if self.resets_late else first)
        gates = parts(self._gate(0, x[:, first] + both[:, first]), 2)
        reset, update = (gates[i] for i in self.order[:2])
        kept = reset * both[:, rest] if self.resets_late else self.recur(reset * h, rest)
        return [(1 - update) * self._gate(1, x[:, rest] + kept) + update * h]

    def lstm(self, x: Tensor, h: Tensor, c: Tensor) -> State:
        def gate(total: Tensor, which: int, cell: Tensor) -> Tensor:
            peek = self.peepholes
            return self._gate(0, total if peek is None else total + peek[which] * cell)

        sums = parts(x + self.recur(h), 4)
        for_input, for_forget, for_cell, for_output = (sums[i] for i in self.order)
        let_in = gate(for_input, 0, c)
        kept = 1 - let_in if self.is_coupled else gate(for_forget, 1, c)
        c = kept * c + let_in * self._gate(1, for_cell)
        return [gate(for_output, 2, c) * self.activations[2](c), c]


def unrolled(
    step: Callable[..., State], inputs: Tensor, state: State, lengths: Tensor | None
) -> list[Tensor]:
    """Every step's output, then the last state.

    Past a sequence's length its state stays as it is, and its output is 0.
    """
    outputs = []
    for time in range(len(inputs)):
        new = step(inputs[time], *state)
        if lengths is None:
            outputs.append(new[0])
        else:
            running = lengths[:, None] > time
            outputs.append(op.where(running, new[0], 0.0))
            new = [op.where(running, *pair) for pair in zip(new, state, strict=True)]
        state = new
    return [stack(outputs) if outputs else state[0][None][:0], *state]
