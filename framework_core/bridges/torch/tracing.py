"""Keeps Dynamo out of the bridge's own code, without the seconds that importing it takes."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch._C._dynamo import eval_frame

F = TypeVar("F", bound=Callable[..., Any])

_SKIP = eval_frame._FrameAction.SKIP


def untraced(function: F) -> F:
    """As `torch.compiler.disable`: compiled code calls it, and all that it calls, as it is."""
    eval_frame.set_code_exec_strategy(
        function.__code__, eval_frame._FrameExecStrategy(_SKIP, _SKIP)
    )
    vars(function)["_torchdynamo_disable"] = True
    return function


def transparent(function: F) -> F:
    """Dynamo leaves this function alone, and treats what it calls as it would have anyway."""
    eval_frame.set_code_exec_strategy(
        function.__code__, eval_frame._FrameExecStrategy(_SKIP, eval_frame._FrameAction.DEFAULT)
    )
    return function
