"""Random numbers, drawn on the device from the state of a `torch.Generator`."""

import math
import threading
from typing import Any

import torch

import framework_core as fc
from device_sdk.host import dtypes
from device_sdk.host.bridging import Recording
from device_sdk.host.ops import Check
from framework_core import random
from framework_core.bridges.torch.ops.rules import floating
from framework_core.bridges.torch.ops.table import lowers
from framework_core.bridges.torch.tensors import is_ours
from framework_core.core.formula import widened
from framework_core.core.tensor import Tensor, op
from framework_core.lowering.basics import cast, extreme_value, working
from framework_core.lowering.checks import guarded, is_probability, require
from framework_core.lowering.random import integers

_lock = threading.Lock()


def advance(generator: Any, index: int, blocks: int) -> int:
    """The key and the counter as one number. None is the default generator of that device."""
    if generator is None:
        generator = torch.ops.device_sdk.default_generator(index)
    elif not is_ours(generator):
        name = torch._C._get_privateuse1_backend_name()
        raise RuntimeError(
            f"Expected a '{name}' device type for generator but found '{generator.device.type}'"
        )
    with _lock:
        counter = generator.get_offset()
        generator.set_offset((counter + blocks) % 2**64)
    return int(generator.initial_seed() << 64 | counter)


class _Source(random.Generator):
    """A graph asks it anew on each run."""

    def __init__(self, generator: Any, index: int) -> None:
        self._owner = generator, index
        Recording.give_up()

    def _take(self, blocks: int) -> int:
        return advance(*self._owner, blocks)


def _from(x: Tensor, generator: Any) -> dict[str, Any]:
    return {"device": x.device, "generator": _Source(generator, x.device.index)}


def _fractions(x: Tensor, generator: Any, dtype: Any = dtypes.float32) -> Tensor:
    return random.uniform(x.shape, dtype=dtype, **_from(x, generator))


def _require(condition: bool) -> None:
    require(condition, "a parameter of the distribution is out of range")


@lowers("uniform")
def _uniform(x: Tensor, low: float, high: float, generator: Any) -> Any:
    most = float(dtypes.finfo(floating(x).dtype).max)
    _require(-most <= low <= high <= most and high - low <= most)
    fractions = _fractions(x, generator, x.dtype)
    if (low, high) == (0, 1):
        return fractions
    values = cast(widened(fractions) * (high - low) + low, x.dtype)
    return op.where(values == high, low, values)  # rounding may reach the open end


@lowers("normal_functional")
def _normal(x: Tensor, mean: float, deviation: float, generator: Any) -> Any:
    _require(deviation >= 0)
    values = random.normal(x.shape, dtype=working(floating(x).dtype), **_from(x, generator))
    return cast(values * deviation + mean, x.dtype)


@lowers("normal.Tensor_float normal.float_Tensor normal.Tensor_Tensor")
def _normal_around(mean: Any, deviation: Any, generator: Any) -> Any:
    given = [floating(x) for x in (mean, deviation) if isinstance(x, Tensor)]
    like = fc.broadcast_arrays(*given)[0]
    dtype = working(like.dtype)
    if isinstance(deviation, Tensor):
        deviation = guarded(deviation, deviation >= 0, Check.DEVIATION)
    else:
        _require(deviation >= 0)
    values = random.normal(like.shape, dtype=dtype, **_from(like, generator))
    return cast(values * cast(deviation, dtype) + cast(mean, dtype), like.dtype)


@lowers("exponential")
def _exponential(x: Tensor, rate: float, generator: Any) -> Any:
    _require(rate > 0)
    fractions = _fractions(x, generator, working(floating(x).dtype))
    return cast(
        op.maximum(op.log1p(-fractions) / -rate, dtypes.finfo(x.dtype).tiny.item()), x.dtype
    )


@lowers("log_normal")
def _log_normal(x: Tensor, mean: float, deviation: float, generator: Any) -> Any:
    _require(deviation > 0)
    return cast(op.exp(_normal(widened(x), mean, deviation, generator)), x.dtype)


@lowers("cauchy")
def _cauchy(x: Tensor, median: float, width: float, generator: Any) -> Any:
    _require(width > 0)
    fractions = _fractions(x, generator, working(floating(x).dtype))
    return cast(op.tan((fractions - 0.5) * math.pi) * width + median, x.dtype)


