import array

import ml_dtypes
import numpy as np
import pytest
from support.tensors import assert_same, counting

import device_sdk
import framework_core as fc


class _HasArray:
    def __array__(self, dtype=None, copy=None):
        return np.array([1.5, 2.5], dtype)


@pytest.mark.parametrize(
    "source",
    [
        counting(4, 6)[::-1, ::2],
        np.asfortranarray(counting(3, 4)),
        np.broadcast_to(np.float32(2), (2, 3)),
        np.frombuffer(bytes(range(17)), "int32", offset=1),
        np.array([(1, 2.5), (3, 4.5)], "i1,f8")["f1"],
        counting(5, dtype=">f4"),
        counting(5, dtype=">c16"),
        counting(5, dtype=ml_dtypes.bfloat16)[::2],
        np.float16(1.5),
        ml_dtypes.bfloat16(3),
        [[1, 2.5], (True, 4)],
        [np.ones(2, "int8"), np.zeros(2, "int8")],
        [[], []],
        range(3),
        2**63,
        1j,
        array.array("h", [1, -2]),
        memoryview(b"ab"),
        _HasArray(),
    ],
    ids=lambda source: type(source).__name__,
)
def test_asarray_takes_what_numpy_takes(source):
    expected = np.asarray(source)
    native = expected if expected.dtype.isnative else expected.astype(expected.dtype.name)
    assert_same(fc.asarray(source), native)
    assert_same(fc.asarray(source, dtype=fc.complex64), expected.astype("complex64"))


@pytest.mark.parametrize(
    ("narrow", "held"),
    [
        ("float8_e4m3fn", "float32"),
        ("float8_e5m2", "float32"),
        ("int4", "int8"),
        ("uint4", "uint8"),
    ],
)
def test_a_narrow_type_of_ml_dtypes_is_widened_exactly(narrow, held):
    source = np.array([0, 1, 6]).astype(getattr(ml_dtypes, narrow))
    assert_same(fc.asarray(source), np.array([0, 1, 6], held))


def test_lists_of_tensors_are_stacked_on_their_device():
    x = fc.asarray([1, 2], device="opencl_gpu")
    result = fc.asarray([[7, x[1]], x])
    assert result.device is x.device
    assert result.tolist() == [[7, 2], [1, 2]]


def test_asarray_copies_host_data_at_once():
    source = np.ones(100_000)
    x = fc.asarray(source)
    source[:] = 0
    assert fc.all(x)


def test_asarray_copies_a_tensor_only_if_it_must():
    x = fc.ones(2)
    assert fc.asarray(x) is fc.asarray(x, dtype=fc.float64, device=x.device, copy=False) is x
    fc.asarray(x, copy=True)[0] = 5
    assert x.tolist() == [1, 1]


def _cycle():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("make", "keywords", "kind", "message"),
    [
        (lambda: [[1], [2, 3]], {}, ValueError, "inhomogeneous"),
        (lambda: "text", {}, TypeError, "this str"),
        (lambda: [1, None], {}, TypeError, "this list"),
        (lambda: 2**70, {}, TypeError, "64-bit"),
        (lambda: np.zeros(1, "M8[s]"), {}, TypeError, "datetime64"),
        (lambda: [300], {"dtype": fc.uint8}, OverflowError, "300"),
        (lambda: [1], {"dtype": "floaty"}, TypeError, "floaty"),
        (lambda: [1], {"copy": False}, ValueError, "copy is False"),
        (lambda: fc.ones(1), {"dtype": fc.int8, "copy": False}, ValueError, "copy is False"),
        (_cycle, {}, ValueError, "nested"),
    ],
)
def test_asarray_says_what_it_cannot_take(make, keywords, kind, message):
    with pytest.raises(kind, match=f"^asarray.*{message}") as caught:
        fc.asarray(make(), **keywords)
    assert isinstance(caught.value, device_sdk.Error)
