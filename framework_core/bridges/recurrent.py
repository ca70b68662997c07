"""The recurrent layers of PyTorch and Paddle: one layer in one direction, and its gradients.

Python would take longer over a step than the device does. So runs of steps become programs,
in which a plugin's compiler can also fuse the gates, and a sequence of any length replays those.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from device_sdk.host import Layout
from device_sdk.host.interception import current_tracer
from framework_core.bridges import programs
from framework_core.core.formula import reshaped, widened
from framework_core.core.tensor import Tensor, op
from framework_core.lowering.basics import cast
from framework_core.lowering.recurrent import State, parts

#: The numbers of steps in a program.
_RUNS = (16, 4, 1)
#: From this many steps on, frozen copies of the matrices, which a plugin may pack, pay.
_FROZEN_FROM = 8


class Weights(NamedTuple):
    """Matrices are [outputs, inputs]."""

    inner: Tensor
    recurrent: Tensor
    inner_bias: Tensor | None = None
    recurrent_bias: Tensor | None = None
    projection: Tensor | None = None  # of an LSTM's output


class _Order(NamedTuple):
    kind: str
    backwards: bool

    def times(self, count: int) -> range:
        return range(count)[:: -1 if self.backwards else 1]


class _Step(NamedTuple):
    """`back` takes the gradient of the new state. It gives those of the gates' sums, and that of
    the old state apart from the recurrent product."""

    state: State
    back: Callable[..., tuple[list[Tensor], list[Tensor | None]]]


def _rnn_tanh(sums: Sequence[Tensor], h: Tensor) -> _Step:
    new = op.tanh(sums[0])
    return _Step([new], lambda g: ([g * (1 - new * new)], [None]))


def _rnn_relu(sums: Sequence[Tensor], h: Tensor) -> _Step:
    return _Step([op.relu(sums[0])], lambda g: ([op.where(sums[0] <= 0, 0.0, g)], [None]))


def _gru(sums: Sequence[Tensor], h: Tensor) -> _Step:
    """The candidate's two terms stay apart, with the recurrent one last."""
    reset, update = op.sigmoid(sums[0]), op.sigmoid(sums[1])
    new = op.tanh(sums[2] + reset * sums[3])

    def back(g: Tensor) -> Any:
        kept = g * update
        of_new = (g - kept) * (1 - new * new)
        of_term = of_new * reset
        of_gates = [of_term * sums[3] * (1 - reset), kept * (h - new) * (1 - update)]
        return [*of_gates, of_new, of_term], [kept]

    return _Step([new + update * (h - new)], back)


def _lstm(sums: Sequence[Tensor], h: Tensor, c: Tensor) -> _Step:
    let_in, kept, let_out = (op.sigmoid(sums[i]) for i in (0, 1, 3))
    new = op.tanh(sums[2])
    added, carried = let_in * new, kept * c
    shown = op.tanh(cell := carried + added)
    output = let_out * shown

    def back(g: Tensor, g_cell: Tensor) -> Any:
        g_cell = g_cell + g * (let_out - output * shown)
        of_cell = [added * (1 - let_in), carried * (1 - kept), let_in - added * new]
        return [*(g_cell * x for x in of_cell), g * output * (1 - let_out)], [None, g_cell * kept]

    return _Step([output, cell], back)


#: Each kind's step, and the number of gates in its weights.
KINDS: dict[str, tuple[Callable[..., _Step], int]] = {
    "rnn_tanh": (_rnn_tanh, 1),
    "rnn_relu": (_rnn_relu, 1),
    "gru": (_gru, 3),
    "lstm": (_lstm, 4),
}


def _masked(running: Tensor | None, time: int, new: Tensor, old: Any) -> Tensor:
    return new if running is None else op.where(running[time], new, old)


def _store(value: Tensor, place: Tensor) -> None:
    op.copy(cast(value, place.dtype), out=place)


def _forward_steps(order: _Order, *given: Any) -> State:
    """Writes the outputs. With a history, it also leaves there each gate's sum and each state."""
    kind, w = order.kind, Weights(*given[:5])
    (step, gates), count, projection = KINDS[kind], 1 + (kind == "lstm"), w.projection
    state, (running, x, outputs, *history) = [*given[5 : 5 + count]], given[5 + count :]
    inputs = op.linear(x, w.inner.T, w.inner_bias)
    for time in order.times(len(x)):
        product = op.linear(state[0], w.recurrent.T, w.recurrent_bias)
        pairs = [[widened(x) for x in parts(y, gates)] for y in (inputs[time], product)]
        if kind == "gru":
            sums = [pairs[0][0] + pairs[1][0], pairs[0][1] + pairs[1][1], pairs[0][2], pairs[1][2]]
        else:
            sums = [a + b for a, b in zip(*pairs, strict=True)]
        for series, value in zip(history, (*sums, *state), strict=False):
            _store(value, series[time])
        new = [cast(x, inputs.dtype) for x in step(sums, *map(widened, state)).state]
        if projection is not None:
            new[0] = new[0] @ projection.T
        _store(_masked(running, time, new[0], 0.0), outputs[time])
        state = [_masked(running, time, *pair) for pair in zip(new, state, strict=True)]
    return state


