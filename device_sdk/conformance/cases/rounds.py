"""Which searches a run has: how many rounds of each kind, for an op in a dtype."""

import re
from collections.abc import Iterator

from device_sdk import dtypes
from device_sdk.dtypes import DType
from device_sdk.ops import CATALOGUE

#: A plugin that runs more ops itself gets fewer rounds of each, so that a check takes minutes.
FEW_OPS = 48
MOST_ROUNDS = 999
_SECOND_DTYPES = (*dtypes.HALVES, dtypes.int32, dtypes.int64, *dtypes.BYTES)

# Each word has the rounds in an op's commonest dtype, in the second dtypes, and in the others.
# The columns are a quick and a full run for a plugin with many ops, and the same with few.
_ELEMENTWISE = {
    "values": "100 211 211 432",
    "mixtures": "000 100 100 631",
    "limits": "000 100 100 311",
    "neighbours": "000 100 100 210",
    "histories": "000 100 100 310",
    "models": "000 100 100 310",
    "vast": "000 000 100 210",
}
_OTHERS = {
    "values": "000 110 210 942",
    "mixtures": "100 210 210 962",
    "limits": "000 200 210 831",
    "neighbours": "000 100 110 621",
    "histories": "000 100 100 621",
    "models": "000 200 200 920",
    "vast": "000 100 100 210",
}
KINDS = tuple(_OTHERS)
_NAME = re.compile(rf"({'|'.join(KINDS)})-[1-9]\d{{0,2}}")


def names_a_search(variant: str) -> bool:
    return _NAME.fullmatch(variant) is not None


def _grade(name: str, dtype: DType, commonest: DType) -> int:
    """Bytes have paths of their own where they are moved or quantised."""
    has_paths = dtype.itemsize > 1 or commonest.itemsize == 1 or name == "copy"
    return 0 if dtype == commonest else 1 if has_paths and dtype in _SECOND_DTYPES else 2


def searches_of(
    name: str, dtype: DType, commonest: DType, *, quick: bool, few: bool, rounds: int | None
) -> Iterator[str]:
    """`rounds` is the user's, for every search that a full run can have."""
    # Elementwise ops mostly share their loops, which are searched in depth through two of them.
    # A custom op's bound is slow to work out.
    grade = _grade(name, dtype, commonest)
    is_deep = name in ("copy", "add") and grade == 0
    is_simple = not is_deep and (name not in CATALOGUE or CATALOGUE[name].elementwise)
    for kind, row in (_ELEMENTWISE if is_simple else _OTHERS).items():
        counts = [int(word[grade]) for word in row.split()]
        count = counts[2 * few + (not quick)] if rounds is None else rounds * bool(counts[-1])
        yield from (f"{kind}-{number + 1}" for number in range(count))
