"""RNN, GRU and LSTM: one layer in one direction, over inputs of [time, batch, features]."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from framework_core.array_api.manipulation import concat, stack
from framework_core.core.formula import reshaped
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
    cell and output for an LSTM. The defaults are those of PyTorch and Paddle.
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


class Sequences(NamedTuple):
    """Past a sequence's length its state stays as it is, and its output is 0."""

    lengths: Tensor | None = None
    is_reversed: bool = False

    def times(self, count: int) -> range:
        return range(count)[:: -1 if self.is_reversed else 1]


def unrolled(
    step: Callable[..., State],
    inputs: Tensor,
    state: State,
    sequences: Sequences,
    history: dict[int, State] | None = None,
) -> list[Tensor]:
    """Every step's output, then the last state. `history` gets the state before each time."""
    outputs = {}
    for time in sequences.times(len(inputs)):
        if history is not None:
            history[time] = state
        new = step(inputs[time], *state)
        if sequences.lengths is None:
            outputs[time] = new[0]
        else:
            running = sequences.lengths[:, None] > time
            outputs[time] = op.where(running, new[0], 0.0)
            new = [op.where(running, *pair) for pair in zip(new, state, strict=True)]
        state = new
    ordered = [outputs[time] for time in range(len(inputs))]
    return [stack(ordered) if ordered else state[0][None][:0], *state]


class Slopes(NamedTuple):
    """A cell's derivatives at all times. They are for the defaults of `Cell`.

    At one time, `carriers(time, *g)` takes the gradient of the new state. It gives what each gate's
    slope is multiplied by, and the gradient of the old state apart from the recurrent product.
    """

    of_inputs: Tensor  # [time, batch, gates * hidden]
    of_product: Tensor
    carriers: Callable[..., tuple[Tensor, list[Tensor | None]]]


def rnn_slopes(cell: Cell, x: Tensor, h: Tensor) -> Slopes:
    (new,) = cell.rnn(x, h)
    is_relu = cell.activations[0] is op.relu
    slope = op.cast(new > 0, dtype=new.dtype) if is_relu else 1 - new * new
    return Slopes(slope, slope, lambda time, g: (g, [None]))


def gru_slopes(cell: Cell, x: Tensor, h: Tensor) -> Slopes:
    given, recurred = parts(x, 3), parts(cell.recur(h), 3)
    reset, update = (op.sigmoid(given[i] + recurred[i]) for i in range(2))
    new = op.tanh(given[2] + reset * recurred[2])
    of_new = (1 - update) * (1 - new * new)
    gates = [of_new * recurred[2] * reset * (1 - reset), (h - new) * update * (1 - update)]
    return Slopes(
        concat([*gates, of_new], axis=-1),
        concat([*gates, of_new * reset], axis=-1),
        lambda time, g: (concat([g] * 3, axis=-1), [g * update[time]]),
    )


def lstm_slopes(cell: Cell, x: Tensor, h: Tensor, c: Tensor) -> Slopes:
    sums = parts(x + cell.recur(h), 4)
    let_in, kept, let_out = (op.sigmoid(sums[i]) for i in (0, 1, 3))
    new = op.tanh(sums[2])
    shown = op.tanh(kept * c + let_in * new)
    through_output = let_out * (1 - shown * shown)
    of_cell = [new * let_in * (1 - let_in), c * kept * (1 - kept), let_in * (1 - new * new)]
    slope = concat([*of_cell, shown * let_out * (1 - let_out)], axis=-1)

    def carriers(time: int, g: Tensor, g_cell: Tensor) -> tuple[Tensor, list[Tensor | None]]:
        g_cell = g_cell + g * through_output[time]
        return concat([g_cell, g_cell, g_cell, g], axis=-1), [None, g_cell * kept[time]]

    return Slopes(slope, slope, carriers)


def unrolled_grad(
    cell: Cell, slopes: Slopes, g: Tensor, g_state: State, sequences: Sequences
) -> tuple[Tensor, Tensor, State]:
    """From the gradients of the outputs and the last state, those of the projected inputs, of the
    recurrent product at each time, and of the first state."""
    carried, back = {}, op.copy(cell.weight.T)
    for time in reversed(sequences.times(len(g))):
        given = [g_state[0] + g[time], *g_state[1:]]
        carried[time], (direct, *others) = slopes.carriers(time, *given)
        running = None if sequences.lengths is None else sequences.lengths[:, None] > time
        if running is not None:
            carried[time] = op.where(running, carried[time], 0.0)
        of_h = (carried[time] * slopes.of_product[time]) @ back
        new = [of_h if direct is None else of_h + direct, *(x for x in others if x is not None)]
        pairs = zip(new, g_state, strict=True)
        g_state = new if running is None else [op.where(running, *pair) for pair in pairs]
    factors = stack([carried[time] for time in range(len(g))])
    of_inputs = factors * slopes.of_inputs
    is_same = slopes.of_product is slopes.of_inputs
    return of_inputs, of_inputs if is_same else factors * slopes.of_product, g_state


def weight_grads(g: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """Those of the weight [outputs, inputs] and the bias of a product at all times."""
    rows = g.shape[0] * g.shape[1]
    g, x = (reshaped(y, (rows, y.shape[2])) for y in (g, x))
    return g.T @ x, op.sum(g, axes=0)
