"""The search, on formulas that stand in for a training command."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from device_sdk import InvalidArgumentError
from device_sdk.tuner.search import Search
from device_sdk.tuner.space import ParallelLayout, Space
from device_sdk.tuner.trials import Result


@given(st.integers(1, 12), st.integers(1, 24), st.integers(1, 6), st.integers(1, 6))
def test_the_space_is_every_layout_that_divides(devices, batch, heads, layers):
    expected = {
        (data, tensor, pipeline, micro, recompute)
        for data, tensor, pipeline in itertools.product(range(1, devices + 1), repeat=3)
        if data * tensor * pipeline == devices and heads % tensor == layers % pipeline == 0
        for micro, recompute in itertools.product(range(1, batch + 1), (False, True))
        if batch % (data * micro) == 0
    }
    space = Space(devices, batch, heads=heads, layers=layers)
    if expected:
        assert sorted(space.layouts()) == sorted(expected)
    else:
        with pytest.raises(InvalidArgumentError, match="no layout to try"):
            space.layouts()


def transformer(batch, state, activations, launch, link, limit):
    """Memory and time as Megatron's papers model them, with a fixed cost for each micro-batch."""

    def trial(x):
        count, share = batch // (x.data * x.micro_batch), x.tensor * x.pipeline
        held = x.micro_batch * min(x.pipeline, count) * (0.2 if x.recompute else 1)
        peak = int((state + activations * held) / share)
        each = (launch + x.micro_batch / x.tensor) / x.pipeline * (4 / 3 if x.recompute else 1)
        each += link * x.micro_batch * (x.tensor > 1)
        time = (count + x.pipeline - 1) * each + link * (x.data > 1) / share
        return Result("ok", time, peak) if peak <= limit else Result("out of memory")

    return trial


@given(
    st.sampled_from([1, 2, 4, 8]),
    st.tuples(st.integers(100, 4000), st.integers(10, 1000), st.floats(0, 8), st.floats(0, 2)),
    st.booleans(),
    st.booleans(),
)
def test_pruning_never_loses_the_best(devices, model, is_told, maximize):
    space, times = Space(devices, 64), transformer(64, *model, limit=1000)

    def trial(layout):
        result = times(layout)
        return result._replace(metric=1 / result.metric) if maximize and result.metric else result

    search = Search(space, maximize, *(1000, model[0]) * is_told)
    search.run(trial)
    fitting = [x.metric for x in map(times, space.layouts()) if x.status == "ok"]
    assert [times(x).metric for x in search.ranking()[:1]] == pytest.approx(sorted(fitting)[:1])
    assert search.results.keys() == set(space.layouts())
    for layout, result in search.results.items():
        if result.status == "pruned" and not any(x in result.note for x in ("slower", "fits")):
            assert times(layout).status == "out of memory", (layout, result)


def test_each_reason_to_prune_saves_trials():
    search = Search(Space(4, 64), memory_limit=1000, state=1200)
    search.run(transformer(64, 1200, 150, 1, 0.1, limit=1000))
    notes = {layout: result.note for layout, result in search.results.items()}
    assert notes[4, 1, 1, 1, False].startswith("its share of the state")
    assert notes[2, 2, 1, 8, False].startswith("it would need about")
    assert notes[2, 2, 1, 4, True] == "a micro-batch of 4 fits without recomputation"
    assert notes[1, 1, 4, 32, True].endswith("was slower than a smaller one")
    assert sum(x.status != "pruned" for x in search.results.values()) < len(notes) / 2

    blind = Search(Space(2, 64, data=[2]))
    blind.run(transformer(64, 500, 150, 1, 0.1, limit=1000))
    assert blind.results[2, 1, 1, 8, False].note == "a micro-batch of 4 ran out of memory"
    assert blind.ranking()[0] == ParallelLayout(2, 1, 1, 16, True)


def test_a_peak_over_the_limit_rules_a_layout_out_even_if_it_ran():
    search = Search(Space(1, 2, recompute=[False]), memory_limit=150, exhaustive=True)
    search.run(lambda x: Result("ok", 1 / x.micro_batch, 100 * x.micro_batch))
    assert [x.micro_batch for x in search.ranking()] == [1]
