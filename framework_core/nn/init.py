"""Initialisers. Each fills a weight of shape [outputs, inputs, ...] in place and returns it."""

import math

from device_sdk.host import DTypeError, InvalidArgumentError, dtypes, views
from device_sdk.host.arguments import one_of
from framework_core import random
from framework_core.autograd import no_grad
from framework_core.core.tensor import Tensor

__all__ = ["gain", "kaiming_normal", "kaiming_uniform"]

# PyTorch's values. For gelu and silu, where it has none, 1 / sqrt(E[f(z)^2]) of a normal z.
_GAINS = {
    "linear": 1.0,
    "sigmoid": 1.0,
    "tanh": 5 / 3,
    "relu": math.sqrt(2),
    "selu": 3 / 4,
    "gelu": 1.5335,
    "silu": 1.6765,
}


def gain(activation: str, *, slope: float = 0.01) -> float:
    """The factor on a weight's deviation that suits an activation. `slope` is leaky_relu's."""
    gains = _GAINS | {"leaky_relu": math.sqrt(2 / (1 + slope**2))}
    return gains[one_of(activation, list(gains), "activation")]


def _deviation(weight: Tensor, activation: str, slope: float, mode: str) -> float:
    if weight.dtype not in dtypes.FLOATS:
        raise DTypeError(f"a weight must hold floats, not {weight.dtype}")
    if weight.ndim < 2:
        described = views.describe(weight._layout)
        raise InvalidArgumentError(f"{described} is not [outputs, inputs, ...]")
    side = weight.shape[one_of(mode, ("fan_in", "fan_out"), "mode") == "fan_in"]
    return gain(activation, slope=slope) / math.sqrt(max(side * math.prod(weight.shape[2:]), 1))


def fill_uniform(x: Tensor, bound: float, generator: random.Generator | None = None) -> Tensor:
    dtype = dtypes.promote([x.dtype, dtypes.float32])
    values = random.uniform(x.shape, dtype=dtype, device=x.device, generator=generator)
    with no_grad():
        x[...] = (values - 0.5) * (2 * bound)
    return x


def kaiming_uniform(
    weight: Tensor,
    activation: str = "relu",
    *,
    slope: float = 0.01,
    mode: str = "fan_in",
    generator: random.Generator | None = None,
) -> Tensor:
    """Uniform values whose deviation is gain / sqrt(fan). `mode` is "fan_in" or "fan_out"."""
    bound = math.sqrt(3) * _deviation(weight, activation, slope, mode)
    return fill_uniform(weight, bound, generator)


def kaiming_normal(
    weight: Tensor,
    activation: str = "relu",
    *,
    slope: float = 0.01,
    mode: str = "fan_in",
    generator: random.Generator | None = None,
) -> Tensor:
    """Normal values whose deviation is gain / sqrt(fan). `mode` is "fan_in" or "fan_out"."""
    deviation = _deviation(weight, activation, slope, mode)
    dtype = dtypes.promote([weight.dtype, dtypes.float32])
    values = random.normal(weight.shape, dtype=dtype, device=weight.device, generator=generator)
    with no_grad():
        weight[...] = values * deviation
    return weight
