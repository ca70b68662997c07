"""The profiler extension: complete records, their times, their ids and their bound."""

import contextlib
import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from device_sdk.abi import C, ffi, read_struct
from device_sdk.conformance.harness import executables, stall
from device_sdk.conformance.harness.context import Context
from device_sdk.conformance.harness.driver import MIB, Arena, RawDevice
from device_sdk.conformance.harness.registry import case_with, expect
from device_sdk.conformance.harness.result import CaseFailed, CaseUnsupported

_KINDS = ("DSDK_TRACE_KERNEL", "DSDK_TRACE_COPY", "DSDK_TRACE_RANGE", "DSDK_TRACE_COUNTER")
_AMPLE = 1 << 16  # records
#: How far two times may disagree: a driver may stamp work and read its clock by different means.
_SLACK_SECONDS = 200e-6


class Record(NamedTuple):
    kind: int
    name: str | None
    id: int
    start: int
    end: int


class Work(NamedTuple):
    """One call that queued something."""

    what: str
    kind: int
    id: int


class Session:
    """A device with its profiler, and work that has an id for each call."""

    def __init__(self, context: Context, device: RawDevice, ids: Iterator[int]) -> None:
        self.device, self.driver, self._ids = device, device.driver, ids
        self.table = self.driver.extension("PROFILER")
        if not self.table:
            raise CaseUnsupported("the plugin has no profiler")
        for slot in ("start", "stop", "collect", "read_clock"):
            expect(getattr(self.table, slot), f"the profiler table has no {slot}")
        self._data = context.noise(4096)
        self._memory = [device.allocate_with(self._data) for _ in range(2)]
        self.dropped = 0  # as the last collect said

    def start(self, capacity: int = _AMPLE) -> None:
        self.device.attempt("start", capacity, table=self.table).require("start", may_decline=True)

    def stop(self) -> None:
        self.device.call("stop", table=self.table)

    def clock(self) -> int:
        ticks = ffi.new("uint64_t *")
        self.device.call("read_clock", ticks, table=self.table)
        return int(ticks[0])

    def collect(self) -> list[Record]:
        records: list[Record] = []

        def receive(context: Any, address: Any) -> None:
            r = read_struct("dsdk_trace_record", address)
            name = ffi.string(r.name).decode(errors="replace") if r.name else None
            records.append(Record(r.kind, name, r.correlation_id, r.start, r.end))

        dropped = ffi.new("uint64_t *", 2**63)
        with Arena(self.driver.growth) as arena:
            collector = arena.struct("dsdk_collector", record=receive)
            self.device.call("collect", collector, dropped, table=self.table)
        expect(dropped[0] < 2**63, "collect did not set *dropped")
        self.dropped = dropped[0]
        for r in records:
            expect(r.kind < len(_KINDS), f"a record has the unknown kind {r.kind}")
            if r.kind > C.DSDK_TRACE_COPY:
                expect(r.name, f"a record of the kind {_KINDS[r.kind]} has no name")
            if r.kind != C.DSDK_TRACE_COUNTER:
                expect(r.start <= r.end, f"a record ends at {r.end}, before its start at {r.start}")
        return records

    def _copy(self, slot: str, stream: Any, *arguments: Any) -> Work:
        work = Work(slot, C.DSDK_TRACE_COPY, next(self._ids))
        self.device.call(slot, stream or self.device.stream, *arguments, correlation_id=work.id)
        return work

    def upload(self, stream: Any = None) -> Work:
        source = ffi.from_buffer(self.driver.keep(self._data))
        return self._copy("upload", stream, self._memory[0], 0, source, len(source))

    def large_uploads(self, count: int) -> Callable[[], list[Work]]:
        ballast = ffi.from_buffer(
            self.driver.keep(np.ones(self.device.usable_size(16 * MIB), np.uint8))
        )
        arguments = (self.device.allocate(len(ballast)), 0, ballast, len(ballast))
        return lambda: [self._copy("upload", None, *arguments) for _ in range(count)]

    def of_every_kind(self) -> Callable[[], list[Work]]:
        """Gets ready, and returns what queues each copy and launch that the plugin has."""
        calls = executables.simple_calls(self.device, (0,), kernels=3, graphs=1)
        launches = [(each, operands, each.workspace()) for each, operands in calls]
        first, second = self._memory
        target = ffi.from_buffer(self.driver.keep(self._data.copy()))

        def queue() -> list[Work]:
            queued = [self.upload()]
            for executable, operands, workspace in launches:
                graph = executable.graph
                what = f"launch of {graph.nodes[0]}" + " as a graph" * graph.compiled
                queued.append(Work(what, C.DSDK_TRACE_KERNEL, next(self._ids)))
                executable.attempt(operands, workspace, None, queued[-1].id).require("launch")
            for slot, source in (("copy", (first, 0)), ("fill", (7,))):
                with contextlib.suppress(CaseUnsupported):
                    queued.append(self._copy(slot, None, second, 0, *source, len(target)))
            return [*queued, self._copy("download", None, target, first, 0, len(target))]

        return queue


