"""Gives `Embedding(sparse=True)` a dense gradient, since the device holds no other kind.

An optimiser's formula is the same for either, except in Adam's lazy mode.
"""

import functools
import importlib
from typing import Any

from device_sdk.host import UnsupportedError


def install(paddle: Any, name: str) -> None:
    embedding = paddle._C_ops.embedding
    is_traced = importlib.import_module("paddle.base.dygraph.base").in_to_static_mode
    tables: set[str] = set()  # by the parameter's name

    def is_ours(weight: Any) -> bool:
        if paddle.in_dynamic_mode():
            return bool(
                weight.place.is_custom_place() and weight.place.custom_device_type() == name
            )
        return bool(is_traced() and paddle.get_device().partition(":")[0] == name)

    def with_dense_gradient(x: Any, weight: Any, padding_idx: int, sparse: bool) -> Any:
        if not (sparse and is_ours(weight)):
            return embedding(x, weight, padding_idx, sparse)
        if weight.persistable:
            tables.add(weight.name)
        return embedding(x, weight, padding_idx, False)

    def refusing_lazy_mode(update: Any) -> Any:
        @functools.wraps(update)
        def checked(self: Any, block: Any, pair: Any) -> Any:
            weight = (self._update_param_group(pair) if isinstance(pair, dict) else pair)[0]
            if self._lazy_mode and weight.name in tables and is_ours(weight):
                raise UnsupportedError(
                    f"lazy_mode needs a sparse gradient of {weight.name}, and {name} holds only "
                    "dense tensors. Pass lazy_mode=False."
                )
            return update(self, block, pair)

        return checked

    paddle._C_ops.embedding = with_dense_gradient
    for kind in (paddle.optimizer.Adam, paddle.optimizer.AdamW):
        kind._append_optimize_op = refusing_lazy_mode(kind._append_optimize_op)
