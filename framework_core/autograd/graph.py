"""The recorded graph, and the pass that runs it backwards.

Edges point only to older nodes, and a node saves untracked aliases, so there is no reference
cycle: device memory is freed as soon as the last tensor of a graph is.
"""

import heapq
import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from device_sdk import UnsupportedError
from device_sdk import layout as views
from device_sdk._native import Layout, current_tracer
from device_sdk.runtime import transfer
from framework_core.autograd.formula import Rule, reshaped, sum_to, zeros
from framework_core.autograd.variable import EVERY_OP, RECORDING, AutogradError, Leaf, intercepting
from framework_core.manipulation import permute_dims
from framework_core.tensor import Tensor, ops

_clock = itertools.count(1)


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


class Call(Node):
    """One op. `saved` has the tensors that its rule needs, each with its count of writes."""

    __slots__ = ("edges", "rule", "saved", "values")

    def __init__(
        self, name: str, result: Tensor, rule: Rule, edges: dict[int, Edge],
        values: dict[str, Any], saved: dict[str, Tensor],
    ) -> None:  # fmt: skip
        super().__init__(name, result)
        self.rule, self.edges, self.values = rule, edges, values
        self.saved: list[tuple[str, Tensor, int]] | None
        self.saved = [(key, x._alias(), x._writes) for key, x in saved.items()]

    def backward(self, gradient: Gradient, retain: bool) -> Flow:
        if self.saved is None:
            raise AutogradError(
                f"backward has already been through {self.name} and freed what it saved; "
                "pass retain_graph=True to the earlier call"
            )
        values = {**self.values, "g": gradient.value}
        for key, x, writes in self.saved:
            if x._writes != writes:
                what = "its result" if key == "out" else f"its operand {key}"
                raise AutogradError(
                    f"the gradient of {self.name} needs {what}, {views.describe(x._layout)}, "
                    "which has since been changed in place. Change a copy instead."
                )
            values[key] = x
        if self.saved and not retain:
            self.saved = None
        partials = self.rule.apply(values, self.edges)
        return zip(self.edges.values(), [Gradient(x, False) for x in partials], strict=True)

    def targets(self) -> Iterable[Node | Leaf]:
        return [edge.target for edge in self.edges.values()]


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
    """A copy to another device."""

    __slots__ = ("device", "edge")

    def __init__(self, source: Tensor, result: Tensor) -> None:
        super().__init__("to_device", result)
        self.edge, self.device = Edge.of(source, self.name), source.device

    def backward(self, gradient: Gradient, retain: bool) -> Flow:
        return [(self.edge, Gradient(transfer.to_device(gradient.value, self.device), True))]

    def targets(self) -> Iterable[Node | Leaf]:
        return [self.edge.target]


def _without_repeats(window: Window, gradient: Gradient) -> tuple[Window, Gradient]:
    """Sums over the axes that a view broadcasts."""
    view = window.view
    if view.contiguous:
        return window, gradient
    shape = tuple(n if step else 1 for n, step in zip(view.shape, view.strides, strict=True))
    if shape != view.shape:
        window = window._replace(view=Layout(view.dtype, shape, view.strides))
        gradient = Gradient(sum_to(gradient.value, shape), True)
    if views.may_overlap_itself(window.view):
        raise UnsupportedError(f"gradients do not flow through the overlapping view {view}")
    return window, gradient


def _rearranged(window: Window, gradient: Gradient) -> Gradient | None:
    """The base's gradient, if the view merely reshapes and transposes all of a dense base."""
    base, view, _ = window
    if view.size != base.size or not base.contiguous:
        return None
    value = gradient.value
    if not view.contiguous:
        strides = view.strides
        if min(strides) < 0:
            return None
        value = permute_dims(value, sorted(range(len(strides)), key=lambda axis: -strides[axis]))
    return Gradient(reshaped(value, base.shape), gradient.owned)


def _accumulate(total: Gradient | None, window: Window | None, part: Gradient) -> Gradient:
    if window is not None:
        window, part = _without_repeats(window, part)
        whole = _rearranged(window, part)
        if whole is None:
            total = total or Gradient(zeros(window.base.shape, part.value), True)
            covered = total.within(window)
            ops.add(covered, part.value, out=covered)
            return total
        part = whole
    if total is None:
        return part
    total.add(part)
    return total


def _deposit(leaf: Leaf, total: Gradient) -> None:
    value = total.value._whole() if leaf.fit is None else leaf.fit(total.value)
    if value is not total.value:
        total = Gradient(value, True)
    with leaf.lock:
        if leaf.grad is not None:
            leaf.grad = ops.add(leaf.grad, total.value)
        elif total.owned and total.value._layout.contiguous:
            leaf.grad = total.value._alias()
        else:
            leaf.grad = ops.copy(total.value)


Totals = dict[Node | Leaf, Gradient]


def last_steps(root: Node | Leaf) -> dict[Leaf, int]:
    """For each leaf behind `root`, the time of the node after which its total is complete."""
    if isinstance(root, Leaf):
        return {root: 0}
    times: dict[Leaf, int] = {}
    waiting, seen = [root], {root}
    while waiting:
        node = waiting.pop()
        for target in node.targets():
            if isinstance(target, Leaf):
                times[target] = min(node.time, times.get(target, node.time))
            elif target not in seen:
                seen.add(target)
                waiting.append(target)
    return times


def flow_back(
    flow: Flow, retain: bool, since: int = 0, before: Callable[[Node, Totals], None] | None = None
) -> Totals:
    """The totals of leaves, and of nodes before `since`. Newer nodes are visited first.

    `before` sees each node ahead of its turn, and may take complete totals away.
    """
    totals: Totals = {}
    waiting: list[tuple[int, Node]] = []
    tracer = None if since else current_tracer()
    with intercepting(RECORDING | EVERY_OP, 0):
        while True:
            for (target, window), part in flow:
                total = totals.get(target)
                if total is None and isinstance(target, Node) and target.time >= since:
                    heapq.heappush(waiting, (-target.time, target))
                totals[target] = _accumulate(total, window, part)
            if not waiting:
                return totals
            node = heapq.heappop(waiting)[1]
            if before is not None:
                before(node, totals)
            if tracer is not None:
                tracer.ran_backward, tracer.oldest_node = True, min(tracer.oldest_node, node.time)
            flow = node.backward(totals.pop(node), retain)


def _plain_pass(edge: Edge, seed: Gradient, retain: bool) -> Totals:
    return flow_back([(edge, seed)], retain)


#: Gives the totals that are still to be deposited. Data parallelism puts its own in this place.
run_pass = _plain_pass


def backward(root: Tensor, seed: Tensor | None, retain: bool) -> None:
    """Leaves change only if every node succeeds."""
    with intercepting(RECORDING | EVERY_OP, 0):
        if seed is None:
            seed = ops.copy(1.0, shape=root.shape, dtype=root.dtype, device=root.device)
        totals = run_pass(Edge.of(root, "backward"), Gradient(seed, False), retain)
        while totals:
            leaf, total = totals.popitem()
            assert isinstance(leaf, Leaf)
            _deposit(leaf, total)
