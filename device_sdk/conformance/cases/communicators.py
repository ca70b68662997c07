"""Collectives among other work: order, groups, several communicators, time-outs and abort."""

import itertools
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from device_sdk import dtypes
from device_sdk.abi import C
from device_sdk.conformance.cases import profiler
from device_sdk.conformance.harness import executables, ranks, stall
from device_sdk.conformance.harness.collectives import Collective, CollectiveTest, record
from device_sdk.conformance.harness.communicators import (
    Communicator,
    Member,
    kept_member,
    new_member,
    succeeded,
)
from device_sdk.conformance.harness.driver import MIB, Answer, Arena, status_name
from device_sdk.conformance.harness.ranks import Team, WrongResult, rank_case
from device_sdk.conformance.harness.registry import expect
from device_sdk.conformance.harness.result import CaseFailed, CaseUnsupported

_OUT_OF_ORDER = "the stream's order is ignored"
_SHORT = 0.15  # seconds: a time-out that is meant to pass


def _accepted(team: Team) -> list[Collective]:
    accepted = list(kept_member(team).accepted.values())
    if not accepted:
        raise CaseUnsupported("every collective is declined")
    return accepted


def _finish(member: Member, conditions: str, fault: str = "") -> None:
    succeeded(member.outcome(), f"a collective{conditions}")
    for call in member.calls:
        call.download()
    member.device.wait()
    member.verify(fault, conditions)


def _ready(
    communicator: Communicator, collectives: list[Collective], salt: int = 0
) -> list[CollectiveTest]:
    calls = [communicator.prepare(what, [salt, i]) for i, what in enumerate(collectives)]
    for call in calls:
        call.upload()
    communicator.member.device.wait()
    return calls


@rank_case(2)
def not_idle(team: Team) -> None:
    """A plugin that connects ranks takes some collective."""
    if not kept_member(team).accepted:
        raise WrongResult("it declined every kind, dtype and reduction", "an idle extension")


def _while_stalled(member: Member, stalled: int, scenario: Callable[[], None]) -> None:
    """Runs `scenario` on all ranks, with the stream of one behind large uploads."""
    team = member.team
    if team.rank == stalled:

        def behind(confirm: Callable[[], None]) -> None:
            team.exchange("go")
            confirm()
            scenario()

        ending = ""
        try:
            stall.behind_uploads(member.device, behind)
        except CaseUnsupported as reason:
            ending = str(reason)
        team.exchange(ending)
    else:
        while (ending := team.exchange()[stalled]) == "go":
            scenario()
    if ending:
        raise CaseUnsupported(ending)


@rank_case(2)
def in_order(team: Team) -> None:
    """A collective waits for the work before it on its stream, and later work waits for it."""
    collectives, member = _accepted(team), kept_member(team)

    def scenario() -> None:
        for call in calls:
            call.upload()
            member.world.launch(call)
            call.download()
            call.upload(junk=True)
        succeeded(member.outcome(), "a collective on a stalled stream")

    # Whatever its role, a rank that is not stalled has to wait for one that is.
    varied = [what._replace(length=301, root=root) for what in collectives for root in (0, 1)]
    calls = [member.world.prepare(what, [i]) for i, what in enumerate(varied)]
    for call in calls:
        call.upload(junk=True)
    member.device.wait()
    try:
        _while_stalled(member, team.context.seed % 2, scenario)
    except CaseUnsupported:
        member.discard()
        raise
    member.verify(_OUT_OF_ORDER, ", behind a stalled stream")


class _Broadcast(NamedTuple):
    """Of a kernel's operand, in place, from rank 0."""

    memory: executables.Memory
    is_root: bool
    what: str = "broadcast"

    def records(self, arena: Arena) -> Iterator[Any]:
        memory = self.memory
        place = {"dst": memory.handle, "dst_offset": memory.offset, "count": memory.layout.size}
        if self.is_root:
            place |= {"src": memory.handle, "src_offset": memory.offset}
        yield record(arena, "broadcast", dtypes.float32, **place)


@rank_case(2, quick=False)
def between_kernels(team: Team) -> None:
    """A collective reads the result of the kernel before it, and the next kernel reads its own."""
    member = kept_member(team)
    device, broadcast = member.device, member.accepted.get("broadcast")
    if not broadcast or broadcast.dtype != dtypes.float32:
        raise CaseUnsupported("a broadcast of float32 is declined")
    for executable, sample in executables.simple_calls(device, (0,), kernels=None, graphs=None):
        ends = (sample.inputs[0] if sample.inputs else None, *sample.outputs)
        if len(ends) == 2 and all(x and x.layout.dtype == dtypes.float32 for x in ends):
            (expected,), workspace = executable.run(sample), executable.workspace()
            break
    else:
        raise CaseUnsupported("the plugin has no kernel from float32 to float32")
    agreed = True

    def scenario() -> None:
        """Only rank 0 makes the first result, and only it has the second kernel's input."""
        nonlocal agreed
        before, after = attempts.pop()
        if team.rank == 0:
            executable.launch(before, workspace)
        member.world.launch(_Broadcast(before.outputs[0], team.rank == 0))
        member.world.launch(_Broadcast(after.inputs[0], team.rank == 0))
        executable.launch(after, workspace)
        succeeded(member.outcome(), "a broadcast between kernels")
        for operands in (before, after):
            result = operands.outputs[0].inspect("the output", writable=True)
            agreed &= np.array_equal(result, expected, equal_nan=True)

    attempts: list[Any] = [
        [executables.Operands(device, sample.graph, sample.arrays) for _ in range(2)]
        for _ in stall.UPLOADS
    ]
    for _, after in attempts if team.rank else ():
        device.upload(after.inputs[0].handle, np.zeros_like(after.inputs[0].image))
    device.wait()
    _while_stalled(member, 0, scenario)
    if not all(verdicts := team.exchange(agreed)):
        message = f"rank {verdicts.index(False)} of 2: a broadcast between two launches of "
        raise WrongResult(f"{message}{sample.graph.nodes[0]} changed a result", _OUT_OF_ORDER)


