"""The writes to shared memory that AOTAutograd gets wrong. Graphs that have them run op by op.

AOTAutograd turns every write into a new value, and afterwards rebuilds the views. It is wrong, on
any device, for a write through `unfold`, which zeroes the elements between the windows; for a
returned view of a written input, whose offset it loses if sizes are symbolic; and for a written
input that shares its storage with another, since it does not check that later calls share alike.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

Node = Any


def _examples(node: Node) -> list[Any]:
    values = tree_leaves(node.meta.get("example_value"))
    return [x for x in values if isinstance(x, torch.Tensor) and torch._C._has_storage(x)]


def _storage(x: Any) -> int:
    return int(torch._C._storage_id(x))


def _storages(*nodes: Node) -> set[int]:
    return {_storage(x) for node in nodes for x in _examples(node)}


def _is_unfold(node: Node) -> bool:
    return str(node.target).removesuffix(".default").removeprefix("aten.") == "unfold"


def _is_symbolic(node: Node) -> bool:
    return isinstance(node.meta.get("example_value"), torch.SymInt)


def _are_shared(inputs: Sequence[Any], written: Sequence[int]) -> bool:
    if not written:
        return False
    found = [_storage(x) for x in inputs if torch.is_tensor(x) and torch._C._has_storage(x)]
    return len(set(found)) < len(found) and any(
        found.count(_storage(inputs[position])) > 1 for position in written
    )


def guarded(module: Any, examples: Sequence[Any], compiler: Callable[..., Any]) -> Any:
    """What `compiler` makes of Dynamo's graph, for the calls in which that is right."""
    nodes, inputs = module.graph.nodes, module.graph.find_nodes(op="placeholder")
    changed = {
        _storage(x) for node in nodes for x in _examples(node) if x.is_inference() or x._version
    }
    written = [position for position, node in enumerate(inputs) if _storages(node) & changed]
    given = {id(x) for node in inputs for x in _examples(node)}
    returned = [x for node in module.graph.output_node().all_input_nodes for x in _examples(node)]
    views = {_storage(x) for x in returned if id(x) not in given} & _storages(*inputs)
    if (
        _storages(*filter(_is_unfold, nodes)) & changed
        or (views & changed and any(map(_is_symbolic, inputs)))
        or _are_shared(examples, written)
    ):
        return module.forward
    compiled = compiler(module, examples)
    if not written:
        return compiled
    return lambda *values: (module if _are_shared(values, written) else compiled)(*values)
