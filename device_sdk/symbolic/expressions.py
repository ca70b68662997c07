"""Symbolic integers as the ABI has them: a table of numbered expressions."""

import operator
import struct
from collections.abc import Iterable, Sequence
from typing import Any

from device_sdk.symbolic import polynomials
from device_sdk.symbolic.integers import Symbol, Symbols, SymInt, simplified
from device_sdk.symbolic.polynomials import Terms

#: A kind, the numbers of two operands, and a constant.
Expression = tuple[int, int, int, int]

_CONSTANT, _ADD, _MULTIPLY, _FLOOR_DIVIDE = range(4)  # the header's DSDK_EXPRESSION_ kinds
_FUNCTIONS = {_ADD: operator.add, _MULTIPLY: operator.mul, _FLOOR_DIVIDE: operator.floordiv}


class Expressions:
    """Numbers integers, which may hold the symbols that `integers` hold."""

    def __init__(self, symbols: Symbols, integers: Iterable[Any]) -> None:
        self._symbols = symbols
        symbolic = (n for n in map(simplified, integers) if type(n) is SymInt)
        used = sorted({atom for n in symbolic for atom in symbols.symbols_in(n.terms)})
        self.symbols: list[Any] = [symbols.atoms[atom] for atom in used]
        self.table: list[Expression] = []
        self._numbers: dict[Terms, int] = {(((atom,), 1),): i for i, atom in enumerate(used)}

    def numbers(self, integers: Iterable[Any]) -> bytes:
        """Packed, as `dsdk_tensor.expressions` is."""
        listed = [
            self._number(n.terms if type(n) is SymInt else polynomials.constant(n))
            for n in map(simplified, integers)
        ]
        return struct.pack(f"{len(listed)}I", *listed)

    @property
    def values(self) -> list[Any]:
        """The integer that each number stands for."""
        return [self._symbols.number(terms) for terms in self._numbers]

    @property
    def packed(self) -> bytes:
        return b"".join(struct.pack("IIIIq", kind, 0, *rest) for kind, *rest in self.table)

    def _number(self, terms: Terms) -> int:
        if terms not in self._numbers:
            if (constant := polynomials.as_constant(terms)) is not None:
                expression = (_CONSTANT, 0, 0, constant)
            else:
                kind, left, right = self._split(terms)
                expression = (kind, self._number(left), self._number(right), 0)
            self.table.append(expression)
            self._numbers[terms] = len(self._numbers)
        return self._numbers[terms]

    def _split(self, terms: Terms) -> tuple[int, Terms, Terms]:
        monomial, coefficient = terms[0]
        if len(terms) > 1:
            return _ADD, terms[:-1], terms[-1:]
        if coefficient != 1:
            return _MULTIPLY, ((monomial, 1),), polynomials.constant(coefficient)
        if len(monomial) > 1:
            return _MULTIPLY, ((monomial[:-1], 1),), ((monomial[-1:], 1),)
        atom = self._symbols.atoms[monomial[0]]
        assert not isinstance(atom, Symbol)
        return _FLOOR_DIVIDE, atom.dividend, atom.divisor


def evaluate(symbols: Sequence[Any], table: Iterable[Expression]) -> list[Any]:
    """The value of each expression, given those of the symbols: ints, or SymInts."""
    values = list(symbols)
    for kind, left, right, constant in table:
        values.append(_FUNCTIONS[kind](values[left], values[right]) if kind else constant)
    return values
