"""`to_static`: the cache of a function's traces."""

import copy
import functools
import threading
import types
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Generic, ParamSpec, TypeVar

import numpy as np

from device_sdk import CaptureError, DTypeError, InvalidArgumentError
from device_sdk import layout as views
from device_sdk._native import current_tracer, swap_interception
from device_sdk.handles import Handle, make
from framework_core.autograd import record
from framework_core.autograd.variable import EVERY_OP
from framework_core.graph import trees
from framework_core.graph.capture import Capture, traits
from framework_core.graph.watching import MAX_ARRAY_BYTES, Watch
from framework_core.tensor import Tensor

P = ParamSpec("P")
R = TypeVar("R")

#: Traces that are kept for one signature: for training and evaluation, with and without gradients.
_VARIANTS = 4
#: After this many calls in a row that had to trace, the user is told why.
_PATIENCE = 8


class RetraceWarning(UserWarning):
    """A captured function is traced on every call, which is slower than not capturing it."""


class _Identity:
    """An argument that counts by which object it is. Its contents are watched."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def _static(x: Any) -> Any:
    if isinstance(x, np.ndarray | np.generic):
        if x.nbytes > MAX_ARRAY_BYTES:
            raise DTypeError(
                f"a NumPy array of {x.nbytes} bytes would be built into the graph; pass a tensor "
                f"(asarray), or at most {MAX_ARRAY_BYTES} bytes"
            )
        return type(x), x.dtype, x.shape, x.tobytes()
    if isinstance(x, float | complex | slice):
        return repr(x)  # which tells 0.0 from -0.0, and makes NaN equal itself
    return (type(x), x) if isinstance(x, Hashable) else _Identity(x)


def _mode() -> Hashable:
    """Whether this thread records gradients, and how it autocasts."""
    flags = swap_interception(0, 0)
    if not flags & EVERY_OP:
        return flags
    mode = record.thread.mode
    return flags, (mode.func, mode.args) if isinstance(mode, functools.partial) else mode


class Static(Generic[P, R], metaclass=Handle):
    """What `to_static` returns. Attributes that it lacks are those of the function or module."""

    _MADE_BY = "to_static"

    def __init__(
        self,
        function: Callable[P, R],
        *,
        cache_size: int = 32,
        optimize: bool = True,
        watch: bool = True,
    ) -> None:
        if not callable(function):
            raise DTypeError(
                f"to_static takes a function or a module, not {type(function).__name__}"
            )
        if views.as_int(cache_size, "cache_size") < 1:
            raise InvalidArgumentError(f"cache_size must be at least 1, not {cache_size}")
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._cache_size, self._optimize, self._watch = cache_size, optimize, watch
        self._captures: OrderedDict[Hashable, list[Capture]] = OrderedDict()
        self._lock = threading.RLock()
        self._latest: list[Capture] | None = None  # known to be the last of them
        self._misses = 0
        #: How often the function has been traced.
        self.trace_count = 0

    @property
    def _watched(self) -> Any:
        return self._function

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        found = getattr(self._function, name)
        if not isinstance(found, types.MethodType):
            return found

        @functools.wraps(found)
        def method(*arguments: Any, **keywords: Any) -> Any:
            """So that `to_static(model).eval()` is still captured."""
            result = found(*arguments, **keywords)
            return self if result is self._function else result

        return method

    def __setattr__(self, name: str, value: Any) -> None:
        own = name.startswith("_") or name == "trace_count"
        if own:
            object.__setattr__(self, name, value)
        else:
            setattr(self._function, name, value)

    def __deepcopy__(self, memo: Any) -> "Static[P, R]":
        function = copy.deepcopy(self._function, memo)
        size, optimize, watch = self._cache_size, self._optimize, self._watch
        return make(Static, function, cache_size=size, optimize=optimize, watch=watch)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        is_method = instance is not None and isinstance(self._function, types.FunctionType)
        return types.MethodType(self, instance) if is_method else self

    def __repr__(self) -> str:
        return f"to_static({self._function!r})"

    def __call__(self, /, *arguments: P.args, **keywords: P.kwargs) -> R:
        if current_tracer() is None:
            capture, tensors = self._capture(arguments, keywords)
            if capture.once or not capture.is_entangled(tensors):
                result: R = capture.run(tensors)
                return result
        return self._function(*arguments, **keywords)

    def graph(self, /, *arguments: P.args, **keywords: P.kwargs) -> object:
        """The optimised graph for these arguments, which it does not run. Print it."""
        capture, tensors = self._capture(arguments, keywords)
        if capture.once:  # the trace has changed Python state, which now needs its values
            capture.run(tensors)
        if capture.compiled is None:
            raise InvalidArgumentError("the function does nothing on a device")
        return capture.compiled.graph

    def _capture(self, arguments: Any, keywords: Any) -> tuple[Capture, list[Tensor]]:
        leaves: list[Any] = []
        outlines = (
            trees.flatten(arguments, leaves),
            trees.flatten(keywords, leaves) if keywords else None,
        )
        positions: dict[int, int] = {}
        tensors: list[Tensor] = []
        signature: list[Any] = [outlines, _mode()]
        for x in leaves:
            if not isinstance(x, Tensor):
                signature.append(_static(x))
            elif x._is_sharded:
                raise CaptureError("to_static cannot capture sharded tensors; call the function")
            elif (position := positions.setdefault(id(x), len(tensors))) < len(tensors):
                signature.append(position)
            else:
                tensors.append(x)
                signature.append((traits(x), x._tracker is not None and 1 + x.is_leaf))
        key = tuple(signature)
        with self._lock:
            known = self._captures.get(key, [])
            for capture in known:
                if capture.serves(tensors):
                    if known is not self._latest:
                        self._captures.move_to_end(key)
                        self._latest = known
                    self._misses = 0
                    return capture, tensors
            others = [x for x in leaves if not isinstance(x, Tensor | np.ndarray)]
            watch = Watch([self._function, *others]) if self._watch else None
            self.trace_count += 1
            try:
                outline = trees.flatten((arguments, keywords), [])
                capture = Capture(self._function, outline, leaves, tensors, watch, self._optimize)
            except BaseException:
                if watch:
                    watch.restore()
                raise
            self._keep(key, capture, known)
        return capture, tensors

    def _keep(self, key: Hashable, capture: Capture, known: list[Capture]) -> None:
        self._misses, self._latest = self._misses + 1, None
        if self._misses == _PATIENCE and self._watch:
            changed = known and known[0].watch and known[0].watch.change()
            reason = capture.once or f"{changed or 'the signature of its arguments'} keeps changing"
            name = getattr(self._function, "__name__", type(self._function).__name__)
            warnings.warn(f"{name} is traced on every call: {reason}", RetraceWarning, stacklevel=4)
        if not capture.once:
            self._captures[key] = [capture, *known[: min(_VARIANTS, self._cache_size) - 1]]
            self._captures.move_to_end(key)
            while sum(map(len, self._captures.values())) > self._cache_size:
                self._captures.popitem(last=False)