@rank_case(3)
def back_to_back(team: Team) -> None:
    """Collectives that follow each other with no wait, while one rank lags, do not mix."""
    collectives, member = _accepted(team), kept_member(team)
    counts = itertools.cycle((3, 1500, 40, 1))
    varied = [
        what._replace(length=next(counts), root=root) for what in collectives for root in (0, 0, 2)
    ]
    for position, call in enumerate(_ready(member.world, varied)):
        if position % 3 == 0 and team.rank == 1:
            time.sleep(0.002)
        member.world.launch(call)
    _finish(member, ", among many with no wait between", "a buffer is reused too early")


@rank_case(3)
def groups(team: Team) -> None:
    """A group may mix kinds, and its structs may be larger and gone once launch returns."""
    collectives = _accepted(team)
    with new_member(team, growth=24) as member:
        varied = [
            what._replace(length=7 + 100 * root, root=root, layout=layout)
            for root, layout in enumerate(("apart", "in place", "offset"))
            for what in collectives
        ]
        member.world.launch(*_ready(member.world, varied))
        _finish(member, f", in a group of {len(varied)}", "part of a group is mishandled")


@rank_case(quick=False)
def ring(team: Team) -> None:
    """In a group, every rank sends and receives at once, more than a buffer holds, in any order."""
    member = kept_member(team)
    if not (send := member.accepted.get("send")):
        raise CaseUnsupported("every send is declined")
    count = min(team.exchange(member.device.usable_size(5 * MIB))) // send.dtype.itemsize - 201
    for sends_first in (True, False):
        size = count if sends_first else 3001
        calls = _ready(member.world, [send._replace(length=size, root=r) for r in range(team.size)])
        calls.sort(key=lambda call: (call.what.root == team.rank) != sends_first)
        member.world.launch(*calls)
        _finish(member, ", around a ring")


@rank_case(2)
def message_order(team: Team) -> None:
    """Sends arrive in their order, however each side groups them."""
    member = kept_member(team)
    if not (send := member.accepted.get("send")):
        raise CaseUnsupported("every send is declined")
    for grouping in range(3):  # on one rank, on the other, and on both
        calls = _ready(
            member.world, [send._replace(length=n) for n in (9, 9, 0, 2000, 9)], grouping
        )
        for group in [calls] if grouping != team.rank else [[call] for call in calls]:
            member.world.launch(*group)
        _finish(member, ", one of five in a row", "messages overtake each other")


@rank_case(3)
def several(team: Team) -> None:
    """A device belongs to communicators of other ranks and orders, and outlives some of them."""
    collectives = _accepted(team)
    with new_member(team) as member:
        orders = ((2, 0, 1), (0, 1), (2, 1), (0, 1, 2))
        joined = [member.join_some(order) for order in orders]
        own = {salt: each for salt, each in enumerate(joined) if each}
        streams = {
            salt: member.device.create_stream() if member.driver.streams else None for salt in own
        }
        for turn in range(2):
            chosen = [what._replace(length=33, root=turn) for what in collectives[turn::3]]
            calls = {salt: _ready(each, chosen, 4 * turn + salt) for salt, each in own.items()}
            for position, salt in itertools.product(range(len(chosen)), own):
                own[salt].launch(calls[salt][position], stream=streams[salt])
            for stream in streams.values():
                succeeded(member.outcome(stream), "a collective on one of several communicators")
            _finish(member, ", on one of several communicators", "communicators share state")
            if not turn:
                own.pop(0).destroy()


@rank_case(2)
def destroy_alone(team: Team) -> None:
    """destroy_communicator does not wait for the other ranks."""
    with new_member(team) as member:
        world, seconds = member.world, 0.0
        if team.rank == 1:
            began = time.monotonic()
            world.destroy()
            seconds = time.monotonic() - began
        expect(seconds < member.timeout, "destroy_communicator waited for the time-out")
        team.exchange()


@rank_case(2)
def late_rank(team: Team) -> None:
    """With the largest time-out, a collective waits for a rank that is late."""
    what = _accepted(team)[0]
    with new_member(team) as member:
        world = member.join(2**64 - 1)
        for late in range(2):
            (call,) = _ready(world, [what], late)
            time.sleep(0.02 * (team.rank == late))
            world.launch(call)
            _finish(member, ", with a late rank")


