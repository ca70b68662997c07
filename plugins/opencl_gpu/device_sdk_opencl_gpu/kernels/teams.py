"""Divides a reduction among work-items: the Python side of `TeamPlan` in teams.cl."""

import dataclasses
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from device_sdk.plugin import Call, Executable
from device_sdk_opencl_gpu.kernels import sources, steps
from device_sdk_opencl_gpu.kernels.space import (
    Axis,
    Space,
    ceil_div,
    distance,
    power_of_two,
    simplify,
)
from device_sdk_opencl_gpu.kernels.steps import Ints, Step
from device_sdk_opencl_gpu.runtime.device import OpenCLDevice, Program

FOLDS = ("sum", "prod", "max", "min")
CONSTANTS = sources.numbered("FOLD", FOLDS)

NEIGHBORS = 32  # work-items whose reads a GPU merges
_MOST_SHARES = 256
_LONGEST_CHAIN = 4096  # turns of one item, past which rounding errors call for more shares
_SHORTEST_CHAIN = {"gpu": 8, "cpu": 2048}  # turns of one item that are worth a second launch


@dataclass(frozen=True)
class Teams:
    program: Program
    outputs: Space
    terms: Space
    across: bool
    members: int
    turns: int
    shares: int = 1
    reads_partials: bool = False

    @property
    def items(self) -> int:
        return self.outputs.runs * self.shares * self.members

    def fields(self) -> list[int]:
        share = ceil_div(self.turns, self.shares)
        own = [self.across, self.members, self.turns, share, self.shares, self.reads_partials]
        return self.outputs.fields() + self.terms.fields() + own


def form(
    program: Program, axes: Sequence[Axis], reduced: Collection[int], *, width: int, lead: int = 0
) -> Teams:
    """Teams that each have all the terms of their outputs. They read the slot `lead` in order."""
    kept = simplify((a for i, a in enumerate(axes) if i not in reduced), lead)
    folded = simplify((axes[i] for i in sorted(reduced)), lead)
    if min(kept[0].extent, folded[0].extent) < 4:  # too short to fill a vector
        across = kept[0].extent > folded[0].extent
    else:
        across = distance(kept[0], lead) < distance(folded[0], lead)
    outputs, terms = Space(kept, width if across else 1), Space(folded, 1 if across else width)
    members = power_of_two(terms.runs)
    if across:
        wanted = power_of_two(program.profile.parallelism // outputs.runs)
        room = program.group // min(power_of_two(outputs.runs), NEIGHBORS, program.group)
        members = min(members, wanted, room)
    return Teams(program, outputs, terms, across, min(members, program.group), terms.runs)


def split(teams: Teams) -> Teams:
    """With the terms in several shares, where that pays."""
    chain = teams.turns // teams.members
    wanted = max(teams.program.profile.parallelism // teams.items, chain // _LONGEST_CHAIN)
    shares = min(wanted, chain // _SHORTEST_CHAIN[teams.program.profile.variant], _MOST_SHARES)
    if shares < 2:
        return teams
    # Counted again, so that no share is empty.
    return dataclasses.replace(teams, shares=ceil_div(teams.turns, ceil_div(teams.turns, shares)))


def workspace_size(teams: Teams) -> int:
    """Room for a vector of the widest type as each partial result."""
    return 0 if teams.shares == 1 else teams.shares * teams.outputs.runs * teams.program.width * 8


def passes(teams: Teams, name: str, operands: Ints, plan: Ints) -> list[Step]:
    """One launch or two. The workspace follows `operands`, and `plan` follows the TeamPlan."""
    launches = [first := split(teams)]
    if first.shares > 1:
        members = min(teams.members, power_of_two(first.shares))
        launches.append(
            dataclasses.replace(teams, members=members, turns=first.shares, reads_partials=True)
        )
    operands = (*operands, steps.WORKSPACE)
    return [steps.step(t.program, name, t.items, operands, [*t.fields(), *plan]) for t in launches]


def reduction(
    device: OpenCLDevice, call: Call, teams: Teams, name: str, operands: Ints, plan: Ints
) -> Executable:
    """An executable that is just the `passes`."""
    made = passes(teams, name, operands, plan)
    return steps.executable(device, call, made, workspace_size(split(teams)))
