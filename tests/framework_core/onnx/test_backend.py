import unittest

import numpy as np
import onnx
import pytest
from support.models import parsed

import device_sdk as sdk
from framework_core.onnx import backend

A, B = np.float32([1, 2]), np.float32([5, 3])
MODEL = parsed("(float[2] a, float[2] b) => (less, more) {less = Sub(a, b) more = Add(a, b)}")


@pytest.mark.parametrize("inputs", [[A, B], (A, B), {"b": B, "a": A}])
def test_inputs_and_results_go_by_position_or_by_name(inputs):
    results = backend.prepare(MODEL, "custom_cpu:0").run(inputs)
    assert results[0].tolist() == results["less"].tolist() == [-4, -1]
    assert results.more.tolist() == [6, 5]


def test_a_wrong_number_of_inputs_is_explained():
    with pytest.raises(sdk.InvalidArgumentError, match="1 inputs were given for a, b"):
        backend.run_model(MODEL, A)


def test_a_node_runs_in_the_opset_that_is_asked_for():
    node = onnx.helper.make_node("Softmax", ["x"], ["y"])
    x = np.zeros((1, 2, 4), np.float32)
    assert (backend.run_node(node, [x])[0] == 1 / 4).all()
    assert (backend.run_node(node, [x], opset_version=11)[0] == 1 / 8).all()


def test_it_says_what_it_supports():
    assert [backend.supports_device(d) for d in ("CPU", "custom_cpu", "CUDA")] == [1, 1, 0]
    assert backend.is_compatible(MODEL)
    assert not backend.is_compatible(parsed("(float[2, 2] x) => (y) {y = Det(x)}"))


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_onnxs_own_runner_drives_it():
    from onnx.backend.test import BackendTest

    runner = BackendTest(backend, __name__).include("^test_(lstm|conv)_.*_cpu$")
    nodes = unittest.defaultTestLoader.loadTestsFromTestCase(
        runner.test_cases["OnnxBackendNodeModelTest"]
    )
    result = nodes.run(unittest.TestResult())
    assert result.wasSuccessful(), result.errors + result.failures
    assert result.testsRun - len(result.skipped) >= 8
