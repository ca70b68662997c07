import numpy as np
import pytest

import device_sdk as sdk
import framework_core as fc
from device_sdk._native import Layout
from framework_core.graph import located, passes
from framework_core.graph.ir import Graph
from framework_core.graph.verify import InvalidGraphError, verify

MATRIX = Layout(np.dtype("float32"), (2, 3))


def sample():
    graph = Graph(sdk.get_device("custom_cpu"))
    x = graph.input(MATRIX)
    y = graph.call("exp", x)
    total = graph.call("sum", graph.view(y, Layout(MATRIX.dtype, (3,)), 12))
    graph.add("graph.store", x, y)
    graph.outputs = [total]
    return graph


def test_the_text_shows_types_views_writes_and_origins():
    def f(x):
        with located("first\nline"):
            x[1] += fc.asarray([1.0, 2.0, 3.0], dtype=fc.float32)
            return fc.sum(x.T, axis=0)

    assert str(fc.to_static(f).graph(fc.ones((2, 3), dtype=fc.float32))).replace(
        "  // first line", " #"
    ) == (
        "graph(%0: float32[2,3]) on custom_cpu:0 {\n"
        "  %1 = graph.constant(data=[1.0, 2.0, 3.0]) : float32[3] #\n"
        "  %2 = graph.view(%0, offset=12) : float32[3] #\n"
        "  %3 = dsdk.add(%2, %1) : float32[3] #\n"
        "  %4 = graph.update(%0, %3, layout=float32[3], offset=12) : float32[2,3] #\n"
        "  %5 = graph.view(%4, offset=0) : float32[3,2]{1,3} #\n"
        "  %6 = dsdk.sum(%5, axes=0, keepdims=False) : float32[2] #\n"
        "  graph.store(%0, %4)\n"
        "  return %6\n"
        "}"
    )


def retype(graph):
    graph.operations[0].results[0].type = Layout(MATRIX.dtype, (3, 2))


def stray(graph):
    graph.operations[1].attributes["offset"] = 16


def store_to_a_result(graph):
    graph.operations[-1].operands.reverse()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda graph: graph.operations.reverse(), "not defined before it"),
        (lambda graph: graph.operations.append(graph.operations[0]), "another definition"),
        (lambda graph: graph.operations.append(graph.operations[-1]), "only once"),
        (lambda graph: graph.operations.pop(2), "an output is not defined"),
        (lambda graph: graph.operations[0].operands.append(1.0), "takes 1 operands"),
        (retype, "its results must be"),
        (stray, "is not within"),
        (store_to_a_result, "must be an input"),
    ],
)
def test_the_verifier_finds_what_is_wrong(damage, message):
    graph = sample()
    verify(graph)
    damage(graph)
    with pytest.raises(InvalidGraphError, match=message):
        verify(graph)


def test_an_op_of_an_unknown_dialect_is_refused():
    with pytest.raises(sdk.UnsupportedError, match=r"has no op 'acme\.swish'"):
        sample().add("acme.swish")


def test_a_pass_that_loses_a_side_effect_is_named(monkeypatch):
    monkeypatch.setenv("DEVICE_SDK_VALIDATE", "1")
    with pytest.raises(InvalidGraphError, match="after the pass careless: its side effects"):
        passes.optimize(sample(), [passes.Pass("careless", lambda graph: graph.operations.pop())])


def test_the_graph_is_dumped_after_each_pass(monkeypatch, tmp_path, capsys):
    def run():
        fc.to_static(lambda x: fc.exp(x) + fc.exp(x))(fc.ones(3))

    monkeypatch.setenv("DEVICE_SDK_DUMP_IR", str(tmp_path / "new folder"))
    run()
    files = sorted((tmp_path / "new folder").iterdir())
    assert [file.stem.split("-", 3)[3] for file in files] == [
        "capture",
        *(p.name for p in passes.PASSES),
    ]
    assert [file.read_text().count("dsdk.exp") for file in (files[0], files[-1])] == [2, 1]
    monkeypatch.setenv("DEVICE_SDK_DUMP_IR", "-")
    run()
    assert "after common-subexpressions\ngraph(%0" in capsys.readouterr().err
    monkeypatch.setenv("DEVICE_SDK_DUMP_IR", str(files[0]))
    with pytest.raises(sdk.InvalidArgumentError, match="DEVICE_SDK_DUMP_IR"):
        run()


def test_long_chains_need_no_deep_recursion():
    def f(x):
        constant = fc.ones(3)
        for _ in range(1500):
            x, constant = x + 1, constant + 1
        return x * constant

    assert fc.to_static(f)(fc.zeros(3)).tolist() == [1500 * 1501] * 3
