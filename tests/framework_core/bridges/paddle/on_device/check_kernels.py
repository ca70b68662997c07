"""Every kernel against Paddle's CPU: values, shapes, dtypes and gradients."""

import collections
import contextlib
import inspect
import re

import numpy as np
import pytest
from bridged import NAME, assert_same, bridge, on, paddle, paddle_fallbacks
from cases import CASES, EAGER_CASES, KINDS, VIEW_CASES

from device_sdk import fallback
from framework_core.bridges.paddle.kernels.table import LOWERINGS

#: For each variant, the kernels that ran in a case that matched.
REACHED = collections.defaultdict(set)


def put(x, key, value):
    x = x.clone()
    x[key] = value
    return x


def stepped(kind, settings, start, gradient):
    parameter = paddle.base.framework.EagerParamBase.from_tensor(start.clone())
    optimizer = kind(0.1, parameters=[parameter], **settings)
    for factor in (1.0, -2.0, 0.1):
        parameter.grad = gradient * factor
        optimizer.step()
    return parameter.detach()


def recurrent(mode, x, first, pool, lengths, layers, is_bidirectional):
    """With two features throughout. The states and the weights are cut from the operands."""
    rows, count = {"LSTM": 8, "GRU": 6}.get(mode, 2), layers * (1 + is_bidirectional)
    widths = [4 if is_bidirectional and i >= 4 and i % 2 == 0 else 2 for i in range(2 * count)]
    weights = [pool[i, :rows, :width] - 0.5 for i, width in enumerate(widths)]
    weights += [pool[i, :rows, 3] - 0.5 for i in range(2 * count)]
    states = [first[:count] * factor for factor in (0.3, -0.2)[: 1 + (mode == "LSTM")]]
    lengths = lengths if lengths is None else lengths.astype("int32")
    settings = (0.0, is_bidirectional, 2, 2, layers, mode, 0, False)
    unused = paddle.zeros([1], "uint8")
    y, _, last = paddle._C_ops.rnn(x, states, weights, lengths, unused, *settings)
    return y, *last


NAMES = {"P": paddle, "F": paddle.nn.functional, "C": paddle._C_ops, "np": np}
NAMES |= {"place": paddle.framework._current_expected_place}
NAMES |= {"put": put, "stepped": stepped, "recurrent": recurrent}


def operands_of(specs, variant):
    rng, n = np.random.default_rng(0), 0 if variant == "empty" else 3
    for spec in specs.split():
        text = spec[1:].replace("*", "" if variant == "0-d" else "n,4")
        shape = tuple(n if word == "n" else int(word) for word in text.split(",") if word)
        yield np.asarray(KINDS[spec[0]](rng, shape)), spec[0] in "fdpt"


def weights_for(y, seed):
    if -1 in y.shape or 0 in y.shape:
        return y.detach()
    weights = np.random.default_rng(seed).uniform(0.5, 2, y.shape)
    return paddle.to_tensor(weights.astype("float64" if y.dtype == paddle.float64 else "float32"))


def evaluated(expression, tensors):
    """The results, and a loss that gives each of their elements another weight."""
    results = list(eval(f"[{expression}]", NAMES | dict(zip("abcde", tensors, strict=False))))
    losses = [
        (y * weights_for(y, i)).sum().astype("float32")
        for i, y in enumerate(results)
        if not y.stop_gradient and y.dtype in (paddle.float32, paddle.float64)
    ]
    return results, sum(losses[1:], losses[0]) if losses else None


def eagerly(expression, operands):
    tensors = [paddle.to_tensor(x, stop_gradient=not tracked) for x, tracked in operands]
    results, loss = evaluated(expression, tensors)
    if loss is not None:
        loss.backward()
    return [x if x is None else x.numpy() for x in (*results, *(x.grad for x in tensors))]


