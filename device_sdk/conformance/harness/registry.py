"""The cases that are written by hand, and how they state what must hold."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from device_sdk.conformance.harness.context import Context
from device_sdk.conformance.harness.result import CaseFailed
from device_sdk.dtypes import HostArray

Function = Callable[[Context], None]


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
