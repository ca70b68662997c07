"""One rank's device and communicators, through the plugin's collective table."""

import contextlib
import functools
import itertools
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from device_sdk import dtypes
from device_sdk.abi import C, ffi
from device_sdk.conformance.harness.collectives import (
    KINDS,
    REDUCING,
    REDUCTIONS,
    Collective,
    CollectiveTest,
)
from device_sdk.conformance.harness.driver import CANARY, Answer, Arena, Driver
from device_sdk.conformance.harness.ranks import Team, WrongResult
from device_sdk.conformance.harness.registry import expect
from device_sdk.conformance.harness.result import CaseFailed, CaseUnsupported

#: The commonest first.
DTYPES = (dtypes.float32, *(dtype for dtype in dtypes.REAL if dtype != dtypes.float32))


def every_collective(kinds: Iterable[str] = KINDS) -> Iterator[Collective]:
    """Each kind, dtype and reduction: all that a plugin may decline by."""
    for kind, dtype in itertools.product(kinds, DTYPES):
        for reduction in REDUCTIONS if kind in REDUCING else ("",):
            yield Collective(kind, dtype, reduction)


def succeeded(answer: Answer, what: object) -> None:
    if answer.status != C.DSDK_OK:
        raise CaseFailed(f"{what} gave {answer}")


class Member:
    """A rank with its device. Ranks take the plugin's devices in turn, from the one under test."""

    def __init__(self, team: Team, driver: Driver) -> None:
        self.team, self.driver = team, driver
        self.table = driver.extension("COLLECTIVE")
        step = team.rank % driver.device_count
        self.device = (driver.open_other(step) if step else None) or driver.open()
        #: Seconds for which the plugin is told to wait for another rank.
        self.timeout = team.context.timeout / 4
        self.calls: list[CollectiveTest] = []  # whose host memory queued work may be using

    def unique_id(self) -> bytes:
        size = self.table.unique_id_bytes
        written = ffi.new("char[]", bytes([CANARY]) * (size + 256))
        answer = self.device.attempt("create_unique_id", written, table=self.table)
        if answer.status == C.DSDK_UNSUPPORTED:
            raise CaseUnsupported(f"create_unique_id: {answer.text}")
        succeeded(answer, "create_unique_id")
        whole: bytes = ffi.unpack(written, size + 256)
        expect(set(whole[size:]) == {CANARY}, "create_unique_id wrote past unique_id_bytes")
        return whole[:size]

    def shared_id(self, maker: int = 0) -> bytes:
        own: list[str] = []
        if self.team.rank == maker:
            try:
                own = [self.unique_id().hex(), ""]
            except CaseUnsupported as reason:
                own = ["", str(reason)]
        text, declined = self.team.exchange(own)[maker]
        if declined:
            raise CaseUnsupported(declined)
        return bytes.fromhex(text)

    def attempt_to_join(
        self, unique_id: bytes, ranks: Sequence[int], timeout_ns: int
    ) -> tuple[Answer, "Communicator"]:
        """On this rank alone. The communicator exists only if the answer is a success."""
        handle, rank = ffi.new("dsdk_communicator **"), ranks.index(self.team.rank)
        with Arena(self.driver.growth) as arena:
            membership = arena.struct("dsdk_membership", unique_id=unique_id, timeout_ns=timeout_ns)
            membership.rank, membership.rank_count, membership.machine_count = rank, len(ranks), 1
            answer = self.device.attempt(
                "create_communicator", membership, handle, table=self.table
            )
        communicator = Communicator(self, handle[0], rank, len(ranks))
        if answer.status == C.DSDK_OK:
            self.device.executables.append(communicator.destroy)
        return answer, communicator

    def agree(self, answer: Answer | None, what: object) -> None:
        """Raises unless all ranks that have an answer succeeded. They may all decline."""
        declined = answer and answer.status == C.DSDK_UNSUPPORTED
        if answer and not declined:
            succeeded(answer, what)
        reasons = self.team.exchange(answer and (answer.text or "declined") * bool(declined))
        if refusers := [rank for rank, reason in enumerate(reasons) if reason]:
            if "" in reasons:
                message = f"{what}: rank {refusers[0]} declined, but not rank {reasons.index('')}"
                raise CaseFailed(message, "ranks decline differently")
            raise CaseUnsupported(reasons[refusers[0]])

    def join_some(
        self, ranks: Sequence[int], timeout_ns: int | None = None
    ) -> "Communicator | None":
        """Every rank calls this. Those that are listed join, and are numbered in that order."""
        unique_id, answer, communicator = self.shared_id(ranks[0]), None, None
        if self.team.rank in ranks:
            timeout_ns = timeout_ns or int(self.timeout * 1e9)
            answer, communicator = self.attempt_to_join(unique_id, ranks, timeout_ns)
        self.agree(answer, "create_communicator")
        return communicator

    def join(self, timeout_ns: int | None = None) -> "Communicator":
        communicator = self.join_some(range(self.team.size), timeout_ns)
        assert communicator
        return communicator

    def outcome(self, stream: Any = None) -> Answer:
        """Of the stream's work so far."""
        deadline, device = time.monotonic() + 2 * self.timeout, self.device
        while self.driver.streams:
            answer = device.attempt("wait_stream", stream or device.stream, 50_000_000)
            if answer.status != C.DSDK_TIMEOUT:
                return answer
            self.team.look_for_failures()
            if time.monotonic() > deadline:
                message = f"its stream was still busy after {2 * self.timeout:g} s"
                raise CaseFailed(message, "a hang")
        return Answer(C.DSDK_OK, "")

    def discard(self) -> None:
        while self.calls:
            self.calls.pop().release()

    def verify(self, fault: str = "", conditions: str = "") -> None:
        """Every rank calls this once its calls are downloaded. It judges and releases them."""
        own = None
        for call in self.calls:
            if not own and (failure := call.failure()):
                own = [f"{call.what}{conditions}: {failure}", fault or failure.fault]
        digests = {c.name: [digest, str(c.what)] for c in self.calls if (digest := c.digest)}
        self.discard()
        everyone = self.team.exchange([own, digests])
        for rank, (found, _) in enumerate(everyone):
            if found:
                raise WrongResult(f"rank {rank} of {self.team.size}: {found[0]}", found[1])
        first: dict[str, int] = {}
        for rank, (_, digests) in enumerate(everyone):
            for name, (digest, what) in digests.items():
                if first.setdefault(name, digest) != digest:
                    message = f"rank {rank} of {self.team.size}: {what}: other ranks got other bits"
                    raise WrongResult(message, "ranks reduce in different orders")

    @functools.cached_property
    def world(self) -> "Communicator":
        return self.join()

    @functools.cached_property
    def accepted(self) -> dict[str, Collective]:
        """For each kind that the plugin takes, the first dtype and reduction in which it does."""
        found, world = {}, self.world
        for kind in KINDS:
            for what in every_collective([kind]):
                with contextlib.suppress(CaseUnsupported):
                    world.execute(what, [0], may_decline=True)
                    self.discard()
                    found[kind] = what
                    break
        return found


