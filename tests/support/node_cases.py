"""ONNX's own node tests, and how their results are judged."""

import re
import warnings

import numpy as np
import onnx

from device_sdk import dtypes

#: Their expected values come from NumPy's generator.
RANDOM = r"test_bernoulli.*|test_training_dropout(_default)?(_mask)?"


def collected():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return collect_testcases(None)


def arrays(values):
    return [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in values]


def compare(case, result, output):
    if output is None or isinstance(output, list):
        assert type(result) is type(output)
        for pair in zip(result or (), output or (), strict=True):
            compare(case, *pair)
        return
    assert (result.dtype, result.shape) == (output.dtype, output.shape)
    # The cases' tolerance is about one ULP of float16, and less than one of bfloat16.
    half = output.dtype in dtypes.HALVES
    rtol = 2 * float(dtypes.finfo(output.dtype).eps) if half else case.rtol
    if not re.fullmatch(RANDOM, case.name):
        widen = dtypes.widen if output.dtype in dtypes.ALL else lambda x: x.astype(np.float32)
        np.testing.assert_allclose(widen(result), widen(np.asarray(output)), rtol, case.atol)


def check(case, run):
    for inputs, outputs in case.data_sets:
        for pair in zip(run(arrays(inputs)), arrays(outputs), strict=True):
            compare(case, *pair)
