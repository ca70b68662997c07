"""Which cases there are. A case is `AREA/NAME[/VARIANT]`, or a kernel's `OP/DTYPE/VARIANT`."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from device_sdk import dtypes
from device_sdk.conformance import (
    abi_cases,
    collective_cases,  # noqa: F401 - they register
    communicator_cases,  # noqa: F401
    custom_cases,
    graph_cases,
    memory_cases,
    profiler_cases,
    ranks,
    sharing_cases,
    stream_cases,
)
from device_sdk.conformance.config import CustomOps
from device_sdk.conformance.context import DRIVER_CASES
from device_sdk.errors import InvalidArgumentError, suggestion
from device_sdk.ops import CATALOGUE

#: The areas that every plugin must pass, and then those of the optional extensions.
CORE_AREAS = tuple(
    area
    for module in (abi_cases, memory_cases, stream_cases, sharing_cases)
    for area in module.AREAS
)
AREAS = (*CORE_AREAS, *graph_cases.AREAS, *custom_cases.AREAS, *profiler_cases.AREAS, ranks.AREA)
_THOROUGH_CASES = {*graph_cases.LARGE[1:], *ranks.THOROUGH}
#: Each worker ends with this case, after it has used the plugin for the others.
EXIT_CASE = "abi/clean_exit"
REPLAY_CASE = "replay/file"


class Variant(NamedTuple):
    """How one sample is drawn, laid out in memory and launched."""

    sizes: str
    values: str
    layout: str = "dense"
    twist: str = ""

    @property
    def is_huge(self) -> bool:
        return self.layout == "far" or self.twist == "huge"

    @property
    def conditions(self) -> str:
        return ", ".join(filter(None, (f"{self.values} values", self.layout, self.twist)))

    def __str__(self) -> str:
        return f"{self.sizes} sizes, {self.conditions}"


def _variants(table: str) -> list[Variant]:
    return [Variant(*row.split()) for row in table.replace(";", "\n").split("\n") if row.strip()]


# A quick run takes the first table for every dtype, and the second for the commonest ones.
_ESSENTIAL = _variants("""
    small plain dense;  tile special dense;  prime plain mixed;  long stress dense
    empty plain dense;  small wide misaligned;  rank plain mixed;  prime special aliased
""")
_COMMON = _variants("""
    scalar plain dense;  scalar special offset;  empty plain mixed;  empty plain offset
    small wide scalars repeated;  prime special scalars repeated;  small plain scalars stalled
    prime plain transposed;  prime plain broadcast;  prime plain reversed;  prime plain gapped
    small plain offset repeated;  prime plain misaligned;  rank plain dense;  small plain aliased
    tile plain dense;  tile stress offset;  tile wide dense;  prime stress dense
    small special dense;  prime special dense;  long plain dense;  long special offset
    long plain dense concurrent
""")
_THOROUGH = _variants("""
    tile plain transposed;  tile wide mixed;  long plain transposed;  long wide mixed
    small stress mixed;  rank special reversed;  tile plain aliased;  prime plain mixed stalled
    large plain dense;  large stress mixed
