"""Polynomials with integer coefficients over numbered atoms, in one canonical form."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import TypeAlias

#: The atoms of a product in rising order, each as often as it is a factor.
Monomial: TypeAlias = tuple[int, ...]
#: Monomials and their coefficients, none of which is 0. The highest degree comes first.
Terms: TypeAlias = tuple[tuple[Monomial, int], ...]


def collected(terms: Iterable[tuple[Monomial, int]]) -> Terms:
    sums: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        sums[monomial] = sums.get(monomial, 0) + coefficient
    return tuple(sorted((x for x in sums.items() if x[1]), key=lambda x: (-len(x[0]), x[0])))


def constant(number: int) -> Terms:
    return (((), number),) if number else ()


def as_constant(terms: Terms) -> int | None:
    return 0 if not terms else None if terms[0][0] else terms[0][1]


def add(a: Terms, b: Terms) -> Terms:
    return collected((*a, *b))


def subtract(a: Terms, b: Terms) -> Terms:
    return collected((*a, *((monomial, -coefficient) for monomial, coefficient in b)))


def multiply(a: Terms, b: Terms) -> Terms:
    return collected((tuple(sorted(m + n)), c * d) for m, c in a for n, d in b)


def divide(a: Terms, b: Terms) -> tuple[Terms, Terms]:
    """`q` and `r` with `a = q * b + r`. The remainder is empty if `b` divides `a`."""
    quotient, remainder = [], []
    divisor, scale = Counter(b[0][0]), b[0][1]
    while a:
        factors, coefficient = Counter(a[0][0]), a[0][1]
        if coefficient % scale or not divisor <= factors:
            remainder.append(a[0])
            a = a[1:]
        else:
            quotient.append((tuple((factors - divisor).elements()), coefficient // scale))
            a = subtract(a, multiply((quotient[-1],), b))
    return collected(quotient), collected(remainder)


def content(terms: Terms) -> int:
    """The greatest integer that divides every coefficient."""
    return math.gcd(*(coefficient for _, coefficient in terms))
