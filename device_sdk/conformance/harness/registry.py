"""The cases that are written by hand, and how they state what must hold."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple, TypeVar

import numpy as np

from device_sdk.conformance.harness.context import Context
from device_sdk.conformance.harness.result import CaseFailed
from device_sdk.dtypes import HostArray

T = TypeVar("T")
Function = Callable[[Context], None]
Fixture = Callable[[Context], AbstractContextManager[T]]


class Case(NamedTuple):
    function: Function  # whose docstring says what must hold
    quick: bool = True  # whether a quick run has it
    timeout_factor: int = 1


CASES: dict[str, Case] = {}


def case(area: str) -> Callable[[Function], Function]:
    """Registers a function as the case `area/NAME`."""

    def register(function: Function) -> Function:
        CASES[f"{area}/{function.__name__}"] = Case(function)
        return function

    return register


def case_with(area: str, fixture: Fixture[T]) -> Callable[[Callable[[Context, T], None]], Function]:
    """As `case`, for a function that also takes what `fixture` sets up and tears down."""

    def register(function: Callable[[Context, T], None]) -> Function:
        @functools.wraps(function)
        def run(context: Context) -> None:
            with fixture(context) as value:
                function(context, value)

        return case(area)(run)

    return register


def add_case(
    case_id: str,
    function: Callable[..., None],
    *arguments: object,
    quick: bool = True,
    timeout_factor: int = 0,
    says: str | None = None,
) -> None:
    """One of several cases that a function makes. It gets `arguments`, and then the context.

    `says` stands in for the function's docstring.
    """
    bound = functools.partial(function, *arguments)
    bound.__doc__ = says or function.__doc__
    CASES[case_id] = Case(bound, quick, timeout_factor or (1 if quick else 5))


def expect(condition: object, message: str) -> None:
    if not condition:
        raise CaseFailed(message)


def expect_bytes(actual: HostArray, expected: HostArray, what: str) -> None:
    if not np.array_equal(actual, expected):
        wrong = np.flatnonzero(actual != expected)
        first = wrong[0]
        raise CaseFailed(
            f"{what}: {wrong.size} of {expected.size} bytes differ. Byte {first} is "
            f"{actual[first]:#04x}, expected {expected[first]:#04x}"
        )
