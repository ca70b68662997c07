import contextlib
import os

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import models, python
from support.models import parsed

import device_sdk as sdk
from framework_core.onnx import load

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n"
ENCODER = models.tiny_encoder().SerializeToString()
WEIGHTS = np.arange(100, dtype=np.float32)


@pytest.mark.parametrize(
    ("contents", "text"),
    [
        (b"", "empty or damaged"),
        (POINTER, "Git LFS pointer"),
        (b"<html>Not found</html>", "damaged"),
        (ENCODER[:900], "damaged"),
        (None, "No such file"),
    ],
    ids=["empty", "pointer", "page", "cut", "absent"],
)
def test_a_file_that_is_no_model_is_explained(tmp_path, contents, text):
    if contents is not None:
        (tmp_path / "model.onnx").write_bytes(contents)
    with pytest.raises(sdk.InvalidArgumentError, match=text):
        load(tmp_path / "model.onnx")


@given(position=st.integers(0, len(ENCODER) - 1), byte=st.integers(0, 255))
def test_a_damaged_byte_raises_only_our_errors(tmp_path_factory, position, byte):
    path = tmp_path_factory.getbasetemp() / "damaged.onnx"
    path.write_bytes(ENCODER[:position] + bytes([byte]) + ENCODER[position + 1 :])
    with contextlib.suppress(sdk.Error):
        (result,) = load(path, optimize=False).run({"ids": [[1, 2]]}).values()
        assert result.numpy().size


def test_what_onnx_saves_as_external_data_is_read(tmp_path):
    path, feed = tmp_path / "my model" / "Model.ONNX", {"ids": np.array([[1, 2, 3]])}
    path.parent.mkdir()
    onnx.save(models.tiny_encoder(), path, "protobuf", save_as_external_data=True, size_threshold=0)
    (expected,) = models.onnxruntime_outputs(models.tiny_encoder(), feed)
    np.testing.assert_allclose(load(path).run(feed)["hidden"].numpy(), expected, atol=1e-5)
    with pytest.raises(sdk.InvalidArgumentError, match="load the model by its path"):
        load(onnx.load(path, "protobuf", load_external_data=False))


def external(folder, **entries):
    """Saves a model whose output is an external tensor of 100 floats."""
    model = parsed("() => (w) {}")
    tensor = model.graph.initializer.add(name="w", data_type=1, dims=[100], data_location=1)
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


@pytest.fixture
def folder(tmp_path):
    """A model's folder. There are weights in it, and beside it."""
    folder = tmp_path / "model"
    (folder / "data").mkdir(parents=True)
    for path in (tmp_path / "outside", folder / "data" / "w"):
        WEIGHTS.tofile(path)
    (folder / "pointer").write_bytes(POINTER * 20)
    (folder / "link").symlink_to(tmp_path / "outside")
    (folder / "up").symlink_to(tmp_path)
    (folder / "alias").symlink_to("data/w")
    os.mkfifo(folder / "pipe")
    return folder


@pytest.mark.parametrize("location", ["data/w", "./data/w", "data\\w", "alias"])
def test_external_data_may_be_anywhere_in_the_models_folder(folder, location):
    assert load(external(folder, location=location)).run({})["w"].tolist() == WEIGHTS.tolist()


@pytest.mark.parametrize(
    "location", ["../outside", "..\\outside", "{}/outside", "link", "up/outside"]
)
def test_external_data_cannot_leave_the_models_folder(folder, location):
    with pytest.raises(sdk.InvalidArgumentError, match="leads out of the model's folder"):
        load(external(folder, location=location.format(folder.parent)))


def test_a_model_and_its_data_may_both_be_links_into_one_folder(folder):
    snapshot = folder.parent / "snapshot"
    snapshot.mkdir()
    (snapshot / "model.onnx").symlink_to(external(folder, location="weights"))
    (snapshot / "weights").symlink_to(folder / "data" / "w")
    assert load(snapshot / "model.onnx").run({})["w"].tolist() == WEIGHTS.tolist()


@pytest.mark.parametrize(
    ("entries", "text"),
    [
        ({"location": "absent"}, "there is no file"),
        ({"location": "pipe"}, "there is no file"),
        ({"location": "pointer"}, "Git LFS pointer"),
        ({"location": "data/w", "offset": 4}, "ends before byte 404"),
        ({"location": "data/w", "offset": -4}, "offset or length"),
        ({"location": "data/w", "length": 2**60}, "offset or length"),
        ({"location": "data/w", "offset": "x"}, "external data of the tensor 'w'"),
    ],
)
def test_bad_external_data_is_explained(folder, entries, text):
    with pytest.raises(sdk.InvalidArgumentError, match=text):
        load(external(folder, **entries))


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_a_sparse_initializer_is_made_dense(indices):
    model, tensor = parsed("() => (w) {}"), onnx.numpy_helper.from_array
    parts = tensor(np.float32([7, 8]), "w"), tensor(np.array(indices))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, [2, 3]))
    assert load(model).run({})["w"].tolist() == [[0, 7, 0], [0, 0, 8]]


@pytest.mark.heavy
def test_a_loaded_model_holds_its_weights_once(tmp_path):
    """On custom_cpu the device's memory is the process's, so a second copy would show. The
    weights are four times the 64 MiB that the host may keep for staging."""
    model = parsed("(float[1, 8192] x) => (y) {t = MatMul(x, w) y = RMSNormalization(t, x)}", 23)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((8192, 8192), "f4"), "w"))
    onnx.save(model, tmp_path / "model.onnx")
    source = """if True:
        import pathlib, sys, framework_core.onnx
        def pages(): return int(pathlib.Path("/proc/self/statm").read_text().split()[1])
        before = pages()
        model = framework_core.onnx.load(sys.argv[1])
        framework_core.synchronize()
        print(pages() - before)"""
    growth = int(python(source, tmp_path / "model.onnx").stdout) * os.sysconf("SC_PAGE_SIZE")
    (tmp_path / "model.onnx").unlink()
    assert 0.9 < growth / 2**28 < 1.5
