"""The interceptor: it records ops on tracked tensors, after this thread's `mode` has seen them."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from device_sdk.host import Array, InvalidArgumentError, UnsupportedError, dtypes, views
from device_sdk.host.interception import EVERY_OP, RECORDING, set_interceptor
from device_sdk.host.ops import CATALOGUE
from framework_core.autograd import composite, rules
from framework_core.autograd.graph import Edge, RuleNode, Write, base_of
from framework_core.core import formula, hooks
from framework_core.core.tensor import Tensor, ops
from framework_core.core.variable import AutogradError, Leaf

Run = Callable[[str, Sequence[Any], dict[str, Any]], Any]

_FLOATS = frozenset(dtypes.FLOATS)


class _Thread(threading.local):
    #: While EVERY_OP is set, `mode(run, name, operands, keywords)` stands in for each op.
    mode: Callable[[Run, str, Sequence[Any], dict[str, Any]], Any] | None = None


thread = _Thread()


def _plain(name: str, operands: Sequence[Any], keywords: dict[str, Any]) -> Any:
    return getattr(ops, name)(*operands, **keywords)


def _edges(name: str, operands: Sequence[Any]) -> dict[int, Edge]:
    return {
        position: Edge.of(x, name)
        for position, x in enumerate(operands)
        if isinstance(x, Tensor) and x._tracker is not None and x.dtype in _FLOATS
    }


def _call(
    name: str, operands: Sequence[Any], keywords: dict[str, Any], out: Tensor | None
) -> tuple[Any, RuleNode | None]:
    """Runs an op. There is no node if its result is constant in every tracked operand."""
    edges = {} if CATALOGUE[name].zero_gradient else _edges(name, operands)
    if not edges:
        return getattr(ops, name)(*operands, **keywords, out=out), None
    rule = rules.find(name, keywords)
    edges = {position: edge for position, edge in edges.items() if rule.partials[position]}
    needs = rule.needs(tuple(edges))
    values, saved = rules.arguments(name, operands, keywords, needs)
    if out is not None:
        # The write is about to count against every tensor in the same memory.
        saved = {key: ops.copy(x) if x._relation(base_of(out)) else x for key, x in saved.items()}
    result = getattr(ops, name)(*operands, **keywords, out=out)
    if result.dtype not in _FLOATS or not edges:
        if result.dtype in dtypes.COMPLEX:
            raise UnsupportedError(f"{name}: complex results have no gradients; detach() first")
        return result, None
    if "out" in needs:
        saved["out"] = result if out is None else ops.copy(result)
    return result, RuleNode(name, result, rule, edges, values, saved)


def _recorded(name: str, operands: Sequence[Any], keywords: dict[str, Any]) -> Any:
    out = keywords.pop("out", None)
    if name not in rules.RULES and ("." in name or not CATALOGUE[name].zero_gradient):
        return _without_rule(name, operands, keywords, out)
    if out is None:
        result, node = _call(name, operands, keywords, None)
        if node is not None:
            result._tracker = node
        return result
    targets = out if isinstance(out, tuple) else (out,)
    if len(targets) > 1:  # no op with a rule has several
        return getattr(ops, name)(*operands, **keywords, out=out)
    _written(name, operands, keywords, targets[0])
    return out


def _without_rule(name: str, operands: Sequence[Any], keywords: dict[str, Any], out: Any) -> Any:
    if out is None:
        return composite.record(name, operands, keywords, _edges(name, operands))
    # The results are recorded apart and then copied, so that no saved operand is overwritten.
    targets = out if isinstance(out, tuple) else (out,)
    kept = [
        _recorded("copy", (x,), {})
        if isinstance(x, Array) and any(x._relation(base_of(target)) for target in targets)
        else x
        for x in operands
    ]
    result = _without_rule(name, kept, {"device": targets[0].device} | keywords, None)
    results = result if isinstance(result, tuple) else (result,)
    types = [", ".join(views.describe(x._layout) for x in each) for each in (results, targets)]
    if types[0] != types[1]:
        raise InvalidArgumentError(f"{name}: {types[0]} cannot be written to {types[1]}")
    for x, target in zip(results, targets, strict=True):
        _written("copy", (x,), {}, target)
    return out


def _written(name: str, operands: Sequence[Any], keywords: dict[str, Any], out: Tensor) -> None:
    base = base_of(out)
    if type(base._tracker) is Leaf:
        raise AutogradError(
            f"{name}: a leaf that requires gradients, or a view of one, can be changed in place "
            "only under no_grad"
        )
    partly = base._tracker is not None and base._relation(out) != 1
    old = Edge.of(base, name) if partly else None
    _, node = _call(name, operands, keywords, out)
    if node is not None or base._tracker is not None:
        base._tracker = Write(name, out, old, Edge(node, None) if node else None)


def _step(
    name: str, rule: formula.Rule, result: Tensor, operands: Mapping[str, Any], values: Any
) -> RuleNode:
    given = list(operands.values())
    layouts = [None if x is None else x._layout for x in given]
    values = values | dict.fromkeys(operands) | {"layouts": layouts}
    saved = {key: x for key, x in operands.items() if x is not None}
    return RuleNode(name, result, rule, _edges(name, given), values, saved)


def _intercept(name: str, operands: Sequence[Array], keywords: dict[str, Any], flags: int) -> Any:
    run = _recorded if flags & RECORDING else _plain
    mode = thread.mode if flags & EVERY_OP else None
    return mode(run, name, operands, keywords) if mode else run(name, operands, keywords)


set_interceptor(Tensor, _intercept)
hooks.record_step = _step
