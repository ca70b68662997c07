"""Searches and histories catch bugs that single small calls do not show."""

import math

import numpy as np
import pytest
from support import building, sample
from support.hidden_faults import HIDDEN_FAULTS

import device_sdk as sdk
from device_sdk import conformance, dtypes
from device_sdk.conformance import cases
from device_sdk.conformance.harness import real_calls
from device_sdk.conformance.harness.forms import Form
from device_sdk.ops import CATALOGUE, sample_values
from device_sdk.ops.sampling import FURTHER_VALUES, Draw

EVERYDAY = ("matmul drops K past 4,096", "every 17th launch is lost", "the workspace is too small")


def cases_of(fault):
    """Those of the run that the fault's group names: a case, or every round of a search."""
    op = cases.group_of(fault.group)
    run = cases.select([op], quick=fault.needs != "full", own_ops=[op])
    return [case for case in run if case.partition("-")[0] == fault.group]


def test_each_fault_applies_and_has_a_case():
    sources = {path.name: path.read_text() for path in building.SPECIMEN.iterdir()}
    for fault in HIDDEN_FAULTS:
        assert building.edited(sources, fault.edits) != sources
        assert cases_of(fault), fault.name


@pytest.mark.parametrize(
    "fault",
    [fault for fault in HIDDEN_FAULTS if fault.name in EVERYDAY]
    + [
        pytest.param(fault, marks=pytest.mark.heavy)
        for fault in sample((fault for fault in HIDDEN_FAULTS if fault.name not in EVERYDAY), 8)
    ],
    ids=lambda fault: fault.name,
)
def test_the_fault_is_caught(fault, tmp_path):
    library = str(building.build_specimen(tmp_path, fault.edits))
    runs = (
        conformance.check(library, case=case, seed=seed, jobs=1).to_json()["failures"]
        for seed in range(20 if fault.needs == "runs" else 1)
        for case in cases_of(fault)
    )
    failures = next(filter(None, runs), None)
    assert failures
    assert fault.hint in failures[0]["fault"], failures[0]


@pytest.mark.heavy
def test_the_sound_specimen_passes_the_cases_that_catch_the_faults(specimen):
    groups = sample(sorted({cases.group_of(fault.group) for fault in HIDDEN_FAULTS}), 4)
    assert conformance.check(str(specimen), ops=groups, quick=True).to_json()["failures"] == []


@pytest.mark.parametrize("own_ops", [["add", "matmul"], CATALOGUE])
def test_a_quick_run_is_part_of_the_full_run_and_a_narrowed_one_of_both(own_ops):
    quick, full = (set(cases.select(quick=x, own_ops=own_ops)) for x in (True, False))
    assert set(cases.select(["matmul"], quick=True, own_ops=own_ops)) < quick < full
    assert {cases.group_of(case) for case in full if cases.is_search(case)} <= set(own_ops)
    assert "matmul/float32/mixtures-1" in quick


def test_the_user_can_set_the_rounds(specimen):
    def searches(rounds):
        return [*filter(cases.is_search, cases.select(own_ops=["sum"], rounds=rounds))]

    assert searches(0) == []
    assert "sum/float32/limits-20" in searches(20)
    assert cases.check_case("SUM/float32/limits-20", {}) == "sum/float32/limits-20"
    for wrong in ("sum/float32/limits-0", "sum/bool/limits-1", "sum/float32/limit-1"):
        with pytest.raises(sdk.InvalidArgumentError, match="there is no case"):
            cases.check_case(wrong, {})
    with pytest.raises(sdk.InvalidArgumentError, match="rounds"):
        conformance.check(str(specimen), rounds=-1)


@pytest.mark.parametrize("name", CATALOGUE)
def test_every_sampler_takes_any_extents_and_values(name):
    op, rng = CATALOGUE[name], np.random.default_rng(0)
    dtype = dtypes.float32 if dtypes.float32 in op.dtypes else op.dtypes[0]
    for values in FURTHER_VALUES:
        form = Form(op, dtype, values, rng, {})
        choices = form.choices(rng.integers(1, 5, len(form)).tolist())
        operands, keywords = op.sample(Draw([1], "any", values, form.turn, choices), dtype)
        assert all(x.size for x in op.evaluate(*operands, **keywords))


def test_a_form_knows_what_a_product_costs():
    form = Form(CATALOGUE["matmul"], dtypes.float32, "plain", np.random.default_rng(0), {}, rank=2)
    m, k, n = 100, 2000, 30
    assert form.cost([m, k, n]) == pytest.approx(m * k + k * n + 3.5 * m * n + m * k * n / 24)
    assert form.fitted([4096, 65537, 4096], 2**20, keep=1)[1] == 65537
    assert form.cost(form.fitted([4096, 65537, 4096], 2**20, keep=1)) <= 2**20


def test_a_sweep_has_every_finite_half():
    values = sample_values.sweep(
        np.random.default_rng(0), (2**16,), dtypes.float16, signalling=True
    )
    assert np.unique(values[np.isfinite(values)].view(np.uint16)).size == 2**16 - 2**11


@pytest.mark.parametrize("name", ["matmul", "conv2d", "conv2d_input_grad", "attention", "take"])
def test_real_calls_can_be_cut_to_a_budget(name):
    op, draw = CATALOGUE[name], Draw([0], "any", "plain")
    calls = real_calls.calls_of(op)[::3]
    cut = [real_calls.fitted(op, dtypes.float32, call, draw, 2**20) for call in calls]
    assert sum(map(bool, cut)) >= 0.7 * len(calls) > 0
    assert all(math.prod(shape) <= 2**20 for x in cut if x for shape in x.shapes if shape)
