"""Paddle's kernels as rows that lower to catalogue ops. `table` says what a row is."""

import re
from collections.abc import Iterable, Iterator

from device_sdk import UnsupportedError, dtypes
from framework_core.bridges.paddle.kernels import (
    convolution,
    creation,
    elementwise,
    indexing,
    layers,
    movement,
    norms,
    optimizers,
    reductions,
)
from framework_core.bridges.paddle.kernels.table import ROWS, Row

__all__ = [
    "computes",
    "convolution",
    "creation",
    "elementwise",
    "entries",
    "indexing",
    "layers",
    "movement",
    "norms",
    "optimizers",
    "reductions",
]

_DTYPES = frozenset(x.name for x in dtypes.ALL)
#: These are about where a tensor is, or whose memory it has, so a copy cannot stand in for it.
_PLUMBING = re.compile(
    r"(c|memcpy|shadow|share|view|fetch|load)(_.*)?|all_reduce|coalesce_tensor|data|depend|empty.*"
    r"|full_int_array|nop|save|set|transfer_layout"
)


def computes(name: str) -> bool:
    """Whether the CPU's kernel can stand in for the device's."""
    return not _PLUMBING.fullmatch(name)


def entries(
    survey: Iterable[tuple[str, str, int, int]],
) -> Iterator[tuple[str, str, str, Row | None]]:
    """What to register: a name, a dtype, the dtype of the CPU kernel to imitate, and the row."""
    known = {(name, dtype): rest for name, dtype, *rest in survey if dtype in _DTYPES}
    for (name, dtype), (arity, is_served) in known.items():
        row = ROWS.get(name)
        if row is None or dtype not in row.dtypes:
            if not is_served and computes(name):
                yield name, dtype, dtype, None
            continue
        if row.arity not in (None, arity):
            raise UnsupportedError(
                f"this Paddle's kernel {name} has {arity} arguments, and the bridge's {row.arity}"
            )
        yield name, dtype, dtype, row
        for half in ("float16", "bfloat16") if dtype == "float32" else ():
            if half in row.dtypes and (name, half) not in known:
                yield name, half, dtype, row
