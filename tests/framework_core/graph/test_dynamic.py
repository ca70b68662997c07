"""`to_static` with marked axes: one trace gives the eager results at every extent."""

import gc
import math
import sys

import numpy as np
import pytest
from support import interpreter

import device_sdk as sdk
import framework_core as fc
from framework_core import functional, nn, optim
from framework_core.graph import per_call

RNG = np.random.default_rng(0)
LENGTHS = (5, 9, 4, 16, 3, 33)
TABLE = RNG.normal(size=(40, 4)).astype(np.float32)


def drawn(n, batch=2):
    return RNG.normal(size=(batch, n, 4)).astype(np.float32)


def softmax(xp, x):
    powers = xp.exp(x - xp.max(x, axis=-1, keepdims=True))
    return powers / xp.sum(powers, axis=-1, keepdims=True)


def written(xp, x, table):
    y = xp.zeros((2, x.shape[1] + 2, 4), dtype=x.dtype, device=x.device)
    y[:, 1:-1] = x
    y[:, x.shape[1]] *= 2
    return y


GENERAL = {
    "attention": lambda xp, x, t: softmax(xp, x @ xp.permute_dims(x, (0, 2, 1))) @ x,
    "a table": lambda xp, x, t: x + t[: x.shape[1]],
    "a view of a table": lambda xp, x, t: t[x.shape[1] : 2 + x.shape[1]],
    "a mean by hand": lambda xp, x, t: xp.sum(x, axis=1) / x.shape[1],
    "a mean and a variance": lambda xp, x, t: xp.mean(x, axis=1) + xp.var(x, axis=1),
    "floats": lambda xp, x, t: x * x.shape[1] ** -0.5 + 1 / x.size,
    "positions": lambda xp, x, t: xp.arange(x.shape[1], 2 * x.shape[1]) * 2,
    "a triangle": lambda xp, x, t: xp.tril(x @ xp.permute_dims(x, (0, 2, 1))),
    "joins": lambda xp, x, t: xp.stack([xp.concat([x, x[:, 1:]], axis=1)] * 2),
    "views of the argument": lambda xp, x, t: xp.flip(x, axis=1)[:, 1::2],
    "a flat copy": lambda xp, x, t: xp.reshape(xp.permute_dims(x, (1, 0, 2)), (-1,)),
    "nothing": lambda xp, x, t: x[:0] * 2,
    "a running sum": lambda xp, x, t: xp.cumulative_sum(x, axis=1)[:, -1],
    "writes": written,
}
PINNED = {
    "a loop": lambda xp, x, t: sum(x[:, i] * i for i in range(x.shape[1])),
    "a root": lambda xp, x, t: x * math.sqrt(x.shape[1]),
    "a set": lambda xp, x, t: x * (2 if x.shape[1] in {9, 16} else 3),
    "numpy": lambda xp, x, t: x + xp.asarray(np.arange(x.shape[1], dtype=np.float32))[:, None],
}


def traces(function, device=None, lengths=LENGTHS):
    table = fc.asarray(TABLE, device=device)
    static = fc.to_static(lambda x: function(fc, x, table), dynamic_axes={"x": {1: "length"}})
    for n in lengths:
        x = drawn(n)
        actual, expected = static(fc.asarray(x, device=device)).numpy(), function(np, x, TABLE)
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, strict=True)
    return static.trace_count, static.compile_count


@pytest.mark.parametrize("name", GENERAL)
def test_one_trace_serves_every_length(name):
    assert traces(GENERAL[name]) in ((1, 1), (1, 0))


@pytest.mark.parametrize("name", GENERAL)
def test_the_shortest_lengths_are_right_too(name):
    assert traces(GENERAL[name], lengths=(7, 1, 2, 7, 1))[0] <= 3


@pytest.mark.parametrize("name", PINNED)
def test_code_that_needs_the_number_is_traced_for_each(name):
    assert traces(PINNED[name])[0] == len(LENGTHS)


def test_each_branch_on_an_extent_is_traced_once():
    assert traces(lambda xp, x, t: x + 1 if x.shape[1] > 8 else x - 1) == (2, 2)


def test_an_extent_can_be_returned_or_given_to_per_call():
    static = fc.to_static(lambda x: (x.shape, x.size, x + 1), dynamic_axes={0: [0]})
    scaled = fc.to_static(
        lambda x: x * (x.size * per_call(float, abs, 1 / x.size)) * x.size, dynamic_axes={0: [0]}
    )
    for n in LENGTHS:
        shape, size, _ = static(fc.ones((n, 3)))
        assert (shape, size, type(size)) == ((n, 3), 3 * n, int)
        assert scaled(fc.ones(n)).tolist() == pytest.approx([n] * n)
    assert static.trace_count == scaled.trace_count == 1


def test_dropout_draws_what_it_would_eagerly():
    def drawing(function):
        fc.random.seed(3)
        return [function(fc.ones((n, 4))).tolist() for n in LENGTHS]

    layer = nn.Dropout(0.5)
    static = fc.to_static(layer, dynamic_axes={0: [0]})
    assert drawing(static) == drawing(layer)
    assert static.trace_count == 1


def test_axes_that_are_not_marked_stay_fixed():
    static = fc.to_static(lambda x, y: x @ y, dynamic_axes={"x": [-2]})
    for rows, inner in ((2, 3), (5, 3), (5, 4), (7, 4), (7, 3)):
        result = static(fc.ones((rows, inner)), y=fc.ones((inner, 2)))
        assert result.tolist() == [[inner] * 2] * rows
    assert static.trace_count == 2


