"""Reverse-mode automatic differentiation.

`record` builds the `graph` as ops run, `engine` runs it backwards, and `rules` is the table of
gradients. `composite` derives the others. They are loaded when a tensor first requires gradients.
"""

from framework_core.core import hooks
from framework_core.core.variable import AutogradError, no_grad

__all__ = ["AutogradError", "no_grad"]


def _load() -> None:
    from framework_core.autograd import engine, graph, record  # noqa: F401 - the interceptor

    hooks.backward, hooks.record_move = engine.backward, graph.Move


hooks.load_autograd = _load
