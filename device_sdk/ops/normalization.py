"""Softmax, layer norm and RMS norm."""

from functools import partial
from typing import Any

import numpy as np

from device_sdk import dtypes
from device_sdk import layout as views
from device_sdk._native import Layout
from device_sdk.dtypes import DType, HostArray
from device_sdk.errors import InvalidArgumentError
from device_sdk.ops import rules
from device_sdk.ops.bounds import Precision, conditioned, underflow
from device_sdk.ops.definition import Maybe, OpDef, Signature, named
from device_sdk.ops.labels import along_axis, einsum
from device_sdk.ops.sampling import Draw, Sample


def _shifted(x: HostArray, axis: int) -> Any:
    return x - x.max(axis, keepdims=True, initial=-np.inf)


def softmax(x: HostArray, *, axis: int) -> Any:
    powers = np.exp(_shifted(x, axis))
    return powers / powers.sum(axis, keepdims=True)


def _log_softmax(x: HostArray, *, axis: int) -> Any:
    shifted = _shifted(x, axis)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def _softmax_sample(draw: Draw, dtype: DType) -> Sample:
    shape, axis = draw.lines()
    x = dtypes.widen(draw.array(shape, dtype, tame=True))
    if draw.values == "stress" and x.size:
        # Rows far from 0 overflow or vanish unless the true maximum is subtracted.
        rows = views.with_extent(shape, axis, 1)
        x = x + draw.rng.choice((-800, 0, 800), rows)
        anywhere = draw.rng.integers(shape[axis], size=rows)
        peak = np.where(draw.rng.random(rows) < 0.25, shape[axis] - 1, anywhere)
        lift = np.take_along_axis(x, peak, axis) + draw.rng.choice((0, 200, 900, 900), rows)
        np.put_along_axis(x, peak, lift, axis)
    return Sample([dtypes.convert(x, dtype)], {"axis": axis})


def _log_error(p: Precision, result: HostArray, x: HostArray, axis: int) -> Any:
    return p.summing_at_worst(x.shape[axis]) + p.compute * (12 + 2 * np.abs(_shifted(x, axis)))


def _softmax_error(p: Precision, result: HostArray, x: HostArray, axis: int) -> Any:
    return result * _log_error(p, result, x, axis) + underflow(p)


@rules.in_float32
def _softmax_parts(o: Any, x: Any, *, axis: int) -> Any:
    powers = o.exp(o.subtract(x, o.max(x, axes=axis, keepdims=True)))
    return o.divide(powers, o.sum(powers, axes=axis, keepdims=True))


@rules.in_float32
def _log_softmax_parts(o: Any, x: Any, *, axis: int) -> Any:
    shifted = o.subtract(x, o.max(x, axes=axis, keepdims=True))
    return o.subtract(shifted, o.log(o.sum(o.exp(shifted), axes=axis, keepdims=True)))


def _layer_norm_rule(x: Layout, *affine: Layout | None, epsilon: float = 1e-5) -> Signature:
    dtype = rules.common_dtype((x, *affine), dtypes.FLOATS)
    if not x.shape:
        raise InvalidArgumentError("a 0-d tensor has no axis to normalise")
    rows = (rules.optional_view(t, dtype, x.shape[-1:]) for t in affine)
    out = Layout(dtype, x.shape)
    return Signature([rules.view(x, dtype), *rows], [out], {"epsilon": float(epsilon)})


def _row_mean(x: HostArray) -> Any:
    return x.sum(-1, keepdims=True) / x.shape[-1]


def _standardized(x: HostArray, epsilon: float) -> tuple[Any, Any]:
    centred = x - _row_mean(x)
    deviation = np.sqrt(_row_mean(centred**2) + epsilon)
    return centred / deviation, deviation


def _layer_norm(x: HostArray, weight: Maybe, bias: Maybe, *, epsilon: float) -> Any:
    y = _standardized(x, epsilon)[0]
    return y * (1 if weight is None else weight) + (0 if bias is None else bias)


def _layer_norm_sample(draw: Draw, dtype: DType) -> Sample:
    shape = draw.shape(1)
    x = draw.array(shape, dtype, tame=True)
    if draw.values == "stress":  # a mean so large that a one-pass variance cancels
        mean = {dtypes.float32: 300, dtypes.float64: 1e7}.get(dtype, 20)
        x = dtypes.convert(draw.rng.normal(mean, 0.1, shape), dtype)
    affine = [dtypes.convert(draw.rng.normal(0, 1, shape[-1:]), dtype) for _ in range(2)]
    operands = [x, *(draw.choice((None, t, t)) for t in affine)]
    return Sample(operands, {"epsilon": draw.choice((1e-5, 1e-12, 0.25))})