def test_what_a_trace_keeps_has_plain_shapes_afterwards():
    kept, table = [], fc.asarray(TABLE)
    static = fc.to_static(
        lambda x: kept.extend((x * 2, x.shape[0], table[: x.shape[0]])), dynamic_axes={0: [0]}
    )
    for n in (3, 5):
        static(fc.ones(n))
        doubled, length, rows = kept[-3:]
        assert (doubled.tolist(), length + 1, fc.zeros(length).shape) == ([2] * n, n + 1, (n,))
        np.testing.assert_array_equal((rows + 1).numpy(), TABLE[:n] + 1)
        np.testing.assert_array_equal(fc.to_static(lambda r=rows: r * 2)().numpy(), TABLE[:n] * 2)


def network():
    fc.random.seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 4))


@pytest.mark.parametrize("is_inside", [True, False])
def test_training_at_changing_shapes_follows_eager_training(is_inside):
    def losses(capture):
        model = network()
        optimizer = optim.AdamW(model.parameters(), learning_rate=0.01)
        forward = model if is_inside else capture(model)

        def step(x):
            optimizer.zero_grad()
            loss = functional.mse_loss(forward(x), x)
            loss.backward()
            optimizer.step()
            return loss

        run = capture(step) if is_inside else step
        return [run(x).item() for x in batches], (run if is_inside else forward)

    batches = [fc.asarray(drawn(n, 2 + n % 3)) for n in LENGTHS]
    actual, static = losses(lambda f: fc.to_static(f, dynamic_axes={0: [0, 1]}))
    np.testing.assert_allclose(actual, losses(lambda f: f)[0], rtol=1e-4)
    assert (static.trace_count, static.compile_count) == (1, 2 - is_inside)


def test_a_new_length_runs_no_python_but_that_of_a_repeated_one():
    def calls(n):
        x, seen = fc.asarray(drawn(n)), []
        sys.setprofile(lambda frame, event, _: event == "call" and seen.append(frame.f_code))
        static(x)
        sys.setprofile(None)
        return seen

    static = fc.to_static(network(), dynamic_axes={0: [1]})
    with fc.no_grad():
        assert len(calls(5)) > 1000
        calls(5)
        assert calls(6) == calls(6)


def test_a_compiler_of_static_shapes_compiles_for_each(open_device):
    compiler = interpreter.Interpreter()
    assert traces(GENERAL["attention"], open_device(compiler), (5, 9, 5, 9, 4)) == (1, 1)
    assert [graph.inputs[0].shape[1] for graph in compiler.graphs] == [5, 9, 4]


def test_a_compiler_is_asked_for_its_claims_at_each_shape(open_device):
    compiler = interpreter.Interpreter(lambda call: None if 9 in call.outputs[0].shape else 0)
    with fc.fallback("allow"):
        assert traces(GENERAL["a table"], open_device(compiler)) == (1, 2)


@pytest.mark.parametrize("name", ["attention", "a table", "joins", "a triangle", "writes"])
def test_a_symbolic_compiler_compiles_once(open_device, name):
    compiler = interpreter.SymbolicInterpreter()
    device = open_device(compiler)
    assert traces(GENERAL[name], device) == (1, 1)
    assert len(compiler.graphs) >= len(LENGTHS) * len(compiler.symbolic_graphs) > 0
    assert len(compiler.symbolic_graphs) == 1 or name in ("joins", "writes")
    assert {x.name for graph in compiler.symbolic_graphs for x in graph.symbols} == {"length"}


def test_a_symbolic_compiler_is_told_the_bounds(open_device):
    compiler = interpreter.SymbolicInterpreter()
    traces(GENERAL["a table"], open_device(compiler))
    assert [x[:3] for x in compiler.symbolic_graphs[0].symbols] == [("length", 1, 40)]


def test_a_compiler_that_relies_on_the_example_serves_only_that(open_device):
    class Careless(interpreter.SymbolicInterpreter):
        def compile(self, device, graph, compilation):
            static = interpreter.specialized(graph, int)
            executable = interpreter.Interpreter.compile(self, device, static, compilation)
            return sdk.plugin.SymbolicExecutable(lambda _: executable)

    assert traces(GENERAL["attention"], open_device(Careless())) == (1, len(LENGTHS))


def test_specialisations_are_released_and_then_what_they_came_from(open_device):
    compiler = interpreter.SymbolicInterpreter()
    device = open_device(compiler)
    static = fc.to_static(lambda x: fc.exp(x) + x, dynamic_axes={0: [0]})
    for n in range(2, 100):
        static(fc.asarray(np.ones(n, np.float32), device=device))
    device.empty_cache()
    assert 50 < compiler.released.count("specialised") < 99
    assert "compiled" not in compiler.released
    del static
    gc.collect()
    for _ in range(2):
        device.empty_cache()
    assert compiler.released.index("compiled") == len(compiler.released) - 1


@pytest.mark.parametrize(
    ("axes", "error", "message"),
    [
        ({"xs": [0]}, sdk.InvalidArgumentError, "no argument 'xs'.*'x'"),
        ({"x": 0}, sdk.DTypeError, "must be a list of axes"),
        ([0], sdk.DTypeError, "must be a dict"),
        ({"x": [2]}, IndexError, "in the argument 0, axis 2 is out of range"),
    ],
)
def test_wrong_marks_are_refused(axes, error, message):
    with pytest.raises(error, match=message):
        fc.to_static(lambda x: x + 1, dynamic_axes=axes)(fc.ones((2, 3)))
