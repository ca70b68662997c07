import io
import pickle
import re

import ml_dtypes
import numpy as np
import pytest

from device_sdk import InvalidArgumentError
from framework_core.io import npy

X = np.arange(6).reshape(2, 3)


def saved(x, version=None):
    np.lib.format.write_array(buffer := io.BytesIO(), np.asanyarray(x), version)
    return buffer.getvalue()


def promising(shape):
    header = {"descr": "<f4", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(buffer := io.BytesIO(), header)
    return buffer.getvalue()


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_what_numpy_writes_is_read_in_native_byte_order(tmp_path, version):
    for x in (X, np.asfortranarray(X), X.astype(">f4"), X > 2, X * 1j, X[:0], np.array(0.5)):
        (tmp_path / "a").write_bytes(saved(x, version))
        expected = x.astype(x.dtype.name)
        np.testing.assert_array_equal(npy.read(str(tmp_path / "a")), expected, strict=True)


WRONG = {
    "file seems not fully written": saved(X)[:-1],
    "more bytes than its array needs": saved(X) * 2,
    "Unable to allocate": promising((2**60,)),
    "array is too big": promising((0, 2**62, 4)),
    "not a whole .npy file": saved(X).replace(b"(2, 3)", b"((2, 3"),
    "EOF: reading array header": saved(X, (2, 0))[:8] + b"\xff" * 4,
    "not (4, 0)": saved(X).replace(b"NUMPY\1", b"NUMPY\4"),
    "magic string is not correct": pickle.dumps(X),
    "it is an .npz archive": b"PK\3\4",
    "holds <U1, not numbers": saved(["a"]),
    "no bfloat16: save float32": saved(X.astype(ml_dtypes.bfloat16)),
}


@pytest.mark.parametrize("message", WRONG)
def test_a_wrong_file_is_explained(tmp_path, message):
    (tmp_path / "a").write_bytes(WRONG[message])
    with pytest.raises(InvalidArgumentError, match=re.escape(message)):
        npy.read(str(tmp_path / "a"))


def test_a_pickle_is_never_executed(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return (tmp_path / "made").mkdir, ()

    (tmp_path / "a").write_bytes(saved([MakesFolder()]))
    with pytest.raises(InvalidArgumentError, match="Object arrays cannot be loaded"):
        npy.read(str(tmp_path / "a"))
    assert not (tmp_path / "made").exists()