def _layer_norm_error(
    p: Precision, result: HostArray, x: HostArray, weight: Maybe, bias: Maybe, epsilon: float
) -> Any:
    y, deviation = _standardized(x, epsilon)
    relative = (p.summing(x.shape[-1]) + 4 * p.compute) * (1 + _row_mean(np.abs(x)) / deviation)
    scaled = relative * (1 + np.abs(y)) * (1 if weight is None else np.abs(weight))
    return scaled + (0 if bias is None else p.compute * np.abs(bias))


@rules.in_float32
def _layer_norm_parts(o: Any, x: Any, weight: Any, bias: Any, *, epsilon: float) -> Any:
    centred = o.subtract(x, o.mean(x, axes=-1, keepdims=True))
    variance = o.mean(o.multiply(centred, centred), axes=-1, keepdims=True)
    y = o.divide(centred, o.sqrt(o.add(variance, epsilon)))
    y = y if weight is None else o.multiply(y, weight)
    return y if bias is None else o.add(y, bias)


def _rms_norm(x: HostArray, weight: Maybe, *, epsilon: float) -> Any:
    return x / np.sqrt(_row_mean(x**2) + epsilon) * (1 if weight is None else weight)


def _rms_norm_sample(draw: Draw, dtype: DType) -> Sample:
    (x, weight, _), keywords = _layer_norm_sample(draw, dtype)
    if draw.values == "stress":  # squares that a half type cannot hold
        x = dtypes.convert(draw.rng.normal(0, 2000, x.shape), dtype)
    return Sample([x, weight], keywords)


def _rms_norm_error(p: Precision, result: HostArray, x: HostArray, *_: Maybe, **__: float) -> Any:
    return (p.summing_at_worst(x.shape[-1]) / 2 + 8 * p.compute) * np.abs(result)


@rules.in_float32
def _rms_norm_parts(o: Any, x: Any, weight: Any, *, epsilon: float) -> Any:
    y = o.divide(x, o.sqrt(o.add(o.mean(o.multiply(x, x), axes=-1, keepdims=True), epsilon)))
    return y if weight is None else o.multiply(y, weight)


_ROWS = " A row with NaN or plus infinity, or with only minus infinity, is all NaN."
_softmax_op = partial(
    OpDef,
    inputs=named("x", in_place="x"),
    attributes={"axis": "int"},
    rule=rules.keeping_shape(dtypes.FLOATS),
    sample=_softmax_sample,
    labels=along_axis,
    precision="float32",
)

OPS = (
    _softmax_op(
        name="softmax",
        doc="exp(x - max) / sum(exp(x - max)) along axis." + _ROWS,
        reference=softmax,
        bound=conditioned(4, _softmax_error, "(n / 2 + 12 + 2 |x - max|) eps |result|"),
        decomposition=_softmax_parts,
    ),
    _softmax_op(
        name="log_softmax",
        doc="x - max - log(sum(exp(x - max))) along axis." + _ROWS,
        reference=_log_softmax,
        bound=conditioned(4, _log_error, "(n / 2 + 12 + 2 |x - max|) eps"),
        decomposition=_log_softmax_parts,
    ),
    OpDef(
        name="layer_norm",
        doc="(x - mean) / sqrt(variance + epsilon) * weight + bias over the last axis, with the "
        "biased variance. weight and bias are 1-d. A row that is not finite is all NaN.",
        inputs=named("x weight? bias?", in_place="x"),
        attributes={"epsilon": "float"},
        rule=_layer_norm_rule,
        reference=_layer_norm,
        sample=_layer_norm_sample,
        bound=conditioned(
            4,
            _layer_norm_error,
            "(S(n) + 4 eps) (1 + mean |x| / deviation) (1 + |normalised x|) |weight|",
        ),
        decomposition=_layer_norm_parts,
        labels=einsum("*. . . -> *."),
        precision="float32",
    ),
    OpDef(
        name="rms_norm",
        doc="x / sqrt(mean(x^2) + epsilon) * weight over the last axis. weight is 1-d. Half types "
        "are squared in float32.",
        inputs=named("x weight?", in_place="x"),
        attributes={"epsilon": "float"},
        rule=_layer_norm_rule,
        reference=_rms_norm,
        sample=_rms_norm_sample,
        bound=conditioned(4, _rms_norm_error, "(n / 4 + 12) eps |result|"),
        decomposition=_rms_norm_parts,
        labels=einsum("*. . -> *."),
        precision="float32",
    ),
)
