"""Views, writes in place, and the namespace's functions that are built from them."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from support.gradients import check_gradients, leaf

import framework_core as fc
from device_sdk import InvalidArgumentError
from framework_core.autograd import AutogradError

RNG = np.random.default_rng(0)


def check(function, *shapes):
    """`function(xp, *operands)` runs on tensors, and on NumPy for the differences."""
    operands = [np.asarray(RNG.standard_normal(shape)) for shape in shapes]
    check_gradients(lambda *x: function(fc, *x), lambda *x: function(np, *x), operands)


def draw_view(data, shape):
    """A chain of indexing, transposing and flattening, as a function."""
    steps, probe = [], np.empty(shape)
    for kind in data.draw(st.lists(st.sampled_from("iipf"), max_size=3)):
        if kind == "i":
            key = data.draw(arrays.basic_indices(probe.shape, allow_newaxis=True, max_dims=4))
            key = key if isinstance(key, tuple) else (key,)
            key = key if ... in key else (*key, ...)  # so that NumPy never gives a scalar
            steps.append(lambda xp, x, key=key: x[key])
        elif kind == "p":
            axes = tuple(data.draw(st.permutations(range(probe.ndim))))
            steps.append(lambda xp, x, axes=axes: xp.permute_dims(x, axes))
        elif probe.flags.c_contiguous:
            steps.append(lambda xp, x: xp.reshape(x, (-1,)))
        else:
            continue
        probe = steps[-1](np, probe)

    def view(xp, x):
        for step in steps:
            x = step(xp, x)
        return x

    return view


SHAPES = arrays.array_shapes(min_dims=1, max_dims=3, max_side=4)


@given(SHAPES, st.data())
def test_gradients_of_any_views_add_up(shape, data):
    first, second = draw_view(data, shape), draw_view(data, shape)

    def function(xp, x):
        spread = xp.broadcast_to(second(xp, x), (2, *second(xp, x).shape))
        return xp.sin(first(xp, x)) + xp.sum(spread**3) + xp.sum(x * x)

    check(function, shape)


@given(SHAPES, st.data())
def test_any_writes_through_views_give_right_gradients(shape, data):
    kinds = data.draw(st.lists(st.sampled_from("=+*0s"), min_size=1, max_size=3))
    writes = [(kind, draw_view(data, shape)) for kind in kinds]
    earlier = draw_view(data, shape)

    def function(xp, x, w):
        y = x * 2
        seen = earlier(xp, y)
        for kind, view in writes:
            target = view(xp, y)
            if kind == "=":
                target[...] = xp.cos(view(xp, w))
            elif kind == "+":
                target += view(xp, w)
            elif kind == "*":
                target *= view(xp, w)
            elif kind == "s":
                target *= target
            else:
                target[...] = 0.5
        return y + xp.sum(seen * seen)

    check(function, shape, shape)


def test_a_write_makes_earlier_views_of_a_constant_depend_on_it():
    def function(xp, w):
        buffer = xp.zeros((2, 3))
        column = buffer[:, 1]
        buffer[0] = w * w
        return column * 3

    check(function, (3,))


def test_overlapping_assignment():
    def function(xp, x):
        y = x * x
        y[1:] += y[:-1]
        y[...] = y[::-1]
        return y

    check(function, (5,))


def test_assignment_by_arrays_and_masks():
    def function(xp, x, w):
        y = x * x
        y[xp.asarray([2, 0]), 1:3] = w
        y[xp.asarray([0, 1]), xp.asarray([3, 0])] *= w[0]
        y.T[xp.asarray([True, False, False, True])] += w[1, 1]
        y[x > 1] = w[0, 0]
        return y

    check(function, (3, 4), (2, 2))


FUNCTIONS = {
    "advanced index": lambda xp, x: x[xp.asarray([2, 2, 0]), xp.asarray([1, 1, 3])],
    "mask": lambda xp, x: x[x > 0],
    "iteration": lambda xp, x: sum(row * i for i, row in enumerate(x)),
    "asarray": lambda xp, x: xp.asarray([x[0], x[2] * 2]),
    "concat": lambda xp, x: xp.concat([x, xp.ones((3, 1)), x[:, ::2]], axis=1),
    "stack": lambda xp, x: xp.stack([x, x * x], axis=1),
    "unstack": lambda xp, x: xp.unstack(x, axis=1)[2],
    "reshape by copy": lambda xp, x: xp.reshape(x.T, (2, 6)),
    "flip": lambda xp, x: xp.flip(x),
    "roll": lambda xp, x: xp.roll(x, (1, -1), axis=(0, 1)),
    "repeat": lambda xp, x: xp.repeat(x, xp.asarray([2, 0, 1]), axis=0),
    "tile": lambda xp, x: xp.tile(x, (2, 1, 2)),
    "tril": lambda xp, x: xp.tril(x) + xp.triu(x, k=2),
    "meshgrid": lambda xp, x: xp.multiply(*xp.meshgrid(x[0], x[:, 1])),
    "diff": lambda xp, x: xp.diff(x, n=2, prepend=x[:, :1]),
    "var": lambda xp, x: xp.var(x, axis=0, correction=1) + xp.std(x),
    "cumulative_sum": lambda xp, x: xp.cumulative_sum(x, axis=1, include_initial=True),
    "cumulative_prod": lambda xp, x: xp.cumulative_prod(x, axis=1),
    "tensordot": lambda xp, x: xp.tensordot(x, x.T, axes=1),
    "vecdot": lambda xp, x: xp.vecdot(x, x[0]),
    "copysign": lambda xp, x: xp.copysign(x, x[::-1]),
    "clip": lambda xp, x: xp.clip(x, min=x[0, 0] - 0.1),
    "small ones": lambda xp, x: xp.square(x) + xp.reciprocal(x) + xp.real(x) + xp.conj(+x),
    "take_along_axis": lambda xp, x: xp.take_along_axis(x, xp.argmax(x, axis=1)[:, None], axis=1),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_namespace_function_is_differentiable(name):
    check(FUNCTIONS[name], (3, 4))


def test_descending_sort_is_differentiable():
    x = leaf([1, 3, 2])
    with fc.fallback("allow"):
        fc.sort(x, descending=True).backward(fc.asarray([10.0, 20, 30]))
    assert x.grad.tolist() == [30, 10, 20]


def test_a_strided_view_can_be_a_leaf():
    x = fc.reshape(fc.arange(12.0), (3, 4))[::-1, 1::2].T
    x.requires_grad = True
    (fc.sum(x[1, :2] * 5) + fc.sum(x)).backward()
    assert x.grad.tolist() == [[1, 1, 1], [6, 6, 1]]


def test_a_broadcast_view_cannot_be_a_leaf():
    with pytest.raises(InvalidArgumentError, match="repeats"):
        fc.broadcast_to(fc.ones(1), (3,)).requires_grad = True


def test_a_leaf_is_written_only_under_no_grad():
    x = leaf([1, 2])
    with pytest.raises(AutogradError, match="leaf"):
        x += 1
    with pytest.raises(AutogradError, match="leaf"):
        x[0] = 5
    with fc.no_grad():
        x[0] += 1
    assert x.tolist() == [2, 2]
    assert x.is_leaf


def write_unrecorded(x):
    with fc.no_grad():
        x[0] = 7


def write_detached(x):
    x.detach()[1:] *= 2


def upload(x):
    x._upload(np.zeros(x.shape))


@pytest.mark.parametrize("write", [write_unrecorded, write_detached, upload])
def test_changing_a_saved_operand_is_an_error(write):
    x, w = leaf([1, 2]), fc.asarray([3.0, 4.0])
    y = fc.sum(x * w)
    write(w)
    with pytest.raises(AutogradError, match=r"multiply needs its operand b, float64\[2\]"):
        y.backward()
    assert x.grad is None


def test_changing_a_saved_result_is_an_error():
    y = fc.exp(leaf([1, 2]))
    y += 1
    with pytest.raises(AutogradError, match="exp needs its result"):
        fc.sum(y).backward()


def test_changing_what_no_rule_needs_is_allowed():
    x, w = leaf([1, 2]), fc.asarray([3.0, 4.0])
    y = fc.sum(x * w)
    write_unrecorded(x)
    y.backward()
    assert x.grad.tolist() == [3, 4]


@pytest.mark.parametrize("write", [write_unrecorded, write_detached, upload])
def test_an_unrecorded_write_to_a_result_is_an_error_at_its_next_use(write):
    y = leaf([1, 2]) + 1
    write(y)
    with pytest.raises(AutogradError, match="changed in place"):
        fc.sum(y)


def test_assigning_a_detached_self_cuts_the_gradient():
    x = leaf([1, 2])
    y = x * 3
    y[:1] = y.detach()[:1]
    fc.sum(y).backward()
    assert x.grad.tolist() == [0, 3]


def test_tracked_memory_is_not_shared_with_other_libraries():
    x = leaf([1, 2])
    assert not np.shares_memory(np.from_dlpack(x), np.from_dlpack(x.detach()))
    with pytest.raises(BufferError, match="detach"):
        np.from_dlpack(x, copy=False)
