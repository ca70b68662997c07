"""Questions about Python objects that are answered without running any of their own code."""

import contextlib
import types
from typing import Any

from framework_core.graph import allowlist

C_METHODS = (
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.ClassMethodDescriptorType,
)
#: The class of what a function with `contextlib.contextmanager` returns.
CONTEXT = type(contextlib.contextmanager(lambda: iter(()))())


def is_a(x: Any, kinds: Any) -> bool:
    """`isinstance`, which would ask the object for its `__class__`."""
    return issubclass(type(x), kinds)


def is_heap_type(kind: type) -> bool:
    """Whether the class was made at run time, as all that are written in Python are."""
    return bool(kind.__flags__ & 1 << 9)


def is_special(name: Any) -> bool:
    return type(name) is str and name.startswith("__") and name.endswith("__")


def defines(kind: type, *names: str) -> bool:
    return any(name in vars(k) for k in kind.__mro__ for name in names)


def has_attribute_hooks(kind: type) -> bool:
    hooks = ("__getattr__", "__setattr__", "__delattr__")
    return any(is_a(vars(k).get(name), types.FunctionType) for k in kind.__mro__ for name in hooks)


def members_of(x: Any) -> dict[str, Any] | None:
    try:
        members = object.__getattribute__(x, "__dict__")
    except AttributeError:
        return None
    return members if is_a(members, dict) else None


def slot_value(x: Any, descriptor: Any, absent: Any) -> Any:
    try:
        return descriptor.__get__(x)
    except AttributeError:
        return absent


def has_hidden_state(kind: type) -> bool:
    """Whether its instances are more than their attributes and items."""
    for k in kind.__mro__:
        if allowlist.is_inert(k):
            continue
        own = vars(k)
        if not is_heap_type(k) or "__getattribute__" in own:
            return True
        if "__class__" in own or is_a(own.get("__dict__"), property):
            return True
        if is_a(own.get("__new__"), types.BuiltinFunctionType):
            return True
        if any(is_a(x, C_METHODS) and x.__objclass__ is k for x in own.values()):
            return True
    return defines(kind, "__array_interface__", "__array_struct__")


def is_method_in_c(kind: type, name: str) -> bool:
    found = next((vars(k)[name] for k in kind.__mro__ if name in vars(k)), None)
    return callable(found) and has_hidden_state(kind)
