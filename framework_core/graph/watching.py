"""Notices when Python state that a traced function can reach has changed.

That is its closure, the globals that it names, and from there containers, small NumPy arrays, and
the attributes and methods of modules, optimisers and the user's own classes.
"""

import contextlib
import dis
import functools
import operator
import random
import sys
import types
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from device_sdk import CaptureError
from framework_core.io.state import Stateful
from framework_core.tensor import Tensor

#: Containers with more items are watched by their length alone, and larger arrays not at all.
MAX_ITEMS, MAX_ARRAY_BYTES = 4096, 4096
_MAX_PLACES = 200_000
_PLAIN = frozenset((bool, int, float, complex, str, bytes))
_ABSENT = object()
#: Library modules whose objects merely hold the user's values.
_HOLDERS = ("argparse", "collections", "types")


class _Place(NamedTuple):
    name: str
    read: Callable[[], Iterable[Any]]
    #: The function mentions it only once, so if the function changes it, it is only counting.
    is_tally: bool = False
    restore: Callable[[], None] | None = None


@functools.cache
def _is_library(module: str | None) -> bool:
    top = (module or "").partition(".")[0]
    file = getattr(sys.modules.get(top), "__file__", None) or ""
    installed = "site-packages" in file or "dist-packages" in file
    return top != "__main__" and (
        installed or top in (*sys.stdlib_module_names, "framework_core", "device_sdk")
    )


@functools.lru_cache(maxsize=1024)
def _loads(code: types.CodeType) -> Counter[str]:
    """How often a function, and those defined in it, read each global or enclosing variable."""
    reads = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_NAME")
    counts = Counter(str(i.argval) for i in dis.get_instructions(code) if i.opname in reads)
    return sum((_loads(c) for c in code.co_consts if isinstance(c, types.CodeType)), counts)


def _cell_contents(cell: types.CellType) -> tuple[Any, ...]:
    try:
        return (cell.cell_contents,)
    except ValueError:
        return ()


def _same(now: Sequence[Any], then: Sequence[Any]) -> bool:
    if len(now) != len(then):
        return False
    return all(map(operator.is_, now, then)) or all(
        a is b or (type(a) is type(b) in _PLAIN and a == b and (a or repr(a) == repr(b)))
        for a, b in zip(now, then, strict=True)
    )


