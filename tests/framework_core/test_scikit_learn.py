"""scikit-learn reads SCIPY_ARRAY_API on import, so it runs in a process of its own."""

import pytest
from support import python

SCRIPT = """
import sys
import numpy as np
import sklearn
from sklearn.metrics import mean_squared_error
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.preprocessing import MinMaxScaler
import framework_core as fc

def results(a, b):
    scaler = MinMaxScaler(clip=True).fit(a)
    return [
        rbf_kernel(a), rbf_kernel(a, b[:7], gamma=0.3),
        mean_squared_error(a, b, multioutput="raw_values", sample_weight=abs(b[:, 0])),
        scaler.data_min_, scaler.scale_, scaler.transform(b), scaler.inverse_transform(b),
    ], mean_squared_error(a, b)

def refuse(*arguments, **keywords):
    raise AssertionError("scikit-learn turned a tensor into a NumPy array")

fc.Tensor.__array__ = fc.Tensor.__dlpack__ = refuse
for dtype, tolerance in (("float32", 1e-5), ("float64", 1e-13)):
    a, b = np.random.default_rng(0).standard_normal((2, 40, 6)).astype(dtype)
    expected, error = results(a, b)
    x, y = (fc.asarray(values, device=sys.argv[1]) for values in (a, b))
    with sklearn.config_context(array_api_dispatch=True), fc.fallback("error"):
        tensors, number = results(x, y)
    np.testing.assert_allclose(number, error, rtol=tolerance)
    for tensor, array in zip(tensors, expected, strict=True):
        assert (tensor.device, tensor.dtype) == (x.device, array.dtype)
        np.testing.assert_allclose(tensor.numpy(), array, rtol=tolerance, atol=tolerance)
"""


@pytest.mark.heavy
@pytest.mark.parametrize("device", ["custom_cpu", "opencl_gpu"])
def test_scikit_learn_computes_on_the_device_with_numpys_results(device):
    python(SCRIPT, device, env={"SCIPY_ARRAY_API": "1"})
