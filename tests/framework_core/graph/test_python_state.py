"""Programs that read and change Python state do under to_static what they do without it."""

import abc
import numbers
import os
import sys
import types
from unittest import mock

import numpy as np
import pytest
from support import SAMPLED, stateful

import framework_core as fc
from framework_core import functional, random

pytestmark = pytest.mark.filterwarnings("ignore::framework_core.graph.RetraceWarning")


def run(choices, events, capture):
    module = types.ModuleType("program")
    module.capture, results = capture, []
    with mock.patch.dict(os.environ):
        exec(stateful.program(choices), vars(module))
        f = capture(module.f)
        for number, event in enumerate(events):
            if event:
                module.meddlers[event[0]](event[1])
            results.append(f(fc.asarray([1.0, number])).tolist())
        return f, results, module.observe()


def compare(choices, events):
    _, expected, state = run(choices, events, lambda f: f)
    f, results, captured_state = run(choices, events, fc.to_static)
    np.testing.assert_allclose(results, expected, rtol=1e-12, err_msg=str(choices))
    assert captured_state == state, choices
    return f


EVENTS = [None, None, (0, 3.0), None, (0, 4.0), None]


@pytest.mark.parametrize("holder", stateful.HOLDERS)
def test_a_change_from_outside_is_noticed_and_only_that_traces_again(holder):
    f = compare([(holder, "scales", "call")], EVENTS)
    if stateful.HOLDERS[holder].replays:
        assert f.trace_count == 3, f.trace_reason
    assert f.compile_count <= 2


@pytest.mark.parametrize("route", stateful.ROUTES)
def test_state_is_followed_by_every_route(route):
    f = compare([("attribute", "scales", route)], EVENTS)
    assert f.trace_count == 3, f.trace_reason


@pytest.mark.parametrize("source", stateful.SOURCES)
def test_a_source_of_new_values_is_not_frozen(source):
    compare([(source, "scales", "call")], EVENTS)


@pytest.mark.parametrize("base", [abc.ABCMeta("Base", (), {}), numbers.Number])
@pytest.mark.parametrize("check", [isinstance, issubclass])
def test_registering_with_an_abstract_class_is_noticed(base, check):
    kind = type("Kind", (), {})
    subject = kind() if check is isinstance else kind
    f = fc.to_static(lambda x: x * (2 if check(subject, base) else 3))
    assert [f(fc.ones(())).item() for _ in range(2)] == [3, 3]
    base.register(kind)
    assert [f(fc.ones(())).item() for _ in range(2)] == [2, 2]
    assert f.trace_count == 2, f.trace_reason


def test_a_computed_attribute_name_does_not_stop_the_replay_of_random_draws(monkeypatch):
    layers = [types.SimpleNamespace(rate=0.5)]

    def drop(x, name="rate"):
        return functional.dropout(x, getattr(layers[0], name))

    def draws(function):
        monkeypatch.setattr(random, "default_generator", random.Generator(1))
        return [function(fc.ones(64)).tolist() for _ in range(3)]

    f = fc.to_static(drop)
    for traces in (1, 2):
        assert draws(f) == draws(drop)
        assert f.trace_count == traces, f.trace_reason


def test_a_generator_that_is_read_by_a_computed_name_is_not_frozen():
    def draw(x, name="counter"):
        return x * getattr(random.default_generator, name) + random.uniform(())

    def draws(function):
        random.seed(1)
        return [function(fc.ones(())).item() for _ in range(3)]

    assert draws(fc.to_static(draw)) == draws(draw)


@pytest.mark.parametrize("seed", range(60))
def test_random_programs(seed):
    compare(*stateful.choose(seed))


@pytest.mark.parametrize("seed", range(60, 70))
def test_random_programs_under_a_debugger(seed):
    previous = sys.gettrace()
    sys.settrace(lambda *_: None)
    try:
        compare(*stateful.choose(seed))
    finally:
        sys.settrace(previous)


@pytest.mark.heavy
def test_many_random_programs():
    for seed in range(100, 200 if SAMPLED else 5000):
        compare(*stateful.choose(seed))