@contextlib.contextmanager
def _session(context: Context) -> Iterator[Session]:
    with context.driver() as driver:
        # Every bit of an id counts, and ids are not consecutive.
        yield Session(context, driver.open(), itertools.count(0xA5C3 << 48 | 77, 2**33 + 257))


def _own(work: Work, records: Iterable[Record]) -> list[Record]:
    return [r for r in records if r.id == work.id and r.kind <= C.DSDK_TRACE_COPY]


def _expect_exactly(queued: Sequence[Work], records: Sequence[Record], when: str = "") -> None:
    """Each call has its records, once, and no other call has any."""
    known = {0} | {work.id for work in queued}
    for r in records:
        message = f"a record has the id {r.id:#x}, which no recorded call had{when}"
        if r.id not in known:
            raise CaseFailed(message, "an id is mangled, or work is recorded that should not be")
    for work in queued:
        own = _own(work, records)
        if not own:
            raise CaseFailed(f"no record has the id of the {work.what}{when}", "a record is lost")
        wanted = _KINDS[work.kind]
        expect(any(r.kind == work.kind for r in own), f"the {work.what} has no {wanted} record")
        if any(count > 1 and r.end > r.start for r, count in Counter(own).items()):
            raise CaseFailed(f"the {work.what} has the same record twice", "a record is repeated")


@case_with("profiler", _session)
def complete(context: Context, session: Session) -> None:
    """Every launch and copy has a record of its kind, with its call's id, handed over once."""
    queue = session.of_every_kind()
    session.start()
    for stopping in (False, True):
        queued = queue() + queue()
        session.device.wait()
        if stopping:
            session.stop()
        records = session.collect()
        _expect_exactly(queued, records, ", after stop" * stopping)
        expect(not session.dropped, f"{session.dropped} records were dropped, with room to spare")
        _expect_exactly([], session.collect(), ", since the last collect")


def _ticks_per_second(session: Session, since: tuple[float, int]) -> float:
    time.sleep(max(since[0] + 0.02 - time.perf_counter(), 0))
    return (session.clock() - since[1]) / (time.perf_counter() - since[0])


@case_with("profiler", _session)
def times(context: Context, session: Session) -> None:
    """Records lie between readings of the clock around them, in the order of their stream."""
    large, queue = session.large_uploads(3), session.of_every_kind()
    session.start()
    origin = (time.perf_counter(), session.clock())
    rounds = []
    for _ in range(2):
        before, queued = session.clock(), large() + queue()
        session.device.wait()
        rounds.append((before, queued, session.clock()))
        time.sleep(0.005)  # a time taken in collect then lies outside
    session.stop()
    records = session.collect()
    _expect_exactly([work for _, queued, _ in rounds for work in queued], records)
    slack = 1 + int(_SLACK_SECONDS * _ticks_per_second(session, origin))
    for before, queued, after in rounds:
        spans = [
            (work.what, min(r.start for r in own), max(r.end for r in own))
            for work in queued
            for own in [_own(work, records)]
        ]
        for what, start, end in spans:
            if not before - slack <= start <= end <= after + slack:
                raise CaseFailed(
                    f"the {what} ran from {start} to {end}, but read_clock gave {before} "
                    f"before it was queued, and {after} after it had finished",
                    "records and read_clock use different clocks or units",
                )
        for (first, _, end), (second, start, _) in itertools.pairwise(spans):
            if start < end - slack:
                raise CaseFailed(
                    f"the {second} starts at {start}, but the {first} before it ends at {end}",
                    "a time is taken when work is queued, not when it runs",
                )
    took_time = any(r.end > r.start for r in records if r.kind == C.DSDK_TRACE_COPY)
    expect(took_time, "no copy took any time, not even one of megabytes")


@case_with("profiler", _session)
def clock(context: Context, session: Session) -> None:
    """The clock has any origin and rate, but a steady one, whether the device is busy or idle."""
    large = session.large_uploads(1)

    def reading() -> tuple[float, int, float]:
        tries = [(time.perf_counter(), session.clock(), time.perf_counter()) for _ in range(5)]
        rising = all(a[1] <= b[1] for a, b in itertools.pairwise(tries))
        expect(rising, "the clock went backwards")
        return min(tries, key=lambda each: each[2] - each[0])

    session.start()
    readings = [reading()]
    time.sleep(0.05)
    readings.append(reading())
    while time.perf_counter() < readings[-1][2] + 0.05:
        large()
        session.device.wait()
    readings.append(reading())
    session.stop()
    rates = []  # the least and the most that the readings allow, when idle and when busy
    for (a, first, b), (c, second, d) in itertools.pairwise(readings):
        expect(second > first, f"the clock went from {first} to {second} in {c - b:.3f} s")
        rates.append(((second - first - 1) / (d - a), (second - first + 1) / (c - b)))
    idle, busy = rates
    if max(idle[0], busy[0]) > 1.05 * min(idle[1], busy[1]):
        message = f"the clock made {idle[0]:.4g} ticks a second when idle, {busy[0]:.4g} when busy"
        raise CaseFailed(message, "the clock is not steady")


