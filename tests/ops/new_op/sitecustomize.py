"""One more entry for the catalogue. Python imports this file as it starts, in every process."""

import numpy as np

from device_sdk import dtypes
from device_sdk._native import Layout
from device_sdk.ops import CATALOGUE, rules
from device_sdk.ops.bounds import conditioned
from device_sdk.ops.definition import OpDef, Signature, named
from device_sdk.ops.labels import einsum
from device_sdk.ops.sampling import Sample

DTYPES = (dtypes.float32, dtypes.float64)


def rule(x, gain, *, epsilon=0.5):
    dtype = rules.common_dtype((x, gain), DTYPES)
    inputs = [rules.view(x, dtype), rules.view(gain, dtype, x.shape[-1:])]
    return Signature(inputs, [Layout(dtype, x.shape)], {"epsilon": float(epsilon)})


def reference(x, gain, *, epsilon):
    return x / np.sqrt((x * x).sum(-1, keepdims=True) + epsilon) * gain


def sample(draw, dtype):
    shape = draw.shape(1)
    operands = [draw.array(each, dtype, tame=True) for each in (shape, shape[-1:])]
    return Sample(operands, {"epsilon": draw.choice((0.5, 1e-3))})


def error(p, result, x, gain, epsilon):
    return p.summing(x.shape[-1] + 1) * np.abs(result)


def decomposition(o, x, gain, *, epsilon):
    squares = o.sum(o.multiply(x, x), axes=-1, keepdims=True)
    return o.multiply(o.divide(x, o.sqrt(o.add(squares, epsilon))), gain)


CATALOGUE["unit_rows"] = OpDef(
    name="unit_rows",
    doc="x / sqrt(sum(x^2) + epsilon) * gain over the last axis.",
    inputs=named("x gain"),
    attributes={"epsilon": "float"},
    dtypes=DTYPES,
    rule=rule,
    reference=reference,
    sample=sample,
    bound=conditioned(8, error, "S(n) |result|"),
    decomposition=decomposition,
    labels=einsum("*. . -> *."),
    precision="float32",
)
