"""Which searches a run has: how many rounds of each kind, for an op in a dtype."""

import re
from collections.abc import Iterator, Sequence

from device_sdk import dtypes
from device_sdk.dtypes import DType
from device_sdk.ops import CATALOGUE

#: A plugin that runs more ops itself gets fewer rounds of each, so that a check takes minutes.
FEW_OPS = 48
_SECOND_DTYPES = (*dtypes.HALVES, dtypes.int32, dtypes.int64, *dtypes.BYTES)

# Each word has the rounds in an op's commonest dtype, in the second dtypes, and in the others.
# The columns are a quick and a full run for a plugin with many ops, and the same with few.
_ELEMENTWISE = {
    "values": "100 211 211 432",
    "mixtures": "000 100 110 631",
    "limits": "000 100 100 311",
    "neighbours": "000 100 100 210",
    "histories": "000 100 100 310",
    "models": "000 100 100 310",
    "vast": "000 000 100 210",
}
_OTHERS = {
    "values": "000 110 210 942",
    "mixtures": "100 311 210 962",
    "limits": "000 200 210 831",
    "neighbours": "000 100 210 621",
    "histories": "000 100 110 621",
    "models": "000 200 200 920",
    "vast": "000 100 100 210",
}
KINDS = tuple(_OTHERS)
_NAME = re.compile(rf"({'|'.join(KINDS)})-[1-9]\d?")


def is_search(variant: str) -> bool:
    return _NAME.fullmatch(variant) is not None


def variants(name: str, dtype: DType, commonest: DType, *, quick: bool, few: bool) -> Iterator[str]:
    """Every op that stands in for its kind gets as many as those that are not elementwise."""
    is_simple = name in CATALOGUE and CATALOGUE[name].elementwise and name not in ("copy", "add")
    has_paths = dtype in _SECOND_DTYPES and (
        name not in CATALOGUE or dtype.itemsize > 1 or commonest.itemsize == 1 or name == "copy"
    )
    grade = 0 if dtype == commonest else 1 if has_paths else 2
    for kind, row in (_ELEMENTWISE if is_simple else _OTHERS).items():
        rounds: Sequence[str] = row.split()[2 * few + (not quick)]
        yield from (f"{kind}-{number + 1}" for number in range(int(rounds[grade])))
