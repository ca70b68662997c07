"""The table of lowerings.

A lowering takes all of its op's arguments, by position and in the schema's order, with our tensors
and dtypes in place of PyTorch's. It writes to none of them, and it may return a view of one.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from framework_core.core.tensor import Tensor, op

Function = Callable[..., Any]
F = TypeVar("F", bound=Function)


class Declined(Exception):
    """The lowering does not cover this call. The text says why."""


class Lowering(NamedTuple):
    function: Function
    is_eager: bool = True  # else it serves graphs alone, and PyTorch needs no kernel for it
    is_pointwise: bool = False
    takes_complex: bool = False
    takes_cpu_indices: bool = False
    write: Function | None = None  # the in-place form, which changes its first argument


LOWERINGS: dict[str, Lowering] = {}
#: `out=` forms of factories. After the op's arguments they take a dtype, a layout and a device.
FILLS: dict[str, Function] = {}


def lowers(names: str, **traits: bool) -> Callable[[F], F]:
    def add(function: F) -> F:
        LOWERINGS.update(dict.fromkeys(names.split(), Lowering(function, **traits, write=None)))
        return function

    return add


def writer(names: str, **traits: bool) -> Callable[[F], F]:
    """For an op that changes a few elements, given in its in-place form.

    That form then touches no others, which another thread may be writing.
    """

    def add(write: F) -> F:
        def function(x: Tensor, *rest: Any) -> Tensor:
            result: Tensor = op.copy(x)
            write(result, *rest)
            return result

        LOWERINGS.update(dict.fromkeys(names.split(), Lowering(function, **traits, write=write)))
        return write

    return add


def lower_all(table: dict[str, Function], **traits: bool) -> None:
    for names, function in table.items():
        lowers(names, **traits)(function)
