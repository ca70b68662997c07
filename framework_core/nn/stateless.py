"""Modules without parameters: each calls one function, with the settings it was made with."""

import inspect
import math
from collections.abc import Callable
from typing import Any, ClassVar

from device_sdk.host import DTypeError
from framework_core import functional
from framework_core.array_api.manipulation import reshape
from framework_core.core.tensor import Tensor, ops
from framework_core.lowering.random import check_probability
from framework_core.nn.module import Module


class _Function(Module):
    """The constructor takes the function's arguments after its first `inputs`."""

    _function: ClassVar[Any]
    _settings: ClassVar[inspect.Signature]
    _names: ClassVar[tuple[str, ...]]

    def __init_subclass__(cls, function: Callable[..., Any] | None = None, inputs: int = 1) -> None:
        if function is not None:
            declared = (
                inspect.signature(function).parameters if inspect.isfunction(function) else {}
            )
            cls._settings = inspect.Signature(list(declared.values())[inputs:])
            cls._names = tuple(cls._settings.parameters)
            cls._function = staticmethod(function)
            cls.__doc__ = cls.__doc__ or f"`{function.__name__}{cls._settings}` as a module."

            def __init__(self: Any, *settings: Any, **keywords: Any) -> None:
                _Function.__init__(self, *settings, **keywords)

            own = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
            shown = inspect.Signature([own, *cls._settings.parameters.values()])
            __init__.__signature__ = shown  # type: ignore[attr-defined]
            cls.__init__ = __init__  # type: ignore[method-assign]

    def __init__(self, *settings: Any, **keywords: Any) -> None:
        try:
            bound = self._settings.bind(*settings, **keywords)
        except TypeError as error:
            raise DTypeError(f"{type(self).__name__}: {error}") from None
        bound.apply_defaults()
        vars(self).update(bound.arguments)

    def forward(self, *inputs: Tensor) -> Any:
        settings = {name: getattr(self, name) for name in self._names}
        return self._function(*inputs, **settings)


class ReLU(_Function, function=functional.relu): ...


class LeakyReLU(_Function, function=functional.leaky_relu): ...


class GELU(_Function, function=functional.gelu): ...


class SiLU(_Function, function=functional.silu): ...


class Sigmoid(_Function, function=functional.sigmoid): ...


class Tanh(_Function, function=ops.tanh): ...


class Softmax(_Function, function=functional.softmax): ...


class MaxPool2d(_Function, function=functional.max_pool2d): ...


class AvgPool2d(_Function, function=functional.avg_pool2d): ...


class CrossEntropyLoss(_Function, function=functional.cross_entropy, inputs=2): ...


class BCEWithLogitsLoss(
    _Function, function=functional.binary_cross_entropy_with_logits, inputs=2
): ...


class MSELoss(_Function, function=functional.mse_loss, inputs=2): ...


class L1Loss(_Function, function=functional.l1_loss, inputs=2): ...


class HuberLoss(_Function, function=functional.huber_loss, inputs=2): ...


class Dropout(Module):
    """`functional.dropout` while training, and nothing otherwise."""

    def __init__(self, probability: float = 0.5) -> None:
        check_probability(probability)
        self.probability = probability

    def forward(self, x: Tensor) -> Tensor:
        return functional.dropout(x, self.probability) if self.training else x


class Flatten(Module):
    """Merges every axis but the first."""

    def forward(self, x: Tensor) -> Tensor:
        return reshape(x, (*x.shape[:1], math.prod(x.shape[1:])))
