"""Which cases there are. A case is `AREA/NAME[/VARIANT]`, or a kernel's `OP/DTYPE/VARIANT`."""

import functools
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from device_sdk import dtypes
from device_sdk.conformance.cases import (  # noqa: F401 - they register their cases
    abi,
    collectives,
    communicators,
    concurrency,
    custom_ops,
    graph,
    graph_histories,
    graph_rewrites,
    graph_scale,
    graph_twins,
    memory,
    memory_histories,
    profiler,
    stream_histories,
    streams,
    symbolic,
)
from device_sdk.conformance.cases.rounds import FEW_OPS, names_a_search, searches_of
from device_sdk.conformance.cases.variants import BAD_INDICES, COMMON, ESSENTIAL, VARIANTS
from device_sdk.conformance.harness import ranks
from device_sdk.conformance.harness.registry import CASES
from device_sdk.errors import InvalidArgumentError, suggestion
from device_sdk.ops import CATALOGUE

CustomOps = Mapping[str, Sequence[str]]  # the dtypes of each of a plugin's own ops
#: The areas that every plugin must pass, and then those of the optional extensions.
CORE_AREAS = ("abi", "memory", "streams", "threads", "devices")
AREAS = (*CORE_AREAS, "graph", "symbolic", "custom", "profiler", ranks.AREA)
#: Each worker ends with this case, after it has used the plugin for the others.
EXIT_CASE = "abi/clean_exit"
REPLAY_CASE = "replay/file"
#: A quick run tries an op thoroughly in the first of these that it has.
_COMMON_DTYPES = (dtypes.float32, dtypes.float16, dtypes.int32, dtypes.bool_)


def dtypes_of(name: str, custom: CustomOps) -> Sequence[dtypes.DType]:
    return CATALOGUE[name].dtypes if name in CATALOGUE else [*map(dtypes.as_dtype, custom[name])]


def _commonest(own: Sequence[dtypes.DType]) -> dtypes.DType:
    return next((d for d in _COMMON_DTYPES if d in own), own[0])


def _searches(name: str, custom: CustomOps, **depth: Any) -> Iterator[str]:
    own = dtypes_of(name, custom)
    for dtype in own:
        yield from (
            f"{name}/{dtype}/{x}" for x in searches_of(name, dtype, _commonest(own), **depth)
        )


def _selected(name: str, custom: CustomOps, quick: bool, huge: bool) -> Iterator[str]:
    own = dtypes_of(name, custom)
    indexes = name in CATALOGUE and any(spec.indexes for spec in CATALOGUE[name].inputs)
    common = _commonest(own)
    for dtype, (number, variant) in itertools.product(own, enumerate(VARIANTS)):
        if variant.is_huge:
            wanted = huge and dtype.itemsize <= 4
        elif variant in BAD_INDICES:
            wanted = indexes and (not quick or dtype == common)
        else:
            # The host adapts every dtype with copy, and a cast's target changes by the variant.
            is_common = dtype == common or name in ("copy", "cast")
            wanted = not quick or variant in ESSENTIAL or (is_common and variant in COMMON)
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
    groups: Iterable[str] = (),
    custom: CustomOps | None = None,
    *,
    quick: bool = False,
    huge: bool = False,
    own_ops: Collection[str] = (),
    rounds: int | None = None,
) -> list[str]:
    """The ids of a run, in order. `groups` are ops and areas; none means all.

    The area `custom` brings the plugin's own ops with it, and any of those brings the area.
    Only `own_ops`, which the plugin has a kernel for or claims, are searched.
    """
    custom = custom or {}
    wanted = {check_group(group, custom) for group in groups} or {*CATALOGUE, *AREAS}
    wanted |= set(custom) if "custom" in wanted else {"custom" for name in custom if name in wanted}
    ids = [
        case
        for area in AREAS
        for case, entry in CASES.items()
        if group_of(case) == area and area in wanted
        if (huge or not case.endswith("/huge")) and (entry.quick or not quick)
    ]
    for name in (*CATALOGUE, *custom):
        ids += _selected(name, custom, quick, huge) if name in wanted else ()
    for name in (name for name in (*CATALOGUE, *custom) if name in wanted and name in own_ops):
        ids += _searches(name, custom, quick=quick, few=len(own_ops) <= FEW_OPS, rounds=rounds)
    return ids


@functools.cache
def _ids_of(group: str, custom_dtypes: tuple[str, ...]) -> frozenset[str]:
    custom = {group: custom_dtypes} if custom_dtypes else {}
    return frozenset((*select([group], custom, huge=True), EXIT_CASE))


def check_case(case: str, custom: CustomOps) -> str:
    case = case.strip().lower().removeprefix("dsdk.")
    group = check_group(group_of(case), custom)
    known = _ids_of(group, tuple(custom.get(group, ())))
    if case not in known and not (is_search(case) and f"{case.rpartition('/')[0]}/0" in known):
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


def is_search(case: str) -> bool:
    return is_kernel_case(case) and names_a_search(case.rpartition("/")[2])


def is_across_ranks(case: str) -> bool:
    return group_of(case) == ranks.AREA


def is_huge(case: str) -> bool:
    last = case.rpartition("/")[2]
    return (
        VARIANTS[int(last)].is_huge if is_kernel_case(case) and last.isdigit() else last == "huge"
    )


def timeout_factor(case: str) -> int:
    """How many times the time-out a case may take."""
    if is_search(case):
        return 5
    if case.startswith(("model/plan", "model/graph", "model/save")):
        return 10
    return 10 if is_huge(case) else CASES[case].timeout_factor if case in CASES else 1


def batches(ids: Sequence[str]) -> list[list[str]]:
    """Cases that are best run by one worker. Huge ones come last, all together, to spare memory.

    Those across ranks come first, since only a new worker can lead them.
    """
    ordinary = (case for case in ids if not is_huge(case))
    runs = itertools.groupby(ordinary, lambda case: is_across_ranks(case) or cell_of(case))
    grouped = sorted((list(batch) for _, batch in runs), key=lambda b: not is_across_ranks(b[0]))
    return [batch for batch in (*grouped, [c for c in ids if is_huge(c)]) if batch]
