"""RNN, GRU and LSTM."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import framework_core as fc
from framework_core.core.tensor import Tensor, op
from framework_core.lowering.checks import require
from framework_core.onnx.context import Context, Lowering, Value, leave_trace
from framework_core.onnx.operators.activations import activation
from framework_core.onnx.operators.indexing import checked_lengths, reversed_sequences

_MAX_UNROLLED = 32  # steps in a trace, whose compilation takes time for each

#: For a direction's number, x, its weight[inputs, outputs] and a bias: x @ weight + bias.
Product = Callable[[int, Tensor, Tensor, Tensor | None], Tensor]


def _linear(direction: int, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return op.linear(x, weight, bias)


class _Cell(NamedTuple):
    """One direction's recurrent part. A step takes the projected input and the state."""

    ctx: Context
    linear: Callable[[Tensor, Tensor, Tensor | None], Tensor]
    weight: Tensor  # [hidden, gates * hidden]
    bias: Tensor | None
    peepholes: Tensor | None
    activations: Sequence[Callable[[Tensor], Tensor]]

    def gate(self, which: int, x: Tensor) -> Tensor:
        limit = self.ctx.get("clip")
        return self.activations[which](x if limit is None else op.clip(x, -limit, limit))

    def recur(self, h: Tensor, part: slice = slice(None)) -> Tensor:
        return self.linear(h, self.weight[:, part], None if self.bias is None else self.bias[part])

    def rnn(self, x: Tensor, h: Tensor) -> list[Tensor]:
        return [self.gate(0, x + self.recur(h))]

    def gru(self, x: Tensor, h: Tensor) -> list[Tensor]:
        gates, rest = slice(2 * len(self.weight)), slice(2 * len(self.weight), None)
        update, reset = _parts(self.gate(0, x[:, gates] + self.recur(h, gates)), 2)
        late = self.ctx["linear_before_reset"]
        new = self.gate(
            1, x[:, rest] + (reset * self.recur(h, rest) if late else self.recur(reset * h, rest))
        )
        return [(1 - update) * new + update * h]

    def lstm(self, x: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
        def gate(which: int, cell: Tensor) -> Tensor:
            peek = self.peepholes
            return self.gate(
                0, sums[which] if peek is None else sums[which] + _parts(peek, 3)[which] * cell
            )

        sums = _parts(x + self.recur(h), 4)  # input, output, forget, cell
        let_in = gate(0, c)
        kept = 1 - let_in if self.ctx["input_forget"] else gate(2, c)
        c = kept * c + let_in * self.gate(1, sums[3])
        return [gate(1, c) * self.activations[2](c), c]


def _parts(x: Tensor, count: int) -> list[Tensor]:
    width = x.shape[-1] // count
    return [x[..., i * width : (i + 1) * width] for i in range(count)]


def _activations(ctx: Context, defaults: Sequence[str]) -> list[Callable[[Tensor], Tensor]]:
    """Each takes the next alpha and the next beta, if it has any use for them."""
    given = [iter(ctx.get(name, ())) for name in ("activation_alpha", "activation_beta")]
    functions = [activation(name, *given) for name in ctx.get("activations") or defaults]
    require(len(functions) >= len(defaults), f"it needs {len(defaults)} activations")
    return functions


def _unrolled(
    step: Callable[..., list[Tensor]], inputs: Tensor, state: list[Tensor], lengths: Tensor | None
) -> list[Tensor]:
    """Every step's output, then the last state. Past a sequence's end, the output is 0."""
    outputs = []
    for time, x in enumerate(inputs):
        new = step(x, *state)
        if lengths is None:
            outputs.append(new[0])
        else:
            running = lengths[:, None] > time
            outputs.append(op.where(running, new[0], 0.0))
            new = [op.where(running, *pair) for pair in zip(new, state, strict=True)]
        state = new
    return [fc.stack(outputs) if outputs else state[0][None][:0], *state]


def _recurrent(step: Callable[..., list[Tensor]], gates: int, defaults: Sequence[str]) -> Lowering:
    def run(
        ctx: Context,
        x: Tensor,
        w: Tensor,
        r: Tensor,
        *optional: Value | None,
        products: tuple[Product, Product] = (_linear, _linear),
    ) -> Any:
        b, lengths, h, c, peepholes = ctx.tensors(optional, 5)

        def reverse(y: Tensor) -> Tensor:
            return y[::-1] if lengths is None else reversed_sequences(ctx, y, lengths)

        layout = ctx.get("layout", 0)  # the position of the axis of time, and of directions
        direction = ctx.choice("direction", "forward", "reverse", "bidirectional")
        backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[
            direction
        ]
        x, hidden = fc.moveaxis(x, layout, 0), r.shape[-1]
        expected = (len(backwards), gates * hidden)
        fits = x.ndim == 3 and w.shape == (*expected, x.shape[2]) and r.shape == (*expected, hidden)
        require(fits, f"W and R must be [{expected[0]}, {expected[1]}, inputs or hidden]")
        if len(x) > _MAX_UNROLLED:
            leave_trace()
        lengths = None if lengths is None else checked_lengths(ctx, lengths, len(x))
        zeros = fc.zeros((x.shape[1], hidden), dtype=x.dtype, device=x.device)
        activations, results = _activations(ctx, [*defaults] * len(backwards)), []
        for d, backward in enumerate(backwards):
            biases = (None, None) if b is None else _parts(b[d], 2)
            peek = None if peepholes is None else peepholes[d]
            linear = functools.partial(products[1], d)
            cell = _Cell(ctx, linear, r[d].T, biases[1], peek, activations[d * len(defaults) :])
            initial = (h, c) if step is _Cell.lstm else (h,)
            state = [zeros if s is None else fc.moveaxis(s, layout, 0)[d] for s in initial]
            inputs = products[0](d, x, w[d].T, biases[0])
            inputs = reverse(inputs) if backward else inputs
            y, *state = _unrolled(functools.partial(step, cell), inputs, state, lengths)
            results.append([reverse(y) if backward else y, *state])
        outputs, *states = zip(*results, strict=True)
        y = fc.stack(outputs, axis=1)
        return fc.moveaxis(y, 2, 0) if layout else y, *(fc.stack(s, axis=layout) for s in states)

    return run


LOWERINGS: dict[str, Lowering] = {
    "GRU": _recurrent(_Cell.gru, 3, ("sigmoid", "tanh")),
    "LSTM": _recurrent(_Cell.lstm, 4, ("sigmoid", "tanh", "tanh")),
    "RNN": _recurrent(_Cell.rnn, 1, ("tanh",)),
}
