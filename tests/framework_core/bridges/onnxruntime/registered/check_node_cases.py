"""ONNX's own node tests, wherever both the importer and ONNX Runtime's CPU pass them."""

import ctypes
import warnings
from collections import Counter, defaultdict

import numpy as np
import onnx
import onnxruntime as ort
from sessions import bridge, on_cpu, options, placement
from support import node_cases, sample

import device_sdk as sdk
from framework_core.onnx import backend
from framework_core.onnx.packed import BITS, byte_count, packed_bytes, unpacked_array


def is_foreign(dtype):
    """ONNX Runtime's Python takes and gives no arrays of ml_dtypes."""
    return dtype in BITS or dtype.name == "bfloat16"


def value_of(x):
    if not (isinstance(x, np.ndarray) and is_foreign(x.dtype)):
        return ort.OrtValue.ortvalue_from_numpy(np.asarray(x, order="C"))
    value = ort.OrtValue.ortvalue_from_shape_and_type(x.shape, element_type(x.dtype))
    data = (packed_bytes(x) if x.dtype in BITS else x).tobytes()
    ctypes.memmove(value.data_ptr(), data, len(data))
    return value


def element_type(dtype):
    return onnx.helper.np_dtype_to_tensor_dtype(dtype)


def array_of(value):
    dtype, shape = onnx.helper.tensor_dtype_to_np_dtype(value.element_type()), value.shape()
    if not is_foreign(dtype):
        return value.numpy()
    data = np.frombuffer(ctypes.string_at(value.data_ptr(), byte_count(dtype, shape)), np.uint8)
    return unpacked_array(data, dtype, shape) if dtype in BITS else data.view(dtype).reshape(shape)


def runner(session, case):
    graph = case.model.graph
    kinds = {x.type.tensor_type.elem_type for x in (*graph.input, *graph.output)} - {0}

    def run(inputs):
        inputs = [np.asarray(x) if isinstance(x, np.generic) else x for x in inputs]
        feed = {info.name: x for info, x in zip(graph.input, inputs, strict=True)}
        if not any(is_foreign(onnx.helper.tensor_dtype_to_np_dtype(x)) for x in kinds):
            return session.run(None, feed)
        values = {name: value_of(x) for name, x in feed.items()}
        return [*map(array_of, session.run_with_ort_values(None, values))]

    return run


def passes(case, prepare):
    try:
        node_cases.check(case, prepare())
    except Exception:  # ONNX Runtime's errors share no class
        return False
    return True


def test_a_case_that_both_pass_passes_through_the_provider():
    device, results, nodes = "custom_cpu", defaultdict(list), Counter()
    with sdk.fallback("allow"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for case in sample(node_cases.collected(), 400):
            if not passes(case, lambda case=case: runner(on_cpu(case.model), case)):
                continue
            if not passes(case, lambda case=case: backend.prepare(case.model, device).run):
                continue
            try:
                session = bridge.session(case.model, device, options())
                node_cases.check(case, runner(session, case))
            except Exception as error:
                results["wrong"].append(f"{case.name}: {str(error)[-300:]}")
                continue
            ours, theirs = placement(session)
            results["partly" if ours and theirs else "left" if theirs else "whole"].append(
                case.name
            )
            nodes.update(claimed=sum(map(len, ours)), left=len(theirs))
    counts = {verdict: len(names) for verdict, names in results.items()}
    print(f"Of {sum(counts.values())} cases: {counts}. Their nodes: {dict(nodes)}")
    print("Not claimed whole:", *results["partly"], *results["left"])
    assert not results["wrong"], "\n".join(results["wrong"])
    assert counts["whole"] >= 0.95 * sum(counts.values())
