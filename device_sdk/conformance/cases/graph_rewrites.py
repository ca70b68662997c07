"""The cases that run the families of probes: `graph/NAME`, and the rest as `graph/more_NAME`."""

import functools
import itertools
import random
from collections.abc import Callable, Iterator
from typing import NamedTuple

from device_sdk.conformance.cases import graph_families
from device_sdk.conformance.cases.graph_families import Scope, Wish
from device_sdk.conformance.harness import graph_runs
from device_sdk.conformance.harness.context import Context
from device_sdk.conformance.harness.graph_probes import MOST_PROBES, Probe, ProbeBuilder, Setting
from device_sdk.conformance.harness.graph_values import HARD, PLAIN
from device_sdk.conformance.harness.graph_vocabulary import language_of
from device_sdk.conformance.harness.registry import add_case
from device_sdk.conformance.harness.result import CaseUnsupported


class Family(NamedTuple):
    wishes: Callable[[Scope], Iterator[Wish]]
    quick_cost: float  # the dearest probe of a quick run
    quick_count: int  # and how many it has at most
    more_count: int


FAMILIES = (
    Family(graph_families.pairs, 2.1, 1900, 3600),
    Family(graph_families.rewrites, 1.65, 1400, 3000),
    Family(graph_families.identities, 1.35, 1200, 2600),
    Family(graph_families.fusions, 1.32, 800, 1600),
    Family(graph_families.duplicates, 1.3, 700, 1200),
    Family(graph_families.transposes, 1.35, 700, 1200),
    Family(graph_families.casts, 1.3, 400, 1200),
    Family(graph_families.idioms, 1.15, 1400, 2000),
    Family(graph_families.neighbours, 1.4, 900, 1200),
    Family(graph_families.placements, 1.4, 600, 1000),
)
_MORE_COST = 4.5
_BASIC, _SHARE = 1.0, 40  # the cost of a probe of core ops; and one in so many, for each dtype
#: About how many graphs a case compiles at most. Small limits on a graph thus mean fewer probes.
_QUICK_GRAPHS, _MORE_GRAPHS = 16, 70
#: The full run takes one in `_AGAIN` of the quick probes again, with other memory and from their
#: binary, and compiles `_ALONE` of those each by itself.
_AGAIN, _ALONE = 4, 12


def probes_of(context: Context, family: Family, limit: float) -> Iterator[Probe]:
    """Those that the compiler claims, the cheapest first. The seed orders those that cost alike."""
    builder, language = ProbeBuilder(context, [context.seed]), language_of(context)
    wished = []
    for v in language.values():
        rng = random.Random(f"{context.seed} {family.wishes.__name__} {v.dtype}")
        scope = Scope(context, builder, language, v, rng, max(limit / v.cost, _BASIC))
        own = list(family.wishes(scope))
        # However much the first dtype has to try, each other one gets a share of the first turns.
        basic = [i for i, wish in enumerate(own) if wish.cost <= _BASIC] if v.cost > 1 else []
        early = set(rng.sample(basic, min(len(basic), family.quick_count // _SHARE)))
        for i, (cost, terms, fields) in enumerate(own):
            if (total := cost * (1 if i in early else v.cost)) <= limit:
                wished.append((total * rng.uniform(1, 1.15), terms, v, fields))
    for _, terms, v, fields in sorted(wished, key=lambda wish: wish[0]):
        if probe := builder.probe(terms, Setting(v.dtype, v.shape)._replace(**fields)):
            yield probe


def room(context: Context) -> int:
    """About how many probes one graph takes."""
    limits = context.device._plugin.compiler
    assert limits
    by_limits = (limits.max_nodes // 3 or limits.max_nodes, limits.max_operands // 2)
    return min(MOST_PROBES, *(n or MOST_PROBES for n in by_limits))


def quick_probes(context: Context, family: Family) -> list[Probe]:
    count = min(family.quick_count, _QUICK_GRAPHS * room(context))
    return list(itertools.islice(probes_of(context, family, family.quick_cost), count))


def _identity(probe: Probe) -> object:
    graph = probe.graph
    nodes = [(x.op.name, repr(x.attributes), x.inputs) for x in graph.nodes]
    return *nodes, graph.outputs, *((x.leaf.term.name, x.spec) for x in probe.feeds)


def _run(family: Family, is_quick: bool, context: Context) -> None:
    with graph_runs.opened(context) as compiler:
        probes, rng = quick_probes(context, family), random.Random(context.seed)
        run = functools.partial(graph_runs.run_probes, context, compiler)
        if is_quick:
            rng.shuffle(probes)  # so that few in one graph begin with the same node
            ran = run(probes, (PLAIN, HARD))
        else:
            done = set(map(_identity, probes))
            rest = (x for x in probes_of(context, family, _MORE_COST) if _identity(x) not in done)
            count = min(family.more_count, _MORE_GRAPHS * room(context))
            rng.shuffle(others := list(itertools.islice(rest, count)))
            ran = run(others, (PLAIN, HARD))
            again = rng.sample(probes, len(probes) // _AGAIN)
            ran += run(again, reloads=True)
            ran += sum(run([probe]) for probe in again[:_ALONE])
        if not ran:
            raise CaseUnsupported("the compiler claims no such graph")


for _family in FAMILIES:
    _add = functools.partial(add_case, timeout_factor=10, says=_family.wishes.__doc__)
    _add(f"graph/{_family.wishes.__name__}", _run, _family, True)
    _add(f"graph/more_{_family.wishes.__name__}", _run, _family, False, quick=False)