""")
_BAD_INDICES = [
    Variant(sizes, "plain", layout, "bad_index")
    for sizes, layout in itertools.product(("small", "prime", "long"), ("dense", "offset"))
]
_HUGE = [Variant("prime", "plain", "far"), Variant("prime", "plain", "dense", "huge")]

#: A variant's position is its number in the ids of cases, which users keep: add only at the end.
VARIANTS = (*_ESSENTIAL, *_COMMON, *_THOROUGH, *_BAD_INDICES, *_HUGE)
_COMMON_DTYPES = (dtypes.float32,)
_SECOND_DTYPES = (dtypes.float16, dtypes.int32, dtypes.bool_)


def dtypes_of(name: str, custom: CustomOps) -> Sequence[dtypes.DType]:
    return CATALOGUE[name].dtypes if name in CATALOGUE else [*map(dtypes.as_dtype, custom[name])]


def _selected(name: str, custom: CustomOps, quick: bool, huge: bool) -> Iterator[str]:
    own = dtypes_of(name, custom)
    indexes = name in CATALOGUE and any(spec.indexes for spec in CATALOGUE[name].inputs)
    # An op without float32 is thoroughly tried in the first of the other dtypes that it has.
    common = next((d for d in _COMMON_DTYPES + _SECOND_DTYPES if d in own), own[0])
    for dtype, (number, variant) in itertools.product(own, enumerate(VARIANTS)):
        if variant.is_huge:
            wanted = huge and dtype.itemsize <= 4
        elif variant in _BAD_INDICES:
            wanted = indexes and (not quick or dtype == common)
        else:
            # The host adapts every dtype with copy, and a cast's target changes by the variant.
            is_common = dtype == common or name in ("copy", "cast")
            wanted = not quick or variant in _ESSENTIAL or (is_common and variant in _COMMON)
        if wanted:
            yield f"{name}/{dtype}/{number}"


def check_group(name: str, custom: CustomOps) -> str:
    """The op or the area that a user's word names."""
    group, known = name.strip().lower().removeprefix("dsdk."), [*CATALOGUE, *custom, *AREAS]
    if group not in known:
        own = [full for full in custom if full.partition(".")[2] == group]
        hint = f"Did you mean {own[0]!r}?" if own else suggestion(group, known)
        raise InvalidArgumentError(f"there is no op or area {name!r}. {hint}")
    return group


def select(
    groups: Iterable[str] = (), custom: CustomOps | None = None, *, quick: bool = False,
    huge: bool = False,
) -> list[str]:  # fmt: skip
    """The ids of a run, in order. `groups` are ops and areas; none means all.

    The area `custom` brings the plugin's own ops with it, and any of those brings the area.
    """
    custom = custom or {}
    wanted = {check_group(group, custom) for group in groups} or {*CATALOGUE, *AREAS}
    wanted |= set(custom) if "custom" in wanted else {"custom" for name in custom if name in wanted}
    ids = [
        case
        for area in AREAS
        for case in DRIVER_CASES
        if group_of(case) == area and area in wanted
        if (huge or not case.endswith("/huge")) and not (quick and case in _THOROUGH_CASES)
    ]
    for name in (*CATALOGUE, *custom):
        ids += _selected(name, custom, quick, huge) if name in wanted else ()
    return ids


@functools.cache
def _ids_of(group: str, custom_dtypes: tuple[str, ...]) -> frozenset[str]:
    custom = {group: custom_dtypes} if custom_dtypes else {}
    return frozenset((*select([group], custom, huge=True), EXIT_CASE))


def check_case(case: str, custom: CustomOps) -> str:
    case = case.strip().lower().removeprefix("dsdk.")
    group = check_group(group_of(case), custom)
    known = _ids_of(group, tuple(custom.get(group, ())))
    if case not in known:
        raise InvalidArgumentError(f"there is no case {case!r}. {suggestion(case, known)}")
    return case


def group_of(case: str) -> str:
    return case.partition("/")[0]


def cell_of(case: str) -> tuple[str, str]:
    """The op and the dtype of a kernel case, or the area and the name of any other."""
    group, name, *_ = case.split("/")
    return group, name


def is_op(group: str) -> bool:
    return group in CATALOGUE or "." in group


def is_kernel_case(case: str) -> bool:
    return is_op(group_of(case))


def is_across_ranks(case: str) -> bool:
    return group_of(case) == ranks.AREA


def is_huge(case: str) -> bool:
    last = case.rpartition("/")[2]
    return VARIANTS[int(last)].is_huge if is_kernel_case(case) else last == "huge"


def patience(case: str) -> int:
    """How many times the time-out a case may take."""
    return 10 if is_huge(case) or case in graph_cases.LARGE else 1 + is_across_ranks(case)


def batches(ids: Sequence[str]) -> list[list[str]]:
    """Cases that are best run by one worker. Huge ones come last, all together, to spare memory.

    Those across ranks come first, since only a new worker can lead them.
    """
    ordinary = (case for case in ids if not is_huge(case))
    runs = itertools.groupby(ordinary, lambda case: is_across_ranks(case) or cell_of(case))
    grouped = sorted((list(batch) for _, batch in runs), key=lambda b: not is_across_ranks(b[0]))
    return [batch for batch in (*grouped, [c for c in ids if is_huge(c)]) if batch]
