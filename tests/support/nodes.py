"""Models of one ONNX node, run here and in ONNX Runtime."""

import numpy as np
import onnx

from framework_core.onnx import load
from support import models


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def random_bytes(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


def one_node(kind, inputs, outputs="y", fed=1, domain="com.microsoft", opset=23, **attributes):
    """A model and its feed. The inputs after the first `fed` are initializers."""
    helper = onnx.helper
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    results = [name.strip("-") for name in outputs.split()]
    node = helper.make_node(kind, names, results, domain=domain, **attributes)
    arrays = {name: np.asarray(x) for name, x in zip(names, inputs, strict=True) if name}
    feed = {name: arrays.pop(name) for name in names[:fed] if name}
    graph = helper.make_graph(
        [node],
        "g",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feed.items()
        ],
        [onnx.ValueInfoProto(name=name) for name in results if name],
        [onnx.numpy_helper.from_array(x, name) for name, x in arrays.items()],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feed


def both(*arguments, **keywords):
    """Pairs of our output and ONNX Runtime's."""
    model, feed = one_node(*arguments, **keywords)
    expected = models.onnxruntime_outputs(model, feed, optimize=False)
    actual = [x.numpy() for x in load(model).run(feed).values()]
    assert [(x.shape, x.dtype) for x in actual] == [(x.shape, x.dtype) for x in expected]
    return list(zip(actual, expected, strict=True))


def agree(*arguments, tolerance=2e-5, **keywords):
    for actual, expected in both(*arguments, **keywords):
        np.testing.assert_allclose(actual, expected, 0, tolerance * np.abs(expected).max())


def run(*arguments, **keywords):
    model, feed = one_node(*arguments, **keywords)
    return [x.numpy() for x in load(model).run(feed).values()]
