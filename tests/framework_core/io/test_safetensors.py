import contextlib
import json
import tracemalloc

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


@pytest.mark.parametrize(
    ("name", "stored"),
    [  # the bits of 1.0 and 0.5, from each format's exponent bias
        ("float8_e4m3fn", b"\x38\x30"),
        ("float8_e4m3fnuz", b"\x40\x38"),
        ("float8_e5m2", b"\x3c\x38"),
        ("float8_e5m2fnuz", b"\x40\x3c"),
        ("float8_e8m0fnu", b"\x7f\x7e"),
    ],
)
def test_float8_is_read_and_written_beside_other_dtypes(tmp_path, name, stored):
    given = TENSORS | {"small": np.frombuffer(stored, name)}
    safetensors.numpy.save_file(given, tmp_path / "a")
    tensors, _ = io.read(tmp_path / "a")
    assert_same(tensors, given)
    on_device = fc.asarray(tensors["small"])
    assert (on_device.dtype, on_device.tolist()) == (fc.float32, [1.0, 0.5])
    io.write(tmp_path / "b", tensors)
    theirs, ours = (dict(safetensors.deserialize((tmp_path / x).read_bytes())) for x in "ab")
    assert ours == theirs


def test_reading_holds_each_tensor_once(tmp_path):
    io.write(tmp_path / "a", {"w": np.ones(2**20, np.float32)}, {"framework_core.checksum": ""})
    tracemalloc.start()
    try:
        io.read(tmp_path / "a")
        assert 2**22 < tracemalloc.get_traced_memory()[1] < 1.1 * 2**22
    finally:
        tracemalloc.stop()


def test_truncation_anywhere_is_named(tmp_path):
    path = tmp_path / "a"
    io.write(path, {"first": np.ones(2), "second": np.ones(1)})
    whole = path.read_bytes()
    for cut in range(1, len(whole) + 1):
        path.write_bytes(whole[:-cut])
        with pytest.raises(io.CheckpointError, match="it is truncated"):
            io.read(path)


def entry(dtype="U8", shape=(2,), offsets=(0, 2)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


@pytest.mark.parametrize(
    ("header", "text"),
    [
        ([], "not a safetensors file"),
        ({"w": 3}, "damaged.*invalid type"),
        ({"w": entry(shape=(-2,))}, "damaged.*-2"),
        ({"w": entry("F8_E9")}, "unknown variant `F8_E9`"),
        ({"w": entry("F4", shape=(4,))}, "'w' has the unsupported dtype F4"),
        ({"w": entry(shape=(3,))}, "invalid shape"),
        ({"w": entry("BOOL")}, "'w' holds a bool"),
        ({"v": entry(), "w": entry()}, "invalid offset for tensor"),
        ({"v": entry(), "w": entry(shape=(0, 2**70), offsets=(2, 2))}, "damaged"),
        ({"v": entry(), "w": entry(shape=(0, 2**63), offsets=(2, 2))}, "'w' cannot have its shape"),
        ({"w": entry(shape=(2,) + (1,) * 64)}, "'w' cannot have its shape"),
        ({"w": entry(shape=(2**60,) * 65)}, "overflow"),
        ({"w": entry(shape=(2**50,), offsets=(0, 2**50))}, "truncated"),
        ({"w": entry(shape=(1,), offsets=(0, 1))}, "after its last tensor"),
        ({"w": entry(), "__metadata__": {"a": 1}}, "expected a string"),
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
