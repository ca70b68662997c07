"""Proves that calling a function again would give the same trace and have no other effect.

The function runs once under Python's trace hook, which tells a `Reach` of each new line. The proof
holds if that meets no obstacle, and each place that it noted has the same value after the call. The
function is then deterministic in those places and leaves them as it found them. So while they hold
the same values, replaying its graph is all that a call would do.
"""

import collections
import contextlib
import sys
import types
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import numpy as np

from device_sdk.host.symbolic import SymFloat, SymInt
from framework_core.core.per_call import Computation, Number, Numbers
from framework_core.core.tensor import Tensor
from framework_core.graph import allowlist
from framework_core.graph.bytecode import Use, listing
from framework_core.graph.guards import Guards, same
from framework_core.graph.introspection import is_a
from framework_core.graph.reach import Reach

_METHODS = (types.MethodType, types.BuiltinFunctionType, types.MethodWrapperType)


def _probe() -> None:
    """A hook that misses this call misses others too, as it does at a debugger's prompt."""


def _is_importing(frame: types.FrameType | None) -> bool:
    while frame and frame.f_code is not Proof.run.__code__:
        if frame.f_code.co_filename.startswith("<frozen importlib"):
            return True
        frame = frame.f_back
    return False


def _contents(cell: types.CellType) -> Any:
    with contextlib.suppress(ValueError):
        return cell.cell_contents


def may_have_effects(computation: Computation) -> bool:
    """Whether it runs the user's code, which may change what is guarded."""
    function = computation.function
    is_ours = computation.is_ours or allowlist.is_library(getattr(function, "__module__", None))
    is_plain = all(type(x) in allowlist.PLAIN for _, x in computation.arguments)
    return not (is_ours or function is getattr or (is_plain and allowlist.is_pure(function)))


class Proof:
    """Make it just before a call, `run` that, and then `conclude`.

    If a debugger or a coverage tool has the trace hook, it takes the profile hook. That reports
    only calls, so every line of a called function then counts as run.
    """

    def __init__(self, roots: list[Any]) -> None:
        self.reach = Reach(roots)
        #: By the id of each code object that has run: the uses on its lines that have not.
        self._ahead: dict[int, dict[int | None, list[Use]]] = {}
        #: Those of them that are not this library's or the standard one's, imports aside.
        self._foreign: list[types.CodeType] = []
        #: The variables of the functions that per_call has run, with what they held then.
        self._cells: list[tuple[types.CellType, Any]] = []
        self._has_lines = sys.gettrace() is None
        self._is_complete = self._is_paused = False

    def _on_call(self, frame: types.FrameType, event: str, argument: Any) -> Any:
        if event != "call" or self._is_paused:
            return None
        code = frame.f_code
        if (ahead := self._ahead.get(id(code))) is None:
            ahead = self._ahead[id(code)] = {}
            module = frame.f_globals.get("__name__")
            if is_foreign := allowlist.is_foreign(module) and not _is_importing(frame):
                self._foreign.append(code)
            self.reach.enter(code)
            if is_foreign or id(code) in self.reach.frames:
                ahead.update(listing(code).by_line)
            else:
                self.reach.dismiss(code)
        if ahead:
            for line in (None, frame.f_lineno) if self._has_lines else list(ahead):
                self.reach.advance(code, ahead.pop(line, []))
        return self._on_line if ahead else None

    def _on_line(self, frame: types.FrameType, event: str, argument: Any) -> Any:
        if uses := self._ahead[id(frame.f_code)].pop(frame.f_lineno, None):
            self.reach.advance(frame.f_code, uses)
        return frame.f_trace

    def run(self, function: Callable[..., Any], arguments: Any, keywords: Any) -> Any:
        hooks: Any = (sys.gettrace, sys.settrace), (sys.getprofile, sys.setprofile)
        read, write = hooks[not self._has_lines]
        if read() is not None:
            return function(*arguments, **keywords)
        write(hook := self._on_call)
        try:
            _probe()
            return function(*arguments, **keywords)
        finally:
            if read() is hook:  # else the function has started a debugger, which stays
                write(None)
                self._is_complete = id(_probe.__code__) in self._ahead

    @contextlib.contextmanager
    def apart(self, function: Any) -> Iterator[None]:
        """Surrounds a function that per_call runs, as it will on every call."""
        cells = function.__closure__ if type(function) is types.FunctionType else None
        self._cells += [(cell, _contents(cell)) for cell in cells or ()]
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def compared(self) -> Collection[int]:
        """The ids of the tensors in the function's state, if `is` may have been applied to them."""
        seen = self.reach.seen.items() if self.reach.compares_tensors else ()
        return {key for key, x in seen if is_a(x, Tensor)}

    def conclude(self, results: Iterable[Any], numbers: Numbers) -> Guards | str:
        """The guards under which the call may be replayed, or the reason why it may not."""
        if not self._is_complete:
            return "a debugger or a profiler has the hooks that show which of its code runs"
        if self.reach.obstacle:
            return self.reach.obstacle
        for code in self._foreign:
            if id(code) not in self.reach.frames:
                return f"it runs {code.co_qualname} by a way that cannot be followed"
        guards = Guards(self.reach.places.values())
        if changed := guards.change():
            return f"it changes {changed}"
        for x in results:
            if not self._can_be_given_again(x):
                return f"it returns a {type(x).__name__} that a replay could not give"
        return self._obstacle_among(numbers) or guards

    def _can_be_given_again(self, x: Any) -> bool:
        kind, is_old = type(x), id(x) in self.reach.seen
        if kind is np.ndarray:  # a replay copies it, and makes containers anew
            return not (is_old or x.base is not None or x.dtype.hasobject)
        if kind in (dict, list, collections.OrderedDict):
            return not is_old
        if hasattr(kind, "__dataclass_fields__") and not callable(x):
            return not is_old
        return (
            is_old
            or kind in allowlist.PLAIN
            or kind in (Number, SymInt, SymFloat)
            or is_a(x, Tensor | tuple)
        )

    def _obstacle_among(self, numbers: Numbers) -> str:
        if numbers.was_shown:
            return "it makes text of a number from per_call"
        places = self.reach.places
        for holder, before, after in numbers.changes:
            keys: list[Any] = [(id(holder), "", None)]
            if isinstance(holder, dict):
                keys = [(id(holder), k) for k, x in before.items() if not same(x, after.get(k))]
            for key in places.keys() & keys:
                return f"it changes {places[key].label}"
        given = [
            x
            for each in numbers.computations
            if not each.is_ours
            for x in (each.function, *(x for _, x in each.arguments))
        ]
        for cell, then in self._cells:
            if id(cell) not in self.reach.seen:
                if _contents(cell) is not then:
                    return "it changes a variable of a function that it gave to per_call"
                given.append(then)
        return "" if all(map(self._is_old, given)) else "it gives per_call an object that it made"

    def _is_old(self, x: Any) -> bool:
        """Whether a value that the call has used would be the same in another call."""
        if type(x) in allowlist.PLAIN or id(x) in self.reach.seen or allowlist.is_pure(x):
            return True
        if type(x) is tuple:
            return all(map(self._is_old, x))
        if type(x) is types.FunctionType:
            is_checked = {id(cell) for cell, _ in self._cells}.issuperset(
                map(id, x.__closure__ or ())
            )
            defaults = (*(x.__defaults__ or ()), *(x.__kwdefaults__ or {}).values())
            return is_checked and self._is_old(defaults)
        return is_a(x, _METHODS) and (
            is_a(x.__self__, types.ModuleType) or self._is_old(x.__self__)
        )
