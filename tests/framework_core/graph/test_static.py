"""What to_static promises: the eager answer on every call, or a clear error."""

import argparse
import collections
import copy
import dataclasses
import gc
import random as python_random
import threading

import numpy as np
import pytest

import device_sdk as sdk
import framework_core as fc
from device_sdk import CaptureError
from framework_core import amp, functional, nn, optim, random
from framework_core.autograd import AutogradError
from framework_core.graph import RetraceWarning, freeze, per_call

RNG = np.random.default_rng(0)
A, B = RNG.normal(size=(2, 3, 4)).astype(np.float32)
SCALE = 2.0


def close(x, expected):
    np.testing.assert_allclose(x.numpy(), expected, rtol=1e-5, atol=1e-6)


def leaf(values):
    x = fc.asarray(values)
    x.requires_grad = True
    return x


def test_a_function_is_traced_once_for_each_signature():
    @fc.to_static
    def f(x, power):
        return fc.exp(x) * power

    for values, power in [
        (A, 2),
        (B, 2),
        (A[0], 2),
        (A, 3),
        (B, 2),
        (B[1], 2),
        (A, -0.0),
        (A, 0.0),
    ]:
        result = f(fc.asarray(values), power)
        close(result, np.exp(values) * power)
        assert np.signbit(result.numpy()).all() == np.signbit(power)
    assert f.trace_count == 5


def test_the_cache_forgets_the_signature_used_longest_ago():
    f = fc.to_static(lambda x: x + 1, cache_size=2)
    counts = []
    for length in (1, 2, 1, 3, 1, 2):
        close(f(fc.zeros(length)), np.ones(length))
        counts.append(f.trace_count)
    assert counts == [1, 2, 2, 3, 3, 4]


def test_containers_go_in_and_come_out():
    Pair = collections.namedtuple("Pair", "first second")

    @dataclasses.dataclass(frozen=True)
    class Result:
        total: object
        note: str

    f = fc.to_static(lambda pair, *, extra: {"r": [Result(pair.first + extra["b"], pair.second)]})
    for a, b in ((A, B), (B, B)):
        (result,) = f(Pair(fc.asarray(a), "text"), extra={"b": fc.asarray(b)})["r"]
        close(result.total, a + b)
        assert result.note == "text"
    assert f.trace_count == 1


def test_results_belong_to_the_caller():
    f = fc.to_static(lambda x: (x + 1, x + 1, fc.ones(3), x * 1))
    x = fc.asarray(A)
    for result in f(x):
        result += 5
    for result, expected in zip(f(x), (A + 1, A + 1, np.ones(3), A), strict=True):
        close(result, expected)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x if fc.sum(x) > 0 else -x,
        lambda x: x * float(x[0, 0]),
        lambda x: x[x > 0],
        lambda x: fc.asarray(x.numpy()),
        lambda x: fc.asarray(np.from_dlpack(x)),
    ],
)
def test_dependence_on_data_is_an_error_that_names_the_line(function):
    with pytest.raises(CaptureError, match=rf"test_static.py:{function.__code__.co_firstlineno}: "):
        fc.to_static(function)(fc.asarray(A))
    close(fc.asarray(A) + 1, A + 1)


def test_the_values_of_state_cannot_be_read_either():
    flag = fc.asarray(True)
    with pytest.raises(CaptureError, match="not known"):
        fc.to_static(lambda x: x if flag else -x)(fc.asarray(A))


def test_a_failed_trace_changes_nothing():
    model, kept = nn.Linear(4, 2), []
    model.state = state = fc.zeros(3)

    def f(x):
        model.state += 1
        model.state = model.state * 2
        kept.append(x + 1)
        fc.sum(model(x)).backward()
        raise KeyError("oops")

    with pytest.raises(KeyError):
        fc.to_static(f)(fc.asarray(A))
    assert model.state is state
    assert model.weight.grad is None
    close(state, np.zeros(3))
    with pytest.raises(CaptureError, match="a trace that failed"):
        kept[0].numpy()
    with pytest.raises(CaptureError, match="a trace that failed"):
        kept[0] + 1


