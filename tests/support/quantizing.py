"""Float models to quantise, and what is asked of every quantised file."""

import numpy as np
import onnx

from support import models


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def weighted(text, opset=13, **weights):
    """A model in ONNX's text form. A weight is an array, or the shape of a random one."""
    model = models.parsed(text, opset)
    for seed, (name, x) in enumerate(weights.items(), 1):
        values = normal(*x, seed=seed) if isinstance(x, tuple) else x
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    return model


def small_cnn(batch="n", opset=13, **weights):
    text = f"""(float[{batch}, 2, 6, 6] x) => (float[{batch}, 5] y) {{
        [first] a = Conv <pads = [1, 1, 1, 1]> (x, w1)
        [norm] b = BatchNormalization(a, gamma, beta, mean, variance)
        c = Relu(b)
        [second] d = Conv(c, w2, b2)
        e = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (d)
        f = Flatten(e)
        [head] y = Gemm <transB = 1> (f, w3, b3)
    }}"""
    shapes = {"w1": (4, 2, 3, 3), "gamma": (4,), "beta": (4,), "mean": (4,), "w2": (3, 4, 3, 3)}
    shapes |= {"b2": (3,), "w3": (5, 12), "b3": (5,), "variance": np.float32([1, 2, 0.5, 9])}
    return weighted(text, opset, **shapes | weights)


def distance(actual, expected):
    """The relative root-mean-square error."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def quantized_layers(model):
    """The names of the nodes whose weight comes from 8-bit integers."""
    narrow = (onnx.TensorProto.INT8, onnx.TensorProto.UINT8)
    codes = {x.name for x in model.graph.initializer if x.data_type in narrow}
    nodes = model.graph.node
    weights = {
        n.output[0] for n in nodes if n.op_type == "DequantizeLinear" and n.input[0] in codes
    }
    return [node.name for node in nodes if weights.intersection(node.input)]


def products(graphs):
    """The catalogue's products in these graphs, in order."""
    names = (op.name.removeprefix("dsdk.") for graph in graphs for op in graph)
    return [name for name in names if name.endswith(("matmul", "linear", "conv2d", "forward"))]
