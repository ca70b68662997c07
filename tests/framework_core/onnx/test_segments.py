"""What is traced, what is fused, and what is compiled again."""

import numpy as np
import pytest
from support import models
from support.models import parsed

import device_sdk as sdk
import framework_core as fc
from framework_core.onnx import load

X = np.arange(6, dtype=np.float32)
DENSE = """(float[n, 2] x) => (y) <float[2, 2] w = {1, 2, 3, 4}, float[2] b = {1, -20}> {
    product = MatMul(x, w)
    shifted = Add(product, b)
    y = Relu(shifted)
}"""


def test_a_model_is_one_graph_for_all_shapes():
    model = load(models.tiny_encoder())
    (a,), (b,), (c,) = (model.graphs({"ids": ids}) for ids in ([[1, 2]], [[1, 2, 3]], [[5, 0]]))
    assert a is c
    assert a is b


def test_nodes_are_fused_unless_optimization_is_off():
    feed = {"x": [[1, 1], [0, 2]]}
    fused, plain = load(parsed(DENSE)), load(parsed(DENSE), optimize=False)
    (graph,) = fused.graphs(feed)
    assert "linear" in str(graph)
    assert "matmul" not in str(graph)
    assert plain.graphs(feed) == []
    assert fused.run(feed)["y"].tolist() == plain.run(feed)["y"].tolist() == [[5, 0], [7, 0]]


def test_a_shape_that_is_an_input_specialises_the_graph():
    model = load(
        parsed("""(float[6] x, int64[2] s) => (y) {
        rows = Reshape(x, s)
        y = ReduceMax <axes = [1]> (rows)}""")
    )
    for shape in ([2, 3], [3, 2], [2, 3]):
        result = model.run({"x": X, "s": shape})["y"]
        assert result.tolist() == X.reshape(shape).max(1, keepdims=True).tolist()


def test_a_size_that_depends_on_the_data_is_never_stale():
    model = load(parsed("(float[6] x) => (y) {t = Relu(x) i = NonZero(t) y = Neg(i)}"))
    for x in (X, X - 3, 3 - X, -X):
        assert model.run({"x": x})["y"].tolist() == [(-np.flatnonzero(x > 0)).tolist()]


def test_a_loop_is_not_compiled_again_in_each_iteration():
    model = load(
        parsed("""(float[m] x, int64 n) => (y, z)
        <int64[1] one = {1}, int64 step = {1}, int64 two = {2}, float[1] zero = {0}> {
        y, z = Loop (n, , zero) <body = b (i, c, s) => (c, t, doubled) {
            start = Reshape(i, one)
            end = Add(start, one)
            item = Slice(x, start, end)
            t = Add(s, item)
            limit = Add(i, two)
            pair = Range(i, limit, step)
            doubled = Add(pair, pair)
        }>}""")
    )
    x = np.arange(200, dtype=np.float32)
    few, many = (len(model.graphs({"x": x, "n": n})) for n in (3, 200))
    assert 0 < few == many
    y, z = model.run({"x": x, "n": 200}).values()
    assert y.tolist() == [x.sum()]
    assert z.tolist() == [[2 * i, 2 * i + 2] for i in range(200)]


def test_a_loop_whose_state_grows_stops_compiling():
    model = load(
        parsed("""(int64 n) => (y) <int64[1] start = {7}, int64[1] one = {1}> {
        y = Loop (n, , start) <body = b (i, c, s) => (c, t) {
            item = Reshape(i, one)
            t = Concat <axis = 0> (s, item)
        }>}""")
    )
    assert 0 < len(model.graphs({"n": 100})) < 12
    assert model.run({"n": 100})["y"].tolist() == [7, *range(100)]


def test_a_model_can_be_part_of_a_captured_function():
    model = load(parsed(DENSE))
    function = fc.to_static(lambda x: model.run({"x": x * 2})["y"] + 1)
    for row, expected in (([1, 1], [10, 1]), ([0, 3], [20, 5])):
        assert function(fc.asarray([row], dtype=fc.float32)).tolist() == [expected]
    assert function.trace_count == 1


def test_a_captured_function_refuses_a_model_that_needs_values():
    model = load(parsed("(float[6] x) => (y) {y = NonZero(x)}"))
    with pytest.raises(sdk.CaptureError, match="NonZero"):
        fc.to_static(lambda x: model.run({"x": x}))(fc.asarray(X))
