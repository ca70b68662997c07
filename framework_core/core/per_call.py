"""Python numbers that a captured function computes anew on every call, such as a learning rate."""

import contextlib
import functools
import gc
import math
import operator
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar, final

import numpy as np

from device_sdk.host import CaptureError, DTypeError
from device_sdk.host.interception import current_tracer, location, tracing
from device_sdk.host.symbolic import SymFloat, SymInt

N = TypeVar("N", int, float)


@final
class Number:
    """Stands for such a number in a trace. It has arithmetic, and ops take it as a scalar."""

    __slots__ = ("__weakref__", "_traced_value", "kind", "trace", "value")
    __array_ufunc__ = None

    def __init__(self, trace: "Numbers", position: int, value: float) -> None:
        self.trace, self._traced_value = trace, position
        self.kind, self.value = type(value), value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance` answers as it does for the value."""
        return self.kind

    def __repr__(self) -> str:
        return format(self)

    def __format__(self, spec: str) -> str:
        self.trace.was_shown = True
        return format(self.value, spec)

    def __neg__(self) -> Any:
        return per_call(self.kind, operator.neg, self)

    def __abs__(self) -> Any:
        return per_call(self.kind, abs, self)


def value_of(x: Any) -> Any:
    return x.value if type(x) is Number else x


def _reading(function: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Number, *others: Any) -> Any:
        if self.trace.is_over:
            return function(self.value, *map(value_of, others))
        self.trace.refusal = (
            f"{location()}: this number changes from call to call, so it can be a scalar operand, "
            "but not a condition, an index or a shape. Use a tensor for those; and for a function "
            "of it, such as math.sqrt, per_call(float, function, number)."
        )
        raise CaptureError(self.trace.refusal)

    return method


def _whole_power(base: int, exponent: int) -> int:
    if exponent < 0:
        raise CaptureError("a power from per_call was an int when it was traced, and now is not")
    result: int = base**exponent
    return result


def _arithmetic(function: Callable[[Any, Any], Any], reflected: bool) -> Callable[..., Any]:
    def method(self: Number, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        operands = (other, self) if reflected else (self, other)
        if not isinstance(function(*map(value_of, operands)), int):
            return per_call(float, function, *operands)
        return per_call(int, _whole_power if function is operator.pow else function, *operands)

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(Number, f"__{_name}__", _arithmetic(getattr(operator, _name), False))
    setattr(Number, f"__r{_name}__", _arithmetic(getattr(operator, _name), True))
for _name in ("lt", "le", "gt", "ge", "eq", "ne", "index"):
    setattr(Number, f"__{_name}__", _reading(getattr(operator, _name)))
for _function in (bool, float, int, complex, round, hash, math.trunc):
    setattr(Number, f"__{_function.__name__}__", _reading(_function))


class Computation(NamedTuple):
    kind: type
    function: Callable[..., Any]
    #: For each argument, the position of an earlier number; or -1 and the argument itself.
    arguments: list[tuple[int, Any]]
    is_ours: bool  # it comes from `changing`

    def step(self) -> Callable[[list[Any]], Any]:
        """What computes it from the earlier numbers of a call. An optimiser has many of these."""
        kind, function = self.kind, self.function
        match self.arguments:
            case given if all(i < 0 for i, _ in given):
                bound = functools.partial(function, *(x for _, x in given))
                return lambda numbers: kind(bound())
            case [(i, _), (-1, y)]:
                return lambda numbers: kind(function(numbers[i], y))
            case [(-1, x), (j, _)]:
                return lambda numbers: kind(function(x, numbers[j]))
            case [(i, _), (j, _)]:
                return lambda numbers: kind(function(numbers[i], numbers[j]))
        return lambda numbers: kind(function(*[x if i < 0 else numbers[i] for i, x in given]))


class Numbers:
    """Those of one trace: how each is computed, and its value in the call at hand."""

    def __init__(self) -> None:
        self.computations: list[Computation] = []
        self.values: list[Any] = []
        self.extents: dict[int, Any] = {}  # by position, those that are expressions of symbols
        self.are_plain = False  # the trace serves one call, so it is given the values themselves
        self.is_over = self.was_shown = False
        self.refusal = ""  # of an attempt to read one
        #: Surrounds each computation, given its function. What that reads is read on every call.
        self.apart: Callable[[Any], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
        #: What `changing` has changed: an array or an object's attributes, before and after.
        self.changes: list[tuple[Any, Any, Any]] = []
        self._made: list[weakref.ref[Number]] = []

    def position(self, number: Number) -> int:
        if number.trace is not self:
            raise CaptureError(f"{location()}: this number belongs to another thread's trace")
        return number._traced_value

    def add(self, kind: type, function: Callable[..., Any], arguments: Any, owner: Any) -> Any:
        arguments = [self._extent(x) if type(x) in (SymInt, SymFloat) else x for x in arguments]
        given = [
            (self.position(x), None)
            if type(x) is Number and not x.trace.is_over
            else (-1, value_of(x))
            for x in arguments
        ]
        holder = owner if owner is None or isinstance(owner, np.ndarray) else vars(owner)
        before = holder if holder is None else holder.copy()
        with tracing(None), self.apart(function):
            value = kind(function(*map(value_of, arguments)))
        if holder is not None:
            self.changes.append((holder, before, holder.copy()))
        if self.are_plain:
            return value
        self.computations.append(Computation(kind, function, given, holder is not None))
        self.values.append(value)
        number = Number(self, len(self.values) - 1, value)
        self._made.append(weakref.ref(number))
        return number

    def _extent(self, x: Any) -> Any:
        """A number for one that follows the symbols of the trace."""
        number = self.add(x.__class__, operator.pos, [x.example], None)
        if type(number) is Number:
            self.extents[number._traced_value] = x
        return number

    def undo(self) -> None:
        """For a trace that will not run. What another thread has changed since then stays."""
        while self.changes:
            holder, before, after = self.changes.pop()
            if not isinstance(holder, dict):
                holder[...] = before
                continue
            for name in before.keys() & holder.keys():
                if holder[name] is after[name]:
                    holder[name] = before[name]

    def end(self) -> bool:
        """Puts values in the place of the numbers that the function kept, and says if it kept any.

        One that a tuple holds cannot be replaced, and acts as its value from now on.
        """
        self.is_over, self.apart = True, contextlib.nullcontext
        kept = [x for reference in self._made if (x := reference()) is not None]
        for holder in gc.get_referrers(*kept) if kept else ():
            if type(holder) is types.CellType:
                holder.cell_contents = self._replaced(holder.cell_contents)
            elif type(holder) is list and holder is not kept:
                for position, x in enumerate(holder):
                    holder[position] = self._replaced(x)
            elif type(items := getattr(holder, "__dict__", holder)) is dict:
                items.update({k: x.value for k, x in items.items() if self._replaced(x) is not x})
        return bool(kept)

    def _replaced(self, x: Any) -> Any:
        return x.value if type(x) is Number and x.trace is self else x


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """For work that happens once and for real, even within a trace. A replay leaves it out.

    So whatever a plugin runs for it is no obstacle to replaying.
    """
    tracer = current_tracer()
    with tracing(None), tracer.numbers.apart(None) if tracer else contextlib.nullcontext():
        yield


def changing(owner: Any, kind: type[N], function: Callable[..., Any], /, *arguments: Any) -> N:
    """`per_call` for a function that changes an array, or attributes of `owner`, and no more.

    A failed trace changes them back.
    """
    tracer = current_tracer()
    result: N = (
        kind(function(*arguments))
        if tracer is None
        else tracer.numbers.add(kind, function, arguments, owner)
    )
    return result


def per_call(kind: type[N], function: Callable[..., Any], /, *arguments: Any) -> N:
    """`kind(function(*arguments))`, where `kind` is int or float.

    Inside `to_static` this is computed on every call, even if the rest is replayed. The result can
    be a scalar operand, take part in arithmetic, and be an argument here.
    """
    if kind not in (int, float):
        raise DTypeError(f"per_call gives an int or a float, not {kind!r}")
    tracer = current_tracer()
    result: N = (
        kind(function(*arguments))
        if tracer is None
        else tracer.numbers.add(kind, function, arguments, None)
    )
    return result
