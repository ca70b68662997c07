"""`to_static`: the cache of a function's traces."""

import contextlib
import copy
import functools
import struct
import threading
import types
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Generic, ParamSpec, TypeVar

import numpy as np

from device_sdk.host import CaptureError, DTypeError, InvalidArgumentError, views
from device_sdk.host.interception import EVERY_OP, current_tracer, interception_flags
from framework_core.autograd import record
from framework_core.core.tensor import Tensor
from framework_core.graph import pytree
from framework_core.graph.allowlist import PLAIN
from framework_core.graph.cache import GraphCache
from framework_core.graph.capture import FIXED, Capture, Match, Request, traits
from framework_core.graph.dynamic import Binding, Dynamic, History
from framework_core.graph.proof import Proof

P = ParamSpec("P")
R = TypeVar("R")

#: Traces that are kept for one signature: for training and evaluation, with and without gradients.
_VARIANTS = 4
#: After this many calls in a row that had to trace, the user is told why.
_PATIENCE = 8
#: A proof costs more than a trace. After `_VARIANTS` in vain, only one trace in this many has one.
_PROOF_INTERVAL = 16
#: An array that is an argument is part of the signature.
_MAX_ARRAY_BYTES = 4096


class RetraceWarning(UserWarning):
    """A captured function is traced on every call, which is slower than not capturing it."""