class _Search:
    def __init__(self, roots: Iterable[Any]) -> None:
        self.places: list[_Place] = []
        self.tensors: list[Tensor] = []
        self.generators: list[Callable[[], Any]] = []  # each reads the state of one
        self.waiting = [(root, "", False) for root in roots]
        seen: dict[int, Any] = {}
        while self.waiting:
            x, name, is_tally = self.waiting.pop()
            if type(x) not in _PLAIN and id(x) not in seen:
                seen[id(x)] = x
                self.visit(x, name or getattr(x, "__name__", type(x).__name__), is_tally)
            if len(self.places) > _MAX_PLACES:
                raise CaptureError(f"the function reaches more than {_MAX_PLACES} Python objects")
        for attribute in ("_tracker", "_constant"):
            read = functools.partial(map, operator.attrgetter(attribute), self.tensors)
            self.places.append(_Place("whether a tensor requires gradients, or is frozen", read))

    def follow(self, items: Iterable[tuple[Any, Any]], name: str, is_tally: bool = False) -> None:
        self.waiting += [(x, f"{name}.{key}" if name else key, is_tally) for key, x in items]

    def visit(self, x: Any, name: str, is_tally: bool) -> None:
        if isinstance(x, Tensor):
            self.tensors.append(x)
        elif isinstance(x, np.ndarray):
            if x.nbytes <= MAX_ARRAY_BYTES:
                self.places.append(_Place(name, lambda: (x.tobytes(),), is_tally))
        elif isinstance(x, random.Random) and not isinstance(x, random.SystemRandom):
            self.generators.append(x.getstate)
        elif type(x).__module__.startswith("numpy.random"):
            self.generators.append(functools.partial(_numpy_state, x))
        elif isinstance(x, dict | list | tuple | set | frozenset | deque | bytearray):
            self.container(x, name, is_tally)
        elif isinstance(x, types.FunctionType):
            self.function(x)
        elif isinstance(x, types.MethodType):
            self.follow((("self", x.__self__), (name, x.__func__)), "")
        elif isinstance(x, functools.partial):
            self.follow((("func", x.func), ("args", x.args), ("keywords", x.keywords)), name)
        elif isinstance(x, property | staticmethod | classmethod):
            self.follow([(name, getattr(x, "fget", None) or getattr(x, "__func__", None))], "")
        elif isinstance(x, type):
            for kind in (k for k in x.__mro__ if not _is_library(k.__module__)):
                self.attributes(kind, kind.__name__)
        elif hasattr(type(x), "_watched"):
            self.follow([("", x._watched)], "")
        elif (
            isinstance(x, Stateful)
            or type(x).__module__ in _HOLDERS
            or not _is_library(type(x).__module__)
        ):
            self.follow([("", type(x))], "")
            self.attributes(x, name)

    def container(self, x: Any, name: str, is_tally: bool) -> None:
        if len(x) > MAX_ITEMS:
            self.places.append(_Place(name, lambda: (len(x),), is_tally))
            return
        if isinstance(x, dict):
            self.places.append(_Place(name, lambda: (*x, *x.values()), is_tally))
        elif not isinstance(x, tuple | frozenset):
            self.places.append(_Place(name, x.__iter__, is_tally))
        self.follow(x.items() if isinstance(x, dict) else enumerate(x), name)

    def attributes(self, x: Any, name: str) -> None:
        members = getattr(x, "__dict__", {})
        skipped = getattr(type(x), "_PER_CALL", ())  # what reaches a graph through `per_call`
        own = {
            k: v
            for k, v in members.items()
            if k not in skipped and not (k.startswith("__") and k != "__call__")
        }
        restore = None
        if isinstance(members, dict) and not skipped:
            read: Callable[[], Iterable[Any]] = members.values
            restore = functools.partial(_restore, members, dict(members))
        else:
            read = functools.partial(map, members.get, list(own))
        self.places.append(_Place(f"an attribute of {name}", read, restore=restore))
        self.follow(own.items(), name)
        kinds = () if isinstance(x, type) else type(x).__mro__
        slots = [
            k
            for kind in kinds
            for k, v in vars(kind).items()
            if type(v) is types.MemberDescriptorType and "__slots__" in vars(kind)
        ]
        if slots:
            values = functools.partial(
                map, functools.partial(getattr, x), slots, [_ABSENT] * len(slots)
            )
            self.places.append(_Place(f"an attribute of {name}", values))
            self.follow(zip(slots, values(), strict=True), name)

    def function(self, x: types.FunctionType) -> None:
        loads, cells = _loads(x.__code__), x.__closure__ or ()
        readers: dict[str, Callable[[], Iterable[Any]]] = {
            name: functools.partial(_cell_contents, cell)
            for name, cell in zip(x.__code__.co_freevars, cells, strict=True)
        }
        if not _is_library(x.__globals__.get("__name__")):
            self.attributes(x, x.__name__)
            for name in loads.keys() & x.__globals__.keys() - readers.keys():
                readers[name] = functools.partial(map, x.__globals__.get, (name,), (_ABSENT,))
        for name, read in readers.items():
            self.places.append(_Place(name, read, loads[name] < 2))
            self.follow([(name, value) for value in read()], "", loads[name] < 2)
        self.follow((("defaults", x.__defaults__), ("defaults", x.__kwdefaults__)), x.__name__)


def _numpy_state(x: Any) -> str:
    """Of a Generator, a RandomState or a bit generator."""
    source = getattr(x, "bit_generator", x)
    state = (
        source.get_state(legacy=False)
        if hasattr(source, "get_state")
        else getattr(source, "state", None)
    )
    with np.printoptions(threshold=sys.maxsize):
        return repr(state)


def _restore(members: dict[str, Any], before: dict[str, Any]) -> None:
    with contextlib.suppress(RuntimeError):
        for key in members.keys() - before.keys():
            del members[key]
    members.update(before)


class Watch:
    """A snapshot, taken before a trace."""

    def __init__(self, roots: Iterable[Any]) -> None:
        search = _Search(roots)
        self._keep([(place, tuple(place.read())) for place in search.places])
        readers = [random.getstate, *search.generators]
        if "numpy.random" in sys.modules:
            readers.append(
                functools.partial(_numpy_state, sys.modules["numpy.random"].get_bit_generator())
            )
        self._generators = [(read, read()) for read in readers]

    def has_drawn(self) -> bool:
        """Whether one of Python's or NumPy's random generators has moved on."""
        generators, self._generators = self._generators, []
        return any(read() != then for read, then in generators)

    def _keep(self, places: list[tuple[_Place, tuple[Any, ...]]]) -> None:
        self._places = places
        self._readers = [place.read for place, _ in places]
        self._snapshot = [x for _, items in places for x in items]

    def holds(self) -> bool:
        return _same([*chain.from_iterable(map(operator.call, self._readers))], self._snapshot)

    def _changed(self) -> list[_Place]:
        return [place for place, then in self._places if not _same(tuple(place.read()), then)]

    def change(self) -> str:
        """The name of something that has changed, or ""."""
        return next((place.name for place in self._changed()), "")

    def excuse_tallies(self) -> None:
        """Stops watching the counters and logs that the trace has written to."""
        tallies = {id(place) for place in self._changed() if place.is_tally}
        self._keep([pair for pair in self._places if id(pair[0]) not in tallies])

    def restore(self) -> None:
        """After a trace that failed, takes its phantoms out of objects' attributes."""
        for place in self._changed():
            if place.restore:
                place.restore()
