"""The one way in which passes change a graph: a sweep that keeps, drops or replaces operations."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from framework_core.graph.ir import Graph, Operation, Value

#: Returns what replaces an operation's results, or None. It may add to the graph first.
Visitor: TypeAlias = Callable[[Operation], Sequence[Value] | None]
_MAX_REVISITS = 16  # so that two patterns which undo each other come to an end


def remove_dead_code(graph: Graph) -> None:
    """Drops the operations that nothing needs, and counts the uses of the values that remain."""
    for value in (*graph.inputs, *(x for op in graph for x in op.results)):
        value.uses = 0
    for value in graph.outputs:
        value.uses += 1
    live = []
    for op in reversed(graph.operations):
        if op.has_side_effects or any(x.uses for x in op.results):
            live.append(op)
            for value in op.values:
                value.uses += 1
    graph.operations = live[::-1]


def _release(op: Operation) -> None:
    """Takes back an operation's uses, and those of all that only it needed."""
    waiting = [op]
    while waiting:
        for value in waiting.pop().values:
            value.uses -= 1
            maker = value.maker
            if maker and not maker.has_side_effects and not any(x.uses for x in maker.results):
                waiting.append(maker)


def _acquire(value: Value, count: int) -> None:
    """Adds uses. An operation that had none then uses its own operands."""
    waiting = [(value, count)]
    while waiting:
        value, count = waiting.pop()
        maker = value.maker
        if (
            count
            and maker
            and not maker.has_side_effects
            and not any(x.uses for x in maker.results)
        ):
            waiting += [(x, 1) for x in maker.values]
        value.uses += count


def sweep(graph: Graph, visit: Visitor) -> None:
    """Visits each operation after its operands, and then what replaced it. The time is linear."""
    remove_dead_code(graph)
    old, graph.operations = graph.operations, []
    replaced: dict[Value, Value] = {}

    def current(value: Value) -> Value:
        while value in replaced:
            value = replaced[value]
        return value

    for op in old:
        op.operands = [current(x) if type(x) is Value else x for x in op.operands]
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
