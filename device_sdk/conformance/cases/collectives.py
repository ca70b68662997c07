"""Each collective by itself, in each dtype and reduction, against NumPy."""

import functools
import itertools
from collections.abc import Iterator

import numpy as np

from device_sdk import dtypes
from device_sdk.conformance.harness import ranks
from device_sdk.conformance.harness.collectives import KINDS, ROOTED, Collective
from device_sdk.conformance.harness.communicators import Member, every_collective, kept_member
from device_sdk.conformance.harness.context import Context
from device_sdk.conformance.harness.driver import MIB
from device_sdk.conformance.harness.registry import case, expect
from device_sdk.conformance.harness.result import CaseUnsupported

#: Besides float32 in every kind, a quick run has these all-reduces.
_QUICK = {
    "float32": ("product", "min", "max"),
    "float16": ("sum",),
    "bfloat16": ("max",),
    "float64": ("sum",),
    "int32": ("max",),
    "int64": ("sum",),
    "uint8": ("min",),
    "bool": ("sum",),
}


@case(ranks.AREA)
def table(context: Context) -> None:
    """Each unique id is new and within its size."""
    ranks.require_extension(context)
    with context.driver() as driver:
        member = Member(ranks.Team(context, 0), driver)
        ids = {member.unique_id() for _ in range(3)}
        expect(len(ids) == 3, "create_unique_id gave the same id twice")


def _variants(what: Collective, size: int, rng: np.random.Generator) -> Iterator[Collective]:
    """From the plainest to the oddest. The commonest collective of each kind has more."""
    small, medium = (int(rng.integers(low, 2 * low)) * 6 + 1 for low in (6, 90))
    yield what._replace(length=96 * size)
    yield what._replace(length=small, layout="offset", special=True)
    roots = range(size) if what.kind in ROOTED else ()
    hops = range(1, size) if what.kind == "send" else (1,)
    for root, hop in list(itertools.product(roots, hops))[1:]:
        yield what._replace(length=small, root=root, hop=hop)
    for root in roots if what.kind != "send" and roots else (0,):
        yield what._replace(length=medium, layout="in place", root=root, special=root == 1)
    if what.dtype == dtypes.float32 and what.reduction in ("", "sum"):
        for count, layout in ((1, "apart"), (0, "apart"), (2, "in place"), (70_001, "offset")):
            yield what._replace(length=count, layout=layout, root=count % size)


def _plain(what: Collective, team: ranks.Team) -> None:
    member = kept_member(team)
    may_decline = what.kind != "send" or "send" not in member.accepted  # all or none
    rng = np.random.default_rng(team.context.entropy())
    for position, variant in enumerate(_variants(what, team.size, rng)):
        member.world.run(variant, [position], may_decline=may_decline and not position)


def _large(kind: str, team: ranks.Team) -> None:
    member = kept_member(team)
    if kind not in member.accepted:
        raise CaseUnsupported(f"every {kind} is declined")
    what = member.accepted[kind]
    parts = team.size if kind in ("reduce_scatter", "all_gather", "all_to_all") else 1
    room = min(team.exchange(member.device.usable_size(20 * MIB))) // 2 - 1024
    count = room // parts // what.dtype.itemsize // 6 * 6 - 5
    layout = ("apart", "in place")[(team.size + team.context.seed) % 2]
    member.world.run(what._replace(length=count, layout=layout, root=team.size - 1), [0])


def _register() -> None:
    for kind in KINDS:
        for what in every_collective([kind]):
            function = functools.partial(_plain, what)
            function.__doc__ = (
                "Each rank gets what NumPy computes, for any count, offset and root, and in place. "
                "Nothing else is written, and an all-reduce gives every rank the same bits."
            )
            commonest = what.dtype == dtypes.float32 and what.reduction in ("", "sum")
            listed = kind == "all_reduce" and what.reduction in _QUICK.get(str(what.dtype), ())
            name = "/".join(filter(None, (kind, str(what.dtype), what.reduction)))
            ranks.register(name, function, ranks.SIZES, quick=commonest or listed)
        function = functools.partial(_large, kind)
        function.__doc__ = "An odd count of about 10 MiB arrives whole."
        ranks.register(f"{kind}/large", function, ranks.SIZES, quick=False)


_register()
