"""Integers that depend on a model's dynamic extents."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

from framework_core.graph.template import Point, UnprovenError

#: Arithmetic gives an int wherever the extents cancel.
Integer: TypeAlias = "int | Polynomial"


@dataclass(frozen=True)
class Polynomial:
    """Its terms are the powers of the extents, each with a coefficient other than 0."""

    terms: tuple[tuple[Point, int], ...]

    @classmethod
    def variable(cls, position: int, count: int) -> "Polynomial":
        return cls(((tuple(int(i == position) for i in range(count)), 1),))

    def _terms_of(self, x: Integer) -> tuple[tuple[Point, int], ...]:
        return x.terms if isinstance(x, Polynomial) else (((0,) * len(self.terms[0][0]), x),)

    def __add__(self, other: Integer) -> Integer:
        total = Counter(dict(self.terms))
        total.update(dict(self._terms_of(other)))
        return _of(total)

    def __mul__(self, other: Integer) -> Integer:
        total: Counter[Point] = Counter()
        for powers, coefficient in self.terms:
            for others, factor in self._terms_of(other):
                total[tuple(map(int.__add__, powers, others))] += coefficient * factor
        return _of(total)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Integer) -> Integer:
        return self + other * -1

    def __rsub__(self, other: int) -> Integer:
        return self * -1 + other


#: The most terms that a polynomial may have, and the highest power in one.
_MAX_TERMS, _MAX_POWER = 32, 8


def _of(coefficients: Mapping[Point, int]) -> Integer:
    terms = sorted(term for term in coefficients.items() if term[1])
    if not any(any(powers) for powers, _ in terms):
        return sum(coefficient for _, coefficient in terms)
    if len(terms) > _MAX_TERMS or max(max(powers) for powers, _ in terms) > _MAX_POWER:
        raise UnprovenError("a polynomial is too large")
    return Polynomial(tuple(terms))


def at(x: Integer, point: Point) -> int:
    if not isinstance(x, Polynomial):
        return x
    return sum(factor * math.prod(map(pow, point, powers)) for powers, factor in x.terms)


def powers_in(*factors: Integer) -> set[Point]:
    """The terms of a product, with those that would cancel."""
    dynamic = (x for x in factors if isinstance(x, Polynomial))
    product = math.prod(Polynomial(tuple((powers, 1) for powers, _ in x.terms)) for x in dynamic)
    return {powers for powers, _ in product.terms} if isinstance(product, Polynomial) else set()


def is_within(x: Integer, other: Integer) -> bool:
    """Whether each term of x is a constant, or divides one of the other's."""
    bounds = powers_in(other)
    return all(
        any(all(map(int.__le__, powers, bound)) for bound in bounds)
        for powers in powers_in(x)
        if any(powers)
    )


def quotient(x: Integer, divisor: Integer) -> Integer:
    """If no extents leave a remainder."""
    either = x if isinstance(x, Polynomial) else divisor
    result: Integer = 0
    if not isinstance(either, Polynomial):
        assert isinstance(x, int)
        assert isinstance(divisor, int)
        result, x = divmod(x, divisor)
    else:
        leading, factor = either._terms_of(divisor)[-1]
        while x != 0:
            powers, coefficient = either._terms_of(x)[-1]
            powers = tuple(map(int.__sub__, powers, leading))
            if min(powers) < 0 or coefficient % factor:
                break
            term = _of({powers: coefficient // factor})
            result, x = result + term, x - term * divisor
    if x != 0:
        raise UnprovenError("a division may leave a remainder")
    return result
