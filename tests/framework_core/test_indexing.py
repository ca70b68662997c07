import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from support.tensors import assert_same, counting

import device_sdk
import framework_core as fc

SHAPES = arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4)


@st.composite
def keys(draw):
    """A shape, and a key for it that mixes every kind of index."""
    shape, key, axis = draw(SHAPES), [], 0
    while draw(st.integers(0, 5)) and len(key) < 6:
        kind = draw(st.sampled_from(["array", "mask", "int", "slice", "new", "ellipsis"]))
        left = len(shape) - axis
        if kind == "new":
            key.append(None)
        elif kind == "ellipsis" and not any(item is ... for item in key):
            key.append(...)
            axis += draw(st.integers(0, left))
        elif kind == "mask":
            covered = shape[axis : axis + draw(st.integers(0, 2))]
            key.append(draw(arrays.arrays(bool, covered)))
            axis += len(covered)
        elif left:
            extent, axis = shape[axis], axis + 1
            if kind not in ("int", "array") or not extent:
                key.append(draw(st.slices(extent)))
                continue
            positions = st.integers(-extent, extent - 1)
            extents = st.sampled_from([(), (1,), (2,), (3, 1), (0,)])
            many = arrays.arrays(st.sampled_from(["int8", "int64"]), extents, elements=positions)
            key.append(draw(positions if kind == "int" else many))
    if any(item is ... for item in key):
        key += [slice(None)] * (len(shape) - axis)
    return shape, tuple(key)


def _as_given(key, form):
    convert = {"tensor": fc.asarray, "numpy": np.asarray}[form]
    return tuple(convert(item) if isinstance(item, np.ndarray) else item for item in key)


@settings(max_examples=300)
@given(keys(), st.sampled_from(["tensor", "numpy"]), st.booleans())
def test_reading_and_writing_follow_numpy(case, form, transposed):
    shape, key = case
    expected = counting(*shape[::-1]).T if transposed else counting(*shape)
    x = fc.asarray(expected.T if transposed else expected)
    x = fc.permute_dims(x, tuple(range(x.ndim))[::-1]) if transposed else x
    try:
        selected = np.array(expected[key])
    except IndexError:
        with pytest.raises(device_sdk.OutOfRangeError):
            x[_as_given(key, form)]
        return
    assert_same(x[_as_given(key, form)], selected)
    # A value depends only on its place, so it does not matter which duplicate wins.
    x[_as_given(key, form)] = fc.asarray(-1 - selected)
    expected[key] = -1 - selected
    assert_same(x, expected)
    x[_as_given(key, form)] = expected[key] = 99
    assert_same(x, expected)


@given(st.data(), SHAPES)
def test_a_chain_of_basic_indices_is_a_view(data, shape):
    base = view = counting(*shape)
    x = part = fc.asarray(base)
    for _ in range(2):
        key = data.draw(arrays.basic_indices(view.shape, allow_newaxis=True))
        key = key if isinstance(key, tuple) else (key,)
        view, part = view[key if ... in key else (*key, ...)], part[key]
        assert_same(part, view)
    view += 100
    part += 100
    assert_same(x, base)


@pytest.mark.parametrize("device", ["custom_cpu", "opencl_gpu"])
def test_the_keys_that_people_write_work_on_both_plugins(device):
    expected = counting(3, 4, 5)
    x = fc.asarray(expected, device=device)
    for key in (
        [2, 0],
        [],
        True,
        np.int8(1),
        range(2),
        [True, False, True],
        (1, slice(None), [0, 4]),
        (slice(None), (0, 1), np.uint8([3, 2])),
    ):
        assert_same(x[key], expected[key])
    assert_same(x[x[0, :1, :3] - 1], expected[[[-1, 0, 1]]])
    x[x % 2 == 0] = -1
    x[x[:, 0, 0] < 0, 1] += 7
    expected[expected % 2 == 0] = -1
    expected[expected[:, 0, 0] < 0, 1] += 7
    assert_same(x, expected)


@pytest.mark.parametrize("key", [0, [0, 2], np.array([True, False, True])])
@pytest.mark.parametrize(
    "value", [2.7, True, np.float32(3), [9, 8, 7, 6], np.ones((1, 1, 4)), np.array(5)]
)
def test_an_assigned_value_is_converted_and_broadcast(key, value):
    for form in (value, fc.asarray(value)):
        expected = counting(3, 4, dtype="int16")
        x = fc.asarray(expected)
        x[fc.asarray(key) if isinstance(key, np.ndarray) else key] = form
        expected[key] = value
        assert_same(x, expected)


def test_an_assignment_reads_all_of_an_overlapping_source_first():
    expected = counting(200)
    x = fc.asarray(expected)
    for each in (x, expected):
        each[1:] = each[:-1]
        each[list(range(200))] = each[::-1]
        each[::-1] += each
    assert_same(x, expected)


def test_a_bad_index_on_the_device_does_not_land_on_another_element():
    x = fc.zeros((3, 4))

    def assign():
        x[fc.asarray([0]), fc.asarray([5])] = 1
        fc.synchronize()

    with pytest.raises(IndexError, match=r"index 5 .* 4"):
        assign()
    with pytest.raises(IndexError):
        x.numpy()
    x._salvage()
    assert not fc.any(x)


@pytest.mark.parametrize(
    "key",
    [
        3,
        (0, 0, 0),
        [0, 3],
        ([0], [-5]),
        1.0,
        "a",
        [0.5],
        [True],
        (..., ..., [0]),
        ([0, 1], [0] * 3),
    ],
)
def test_a_bad_key_from_the_host_fails_at_once(key):
    x = fc.zeros((3, 4))
    with pytest.raises(device_sdk.OutOfRangeError):
        x[key]
    with pytest.raises(device_sdk.OutOfRangeError):
        x[key] = 1


@pytest.mark.parametrize("key", [..., [0], (0, [0]), ([0], [0])])
def test_a_broadcast_view_cannot_be_written_to(key):
    x = fc.broadcast_to(fc.zeros(()), (3, 4))
    with pytest.raises(ValueError, match="repeats elements"):
        x[key] = 1
