import contextlib
import io
import pickle
import tracemalloc
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import device_sdk as sdk
from framework_core.onnx import TensorSpec
from framework_core.quantization.samples import Samples

SPECS = {"x": TensorSpec(np.dtype("f4"), ("n", 3)), "ids": TensorSpec(np.dtype("i4"), ("n",))}
X, IDS = np.arange(15, dtype="f4").reshape(5, 3), np.arange(5, dtype="i4")


def read(source, specs=SPECS):
    with contextlib.ExitStack() as stack:
        feeds = [feed for _, feed in Samples(source, specs, stack).batches(2)]
    return {name: np.concatenate([feed[name] for feed in feeds]) for name in specs}


def saved(save=np.savez, *arrays, **named):
    save(buffer := io.BytesIO(), *arrays, **named)
    return buffer.getvalue()


def changed(array, index, value):
    array = array.astype(type(value))
    array[index] = value
    return array


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    ("x", "ids"),
    [
        (X, IDS),
        (X.astype(">f8"), IDS.astype("u8")),
        (np.asfortranarray(X, "f2"), IDS.astype(">i2")),
    ],
)
def test_arrays_as_numpy_saves_them(tmp_path, save, x, ids):
    save(tmp_path / "my data.npz", x=x, ids=ids)
    result = read(tmp_path / "my data.npz")
    np.testing.assert_array_equal(result["x"], X, strict=True)
    np.testing.assert_array_equal(result["ids"], IDS, strict=True)


def test_an_only_array_needs_no_name(tmp_path):
    np.savez(tmp_path / "data.npz", X)
    np.testing.assert_array_equal(read(tmp_path / "data.npz", {"x": SPECS["x"]})["x"], X)


def test_a_sample_may_be_a_whole_input():
    specs = {"x": TensorSpec(X.dtype, (3,)), "ids": TensorSpec(IDS.dtype, ())}
    with contextlib.ExitStack() as stack:
        feeds = [feed for _, feed in Samples({"x": X, "ids": IDS}, specs, stack).batches(4)]
    assert [feed["x"].tolist() for feed in feeds] == X.tolist()
    assert [feed["ids"].tolist() for feed in feeds] == IDS.tolist()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({}, r"is empty. It needs x \(float32\[n,3\]\)"),
        ({"x": X[:0], "ids": IDS[:0]}, "for 'x' is empty"),
        ({"x": X}, "lacks ids"),
        ({"x": X, "id": IDS}, "no such input. Did you mean 'ids'"),
        ({"x": X, "ids": IDS[:4]}, "x has 5, ids has 4"),
        ({"x": X.T, "ids": IDS}, r"is float32\[3,5\], and the input is float32\[n,3\]"),
        ({"x": X[0, 0], "ids": IDS}, "first axis must count the samples"),
        ({"x": X.astype("u1"), "ids": IDS}, "Give floats"),
        ({"x": X.astype(str), "ids": IDS}, "Give floats|data.npz.* holds <U32, not numbers"),
        ({"x": X, "ids": IDS / 2}, "Give integers"),
        ({"x": changed(X, (3, 1), np.nan), "ids": IDS}, "sample 3 of 'x' holds nan, which is not"),
        ({"x": changed(X, (4, 0), -np.inf), "ids": IDS}, "sample 4 of 'x' holds -inf"),
        ({"x": changed(X, (0, 0), 1e300), "ids": IDS}, "does not fit float32"),
        ({"x": X, "ids": changed(IDS, 2, 2**40)}, "sample 2 of 'ids' .* does not fit int32"),
    ],
)
def test_data_that_does_not_suit_the_model(tmp_path, arrays, message):
    np.savez(tmp_path / "data.npz", **arrays)
    for source in (arrays, tmp_path / "data.npz"):
        with pytest.raises(sdk.Error, match=message):
            read(source)


def boastful():
    """Its header promises terabytes."""
    header = {"descr": "<f4", "fortran_order": False, "shape": (2**40, 3)}
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive, archive.open("x.npy", "w") as x:
        np.lib.format.write_array_header_1_0(x, header)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read .*No such file"),
        (b"", "is empty"),
        (saved(np.save, X), "not an .npz file"),
        (pickle.dumps({"x": X}), "not an .npz file"),
        (saved(x=np.array([[1.0], [1.0, 2.0]], object)), "pickled objects, which are never loaded"),
        (saved(x=X, ids=IDS)[:-30], "is damaged"),
        (saved(x=X, ids=IDS).replace(X[2].tobytes(), X[1].tobytes()), "'x' of .* is damaged"),
        (boastful(), "bytes do not suit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_that_cannot_be_read(tmp_path, content, message):
    if content is not None:
        (tmp_path / "data.npz").write_bytes(content)
    with pytest.raises(sdk.InvalidArgumentError, match=message):
        read(tmp_path / "data.npz")


@given(st.sampled_from([np.savez, np.savez_compressed]), st.integers(0), st.integers(1, 255))
def test_a_changed_byte_is_refused_or_harmless(tmp_path_factory, save, position, flip):
    content = bytearray(saved(save, x=X, ids=IDS))
    content[position % len(content)] ^= flip
    (path := tmp_path_factory.getbasetemp() / "changed.npz").write_bytes(content)
    with contextlib.suppress(sdk.Error):
        np.testing.assert_equal(read(path), {"x": X, "ids": IDS})


@pytest.mark.heavy
def test_a_file_is_not_held_in_memory(tmp_path):
    np.savez(tmp_path / "data.npz", x=np.zeros((2**9, 2**16), "f4"))
    tracemalloc.start()
    try:
        with contextlib.ExitStack() as stack:
            samples = Samples(tmp_path / "data.npz", {"x": TensorSpec(X.dtype, None)}, stack)
            assert sum(len(feed["x"]) for _, feed in samples.batches(8)) == 2**9
        assert tracemalloc.get_traced_memory()[1] < (tmp_path / "data.npz").stat().st_size / 3
    finally:
        tracemalloc.stop()
