"""The table of lowerings, one for each Paddle kernel.

A lowering is a function of the Paddle kernel's inputs and then its attributes, whose types the shim
reads from Paddle's registry. It returns a tensor for each output (None leaves one alone, and a list
serves a list). Or it returns a string that says why Paddle's CPU kernel must take this call.

It may also ask, by keyword-only parameters, for:

- `device`, and `dtype`: the one for which Paddle chose the kernel;
- `outs`: for each output False if it is not wanted, else the Layout that Paddle expects, if any;
- `in_place`: whether the first output is the first input;
- `key`: the next 64 bits of Paddle's random generator, which only an op may read;
- `target`: the view that `strided_copy` writes to;
- `group`: the ranks that a collective is for. Such a call runs by itself.

In a program, a lowering is traced, and its inputs may have any strides. A call in which it reads
values or writes to an input runs by itself.

A kernel with many arguments names the last ones in `grouped`, and gets them as one `Group`.
"""

import inspect
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

from device_sdk.host import DType, Layout, dtypes
from device_sdk.host.interception import current_tracer
from framework_core.core.formula import widened
from framework_core.core.tensor import Tensor
from framework_core.lowering.basics import cast

Function = Callable[..., Any]
F = TypeVar("F", bound=Function)
Outs = Sequence[Any]
Table = dict[str, Function]
Group = SimpleNamespace


class Lowering(NamedTuple):
    function: Function
    dtypes: frozenset[str]  # for the others, Paddle's CPU kernel runs
    arity: int | None  # None if it takes any number
    keywords: tuple[str, ...]
    takes_views: bool = False  # else Paddle makes each input dense first. It cannot then decline.
    wide: bool = False  # it gets half types as float32, so that its results are rounded only once

    def for_halves(self) -> "Lowering":
        if not self.wide:
            return self
        function, takes_dtype = self.function, "dtype" in self.keywords

        def wide(*arguments: Any, dtype: DType, **keywords: Any) -> Any:
            keywords |= {"dtype": dtype} if takes_dtype else {}
            return _narrowed(function(*map(_widened, arguments), **keywords), dtype)

        return self._replace(function=wide, keywords=tuple({*self.keywords, "dtype"}))


def _is_absent(x: Tensor) -> bool:
    """Whether Paddle has given only its shape. What a tracer knows of is fake too."""
    tracer = current_tracer()
    return x._is_fake and not (tracer and x._block in tracer.buffers)


def _widened(x: Any) -> Any:
    if isinstance(x, tuple):
        return tuple(map(_widened, x))
    if isinstance(x, Tensor) and x.dtype in dtypes.HALVES and _is_absent(x):
        return Tensor._fake(x.device, Layout(dtypes.float32, x.shape))
    return widened(x)


def _narrowed(x: Any, dtype: DType) -> Any:
    if isinstance(x, tuple | list):
        return [_narrowed(each, dtype) for each in x]
    return cast(x, dtype) if isinstance(x, Tensor) and x.dtype == dtypes.float32 else x


LOWERINGS: dict[str, Lowering] = {}


def _grouping(function: Function, names: list[str]) -> Function:
    def call(*arguments: Any, **keywords: Any) -> Any:
        group = Group(**dict(zip(names, arguments[-len(names) :], strict=True)))
        return function(*arguments[: -len(names)], group, **keywords)

    return call


def lowers(
    names: str, served: Sequence[DType] = dtypes.FLOATS, grouped: str = "", **traits: bool
) -> Callable[[F], F]:
    """`names` are those of one or more kernels, and `traits` are fields of `Lowering`."""

    def add(function: F) -> F:
        arity, keywords, fields = None, [], grouped.split()
        if inspect.isfunction(function):
            spec = inspect.getfullargspec(function)
            arity = None if spec.varargs else len(spec.args) + max(len(fields) - 1, 0)
            keywords = spec.kwonlyargs
        call = _grouping(function, fields) if fields else function
        types = frozenset(x.name for x in served)
        for name in names.split():
            LOWERINGS[name] = Lowering(call, types, arity, tuple(keywords), **traits)
        return function

    return add


def lower_all(table: Table, served: Sequence[DType], **traits: bool) -> None:
    for names, function in table.items():
        lowers(names, served, "", **traits)(function)
