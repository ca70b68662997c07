"""Convolution and pooling, against loops over the windows."""

import itertools

import numpy as np
import pytest

import framework_core as fc
from framework_core.core.tensor import op
from framework_core.lowering import pooling
from framework_core.lowering.convolution import Convolution
from framework_core.lowering.windows import Axis

AXES = [Axis(7, 3, 2, 1, 1, 0), Axis(6, 2, 3, 2, 0, 1), Axis(5, 2, 2, 1, 1, 1)]
ranks = pytest.mark.parametrize("rank", [1, 2, 3])


def floats(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def taps(axes):
    """Each window, tap and pixel, where the tap is not on padding."""
    for window in np.ndindex(*(a.windows for a in axes)):
        for tap in np.ndindex(*(a.kernel for a in axes)):
            steps = zip(axes, window, tap, strict=True)
            pixel = tuple(w * a.stride + t * a.dilation - a.before for a, w, t in steps)
            if all(0 <= i < a.extent for i, a in zip(pixel, axes, strict=True)):
                yield window, tap, pixel


def close(actual, expected):
    np.testing.assert_allclose(actual.numpy(), expected, atol=1e-4, strict=True)


@ranks
def test_a_grouped_convolution_and_its_gradients(rank):
    axes = AXES[:rank]
    x, w = floats(2, 4, *(a.extent for a in axes)), floats(6, 2, *(a.kernel for a in axes))
    g = floats(2, 6, *(a.windows for a in axes))
    y, of_x, of_w = map(np.zeros_like, (g, x, w))
    for (window, tap, pixel), f, c in itertools.product(taps(axes), range(6), range(2)):
        i, j, k = (..., f // 3 * 2 + c, *pixel), (f, c, *tap), (..., f, *window)
        y[k] += x[i] * w[j]
        of_x[i] += g[k] * w[j]
        of_w[j] += g[k] @ x[i]
    convolution, (x, w, g) = Convolution(axes, 2), map(fc.asarray, (x, w, g))
    close(convolution.forward(x, w, using=op.conv2d), y)
    found = convolution.gradients(g, x, w, [True, True], transposed=False)
    close(found[0], of_x)
    close(found[1], of_w)


@ranks
def test_a_max_pool_finds_the_first_maximum_or_the_last_nan(rank):
    axes = [axis.ceiled() for axis in AXES[:rank]]
    x = floats(1, 1, *(a.extent for a in axes)).round()
    x[x == 1] = np.nan
    shape = (1, 1, *(a.windows for a in axes))
    y, positions = np.full(shape, -np.inf, np.float32), np.zeros(shape, np.int64)
    for window, _, pixel in taps(axes):
        if (value := x[0, 0][pixel]) > y[0, 0][window] or np.isnan(value):
            y[0, 0][window] = value
            positions[0, 0][window] = np.ravel_multi_index(pixel, x.shape[2:])
    largest = pooling.max_pool(fc.asarray(x), axes)
    close(largest, y)
    close(pooling.max_pool_positions(fc.asarray(x), axes, largest), positions)


@ranks
def test_an_average_pool_and_its_gradient_leave_out_padding(rank):
    axes = [axis.ceiled() for axis in AXES[:rank]]
    x, g = floats(2, 3, *(a.extent for a in axes)), floats(2, 3, *(a.windows for a in axes))
    y, of_x = np.zeros_like(g), np.zeros_like(x)
    for window, group in itertools.groupby(taps(axes), lambda each: each[0]):
        pixels = [pixel for _, _, pixel in group]
        for pixel in pixels:
            y[(..., *window)] += x[(..., *pixel)] / len(pixels)
            of_x[(..., *pixel)] += g[(..., *window)] / len(pixels)
    close(pooling.average_pool(fc.asarray(x), axes, False), y)
    close(pooling.average_pool_grad(fc.asarray(g), axes, False), of_x)


def test_padding_may_count_in_an_average_but_an_overhang_never_does():
    x = fc.asarray(np.float32([[[3, 6, 9, 12]]]))
    y = pooling.average_pool(x, [Axis(4, 3, 2, 1, 1, 1).ceiled()], True)
    assert y.tolist() == [[[(0 + 3 + 6) / 3, (6 + 9 + 12) / 3, (12 + 0) / 2]]]


@pytest.mark.parametrize(
    ("pool", "expected"),
    [(pooling.sum_pool, [1, 2, 2, 1]), (pooling.max_pool, [0, 2, 1, 0])],
)
def test_gradients_flow_through_windows_that_overlap(pool, expected):
    x = fc.asarray(np.float32([1, 5, 5, 2]).reshape(1, 1, 4, 1, 1))
    x.requires_grad = True
    fc.sum(pool(x, [Axis(4, 2), Axis(), Axis()])).backward()
    assert x.grad.numpy().ravel().tolist() == expected