def _backward_steps(order: _Order, *given: Any) -> State:
    """Writes the gradients of each step's two products, and the operands of the projection's."""
    kind = order.kind
    (step, gates), count = KINDS[kind], 1 + (kind == "lstm")
    (recurrent, projection), g_state = given[:2], [*given[2 : 2 + count]]
    running, g_outputs, of_inputs, of_product, of_projected, unprojected, *history = given[
        2 + count :
    ]
    for time in order.times(len(g_outputs)):
        saved = [widened(x[time]) for x in history]
        again = step(saved[:-count], *saved[-count:])
        g = [widened(g_state[0]) + widened(g_outputs[time]), *map(widened, g_state[1:])]
        g = [_masked(running, time, x, 0.0) for x in g]
        if projection is not None:
            _store(g[0], of_projected[time])
            _store(again.state[0], unprojected[time])
            g[0] = widened(of_projected[time] @ projection)
        of_sums, direct = again.back(*g)
        if kind == "gru":
            for place, value in zip(parts(of_inputs[time], 3), of_sums, strict=False):
                _store(value, place)
            del of_sums[2]
        for place, value in zip(parts(of_product[time], gates), of_sums, strict=True):
            _store(value, place)
        of_h = of_product[time] @ recurrent
        new: list[Any] = [of_h if direct[0] is None else widened(of_h) + direct[0], *direct[1:]]
        pairs = zip(new, g_state, strict=True)
        g_state = [_masked(running, time, cast(x, old.dtype), old) for x, old in pairs]
    return g_state


def _scan(steps: Any, order: _Order, weights: Any, state: Any, series: Any) -> State:
    """`series` has contiguous tensors whose first axis is the time, or None."""
    length, done = len(series[1]), 0
    if length >= _FROZEN_FROM and not current_tracer():
        weights = [w if w is None or w.ndim < 2 else _frozen(w) for w in weights]
    for size in _RUNS:
        if length - done < size:
            continue
        cuts = [None if x is None else _cut(x, size) for x in series]
        while length - done >= size:
            first = length - done - size if order.backwards else done
            run = [cut and cut[0]._view(cut[1], first * cut[2]) for cut in cuts]
            state, done = programs.run(steps, order, *weights, *state, *run), done + size
    return [*state]


def _frozen(x: Tensor) -> Tensor:
    copy: Tensor = op.copy(x)
    copy._freeze()
    return copy


def _cut(x: Tensor, size: int) -> tuple[Tensor, Layout, int]:
    """With the layout of `size` steps of it, and the bytes from one step to the next."""
    layout = Layout(x.dtype, (size, *x.shape[1:]))
    return x, layout, layout.size // size * x.dtype.itemsize


def _empty(like: Tensor, width: int) -> Tensor:
    return Tensor._allocate(like.device, Layout(like.dtype, (*like.shape[:2], width)))


def _contiguous(x: Tensor) -> Tensor:
    """Other strides may follow the length, and each length would then need programs of its own."""
    return x if x._layout.contiguous else op.copy(x)


def _rows(x: Tensor) -> Tensor:
    return reshaped(x, (x.shape[0] * x.shape[1], x.shape[2]))


class Layer(NamedTuple):
    """Inputs are [time, batch, features]. Where `running` [time, batch, 1] is false, a sequence has
    ended: its state stays as it is, and its output is 0."""

    kind: str
    weights: Weights
    running: Tensor | None = None
    is_reversed: bool = False

    def forward(self, x: Tensor, state: State, *, keeps: bool) -> tuple[Tensor, State, State]:
        """The outputs, the last state, and with `keeps` the history that `backward` takes."""
        w, history = self.weights, []
        outputs = _empty(x, state[0].shape[1])
        if keeps:
            gates = KINDS[self.kind][1]
            sums = [len(w.inner) // gates] * (gates + (self.kind == "gru"))
            history = [_empty(x, n) for n in (*sums, *(each.shape[1] for each in state))]
        series = [self.running, _contiguous(x), outputs, *history]
        last = _scan(_forward_steps, _Order(self.kind, self.is_reversed), w, state, series)
        return outputs, last, history

    def backward(
        self, x: Tensor, history: State, g: Tensor, g_last: State, *, of_x: bool = True
    ) -> tuple[Tensor | None, State, Weights]:
        """The gradients of the input, the first state and the weights."""
        w = self.weights
        targets = [_empty(x, len(w.inner)) for _ in range(1 + (self.kind == "gru"))]
        projected: list[Any] = (
            [None, None] if w.projection is None else [_empty(x, n) for n in w.projection.shape]
        )
        g = _contiguous(g)
        series = [
            self.running,
            g,
            targets[0] if targets[1:] else None,
            targets[-1],
            *projected,
            *history,
        ]
        weights = [w.recurrent, w.projection]
        g_first = _scan(
            _backward_steps, _Order(self.kind, not self.is_reversed), weights, g_last, series
        )
        rows = [_rows(each) for each in targets]
        sums = [None if w.inner_bias is None else op.sum(each, axes=0) for each in rows]
        of_weights = Weights(
            rows[0].T @ _rows(x),
            rows[-1].T @ _rows(history[-len(g_last)]),
            sums[0],
            sums[-1] if sums[1:] or sums[0] is None else op.copy(sums[0]),
            None if w.projection is None else _rows(projected[0]).T @ _rows(projected[1]),
        )
        return reshaped(rows[0] @ w.inner, x.shape) if of_x else None, g_first, of_weights