@rank_case(2, quick=False)
def recorded(team: Team) -> None:
    """A profiler records a group as DSDK_TRACE_KERNEL, with the id of its launch."""
    what, wanted = _accepted(team)[0], 0xA5C3 << 48 | 77
    with new_member(team) as member:
        session = profiler.Session(team.context, member.device, itertools.count(1))
        calls = _ready(member.world, [what])
        session.start()
        member.agree(member.world.attempt(calls, correlation_id=wanted), f"launch of {what}")
        succeeded(member.outcome(), what)
        session.stop()
        kinds = {each.kind for each in session.collect() if each.id == wanted}
        expect(C.DSDK_TRACE_KERNEL in kinds, f"{what} has no kernel record with its id")


def _dependent(team: Team) -> Collective:
    """A collective that ranks other than 0 cannot finish without it."""
    what = _accepted(team)[0]
    return what._replace(root=1) if what.kind == "reduce" else what


def _outcome(world: Communicator, call: CollectiveTest) -> Answer:
    answer = world.attempt([call])
    assert answer
    return answer if answer.status != C.DSDK_OK else world.member.outcome()


def _expect_failure(answer: Answer, what: str, fault: str) -> None:
    if answer.status != C.DSDK_FAILED:
        raise CaseFailed(f"{what} gave {status_name(answer.status)}, not DSDK_FAILED", fault)


def _join_briefly(member: Member) -> tuple[Communicator, float]:
    """With the shortest time-out in which the ranks manage to join."""
    team, seconds = member.team, _SHORT
    while seconds < member.timeout / 4:
        unique_id = member.shared_id()
        answer, world = member.attempt_to_join(unique_id, range(team.size), int(seconds * 1e9))
        if all(team.exchange(answer.status == C.DSDK_OK)):
            return world, seconds
        if answer.status == C.DSDK_OK:
            world.destroy()
        seconds *= 4
    return member.join(int(seconds * 1e9)), seconds


@rank_case(2)
def timeout(team: Team) -> None:
    """A collective that a rank stays away from fails at the time-out, and so do later ones."""
    what = _dependent(team)
    with new_member(team) as member:
        world, seconds = _join_briefly(member)
        first, second = _ready(world, [what, what])
        if team.rank == 1:
            began = time.monotonic()
            fault = "the time-out never fires"
            try:
                answer = _outcome(world, first)
            except CaseFailed as failure:
                raise CaseFailed(f"with a time-out of {seconds:g} s, {failure}", fault) from None
            _expect_failure(answer, f"{what}, without rank 0,", "a time-out is not reported")
            waited = time.monotonic() - began
            message = f"it gave up after {waited:.3g} s, with a time-out of {seconds:g} s"
            expect(seconds / 2 <= waited <= seconds + member.timeout, message)
        team.exchange()
        # The ranks are now one collective apart, so that this would pair the wrong ones.
        answer = _outcome(world, second)
        if team.rank == 1:
            _expect_failure(answer, "a collective after the time-out", "a failure does not last")
        team.exchange()


@rank_case(2, quick=False)
def join_timeout(team: Team) -> None:
    """A rank that joins alone fails at the time-out: in create_communicator, or at first use."""
    what = _dependent(team)
    with new_member(team) as member:
        unique_id = member.shared_id()
        if team.rank == 1:
            answer, world = member.attempt_to_join(unique_id, range(2), int(_SHORT * 1e9))
            if answer.status == C.DSDK_OK:
                answer = _outcome(world, *_ready(world, [what]))
            if answer.status != C.DSDK_TIMEOUT:
                _expect_failure(answer, "joining alone", "a time-out is not reported")
        team.exchange()


@rank_case(2)
def abort(team: Team) -> None:
    """abort makes this rank's waiting and later collectives fail, long before the time-out."""
    what = _dependent(team)
    with new_member(team) as member:
        world, driver = member.world, member.driver
        first, second = _ready(world, [what, what])
        if team.rank == 1:
            began, fault = time.monotonic(), "abort is ignored"
            if driver.core.threading == C.DSDK_THREADING_CONCURRENT:
                (timer := threading.Timer(0.02, world.abort)).start()  # launch itself may wait
                answer = _outcome(world, first)
                timer.join()
            elif driver.streams:
                world.launch(first)
                time.sleep(0.02)
                world.abort()
                answer = member.outcome()
            else:  # nothing can be unfinished while abort is called
                world.abort()
                answer = _outcome(world, first)
            _expect_failure(answer, f"{what}, aborted,", fault)
            _expect_failure(_outcome(world, second), "a collective after abort", fault)
            if time.monotonic() - began >= member.timeout:
                raise CaseFailed("an aborted collective failed only at its time-out", fault)
        team.exchange()


def _connected(team: Team) -> None:
    """After its collectives, every rank closes its device, leaks nothing and exits."""
    _accepted(team)


ranks.register("clean_exit", _connected, ranks.SIZES, quick=True, last=True)
