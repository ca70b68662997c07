from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import models, python
from support.models import parsed

import device_sdk as sdk
import framework_core as fc
from framework_core.onnx import load

IDS = np.arange(6).reshape(2, 3)


@pytest.fixture(scope="module")
def encoder():
    return load(models.tiny_encoder())


@settings(max_examples=15)
@given(batch=st.integers(1, 3), length=st.integers(1, 40))
def test_dynamic_shapes_match_onnx_runtime(encoder, batch, length):
    ids = np.random.default_rng(length).integers(0, 20, (batch, length))
    (expected,) = models.onnxruntime_outputs(models.tiny_encoder(), {"ids": ids})
    np.testing.assert_allclose(encoder.run({"ids": ids})["hidden"].numpy(), expected, atol=1e-5)


def test_arrays_lists_and_tensors_are_inputs(encoder):
    expected = encoder.run({"ids": IDS})["hidden"].numpy()
    for ids in (IDS.tolist(), fc.asarray(IDS), np.asfortranarray(IDS), IDS.astype(">i8")):
        np.testing.assert_array_equal(encoder.run({"ids": ids})["hidden"].numpy(), expected)


@pytest.mark.parametrize(
    ("feed", "kind", "text"),
    [
        ({"id": IDS}, ValueError, "Did you mean 'ids'"),
        ({}, ValueError, r"missing inputs: ids \(int64\[batch,length\]\)"),
        ({"ids": IDS[0]}, ValueError, r"must be int64\[batch,length\], not int64\[3\]"),
        ({"ids": IDS * 1.0}, TypeError, "not float64"),
        ({"ids": [[0.5, 1.0]]}, TypeError, "not float64"),
        ({"ids": [[1], [2, 3]]}, ValueError, "the input 'ids' must be"),
        ([IDS], TypeError, "a dict by name"),
        ({"ids": IDS + 15}, IndexError, "take"),
    ],
)
def test_a_wrong_input_is_explained(encoder, feed, kind, text):
    with pytest.raises(kind, match=text):
        encoder.run(feed)["hidden"].numpy()


def test_outputs_share_no_memory_with_inputs_or_weights():
    model = load(
        parsed("(float[2] x) => (y, z) <float[2] w = {1, 2}> {y = Identity(x) z = Identity(w)}")
    )
    x = fc.asarray([3, 4], dtype=fc.float32)
    for _ in range(2):
        results = model.run({"x": x})
        assert [result.tolist() for result in results.values()] == [[3, 4], [1, 2]]
        for result in results.values():
            result += 1


def test_two_outputs_share_no_memory():
    model = load(parsed("(float[2] x) => (y, z) {y = Neg(x) z = Identity(y)}"))
    y, z = model.run({"x": [1, 2]}).values()
    y += 1
    assert z.tolist() == [-1, -2]


def test_an_input_with_an_initializer_may_be_given():
    model = load(parsed("(float[2] x, float[2] w = {1, 2}) => (y) {y = Mul(x, w)}"))
    assert list(model.inputs) == ["x"]
    for feed, expected in (({}, [3, 6]), ({"w": [5, 0]}, [15, 0]), ({}, [3, 6])):
        assert model.run({"x": [3, 3], **feed})["y"].tolist() == expected


def test_several_threads_run_one_model():
    model = load(models.tiny_encoder())
    feeds = [{"ids": (IDS[:, : 1 + i % 3] + i) % 20} for i in range(12)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda feed: model.run(feed)["hidden"].numpy(), feeds * 5))
    for i, feed in enumerate(feeds):
        (expected,) = models.onnxruntime_outputs(models.tiny_encoder(), feed)
        np.testing.assert_allclose(results[i :: len(feeds)], [expected] * 5, atol=1e-5)


def test_an_old_opset_serves_for_operators_that_have_not_changed():
    model = load(parsed("(float[2] x) => (y) {y = Relu(x)}", opset=6))
    assert model.run({"x": [-1, 2]})["y"].tolist() == [0, 2]


@pytest.mark.parametrize(
    ("body", "opset", "text"),
    [
        ("y = Add(x, x)", 6, "operators: Add in opset 6$"),
        ("y = Gelu(x)", 13, "operators: Gelu in opset 13$"),
        ("y = Relu(x)", 99, "opset 99 is newer"),
        ("y = Cast <to = 8> (x)", 13, r"\(Cast\).*type STRING"),
    ],
)
def test_what_is_unsupported_is_refused_at_load(body, opset, text):
    with pytest.raises(sdk.UnsupportedError, match=text):
        load(parsed(f"(float[2] x) => (y) {{{body}}}", opset))


@pytest.mark.parametrize(
    ("body", "text"),
    [
        ("y = Relu(q)", "reads 'q'"),
        ("z = Relu(x)", "nothing makes the output 'y'"),
        ("y = Relu(x, x)", "cannot have 2 inputs"),
        ("y = Gemm(x, , x)", "the input B is missing"),
        ("y = Concat(x, x)", "the attribute axis is missing"),
        ("y = Softmax <axes = 0> (x)", "Did you mean 'axis'"),
        ("y = Softmax <axis = 0.5> (x)", "axis must be of type INT"),
        ("y = Transpose <perm = [3]> (x)", r"node 0 \(Transpose\)"),
        ('y = Einsum <equation = "i->j"> (x)', "output label"),
        ("y = Conv(x, x)", "does not suit"),
    ],
)
def test_an_invalid_graph_is_explained(body, text):
    with pytest.raises(sdk.Error, match=text):
        load(parsed(f"(float[2] x) => (y) {{{body}}}")).run({"x": [1, 2]})


def test_a_damaged_name_of_an_axis_is_explained(tmp_path):
    data = parsed("(float[batch] x) => (y) { y = Relu(x) }").SerializeToString()
    (tmp_path / "model.onnx").write_bytes(data.replace(b"batch", b"b\xfftch"))
    with pytest.raises(sdk.InvalidArgumentError, match=r"input 'x' .* not UTF-8"):
        load(tmp_path / "model.onnx")


def test_a_missing_extra_is_named():
    source = "import sys; sys.modules['onnx'] = None; import framework_core.onnx"
    assert 'the "onnx" extra' in python(source, status=1).stderr
