"""Functions that cannot simply be replayed, and the effects that a replay has to repeat."""

import itertools
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.gradients import leaf

import framework_core as fc
from device_sdk import CaptureError
from framework_core import functional, nn, optim, random
from framework_core.graph import per_call

pytestmark = pytest.mark.filterwarnings("ignore::framework_core.graph.RetraceWarning")
X = np.random.default_rng(0).normal(size=(6, 2, 3)).astype(np.float32)


def both(program):
    """`program(capture)` gives the same numbers with to_static as without."""
    results = []
    for capture in (lambda f: f, fc.to_static):
        random.seed(0)
        results.append([np.asarray(x, np.float64) for x in program(capture)])
    for captured, expected in zip(results[1], results[0], strict=True):
        np.testing.assert_allclose(captured, expected, rtol=1e-4, atol=1e-6)


def test_output_and_logs_happen_on_every_call(capsys):
    log = []

    @fc.to_static
    def f(x):
        print("called")
        log.append(x.shape)
        return x + 1

    assert [f(fc.asarray(n)).item() for n in range(3)] == [1, 2, 3]
    assert capsys.readouterr().out == "called\n" * 3
    assert (log, f.trace_count, f.compile_count) == ([()] * 3, 3, 1)


def test_a_line_that_does_not_run_costs_nothing(capsys):
    verbose = False

    @fc.to_static
    def f(x):
        if verbose:
            print("called")
        return x + 1

    for verbose in (False, False, True, True, False):  # noqa: B007
        f(fc.ones(1))
    assert (capsys.readouterr().out, f.trace_count) == ("called\n" * 2, 3)


def test_the_clock_is_read_on_every_call():
    f = fc.to_static(lambda x: x * time.perf_counter_ns())
    for _ in range(3):
        assert time.perf_counter_ns() <= f(fc.asarray(1)).item() <= time.perf_counter_ns()


@pytest.mark.parametrize("dtype", [fc.float32, fc.float16, fc.int32])
def test_a_shared_graph_takes_numbers_as_eager_ops_do(dtype):
    def program(capture):
        numbers = iter([1, 2, 0, 3, 1, -1, 0.5, 2.0, -0.0, np.inf, True, np.float32(3)])

        @capture
        def f(x):
            n = next(numbers)
            return fc.where(x > n, x * n, fc.maximum(x, n)) + fc.full(3, n) + fc.asarray([n])

        return [f(fc.asarray([1, 2, 3], dtype=dtype)) for _ in range(12)]

    both(program)


def test_a_result_that_is_also_kept_is_the_same_tensor_with_its_tape():
    def program(capture):
        class Recurrent(nn.Module):
            def __init__(self):
                self.layer, self._hidden = nn.Linear(3, 3), fc.zeros((2, 3), dtype=fc.float32)

            def forward(self, x):
                self._hidden = fc.tanh(self.layer(x + self._hidden))
                return self._hidden

        model = Recurrent()
        f = capture(model)
        outputs = [f(fc.asarray(x)) for x in X]
        assert outputs[-1] is model._hidden
        fc.sum(outputs[-1] + outputs[1]).backward()
        return [*outputs, model.layer.weight.grad]

    both(program)


def test_a_hook_collects_activations_until_it_is_removed():
    def program(capture):
        hooks, seen, layer = [], {}, nn.Linear(3, 3)

        @capture
        def f(x):
            y = layer(x)
            for hook in hooks:
                hook(y)
            return functional.relu(y)

        results = [f(fc.asarray(X[0]))]
        hooks.append(lambda y: seen.setdefault("all", []).append(y[0]))
        results += [f(fc.asarray(x)) for x in X]
        hooks.clear()
        results.append(f(fc.asarray(X[0])))
        fc.sum(seen["all"][2]).backward()
        return [*results, *seen["all"], layer.weight.grad]

    both(program)


def test_an_argument_that_is_kept_still_shares_its_memory():
    kept = []
    f = fc.to_static(lambda x: kept.append(x[1:]))
    x = fc.asarray([1, 2, 3])
    f(x)
    x += 1
    assert kept[0].tolist() == [3, 4]


def test_a_schedule_and_accumulation_within_the_step():
    def program(capture):
        model, count, losses = nn.Linear(3, 3), 0, []
        optimizer = optim.AdamW(model.parameters(), 0.1)

        @capture
        def step(x):
            nonlocal count
            count += 1
            loss = functional.mse_loss(functional.dropout(model(x), 0.2), x)
            loss.backward()
            losses.append((loss.detach(), optimizer.learning_rate))
            if count % 2 == 0:
                optimizer.learning_rate = 0.1 / count
                optimizer.step()
                optimizer.zero_grad()

        for x in X:
            step(fc.asarray(x))
        return [*model.parameters(), *(float(x) for pair in losses for x in pair)]

    both(program)


def test_an_optimizer_that_counts_its_own_steps():
    class Decaying(optim.AdamW):
        def update(self, value, grad, state):
            super().update(value, grad / (1 + int(state["steps"])), state)

    def program(capture):
        w = leaf([1.0, 2.0])
        optimizer = Decaying([w], 0.1)
        step = capture(lambda: (optimizer.zero_grad(), fc.sum(w * w).backward(), optimizer.step()))
        for _ in range(4):
            step()
        return [w]

    both(program)


