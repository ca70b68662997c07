"""Symbolic integers.

Each has an example, which is its value in the call that is being traced or planned. A comparison
answers for the example, and leaves a *guard*: a condition that other values must meet to share that
answer. Whatever needs a plain int *pins* the expression to its example, which is a guard too. So
code that was written for ints stays right, and at worst serves only one shape.
"""

import functools
import math
import operator
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, final

import numpy as np

from device_sdk.errors import InvalidArgumentError
from device_sdk.symbolic import polynomials, reals
from device_sdk.symbolic.polynomials import Terms

#: No layout has a longer axis.
MAX_EXTENT = 2**62
_PLAIN = frozenset((int,))


@dataclass(eq=False)
class Symbol:
    """A positive integer. Guards narrow its bounds, which are inclusive."""

    name: str
    position: int  # among the values that a launch gives
    example: int
    min: int
    max: int


class Quotient(NamedTuple):
    """A floor division that leaves a remainder. The divisor is positive."""

    dividend: Terms
    divisor: Terms


class Guard(NamedTuple):
    """`relation(terms, 0)` must be true."""

    relation: Callable[[int, int], bool]
    terms: Terms


class Symbols:
    """The symbols of one trace or plan, and its guards. One thread uses it at a time."""

    def __init__(self) -> None:
        self.symbols: list[Symbol] = []
        self.atoms: list[Symbol | Quotient] = []
        self.guards: dict[Guard, None] = {}  # in order, so that a divisor is checked before its use
        self.conditions: list[reals.SymFloat] = []  # the guards that compare floats
        #: Counts the symbols that guards have shown to be expressions of others, or numbers.
        self.epoch = 0
        self.is_closed = False
        self.memo: dict[Any, Any] = {}  # of results that hold within an epoch
        self._solved: dict[int, Terms] = {}

    def new(self, name: str, example: int, min: int = 1, max: int = MAX_EXTENT) -> int:
        """Another symbol. Its name becomes an identifier that no other has."""
        if not 1 <= min <= example <= max <= MAX_EXTENT:
            raise InvalidArgumentError(f"{name} is {example}, but must be from {min} to {max}")
        name = re.sub(r"\W|^(?=\d)|^$", "_", name, flags=re.ASCII)
        while any(symbol.name == name for symbol in self.symbols):
            name += f"_{len(self.symbols)}"
        self.symbols.append(Symbol(name, len(self.symbols), example, min, max))
        result: int = self.number(self._atom(self.symbols[-1]))
        return result

    @property
    def examples(self) -> tuple[int, ...]:
        return tuple(symbol.example for symbol in self.symbols)

    def close(self) -> None:
        """From now on each expression acts as its example, except in a recipe."""
        self.is_closed, self.epoch, self.memo = True, self.epoch + 1, {}

    def pin(self, terms: Terms | None = None) -> None:
        """Fixes the symbols of an expression at their examples, or else every symbol."""
        for symbol in [self.atoms[n] for n in self.symbols_in(terms or ())] or self.symbols:
            operator.index(self.number(self._atom(symbol)))

    def renewed(self, examples: Sequence[int]) -> "tuple[Symbols, list[Any]]":
        """The same symbols with other examples and no guards, and what each of these is there."""
        other = Symbols()
        pairs = zip(self.symbols, examples, strict=True)
        new = [other.new(symbol.name, n, symbol.min, symbol.max) for symbol, n in pairs]
        return other, [self.evaluate(self._atom(symbol), new) for symbol in self.symbols]

    # Expressions.

    def _atom(self, atom: Symbol | Quotient) -> Terms:
        if atom not in self.atoms:
            self.atoms.append(atom)
        return (((self.atoms.index(atom),), 1),)

    def number(self, terms: Terms) -> Any:
        """An int, or else the one SymInt of this epoch for these terms."""
        if (found := polynomials.as_constant(terms)) is not None:
            return found
        if terms not in self.memo:
            is_stale = any(atom in self._solved for atom in self.symbols_in(terms))
            self.memo[terms] = self._resolved(terms) if is_stale else SymInt(self, terms)
        return self.memo[terms]

    def _resolved(self, terms: Terms) -> Any:
        symbols = (n for n, atom in enumerate(self.atoms) if isinstance(atom, Symbol))
        needed = set(self.symbols_in(terms))
        values = [n in needed and self.number(self._solved.get(n, (((n,), 1),))) for n in symbols]
        return self._evaluate(terms, values, {})

    def symbols_in(self, terms: Terms) -> Iterator[int]:
        """The numbers of those atoms that are symbols, once for each time that they occur."""
        for number in (number for monomial, _ in terms for number in monomial):
            if isinstance(atom := self.atoms[number], Symbol):
                yield number
            else:
                yield from self.symbols_in(atom.dividend + atom.divisor)

    def evaluate(self, terms: Terms, values: Sequence[Any]) -> Any:
        """With these values for the symbols. They may be expressions of other symbols."""
        return self._evaluate(terms, values, self._solved)

    def _evaluate(self, terms: Terms, values: Sequence[Any], solved: dict[int, Terms]) -> Any:
        def value(number: int) -> Any:
            if number in solved:
                return self._evaluate(solved[number], values, solved)
            if isinstance(atom := self.atoms[number], Symbol):
                return values[atom.position]
            dividend, divisor = (self._evaluate(part, values, solved) for part in atom)
            return dividend // divisor

        return sum(math.prod(map(value, monomial), start=factor) for monomial, factor in terms)

    def floor_divide(self, a: Terms, b: Terms) -> Terms:
        if not b or self.holds(operator.eq, b):
            raise ZeroDivisionError("integer division or modulo by zero")
        if not self.holds(operator.ge, b):
            a, b = polynomials.subtract((), a), polynomials.subtract((), b)
        whole, rest = polynomials.divide(a, b)
        if not rest or self._bounds(rest)[0] >= 0 > self._bounds(polynomials.subtract(rest, b))[1]:
            return whole
        if (divisor := polynomials.as_constant(b)) and not rest[-1][0]:
            carry = polynomials.constant(rest[-1][1] // divisor)
            whole = polynomials.add(whole, carry)
            rest = polynomials.subtract(rest, polynomials.multiply(carry, b))
        common = polynomials.constant(polynomials.content(rest + b))
        rest, b = (polynomials.divide(part, common)[0] for part in (rest, b))
        if polynomials.as_constant(rest) is not None and divisor:
            return whole
        return polynomials.add(whole, self._atom(Quotient(rest, b)))

    def text(self, terms: Terms) -> str:
        def factor(number: int) -> str:
            if isinstance(atom := self.atoms[number], Symbol):
                return atom.name
            parts = (x if re.fullmatch(r"\w+", x) else f"({x})" for x in map(self.text, atom))
            return f"({'//'.join(parts)})"

        products = (
            "*".join([str(scale)] * (scale != 1 or not monomial) + [*map(factor, monomial)])
            for monomial, scale in terms
        )
        return "+".join(products).replace("-1*", "-").replace("+-", "-")

    # Guards.

    def _bounds(self, terms: Terms) -> tuple[int, int]:
        """Each atom is counted from its least value, which shows that `a*b - a` is not negative."""
        ranges = {n: self._atom_bounds(n) for monomial, _ in terms for n in monomial}
        shifted: Terms = ()
        for monomial, coefficient in terms:
            factors = (polynomials.collected((((n,), 1), ((), ranges[n][0]))) for n in monomial)
            product = functools.reduce(
                polynomials.multiply, factors, polynomials.constant(coefficient)
            )
            shifted = polynomials.add(shifted, product)
        low = high = 0
        for monomial, coefficient in shifted:
            most = coefficient * math.prod(ranges[n][1] - ranges[n][0] for n in monomial)
            low += min(most, 0) if monomial else most
            high += max(most, 0) if monomial else most
        return low, high

    def _atom_bounds(self, number: int) -> tuple[int, int]:
        if isinstance(atom := self.atoms[number], Symbol):
            return atom.min, atom.max
        dividends, divisors = map(self._bounds, atom)
        ends = [a // max(b, 1) for a in dividends for b in divisors]
        return min(ends), max(ends)

    def holds(self, relation: Callable[[int, int], bool], terms: Terms) -> bool:
        """Whether the example is `== 0` or `>= 0`. Unless the bounds prove it, a guard is left."""
        answer = relation(self.evaluate(terms, self.examples), 0)
        low, high = self._bounds(terms)
        if relation is operator.ge and low < 0 <= high:
            self._at_least_zero(terms if answer else polynomials.subtract((((), -1),), terms))
        elif relation is operator.eq and low <= 0 <= high:  # even if proved, so that it is solved
            terms = self._without_common_factors(terms)
            if answer:
                self._equal_to_zero(terms)
            elif not low or not high:
                signed = polynomials.subtract((), terms) if low else terms
                self._at_least_zero(polynomials.add(signed, (((), -1),)))
            else:
                self.guards[Guard(operator.ne, terms)] = None
        return answer

    def _without_common_factors(self, terms: Terms) -> Terms:
        shared = Counter(n for n in terms[0][0] if isinstance(self.atoms[n], Symbol))
        for monomial, _ in terms:
            shared &= Counter(monomial)
        common = (tuple(shared.elements()), polynomials.content(terms))
        return polynomials.divide(terms, (common,))[0]

    def _at_least_zero(self, terms: Terms) -> None:
        (monomial, slope), rest = terms[0], polynomials.as_constant(terms[1:])
        symbol = self.atoms[monomial[0]] if len(monomial) == 1 else None
        if not isinstance(symbol, Symbol) or rest is None:
            self.guards[Guard(operator.ge, terms)] = None
        elif slope > 0:
            symbol.min = max(symbol.min, -(rest // slope))
        else:
            symbol.max = min(symbol.max, rest // -slope)

    def _equal_to_zero(self, terms: Terms) -> None:
        """Solves for a symbol if it can, so that extents which must be equal look the same."""
        self.guards[Guard(operator.eq, terms)] = None
        counts = Counter(self.symbols_in(terms))
        solutions = {
            monomial[0]: polynomials.subtract(
                ((monomial, 1),), polynomials.multiply(terms, (((), sign),))
            )
            for monomial, sign in terms
            if len(monomial) == abs(sign) == 1 and counts[monomial[0]] == 1
        }
        if solutions:
            best = max(solutions, key=lambda n: (all(c > 0 for _, c in solutions[n]), n))
            self._solved[best] = solutions[best]
            self.epoch, self.memo = self.epoch + 1, {}


@final
class SymInt:
    """An expression of symbols that acts as an int. It prints as its formula."""

    __slots__ = ("_epoch", "example", "symbols", "terms")
    __array_priority__ = 100  # NumPy's integers leave arithmetic to it

    def __init__(self, symbols: Symbols, terms: Terms) -> None:
        self.symbols, self.terms, self._epoch = symbols, terms, symbols.epoch
        self.example: int = symbols.evaluate(terms, symbols.examples)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance` answers as it does for an int."""
        return int

    def __repr__(self) -> str:
        now = simplified(self)
        return self.symbols.text(now.terms) if type(now) is SymInt else repr(now)

    def __format__(self, spec: str) -> str:
        return format(operator.index(self), spec) if spec else repr(self)

    def __index__(self) -> int:
        _compare(self, self.example, operator.eq)
        return self.example

    __int__ = __index__

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(operator.index(self), dtype)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(int, name):
            raise AttributeError(name)
        return getattr(operator.index(self), name)

    def __deepcopy__(self, memo: Any) -> "SymInt":
        return self

    def __reduce__(self) -> Any:
        return int, (operator.index(self),)

    def __bool__(self) -> bool:
        return not _compare(self, 0, operator.eq)

    def __neg__(self) -> Any:
        return _arithmetic(operator.sub, 0, self)

    def __invert__(self) -> Any:
        return -self - 1

    def __abs__(self) -> Any:
        return self if _compare(self, 0, operator.ge) else -self

    def __pow__(self, power: Any) -> Any:
        if type(power) is int and 0 <= power <= 4:
            return math.prod([self] * power)
        gives_float = isinstance(power, float) or (type(power) is int and power < 0)
        return (reals.compute if gives_float else reals.pinned)(operator.pow, self, power)


def simplified(n: Any) -> Any:
    """In terms of the symbols that are still free. Anything but a SymInt stays as it is."""
    if type(n) is not SymInt or n._epoch == n.symbols.epoch:
        return n
    return n.example if n.symbols.is_closed else n.symbols.number(n.terms)


def example(n: Any) -> Any:
    """The value in the call at hand, with no guard: for a choice that is right for all values."""
    return n.example if type(n) is SymInt else n


def same(a: Any, b: Any) -> bool:
    """Whether two integers, or tuples of them, are equal whatever the symbols are. No guard."""
    if type(a) is tuple:
        if type(b) is not tuple or len(a) != len(b):
            return False
        return a == b if _PLAIN.issuperset(map(type, a + b)) else all(map(same, a, b))
    a, b = simplified(a), simplified(b)
    return a is b or (type(a) is not SymInt and type(b) is not SymInt and bool(a == b))


def stretches(n: Any) -> bool:
    """Whether an extent is 1 in the call at hand. If so, `same(n, 1)` holds from then on.

    A guard such as `n // 2 == 1` would not do: layouts and passes would still see an axis to step
    along, where broadcasting has to repeat one element.
    """
    if n != 1:
        return False
    if type(now := simplified(n)) is SymInt:
        now.symbols.pin(now.terms)
    return True


def key(n: Any) -> Any:
    """What stands for a number in a set or a dict. Hashing an expression would pin it."""
    if type(n) is reals.SymFloat:
        return n.symbols, repr(n)
    now = simplified(n)
    return (now.symbols, now.terms) if type(now) is SymInt else now


def quotient(a: Any, b: Any) -> Any:
    """`a // b` if that leaves no remainder whatever the symbols are, and otherwise None."""
    a, b = simplified(a), simplified(b)
    if type(a) is not SymInt and type(b) is not SymInt:
        return None if not b or a % b else a // b
    symbols, left, right = _aligned(a, b)
    whole, rest = polynomials.divide(left, right) if right else ((), left)
    return None if rest else symbols.number(whole)


def common_factor(n: Any) -> int:
    """A number that always divides `n`. For an int, that is its magnitude."""
    now = simplified(n)
    return polynomials.content(now.terms) if type(now) is SymInt else abs(int(now))


def _aligned(a: Any, b: Any) -> tuple[Symbols, Terms, Terms]:
    symbols = (a if type(a) is SymInt else b).symbols
    left, right = (
        n.terms
        if type(n) is SymInt and n.symbols is symbols
        else polynomials.constant(operator.index(n))
        for n in (a, b)
    )
    return symbols, left, right


_POLYNOMIAL = {
    operator.add: polynomials.add,
    operator.sub: polynomials.subtract,
    operator.mul: polynomials.multiply,
}


def _arithmetic(function: Any, a: Any, b: Any) -> Any:
    a, b = simplified(a), simplified(b)
    if type(a) is not SymInt and type(b) is not SymInt:
        return function(a, b)
    symbols, left, right = _aligned(a, b)
    found = symbols.memo.get(call := (function, left, right))
    if found is None:
        terms = _POLYNOMIAL.get(function, symbols.floor_divide)(left, right)
        found = symbols.memo[call] = symbols.number(terms)
    return found


def _compare(a: Any, b: Any, relation: Callable[[int, int], bool]) -> bool:
    difference = _arithmetic(operator.sub, a, b)
    if type(difference) is not SymInt:
        return relation(difference, 0)
    symbols = difference.symbols
    found: bool | None = symbols.memo.get(question := (relation, difference.terms))
    if found is None:
        found = symbols.memo[question] = symbols.holds(relation, difference.terms)
    return found


def _remainder(a: Any, b: Any) -> Any:
    return a - a // b * b


_BINARY: dict[str, Callable[[Any, Any], Any]] = {
    "add": lambda a, b: _arithmetic(operator.add, a, b),
    "sub": lambda a, b: _arithmetic(operator.sub, a, b),
    "mul": lambda a, b: _arithmetic(operator.mul, a, b),
    "floordiv": lambda a, b: _arithmetic(operator.floordiv, a, b),
    "mod": _remainder,
    "divmod": lambda a, b: (a // b, _remainder(a, b)),
}
_COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "eq": lambda a, b: _compare(a, b, operator.eq),
    "ne": lambda a, b: not _compare(a, b, operator.eq),
    "ge": lambda a, b: _compare(a, b, operator.ge),
    "le": lambda a, b: _compare(b, a, operator.ge),
    "lt": lambda a, b: not _compare(a, b, operator.ge),
    "gt": lambda a, b: not _compare(b, a, operator.ge),
}


def _method(name: str, *, reflected: bool = False) -> Callable[[Any, Any], Any]:
    symbolic = _BINARY.get(name) or _COMPARISONS.get(name)
    plain = getattr(operator, f"__{name}__", divmod)

    def method(self: SymInt, other: Any) -> Any:
        a, b = (other, self) if reflected else (self, other)
        if symbolic and (type(other) in (int, SymInt, bool) or isinstance(other, np.integer)):
            return symbolic(a, b)
        if isinstance(other, float) and name in _COMPARISONS:
            return reals.compare(name, a, b)
        gives_float = name == "truediv" or (isinstance(other, float) and name != "divmod")
        return (reals.compute if gives_float else reals.pinned)(plain, a, b)

    return method


for _name in (*_BINARY, "truediv", "lshift", "rshift", "and", "or", "xor"):
    setattr(SymInt, f"__{_name}__", _method(_name))
    setattr(SymInt, f"__r{_name}__", _method(_name, reflected=True))
for _name in _COMPARISONS:
    setattr(SymInt, f"__{_name}__", _method(_name))
for _name in ("pos", "trunc", "floor", "ceil"):
    setattr(SymInt, f"__{_name}__", simplified)
for _name, _function in {"float": float, "hash": hash, "round": round}.items():
    setattr(SymInt, f"__{_name}__", lambda *given, f=_function: reals.pinned(f, *given))
SymInt.__rpow__ = _method("pow", reflected=True)  # type: ignore[attr-defined]
