"""The one way in which passes change a graph: a sweep that keeps, drops or replaces operations."""

from collections.abc import Callable, Container, Sequence
from typing import TypeAlias

from framework_core.graph.ir import Graph, Operation, Value

#: Returns what replaces an operation's results, or None. It may add to the graph first.
Visitor: TypeAlias = Callable[[Operation], Sequence[Value] | None]
_MAX_REVISITS = 16  # so that two patterns which undo each other come to an end


def _is_needed(op: Operation) -> bool:
    for value in op.results:
        if value.uses:
            return True
    return op.has_side_effects


def remove_dead_code(graph: Graph) -> None:
    """Drops the operations that nothing needs, and counts the uses of the values that remain."""
    for value in graph.inputs:
        value.uses = 0
    for op in graph.operations:
        for value in op.results:
            value.uses = 0
    for value in graph.outputs:
        value.uses += 1
    live = []
    for op in reversed(graph.operations):
        if _is_needed(op):
            live.append(op)
            for x in op.operands:
                if type(x) is Value:
                    x.uses += 1
    graph.operations = live[::-1]


def _release(op: Operation) -> None:
    """Takes back an operation's uses, and those of all that only it needed."""
    waiting = [op]
    while waiting:
        for value in waiting.pop().values:
            value.uses -= 1
            maker = value.maker
            if maker and not _is_needed(maker):
                waiting.append(maker)


def _acquire(value: Value, count: int) -> None:
    """Adds uses. An operation that had none then uses its own operands."""
    waiting = [(value, count)]
    while waiting:
        value, count = waiting.pop()
        maker = value.maker
        if count and maker and not _is_needed(maker):
            waiting += [(x, 1) for x in maker.values]
        value.uses += count


def sweep(graph: Graph, visit: Visitor, names: Container[str] | None = None) -> None:
    """Visits each operation after its operands, and then what replaced it. The time is linear.

    With `names`, it may pass over other operations.
    """
    remove_dead_code(graph)
    old, graph.operations = graph.operations, []
    replaced: dict[Value, Value] = {}

    def current(value: Value) -> Value:
        while value in replaced:
            value = replaced[value]
        return value

    for op in old:
        if not replaced.keys().isdisjoint(op.operands):
            op.operands = [current(x) if type(x) is Value else x for x in op.operands]
        if names is not None and op.name not in names and op.name != "graph.view":
            graph.operations.append(op)
            continue
        graph.location = op.location
        for revisit in range(_MAX_REVISITS + 1):
            start = len(graph.operations)
            results = _flattened(graph, op) or (visit(op) if revisit < _MAX_REVISITS else None)
            if results is None:
                del graph.operations[start:]
                graph.operations.append(op)
                break
            for before, after in zip(op.results, results, strict=True):
                replaced[before] = after
                _acquire(after, before.uses)
            _release(op)
            is_new = len(graph.operations) > start and results[0].maker is graph.operations[-1]
            if not is_new or revisit == _MAX_REVISITS:
                break
            op = graph.operations.pop()
    if replaced:
        graph.outputs = [current(x) for x in graph.outputs]
        remove_dead_code(graph)


def _flattened(graph: Graph, op: Operation) -> list[Value] | None:
    """For a view whose source has become a view too."""
    if op.name == "graph.view" and op.values[0].made_by("graph.view"):
        return [graph.view(op.values[0], op.attributes["layout"], op.attributes["offset"])]
    return None
