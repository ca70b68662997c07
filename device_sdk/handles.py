"""Classes that users are handed and never construct, so that their constructors may change."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, cast

from device_sdk.errors import DTypeError

P = ParamSpec("P")
T = TypeVar("T")


class Handle(type):
    """A metaclass. Calling the class is an error that names its `_MADE_BY`: ours use `make`."""

    _MADE_BY: str

    if not TYPE_CHECKING:  # so that `make` is checked against the constructor

        def __call__(cls, *arguments, **keywords):
            raise DTypeError(f"{cls.__name__} has no public constructor; use {cls._MADE_BY}")


def make(kind: Callable[P, T], /, *arguments: P.args, **keywords: P.kwargs) -> T:
    made: T = type.__call__(cast(Any, kind), *arguments, **keywords)
    return made
