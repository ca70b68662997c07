"""What the namespace's functions share: argument types, and errors that name the call."""

import functools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ParamSpec, TypeVar

from device_sdk.host import Device, DTypeError, InvalidArgumentError, OutOfRangeError, views
from framework_core.core.tensor import Tensor

P = ParamSpec("P")
R = TypeVar("R")

Axes = int | Sequence[int] | None
DeviceLike = str | Device | None
ShapeLike = int | Sequence[int]

_INNER_CALL = re.compile(r"^\w+(\([^()]*\))?: ")


def require_tensor(value: object) -> None:
    if not isinstance(value, Tensor):
        raise DTypeError(f"{type(value).__name__} is not a tensor; use asarray")


def _tensors(arguments: Iterable[Any]) -> list[Tensor]:
    flat = (x for a in arguments for x in (a if isinstance(a, list | tuple) else (a,)))
    return [x for x in flat if isinstance(x, Tensor)]


def checked(function: Callable[P, R]) -> Callable[P, R]:
    """Demands a tensor for each parameter that is annotated as one.

    An error then names the caller's function and operands, not the parts that it is made of.
    """
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    positions = [i for i, name in enumerate(names) if function.__annotations__[name] is Tensor]

    @functools.wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> R:
        try:
            for position in positions:
                if position < len(arguments):
                    require_tensor(arguments[position])
            return function(*arguments, **keywords)
        except (InvalidArgumentError, DTypeError, OutOfRangeError) as error:
            shown = [views.describe(x._layout) for x in _tensors((*arguments, *keywords.values()))]
            operands = f"({', '.join(shown[:8])}{', ...' * (len(shown) > 8)})" if shown else ""
            error.args = (f"{function.__name__}{operands}: {_INNER_CALL.sub('', str(error))}",)
            raise

    return call
