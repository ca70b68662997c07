"""The IR as text, for people."""

from typing import Any

import numpy as np

from device_sdk.host import Layout, views
from framework_core.graph.data import Data
from framework_core.graph.ir import Graph, Operand, Type, Value


def _type(kind: Type) -> str:
    if not isinstance(kind, Layout):
        return kind.__name__
    strides = "" if kind.contiguous else f"{{{','.join(map(str, kind.strides))}}}"
    return views.describe(kind) + strides


def _attribute(value: Any) -> str:
    if isinstance(value, Layout):
        return _type(value)
    if isinstance(value, Data):
        return str(value.host().tolist()) if value.layout.size <= 4 else f"#{value.key.hex()[:8]}"
    return str(value) if isinstance(value, np.dtype) else repr(value)


def text_of(graph: Graph) -> str:
    """One line for each operation. Strides, where they are not dense, stand in braces."""
    numbers = {value: number for number, value in enumerate(graph.inputs)}

    def shown(x: Operand) -> str:
        return f"%{numbers.get(x, '?')}" if isinstance(x, Value) else repr(x)

    inputs = ", ".join(f"{shown(x)}: {_type(x.type)}" for x in graph.inputs)
    lines = [f"graph({inputs}) on {graph.device} {{"]
    for op in graph:
        arguments = [*map(shown, op.operands)]
        for key, value in op.attributes.items():
            if not (key == "layout" and op.results[0].type == value and len(op.operands) < 2):
                arguments.append(f"{key}={_attribute(value)}")
        numbers.update({x: n for n, x in enumerate(op.results, len(numbers))})
        line = f"{op.name}({', '.join(arguments)})"
        if op.results:
            types = ", ".join(_type(x.type) for x in op.results)
            line = f"{', '.join(map(shown, op.results))} = {line} : {types}"
        location = " ".join(op.location.split())
        lines.append(f"  {line}  // {location}" if location else f"  {line}")
    return "\n".join([*lines, f"  return {', '.join(map(shown, graph.outputs))}".rstrip(), "}"])
