"""Lets a package name each of its exports once, as `name as name`, which type checkers read too."""

from collections.abc import Iterable
from types import ModuleType
from typing import Any


def declare(namespace: dict[str, Any], add: Iterable[str] = (), omit: Iterable[str] = ()) -> None:
    """Sets `__all__` to the names that are neither private nor those of modules."""
    names = {name for name, x in namespace.items() if not isinstance(x, ModuleType)}
    public = {name for name in names if not name.startswith("_")}
    namespace["__all__"] = sorted(public.union(add).difference(omit))
