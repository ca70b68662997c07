"""ONNX's own node tests, for the operators that are supported."""

import warnings

import numpy as np
import onnx
import pytest

import device_sdk as sdk
import framework_core as fc
import framework_core.onnx
from device_sdk import dtypes
from framework_core.onnx.model import OPERATORS


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


@pytest.mark.heavy
def test_a_node_test_gives_the_right_answer_or_is_unsupported():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        every_case = collect_testcases(None)
    exercised, wrong, passed = set(), {}, 0
    for case in every_case:
        # ONNX's own evaluator fails the expanded log-softmax cases.
        if "logsoftmax" in case.name and "expanded" in case.name:
            continue
        for opset in case.model.opset_import:  # a case names the oldest in which it is valid
            opset.version = max(opset.version, 9)
        try:
            model = framework_core.onnx.load(case.model)
            for inputs, outputs in case.data_sets:
                with fc.fallback("allow"):  # inverse trigonometry has only the host reference
                    results = model.run(dict(zip(model.inputs, map(as_array, inputs), strict=True)))
                for result, output in zip(results.values(), map(as_array, outputs), strict=True):
                    assert (result.dtype, result.shape) == (output.dtype, output.shape)
                    # The cases' tolerance is below one ULP of the half types.
                    half = output.dtype in dtypes.HALVES
                    rtol = 2 * float(dtypes.finfo(output.dtype).eps) if half else case.rtol
                    pair = dtypes.widen(result.numpy()), dtypes.widen(np.asarray(output))
                    np.testing.assert_allclose(*pair, rtol=rtol, atol=case.atol)
        except sdk.UnsupportedError:
            continue
        except (AssertionError, sdk.Error) as error:
            wrong[case.name] = str(error)[:300]
        else:
            passed += 1
            exercised |= {node.op_type for node in case.model.graph.node}
    print(f"{passed} of {len(every_case)} pass")
    assert not wrong, "\n".join(f"{name}: {error}" for name, error in wrong.items())
    assert exercised >= set(OPERATORS)
