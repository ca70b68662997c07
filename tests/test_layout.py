"""View arithmetic, against NumPy's."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import device_sdk as sdk
from device_sdk import dtypes
from device_sdk import layout as views
from device_sdk._native import Layout


@st.composite
def strided(draw):
    """Memory, a NumPy view of it, and our layout and offset for that view."""
    shape = draw(arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=5))
    memory = np.arange(math.prod(shape)).reshape(shape)
    key = draw(arrays.basic_indices(shape, allow_newaxis=True))
    expected = np.asarray(memory[key])
    axes = draw(st.permutations(range(expected.ndim)))
    layout, offset = views.index(Layout(memory.dtype, shape), key)
    return memory, expected.transpose(axes), views.permute(layout, axes), offset


@given(strided())
def test_indexing_and_permuting(view):
    memory, expected, layout, offset = view
    np.testing.assert_array_equal(views.host_view(memory, layout, offset), expected, strict=True)
    assert layout.contiguous == expected.flags.c_contiguous
    assert not views.may_overlap_itself(layout)


@given(strided(), st.data())
def test_reshape_is_a_view_exactly_when_numpys_is(view, data):
    memory, expected, layout, offset = view
    shape, left = [], expected.size
    for _ in range(data.draw(st.integers(0, 3))):
        shape.append(data.draw(st.sampled_from([n for n in range(1, 13) if left % n == 0])))
        left //= shape[-1]
    reshaped = views.reshape(layout, (*shape, -1))
    try:
        expected = np.reshape(expected, (*shape, left), copy=False)
    except ValueError:
        assert reshaped is None
    else:
        np.testing.assert_array_equal(views.host_view(memory, reshaped, offset), expected)


@given(st.lists(arrays.array_shapes(min_dims=0, min_side=0, max_side=2), min_size=1, max_size=3))
def test_broadcasting(shapes):
    try:
        expected = np.broadcast_shapes(*shapes)
    except ValueError:
        with pytest.raises(ValueError, match="do not broadcast"):
            views.broadcast_shapes(*shapes)
        return
    assert views.broadcast_shapes(*shapes) == expected
    memory = np.arange(math.prod(shapes[0])).reshape(shapes[0])
    layout = views.broadcast_to(Layout(memory.dtype, memory.shape), expected)
    np.testing.assert_array_equal(
        views.host_view(memory, layout, 0), np.broadcast_to(memory, expected)
    )
    assert views.may_overlap_itself(layout) == (layout.size > memory.size)


def test_limits_are_refused():
    with pytest.raises(sdk.UnsupportedError, match="rank 17 is above the limit of 16"):
        Layout(dtypes.float32, (1,) * 17)
    with pytest.raises(ValueError, match="negative"):
        Layout(dtypes.float32, (2, -1))
    with pytest.raises(ValueError, match="spans"):
        Layout(dtypes.float32, (3,), (2**62,))
