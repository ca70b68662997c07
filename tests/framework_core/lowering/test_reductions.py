import numpy as np
import pytest

import framework_core as fc
from device_sdk.runtime.discovery import registry
from device_sdk.runtime.plugin import Plugin
from framework_core.lowering.reductions import top_k


@pytest.mark.parametrize(("largest", "expected"), [(False, [2, 1, 0]), (True, [0, 0, 0])])
def test_the_top_one_counts_nan_as_the_largest_value(largest, expected):
    x = np.float32([[np.nan, 2, 1, 1], [np.nan, np.inf, np.nan, np.inf], [np.nan] * 4])
    values, indices = top_k(fc.asarray(x), 1, -1, largest=largest)
    assert indices[:, 0].tolist() == expected
    np.testing.assert_array_equal(values[:, 0].numpy(), np.sort(x)[:, -1 if largest else 0])


@pytest.mark.parametrize("missing", ["argsort", "top_k"])
def test_a_device_needs_only_one_of_top_k_and_argsort(missing):
    plugin = Plugin(registry.find("custom_cpu").require().table_address).create({})
    plugin.kernels = {k: v for k, v in plugin.kernels.items() if k[0] != f"dsdk.{missing}"}
    try:
        x = fc.asarray(np.float32([1, 5, np.nan, 5, 7]), device=plugin.device())
        with fc.fallback("error"):
            assert top_k(x, 3, 0, largest=True)[1].tolist() == [2, 4, 1]
    finally:
        plugin.close()