def test_changes_to_python_state_are_noticed(monkeypatch):
    class Settings:
        shift = 0.0

    weight, settings, table, offsets = (
        fc.asarray(B),
        Settings(),
        {"k": [1.0]},
        np.zeros(4, np.float32),
    )

    def helper(x):
        return x * SCALE * table["k"][0]

    def plain(x):
        return helper(x) * weight + settings.shift + fc.asarray(offsets)

    f, x = fc.to_static(plain), fc.asarray(A)
    close(f(x), A * 2 * B)
    weight += 1
    close(f(x), A * 2 * (B + 1))
    assert f.trace_count == 1
    weight = fc.asarray(A)
    close(f(x), A * 2 * A)
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    close(f(x), A * 3 * A)
    table["k"][0] = 2.0
    close(f(x), A * 6 * A)
    settings.shift = 1.0
    close(f(x), A * 6 * A + 1)
    offsets[:] = 4
    close(f(x), A * 6 * A + 5)


@dataclasses.dataclass(slots=True)
class Slotted:
    k: int


def attributed():
    pass


attributed.k = 2


@pytest.mark.parametrize(
    ("state", "read", "change"),
    [
        (Slotted(2), lambda s: s.k, lambda s: setattr(s, "k", 3)),
        (argparse.Namespace(k=2), lambda s: s.k, lambda s: setattr(s, "k", 3)),
        (attributed, lambda s: s.k, lambda s: setattr(s, "k", 3)),
        (collections.deque([2]), lambda s: s[-1], lambda s: s.append(3)),
        (collections.UserDict(k=2), lambda s: s["k"], lambda s: s.update(k=3)),
        ({0, 1}, len, lambda s: s.add(2)),
        ({2: None}, max, lambda s: s.update({3: s.pop(2)})),
        (bytearray([2]), max, lambda s: s.__setitem__(0, 3)),
    ],
)
def test_each_kind_of_holder_is_watched(state, read, change):
    f = fc.to_static(lambda x: x * read(state))
    for _ in range(2):
        close(f(fc.asarray(A)), A * 2)
    change(state)
    close(f(fc.asarray(A)), A * 3)
    assert f.trace_count == 2


def test_random_numbers_from_python_and_numpy_are_not_frozen():
    rng = np.random.default_rng(0)
    for draw in (lambda: python_random.random(), lambda: rng.random(), lambda: np.random.rand()):
        f = fc.to_static(lambda x, draw=draw: x * draw())
        assert len({f(fc.ones(())).item() for _ in range(3)}) == 3


def test_a_function_that_changes_python_state_is_traced_again_and_says_so():
    class Counter(nn.Module):
        def __init__(self):
            self.total = fc.zeros(4)

        def forward(self, x):
            self.total = self.total + x
            return self.total * 2

    f = fc.to_static(Counter())
    for count in range(1, 8):
        close(f(fc.asarray(A[0])), A[0] * 2 * count)
    with pytest.warns(RetraceWarning, match="it changes an attribute of Counter"):
        close(f(fc.asarray(A[0])), A[0] * 16)
    close(f.total, A[0] * 8)


def test_a_counter_that_the_result_depends_on_is_not_frozen():
    step = 0

    @fc.to_static
    def f(x):
        nonlocal step
        step += 1
        return x * step

    for expected in (1, 2, 3):
        close(f(fc.asarray(A)), A * expected)


def test_tensors_that_are_kept_get_their_values():
    log = []
    f = fc.to_static(lambda x: log.append(x * 2))
    f(fc.asarray(A)), f(fc.asarray(B))
    close(log[0], A * 2)
    close(log[1], B * 2)


def test_state_that_is_made_on_the_first_call_settles():
    class Masked(nn.Module):
        mask = None

        def forward(self, x):
            if self.mask is None:
                self.mask = fc.tril(fc.ones_like(x))
            return x * self.mask

    f = fc.to_static(Masked())
    for values in (A, B, A, B):
        close(f(fc.asarray(values)), np.tril(values))
    assert f.trace_count == 2


