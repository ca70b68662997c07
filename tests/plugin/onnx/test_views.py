"""Views and writes into views, against NumPy's."""

import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from onnx.reference import ReferenceEvaluator

from device_sdk.plugin.onnx import _views
from device_sdk.plugin.onnx._builder import Builder, Dialect, Wire, needed_for, shaped
from device_sdk.plugin.onnx._model import to_proto


def builder():
    return Builder(Dialect(20, qdq=False, keeps_nan=True), None)


def counting(*shape):
    return np.arange(math.prod(shape)).reshape(shape)


def view_of(x):
    """`x` is a view of `counting`, so its first element is its offset."""
    return _views.View(x.shape, tuple(step // x.itemsize for step in x.strides), int(x.flat[0]))


def computed(o, result):
    """Its value, and the operators that it takes."""
    operators = [node.operator for node in needed_for([result])[0]]
    proto = to_proto([], [shaped(o.Identity(result), result.shape)], 20)
    (value,) = ReferenceEvaluator(proto).run(None, {})
    assert value.shape == result.shape
    return value, operators


def constant(x):
    return Wire(x.dtype, x.shape, array=x.copy())


@st.composite
def sliced(draw, steps=(1, 1, 2, 3, -1, -2)):
    whole = counting(*draw(st.lists(st.integers(1, 6), min_size=1, max_size=4)))
    key = []
    for extent in whole.shape:
        start = draw(st.integers(0, extent - 1))
        key.append(slice(start, draw(st.integers(start + 1, extent))))
    x = whole[tuple(key)][tuple(slice(None, None, draw(st.sampled_from(steps))) for _ in key)]
    return whole, x.transpose(draw(st.permutations(range(x.ndim))))


@given(sliced(), st.booleans())
def test_slices_reversals_transposes_and_broadcasts_need_no_gather(drawn, repeated):
    (whole, x), o = drawn, builder()
    x = np.broadcast_to(x[..., None, :], (*x.shape[:-1], 3, x.shape[-1])) if repeated else x
    value, operators = computed(o, _views.read(o, constant(whole.reshape(-1)), view_of(x)))
    np.testing.assert_array_equal(np.broadcast_to(value, x.shape), x)
    assert set(operators) <= {"Reshape", "Slice", "Transpose"}


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(-7, 7)), max_size=3), st.integers(0, 9))
def test_any_strides_give_their_elements(axes, slack):
    shape, strides = tuple(n for n, _ in axes), tuple(step for _, step in axes)
    start = slack - sum((n - 1) * step for n, step in axes if step < 0)
    whole, o = counting(start + 1 + slack + sum((n - 1) * max(s, 0) for n, s in axes)), builder()
    x = np.lib.stride_tricks.as_strided(whole[start:], shape, [8 * step for step in strides])
    value, _ = computed(o, _views.read(o, constant(whole), _views.View(shape, strides, start)))
    np.testing.assert_array_equal(np.broadcast_to(value, shape), x)


@given(sliced(steps=(1, -1)))
def test_a_write_replaces_just_its_view(drawn):
    (whole, x), o = drawn, builder()
    part = -1 - counting(*x.shape)
    written = _views.write(o, constant(whole), view_of(x), constant(part))
    if written is None:  # a column, say, which is a flat view with a step
        assert x.strides[np.argmin(np.where(np.array(x.shape) > 1, np.abs(x.strides), 1e9))] != 8
    else:
        x[...] = part
        np.testing.assert_array_equal(computed(o, written)[0].reshape(whole.shape), whole)


def test_heads_are_one_reshape_and_one_transpose_of_rank_4():
    whole, o = counting(5, 6), builder()
    x = shaped(o.Neg(constant(whole)), whole.shape)
    result = _views.read(o, x, view_of(whole.reshape(1, 5, 2, 3).swapaxes(1, 2)))
    assert computed(o, result)[1] == ["Neg", "Reshape", "Transpose"]
    assert result.node.attributes == {"perm": (0, 2, 1, 3)}
