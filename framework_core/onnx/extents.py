"""Host values that hold symbolic extents, as the result of `Shape` does.

Such a value is a NumPy array of objects, whose dtype's metadata has its integer type. An operator
that knows nothing of them gets a tensor or the plain numbers instead, so it is right in any case.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from device_sdk.host import DType, HostArray, dtypes
from device_sdk.host.symbolic import SymInt, simplified

#: What an operator is for host values of which some are symbolic, given its attributes and inputs.
#: It may answer None, and they then become plain numbers.
Rule: TypeAlias = Callable[..., Any]


def is_symbolic(x: Any) -> bool:
    return type(x) is np.ndarray and x.dtype.kind == "O"


def dtype_of(x: Any) -> DType:
    found: DType = x.dtype.metadata["dtype"] if is_symbolic(x) else x.dtype
    return found


def integers(items: Sequence[int], shape: Sequence[int], dtype: DType = dtypes.int64) -> HostArray:
    """A plain array, unless some of the items are symbolic. They wrap as the dtype does."""
    limits = np.iinfo(dtype)
    size = limits.max - limits.min + 1
    fitted = [
        simplified(n) if limits.min <= n <= limits.max else (n - limits.min) % size + limits.min
        for n in items
    ]
    if any(type(n) is SymInt for n in fitted):
        dtype = np.dtype(object, metadata={"dtype": dtype})
    return np.fromiter(fitted, dtype, len(fitted)).reshape(shape)


def like(x: Any, source: Any) -> Any:
    """What NumPy has made of the items of `source`, as a host value."""
    if type(x) is np.ndarray and not is_symbolic(x):
        return x
    items, shape = ([*x.flat], x.shape) if type(x) is np.ndarray else ([x], ())
    is_typed = is_symbolic(x) and x.dtype.metadata
    return integers(items, shape, dtype_of(x if is_typed else source))


def pinned(x: HostArray) -> HostArray:
    return np.array([*map(operator.index, x.flat)], dtype_of(x)).reshape(x.shape)


def _each(function: Callable[..., Any], *inputs: HostArray) -> tuple[list[Any], Sequence[int]]:
    spread = np.broadcast_arrays(*inputs)
    return [*map(function, *(x.ravel().tolist() for x in spread))], spread[0].shape


def _arithmetic(function: Callable[..., Any]) -> Rule:
    return lambda _, *inputs: integers(*_each(function, *inputs), dtype_of(inputs[-1]))


def _comparison(function: Callable[[Any, Any], bool]) -> Rule:
    def rule(_: Any, a: HostArray, b: HostArray) -> HostArray:
        answers, shape = _each(function, a, b)
        return np.array(answers, bool).reshape(shape)

    return rule


def _division(function: Callable[[int, int], int]) -> Rule:
    """For operands with which truncating and rounding down agree."""

    def rule(attributes: Any, a: HostArray, b: HostArray) -> Any:
        is_plain = all(n >= 0 for n in a.flat) and all(n > 0 for n in b.flat)
        return _arithmetic(function)(attributes, a, b) if is_plain else None

    return rule


def _cast(attributes: Any, x: HostArray) -> Any:
    is_whole = attributes["to"] in dtypes.INTEGERS
    return integers([*x.flat], x.shape, attributes["to"]) if is_whole else None


def _reduction(function: Callable[[int, int], int]) -> Rule:
    def rule(attributes: Any, x: HostArray, *axes: Any) -> Any:
        if x.ndim != 1 or attributes.get("noop_with_empty_axes") or not x.size:
            return None
        total = functools.reduce(function, x.flat)
        return integers([total], (1,) * bool(attributes["keepdims"]), dtype_of(x))

    return rule


#: Operators that compute with the symbols.
RULES: dict[str, Rule] = {
    "Abs": _arithmetic(abs),
    "Add": _arithmetic(operator.add),
    "Cast": _cast,
    "Div": _division(operator.floordiv),
    "Equal": _comparison(operator.eq),
    "Greater": _comparison(operator.gt),
    "GreaterOrEqual": _comparison(operator.ge),
    "Less": _comparison(operator.lt),
    "LessOrEqual": _comparison(operator.le),
    "Max": _arithmetic(lambda *items: max(items)),
    "Min": _arithmetic(lambda *items: min(items)),
    "Mod": _division(operator.mod),
    "Mul": _arithmetic(operator.mul),
    "Neg": _arithmetic(operator.neg),
    "ReduceProd": _reduction(operator.mul),
    "ReduceSum": _reduction(operator.add),
    "Sub": _arithmetic(operator.sub),
    "Where": _arithmetic(lambda condition, a, b: a if condition else b),
}

#: Operators whose lowerings take such values as they are: they move them, or read them as ints.
TRANSPARENT = frozenset(
    """Concat Expand Flatten Gather Identity Range Reshape Shape Size Slice Split Squeeze Tile
    Transpose Unsqueeze""".split()  # noqa: SIM905
)
