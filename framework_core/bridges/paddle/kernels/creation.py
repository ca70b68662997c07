"""Constant and random tensors, and dropout."""

import math
from typing import Any

import numpy as np

import framework_core as fc
from device_sdk.host import Device, DType, InvalidArgumentError, dtypes
from device_sdk.host.ops import Check
from framework_core import random
from framework_core.bridges.paddle.kernels.common import Ints, KeyedGenerator, number
from framework_core.bridges.paddle.kernels.table import Group, lowers
from framework_core.core.formula import widened
from framework_core.core.tensor import Tensor, op
from framework_core.lowering.basics import cast, working
from framework_core.lowering.checks import guarded, is_probability, require
from framework_core.lowering.random import integers, rescaled


@lowers("full", dtypes.ALL)
def _full(shape: Ints, value: Any, dtype: DType, *, device: Device) -> Any:
    return op.copy(number(value, dtype), shape=shape, dtype=dtype, device=device)


@lowers("fill", dtypes.ALL)
def _fill(x: Tensor, value: Any, *, in_place: bool) -> Any:
    if value != value:
        raise InvalidArgumentError("fill: the value cannot be NaN")
    if in_place:
        return op.copy(number(value, x.dtype), shape=x.shape, dtype=x.dtype, out=x)
    return _full(x.shape, value, x.dtype, device=x.device)


@lowers("full_like", dtypes.ALL)
def _full_like(x: Tensor, value: Any, dtype: DType | None, *, device: Device) -> Any:
    """Unlike `full`, Paddle's checks the range."""
    dtype = dtype or x.dtype
    if dtype in dtypes.REAL_NUMBERS and math.isfinite(value):
        limits = fc.iinfo(dtype) if dtype in dtypes.INTEGERS else fc.finfo(dtype)
        if not float(limits.min) <= float(value) <= float(limits.max):
            raise InvalidArgumentError(f"full_like: {value} is out of range for {dtype.name}")
    return _full(x.shape, value, dtype, device=device)


@lowers("assign_value", dtypes.REAL)
def _assign_value(shape: Ints, dtype: DType, values: Any, *, device: Device) -> Any:
    return fc.asarray(np.array(values).astype(dtype).reshape(shape), device=device)


