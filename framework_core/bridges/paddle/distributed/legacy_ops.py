"""Gives the collectives of `_legacy_C_ops` their group, which Paddle tells only a GPU's kernel."""

import functools
import itertools
from collections.abc import Callable
from types import ModuleType
from typing import Any

_INVERSES = {"global_scatter": "global_gather", "global_gather": "global_scatter"}


def install(paddle: ModuleType, name: str, choose_group: Callable[[int, int], None]) -> None:
    """`choose_group` takes a device's index and a group's id, for the next kernel."""
    ops = vars(paddle._legacy_C_ops)
    plain = {op: ops[op] for op in ("barrier", *_INVERSES)}

    def is_ours(x: Any) -> bool:
        return bool(x.place.is_custom_place() and x.place.custom_device_type() == name)

    def run(op: str, x: Any, *rest: Any) -> Any:
        """`rest` has the other operands, and then each attribute's name and value."""
        if is_ours(x):
            pairs = itertools.pairwise(rest)
            ring = next((n for key, n in pairs if isinstance(key, str) and key == "ring_id"), 0)
            choose_group(x.place.custom_device_id(), ring)
        return plain[op](x, *rest)

    def forward(saved: Any, x: Any, call: Callable[..., Any], op: str) -> Any:
        saved.inverse = functools.partial(call, _INVERSES[op])
        return call(op, x)

    def backward(saved: Any, gradient: Any) -> Any:
        return saved.inverse(gradient)

    members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    base = paddle.autograd.PyLayer
    layer = type(base)("ExpertExchange", (base,), members)

    def exchange(op: str, x: Any, *rest: Any) -> Any:
        """Its gradient needs the group too."""
        if not is_ours(x):
            return plain[op](x, *rest)
        return layer.apply(x, lambda op, x: run(op, x, *rest), op)

    ops.update({op: functools.partial(exchange if op in _INVERSES else run, op) for op in plain})