def test_arguments_that_share_memory_are_written_as_they_are_eagerly():
    state = fc.asarray(A)

    @fc.to_static
    def f(a, b):
        a += 1
        return b + state

    close(f(fc.asarray(A), fc.asarray(B)), B + A)
    x = fc.asarray(B)
    close(f(x, x[...]), B + 1 + A)
    close(f(x, x), B + 2 + A)
    close(f(state, x), B + 2 + A + 1)


def test_changing_a_given_container_is_refused():
    with pytest.raises(CaptureError, match="container"):
        fc.to_static(lambda cache: cache.append(cache[0] + 1))([fc.asarray(A)])


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="function or a module"):
        fc.to_static(3)
    with pytest.raises(ValueError, match="cache_size"):
        fc.to_static(abs, cache_size=0)
    with pytest.raises(TypeError, match="pass a tensor"):
        fc.to_static(fc.asarray)(np.zeros(10_000))
    with pytest.raises(sdk.InvalidArgumentError, match="do not broadcast"):
        fc.to_static(lambda x: x + x.T)(fc.asarray(A))


def test_frozen_tensors_cannot_be_written():
    x = fc.asarray(A)
    freeze(x)
    with pytest.raises(sdk.InvalidArgumentError, match="constant"):
        fc.to_static(lambda x: x.__iadd__(1))(x)


def test_frozen_arguments_are_not_built_in():
    f = fc.to_static(lambda x, w: x @ w.T + 1)
    for values in (A, B):
        w = fc.asarray(values)
        freeze(w)
        close(f(fc.asarray(A), w), A @ values.T + 1)
    assert f.trace_count == 1


def test_two_devices_are_refused(spy):
    other = fc.asarray(A, device=spy().create().device())
    with pytest.raises(CaptureError, match="one device"):
        fc.to_static(lambda x: (x + 1, other + 1))(fc.asarray(A))


def test_a_bad_index_is_reported_on_replay():
    f = fc.to_static(lambda x, rows: x[rows] + 1)
    close(f(fc.asarray(A), fc.asarray([2])), A[[2]] + 1)
    with pytest.raises(IndexError, match="index 3"):
        f(fc.asarray(A), fc.asarray([3])).numpy()


def test_per_call_numbers_are_computed_on_every_call():
    numbers = iter(range(1, 9))

    @fc.to_static
    def f(x):
        n = per_call(int, next, numbers)
        return x * (1 / n) + n % 2, n

    for n in (1, 2, 3):
        result, given = f(fc.asarray(A))
        close(result, A / n + n % 2)
        assert given == n
    assert f.trace_count == 1
    with pytest.raises(CaptureError, match="changes from call to call"):
        fc.to_static(lambda x: x if per_call(int, next, numbers) else -x)(fc.asarray(A))


def test_methods_and_nested_functions_are_captured():
    class Scaled(nn.Module):
        def __init__(self, factor):
            self.factor = factor

        @fc.to_static
        def forward(self, x):
            return fc.to_static(fc.exp)(x) * self.factor

    first, second = Scaled(2), Scaled(3)
    for module in (first, second, first):
        close(module(fc.asarray(A)), np.exp(A) * module.factor)
    assert Scaled.forward.trace_count == 2


def test_a_captured_module_is_still_a_part_of_its_parent():
    model = nn.Sequential(fc.to_static(cache_size=4)(nn.Linear(4, 2)), nn.ReLU())
    assert list(model.named_parameters()) == ["0.weight", "0.bias"]
    assert model[0].eval() is model[0]
    twin = copy.deepcopy(model).to(dtype=fc.float64)
    model[0].bias = fc.zeros(2, dtype=fc.float32)
    weight, bias = (x.numpy() for x in twin.parameters())
    close(twin(fc.asarray(A, dtype=fc.float64)), np.maximum(A @ weight.T + bias, 0))
    close(model(fc.asarray(A)), np.maximum(A @ weight.T, 0))
    assert weight.dtype == np.float64


