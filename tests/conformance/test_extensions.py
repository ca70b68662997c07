"""How reports and the configuration treat a compiler and a plugin's own ops."""

import pytest
from support import building, sample
from support.faults import FAULTS

import device_sdk as sdk
from device_sdk import conformance
from device_sdk.conformance import config
from device_sdk.conformance.cases import custom_ops
from device_sdk.conformance.harness.result import CaseFailed, Result
from device_sdk.conformance.report import model, render
from device_sdk.ops import PRIMITIVES
from device_sdk.ops.expression import Pattern

ONLY = {"compiler": "only"}


def edits_of(*names):
    return {old: new for f in FAULTS if f.name in names for old, new in f.edits.items()}


def test_ops_that_run_as_graphs_are_shown_as_such(specimen):
    run = conformance.check(
        str(specimen), ops=["tanh", "sin"], quick=True, rounds=0, options=ONLY, jobs=1
    )
    document = run.to_json()
    cell = document["ops"]["tanh"]["float32"]
    assert (cell["state"], cell["routes"].keys()) == ("compiled", {"graph", "trivial"})
    assert document["ops"]["sin"]["float32"]["reasons"] == ["the compiler does not know this op"]
    assert "Ops that pass, as compiled graphs: tanh\n" in render.as_text(document)
    assert '<td class="compiled"' in render.as_html(document)


@pytest.mark.heavy
def test_a_plugin_without_kernels_is_certified(specimen):
    run = conformance.check(str(specimen), quick=True, rounds=0, options=ONLY, require="graph")
    assert run.to_json()["failures"] == []
    assert (run.ok, run.level, run.levels) == (True, "graph", ("memory", "graph"))


@pytest.mark.heavy
def test_a_faulty_op_is_caught_in_a_graph_of_its_own_and_not_hidden_by_a_stored_binary(tmp_path):
    """Both builds have one version, and the second does not translate as the first did."""
    for edits in ({}, edits_of("one op is translated wrongly")):
        library = building.build_specimen(tmp_path, edits)
        run = conformance.check(str(library), case="round/float32/0", options=ONLY)
        assert (run.passed, run.failed) == ((0, 1) if edits else (1, 0))
    assert "it ran as a compiled graph" in run.to_json()["failures"][0]["fault"]


@pytest.mark.heavy
@pytest.mark.parametrize("first_line", sample(["instruction unused;", "uint32_t given ="], 1))
def test_a_compiler_that_declines_everything_is_not_certified(tmp_path, first_line):
    """In claim, or only in compile."""
    decline = 'return dsdk_fail(sink, DSDK_UNSUPPORTED, "not yet");'
    library = building.build_specimen(tmp_path, {first_line: decline + first_line})
    document = conformance.check(
        str(library), quick=True, rounds=0, options=ONLY, require="graph"
    ).to_json()
    assert (document["ok"], document["failed"], document["levels"]) == (False, 0, ["memory"])
    assert "THE COMPILER DECLINED EVERY GRAPH" in render.as_text(document)
    assert "declined every graph" in render.as_html(document)


@pytest.mark.heavy
def test_a_table_without_a_mandatory_function_is_refused(tmp_path):
    for slot, line in (("claim", ".claim = claim,"), ("read_clock", ".read_clock = read_clock,")):
        library = building.build_specimen(tmp_path / slot, {line: ""})
        with pytest.raises(sdk.PluginLoadError, match=slot):
            conformance.check(str(library), options=ONLY)


PRIMITIVE_RESULTS = [
    Result(f"{op}/float32/0", "passed", route="graph", core=True) for op in PRIMITIVES
]
DECLINED = Result("add/int32/0", "unsupported", core=True)
COMPILED = Result("graph/chain", "passed")