@lowers("geometric")
def _geometric(x: Tensor, chance: float, generator: Any) -> Any:
    _require(0 < chance < 1)
    fractions = _fractions(x, generator, x.dtype if x.dtype == dtypes.float64 else dtypes.float32)
    return cast(op.floor(op.log1p(-fractions) / math.log1p(-chance)) + 1, x.dtype)


@lowers("bernoulli.p bernoulli.Tensor")
def _bernoulli(x: Tensor, chance: Any, generator: Any) -> Any:
    if isinstance(chance, Tensor):
        chance = fc.broadcast_to(widened(floating(chance)), x.shape)
        chance = guarded(chance, is_probability(chance), Check.PROBABILITY)
        return cast(_fractions(x, generator) < chance, x.dtype)
    return cast(random.bernoulli(x.shape, chance, **_from(x, generator)), x.dtype)


@lowers("bernoulli")
def _bernoulli_of(x: Tensor, generator: Any) -> Any:
    return _bernoulli(x, floating(x), generator)


@lowers("random.from")
def _integers(x: Tensor, low: int, high: int | None, generator: Any) -> Any:
    if x.dtype in dtypes.FLOATS:
        most = 2 ** (int(dtypes.finfo(x.dtype).nmant) + 1)
        least = -most
    else:
        least, most = (int(extreme_value(x.dtype, highest=end)) for end in (False, True))
    high = most + 1 if high is None else high
    _require(least <= low < high <= most + 1 and high - low <= 2**63)
    bits = _Source(generator, x.device.index).bits((2, *x.shape), device=x.device)
    return cast(integers(bits, low, high), x.dtype)


lowers("random.to")(lambda x, high, generator: _integers(x, 0, high, generator))
lowers("random")(lambda x, generator: _integers(x, 0, None, generator))


@lowers("multinomial")
def _multinomial(weights: Tensor, count: int, replacement: bool, generator: Any) -> Any:
    """The class whose exponential clock, at a rate of its weight, rings first."""
    _require(weights.ndim in (1, 2) and count > 0 and (replacement or count <= weights.shape[-1]))
    weights = widened(floating(weights))
    _require(weights.shape[-1] > 0)
    sound = guarded(weights, (weights >= 0) & (weights < math.inf), Check.WEIGHTS)
    weights = guarded(sound, op.any(sound > 0, axes=-1), Check.TOTAL_WEIGHT)
    if replacement and count > 1:
        ends = op.cumsum(weights, axis=-1)
        draws = _fractions(fc.broadcast_to(ends[..., :1], (*ends.shape[:-1], count)), generator)
        targets = cast(draws, ends.dtype) * ends[..., -1:]
        pairs = zip(
            fc.reshape(ends, (-1, ends.shape[-1])), fc.reshape(targets, (-1, count)), strict=True
        )
        found = fc.stack([fc.searchsorted(a, b, side="right") for a, b in pairs])
        last = op.argmax(ends, axis=-1, keepdims=True)  # rounding may reach the total
        return op.minimum(fc.reshape(found, targets.shape), last)
    speeds = op.log(weights) - op.log(_exponential(weights, 1.0, generator))
    if count == 1:
        return op.argmax(speeds, axis=-1, keepdims=True)
    return fc.argsort(speeds, descending=True)[..., :count]


@lowers("native_dropout_backward")
def _kept(x: Tensor, mask: Tensor, scale: float) -> Any:
    return cast(
        widened(floating(x)) * op.where(cast(mask, dtypes.bool_), _scale(x, scale), 0.0), x.dtype
    )


def _scale(x: Tensor, scale: float) -> Tensor:
    return op.copy(float(scale), shape=(), dtype=working(x.dtype), device=x.device)


@lowers("native_dropout")
def _dropout(x: Tensor, chance: float, training: bool | None) -> Any:
    chance = 0.0 if training is False else chance
    mask = random.bernoulli(x.shape, 1 - chance, **_from(x, None))
    return _kept(floating(x), mask, 0.0 if chance == 1 else 1 / (1 - chance)), mask
