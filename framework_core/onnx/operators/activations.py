"""The activations that an attribute of a recurrent layer or of a fused product names."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator

from device_sdk.host.arguments import one_of
from framework_core.core.tensor import Tensor, op
from framework_core.lowering.activations import elu, hard_sigmoid, leaky_relu

#: Each function, and the defaults of the parameters that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[float, ...]]] = {
    "relu": (op.relu, ()),
    "tanh": (op.tanh, ()),
    "sigmoid": (op.sigmoid, ()),
    "affine": (lambda a, b, x: x * a + b, (1.0, 0.0)),
    "leakyrelu": (lambda a, x: leaky_relu(x, a), (0.01,)),
    "thresholdedrelu": (lambda a, x: op.where(x > a, x, 0.0), (1.0,)),
    "scaledtanh": (lambda a, b, x: op.tanh(x * b) * a, (1.0, 1.0)),
    "hardsigmoid": (lambda a, b, x: hard_sigmoid(x, a, b), (0.2, 0.5)),
    "elu": (lambda a, x: elu(x, a), (1.0,)),
    "softsign": (lambda x: x / (abs(x) + 1), ()),
    "softplus": (lambda x: op.logaddexp(x, 0.0), ()),
    "clip": (lambda low, high, x: op.clip(x, low, high), (-math.inf, math.inf)),
    "hardswish": (lambda x: x * hard_sigmoid(x, 1 / 6, 0.5), ()),
    "parametricsoftplus": (lambda a, b, x: op.logaddexp(x * b, 0.0) * a, (1.0, 1.0)),
    "selu": (lambda a, gamma, x: elu(x, a) * gamma, (1.6732632, 1.050701)),
}


def activation(name: str, *sources: Iterator[float | None]) -> Callable[[Tensor], Tensor]:
    """Each parameter that it has a use for is the next from its source, if there is one."""
    function, defaults = _ACTIVATIONS[one_of(name.lower(), list(_ACTIVATIONS), "an activation")]
    given = (next(source, None) for source in itertools.chain(sources, itertools.repeat(iter(()))))
    pairs = zip(defaults, given, strict=False)
    return functools.partial(function, *(default if x is None else x for default, x in pairs))
