"""The suite holds a plugin to exactly what its profile declares, and says what it should."""

import numpy as np
import pytest
from support import building, deviant, device_sdk

import framework_core as fc
from device_sdk import conformance, porting
from device_sdk.conformance.report import render
from device_sdk.ops import CATALOGUE
from device_sdk.ops.deviations import Deviations
from device_sdk.verify import compare, propagation
from device_sdk.verify.subgraph import Input, Node, Output, Read, Subgraph

NAN, INF, WIDE = np.nan, np.inf, 2**40
DECLARED = compare.NumericProfile(deviations=Deviations(**deviant.HONEST))


def judged(name, operands, result, profile=DECLARED, **keywords):
    op = CATALOGUE[name]
    signature, inputs = op.lower([*map(np.array, operands)], keywords)
    out = signature.outputs[0]
    actual = np.array(result, out.dtype).reshape(out.shape)
    return compare.check(op, signature, inputs, [actual], profile)


@pytest.mark.parametrize(
    ("name", "operands", "keywords", "right"),
    [
        ("maximum", [[NAN, 1.0], [0.0, 2.0]], {}, 2),
        ("max", [[[1.0, NAN], [1.0, INF]]], {"axes": 1}, INF),
        ("argmax", [[[1.0, NAN], [1.0, 2.0]]], {"axis": 1}, 1),
        ("gelu", [[INF, NAN]], {}, NAN),
        ("add", [[2**31 - 1, 2**31 - 2], [1, 1]], {}, 2**31 - 1),
        ("subtract", [[WIDE, -1], [WIDE, 2**31 - 1]], {}, -(2**31)),
        ("sum", [[[2**31 - 1, 5, -5], [2**24, 1, 0]]], {"axes": 1}, 2**24 + 1),
        ("take", [[WIDE, 3], [0, 1]], {}, 3),
        ("where", [[True, False], [WIDE, WIDE], [3, 3]], {}, 3),
        ("bitwise_right_shift", [[8, 8], [32, 1]], {}, 4),
    ],
)
def test_only_the_covered_element_is_excused(name, operands, keywords, right):
    assert not judged(name, operands, [77, right], **keywords)
    assert judged(name, operands, [77, 77], **keywords).wrong.ravel().tolist() == [False, True]


def test_an_op_that_is_not_named_is_not_excused_and_the_failure_names_it():
    assert "`drops_nan: argmin`" in judged("argmin", [[1.0, NAN]], 0).summary
    assert not judged("argmin", [[1.0, 2.0]], 1).advice


@pytest.mark.parametrize(
    ("name", "operands", "result", "advice"),
    [
        ("add", [[WIDE], [1]], [1], "`narrows_int64`"),
        ("add", [np.float32([1e-40]), np.float32([0])], [0], "`flushes_subnormals`"),
        ("matmul", [np.float32([[1.0001]]), np.float32([[1]])], [1], "`matmul_fraction_bits=10`"),
        ("matmul", [np.float32([[1.003]]), np.float32([[1]])], [1], "`matmul_fraction_bits=7`"),
        ("add", [[1.0], [1e-12]], [1], "`has_float64=False`"),
        ("relu", [[NAN, 1e-310]], [0, 0], "`flushes_subnormals` and `drops_nan: relu`"),
    ],
)
def test_a_failure_suggests_what_would_explain_it(name, operands, result, advice):
    assert advice in judged(name, operands, result, compare.NumericProfile()).summary


@pytest.mark.parametrize(("first", "odd"), [("relu", NAN), ("negative", WIDE)])
def test_in_a_graph_only_what_depends_on_a_covered_element_is_excused(first, odd):
    x = np.array([[odd, 1], [2, 3]])
    (layout,) = CATALOGUE[first].lower([x], {})[0].outputs
    reads = [Read(number, layout) for number in range(3)]
    nodes = (
        Node(CATALOGUE[first], {}, (reads[0],), (layout,)),
        Node(CATALOGUE["matmul"], {}, (reads[2], reads[1]), (layout,)),
    )
    graph = Subgraph((Input(layout),) * 2, nodes, (Output(3),))
    inputs, last = [x, np.ones_like(x)], CATALOGUE[first].evaluate(x)[0][1].sum()
    excused = np.array([[5, 5], [last, last]], x.dtype)
    assert not propagation.judge(graph, inputs, [excused], DECLARED)
    assert propagation.judge(graph, inputs, [excused * 0 + 7], DECLARED)
    assert (
        "declare `" in propagation.judge(graph, inputs, [excused], compare.NumericProfile()).summary
    )


def check(declares, **keywords):
    return conformance.check(deviant.__file__, options={"declares": declares}, jobs=1, **keywords)


def test_the_device_passes_with_its_declarations_and_is_told_of_them_without():
    selected = {"ops": ["maximum", "clip"], "quick": True}
    report = check("honest", **selected)
    assert (report.failed, report.unsupported) == (0, 0)
    failures = check("nothing", **selected).to_json()["failures"]
    advice = {x["message"].partition("declare ")[2] for x in failures if "maximum" in x["case"]}
    assert advice == {
        f"`{x}` in the device's profile" for x in ("narrows_int64", "drops_nan: maximum")
    }


def test_a_name_that_is_no_op_fails():
    (failure,) = check("misspelt", case="abi/device_info").to_json()["failures"]
    assert "'maximun', which is no op" in failure["message"]


@pytest.mark.heavy
def test_reports_show_the_declarations_and_flag_those_that_are_not_needed():
    report = check("too_much", quick=True, rounds=0)
    document = report.to_json()
    assert (document["failures"], document["level"]) == ([], "graph")
    assert document["unneeded_declarations"] == ["flushes_subnormals", "drops_nan: tanh"]
    assert "int64 computed in 32 bits" in render.level_text(document)
    for text in (render.as_text(document), render.as_html(document), render.as_junit(report)):
        assert "flushes_subnormals, drops_nan: tanh" in text


def test_compare_suggests_a_declaration_and_its_replay_passes_with_it(tmp_path):
    device, _ = deviant.create("compiler", profile={})
    with (
        pytest.raises(porting.MismatchError, match="`drops_nan: maximum`") as caught,
        porting.compare(device, folder=tmp_path),
    ):
        fc.maximum(fc.asarray([NAN], device=device), 1)
    assert check("nothing", replay=caught.value.path).failed == 1
    assert check("honest", replay=caught.value.path).passed == 1
    honest, _ = deviant.create("compiler")
    with porting.compare(honest, folder=None):
        assert np.isnan(fc.maximum(fc.asarray([NAN], device=honest), 1).item())


def test_a_plugin_in_c_declares_the_same_and_list_shows_it(tmp_path):
    fields = '.flags = DSDK_DEVICE_NARROWS_INT64, .drops_nan = "maximum dsdk.relu"'
    library = building.build_specimen(tmp_path, {".alignment = 64": f".alignment = 64, {fields}"})
    listed = device_sdk("list", env={"DEVICE_SDK_PLUGINS": library}).stdout
    assert "declares: int64 computed in 32 bits; NaN dropped by maximum, relu" in listed