@lowers("arange", dtypes.REAL_NUMBERS)
def _arange(start: Any, end: Any, step: Any, *, dtype: DType, device: Device) -> Any:
    """Paddle rounds the bounds to the working type, and finds the length in that type."""
    with np.errstate(all="ignore"):
        if not np.isfinite([start, end]).all():
            raise InvalidArgumentError(f"arange: the bounds must be finite, not {start} and {end}")
        start, end, step = (np.array(x).astype(working(dtype)) for x in (start, end, step))
        require(step != 0, "arange: the step cannot be 0")
        if dtype in dtypes.INTEGERS:
            length = -((int(start) - int(end)) // int(step))
        else:
            length = math.ceil((end - start) / step)
    counts = op.iota(length=max(length, 0), dtype=working(dtype), device=device)
    return cast(counts * step.item() + start.item(), dtype)


@lowers("eye", dtypes.REAL_NUMBERS)
def _eye(rows: int, columns: int, dtype: DType, *, device: Device) -> Any:
    return fc.eye(int(rows), int(rows if columns == -1 else columns), dtype=dtype, device=device)


@lowers("full_with_tensor", dtypes.ALL)
def _full_with_tensor(value: Tensor, shape: Ints, dtype: DType) -> Any:
    return fc.broadcast_to(cast(fc.reshape(value, ()), dtype), shape)


@lowers("arange_tensor", dtypes.REAL_NUMBERS)
def _arange_tensor(start: Tensor, end: Tensor, step: Tensor) -> Any:
    return _arange(start.item(), end.item(), step.item(), dtype=start.dtype, device=start.device)


@lowers("linspace")
def _linspace(start: Tensor, stop: Tensor, count: Tensor, dtype: DType) -> Any:
    return fc.linspace(start.item(), stop.item(), count.item(), dtype=dtype, device=start.device)


def _drawn(draw: Any, shape: Ints, dtype: DType, key: int, device: Device) -> Any:
    return draw(shape, dtype=working(dtype), device=device, generator=KeyedGenerator(key))


@lowers("uniform")
def _uniform(
    shape: Ints, dtype: DType, low: float, high: float, seed: int, *, key: int, device: Device
) -> Any:
    fractions = _drawn(random.uniform, shape, dtype, seed or key, device)
    return cast(fractions * (high - low) + low, dtype)


@lowers("gaussian")
def _gaussian(
    shape: Ints, mean: float, std: float, seed: int, dtype: DType, *, key: int, device: Device
) -> Any:
    return cast(_drawn(random.normal, shape, dtype, seed or key, device) * std + mean, dtype)


def _inverse_erf(y: Tensor) -> Any:
    """Winitzki's approximation, which is within 0.2%, and a step of Newton's method."""
    logarithm = op.log((1 - y) * (1 + y))
    middle = logarithm / 2 + 2 / (math.pi * 0.147)
    size = op.sqrt(op.maximum(op.sqrt(middle * middle - logarithm / 0.147) - middle, 0.0))
    x = op.where(y < 0, -size, size)
    return x - (op.erf(x) - y) * op.exp(x * x) * (math.sqrt(math.pi) / 2)


@lowers("truncated_gaussian_random", grouped="seed low high dtype")
def _truncated_gaussian(
    shape: Ints, mean: float, std: float, how: Group, *, key: int, device: Device
) -> Any:
    """The bounds are values, not multiples of the deviation."""
    if std <= 0:
        return "its deviation is not positive"
    scale, edge = std * math.sqrt(2), 1 - float(np.finfo(working(how.dtype)).eps)
    low, high = (math.erf((bound - mean) / scale) for bound in (how.low, how.high))
    fractions = _drawn(random.uniform, shape, how.dtype, how.seed or key, device)
    values = _inverse_erf(op.clip(fractions * (high - low) + low, -edge, edge)) * scale + mean
    return cast(op.clip(values, how.low, how.high), how.dtype)


@lowers("uniform_inplace", grouped="diagonal step value")
def _uniform_inplace(
    x: Tensor, low: float, high: float, seed: int, rest: Group, *, key: int
) -> Any:
    if rest.diagonal:
        return "it sets a diagonal"
    return _uniform(x.shape, x.dtype, low, high, seed, key=key, device=x.device)


@lowers("gaussian_inplace")
def _gaussian_inplace(x: Tensor, mean: float, std: float, seed: int, *, key: int) -> Any:
    return _gaussian(x.shape, mean, std, seed, x.dtype, key=key, device=x.device)


@lowers("randint", dtypes.SIGNED)
def _randint(low: int, high: int, shape: Ints, dtype: DType, *, key: int, device: Device) -> Any:
    return cast(integers(KeyedGenerator(key).bits((2, *shape), device=device), low, high), dtype)


@lowers("bernoulli")
def _bernoulli(x: Tensor, *, key: int) -> Any:
    drawn = _drawn(random.uniform, x.shape, x.dtype, key, x.device) < x
    return cast(guarded(drawn, is_probability(x), Check.PROBABILITY), x.dtype)


def _kept(x: Tensor, mask: Tensor | None, p: float, mode: str) -> Any:
    """Without a mask, this is inference."""
    upscales = mode == "upscale_in_train"
    if mask is None:
        return x if upscales else cast(widened(x) * (1 - p), x.dtype)
    return op.where(mask, rescaled(x, p) if upscales else x, 0.0)


@lowers("dropout", grouped="is_test mode seed is_fixed")
def _dropout(x: Tensor, given: Tensor | None, p: float, how: Group, *, key: int) -> Any:
    if how.is_test:
        return _kept(x, None, p, how.mode), None
    key = given.item() if given is not None else how.seed if how.is_fixed else key
    mask = random.bernoulli(x.shape, 1 - p, device=x.device, generator=KeyedGenerator(key))
    return _kept(x, mask, p, how.mode), cast(mask, fc.uint8)


@lowers("dropout_grad")
def _dropout_grad(mask: Tensor, g: Tensor, p: float, is_test: bool, mode: str) -> Any:
    return _kept(g, None if is_test else cast(mask, dtypes.bool_), p, mode)
