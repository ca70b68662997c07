"""Decides which integers of a call's arguments become symbols, and recognises later such calls."""

import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from device_sdk.host import DTypeError, InvalidArgumentError, Layout, views
from device_sdk.host.arguments import suggestion
from device_sdk.host.symbolic import VALUES, Deferred, Input, Recipe, Symbols, SymInt
from framework_core.core.tensor import Tensor
from framework_core.graph import pytree

#: The names of the axes that vary. An int counts as having the one axis 0.
Names: TypeAlias = Mapping[int, str]

_LAYOUT, _SHAPE, _STRIDES = map(operator.attrgetter, ("_layout", "shape", "_layout.strides"))


class Dynamic(NamedTuple):
    """`marks(arguments, keywords)` gives the names for each leaf of a call that is traced."""

    marks: Callable[[Any, Any], Sequence[Names]]
    #: Whether an extent that is not marked varies too, once it has changed; and so does an int.
    automatic: bool = False


def marked(
    function: Callable[..., Any], axes: Mapping[str | int, Sequence[int] | Names]
) -> Dynamic:
    """For the `dynamic_axes` of `to_static`."""
    if not isinstance(axes, Mapping):
        raise DTypeError(f"dynamic_axes must be a dict by argument, not {type(axes).__name__}")
    parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    known = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    for key, listed in axes.items():
        is_open = any(p.kind is p.VAR_KEYWORD for p in parameters)
        if isinstance(key, str) and key not in known and not is_open:
            hint = suggestion(key, known)
            raise InvalidArgumentError(f"dynamic_axes: there is no argument {key!r}. {hint}")
        if not isinstance(listed, Mapping | list | tuple):
            raise DTypeError(f"dynamic_axes[{key!r}] must be a list of axes, or a dict of names")

    def marks(arguments: Any, keywords: Any) -> list[Names]:
        found: list[Names] = []
        for key, argument in (*enumerate(arguments), *keywords.items()):
            if isinstance(key, int):
                other: Any = names[key] if key < len(names) else None
            else:
                other = names.index(key) if key in names else None
            listed, leaves = axes.get(key, axes.get(other, ())), list[Any]()
            named = listed if isinstance(listed, Mapping) else dict.fromkeys(listed, "")
            pytree.flatten(argument, leaves)
            found += [_on_axes(key, named, x) if isinstance(x, Tensor) else {} for x in leaves]
        return found

    return Dynamic(marks)


def _on_axes(argument: str | int, named: Names, x: Tensor) -> Names:
    try:
        return {views.normalize_axis(axis, x.ndim): str(name) for axis, name in named.items()}
    except (IndexError, DTypeError) as error:
        raise type(error)(f"dynamic_axes: in the argument {argument!r}, {error}") from None


class History:
    """The extents with which one signature has been traced."""

    def __init__(self) -> None:
        self.latest: dict[tuple[int, int], int] = {}  # by position and axis
        self.changed: set[tuple[int, int]] = set()


class Binding:
    """The symbols of one trace, and where each call has their values.

    `given` has the call's distinct tensors and the ints that may vary. An extent of 0 or 1 stays a
    number, which is how a batch of one or a single token gets a graph that suits it; but an axis
    that has grown from 0 to 1 will go on growing.
    """

    def __init__(
        self, given: Sequence[Any], marks: Sequence[Names], history: History, *, automatic: bool
    ) -> None:
        self.symbols = Symbols()
        self._sources: list[Any] = []
        self._named: dict[tuple[str, int], int] = {}
        self._found: list[Any] = []
        #: What takes the place of each tensor's layout, and of each int.
        self.described: list[Any] = []
        for position, (x, names) in enumerate(zip(given, marks, strict=True)):
            is_tensor, argument = isinstance(x, Tensor), Input(position)
            extents = []
            for axis, n in enumerate(x.shape if is_tensor else (x,)):
                place, source = (position, axis), _item(_SHAPE, argument, axis)
                before = history.latest.get(place, n)
                history.latest[place] = n
                if automatic and before != n:
                    history.changed.add(place)
                varies = axis in names or place in history.changed
                if varies and (1 < n < 2**62 or (before, n) == (0, 1)):
                    n = self._symbol(names.get(axis), n, source if is_tensor else argument)
                extents.append(n)
            self._found.append(Deferred(_LAYOUT, argument) if is_tensor else argument)
            self.described.append(
                self._symbolic_layout(x, extents, argument) if is_tensor else extents[0]
            )

    def _symbol(self, name: str | None, value: int, source: Any) -> int:
        """Axes of one name share a symbol, unless they turn out to differ."""
        if name and (name, value) in self._named:
            return self._named[name, value]
        self._sources.append(source)
        shown = name if name and name.isidentifier() else f"s{len(self._sources) - 1}"
        n = self.symbols.new(shown, int(value))
        self._named[name or "", value] = n
        return n

    def _symbolic_layout(self, x: Tensor, shape: Sequence[Any], argument: Input) -> Layout:
        """A stride that steps over a whole axis follows that axis. Any other is a symbol too."""
        layout = x._layout.example
        if layout.contiguous or not any(type(n) is SymInt for n in shape):
            strides = () if layout.contiguous else (layout.strides,)
            return Layout(x.dtype, tuple(shape), *strides)
        spans, steps = {0: 0, 1: 1}, dict[int, int]()
        for size, axis in sorted((abs(step), axis) for axis, step in enumerate(layout.strides)):
            sign = -1 if layout.strides[axis] < 0 else 1
            if size not in spans:
                source = Deferred(abs, _item(_STRIDES, argument, axis))
                spans[size] = self._symbol(f"stride{axis}", size, source)
            steps[axis] = sign * spans[size]
            spans.setdefault(size * layout.shape[axis], spans[size] * shape[axis])
        return Layout(x.dtype, tuple(shape), tuple(steps[axis] for axis in range(x.ndim)))

    def matcher(self, wanted: Sequence[Any]) -> Callable[[tuple[Any, ...]], Any]:
        """Takes a call's tensors and ints. If they meet the guards so far, it gives the values of
        the symbols, and `wanted` at those values. Otherwise it gives None."""
        recipe = Recipe(self.symbols, len(self._found), self._sources)
        recipe.check_guards()
        recipe.check(Deferred(operator.eq, tuple(self._found), tuple(self.described)))
        return recipe.finish((VALUES, tuple(wanted)))


def _item(part: Callable[[Any], Any], argument: Input, axis: int) -> Deferred:
    return Deferred(operator.getitem, Deferred(part, argument), axis)
