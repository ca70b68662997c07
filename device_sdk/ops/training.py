"""Batch norm and cross entropy."""

from typing import Any

import numpy as np

from device_sdk import dtypes
from device_sdk._native import Layout
from device_sdk.dtypes import DType, HostArray
from device_sdk.errors import InvalidArgumentError
from device_sdk.ops import rules
from device_sdk.ops.bounds import Precision, conditioned
from device_sdk.ops.definition import OpDef, Signature, named
from device_sdk.ops.indexing import _index_view
from device_sdk.ops.labels import einsum
from device_sdk.ops.normalization import _log_error, _log_softmax
from device_sdk.ops.quantization import along
from device_sdk.ops.sampling import Draw, Sample


def _batch_norm_rule(x: Layout, *others: Layout | None, epsilon: float = 1e-5) -> Signature:
    operands = (x, *others)
    dtype = rules.common_dtype(operands, dtypes.FLOATS)
    if len(x.shape) < 2:
        raise InvalidArgumentError("x must be [batch, channels, ...]")
    if any(t and t.shape != x.shape[1:2] for t in others):
        raise InvalidArgumentError(f"every operand but x must be [{x.shape[1]}], for its channels")
    inputs = [t and rules.view(t, dtype) for t in operands]
    return Signature(inputs, [Layout(dtype, x.shape)], {"epsilon": float(epsilon)})


def _batch_norm(x: HostArray, *others: Any, epsilon: float) -> Any:
    mean, variance, weight, bias = others
    scale = (1 if weight is None else weight) / np.sqrt(variance + epsilon)
    y = (x - along(mean, 1, x.ndim)) * along(scale, 1, x.ndim)
    return y if bias is None else y + along(bias, 1, x.ndim)


def _batch_norm_error(p: Precision, result: HostArray, *operands: Any, epsilon: float) -> Any:
    x, mean, variance, weight, bias = operands
    # A kernel may fold the mean into the bias, so each term counts, not their difference.
    affine = (t if t is None else np.abs(t) for t in (weight, bias))
    return 8 * p.compute * _batch_norm(np.abs(x), -np.abs(mean), variance, *affine, epsilon=epsilon)


def _batch_norm_sample(draw: Draw, dtype: DType) -> Sample:
    shape = draw.shape(2)
    mean, deviation, *affine = draw.rng.normal(0, 1, (4, shape[1]))
    statistics = [dtypes.convert(t, dtype) for t in (mean, deviation**2 + 0.01)]
    optional = [draw.choice((None, *[dtypes.convert(t, dtype)] * 2)) for t in affine]
    operands = [draw.array(shape, dtype, tame=True), *statistics, *optional]
    return Sample(operands, {"epsilon": draw.choice((1e-5, 0.25))})


@rules.in_float32
def _batch_norm_parts(o: Any, x: Any, *others: Any, epsilon: float) -> Any:
    mean, variance, weight, bias = others
    scale = o.divide(1.0 if weight is None else weight, o.sqrt(o.add(variance, epsilon)))
    y = o.multiply(o.subtract(x, along(mean, 1, len(x.shape))), along(scale, 1, len(x.shape)))
    return y if bias is None else o.add(y, along(bias, 1, len(x.shape)))


def _cross_entropy_rule(logits: Layout, target: Layout) -> Signature:
    dtype = rules.common_dtype([logits], dtypes.FLOATS)
    if len(logits.shape) != 2 or target.shape != logits.shape[:1]:
        raise InvalidArgumentError("logits must be [rows, classes] and target [rows]")
    inputs = [rules.view(logits, dtype), _index_view(target, target.shape, logits.shape[1])]
    return Signature(inputs, [Layout(dtype, target.shape)], {"axis": 1})


def _picked(values: HostArray, target: HostArray) -> Any:
    return values[np.arange(len(target)), target]


def _cross_entropy(logits: HostArray, target: HostArray, *, axis: int) -> Any:
    return -_picked(_log_softmax(logits, axis=axis), target)


def _cross_entropy_error(
    p: Precision, result: HostArray, logits: HostArray, target: HostArray, axis: int
) -> Any:
    return _picked(_log_error(p, result, logits, axis), target)


def _cross_entropy_sample(draw: Draw, dtype: DType) -> Sample:
    rows, classes = draw.extents(2)
    logits = draw.array((rows, classes or 1), dtype, tame=True)
    if draw.values == "stress":  # overflows unless the maximum is subtracted
        logits = dtypes.convert(dtypes.widen(logits) * 100, dtype)
    return Sample([logits, draw.indices((rows,), classes or 1)])


def _cross_entropy_parts(o: Any, logits: Any, target: Any, *, axis: int) -> Any:
    picked = o.gather(o.log_softmax(logits, axis=axis), target[:, None], axis=axis)
    return o.negative(picked[:, 0])


OPS = (
    OpDef(
        name="batch_norm",
        doc="(x - mean) / sqrt(variance + epsilon) * weight + bias for x[n, c, ...]. The other "
        "operands are [c]: the statistics are given, not computed.",
        inputs=named("x mean variance weight? bias?", in_place="x"),
        attributes={"epsilon": "float"},
        rule=_batch_norm_rule,
        reference=_batch_norm,
        sample=_batch_norm_sample,
        bound=conditioned(
            1, _batch_norm_error, "8 eps ((|x| + |mean|) |weight| / deviation + |bias|)"
        ),
        decomposition=_batch_norm_parts,
        labels=einsum("nc* c c c c -> nc*"),
    ),
    OpDef(
        name="cross_entropy",
        doc="-log_softmax(logits[n, c])[i, target[i]] for each row i, of shape [n]. axis is 1. "
        "Targets are int32 or int64 in [-c, c), and count from the end if negative.",
        inputs=named("logits target", indexes="target"),
        attributes={"axis": "int"},
        rule=_cross_entropy_rule,
        reference=_cross_entropy,
        sample=_cross_entropy_sample,
        bound=conditioned(4, _cross_entropy_error, "the error of log_softmax"),
        decomposition=_cross_entropy_parts,
        labels=einsum("n. n -> n"),
        precision="float32",
    ),
)