class _Identity:
    """An argument that counts by which object it is. Its contents are guarded."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def _static(x: Any) -> Any:
    kind = type(x)
    if kind is float:
        return struct.pack("d", x)  # which tells 0.0 from -0.0, and makes NaN equal itself
    if (kind is np.ndarray or isinstance(x, np.generic)) and not x.dtype.hasobject:
        if x.nbytes > _MAX_ARRAY_BYTES:
            raise DTypeError(
                f"a NumPy array of {x.nbytes} bytes would be built into the graph; pass a tensor "
                f"(asarray), or at most {_MAX_ARRAY_BYTES} bytes"
            )
        return kind, x.dtype, x.shape, x.strides, x.tobytes()
    if kind is slice:
        return kind, _static(x.start), _static(x.stop), _static(x.step)
    if kind is complex or kind is range:
        return repr(x)
    if kind is types.MethodType:  # a new object each time that it is named
        return kind, _Identity(x.__func__), _Identity(x.__self__)
    return (kind, x) if kind in PLAIN else _Identity(x)


def _traits_of_any_shape(x: Tensor) -> Hashable:
    if x._is_sharded:  # whose extents are never symbols
        return traits(x)  # type: ignore[no-any-return]
    return x.dtype, x.ndim, x.device, x._offset > 0, x._constant


def _mode() -> Hashable:
    """Whether this thread records gradients, and how it autocasts."""
    flags = interception_flags()
    if not flags & EVERY_OP:
        return flags
    mode = record.thread.mode
    return flags, (mode.func, mode.args) if isinstance(mode, functools.partial) else mode


def _holds_fake(x: Any) -> bool:
    leaves: list[Any] = []
    with contextlib.suppress(InvalidArgumentError):
        pytree.flatten(x, leaves)
    return any(isinstance(leaf, Tensor) and leaf._is_fake for leaf in leaves)


@contextlib.contextmanager
def _restoring(instances: list[tuple[dict[str, Any], dict[str, Any]]]) -> Iterator[None]:
    """A refused call leaves these attributes as they were; any failed one, without fakes."""
    try:
        yield
    except BaseException as error:
        for members, before in instances:
            for name, x in list(members.items()):
                is_new = name not in before or before[name] is not x
                if is_new and (isinstance(error, CaptureError) or _holds_fake(x)):
                    del members[name]
                    members.update({name: before[name]} if name in before else {})
        raise


class _Entry:
    """What is known of one signature."""

    def __init__(self) -> None:
        self.captures: list[Capture] = []
        self.misses = 0  # calls in a row that were traced
        self.reason = ""  # for the latest of them
        self.keeps_numbers = False
        # From the latest proof.
        self.instances: list[dict[str, Any]] = []
        self.compares_tensors = False
        self.history = History()


class Static(Generic[P, R]):
    """What `to_static` returns. Attributes that it lacks are those of the function or module."""

    def __init__(
        self,
        function: Callable[P, R],
        *,
        cache_size: int = 32,
        optimize: bool = True,
        guarded: bool = True,
        dynamic: Dynamic | None = None,
    ) -> None:
        if not callable(function):
            raise DTypeError(
                f"to_static takes a function or a module, not {type(function).__name__}"
            )
        if views.as_int(cache_size, "cache_size") < 1:
            raise InvalidArgumentError(f"cache_size must be at least 1, not {cache_size}")
        functools.update_wrapper(self, function, updated=())
        self._function, self._dynamic = function, dynamic
        self._cache_size, self._optimize, self._guarded = cache_size, optimize, guarded
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()
        # A trace has a forward and a backward graph. Without guards, no two traces are alike.
        self._graphs = GraphCache(2 * cache_size if guarded else 0, optimize)
        self._lock = threading.RLock()
        self._latest: _Entry | None = None  # known to be the last of them
        self._misses = 0
        #: How often the function has been traced.
        self.trace_count = 0
        #: Why the latest trace was needed.
        self.trace_reason = ""

    @property
    def compile_count(self) -> int:
        """How many graphs have been made from the traces, backward graphs included."""
        return self._graphs.compile_count

    @property
    def _captured(self) -> Any:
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
        own = name.startswith("_") or name in ("trace_count", "trace_reason")
        if own:
            object.__setattr__(self, name, value)
        else:
            setattr(self._function, name, value)

    def __deepcopy__(self, memo: Any) -> "Static[P, R]":
        function = copy.deepcopy(self._function, memo)
        size, optimize, guarded = self._cache_size, self._optimize, self._guarded
        return Static(
            function, cache_size=size, optimize=optimize, guarded=guarded, dynamic=self._dynamic
        )

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        is_method = instance is not None and isinstance(self._function, types.FunctionType)
        return types.MethodType(self, instance) if is_method else self

    def __repr__(self) -> str:
        return f"to_static({self._function!r})"

    def __call__(self, /, *arguments: P.args, **keywords: P.kwargs) -> R:
        if current_tracer() is not None:
            return self._function(*arguments, **keywords)
        key, tensors, ints = self._signature(arguments, keywords)
        result: R
        with self._lock:
            capture, match = self._find(key, tensors, ints)
            if capture is None:  # other threads must not meet fakes that the function has kept
                capture, match = self._trace(key, arguments, keywords, tensors, ints)
                result = capture.run_first(tensors, match)
                self._warn()
                return result
        if capture.is_entangled(tensors):
            return self._function(*arguments, **keywords)
        result = capture.run(tensors, match)
        return result

    def graph(self, /, *arguments: P.args, **keywords: P.kwargs) -> object:
        """The optimised graph for these arguments, which it does not run. Print it."""
        key, tensors, ints = self._signature(arguments, keywords)
        with self._lock:
            if (capture := self._find(key, tensors, ints)[0]) is None:
                capture, match = self._trace(key, arguments, keywords, tensors, ints)
                if capture.once:  # the trace may have changed Python state, which needs its values
                    capture.run_first(tensors, match)
                else:
                    capture.abandon()
        if capture.compiled is None:
            raise InvalidArgumentError("the function does nothing on a device")
        return capture.compiled.graph

    def _signature(self, arguments: Any, keywords: Any) -> tuple[Hashable, list[Tensor], list[int]]:
        """With dynamic axes it has no layouts or varying ints: each trace checks those."""
        leaves: list[Any] = []
        outlines: Any = None
        if keywords or not pytree.LEAVES.issuperset(map(type, arguments)):
            outlines = pytree.flatten(arguments, leaves), pytree.flatten(keywords, leaves)
        else:
            leaves = arguments
        positions: dict[int, int] = {}
        tensors: list[Tensor] = []
        ints: list[int] = []
        signature: list[Any] = [outlines, _mode()]
        described = _traits_of_any_shape if self._dynamic else traits
        for x in leaves:
            if not isinstance(x, Tensor):
                is_varying = type(x) is int and self._dynamic and self._dynamic.automatic
                ints += [x] if is_varying else []
                signature.append(int if is_varying else _static(x))
            elif (position := positions.setdefault(id(x), len(tensors))) < len(tensors):
                signature.append(position)
            else:
                tensors.append(x)
                signature.append((described(x), x._tracker is not None and 1 + x.is_leaf))
        return tuple(signature), tensors, ints

    def _find(
        self, key: Hashable, tensors: list[Tensor], ints: list[int]
    ) -> tuple[Capture | None, Match]:
        entry = self._entries.get(key)
        if entry is None:
            return None, FIXED
        for capture in entry.captures:
            match = capture.match((*tensors, *ints)) if self._dynamic else FIXED
            if match and not capture.obstacle(tensors):
                if entry is not self._latest:
                    self._entries.move_to_end(key)
                    self._latest = entry
                if self._misses or entry.misses:  # setting an attribute is slow here
                    self._misses = entry.misses = 0
                return capture, match
        return None, FIXED

    def _proof(self, entry: _Entry, arguments: Any) -> Proof | str:
        if not self._guarded:
            return ""
        is_in_vain = entry.misses >= _VARIANTS and entry.misses % _PROOF_INTERVAL
        if is_in_vain and not entry.compares_tensors:
            return self.trace_reason
        leaves: list[Any] = []
        pytree.flatten(arguments, leaves)
        others = [
            np.ndarray if type(x) is np.ndarray and not x.dtype.hasobject else x
            for x in leaves
            if not isinstance(x, Tensor)
        ]
        for x in pytree.containers(arguments):
            others += [type(x), *(x if isinstance(x, dict) else ())]
        return Proof([self._function, *others])

    def _reason(self, entry: _Entry, tensors: list[Tensor]) -> str:
        if entry.reason or not entry.captures:
            is_first = not self.trace_count
            return entry.reason or (
                "it is the first call" if is_first else "the signature of its arguments is new"
            )
        unknown = "a shape that it relies on" if self._dynamic else "its state"
        return f"{entry.captures[0].obstacle(tensors) or unknown} has changed"

    def _bound(self, request: Request, ints: list[int], history: History | None) -> Request:
        """With symbols for what varies; or without a history, for nothing."""
        assert self._dynamic is not None
        given, leaves = (request.arguments, request.keywords), list[Any]()
        outline = pytree.flatten(given, leaves)
        marks = self._dynamic.marks(*given) if history else [{}] * len(leaves)
        of_tensors = {id(x): names for x, names in zip(leaves, marks, strict=True) if names}
        of_tensors |= {id(x): {} for x in request.tensors if x._is_sharded}
        places = [i for i, x in enumerate(leaves) if type(x) is int] if ints else []
        names = [*(of_tensors.get(id(x), {}) for x in request.tensors), *(marks[i] for i in places)]
        automatic = self._dynamic.automatic
        binding = Binding(
            [*request.tensors, *ints], names, history or History(), automatic=automatic
        )
        for position, n in zip(places, binding.described[len(request.tensors) :], strict=True):
            leaves[position] = n
        arguments, keywords = pytree.rebuild(outline, iter(leaves)) if places else given
        return request._replace(arguments=arguments, keywords=keywords, binding=binding)

    def _capture(self, request: Request, ints: list[int], entry: _Entry) -> Capture:
        if not self._dynamic:
            return Capture(request, self._graphs)
        bound = self._bound(request, ints, entry.history)
        if self._guarded or not (bound.binding and bound.binding.symbols.symbols):
            return Capture(bound, self._graphs)
        # This function is known to have no effects. If it fails, its error should show numbers.
        with contextlib.suppress(Exception):
            return Capture(bound, self._graphs)
        return Capture(self._bound(request, ints, None), self._graphs)

    def _trace(
        self, key: Hashable, arguments: Any, keywords: Any, tensors: list[Tensor], ints: list[int]
    ) -> tuple[Capture, Match]:
        entry = self._entries.get(key) or _Entry()
        self.trace_reason = self._reason(entry, tensors)
        proof = self._proof(entry, (arguments, keywords))
        is_plain = entry.keeps_numbers and isinstance(proof, str)
        request = Request(self._function, arguments, keywords, tensors, proof, is_plain)
        self.trace_count += 1
        if isinstance(proof, Proof):
            instances = proof.reach.instances  # which grows as the function runs
        else:
            instances = [(members, members.copy()) for members in entry.instances]
        with _restoring(instances):
            capture = self._capture(request, ints, entry)
        entry.instances = [members for members, _ in instances]
        entry.compares_tensors |= isinstance(proof, Proof) and proof.reach.compares_tensors
        self.trace_reason = capture.once or self.trace_reason
        entry.reason, entry.misses = capture.once, entry.misses + 1
        entry.keeps_numbers |= capture.keeps_numbers
        if not capture.once:
            if self._dynamic:  # an earlier trace may be a special case of this one, and faster
                entry.captures = [*entry.captures, capture][-self._cache_size :]
            else:
                entry.captures = [capture, *entry.captures[: min(_VARIANTS, self._cache_size) - 1]]
        self._misses, self._latest, self._entries[key] = self._misses + 1, entry, entry
        self._entries.move_to_end(key)
        while sum(len(x.captures) or 1 for x in self._entries.values()) > self._cache_size:
            self._entries.popitem(last=False)
        return capture, capture.match((*tensors, *ints)) if self._dynamic else FIXED

    def _warn(self) -> None:
        if self._misses == _PATIENCE and self._guarded:
            name = getattr(self._function, "__name__", type(self._function).__name__)
            message = f"{name} is traced on every call: {self.trace_reason}"
            warnings.warn(message, RetraceWarning, stacklevel=3)
