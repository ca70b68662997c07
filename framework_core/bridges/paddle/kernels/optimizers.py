"""The optimizers' updates. With mixed precision they work on the float32 master parameter."""

from typing import Any

from framework_core.bridges.paddle.kernels.table import Group, lowers
from framework_core.core.formula import reshaped, widened
from framework_core.core.tensor import Tensor, op
from framework_core.lowering.basics import cast


def _operands(param: Tensor, master: Tensor | None, grad: Tensor, rate: Tensor) -> list[Any]:
    value = widened(param) if master is None else master
    return [value, cast(grad, value.dtype), cast(reshaped(rate, ()), value.dtype)]


def _updated(value: Tensor, param: Tensor, master: Tensor | None, *state: Any) -> tuple[Any, ...]:
    return cast(value, param.dtype), *state, None if master is None else value


@lowers("sgd")
def _sgd(param: Tensor, rate: Tensor, grad: Tensor, master: Tensor | None, mixed: bool) -> Any:
    value, grad, rate = _operands(param, master, grad, rate)
    return _updated(value - rate * grad, param, master)


@lowers("momentum", grouped="master mu nesterov regularizer decay mixed rescale")
def _momentum(param: Tensor, grad: Tensor, velocity: Tensor, rate: Tensor, rest: Group) -> Any:
    value, grad, rate = _operands(param, rest.master, grad, rate)
    if rest.rescale != 1:
        grad = grad * rest.rescale
    if rest.regularizer == "l2_decay":
        grad = grad + value * rest.decay
    new = widened(velocity) * rest.mu + grad
    step = grad + new * rest.mu if rest.nesterov else new
    return _updated(value - rate * step, param, rest.master, cast(new, velocity.dtype))


_ADAM = "first second peak power1 power2 master skip beta1 beta2 epsilon"
_ADAM_FLAGS = "lazy rows mixed shares_powers amsgrad"


@lowers("adamw", grouped=f"{_ADAM} ratio decay decays {_ADAM_FLAGS}")
def _adamw(param: Tensor, grad: Tensor, rate: Tensor, a: Group) -> Any:
    before = (a.first, a.second, a.peak if a.amsgrad else None, a.power1, a.power2)
    if a.skip is not None and a.skip.item():
        return param, *before, a.master
    value, grad, rate = _operands(param, a.master, grad, rate)
    if a.ratio != 1:
        rate = rate * a.ratio
    if a.decays:
        value = value * (1 - rate * a.decay)
    first = widened(a.first) * a.beta1 + grad * (1 - a.beta1)
    second = widened(a.second) * a.beta2 + grad * grad * (1 - a.beta2)
    peak = op.maximum(a.peak, second) if a.amsgrad else None
    bias1, bias2 = (1 - cast(reshaped(x, ()), value.dtype) for x in (a.power1, a.power2))
    deviation = op.sqrt((second if peak is None else peak) / bias2)
    value = value - first / (deviation + a.epsilon) * (rate / bias1)
    powers: list[Tensor | None] = [None, None]
    if not a.shares_powers:
        powers = [widened(a.power1) * a.beta1, widened(a.power2) * a.beta2]
    pairs = zip((first, second, peak, *powers), before, strict=True)
    state = [new if new is None or old is None else cast(new, old.dtype) for new, old in pairs]
    return _updated(value, param, a.master, *state)


@lowers("adam", grouped=f"{_ADAM} {_ADAM_FLAGS}")
def _adam(param: Tensor, grad: Tensor, rate: Tensor, rest: Group) -> Any:
    return _adamw(param, grad, rate, Group(**vars(rest), ratio=1.0, decays=False))
