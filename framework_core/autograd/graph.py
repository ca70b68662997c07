"""The recorded graph.

Edges point only to older nodes, and a node saves untracked aliases, so there is no reference
cycle: device memory is freed as soon as the last tensor of a graph is.
"""

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

from device_sdk.host import Layout, UnsupportedError, transfer, views
from framework_core.core.formula import Rule
from framework_core.core.saved_tensors import Saved
from framework_core.core.tensor import Tensor, ops
from framework_core.core.variable import AutogradError, Leaf

_clock = itertools.count(1)
_NOTHING = Saved[str]({})


def now() -> int:
    """A time that is after every node so far."""
    return next(_clock)


def base_of(x: Tensor) -> Tensor:
    return x if x._base is None else x._base


class Window(NamedTuple):
    """Where a view lies in its base."""

    base: Layout
    view: Layout
    shift: int  # in bytes

    @classmethod
    def of(cls, x: Tensor) -> "Window | None":
        """None if `x` is its base, or shows the same elements in the same order."""
        base = x._base
        if base is None or (base._layout == x._layout and base._offset == x._offset):
            return None
        if base.dtype != x.dtype:
            raise UnsupportedError(f"gradients do not flow through {base.dtype} seen as {x.dtype}")
        return cls(base._layout, x._layout, x._offset - base._offset)


class Edge(NamedTuple):
    """The way that one tensor's gradient goes."""

    target: "Node | Leaf"
    window: Window | None

    @classmethod
    def of(cls, x: Tensor, user: str) -> "Edge":
        tracker = x._tracker
        if type(tracker) is not Leaf and tracker.writes != base_of(x)._writes:
            raise AutogradError(
                f"{user}: {views.describe(x._layout)}, which {tracker.name} computed, was then "
                "changed in place under no_grad or through a detached tensor, so its gradient is "
                "unknown. Change it while recording, or detach it."
            )
        return cls(tracker, Window.of(x))


class Gradient:
    """A sum of contributions to the gradient of one base."""

    __slots__ = ("owned", "value")

    def __init__(self, value: Tensor, owned: bool) -> None:
        self.value = value
        self.owned = owned  # nothing else refers to its memory

    def add(self, other: "Gradient") -> None:
        self.value = ops.add(self.value, other.value, out=self.value if self.owned else None)
        self.owned = True

    def within(self, window: Window) -> Tensor:
        """The part of the sum that a view covers, which may be written to."""
        if not (self.owned and self.value._layout == window.base):
            private = self.value._blank(window.base)
            self.value, self.owned = ops.copy(self.value, out=private), True
        return self.value._view(window.view, window.shift)


Flow = Iterable[tuple[Edge, Gradient]]
Edges = dict[int, Edge]  # by the position of the operand
Named = dict[str, Any]


class Node:
    """A recorded step. `writes` is the count on its result's memory when it was recorded."""

    __slots__ = ("name", "time", "writes")

    def __init__(self, name: str, result: Tensor) -> None:
        self.name = name
        self.time = next(_clock)
        self.writes = base_of(result)._writes  # an empty view has no memory to ask

    def backward(self, gradient: Gradient, retain: bool) -> Flow:
        raise NotImplementedError

    def targets(self) -> Iterable["Node | Leaf"]:
        """All that `backward` may send a gradient to."""
        raise NotImplementedError


class SavingNode(Node):
    """A step whose gradients need the tensors in `saved`, and `values` that hold no memory."""

    __slots__ = ("edges", "saved", "values")

    def __init__(
        self, name: str, result: Tensor, edges: Edges, values: Named, saved: Named
    ) -> None:
        super().__init__(name, result)
        self.edges, self.values = edges, values
        self.saved: Saved[str] | None = Saved(saved) if saved else _NOTHING

    def targets(self) -> Iterable[Node | Leaf]:
        return [edge.target for edge in self.edges.values()]

    def _describe(self, key: str) -> str:
        return key

    def _restore(self, retain: bool) -> Named:
        if (saved := self.saved) is None:
            raise AutogradError(
                f"backward has already been through {self.name} and freed what it saved; "
                "pass retain_graph=True to the earlier call"
            )
        if changed := saved.changed():
            key, x = changed
            raise AutogradError(
                f"the gradient of {self.name} needs {self._describe(key)}, "
                f"{views.describe(x._layout)}, which has since been changed in place. "
                "Change a copy instead."
            )
        if saved is not _NOTHING and not retain:
            self.saved = None
        return self.values | saved.tensors()


class RuleNode(SavingNode):
    """One op, or one step of several, that has a gradient rule."""

    __slots__ = ("rule",)

    def __init__(
        self, name: str, result: Tensor, rule: Rule, edges: Edges, values: Named, saved: Named
    ) -> None:
        super().__init__(name, result, edges, values, saved)
        self.rule = rule

    def _describe(self, key: str) -> str:
        return "its result" if key == "out" else f"its operand {key}"

    def backward(self, gradient: Gradient, retain: bool) -> Flow:
        partials = self.rule.apply(self._restore(retain) | {"g": gradient.value}, self.edges)
        return zip(self.edges.values(), [Gradient(x, False) for x in partials], strict=True)


class Write(Node):
    """A base after part of it was overwritten. An absent edge leads to constants."""

    __slots__ = ("new", "old", "window")

    def __init__(self, name: str, target: Tensor, old: Edge | None, new: Edge | None) -> None:
        super().__init__(name, target)
        self.old, self.new, self.window = old, new, Window.of(target)

    def backward(self, gradient: Gradient, retain: bool) -> Flow:
        if self.window is None:
            return [(self.new, gradient)] if self.new else []
        part = gradient.within(self.window)
        flow = [(self.new, Gradient(ops.copy(part), True))] if self.new else []
        if self.old:
            ops.copy(0.0, shape=part.shape, dtype=part.dtype, out=part)
            flow.append((self.old, gradient))
        return flow

    def targets(self) -> Iterable[Node | Leaf]:
        return [edge.target for edge in (self.old, self.new) if edge]


class Move(Node):
    """A copy in another place, which is another device unless a subclass says otherwise."""

    __slots__ = ("device", "edge")

    def __init__(self, source: Tensor, result: Tensor, name: str = "to_device") -> None:
        super().__init__(name, result)
        self.edge, self.device = Edge.of(source, self.name), source.device

    def backward(self, gradient: Gradient, retain: bool) -> Flow:
        return [(self.edge, Gradient(transfer.to_device(gradient.value, self.device), True))]

    def targets(self) -> Iterable[Node | Leaf]:
        return [self.edge.target]
