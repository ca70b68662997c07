import contextlib
import json

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

import framework_core as fc
from device_sdk import DTypeError, dtypes
from framework_core import io

TENSORS = {
    **{str(dtype): np.arange(3).astype(dtype) for dtype in (*dtypes.REAL, np.dtype("complex64"))},
    "scalar": np.array(1.5),
    "empty": np.zeros((0, 2), np.float32),
    "ünï.cödé": np.arange(6, dtype=np.int8).reshape(2, 3),
}


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, x in expected.items():
        np.testing.assert_array_equal(found[name], x, strict=True)


def test_the_safetensors_package_reads_our_files(tmp_path):
    transposed = fc.asarray(TENSORS["ünï.cödé"].T.copy()).T
    io.write(tmp_path / "a", TENSORS | {"ünï.cödé": transposed}, {"note": "hello"})
    with safetensors.safe_open(tmp_path / "a", "numpy") as file:
        assert file.metadata() == {"note": "hello"}
        assert_same({name: file.get_tensor(name) for name in file.keys()}, TENSORS)  # noqa: SIM118


def test_we_read_the_safetensors_packages_files(tmp_path):
    safetensors.numpy.save_file(TENSORS, tmp_path / "a", {"note": "hello"})
    tensors, metadata = io.read(tmp_path / "a")
    assert_same(tensors, TENSORS)
    assert metadata == {"note": "hello"}


def test_truncation_anywhere_names_what_was_lost(tmp_path):
    path = tmp_path / "a"
    io.write(path, {"first": np.ones(2), "second": np.ones(1)})
    whole = path.read_bytes()
    for cut in range(1, len(whole) + 1):
        path.write_bytes(whole[:-cut])
        lost = "lost 'second'" if cut <= 8 else "lost 'first', 'second'" if cut <= 24 else "header"
        with pytest.raises(io.CheckpointError, match=lost):
            io.read(path)


def entry(dtype="U8", shape=(2,), offsets=(0, 2)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


@pytest.mark.parametrize(
    ("header", "text"),
    [
        ([], "not a safetensors file"),
        ({"w": 3}, "'w' is damaged"),
        ({"w": entry(shape=(-2,))}, "'w' is damaged"),
        ({"w": entry("F8_E9")}, "'w' has the unsupported dtype"),
        ({"w": entry(shape=(3,))}, "'w' cannot be"),
        ({"w": entry("BOOL")}, "'w' holds a bool"),
        ({"v": entry(), "w": entry()}, "'w' starts at 0"),
        ({"v": entry(), "w": entry(shape=(0, 2**70), offsets=(2, 2))}, "'w' has an impossible"),
        ({"w": entry(shape=(2**60,) * 65)}, "'w' has an impossible"),
        ({"w": entry(shape=(2**50,), offsets=(0, 2**50))}, "lost 'w'"),
        ({"w": entry(shape=(1,), offsets=(0, 1))}, "after its last tensor"),
        ({"w": entry(), "__metadata__": {"a": 1}}, "metadata"),
    ],
)
def test_a_damaged_header_is_explained(tmp_path, header, text):
    encoded = json.dumps(header).encode()
    (tmp_path / "a").write_bytes(len(encoded).to_bytes(8, "little") + encoded + b"\1\2")
    with pytest.raises(io.CheckpointError, match=text):
        io.read(tmp_path / "a")


@given(st.integers(0, 130), st.sampled_from(b'\0\xff"-.019[]{},e'))
def test_any_damaged_byte_gives_our_error_or_none(tmp_path_factory, position, byte):
    path = tmp_path_factory.getbasetemp() / "damaged.safetensors"
    damaged = bytearray(safetensors.numpy.save({"a": np.ones((2, 10)), "b": np.ones(1, bool)}))
    damaged[position] = byte
    path.write_bytes(damaged)
    with contextlib.suppress(io.CheckpointError):
        io.read(path)


def test_a_failed_write_leaves_the_old_file(tmp_path):
    path = tmp_path / "a"
    io.write(path, {"w": np.ones(2)})
    with pytest.raises(DTypeError, match="'z' is complex128"):
        io.write(path, {"z": np.ones(2, complex)})
    failing = fc.take(fc.ones(2), fc.asarray([5]))  # reported by the download, half way through
    with pytest.raises(IndexError):
        io.write(path, {"w": np.zeros(2), "x": failing})
    assert_same(io.read(path)[0], {"w": np.ones(2)})
    assert list(tmp_path.iterdir()) == [path]


def test_a_missing_file_or_folder_is_named(tmp_path):
    with pytest.raises(io.CheckpointError, match=r"cannot read .*absent"):
        io.read(tmp_path / "absent")
    with pytest.raises(io.CheckpointError, match=r"cannot write .*absent"):
        io.write(tmp_path / "absent" / "a", {})