def as_program(expression, operands):
    place = paddle.CPUPlace() if paddle.get_device() == "cpu" else paddle.CustomPlace(NAME, 0)
    paddle.enable_static()
    try:
        with paddle.static.program_guard(program := paddle.static.Program()):
            feed = {f"x{i}": x for i, (x, _) in enumerate(operands)}
            tensors = [paddle.static.data(name, x.shape, x.dtype) for name, x in feed.items()]
            for x, (_, tracked) in zip(tensors, operands, strict=True):
                x.stop_gradient = not tracked
            results, loss = evaluated(expression, tensors)
            if loss is not None:
                found = paddle.static.gradients(loss, [x for x in tensors if not x.stop_gradient])
                results += [x for x in found if x is not None]
        return paddle.static.Executor(place).run(program, feed, results)
    finally:
        paddle.disable_static()


def without_views(expression, operands):
    """Eagerly, with the kernels that a static program has in place of views."""
    paddle.set_flags({"FLAGS_use_stride_kernel": False})
    try:
        return eagerly(expression, operands)
    finally:
        paddle.set_flags({"FLAGS_use_stride_kernel": True})


def variants():
    for run, cases in (
        (eagerly, CASES + VIEW_CASES + EAGER_CASES),
        (without_views, VIEW_CASES),
        (as_program, CASES + VIEW_CASES),
    ):
        for expression, specs in cases:
            shapes = "".join(spec[1:] for spec in specs.split())
            yield run, expression, specs, "plain"
            if run is not as_program and "*" in shapes:
                yield run, expression, specs, "0-d"
            if run is not as_program and {"*", "n"} & set(shapes):
                yield run, expression, specs, "empty"


@contextlib.contextmanager
def noting(variant):
    before = bridge.kernel_counts()
    yield
    REACHED[variant] |= {name for name, n in bridge.kernel_counts().items() if n > before[name]}


@pytest.mark.parametrize(
    ("run", "expression", "specs", "variant"),
    list(variants()),
    ids=lambda x: x.__name__ if inspect.isfunction(x) else x[:48],
)
def test_a_call_gives_what_it_gives_on_the_cpu(run, expression, specs, variant):
    operands = list(operands_of(specs, variant))
    counts, fallbacks = bridge.kernel_counts(), paddle_fallbacks()
    expected = on("cpu", run, expression, operands)
    assert bridge.kernel_counts() == counts, "the reference ran on the device"
    # These are optional ops of the catalogue, which a reference plugin may lack.
    is_optional = re.match(r"\*?P\.(asin|acos|atan2?|sort|topk)\(", expression)
    with noting(variant), fallback("allow") if is_optional else contextlib.nullcontext():
        assert_same(on(NAME, run, expression, operands), expected)
        assert paddle_fallbacks() == fallbacks


@pytest.mark.parametrize("mode", ["LSTM", "GRU", "RNN_TANH"])
def test_a_short_reversed_sequence_has_the_gradient_of_the_cpus_result(mode):
    """By differences, since the CPU's own gradient takes the first state to be 0 there."""
    call = f"recurrent('{mode}', a, b, c, d + 2, 2, True)[0].sum()"
    x, first, (pool, _), lengths = operands_of("d4,3,2 d4,3,2 d8,8,4 i3", "plain")
    step = np.random.default_rng(1).normal(size=pool.shape) * 1e-5
    above, below = (
        on("cpu", eagerly, call, [x, first, (pool + each, True), lengths]) for each in (step, -step)
    )
    weight = weights_for(paddle.zeros([], "float64"), 0).item()
    found = eagerly(call, [x, first, (pool, True), lengths])[3]
    assert (found * step).sum() == pytest.approx(weight * (above[0] - below[0]) / 2, rel=1e-3)


def test_every_kernel_was_reached():
    kernels = set(bridge.kernel_counts())
    # The CPU cannot run the kernels of these two modules, so on_ranks/ checks them.
    kernels -= {
        name
        for name, lowering in LOWERINGS.items()
        if getattr(lowering.function, "__module__", "").endswith((".collectives", ".experts"))
    }
    print({variant: len(names) for variant, names in REACHED.items()}, "of", len(kernels))
    assert len(kernels) >= 150
    assert not kernels - REACHED["plain"]
    never_empty = {"arange", "assign_raw", "assign_value", "increment"}
    never_empty |= {"rnn", "rnn_grad"}  # the CPU's kernel crashes
    assert kernels - REACHED["empty"] <= never_empty
    assert len(REACHED["0-d"]) >= 200  # most of the others need an axis
