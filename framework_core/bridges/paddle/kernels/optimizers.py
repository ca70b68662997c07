"""The optimizers' updates. With mixed precision they work on the float32 master parameter."""

from typing import Any

from framework_core.bridges.paddle.kernels.table import cast, lowers
from framework_core.core.formula import reshaped, widened
from framework_core.core.tensor import Tensor
from framework_core.core.tensor import ops as o


def _operands(param: Tensor, master: Tensor | None, grad: Tensor, rate: Tensor) -> list[Any]:
    value = widened(param) if master is None else master
    return [value, cast(grad, value.dtype), cast(reshaped(rate, ()), value.dtype)]


def _updated(value: Tensor, param: Tensor, master: Tensor | None, *state: Any) -> tuple[Any, ...]:
    return cast(value, param.dtype), *state, None if master is None else value


@lowers("sgd")
def _sgd(param: Tensor, rate: Tensor, grad: Tensor, master: Tensor | None, mixed: bool) -> Any:
    value, grad, rate = _operands(param, master, grad, rate)
    return _updated(value - rate * grad, param, master)


@lowers("momentum")
def _momentum(
    param: Tensor, grad: Tensor, velocity: Tensor, rate: Tensor, master: Tensor | None, mu: float,
    nesterov: bool, regulariser: str, decay: float, mixed: bool, rescale: float,
) -> Any:  # fmt: skip
    value, grad, rate = _operands(param, master, grad, rate)
    if rescale != 1:
        grad = grad * rescale
    if regulariser == "l2_decay":
        grad = grad + value * decay
    new = widened(velocity) * mu + grad
    step = grad + new * mu if nesterov else new
    return _updated(value - rate * step, param, master, cast(new, velocity.dtype))


@lowers("adamw")
def _adamw(
    param: Tensor, grad: Tensor, rate: Tensor, first: Tensor, second: Tensor, peak: Any,
    power1: Tensor, power2: Tensor, master: Tensor | None, skip: Tensor | None, beta1: float,
    beta2: float, epsilon: float, ratio: float, decay: float, decays: bool, lazy: bool, rows: int,
    mixed: bool, shares_powers: bool, amsgrad: bool,
) -> Any:  # fmt: skip
    before = (first, second, peak if amsgrad else None, power1, power2)
    if skip is not None and skip.item():
        return param, *before, master
    value, grad, rate = _operands(param, master, grad, rate)
    if ratio != 1:
        rate = rate * ratio
    if decays:
        value = value * (1 - rate * decay)
    first = widened(first) * beta1 + grad * (1 - beta1)
    second = widened(second) * beta2 + grad * grad * (1 - beta2)
    peak = o.maximum(peak, second) if amsgrad else None
    bias1, bias2 = (1 - cast(reshaped(x, ()), value.dtype) for x in (power1, power2))
    value = value - first / (o.sqrt((peak if amsgrad else second) / bias2) + epsilon) * (
        rate / bias1
    )
    powers = (None, None) if shares_powers else (widened(power1) * beta1, widened(power2) * beta2)
    pairs = zip((first, second, peak, *powers), before, strict=True)
    state = [new if new is None or old is None else cast(new, old.dtype) for new, old in pairs]
    return _updated(value, param, master, *state)


@lowers("adam")
def _adam(
    param: Tensor, grad: Tensor, rate: Tensor, first: Tensor, second: Tensor, peak: Any,
    power1: Tensor, power2: Tensor, master: Tensor | None, skip: Tensor | None, beta1: float,
    beta2: float, epsilon: float, lazy: bool, rows: int, mixed: bool, shares_powers: bool,
    amsgrad: bool,
) -> Any:  # fmt: skip
    return _adamw(
        param, grad, rate, first, second, peak, power1, power2, master, skip, beta1, beta2, epsilon,
        1.0, 0.0, False, lazy, rows, mixed, shares_powers, amsgrad,
    )  # fmt: skip
