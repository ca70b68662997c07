"""Optimisers. They compute as PyTorch's do, and keep their state in at least float32."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import numpy as np

from device_sdk.host import DTypeError, HostArray, InvalidArgumentError, dtypes
from framework_core.core.formula import unrecorded, widened
from framework_core.core.per_call import changing, per_call
from framework_core.core.tensor import Tensor, ops
from framework_core.core.variable import AutogradError
from framework_core.io.state import State, Stateful

__all__ = ["SGD", "AdamW", "Optimizer", "clip_grad_norm"]

Parameters = Mapping[str, Tensor] | Iterable[Tensor]


def _named(parameters: Parameters) -> dict[str, Tensor]:
    if isinstance(parameters, Tensor) or not isinstance(parameters, Iterable):
        raise DTypeError("pass parameters as a list or a dict, such as model.parameters()")
    pairs = parameters.items() if isinstance(parameters, Mapping) else enumerate(parameters)
    named = {str(name): x for name, x in pairs}
    seen: dict[int, str] = {}
    for name, x in named.items():
        if not (isinstance(x, Tensor) and x.is_leaf):
            raise InvalidArgumentError(f"parameter {name} is not a leaf that requires gradients")
        if seen.setdefault(id(x), name) != name:
            raise InvalidArgumentError(f"parameters {seen[id(x)]} and {name} are the same tensor")
    if not named:
        raise InvalidArgumentError("there are no parameters")
    return named


def _within(name: str, value: float, limit: float = math.inf) -> float:
    if not 0 <= value < limit:
        raise InvalidArgumentError(f"{name} must be at least 0 and below {limit}, not {value}")
    return float(value)


def _accumulator(x: Tensor) -> Any:
    dtype = dtypes.float32 if x.dtype in dtypes.HALVES else x.dtype
    return x._filled(0.0, dtype)


class Optimizer(Stateful):
    """The base of optimisers. Set `learning_rate` between steps to follow a schedule."""

    _NUMBERS: ClassVar = {"learning_rate": "float64"}
    _RANGES: ClassVar = {"learning_rate": (0, math.inf)}

    def __init__(self, parameters: Parameters, learning_rate: float) -> None:
        self.parameters = _named(parameters)
        self.learning_rate = learning_rate
        self._slots = {name: self.new_state(x) for name, x in self.parameters.items()}

    @property
    def learning_rate(self) -> float:
        """A captured step reads it anew on every call."""
        return per_call(float, getattr, self, "_learning_rate")

    @learning_rate.setter
    def learning_rate(self, value: float) -> None:
        changing(self, float, self._set_learning_rate, value)

    def _set_learning_rate(self, value: float) -> float:
        self._learning_rate = _within("learning_rate", value)
        return value

    def new_state(self, parameter: Tensor) -> dict[str, Any]:
        """The tensors and NumPy arrays that are kept for one parameter."""
        return {}

    def update(self, value: Tensor, grad: Tensor, state: dict[str, Any]) -> None:
        """Changes `value` and `state` in place. Half types arrive as float32."""
        raise NotImplementedError

    def _state(self, name: str) -> dict[str, Any]:
        return self._slots[name]

    def _arrays(self) -> State:
        slots = self._slots.items()
        return {f"{name}.{key}": x for name, state in slots for key, x in state.items()}

    def zero_grad(self) -> None:
        """Sets every gradient to None."""
        for x in self.parameters.values():
            x.grad = None

    def step(self) -> None:
        """Updates the parameters that have a gradient."""
        active = [(name, x, g) for name, x in self.parameters.items() if (g := x.grad) is not None]
        if not active:
            raise AutogradError(
                "no parameter has a gradient. Call backward first, and make the optimiser only "
                "after the model has been moved, sharded or prepared."
            )
        for name, x in self.parameters.items():
            if x.is_leaf and x._tracker.is_replaced and x.grad is None:
                raise AutogradError(
                    f"parameter {name} would never be trained: its module was moved or converted "
                    "after the optimiser was made. Make the optimiser last."
                )
        with unrecorded():
            for name, x, grad in active:
                value = widened(x)
                self.update(value, widened(grad), _private_state(self, name) or self._state(name))
                if value is not x:
                    ops.cast(value, dtype=x.dtype, out=x)


class SGD(Optimizer):
    """Gradient descent with momentum. Weight decay is added to the gradient."""

    def __init__(
        self,
        parameters: Parameters,
        learning_rate: float,
        *,
        momentum: float = 0.0,
        nesterov: bool = False,
        weight_decay: float = 0.0,
    ) -> None:
        self._momentum = _within("momentum", momentum, 1)
        self._weight_decay = _within("weight_decay", weight_decay)
        self._nesterov = nesterov
        if nesterov and not momentum:
            raise InvalidArgumentError("nesterov needs a momentum")
        super().__init__(parameters, learning_rate)

    def new_state(self, parameter: Tensor) -> dict[str, Any]:
        return {"velocity": _accumulator(parameter)} if self._momentum else {}

    def update(self, value: Tensor, grad: Tensor, state: dict[str, Any]) -> None:
        if self._weight_decay:
            grad = grad + value * self._weight_decay
        if self._momentum:
            velocity = state["velocity"]
            velocity *= self._momentum
            velocity += grad
            grad = grad + velocity * self._momentum if self._nesterov else velocity
        value -= grad * self.learning_rate


def _advance(steps: HostArray) -> int:
    steps[()] = count = int(steps) + 1
    return count


class AdamW(Optimizer):
    """Adam with decoupled weight decay."""

    _RANGES: ClassVar = {**Optimizer._RANGES, "steps": (0, 2**62)}

    def __init__(
        self,
        parameters: Parameters,
        learning_rate: float = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        epsilon: float = 1e-8,
        weight_decay: float = 0.01,
    ) -> None:
        self._first, self._second = (_within("a beta", beta, 1) for beta in betas)
        self._epsilon = _within("epsilon", epsilon)
        self._weight_decay = _within("weight_decay", weight_decay)
        super().__init__(parameters, learning_rate)

    def new_state(self, parameter: Tensor) -> dict[str, Any]:
        mean, square = _accumulator(parameter), _accumulator(parameter)
        return {"mean": mean, "square": square, "steps": np.zeros((), np.int64)}

    def update(self, value: Tensor, grad: Tensor, state: dict[str, Any]) -> None:
        mean, square = state["mean"], state["square"]
        steps = changing(state["steps"], int, _advance, state["steps"])
        mean *= self._first
        mean += grad * (1 - self._first)
        square *= self._second
        square += grad * (1 - self._second) * grad
        correction = per_call(float, math.sqrt, 1 - self._second**steps)
        change = mean / (ops.sqrt(square) + self._epsilon * correction)
        if self._weight_decay:
            value *= 1 - self.learning_rate * self._weight_decay
        value -= change * (self.learning_rate * correction / (1 - self._first**steps))


_ADAMW_UPDATE = AdamW.update


def _private_state(optimizer: Optimizer, name: str) -> dict[str, Any] | None:
    """A parameter's state, if only AdamW's own update will see it.

    That reads the step count anew on each call. So `to_static` does not look into this function,
    whereas it guards the count for any other update, which gets the state from `_state`.
    """
    is_own = getattr(optimizer.update, "__func__", None) is _ADAMW_UPDATE
    return optimizer._slots[name] if is_own else None


def clip_grad_norm(parameters: Parameters, limit: float) -> Tensor:
    """Scales gradients down so that their joint 2-norm is at most `limit`. Returns that before."""
    limit = _within("limit", limit)
    grads = [g for x in _named(parameters).values() if (g := x.grad) is not None]
    if not grads:
        raise AutogradError("no parameter has a gradient; call backward first")
    squares = [ops.sum(g * g).to_device(grads[0].device) for g in map(widened, grads)]
    norm: Tensor = ops.sqrt(sum(squares[1:], squares[0]))
    factor = ops.minimum(limit / (norm + 1e-6), 1.0)
    for grad in grads:
        grad[...] = grad * factor.to_device(grad.device)
    return norm
