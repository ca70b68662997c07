import numpy as np
import onnx
import onnx.parser
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import models, python

import device_sdk as sdk
import framework_core as fc
from framework_core.onnx import load

IDS = np.arange(6).reshape(2, 3)


@pytest.fixture(scope="module")
def encoder():
    return load(models.tiny_encoder())


def parsed(text, opset=13):
    return onnx.parser.parse_model(f'<ir_version: 7, opset_import: ["" : {opset}]> g {text}')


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


def test_all_unsupported_operators_are_named_at_load():
    model = parsed("(float[2] x) => (z) {y = Det(x) w = acme.Magic(y) z = Einsum(w)}")
    with pytest.raises(sdk.UnsupportedError, match=r"Det, Einsum, acme\.Magic"):
        load(model)
    with pytest.raises(sdk.UnsupportedError, match="opset 6"):
        load(parsed("(float[2] x) => (y) {y = Relu(x)}", opset=6))


def test_an_invalid_graph_is_explained():
    with pytest.raises(ValueError, match="reads 'q'"):
        load(parsed("(float[2] x) => (y) {y = Relu(q)}"))
    model = load(parsed("(float[2] x) => (y) {y = Concat(x, x) z = Transpose <perm = [3]> (y)}"))
    with pytest.raises(sdk.Error, match=r"node \d \((Concat|Transpose)\)"):
        model.run({"x": [1, 2]})


@pytest.mark.parametrize(
    ("contents", "text"),
    [
        (b"", "empty or damaged"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS pointer"),
        (b"<html>Not found</html>", "damaged"),
        (models.tiny_encoder().SerializeToString()[:900], "damaged"),
        (None, "No such file"),
    ],
    ids=["empty", "pointer", "page", "cut", "absent"],
)
def test_a_file_that_is_no_model_is_explained(tmp_path, contents, text):
    if contents is not None:
        (tmp_path / "model.onnx").write_bytes(contents)
    with pytest.raises(sdk.InvalidArgumentError, match=text):
        load(tmp_path / "model.onnx")


def test_external_data_is_read_from_the_models_folder_only(tmp_path, encoder):
    path = tmp_path / "my model" / "Model.ONNX"
    path.parent.mkdir()
    onnx.save(
        models.tiny_encoder(),
        path,
        "protobuf",
        save_as_external_data=True,
        location="w",
        size_threshold=0,
    )
    actual, expected = (
        model.run({"ids": IDS})["hidden"].numpy() for model in (load(path), encoder)
    )
    np.testing.assert_array_equal(actual, expected)
    moved = tmp_path / "my model" / "inner" / "model.onnx"
    moved.parent.mkdir()
    proto = onnx.load(path, "protobuf", load_external_data=False)
    for tensor in proto.graph.initializer:
        tensor.external_data[0].value = "../w"
    moved.write_bytes(proto.SerializeToString())
    with pytest.raises(sdk.InvalidArgumentError, match="external data"):
        load(moved)


def test_a_missing_extra_is_named():
    source = "import sys; sys.modules['onnx'] = None; import framework_core.onnx"
    assert 'the "onnx" extra' in python(source, status=1).stderr
