"""What the checks share."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as errors

from framework_core.bridges import onnxruntime as bridge

__all__ = ["errors"]

SIMULATED = Path(__file__).with_name("simulated.py")
PLUGINS = ["custom_cpu", "opencl_gpu"]
ort.set_default_logger_severity(4)


def options(*, whole=False, optimize=True, **entries):
    """With `whole`, a session fails unless the provider claims every node."""
    made = ort.SessionOptions()
    made.intra_op_num_threads = 1
    if not optimize:
        made.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    entries |= {"session.disable_cpu_ep_fallback": int(whole)}
    for key, value in (entries | {"session.record_ep_graph_assignment_info": 1}).items():
        made.add_session_config_entry(key, str(value))
    return made


def whole(model, device="custom_cpu", **provider_options):
    return bridge.session(model, device, options(whole=True), **provider_options)


def on_cpu(model, **keywords):
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return ort.InferenceSession(source, options(**keywords), ["CPUExecutionProvider"])


def placement(session):
    """The operators of each of our partitions, and those on ONNX Runtime's CPU."""
    ours, theirs = [], []
    for part in session.get_provider_graph_assignment_info():
        kinds = sorted(node.op_type for node in part.get_nodes())
        theirs.extend(kinds) if part.ep_name == "CPUExecutionProvider" else ours.append(kinds)
    return ours, sorted(theirs)


def agree(session, model, feed, tolerance=1e-5):
    pairs = zip(session.run(None, feed), on_cpu(model).run(None, feed), strict=True)
    for actual, expected in pairs:
        if np.asarray(expected).dtype.kind == "f":
            np.testing.assert_allclose(actual, expected, tolerance, tolerance, strict=True)
        else:
            np.testing.assert_array_equal(actual, expected, strict=True)


def with_weights(model, **arrays):
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, k) for k, x in arrays.items())
    return model
