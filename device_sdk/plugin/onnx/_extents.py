"""Exact arithmetic on extents, strides and offsets, which may be symbolic.

A comparison of symbols leaves a guard, which restricts the compiled model. These avoid that.
"""

import functools
import math
import operator
from collections import Counter
from typing import Any, TypeAlias

from device_sdk.symbolic import integers
from device_sdk.symbolic.integers import Symbol, SymInt, example, quotient

Extent: TypeAlias = Any
Extents: TypeAlias = tuple[Extent, ...]


def is_static(x: Extent) -> bool:
    return type(integers.simplified(x)) is not SymInt


def _cannot_be_negative(n: Extent) -> bool:
    """So it is if, as a polynomial of each symbol's excess over its minimum, no term is."""
    if is_static(n := integers.simplified(n)):
        return bool(n >= 0)
    symbols = n.symbols
    if any(not isinstance(symbols.atoms[atom], Symbol) for atoms, _ in n.terms for atom in atoms):
        return False
    fresh = integers.Symbols()
    shifted = symbols.evaluate(n.terms, [fresh.new(x.name, 1) + x.min for x in symbols.symbols])
    return all(coefficient > 0 for _, coefficient in shifted.terms)


def at_most(a: Extent, b: Extent) -> bool:
    """Whether a <= b for all values that the model will get. False also stands for unknown."""
    return example(a) <= example(b) and (_cannot_be_negative(b - a) or bool(a <= b))


def common_factor(a: Extent, b: Extent) -> Extent:
    """Something that always divides both. For integers it is the greatest."""
    for divisor, multiple in ((a, b), (b, a)):
        if quotient(multiple, divisor) is not None:
            return divisor
    number = math.gcd(*map(integers.common_factor, (a, b)))
    if is_static(a) or is_static(b):
        return number
    a, b = integers.simplified(a), integers.simplified(b)
    shared = functools.reduce(operator.and_, (Counter(atoms) for atoms, _ in a.terms + b.terms))
    return a.symbols.number(((tuple(shared.elements()), number),))


def split(offset: Extent, unit: Extent) -> tuple[Extent, Extent]:
    """`divmod`, with a number as the quotient where that is always right."""
    whole = example(offset) // example(unit)
    rest = offset - whole * unit
    if _cannot_be_negative(rest) and _cannot_be_negative(unit - 1 - rest):
        return whole, rest
    return offset // unit, offset % unit


def dense_strides(shape: Extents) -> Extents:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
