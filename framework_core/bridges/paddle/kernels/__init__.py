"""Paddle's kernels, lowered to catalogue ops. `table` says what a lowering takes and returns.

Importing a family adds its lowerings to the table.
"""

import re
from collections.abc import Iterable, Iterator

from device_sdk.host import UnsupportedError, dtypes
from framework_core.bridges.paddle.kernels import (  # noqa: F401
    collectives,
    convolution,
    creation,
    elementwise,
    experts,
    indexing,
    layers,
    movement,
    norms,
    optimizers,
    recurrent,
    reductions,
    resampling,
)
from framework_core.bridges.paddle.kernels.table import LOWERINGS, Lowering

__all__ = ["SHARING", "computes", "entries"]

#: A program runs these on the CPU whatever its device: they pass tensors in and out of it.
_PLUMBING = re.compile(
    r"(memcpy|shadow|fetch|load|view)(_.*)?|share_(buffer|data_sr)|data|empty.*|full_int_array|save"
    r"|transfer_layout"
)
#: These read no element. They make an output share an input's memory, which a copy would undo.
SHARING = frozenset({"check_memory_continue", "depend", "nop", "set", "share_data"})
_HALVES = tuple(x.name for x in dtypes.HALVES)


def computes(name: str) -> bool:
    """Whether the device needs a kernel of this name."""
    return not _PLUMBING.fullmatch(name)


def entries(
    cpu_kernels: Iterable[tuple[str, str, int, int]],
) -> Iterator[tuple[str, str, str, Lowering | None]]:
    """What to register: a name, a dtype, the dtype of the CPU kernel to imitate, and the lowering.

    Every kernel of the CPU is covered, so that Paddle's own fallback never has a reason to run.
    """
    known = {(name, dtype): rest for name, dtype, *rest in cpu_kernels if dtype != "pstring"}
    for (name, model), (arity, is_served) in known.items():
        lowering = LOWERINGS.get(name)
        if lowering and lowering.arity not in (None, arity):
            raise UnsupportedError(
                f"this Paddle's kernel {name} has {arity} arguments, "
                f"and the bridge's {lowering.arity}"
            )
        lacking = [x for x in _HALVES if model == "float32" and (name, x) not in known]
        for dtype in (model, *lacking):
            if lowering and dtype in lowering.dtypes:
                yield name, dtype, model, lowering.for_halves() if dtype in _HALVES else lowering
            elif computes(name) and not is_served:
                yield name, dtype, model, None