def network():
    random.seed(3)
    return nn.Sequential(
        nn.Conv2d(1, 3, 3, padding=1),
        nn.BatchNorm(3),
        functional.relu,
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Dropout(0.25),
        nn.Linear(12, 5),
    )


def train(capture, make_optimizer, half=None):
    model = network()
    optimizer = make_optimizer(model.parameters())

    def step(x, labels):
        optimizer.zero_grad()
        with amp.autocast(half):
            loss = functional.cross_entropy(model(x), labels)
        loss.backward()
        optim.clip_grad_norm(model.parameters(), 1.0)
        optimizer.step()
        return loss

    step, rng, losses = capture(step), np.random.default_rng(1), []
    for _ in range(6):
        x = fc.asarray(rng.normal(size=(8, 1, 4, 4)), dtype=fc.float32)
        losses.append(step(x, fc.asarray(rng.integers(5, size=8))).item())
        optimizer.learning_rate *= 0.7
    state = {
        **model.state_dict(),
        **optimizer.state_dict(),
        **random.default_generator.state_dict(),
    }
    return step, losses, state | {"grad": model.parameters()[-1].grad}


@pytest.mark.parametrize(
    ("make_optimizer", "half", "tolerance"),
    [
        (lambda p: optim.SGD(p, 0.1, momentum=0.9, weight_decay=0.01), None, 1e-5),
        (lambda p: optim.AdamW(p, 0.01, epsilon=1e-3), None, 1e-5),
        (lambda p: optim.SGD(p, 0.1), fc.float16, 5e-3),
    ],
)
def test_a_whole_training_step_is_one_graph(make_optimizer, half, tolerance):
    _, expected, state = train(lambda f: f, make_optimizer, half)
    step, losses, captured = train(fc.to_static, make_optimizer, half)
    assert step.trace_count == 1, step.trace_reason
    np.testing.assert_allclose(losses, expected, rtol=tolerance)
    for name, x in state.items():
        np.testing.assert_allclose(captured[name], x, rtol=tolerance, atol=tolerance, err_msg=name)


def test_training_and_evaluation_each_keep_their_trace():
    model, twin = network(), network()
    f, x = fc.to_static(model), fc.asarray(RNG.normal(size=(8, 1, 4, 4)), dtype=fc.float32)
    for training in (True, False, True, False):
        f.train(training), twin.train(training)
        random.seed(5)
        result = f(x)
        random.seed(5)
        close(result, twin(x).numpy())
    assert f.trace_count == 2


def test_gradients_accumulate_over_calls():
    w = leaf(B)
    f = fc.to_static(lambda x: fc.sum(x * w).backward())
    for count in (1, 2, 3):
        f(fc.asarray(A))
        close(w.grad, A * count)
    w.grad = None
    f(fc.asarray(B))
    close(w.grad, B)
    assert f.trace_count == 2


def test_an_argument_gets_its_own_gradient():
    @fc.to_static
    def f(x):
        fc.sum(x * x).backward()
        return x.grad

    for values in (A, B):
        x = leaf(values)
        close(f(x), 2 * values)
        close(x.grad, 2 * values)
    assert f.trace_count == 1


def test_backward_inside_reaches_what_was_computed_outside():
    f = fc.to_static(lambda y: fc.sum(y * y).backward())
    for values in (A, B):
        x = leaf(values)
        f(fc.exp(x))
        close(x.grad, 2 * np.exp(2 * values))


def test_gradients_flow_through_a_captured_function():
    w = leaf(B)
    f = fc.to_static(lambda y: (fc.tanh(y * w).T, fc.exp(w), y[0], fc.argmax(y)))
    for values in (A, B):
        x, w.grad = leaf(values), None
        first, second, row, position = f(x * 2)
        assert not position.requires_grad
        (fc.sum(first[1:]) + fc.sum(second) + fc.sum(row)).backward()
        slope = (1 - np.tanh(2 * values * B) ** 2) * [0, 1, 1, 1]
        close(w.grad, slope * 2 * values + np.exp(B))
        close(x.grad, slope * 2 * B + [[2], [0], [0]])
    assert f.trace_count == 1
    with fc.no_grad():
        assert not f(x)[0].requires_grad


