"""The pass that runs the recorded graph backwards."""

import heapq
from collections.abc import Callable

from device_sdk.host import Layout, UnsupportedError, views
from device_sdk.host.interception import current_tracer
from framework_core.array_api.manipulation import permute_dims
from framework_core.autograd.graph import Edge, Flow, Gradient, Node, Window
from framework_core.core.formula import reshaped, sum_to, unrecorded, zeros
from framework_core.core.tensor import Tensor, ops
from framework_core.core.variable import Leaf, Scaling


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
    value = leaf.placed(total.value)
    if value is not total.value:
        total = Gradient(value, True)
    with leaf.lock:
        leaf.scaling = Scaling.SCALED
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
    with unrecorded():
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
                tracer.oldest_node = min(tracer.oldest_node, node.time)
            flow = node.backward(totals.pop(node), retain)


def _plain_pass(edge: Edge, seed: Gradient, retain: bool) -> Totals:
    return flow_back([(edge, seed)], retain)


#: Gives the totals that are still to be deposited. Data parallelism puts its own in this place.
run_pass = _plain_pass
#: Gives all else that `run_pass` depends on, so that a captured pass is replayed only under that.
pass_settings: Callable[[], object] = tuple


def backward(root: Tensor, seed: Tensor | None, retain: bool) -> None:
    """Leaves change only if every node succeeds."""
    with unrecorded():
        if seed is None:
            seed = ops.copy(1.0, shape=root.shape, dtype=root.dtype, device=root.device)
        totals = run_pass(Edge.of(root, "backward"), Gradient(seed, False), retain)
        while totals:
            leaf, total = totals.popitem()
            assert isinstance(leaf, Leaf)
            _deposit(leaf, total)
