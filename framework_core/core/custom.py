"""A plugin's own ops, called by name."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

from device_sdk.host import DTypeError, InvalidArgumentError
from device_sdk.host.backends import Backend
from device_sdk.host.ops import bind
from framework_core.core.tensor import Tensor, ops

_Function = TypeVar("_Function", bound=Callable[..., Any])
_NAME = re.compile(r"[a-z][a-z0-9_]*\.[a-z][a-z0-9_]*")


class CustomOp:
    """From `custom_op`. Call it with tensors, and with attributes by keyword.

    The result is a tensor, or a tuple if the op has several outputs. As for any op, `out` names
    tensors to write to, and `device` places an op that has no operand.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self._native = bind(name, Tensor)
        self._gradient: Callable[..., Any] | None = None

    def __repr__(self) -> str:
        return f"custom_op({self.name!r})"

    def __call__(self, /, *operands: Tensor | None, **attributes: Any) -> Any:
        return self._native(*operands, **attributes)

    def define_gradient(self, function: _Function) -> _Function:
        """Sets the op's gradient for this process, in place of its decomposition's. A decorator.

        `function(grad, out, *operands, **attributes)` returns a gradient for each operand, or None
        for one that has none. With several outputs, `grad` and `out` are tuples.
        """
        if not callable(function):
            raise DTypeError(f"the gradient of {self.name} must be a function, not {function!r}")
        self._gradient = function
        return function


_known: dict[str, CustomOp] = {}


def _check_exists(name: str) -> None:
    """Only a plugin that is in use is asked: to start one here would come before its options."""
    owners = [plugin for plugin in Backend.started() if plugin.name == name.partition(".")[0]]
    if owners and not any(name in plugin.custom_ops() for plugin in owners):
        owners[-1].op(name)


def custom_op(name: str) -> CustomOp:
    """The op "PLUGIN.NAME". It is looked up in the plugin of the device on which it is called.

    If that plugin is already in use and lacks the op, this raises `UnsupportedError` at once.
    """
    if not isinstance(name, str) or not _NAME.fullmatch(name) or name.startswith("dsdk."):
        raise InvalidArgumentError(f"a custom op's name is PLUGIN.NAME, not {name!r}")
    _check_exists(name)
    if name not in _known:
        op = CustomOp(name)
        vars(ops).setdefault(name, op._native)  # where interceptors look an op up
        _known.setdefault(name, op)
    return _known[name]
