"""A SIMULATED toolchain: ONNX Runtime on the CPU. Delete this file when yours is connected."""

import importlib
import os
from importlib.metadata import version

import numpy as np
from device_sdk import UnsupportedError
from device_sdk.plugin import Call
from device_sdk.plugin.onnx import Model, Run

VERSION = f"{version('onnxruntime')} (simulated)"


def build(model: Model) -> Run:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    ort, onnx = map(importlib.import_module, ("onnxruntime", "onnx"))  # slow, so not for `list`

    def shared(array: np.ndarray) -> object:
        code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array, code)

    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1  # else each model has a pool of its own
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_external_initializers([*model.weights], [*map(shared, model.weights.values())])
    try:
        session = ort.InferenceSession(model.proto.SerializeToString(), options)
    except ort.capi.onnxruntime_pybind11_state.NotImplemented as error:
        raise UnsupportedError(str(error)) from None

    def run(inputs: dict[str, np.ndarray], outputs: dict[str, np.ndarray]) -> None:
        binding = session.io_binding()
        for name, array in inputs.items():
            binding.bind_ortvalue_input(name, shared(array))
        for name, array in outputs.items():
            binding.bind_ortvalue_output(name, shared(array))
        session.run_with_iobinding(binding)

    return run


def check(device: object, call: Call) -> None:
    """Declines what ONNX Runtime gets wrong. The host decomposes that, or computes it."""
    op, dtypes = call.op.removeprefix("dsdk."), [x.dtype for x in call.inputs if x]
    if op in ("sigmoid", "silu", "asin", "acos"):
        raise UnsupportedError("its approximation is too coarse")
    if op in ("sin", "cos", "tanh", "log_softmax") and dtypes[0] == np.float64:
        raise UnsupportedError("its float64 version is inexact")
    if op == "prod" and dtypes[0].kind in "iu":
        raise UnsupportedError("it saturates")
    if op.startswith(("integer_", "quantized_")) and dtypes[0] != dtypes[1]:
        raise UnsupportedError("without VNNI, products of uint8 and int8 saturate")


def where(o, condition, a, b):
    """Its Where turns a -0.0 of the first branch into 0.0."""
    if a.dtype.kind == "f":
        return o.Mul(o.Where(condition, 1, b), o.Where(o.Not(condition), 1, a))
    return o.Where(condition, *(o.cast(x, "int32") if x.dtype == bool else x for x in (a, b)))


def cast(o, x):
    """It merges two casts in a row, though the first one rounds."""
    return o.Identity(o.cast(x, o.results[0].dtype))


def total(o, x, axes):
    """Its ReduceSum saturates integers, and its CumSum wraps them."""
    if x.dtype.kind == "f":
        return o.ReduceSum(x, axes, noop_with_empty_axes=1)
    for axis in axes:
        x = o.Gather(o.CumSum(x, o.scalar(axis)), (-1,), axis=axis)
    return x


#: Other spellings of ops, where the usual operator will not do.
RULES = {
    "dsdk.where": where,
    "dsdk.cast": cast,
    "dsdk.sum": total,
    "dsdk.log": lambda o, x: o.Log(o.cast(x, "float64")),  # its float32 version is too coarse
    "dsdk.tanh": lambda o, x: o.Where(o.Greater(o.Abs(x), 1e-30), o.Tanh(x), x),  # for subnormals
}
