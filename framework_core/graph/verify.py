"""The verifier."""

from device_sdk.host import Error
from framework_core.graph import dialects
from framework_core.graph.ir import Graph, Operation, Value, types_of


class InvalidGraphError(Error, ValueError):
    """A graph breaks a rule of the IR."""


def _problem(graph: Graph, op: Operation, defined: set[Value], stored: set[Value]) -> str:
    if not defined.issuperset(op.values):
        return "it uses a value that is not defined before it"
    if any(x in defined or x.maker is not op for x in op.results):
        return "it defines a value that has another definition"
    try:
        inferred = dialects.infer(graph.device, op.name, types_of(op.operands), op.attributes)
    except Error as error:
        return str(error)
    if inferred.results != tuple(x.type for x in op.results):
        return f"its results must be {inferred.results}"
    if op.name == "graph.view" and op.values[0].made_by("graph.view"):
        return "it is a view of a view"
    if op.name == "graph.store" and (op.values[0].maker or op.values[0] in stored):
        return "its target must be an input that is stored only once"
    return ""


def verify(graph: Graph) -> None:
    """Raises unless each value is defined once, before its uses, and with the right type."""
    defined, stored = set(graph.inputs), set[Value]()
    if len(defined) < len(graph.inputs) or any(x.maker for x in defined):
        raise InvalidGraphError("an input has another definition")
    for position, op in enumerate(graph):
        if problem := _problem(graph, op, defined, stored):
            where = f" from {op.location}" if op.location else ""
            raise InvalidGraphError(f"operation {position}, {op.name}{where}: {problem}")
        defined.update(op.results)
        if op.name == "graph.store":
            stored.add(op.values[0])
    if not defined.issuperset(graph.outputs):
        raise InvalidGraphError("an output is not defined")
