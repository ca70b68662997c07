"""Graphs: capture a function once, optimise it, and replay it from C."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, overload

from device_sdk.host import DTypeError
from device_sdk.host.interception import located
from framework_core.core.per_call import per_call
from framework_core.core.tensor import Tensor

if TYPE_CHECKING:
    from framework_core.graph.static import RetraceWarning, Static

__all__ = ["RetraceWarning", "Static", "freeze", "located", "per_call"]

P = ParamSpec("P")
R = TypeVar("R")
#: For each argument, by name or position: its axes that vary, perhaps with names.
DynamicAxes = Mapping[str | int, Sequence[int] | Mapping[int, str]]


def __getattr__(name: str) -> Any:
    """The classes load on first use, which keeps them out of `import framework_core`."""
    if name not in ("RetraceWarning", "Static"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.static"), name)


@overload
def to_static(
    function: Callable[P, R],
    /,
    *,
    cache_size: int = 32,
    optimize: bool = True,
    dynamic_axes: DynamicAxes | None = None,
) -> "Static[P, R]": ...
@overload
def to_static(
    *, cache_size: int = 32, optimize: bool = True, dynamic_axes: DynamicAxes | None = None
) -> Callable[[Callable[P, R]], "Static[P, R]"]: ...
def to_static(
    function: Any = None,
    /,
    *,
    cache_size: int = 32,
    optimize: bool = True,
    dynamic_axes: DynamicAxes | None = None,
) -> Any:
    """A function or a module that is traced once for each signature, and then replayed.

    At most `cache_size` traces are kept. Without `optimize`, only dead code is removed.
    `dynamic_axes`, such as `{"x": {1: "length"}}`, names axes whose extents share one trace.
    """
    from framework_core.graph.dynamic import marked
    from framework_core.graph.static import Static

    def wrap(function: Callable[P, R]) -> "Static[P, R]":
        dynamic = marked(function, dynamic_axes) if dynamic_axes and callable(function) else None
        return Static(function, cache_size=cache_size, optimize=optimize, dynamic=dynamic)

    return wrap if function is None else wrap(function)


def freeze(*weights: Any) -> None:
    """Makes tensors, or all those of modules, constant for good: for inference.

    Graphs can then fold them, and plugins pack them. Writing to one is an error.
    """
    tensors: list[Tensor] = []
    for x in weights:
        if not isinstance(x, Tensor) and not hasattr(x, "named_parameters"):
            raise DTypeError(f"freeze takes tensors and modules, not {type(x).__name__}")
        tensors += [x] if isinstance(x, Tensor) else getattr(x, "__wrapped__", x)._arrays().values()
    for x in tensors:
        x.requires_grad = False
        x._freeze()