def test_a_result_that_is_not_used_has_no_part_in_the_gradients():
    w = leaf(B)
    f = fc.to_static(lambda a: (a * 2, fc.sqrt(a)[::-1], w * a))
    a = leaf(np.zeros_like(A))
    fc.sum(f(a)[0]).backward()
    close(a.grad, np.full(A.shape, 2))
    assert w.grad is None
    doubled, _, product = f(a)
    fc.sum(doubled + product).backward()
    close(a.grad, 4 + B)


def test_backward_through_a_captured_function_checks_what_it_saved():
    w = leaf(B)
    f = fc.to_static(lambda: fc.sum(w * w))
    loss = f()
    loss.backward(retain_graph=True)
    loss.backward()
    close(w.grad, 4 * B)
    with pytest.raises(AutogradError, match="already been through"):
        loss.backward()
    loss = f()
    with fc.no_grad():
        w += 1
    with pytest.raises(AutogradError, match="changed in place"):
        loss.backward()


def test_a_write_by_a_graph_is_seen_by_autograd():
    x, w = fc.asarray(A), leaf(B)
    double = fc.to_static(lambda x: x.__imul__(2))
    double(x)
    loss = fc.sum(x * w)
    double(x)
    with pytest.raises(AutogradError, match="changed in place"):
        loss.backward()


def test_threads_run_one_graph_at_once():
    w = fc.asarray(RNG.normal(size=(64, 64)), dtype=fc.float32)
    freeze(w)
    f, results = fc.to_static(lambda x: fc.tanh(fc.tanh(x @ w) @ w + x)), {}
    inputs = RNG.normal(0, 0.1, size=(4, 20, 8, 64)).astype(np.float32)

    def work(number):
        with w.device.create_stream():
            results[number] = [f(fc.asarray(x)).numpy() for x in inputs[number]]

    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    expected = np.tanh(np.tanh(inputs @ w.numpy()) @ w.numpy() + inputs)
    np.testing.assert_allclose([results[number] for number in range(4)], expected, atol=1e-4)
    assert f.trace_count == 1


def test_tracing_takes_no_device_memory_and_replay_shares_buffers(spy):
    device = spy().create().device()
    x = fc.ones((512, 512), dtype=fc.float32, device=device)

    @fc.to_static
    def f(x):
        kept = [x]
        for _ in range(30):
            kept.append(functional.softmax(kept[-1]))
        return kept[-1]

    close(f(x), np.full(x.shape, 1 / 512))
    assert device.memory_stats().peak_allocated <= 4 * 512 * 512 * 4
    before = device.memory_stats().allocations
    f(x)
    assert device.memory_stats().allocations - before <= 3


def test_a_cache_is_updated_in_place(spy):
    device = spy().create().device()
    cache = fc.zeros((2, 1024, 256), dtype=fc.float32, device=device)

    @fc.to_static
    def f(row, position):
        fc.core.tensor.ops.scatter(cache[1], position, row, axis=0, out=cache[1])
        cache[0, 0] += 1

    for position in (3, 5):
        f(
            fc.full((1, 256), position, dtype=fc.float32, device=device),
            fc.asarray([[position]], device=device),
        )
    expected = np.zeros(cache.shape)
    expected[0, 0], expected[1, 3], expected[1, 5] = 2, 3, 5
    close(cache, expected)
    assert device.memory_stats().peak_allocated < 1.1 * cache.size * 4


@pytest.mark.parametrize("running", [True, False])
def test_planning_leaves_the_garbage_collector_as_it_was(running):
    x = fc.asarray([0.5], dtype=fc.float32)
    (gc.enable if running else gc.disable)()
    try:
        fc.to_static(fc.exp)(x)
        assert gc.isenabled() == running
        with pytest.raises(sdk.UnsupportedError):  # only the host has it
            fc.to_static(fc.nextafter)(x, x)
        assert gc.isenabled() == running
    finally:
        gc.enable()
