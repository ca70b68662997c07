"""Floats that are computed from symbolic integers, as `1 / length` is."""

import operator
from collections.abc import Callable
from typing import Any, final

import numpy as np

_OPPOSITES = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt", "eq": "ne", "ne": "eq"}


@final
class SymFloat:
    """`function(*operands)`, which acts as a float. It can be a scalar operand.

    A comparison leaves a guard, and whatever needs the plain float pins the integers in it.
    """

    __slots__ = ("example", "function", "operands", "symbols")
    __array_priority__ = 100

    def __init__(self, symbols: Any, function: Callable[..., Any], *operands: Any) -> None:
        self.symbols, self.function, self.operands = symbols, function, operands
        self.example: float = function(*(getattr(x, "example", x) for x in operands))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance` answers as it does for a float."""
        return float

    def __repr__(self) -> str:
        if self.symbols.is_closed:
            return repr(self.example)
        return f"{self.function.__name__}({', '.join(map(repr, self.operands))})"

    def __format__(self, spec: str) -> str:
        return format(float(self), spec) if spec else repr(self)

    def __float__(self) -> float:
        for x in self.operands:
            float(x)
        return self.example

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(float(self), dtype)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(float, name):
            raise AttributeError(name)
        return getattr(float(self), name)

    def __reduce__(self) -> Any:
        return float, (float(self),)

    def __bool__(self) -> bool:
        return bool(compare("ne", self, 0))

    def __neg__(self) -> Any:
        return compute(operator.neg, self)

    def __abs__(self) -> Any:
        return compute(abs, self)


def _symbols_in(operands: tuple[Any, ...]) -> Any:
    """The open symbols of numbers that have no others, or else None."""
    found = {x.symbols for x in operands if hasattr(x, "symbols")}
    are_numbers = all(x.__class__ in (bool, int, float) for x in operands)
    symbols = found.pop() if are_numbers and len(found) == 1 else None
    is_plain = not any(hasattr(x, "_traced_value") for x in operands)
    return symbols if symbols and is_plain and not symbols.is_closed else None


def pinned(function: Callable[..., Any], *operands: Any) -> Any:
    """For the plain numbers. A tensor, or a trace's own number, takes the expression as it is."""
    known = int | float | complex | np.generic | np.ndarray
    if not all(isinstance(x, known) and not hasattr(x, "_traced_value") for x in operands):
        return NotImplemented
    return function(*(x.__class__(x) if hasattr(x, "symbols") else x for x in operands))


def compute(function: Callable[..., Any], *operands: Any) -> Any:
    """For a function that gives a float. A power does so only if its base is positive."""
    symbols = _symbols_in(operands)
    if symbols is None or (function is operator.pow and not operands[0] > 0):
        return pinned(function, *operands)
    return SymFloat(symbols, function, *operands)


def compare(name: str, a: Any, b: Any) -> Any:
    if (symbols := _symbols_in((a, b))) is None:
        return pinned(getattr(operator, name), a, b)
    for relation, answer in ((name, True), (_OPPOSITES[name], False)):
        if (condition := SymFloat(symbols, getattr(operator, relation), a, b)).example:
            symbols.conditions.append(condition)
            return answer
    return pinned(getattr(operator, name), a, b)  # one is NaN


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    _function = getattr(operator, _name)
    setattr(SymFloat, f"__{_name}__", lambda a, b, f=_function: compute(f, a, b))
    setattr(SymFloat, f"__r{_name}__", lambda a, b, f=_function: compute(f, b, a))
for _name in _OPPOSITES:
    setattr(SymFloat, f"__{_name}__", lambda a, b, name=_name: compare(name, a, b))
for _name in ("int", "hash", "round", "trunc", "floor", "ceil"):
    _function = getattr(float, f"__{_name}__")
    setattr(SymFloat, f"__{_name}__", lambda *given, f=_function: pinned(f, *given))
