"""Python numbers that a captured function computes anew on every call, such as a learning rate."""

import operator
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar, final

from device_sdk import CaptureError, DTypeError
from device_sdk._native import current_tracer
from device_sdk.runtime.origins import location

N = TypeVar("N", int, float)


@final
class Number:
    """Stands for such a number in a trace. It has arithmetic, and ops take it as a scalar."""

    __slots__ = ("_traced_value", "kind", "trace")
    __array_ufunc__ = None

    def __init__(self, trace: object, position: int, kind: type) -> None:
        self.trace, self._traced_value, self.kind = trace, position, kind

    def __repr__(self) -> str:
        return f"<traced {self.kind.__name__}>"

    def _refuse(self, *others: object) -> NoReturn:
        raise CaptureError(
            f"{location()}: this number changes from call to call, so it can be a scalar operand, "
            "but not a condition, an index or a shape. Use a tensor for those; and for a function "
            "of it, such as math.sqrt, per_call(float, function, number)."
        )

    __bool__ = __float__ = __int__ = __index__ = __complex__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = _refuse
    __hash__ = None  # type: ignore[assignment]

    def __neg__(self) -> Any:
        return per_call(self.kind, operator.neg, self)


def _arithmetic(function: Callable[[Any, Any], Any], reflected: bool) -> Callable[..., Any]:
    def method(self: Number, other: Any) -> Any:
        if not isinstance(other, Number | int | float):
            return NotImplemented
        operands = (other, self) if reflected else (self, other)
        kinds = [x.kind if isinstance(x, Number) else type(x) for x in operands]
        whole = all(issubclass(kind, int) for kind in kinds)
        if function is operator.truediv or (
            function is operator.pow and (reflected or isinstance(other, Number) or other < 0)
        ):
            whole = False
        return per_call(int if whole else float, function, *operands)

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(Number, f"__{_name}__", _arithmetic(getattr(operator, _name), False))
    setattr(Number, f"__r{_name}__", _arithmetic(getattr(operator, _name), True))


def per_call(kind: type[N], function: Callable[..., Any], /, *arguments: Any) -> N:
    """`kind(function(*arguments))`, where `kind` is int or float.

    Inside `to_static` this is not computed while tracing, but before each run, in order. The
    result can then be a scalar operand, take part in arithmetic, and be an argument here.
    """
    if kind not in (int, float):
        raise DTypeError(f"per_call gives an int or a float, not {kind!r}")
    tracer = current_tracer()
    result: N = (
        kind(function(*arguments)) if tracer is None else tracer.number(kind, function, arguments)
    )
    return result
