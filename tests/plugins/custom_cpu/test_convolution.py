import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import windows

import framework_core as fc
from framework_core.core.tensor import ops

FORMS = [(np.float32, False), (np.float64, False), (np.float16, True)]


@pytest.mark.parametrize(("dtype", "channels_last"), FORMS)
@pytest.mark.parametrize("layer", windows.LAYERS)
def test_convolutions_that_cross_blocks(device, layer, dtype, channels_last):
    windows.check_convolution(device, layer, dtype, channels_last)


@pytest.mark.parametrize(("dtype", "channels_last"), FORMS)
@pytest.mark.parametrize("pool", windows.POOLS)
def test_poolings_that_cross_bands(device, pool, dtype, channels_last):
    windows.check_pooling(device, pool, dtype, channels_last)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(windows.layers(), st.sampled_from(FORMS))
def test_any_geometry(device, layer, form):
    windows.check_convolution(device, layer, *form)


#: A pass of the product takes whole windows, a row of taps, one tap, or a part of one.
LAYERS_BY_PASS = [
    ((2, 3, 19, 17), (70, 3, 7, 7), {"stride": 2, "padding": 3}),
    ((1, 32, 9, 8), (64, 32, 3, 3), {"padding": (1, 0, 2, 1)}),
    ((1, 128, 16, 15), (33, 128, 3, 3), {"padding": 2, "dilation": 2}),
    ((1, 600, 4, 5), (9, 600, 2, 2), {"padding": 1}),
    ((1, 301, 4, 5), (16, 301, 3, 2), {"padding": (4, 1)}),
    ((3, 300, 9, 9), (130, 300, 1, 1), {"stride": 2}),
    ((3, 20, 9, 9), (290, 20, 1, 1), {}),
]


def check_constant_layer(device, shape, filters, keywords, dtype):
    x, weight, bias = (windows.whole_numbers(s, dtype) for s in (shape, filters, filters[:1]))
    residual = windows.check(device, "conv2d", [x, weight, bias], True, 1, **keywords)
    operands = [x, weight, bias, residual]
    windows.check(device, "fused_conv2d", operands, True, 1, activation="relu", **keywords)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16])
@pytest.mark.parametrize("layer", LAYERS_BY_PASS)
def test_constant_weights_on_images_with_their_channels_last(device, layer, dtype):
    check_constant_layer(device, *layer, dtype)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=40)
@given(windows.layers(), st.sampled_from([2, 5, 24, 70]), st.integers(8, 20))
def test_any_geometry_with_the_channels_last(device, layer, channels, filters):
    (batch, _, *size), (_, _, *kernel), keywords = layer
    shapes = (batch, channels, *size), (filters, channels, *kernel)
    check_constant_layer(device, *shapes, keywords | {"groups": 1}, np.float32)


def test_the_number_of_threads_never_changes_a_result(create_plugin):
    def results(threads):
        device, rng, found = create_plugin(threads=threads).device(0), np.random.default_rng(0), []

        def draw(shape):
            return fc.asarray(rng.standard_normal(shape, np.float32), device=device)

        for shape, filters, keywords in windows.LAYERS:
            x, weight = draw(shape), draw(filters)
            y = ops.conv2d(x, weight, draw(filters[:1]), **keywords)
            of_x = ops.conv2d_input_grad(y, weight, input_size=shape[2:], **keywords)
            found += y, of_x, ops.conv2d_weight_grad(x, y, kernel_size=filters[2:], **keywords)
        return [y.numpy().tobytes() for y in found]

    assert results(1) == results(2) == results(5)
