"""The CNN of examples/train_digits.py, and the same network as an ONNX model."""

import functools
import runpy
from types import SimpleNamespace

import numpy as np
import onnx

from support import ROOT, models

_GRAPH = """(float[batch, 1, 8, 8] images) => (float[batch, 10] logits) {
    [conv1] a = Conv <pads = [1, 1, 1, 1]> (images, "0.weight")
    [norm] b = BatchNormalization(a, "1.weight", "1.bias", "1.running_mean", "1.running_var")
    c = Relu(b)
    [conv2] d = Conv <pads = [1, 1, 1, 1]> (c, "3.weight", "3.bias")
    e = Relu(d)
    f = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (e)
    g = Flatten(f)
    [linear1] h = Gemm <transB = 1> (g, "8.weight", "8.bias")
    i = Relu(h)
    [linear2] logits = Gemm <transB = 1> (i, "10.weight", "10.bias")
}"""


@functools.cache
def example():
    return SimpleNamespace(**runpy.run_path(str(ROOT / "examples" / "train_digits.py")))


def arrays():
    """Images and labels to train on, and those held out."""
    return [tuple(map(np.array, zip(*pairs, strict=True))) for pairs in example().digits()]


def as_onnx(model):
    proto = models.parsed(_GRAPH)
    for name, x in model.state_dict().items():
        if x.ndim:
            proto.graph.initializer.append(onnx.numpy_helper.from_array(x.numpy(), name))
    return proto
