"""Chooses the images that a program stores with their channels last.

The IR's types stay row-major, so passes need not know. Only where a value lies in memory changes.
"""

import math
from collections import defaultdict

from device_sdk.host import Layout
from device_sdk.host.backends import Backend
from device_sdk.host.symbolic import quotient, same, symbols_of
from framework_core.graph.ir import Graph, Operation, Value


def channels_last(image: Layout) -> Layout:
    _, channels, height, width = image.shape
    strides = (height * width * channels, 1, width * channels, channels)
    return Layout(image.dtype, image.shape, strides)


def moved_view(image: Layout, view: Layout, offset: int) -> tuple[Layout, int] | None:
    """The same elements of a dense image, once its channels are last.

    None if strides cannot reach them then, as when the view joins the channels with the rows.
    """
    first = quotient(offset, image.dtype.itemsize)
    if view.dtype != image.dtype or first is None or not view.size:
        return None
    old = [math.prod(image.shape[axis + 1 :]) for axis in range(4)]
    new = channels_last(image).strides
    if not symbols_of(first, *old):
        start = [first // step % extent for step, extent in zip(old, image.shape, strict=True)]
    elif type(planes := quotient(first, old[1])) is int and 0 <= planes < image.shape[1]:
        start = [0, planes, 0, 0]
    else:
        return None
    low, high, strides = list(start), list(start), []
    for extent, stride in zip(view.shape, view.strides, strict=True):
        stride *= not same(extent, 1)
        axis = next(a for a in range(4) if quotient(stride, old[a]) is not None)
        steps = stride // old[axis]
        (high if steps > 0 else low)[axis] += steps * (extent - 1)
        strides.append(steps * new[axis])
    if any(n < 0 for n in low) or any(last >= n for last, n in zip(high, image.shape, strict=True)):
        return None
    moved = sum(index * step for index, step in zip(start, new, strict=True))
    return Layout(view.dtype, view.shape, tuple(strides)), moved * image.dtype.itemsize


def _is_image(x: Value) -> bool:
    """Whether it has two layouts that differ."""
    if not isinstance(x.type, Layout) or len(shape := x.type.shape) != 4:
        return False
    return (
        x.type.contiguous
        and x.type.size > 0
        and not (same(shape[1], 1) or same(shape[2] * shape[3], 1))
    )


def _fixed_values(graph: Graph) -> set[Value]:
    """Those whose layout the caller sees, or on which a view or an update depends."""
    fixed = {x.source[0] for x in graph.outputs}
    for op in reversed(graph.operations):
        if op.name in ("graph.view", "graph.update"):
            whole, part = op.values[0], (op.attributes["layout"], op.attributes["offset"])
            follows = op.name == "graph.update" and op.results[0] in fixed
            is_own = whole.source[0] is whole and _is_image(whole)
            if follows or not is_own or not moved_view(whole.layout, *part):
                fixed.add(whole.source[0])
        elif not op.definition:
            fixed.update(x.source[0] for x in op.values)
    return fixed


def choose_channels_last(graph: Graph) -> set[Value]:
    """A layer with a constant weight starts such a run of images, if its kernel asks for that.

    Depthwise layers, poolings, joins and ops that keep the shape continue it. A layer in other
    groups ends it, since a group's channels would be too few to fill the vectors.
    """
    asking = Backend.of(graph.device).channels_last_ops()
    if not any(op.name in asking for op in graph):
        return set()
    fixed, chosen = _fixed_values(graph), set()
    updates: dict[Value, list[Operation]] = defaultdict(list)
    for op in graph:
        if op.name == "graph.update":
            updates[op.values[0]].append(op)

    def continues(op: Operation, result: Value) -> bool:
        inputs = [x for x in op.values if x.source[0] in chosen]
        if op.name == "graph.empty":
            return any(update.values[1].source[0] in chosen for update in updates[result])
        if op.name == "graph.update":
            return op.values[0] in chosen
        if op.name in asking and len(op.values) > 1:
            groups, weight = op.attributes.get("groups", 1), op.values[1]
            follows = bool(inputs) and groups == op.values[0].layout.shape[1]
            return weight.data is not None and (groups == 1 or follows)
        if op.name in asking:
            return bool(inputs)
        return bool(op.definition) and any(
            same(x.layout.shape, result.layout.shape) for x in inputs
        )

    for op in graph:
        is_free = len(op.results) == 1 and op.results[0] not in fixed
        if is_free and _is_image(op.results[0]) and continues(op, op.results[0]):
            chosen.add(op.results[0])
    return chosen
