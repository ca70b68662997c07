"""Recipes: what was worked out with symbols, as a list of calls that the host repeats in C."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from device_sdk._native import Layout, run_recipe
from device_sdk.symbolic.integers import Symbol, Symbols, SymInt
from device_sdk.symbolic.polynomials import Terms
from device_sdk.symbolic.reals import SymFloat


class Input(NamedTuple):
    """Stands for one of the things that each run of a recipe is given."""

    position: int


class Deferred:
    """Stands for `function(*arguments)`, where the arguments may hold symbols, inputs or others."""

    __slots__ = ("arguments", "function")

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.function, self.arguments = function, arguments


#: Stands for the tuple of all the symbols' values.
VALUES: Any = object()


class _Register(NamedTuple):
    number: int


class Recipe:
    """It has so many `inputs`. `sources` gives each symbol's value; by default, the inputs do."""

    def __init__(self, symbols: Symbols, inputs: int, sources: Sequence[Any] | None = None) -> None:
        self._symbols = symbols
        self._registers: list[Any] = [None] * inputs
        self._calls: dict[tuple[Any, ...], int] = {}  # a function and registers, and its own
        self._constants: dict[Any, int] = {}
        self._seen: dict[int, tuple[Any, Any]] = {}  # by id, with the object to keep that its own
        given = map(Input, range(inputs)) if sources is None else sources
        self._values = [self._made(source) for source in given]

    def check_guards(self) -> None:
        """Adds the bounds and the guards that the symbols have so far."""
        for symbol, value in zip(self._symbols.symbols, self._values, strict=True):
            self._call(operator.ge, value, symbol.min)
            self._call(operator.le, value, symbol.max)
        for relation, terms in self._symbols.guards:
            self._call(relation, self._polynomial(terms), 0)
        for condition in self._symbols.conditions:
            self._made(condition)

    def check(self, condition: Deferred) -> None:
        """Adds a call that may give False."""
        self._made(condition)

    def finish(self, x: Any) -> Callable[[tuple[Any, ...]], Any]:
        """The function from the inputs to `x`, with values in place of all that stands for one.

        It looks into layouts, tuples, lists, dicts and dataclasses. It gives None as soon as a
        guard or a deferred call gives False.
        """
        result = self._number(self._made(x))
        calls = tuple((target, *call) for call, target in self._calls.items())
        return functools.partial(run_recipe, calls, tuple(self._registers), result)

    def _number(self, x: Any) -> int:
        if type(x) is _Register:
            return x.number
        name = (x,) if type(x) is int else id(x)
        if name not in self._constants:
            self._constants[name] = len(self._registers)
            self._registers.append(x)
        return self._constants[name]

    def _call(self, function: Callable[..., Any] | None, *arguments: Any) -> _Register:
        """Without a function, the result is the tuple of the arguments."""
        call = (function, *map(self._number, arguments))
        if call not in self._calls:
            self._calls[call] = len(self._registers)
            self._registers.append(None)
        return _Register(self._calls[call])

    def _polynomial(self, terms: Terms) -> Any:
        def atom(number: int) -> Any:
            if isinstance(found := self._symbols.atoms[number], Symbol):
                return self._values[found.position]
            return self._call(operator.floordiv, *map(self._polynomial, found))

        multiply, add = (functools.partial(self._call, f) for f in (operator.mul, operator.add))
        products = (
            functools.reduce(
                multiply, [*map(atom, monomial), *[scale][: scale != 1 or not monomial]]
            )
            for monomial, scale in terms
        )
        return functools.reduce(add, products)

    def _made(self, x: Any) -> Any:
        """A register, or what does not depend on the run."""
        if x is None or type(x) in (int, str, _Register):
            return x
        if id(x) not in self._seen:
            self._seen[id(x)] = x, self._worked_out(x)
        return self._seen[id(x)][1]

    def _worked_out(self, x: Any) -> Any:
        kind = type(x)
        if kind is SymInt:
            return self._polynomial(x.terms) if x.symbols is self._symbols else x.example
        if kind is SymFloat:
            is_ours = x.symbols is self._symbols
            return self._call(x.function, *map(self._made, x.operands)) if is_ours else x.example
        if x is VALUES:
            return self._call(None, *self._values)
        if kind is Input:
            return _Register(x.position)
        if kind is Deferred:
            return self._call(x.function, *map(self._made, x.arguments))
        if kind is Layout:
            parts = (x.dtype, x.shape) if x.contiguous else (x.dtype, x.shape, x.strides)
            return self._rebuilt(x, Layout, parts) if x.is_symbolic else x
        if kind in (list, dict):
            return self._rebuilt(x, kind, [tuple(x.items() if kind is dict else x)])
        if isinstance(x, tuple):
            return self._rebuilt(x, None if kind is tuple else kind, x)
        if dataclasses.is_dataclass(kind) and kind.__match_args__:  # type: ignore[attr-defined]
            return self._rebuilt(x, kind, [getattr(x, name) for name in kind.__match_args__])  # type: ignore[attr-defined]
        return x

    def _rebuilt(self, x: Any, kind: Any, parts: Sequence[Any]) -> Any:
        made = [self._made(part) for part in parts]
        if any(type(part) is _Register for part in made):
            return self._call(kind, *made)
        if all(map(operator.is_, made, parts)):
            return x
        return kind(*made) if kind else tuple(made)


def substitute(x: Any, symbols: Symbols, values: Sequence[Any]) -> Any:
    """`x`, with these values for the symbols. They may be expressions of other symbols."""
    return Recipe(symbols, len(values)).finish(x)(tuple(values))


def symbols_of(*items: Any) -> Symbols | None:
    """The symbols that some of these integers, layouts or tuples of them hold, if any do."""
    for x in items:
        if (kind := type(x)) in (SymInt, SymFloat):
            return x.symbols  # type: ignore[no-any-return]
        if kind is Layout and x.is_symbolic:
            return symbols_of(*x.shape, *x.strides)
        if kind is tuple and (found := symbols_of(*x)):
            return found
    return None
