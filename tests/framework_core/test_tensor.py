import copy
import math
import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from support.tensors import assert_same, counting

import device_sdk
import framework_core as fc
from device_sdk import dtypes

NUMBERS = [dtype for dtype in dtypes.REAL_NUMBERS if dtype != dtypes.bfloat16]
ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow"]
BITWISE = ["and_", "or_", "xor", "lshift", "rshift"]
COMPARISONS = ["eq", "ne", "lt", "le", "gt", "ge"]


@st.composite
def operands(draw):
    """Two arrays that broadcast, or an array and a Python scalar."""
    shapes = draw(arrays.mutually_broadcastable_shapes(num_shapes=2, min_side=0, max_dims=3))
    pair = [
        draw(arrays.arrays(st.sampled_from(NUMBERS), shape, elements=st.integers(1, 4)))
        for shape in shapes.input_shapes
    ]
    if draw(st.booleans()):
        pair[draw(st.integers(0, 1))] = draw(st.sampled_from([2, 1.5]))
    return pair


@settings(max_examples=300)
@given(operands(), st.sampled_from(ARITHMETIC + BITWISE + COMPARISONS))
def test_operators_promote_and_broadcast_as_numpy_does(pair, name):
    function = getattr(operator, name)
    tensors = [fc.asarray(x) if isinstance(x, np.ndarray) else x for x in pair]
    try:
        expected = function(*pair)
    except TypeError:
        with pytest.raises(device_sdk.DTypeError):
            function(*tensors)
    else:
        rtol = 2 * np.finfo(expected.dtype).eps if expected.dtype.kind == "f" else 0
        assert_same(function(*tensors), expected, rtol=rtol)


@pytest.mark.parametrize("name", [*ARITHMETIC, *BITWISE, "matmul"])
def test_an_in_place_operator_writes_through_a_view(name):
    function = getattr(operator, f"i{name.rstrip('_')}")
    expected = counting(3, 4, dtype="float64" if name == "truediv" else "int64")
    other = counting(2, 2, dtype="int8") + 1
    x = fc.asarray(expected)
    view = x[1:, ::-2]
    assert function(view, fc.asarray(other)) is view
    function(expected[1:, ::-2], other)
    assert_same(x, expected)


def test_an_in_place_operator_changes_neither_dtype_nor_shape():
    x = fc.zeros(3, dtype=fc.int32)
    with pytest.raises(TypeError, match=r"float64\[3\].*int32\[3\]"):
        x += 0.5
    with pytest.raises(ValueError, match=r"int32\[2,3\]"):
        x += fc.zeros((2, 3), dtype=fc.int32)
    with pytest.raises(OverflowError, match="int32"):
        x += 2**31


def test_floor_division_has_the_standards_special_cases():
    a = fc.asarray([math.inf, -math.inf, 1.0, -1.0, -0.0, -0.0, -1.0])
    b = fc.asarray([2.0, 2.0, -math.inf, -math.inf, 2.0, -2.0, -2.0])
    assert str((a // b).tolist()) == "[inf, -inf, -0.0, 0.0, -0.0, 0.0, 0.0]"


def test_bfloat16_promotes_like_float16():
    x = fc.ones(1, dtype=fc.bfloat16)
    assert (x * 2.5).dtype == (x + fc.ones(1, dtype=fc.int8)).dtype == fc.bfloat16
    assert (x + fc.ones(1, dtype=fc.float16)).dtype == fc.float32


def test_a_scalar_is_a_tensor_without_axes():
    x = fc.asarray([1, 2, 3])
    total = fc.sum(x)
    assert (type(total), total.shape, x[0].shape, (total + 1).shape) == (fc.Tensor, (), (), ())
    assert (int(total), float(total), complex(total), bool(total)) == (6, 6.0, 6 + 0j, True)
    assert "abc"[x[0]] == "b"
    assert f"{total / 4:.2f}" == "1.50"
    for function in (len, iter):
        with pytest.raises(TypeError, match="0-d"):
            function(total)
    with pytest.raises(ValueError, match=r"int64\[3\] is not a single value"):
        bool(x)
    with pytest.raises(TypeError, match="not an integer"):
        operator.index(total / 2)


def test_a_tensor_is_a_sequence_of_its_rows():
    x = fc.asarray([[1, 2], [3, 4]])
    assert [row.tolist() for row in x] == [[1, 2], [3, 4]]
    assert 4 in x
    assert 5 not in x


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, operator.pos])
def test_a_copy_has_memory_of_its_own(duplicate):
    x = fc.ones(2)
    duplicate(x)[0] = 5
    assert x.tolist() == [1, 1]


def test_foreign_operands_are_refused():
    x = fc.ones(2)
    assert (x == "text") is False
    with pytest.raises(TypeError, match="use asarray"):
        np.ones(2) + x


def test_to_device_moves_a_view_on_the_stream_that_it_is_given():
    expected = counting(3, 4).T[::-1]
    x = fc.asarray(counting(3, 4)).T[::-1]
    stream = device_sdk.get_device("opencl_gpu").create_stream()
    moved = x.to_device("opencl_gpu", stream=stream)
    stream.synchronize()
    assert moved.device is stream.device
    assert_same(moved, expected)
    assert x.to_device(x.device) is x
    with pytest.raises(ValueError, match="to_device"):
        x + moved
    with pytest.raises(TypeError, match="not a stream"):
        x.to_device("opencl_gpu", stream=0)


def test_repr_shows_values_dtype_and_device():
    tail = "device='custom_cpu:0')"
    assert repr(fc.asarray(1.5)) == f"Tensor(1.5, dtype=float64, {tail}"
    assert repr(fc.eye(2, dtype=int)) == f"Tensor([[1, 0],\n        [0, 1]], dtype=int64, {tail}"
    assert repr(fc.ones((0, 2))) == f"Tensor([], shape=(0, 2), dtype=float64, {tail}"
    assert repr(fc.asarray([0.5], dtype=fc.bfloat16)) == f"Tensor([0.5], dtype=bfloat16, {tail}"
    assert "..., 9997, 9998, 9999], shape=(10000,)" in repr(fc.arange(10_000))
    x = fc.ones(1)
    x.requires_grad = True
    assert repr(x).endswith("requires_grad=True)")
