"""The places where Python keeps values, and a quick check that they still hold the same ones."""

import operator
import struct
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from device_sdk.host.interception import first_in_doubt

#: What a place holds when it is empty.
ABSENT = object()
_KNOWN = ABSENT, dict.get, getattr


class Live:
    """An iterable that calls a function each time."""

    __slots__ = ("_argument", "_read")

    def __init__(self, read: Callable[[Any], Iterable[Any]], argument: Any) -> None:
        self._read, self._argument = read, argument

    def __iter__(self) -> Iterator[Any]:
        return iter(self._read(self._argument))


class Slot(NamedTuple):
    """One value, which `read(holder, name, ABSENT)` gives."""

    read: Callable[[Any, Any, Any], Any]
    holder: Any
    name: Any
    value: Any
    label: str

    def holds(self) -> bool:
        return same(self.read(self.holder, self.name, ABSENT), self.value)


class Series(NamedTuple):
    """The values that iterating over `view` gives."""

    view: Iterable[Any]
    by_equality: bool  # `==` is exact for them: they are names, bytes or functions
    holder: Any
    values: tuple[Any, ...]
    label: str

    def holds(self) -> bool:
        now = tuple(self.view)
        return now == self.values if self.by_equality else _all_same(now, self.values)


#: By the holder's id and a name. A place keeps its holder alive, so that the id stays its own.
Places = dict[Hashable, Any]


def same(a: Any, b: Any) -> bool:
    """Whether no program could tell the two apart. So 1 is not True, and 0.0 is not -0.0."""
    kind = type(a)
    if a is b or kind is not type(b):
        return a is b
    if kind is float:
        return struct.pack("d", a) == struct.pack("d", b)
    if kind is tuple:
        return _all_same(a, b)
    return (kind is int or kind is str or kind is bytes) and a == b


def _all_same(now: Any, then: Any) -> bool:
    return len(now) == len(then) and (
        all(map(operator.is_, now, then)) or all(map(same, now, then))
    )


class Guards:
    def __init__(self, places: Iterable[Slot | Series]) -> None:
        self._places = tuple(places)

    def change(self) -> str:
        """The name of something that has changed, or "". C skips all that is plainly the same."""
        places, position = self._places, -1
        while (position := first_in_doubt(places, position + 1, _KNOWN)) < len(places):
            try:
                if places[position].holds():
                    continue
            except Exception:  # a variable was deleted, or another thread is changing a container
                pass
            label: str = places[position].label
            return label or "its state"
        return ""