class Communicator:
    def __init__(self, member: Member, handle: Any, rank: int, size: int) -> None:
        self.member, self.handle, self.rank, self.size = member, handle, rank, size

    def prepare(self, what: Collective, entropy: Sequence[int]) -> CollectiveTest:
        """A call with its memory, which `Member.verify` will judge. `entropy` also names it."""
        member = self.member
        seeds = [*member.team.context.entropy(), self.size, *entropy]
        call = CollectiveTest(member.device, what, self.rank, self.size, seeds)
        member.calls.append(call)
        return call

    def attempt(
        self, calls: Iterable[Any], stream: Any = None, correlation_id: int = 0
    ) -> Answer | None:
        """Launches one group, unless this rank has no part in it."""
        device, table = self.member.device, self.member.table
        with Arena(device.driver.growth) as arena:
            records = [record for call in calls for record in call.records(arena)]
            if not records:
                return None
            listed = arena.array("dsdk_collective *", records)
            arguments = (stream or device.stream, self.handle, listed, len(records))
            return device.attempt("launch", *arguments, table=table, correlation_id=correlation_id)

    def launch(self, *calls: Any, stream: Any = None) -> None:
        if answer := self.attempt(calls, stream):
            succeeded(answer, f"launch of {calls[0].what}" + " and more" * (len(calls) > 1))

    def execute(
        self, what: Collective, entropy: Sequence[int], *, may_decline: bool
    ) -> CollectiveTest:
        """One collective by itself, on an idle stream."""
        member, call = self.member, self.prepare(what, entropy)
        call.upload()
        member.device.wait()
        try:
            if may_decline:
                member.agree(self.attempt([call]), f"launch of {what}")
            else:
                self.launch(call)
        except CaseUnsupported:
            member.discard()
            raise
        succeeded(member.outcome(), what)
        return call

    def run(self, what: Collective, entropy: Sequence[int], *, may_decline: bool = False) -> None:
        """Executes it, and verifies every rank's result."""
        self.execute(what, entropy, may_decline=may_decline).download()
        self.member.device.wait()
        self.member.verify()

    def abort(self) -> None:
        self.member.device.invoke("abort", self.handle, table=self.member.table)

    def destroy(self) -> None:
        self.member.device.executables.remove(self.destroy)
        self.member.device.invoke("destroy_communicator", self.handle, table=self.member.table)


@contextlib.contextmanager
def new_member(team: Team, growth: int = 0) -> Iterator[Member]:
    """With a new instance of the plugin, which must leak nothing."""
    with team.context.driver(growth) as driver:
        member = Member(team, driver)
        driver.keep(member)  # so that its calls outlive a failure
        try:
            yield member
        except WrongResult as error:
            wrong = error  # no work is in flight, so the instance can be closed
        else:
            return
    raise wrong


def kept_member(team: Team) -> Member:
    """One that cases share, since a vendor's library may take seconds to connect."""
    if team.size not in team.kept:
        stack = contextlib.ExitStack()
        team.kept[team.size] = stack.enter_context(new_member(team)), stack
    member: Member = team.kept[team.size][0]
    return member
