"""The part of a `Layout` that the host cannot work out in C, because it has symbols."""

import math
import operator
from typing import Any, NamedTuple

from device_sdk.symbolic.integers import SymInt, example, same, simplified


class Formulas(NamedTuple):
    """native/python/layout.c reads these by position."""

    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    size: Any
    low: Any
    high: Any
    contiguous: bool  # for all values of the symbols


def _integer(n: Any) -> Any:
    return simplified(n) if type(n) is SymInt else operator.index(n)


def measure(
    itemsize: int, shape: tuple[Any, ...], strides: tuple[Any, ...] | None
) -> tuple[tuple[int, ...], tuple[int, ...] | None, Formulas | None]:
    """The shape and strides of the example; and the formulas, unless no symbol is left in them.

    A symbolic extent is never 0: where its example is, a guard makes it the number.
    """
    given = [*map(_integer, shape), *map(_integer, strides or ())]
    found = next((n for n in given if type(n) is SymInt), None)
    call = (itemsize, strides is None, *(n.terms if type(n) is SymInt else n for n in given))
    if found is not None and call in found.symbols.memo:
        return found.symbols.memo[call]  # type: ignore[no-any-return]
    shape = tuple(n if n > 0 else int(n) for n in given[: len(shape)])
    shape = tuple(map(simplified, shape))
    strides = None if strides is None else tuple(map(simplified, given[len(shape) :]))
    formulas = _formulas(itemsize, shape, strides)
    is_symbolic = any(type(n) is SymInt for n in formulas.shape + formulas.strides)
    examples = tuple(map(example, shape)), strides and tuple(map(example, strides))
    result = (*examples, formulas if is_symbolic else None)
    if found is not None:
        found.symbols.memo[call] = result
    return result


def _formulas(itemsize: int, shape: tuple[Any, ...], strides: tuple[Any, ...] | None) -> Formulas:
    size = math.prod(shape)
    dense = tuple(math.prod(n or 1 for n in shape[axis + 1 :]) for axis in range(len(shape)))
    if strides is None or same(size, 0):
        return Formulas(shape, dense, size, 0, size * itemsize, True)
    if all(same(n, 1) or same(a, b) for n, a, b in zip(shape, strides, dense, strict=True)):
        return Formulas(shape, dense, size, 0, size * itemsize, True)
    strides = tuple(0 if same(n, 1) else step for n, step in zip(shape, strides, strict=True))
    low, high = 0, itemsize
    for n, step in zip(shape, strides, strict=True):
        if step < 0:
            low += (n - 1) * step * itemsize
        else:
            high += (n - 1) * step * itemsize
    return Formulas(shape, strides, size, low, high, False)
