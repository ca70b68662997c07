"""Takes nested tuples, lists, dicts and dataclasses apart, and puts them together again."""

import dataclasses
from collections.abc import Iterator
from typing import Any, TypeAlias

from device_sdk.host import InvalidArgumentError
from framework_core.core.tensor import Tensor

#: None for a leaf; else the container's class, its keys, and its items' outlines.
Outline: TypeAlias = tuple[type, Any, tuple[Any, ...]] | None
_MAX_DEPTH = 64
LEAVES = frozenset((Tensor, int, float, bool, str, type(None)))  # the common ones, found quickly


def flatten(tree: Any, leaves: list[Any], depth: int = 0) -> Outline:
    """Appends the leaves, and returns all else that there is to know."""
    kind, keys = type(tree), None
    if kind in LEAVES:
        leaves.append(tree)
        return None
    if kind is tuple or kind is list or (isinstance(tree, tuple) and hasattr(kind, "_make")):
        items = tree
    elif kind is dict or (isinstance(tree, dict) and kind.__name__ == "OrderedDict"):
        keys, items = tuple(tree), tree.values()
    elif hasattr(kind, "__dataclass_fields__") and not callable(tree):
        keys = tuple(getattr(tree, "__dict__", None) or (f.name for f in dataclasses.fields(tree)))
        items = [getattr(tree, key) for key in keys]
    else:
        leaves.append(tree)
        return None
    if depth == _MAX_DEPTH:
        raise InvalidArgumentError(f"containers are nested more than {_MAX_DEPTH} deep")
    return kind, keys, tuple([flatten(item, leaves, depth + 1) for item in items])


def containers(tree: Any) -> Iterator[Any]:
    """All that `flatten` takes apart."""
    if (outline := flatten(tree, [])) is not None:
        yield tree
        keys = outline[1]
        if keys is None or isinstance(tree, dict):
            items = tree if keys is None else tree.values()
        else:
            items = [getattr(tree, key) for key in keys]
        for item in items:
            yield from containers(item)


def rebuild(outline: Any, leaves: Iterator[Any]) -> Any:
    if outline is None:
        return next(leaves)
    kind, keys, inner = outline
    items = [rebuild(each, leaves) for each in inner]
    if keys is None:
        return getattr(kind, "_make", kind)(items)
    if issubclass(kind, dict):
        return kind(zip(keys, items, strict=True))
    made = object.__new__(kind)
    for key, item in zip(keys, items, strict=True):
        object.__setattr__(made, key, item)
    return made
