import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import windows

import framework_core as fc
from framework_core.tensor import ops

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