@case_with("profiler", _session)
def only_while_started(context: Context, session: Session) -> None:
    """Nothing is recorded before start or after stop, and start forgets older records."""
    queue = session.of_every_kind()
    for collecting in (True, False, True):
        queue()
        session.device.wait()
        session.start()
        queued = queue()
        session.device.wait()
        session.stop()
        queue()
        session.device.wait()
        if collecting:
            _expect_exactly(queued, session.collect(), ", between the last start and stop")


@case_with("profiler", _session)
def by_time_of_queuing(context: Context, session: Session) -> None:
    """What counts is whether work was queued between start and stop, not when it runs."""

    def scenario(confirm: Callable[[], None]) -> None:
        session.upload()
        session.start()
        queued = [session.upload(), session.upload()]
        session.stop()
        session.upload()
        confirm()
        session.device.wait()
        _expect_exactly(queued, session.collect(), ", behind a stalled stream")

    stall.behind_uploads(session.device, scenario)


@case_with("profiler", _session)
def capacity(context: Context, session: Session) -> None:
    """At most `capacity` records wait. The rest are counted, once, and collect makes room."""
    calls, room = 24, 5

    def round_of(count: int) -> tuple[list[Work], list[Record]]:
        queued = [session.upload() for _ in range(count)]
        session.device.wait()
        return queued, session.collect()

    session.start()
    one_for_each = len(round_of(calls)[1]) == calls
    session.stop()
    session.start(room)
    for _ in range(2):
        queued, records = round_of(calls)
        kept, dropped = len(records), session.dropped
        _expect_exactly([work for work in queued if _own(work, records)], records)
        expect(0 < kept <= room, f"{kept} records waited, with a capacity of {room}")
        if kept + dropped < calls or (one_for_each and kept + dropped > calls):
            message = f"of {calls} uploads, {kept} records were kept and {dropped} dropped"
            raise CaseFailed(message, "the count of dropped records is wrong")
    for _ in range(calls):
        session.upload()
    session.device.wait()
    session.stop()
    session.start()
    session.collect()
    expect(not session.dropped, f"{session.dropped} records were dropped before the last start")
    session.stop()


@case_with("profiler", _session)
def does_not_wait(context: Context, session: Session) -> None:
    """collect and read_clock return while work is queued, and its records come later."""
    device = session.device
    device.create_stream()
    for slot in ("collect", "read_clock"):
        waited = 0
        for count in (8, 32, 96):
            large = session.large_uploads(count)
            session.start()
            queued, marker, records = large(), device.record(), []
            was_busy = not device.is_done("wait_event", marker)
            if slot == "collect":
                records += session.collect()
            else:
                session.clock()
            is_busy = not device.is_done("wait_event", marker)
            device.wait()
            session.stop()
            _expect_exactly(queued, records + session.collect(), ", in two collects")
            waited += was_busy
            if is_busy:
                break
        else:
            if waited == 3:
                raise CaseFailed(f"{slot} returned only when the queued work was done", "a wait")
            raise CaseUnsupported(stall.NEVER_BUSY)


@case_with("profiler", _session)
def every_stream(context: Context, session: Session) -> None:
    """Streams are recorded whether they are older than start, newer, or gone before collect."""
    device = session.device
    streams = [device.stream, device.create_stream()]
    session.start()
    streams += [device.create_stream(), device.create_stream()]
    queued = []
    for stream in streams * 2:
        queued.append(session.upload(stream))
        device.wait(stream)
    device.destroy_stream(streams[-1])
    session.stop()
    _expect_exactly(queued, session.collect(), ", among four streams")


@case_with("profiler", _session)
def per_device(context: Context, first: Session) -> None:
    """Each device starts, stops and collects by itself, and may close with records waiting."""
    if (other := first.driver.open_other()) is None:
        raise CaseUnsupported("the plugin has one device that opens")
    second = Session(context, other, itertools.count(1000))
    first.start()
    ours = [first.upload()]
    second.upload()
    other.wait()
    second.start()
    theirs = [second.upload()]
    first.stop()
    theirs.append(second.upload())
    for session, queued in ((first, ours), (second, theirs)):
        first.device.wait()
        other.wait()
        _expect_exactly(queued, session.collect(), ", on this device")
    second.upload()