@pytest.mark.parametrize(
    ("results", "levels"),
    [
        ([], "memory kernels"),
        ([Result("softmax/float32/0", "passed", route="decomposition")], "memory kernels"),
        ([Result("acme.swish/float32/0", "passed", route="kernel")], "memory kernels fused"),
        (
            [COMPILED, Result("gelu/float32/0", "passed", route="graph")],
            "memory kernels fused graph",
        ),
        ([COMPILED, DECLINED], "memory graph"),
        ([Result("graph/table", "passed"), DECLINED], "memory"),
        ([COMPILED, Result("graph/binary", "expected_failure")], "memory kernels"),
        ([COMPILED, Result("profiler/times", "failed")], "memory"),
        ([COMPILED, Result("streams/many", "expected_failure")], ""),
    ],
)
def test_the_levels(results, levels):
    for required in config.LEVELS:
        unused = {"target": "", "options": {}, "config": None, "replay": None, "seconds": 0}
        run = model.Invocation(**unused, seed=0, mode="full", required=required)
        found = model.Report(run, {}, config.Config(), PRIMITIVE_RESULTS + results)
        assert found.levels == tuple(levels.split())
        assert found._level_met == (required in levels)


@pytest.mark.heavy
def test_a_custom_op_is_selected_declared_and_shown_like_any_other(tmp_path):
    library = str(
        building.build_specimen(tmp_path, edits_of("the custom kernel ignores its attribute"))
    )
    toml = tmp_path / "conformance.toml"
    entry = '[[expected_failure]]\nop = "specimen.{}"\ndtypes = ["float32"]\nreason = "erratum 9"'
    toml.write_text(entry.format("swish"))
    document = conformance.check(
        library, ops=["Specimen.Swish"], quick=True, rounds=0, config=toml, jobs=1
    ).to_json()
    assert document["ops"]["specimen.swish"]["float32"]["state"] == "expected_failure"
    assert (document["ok"], list(document["areas"])) == (True, ["custom"])
    assert "Expected to fail: specimen.swish (float32)" in render.as_text(document)
    assert '<th scope="row">specimen.swish</th>' in render.as_html(document)
    toml.write_text(entry.format("swosh"))
    with pytest.raises(sdk.InvalidArgumentError, match=r"Did you mean 'specimen\.swish'"):
        conformance.check(library, config=toml)


@pytest.mark.heavy
def test_a_malformed_op_table_fails_any_run_with_its_cause(tmp_path):
    library = str(
        building.build_specimen(tmp_path, {"sigmoid(multiply(x, b": "sigmod(multiply(x, b"})
    )
    for selection in ({"ops": ["tanh"]}, {"case": "specimen.swish/float32/0"}):
        (failure,) = conformance.check(library, quick=True, rounds=0, **selection).to_json()[
            "failures"
        ]
        assert failure["case"] == "custom/table"
        assert "there is no op 'sigmod'" in failure["message"]


PATTERNS = [
    ("add(matmul(x, w), b)", "linear(x, w, b)", True),
    ("relu(conv2d(x, w, b, stride=s))", "maximum(conv2d(x, w, b, stride=s), 0.0)", True),
    ("multiply(layer_norm(x, epsilon=e), w)", "layer_norm(x, w, epsilon=e)", True),
    ("divide(x, 1.41421)", "multiply(x, 0.707107)", True),
    ("bitwise_xor(a, bitwise_xor(a, b))", "b", True),
    ("gelu(x)", "gelu_tanh(x)", False),
    ("minimum(relu(x), 6.0)", "relu(x)", False),
    ("softmax(x, axis=a)", "softmax(x)", False),
    ("less(a, b)", "subtract(a, b)", False),
]


@pytest.mark.parametrize(("match", "replacement", "sound"), PATTERNS)
def test_patterns_of_any_form_are_evaluated(match, replacement, sound):
    pattern = Pattern.parse(match, replacement)
    if sound:
        assert custom_ops.check_pattern(pattern, {}, [0])
    else:
        with pytest.raises(CaseFailed, match="replacement"):
            custom_ops.check_pattern(pattern, {}, [0])