def test_an_optimizer_that_the_function_makes_starts_anew():
    def program(capture):
        @capture
        def adapt(x):
            w = fc.ones_like(x)
            w.requires_grad = True
            optimizer = optim.AdamW([w], 0.1)
            fc.sum(w * x).backward()
            optimizer.step()
            return w.detach()

        return [adapt(fc.asarray(x)) for x in X]

    both(program)


def test_arguments_that_the_function_changes():
    def program(capture):
        @capture
        def f(x, queue, counts):
            counts += 1
            return x * queue.pop()

        queue, counts = [1, 2, 2, 2], np.zeros(2)
        return [*(f(fc.ones(1), queue, counts) for _ in range(4)), counts, len(queue)]

    both(program)


def test_python_results_are_not_shared_between_calls():
    class Box:
        pass

    for make in (list, set, Box, lambda: np.zeros(2), lambda: iter([1]), lambda: lambda: 1):
        f = fc.to_static(lambda x, make=make: (x + 1, make()))
        results = [f(fc.ones(1))[1] for _ in range(3)]
        assert len(set(map(id, results))) == 3


def test_per_call_sees_a_loop_variable_as_it_was():
    rates = [1.0, 2.0, 4.0]

    @fc.to_static
    def f(x):
        for i in range(3):
            x = x + per_call(float, lambda: rates[i])  # noqa: B023
        return x

    assert [f(fc.zeros(1)).item() for _ in range(3)] == [7, 7, 7]


def test_per_call_may_use_state_that_cannot_be_compared():
    counter = itertools.count()
    f = fc.to_static(lambda x: x + per_call(int, lambda: next(counter)))
    assert [f(fc.zeros(1)).item() for _ in range(3)] == [0, 1, 2]
    assert f.trace_count == 1


def test_reading_what_per_call_changes_is_refused():
    log = []
    f = fc.to_static(
        lambda x: (
            x * per_call(int, lambda: log.append(0) or 1)  # the next line reads what this changes
            + len(log)
        )
    )
    assert f(fc.zeros(1)).item() == 1
    with pytest.raises(CaptureError, match="only through per_call"):
        f(fc.zeros(1))


def test_the_identity_of_an_argument_is_right_or_refused():
    special, last = fc.ones(1), None
    f = fc.to_static(lambda a, b: a * 2 if a is b or a is special else a)
    x = fc.ones(1)
    assert [f(x, x).item(), f(x, fc.ones(1)).item()] == [2, 1]
    with pytest.raises(CaptureError, match="`is` or `id`"):
        f(special, x)

    @fc.to_static
    def remember(x):
        nonlocal last
        is_same, last = x is last, x
        return x * is_same

    with pytest.raises(CaptureError, match="`is` or `id`"):
        remember(x)


def test_a_refusal_cannot_be_caught_within():
    @fc.to_static
    def f(x):
        try:
            return x * x.item()
        except Exception:
            return x

    with pytest.raises(CaptureError, match="not known"):
        f(fc.ones(1))


def test_a_refused_step_leaves_generators_and_optimizers_as_they_were():
    w = leaf([1.0])
    optimizer, before = optim.AdamW([w]), random.default_generator.counter

    @fc.to_static
    def step():
        fc.sum(w * random.uniform(1)).backward()
        optimizer.step()
        return w.item()

    with pytest.raises(CaptureError):
        step()
    assert (random.default_generator.counter, optimizer.state_dict()["0.steps"]) == (before, 0)


def test_the_default_device_is_state(monkeypatch):
    f = fc.to_static(lambda: fc.ones(1))
    f()
    monkeypatch.setenv("DEVICE_SDK_DEVICE", "absent")
    with pytest.raises(Exception, match="absent"):
        f()


def test_work_that_the_function_gives_another_stream_is_ordered_with_it():
    x = fc.zeros((256, 256), dtype=fc.float32)
    side = x.device.create_stream()

    @fc.to_static
    def f(x):
        with side:
            return x + 1

    fc.synchronize()
    for count in (1, 2, 3):
        with side:
            for _ in range(20):
                x @ x
            x += 1
        y = f(x)
        with side:
            assert (y.numpy() == count + 1).all()


def test_threads_share_a_function_that_changes_state():
    tickets, log, layer = itertools.count(), [], nn.Linear(3, 3)
    expected = layer(fc.asarray(X)).numpy()

    @fc.to_static
    def f(x, counts):
        y = layer(x)
        if counts:
            log.append((next(tickets), y))
            return y + log[-1][0], log[-1][0]
        return y, 0

    def work(number):
        barrier.wait()
        with fc.no_grad():
            for call in range(20):
                row = (number + call) % len(X)
                y, ticket = f(fc.asarray(X[row]), call % 2 == 0)
                np.testing.assert_allclose(y.numpy(), expected[row] + ticket, atol=1e-5)

    barrier, interval = threading.Barrier(8), sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(work, range(8)))
    finally:
        sys.setswitchinterval(interval)
    assert [ticket for ticket, _ in log] == list(range(80))
    assert not any(y._is_fake for _, y in log)
    assert f.trace_count == 81
