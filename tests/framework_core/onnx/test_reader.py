import os

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import models, python
from support.models import parsed
from support.quantizing import weighted

import device_sdk as sdk
from framework_core.onnx import load, reader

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


def test_an_unknown_users_home_is_a_missing_file():
    with pytest.raises(sdk.InvalidArgumentError, match="cannot read ~no_such_user"):
        load("~no_such_user/model.onnx")


def test_a_pipe_is_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(sdk.InvalidArgumentError, match="not a regular file"):
        load(tmp_path / "pipe")


def holding(values):
    """A model that gives them from an initializer, a Constant, a subgraph and a function."""
    model = parsed("""() => (a, b, c, d) {
        b = Constant <value = float {0}> ()
        yes = Constant <value = bool {1}> ()
        c = If(yes) <then_branch = t () => (u) {}, else_branch = e () => (a) {}>
        d = acme.F()
    } <domain: "acme", opset_import: ["" : 13]>
    F () => (y) { y = Constant <value = float {0}> () }""")
    graph, tensor = model.graph, onnx.numpy_helper.from_array
    graph.initializer.append(tensor(values, "a"))
    graph.node[2].attribute[0].g.initializer.append(tensor(values, "u"))
    for node in (graph.node[0], model.functions[0].node[0]):
        node.attribute[0].t.CopyFrom(tensor(values))
    return model


@settings(max_examples=20)
@given(
    count=st.sampled_from([0, 1, 1023, 1024, 4096, 2**18 + 1]),
    dtype=st.sampled_from(["f4", "f2", "i8", "u1", "?"]),
    as_external=st.booleans(),
)
def test_weights_of_any_size_and_place_are_read(tmp_path_factory, count, dtype, as_external):
    path = tmp_path_factory.mktemp("weights") / "model.onnx"
    values = np.random.default_rng(count).integers(0, 9, (1, count)).astype(dtype)
    onnx.save(holding(values), path, save_as_external_data=as_external, convert_attribute=True)
    for result in load(path, optimize=False).run({}).values():
        np.testing.assert_array_equal(result.numpy(), values, strict=True)


def test_large_weights_stay_out_of_the_parsed_model(tmp_path):
    onnx.save(holding(np.ones(10_000, "f4")), tmp_path / "model.onnx")
    with reader.open_model(tmp_path / "model.onnx") as (proto, _):
        assert proto.ByteSize() < 1000


@pytest.mark.parametrize("as_external", [False, True])
def test_a_loaded_model_no_longer_depends_on_its_files(tmp_path, as_external):
    values = np.arange(10_000, dtype="f4")
    onnx.save(holding(values), tmp_path / "model.onnx", save_as_external_data=as_external)
    model = load(tmp_path / "model.onnx", optimize=False)
    for file in tmp_path.iterdir():
        file.write_bytes(b"other")
    assert all(np.array_equal(x.numpy(), values) for x in model.run({}).values())


@pytest.mark.parametrize("extra", [-20_000, 1])
def test_a_file_that_is_written_during_the_load_is_refused(tmp_path, extra):
    path = tmp_path / "model.onnx"
    onnx.save(weighted("() => (w) {}", w=(10_000,)), path)

    def read():
        with reader.open_model(path) as (proto, source):
            os.truncate(path, path.stat().st_size + extra)
            source.array(proto.graph.initializer[0])

    with pytest.raises(sdk.InvalidArgumentError, match="changed while it was read"):
        read()


@pytest.mark.parametrize(
    ("dims", "text"),
    [([2001], "8000 bytes do not make"), ([2**62, 4], "impossible"), ([0, 2**62], "impossible")],
)
def test_a_weight_must_fill_its_shape(tmp_path, dims, text):
    model = weighted("() => (w) {}", w=(2000,))
    model.graph.initializer[0].dims[:] = dims
    onnx.save(model, tmp_path / "model.onnx")
    with pytest.raises(sdk.InvalidArgumentError, match=text):
        load(tmp_path / "model.onnx")


@pytest.mark.parametrize("count", [3, 5000])
def test_any_byte_but_zero_is_true(tmp_path, count):
    model = weighted("() => (y) { y = Not(w) }", w=np.full(count, 2, "u1"))
    model.graph.initializer[0].data_type = onnx.TensorProto.BOOL
    onnx.save(model, tmp_path / "model.onnx")
    assert load(tmp_path / "model.onnx").run({})["y"].tolist() == [False] * count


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


def test_a_file_cannot_be_read_over_and_over(folder):
    (folder / "big").write_bytes(bytes(2**20))
    with reader.open_model(external(folder, location="big")) as (proto, source):
        tensor = proto.graph.initializer[0]
        tensor.dims[:] = [2**18]
        for _ in range(256 + 8):
            source.contents(tensor)
        with pytest.raises(sdk.UnsupportedError, match="may be read 8 times"):
            source.contents(tensor)


def sparse(indices, shape):
    model, tensor = parsed("() => (w) {}"), onnx.numpy_helper.from_array
    parts = tensor(np.float32([7, 8]), "w"), tensor(np.array(indices))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, shape))
    return model


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_a_sparse_initializer_is_made_dense(indices):
    assert load(sparse(indices, [2, 3])).run({})["w"].tolist() == [[0, 7, 0], [0, 0, 8]]


@pytest.mark.parametrize(
    "indices", [[1, 6], [1, -1], [[0, 3], [1, 2]], [[0], [1]], [1], [1.0, 2.0]]
)
def test_a_sparse_initializer_needs_a_place_for_each_value(indices):
    with pytest.raises(sdk.InvalidArgumentError, match="sparse tensor 'w' is damaged"):
        load(sparse(indices, [2, 3]))


def test_a_sparse_initializer_cannot_take_any_amount_of_memory():
    with pytest.raises(sdk.UnsupportedError, match="may grow 1024 times"):
        load(sparse([1, 5], [2**27]))


@pytest.mark.heavy
def test_a_model_never_holds_its_weights_twice(tmp_path):
    """On custom_cpu the device's memory is the process's, so a second copy would show."""
    model = parsed("(float[1, 8192] x) => (y) {t = MatMul(x, w) y = RMSNormalization(t, x)}", 23)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((8192, 8192), "f4"), "w"))
    onnx.save(model, tmp_path / "model.onnx")
    source = """if True:
        import pathlib, sys, framework_core.onnx
        def peak():
            return int(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
        before = peak()
        model = framework_core.onnx.load(sys.argv[1])
        framework_core.synchronize()
        print(peak() - before)"""
    growth = int(python(source, tmp_path / "model.onnx").stdout) * 1024
    (tmp_path / "model.onnx").unlink()
    assert 0.9 < growth / 2**28 < 1.2
