"""Groups the nodes that can run on a device into as few partitions as possible."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from device_sdk.host import Error
from framework_core.bridges.onnxruntime.graphs import Graph, Node
from framework_core.onnx import reader


def groups(
    nodes: Sequence[Node], excluded: Collection[int], constants: Collection[str] = ()
) -> list[list[int]]:
    """Positions of nodes. No path leaves a group and comes back, and the groups form no cycle.

    A node's level counts how often a path to it has left the device, and each level is a group.
    """
    makers = {name: position for position, node in enumerate(nodes) for name in node.writes}
    readers: dict[int, list[int]] = defaultdict(list)
    levels: list[int] = []
    fixed, from_constants = set(constants), []
    for position, node in enumerate(nodes):
        sources = {makers[name] for name in node.reads if name in makers}
        leaves = position in excluded
        levels.append(max((levels[x] + (leaves and x not in excluded) for x in sources), default=0))
        for source in sources:
            readers[source].append(position)
        if not leaves and fixed.issuperset(node.reads):
            fixed.update(node.writes)
            from_constants.append(position)
    for position in reversed(from_constants):  # a weight is dequantised where it is used
        latest = (levels[x] - (x in excluded) for x in readers[position])
        levels[position] = min(latest, default=levels[position])
    found: dict[int, list[int]] = defaultdict(list)
    for position, level in enumerate(levels):
        if position not in excluded:
            found[level].append(position)
    return [found[level] for level in sorted(found)]


def _cannot_cross(graph: Graph, name: str) -> str:
    if not graph.types[name].HasField("tensor_type"):
        return f"only tensors can enter or leave a partition, and {name!r} is none"
    try:
        reader.dtype_of(graph.types[name].tensor_type.elem_type, repr(name))
    except Error:
        return f"{name!r} has an element type that the provider cannot exchange"
    return ""


def partition(graph: Graph, excluded: Collection[int]) -> tuple[list[list[int]], dict[int, str]]:
    """The groups, and the reasons for the further nodes that their borders rule out."""
    bound = {name: reason for name in graph.types if (reason := _cannot_cross(graph, name))}
    users: dict[str, list[int]] = defaultdict(list)
    for position, node in enumerate(graph.nodes):
        for name in bound.keys() & {*node.reads, *node.writes}:
            users[name].append(position)
    inner = {name for node in graph.nodes for name in node.writes}.difference(graph.outputs)
    inner.update(graph.constants)
    reasons: dict[int, str] = {}
    while True:
        found = groups(graph.nodes, {*excluded, *reasons}, graph.constants)
        group_of = {position: number for number, group in enumerate(found) for position in group}
        crossing = {
            position: bound[name]
            for name, positions in users.items()
            if name not in inner or len({group_of.get(x) for x in positions}) > 1
            for position in positions
            if position in group_of
        }
        if not crossing:
            return found, reasons
        reasons |= crossing
