import numpy as np
import pytest
from device_sdk_opencl_gpu import OpenCLPlugin
from hypothesis import given, settings
from plugins.opencl_gpu.driver import Driver
from support import windows

from device_sdk import dtypes
from device_sdk.runtime.plugin import Plugin
from plugins.opencl_gpu import cases


@pytest.fixture(scope="module", params=["cpu", pytest.param("gpu", marks=pytest.mark.heavy)])
def device(request):
    plugin = Plugin(OpenCLPlugin().__dsdk_table__()).create({"variant": request.param})
    yield plugin.device()
    plugin.close()


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("layer", windows.LAYERS)
def test_convolutions_that_cross_tiles(device, layer, channels_last):
    windows.check_convolution(device, layer, channels_last=channels_last)


@pytest.mark.parametrize("pool", windows.POOLS)
def test_poolings_of_long_rows(device, pool):
    windows.check_pooling(device, pool)


@settings(max_examples=30)
@given(windows.layers())
def test_any_geometry(device, layer):
    windows.check_convolution(device, layer)


def test_a_depthwise_weight_gradient_that_takes_two_launches(device):
    windows.check_convolution(device, ((3, 2, 1400, 4), (2, 1, 1, 1), {"groups": 2}))


def test_a_new_shape_causes_no_new_build():
    driver = Driver(variant="cpu")
    cases.convolutions(driver, dtypes.float32)
    cases.pooling(driver, dtypes.float32)
    assert len(driver.device.programs) == 2


@pytest.mark.heavy
def test_padding_that_spans_2_to_the_31_gets_64_bit_indices():
    driver, x = Driver(variant="cpu"), np.arange(8, dtype=np.float32).reshape(1, 1, 2, 4)
    far = {"stride": (2**30, 1), "padding": (2**30, 0, 0, 0), "dilation": (1, 1), "groups": 1}
    expected = np.array([[[[0, 0, 0, 0], [0, 3, 6, 9]]]])
    cases.check(driver, "conv2d", [x, np.full((1, 1, 1, 1), 3, "f4"), None], expected, "f4", **far)
    assert [program.index_dtype for program in driver.device.programs.values()] == [np.int64]
