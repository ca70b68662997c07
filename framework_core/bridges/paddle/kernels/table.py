"""The table of lowerings, one for each Paddle kernel, and what they share.

A lowering is a function of the Paddle kernel's inputs and then its attributes, whose types the shim
reads from Paddle's registry. It returns a tensor for each output (None leaves one alone, and a list
serves a list). Or it returns a string that says why Paddle's CPU kernel must take this call.

It may also ask, by keyword-only parameters, for:

- `device`, and `dtype`: the one for which Paddle chose the kernel;
- `outs`: for each output False if it is not wanted, else the Layout that Paddle expects, if any;
- `in_place`: whether the first output is the first input;
- `key`: the next 64 bits of Paddle's random generator;
- `target`: the view that `strided_copy` writes to.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from device_sdk.host import DType, Layout, dtypes
from framework_core.autograd import rules
from framework_core.core.formula import widened
from framework_core.core.tensor import Tensor
from framework_core.core.tensor import ops as o

Function = Callable[..., Any]
F = TypeVar("F", bound=Function)
Outs = Sequence[Any]
Ints = tuple[int, ...]


class Lowering(NamedTuple):
    function: Function
    dtypes: frozenset[str]  # for the others, Paddle's CPU kernel runs
    arity: int | None  # None if it takes any number
    keywords: tuple[str, ...]
    takes_views: bool  # else Paddle makes each input dense first. Such a lowering cannot decline.
    is_wide: bool  # it gets half types as float32, so that its results are rounded only once

    def for_halves(self) -> "Lowering":
        if not self.is_wide:
            return self
        function, takes_dtype = self.function, "dtype" in self.keywords

        def wide(*arguments: Any, dtype: DType, **keywords: Any) -> Any:
            keywords |= {"dtype": dtype} if takes_dtype else {}
            return _narrowed(function(*map(_widened, arguments), **keywords), dtype)

        return self._replace(function=wide, keywords=tuple({*self.keywords, "dtype"}))


def _widened(x: Any) -> Any:
    if isinstance(x, tuple):
        return tuple(map(_widened, x))
    if isinstance(x, Tensor) and x._is_fake and x.dtype in dtypes.HALVES:
        return Tensor._fake(x.device, Layout(dtypes.float32, x.shape))
    return widened(x)


def _narrowed(x: Any, dtype: DType) -> Any:
    if isinstance(x, tuple | list):
        return [_narrowed(each, dtype) for each in x]
    return cast(x, dtype) if isinstance(x, Tensor) and x.dtype == dtypes.float32 else x


LOWERINGS: dict[str, Lowering] = {}


def lower_all(
    served: Sequence[DType],
    lowerings: Mapping[str, Function],
    takes_views: bool = False,
    wide: bool = False,
) -> None:
    """A key may hold several names."""
    for names, function in lowerings.items():
        arity, keywords = None, []
        if inspect.isfunction(function):
            spec = inspect.getfullargspec(function)
            arity, keywords = None if spec.varargs else len(spec.args), spec.kwonlyargs
        for name in names.split():
            LOWERINGS[name] = Lowering(
                function,
                frozenset(x.name for x in served),
                arity,
                tuple(keywords),
                takes_views,
                wide,
            )


def lowers(names: str, served: Sequence[DType] = dtypes.FLOATS, **traits: bool) -> Callable[[F], F]:
    def decorate(function: F) -> F:
        lower_all(served, {names: function}, **traits)
        return function

    return decorate


def backward(
    name: str, g: Tensor, operands: Sequence[Any], outs: Outs = (None,), out: Tensor | None = None,
    **keywords: Any,
) -> list[Tensor | None]:  # fmt: skip
    """By the catalogue op's gradient rule, the gradient of each operand that `outs` wants."""
    wanted = [i for i, x in enumerate(outs) if x is not False and operands[i] is not None]
    found = dict(
        zip(wanted, rules.gradients(name, g, operands, keywords, out, wanted), strict=True)
    )
    return [found.get(i) for i in range(len(outs))]


def number(value: Any, dtype: DType) -> Any:
    """A Python number, converted as C++ would convert it to the dtype."""
    if dtype in dtypes.INEXACT:
        return value
    with np.errstate(invalid="ignore"):
        return np.array(value).astype(dtype).item()


def cast(x: Tensor, dtype: DType | None) -> Any:
    return x if dtype is None or x.dtype == dtype else o.cast(x, dtype=dtype)


def filled(like: Tensor, value: Any = 0, shape: Ints | None = None) -> Any:
    shape = like.shape if shape is None else shape
    return o.copy(number(value, like.dtype), shape=shape, dtype=like.dtype, device=like.device)


def along(axis: int, rank: int, key: Any) -> tuple[Any, ...]:
    """An index that applies `key` to one axis."""
    return (*[slice(None)] * (axis % rank), key)


def at_least_1d(x: Tensor) -> Tensor:
    """Paddle lets axis 0 or -1 name the one element of a 0-d tensor."""
    return x if x.ndim else x[None]


def unwrapped(indices: Tensor, extent: int) -> Any:
    """Indices of which the negative ones are out of range. An op would count them from the end."""
    if indices.dtype not in (dtypes.int32, dtypes.int64):
        indices = cast(indices, dtypes.int64)
    return o.where(indices < 0, indices - extent, indices)
