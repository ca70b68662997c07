"""Elementwise arithmetic beyond the catalogue's. `run` calls an op by its name."""

import math
from collections.abc import Callable
from typing import Any

from device_sdk.host import dtypes
from framework_core.array_api.elementwise import isinf
from framework_core.core.tensor import Tensor, op
from framework_core.lowering.basics import run_op


def clamp(x: Any, low: Any = None, high: Any = None, run: Callable[..., Any] = run_op) -> Any:
    """Either bound may be absent."""
    if low is not None and high is not None:
        return run("clip", x, low, high)
    x = x if low is None else run("maximum", x, low)
    return x if high is None else run("minimum", x, high)


def _floors_lower(a: Any, remainder: Any, run: Callable[..., Any]) -> Any:
    """Where an integer quotient's floor is not its truncation."""
    signs_differ = run("not_equal", run("less", a, 0), run("less", remainder, 0))
    return run("bitwise_and", run("not_equal", remainder, 0), signs_differ)


def truncated_divide(a: Any, b: Any, run: Callable[..., Any] = run_op) -> Any:
    if a.dtype in dtypes.FLOATS:
        return run("trunc", run("divide", a, b))
    low = _floors_lower(a, run("remainder", a, b), run)
    return run("add", run("floor_divide", a, b), run("cast", low, dtype=a.dtype))


def fmod(a: Any, b: Any, run: Callable[..., Any] = run_op) -> Any:
    """The remainder with the sign of `a`."""
    if a.dtype in dtypes.FLOATS:
        rest = run("remainder", run("abs", a), run("abs", b))
        return run("where", run("signbit", a), run("negative", rest), rest)
    rest = run("remainder", a, b)
    return run("where", _floors_lower(a, rest, run), run("subtract", rest, b), rest)


def floor_divide(a: Tensor, b: Tensor) -> Tensor:
    """At infinities this follows Python, and the catalogue the Array API."""
    quotient = op.floor_divide(a, b)
    if quotient.dtype not in dtypes.FLOATS:
        return quotient
    quotient = op.where(isinf(b) & (a * b < 0), -1.0, quotient)
    return op.where(isinf(a) & (b != 0), math.nan, quotient)
