"""RNN, GRU and LSTM."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import framework_core as fc
from framework_core.core.tensor import Tensor, op
from framework_core.lowering.checks import require
from framework_core.lowering.recurrent import MAX_UNROLLED, Cell, parts, unrolled
from framework_core.onnx.context import Context, Lowering, Value, leave_trace
from framework_core.onnx.operators.activations import activation
from framework_core.onnx.operators.indexing import checked_lengths, reversed_sequences

#: For a direction's number, x, its weight[inputs, outputs] and a bias: x @ weight + bias.
Product = Callable[[int, Tensor, Tensor, Tensor | None], Tensor]


def _linear(direction: int, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return op.linear(x, weight, bias)


def _activations(ctx: Context, defaults: Sequence[str]) -> list[Callable[[Tensor], Tensor]]:
    """Each takes the next alpha and the next beta, if it has any use for them."""
    given = [iter(ctx.get(name, ())) for name in ("activation_alpha", "activation_beta")]
    functions = [activation(name, *given) for name in ctx.get("activations") or defaults]
    require(len(functions) >= len(defaults), f"it needs {len(defaults)} activations")
    return functions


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
        if len(x) > MAX_UNROLLED:
            leave_trace()
        lengths = None if lengths is None else checked_lengths(ctx, lengths, len(x))
        zeros = fc.zeros((x.shape[1], hidden), dtype=x.dtype, device=x.device)
        activations, results = _activations(ctx, [*defaults] * len(backwards)), []
        for d, backward in enumerate(backwards):
            biases = (None, None) if b is None else parts(b[d], 2)
            peek = None if peepholes is None else parts(peepholes[d], 3)
            cell = Cell(
                r[d].T,
                biases[1],
                activations[d * len(defaults) :],
                order=(0, 2, 3, 1) if step is Cell.lstm else (1, 0),
                linear=functools.partial(products[1], d),
                limit=ctx.get("clip"),
                resets_late=bool(ctx.get("linear_before_reset")),
                peepholes=peek and [peek[0], peek[2], peek[1]],
                is_coupled=bool(ctx.get("input_forget")),
            )
            initial = (h, c) if step is Cell.lstm else (h,)
            state = [zeros if s is None else fc.moveaxis(s, layout, 0)[d] for s in initial]
            inputs = products[0](d, x, w[d].T, biases[0])
            inputs = reverse(inputs) if backward else inputs
            y, *state = unrolled(functools.partial(step, cell), inputs, state, lengths)
            results.append([reverse(y) if backward else y, *state])
        outputs, *states = zip(*results, strict=True)
        y = fc.stack(outputs, axis=1)
        return fc.moveaxis(y, 2, 0) if layout else y, *(fc.stack(s, axis=layout) for s in states)

    return run


LOWERINGS: dict[str, Lowering] = {
    "GRU": _recurrent(Cell.gru, 3, ("sigmoid", "tanh")),
    "LSTM": _recurrent(Cell.lstm, 4, ("sigmoid", "tanh", "tanh")),
    "RNN": _recurrent(Cell.rnn, 1, ("tanh",)),
}
