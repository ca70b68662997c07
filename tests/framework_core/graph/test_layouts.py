"""Programs keep images with their channels last, and nobody who calls them can tell."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import framework_core as fc
from device_sdk._native import Layout
from framework_core import functional
from framework_core.graph import layouts

SHAPE = (2, 4, 3, 6)
bounds = st.none() | st.integers(-5, 5)
slices = st.builds(slice, bounds, bounds, st.sampled_from([None, 2, -1, -2]))
RESHAPES = [SHAPE, (8, 3, 6), (2, 4, 18), (2, 2, 2, 3, 6), (2, 12, 6), (144,), (2, 4, 3, 2, 3)]


def elements(memory, layout, offset):
    strides = [stride * memory.itemsize for stride in layout.strides]
    return np.ndarray(layout.shape, memory.dtype, memory, offset, strides)


def moved(view):
    """Of an image whose elements are their own positions."""
    image = Layout(fc.float32, SHAPE, (72, 18, 6, 1))
    layout = Layout(fc.float32, view.shape, tuple(stride // 4 for stride in view.strides))
    found = layouts.moved_view(image, layout, 4 * int(view.flat[0]) if view.size else 0)
    return found and elements(numbered().transpose(0, 2, 3, 1).copy(), *found)


def numbered():
    return np.arange(math.prod(SHAPE), dtype=np.float32).reshape(SHAPE)


@settings(max_examples=300)
@given(st.sampled_from(RESHAPES), st.data())
def test_a_moved_view_has_the_same_elements(shape, data):
    view = numbered().reshape(shape).transpose(data.draw(st.permutations(range(len(shape)))))
    view = view[tuple(data.draw(slices) for _ in shape)]
    if (found := moved(view)) is not None:
        np.testing.assert_array_equal(found, view)
    else:
        assert shape != SHAPE or not view.size


def test_a_view_that_joins_channels_and_rows_cannot_move():
    assert moved(numbered().reshape(2, 12, 6)) is None


def convolve(x, weight):
    return functional.conv2d(x, weight, padding=1)


def written_in_part(x):
    x[:, 2:5, 1:] += 1
    return x


#: Each keeps 8 channels, and whole numbers whole.
STEPS = {
    "relu": functional.relu,
    "pool": lambda x: functional.max_pool2d(x, 2, stride=1),
    "residual": lambda x: x + functional.relu(x),
    "join": lambda x: fc.concat([x[:, 5:], x[:, :5] * 2], axis=1),
    "stack rows": lambda x: fc.concat([x, -x], axis=2),
    "shuffle": lambda x: fc.reshape(
        fc.permute_dims(fc.reshape(x, (2, 2, 4, *x.shape[2:])), (0, 2, 1, 3, 4)), x.shape
    ),
    "flatten": lambda x: fc.reshape(fc.cumulative_sum(fc.reshape(x, (2, -1)), axis=1), x.shape) % 5,
    "transpose": lambda x: x.mT,
    "flip": lambda x: x[:, ::-1, :, ::-1],
    "gate": lambda x: x - fc.max(x, axis=(2, 3), keepdims=True),
    "write": written_in_part,
    "take": lambda x: fc.take(x, fc.asarray([3, 1, 0, 7, 7, 2, 5, 4], device=x.device), axis=1),
}


@pytest.fixture(scope="module")
def weight():
    values = np.random.default_rng(0).integers(-1, 2, (8, 8, 3, 3)).astype(np.float32)
    tensor = fc.asarray(values, device="custom_cpu")
    tensor._freeze()
    return tensor


def image():
    values = np.random.default_rng(1).integers(-2, 3, (2, 8, 6, 7)).astype(np.float32)
    return fc.asarray(values, device="custom_cpu")


@settings(max_examples=60, deadline=None)
@given(st.lists(st.sampled_from(list(STEPS)), min_size=1, max_size=4), st.booleans())
def test_any_network_gives_the_eager_result(weight, names, returns_hidden):
    def network(x):
        hidden = convolve(x, weight)
        for name in names:
            hidden = STEPS[name](hidden)
        return [convolve(hidden, weight), *[hidden] * returns_hidden]

    with fc.fallback("error"):
        for found, expected in zip(fc.to_static(network)(image()), network(image()), strict=True):
            np.testing.assert_array_equal(found.numpy(), expected.numpy())


def test_only_the_hidden_images_have_their_channels_last(weight, monkeypatch):
    def network(x):
        return convolve(STEPS["join"](STEPS["pool"](convolve(x, weight))), weight)

    def spy(graph, choose=layouts.choose_channels_last):
        chosen.extend(found := choose(graph))
        return found

    chosen = []
    monkeypatch.setattr(layouts, "choose_channels_last", spy)
    y = fc.to_static(network)(image())
    assert {x.layout.shape for x in chosen} >= {(2, 8, 6, 7), (2, 8, 5, 6), (2, 5, 5, 6)}
    assert np.from_dlpack(y).flags.c_contiguous
