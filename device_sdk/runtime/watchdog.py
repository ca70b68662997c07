"""Ends a job whose ranks have lost each other, and says why, whatever the plugin's library says.

One thread watches the calls. Another talks to the store, which a cut link may block for ever.
"""

import atexit
import contextlib
import json
import os
import sys
import threading
import time
import zlib
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NoReturn

from device_sdk.errors import DeviceError, Error
from device_sdk.runtime.diagnosis import LogReport, Report, findings
from device_sdk.runtime.rendezvous import Store, fresh_prefix

_LOOK, _TALK = 0.05, 0.25  # seconds between looks at the calls, and at the store
_GRACE = 2.0  # seconds for a rank to answer an alarm, or to notice a failure
_HISTORY = 4096  # calls of a group
_SHOWN = 8  # findings
_CLOSING = 2**32  # is added to the count of alarms before the store ends


@dataclass(slots=True)
class LoggedCall:
    number: int
    digest: int  # of this call and all before it
    text: str
    since: float
    #: Set this once the call is launched. It raises `DeviceError` if the call has failed.
    is_done: Callable[[], bool] = lambda: False
    #: Whether the end of the job waits for it. A receive that nobody has waited for is not.
    is_owed: bool = True


class CallLog:
    """The calls that some ranks all make, in one order. It comes from `Watchdog.log`."""

    def __init__(
        self, name: str, ranks: Sequence[int], timeout: float, abort: Callable[[], None]
    ) -> None:
        self.name, self.ranks, self.timeout = name, list(ranks), timeout
        self._abort = abort
        self._history = deque([(0, 0, "")], _HISTORY)  # a call's number, digest and text
        self._pending: deque[LoggedCall] = deque()

    def add(self, text: str) -> LoggedCall:
        """Before a call is launched, by one thread at a time. Every rank gives the same text."""
        count, digest, _ = self._history[-1]
        call = LoggedCall(count + 1, zlib.crc32(text.encode(), digest), text, time.monotonic())
        self._history.append((call.number, call.digest, text))
        self._pending.append(call)
        return call

    def abandon(self) -> None:
        """Aborts the calls that have not finished, if any, without that being a failure."""
        pending, self._pending = self._pending, deque()
        if pending:
            self._abort()

    def _problem(self) -> str | None:
        pending = self._pending
        while pending:
            call, now = pending[0], time.monotonic()
            where = f"{call.text}, which is call {call.number} of {self.name},"
            try:
                if not call.is_done():
                    late = now - call.since > self.timeout
                    return f"{where} timed out after {self.timeout:g} s" if late else None
            except DeviceError as error:
                return f"{where} failed: {error}" if pending is self._pending else None
            except Error:  # of another op on its stream, which the program hears of
                pass
            pending.popleft()
            if pending:
                pending[0].since = now
        return None

    def _report(self) -> LogReport:
        history, pending = self._history.copy(), self._pending.copy()
        texts: dict[str, int] = {}
        latest = [texts.setdefault(text, len(texts)) for number, _, text in history if number]
        count, digest, _ = history[-1]
        waiting = pending[0].number if pending else None
        return LogReport(
            ranks=self.ranks,
            count=count,
            digest=digest,
            texts=list(texts),
            latest=latest,
            waiting=waiting,
        )

    def _contradicts(self, count: int, digest: int) -> bool:
        history = self._history.copy()
        place = count - history[0][0]
        return 0 <= place < len(history) and history[place][1] != digest


class Watchdog:
    """One rank's watch over a job. Every rank of the job that communicates has one.

    When a call fails or times out, or the ranks' calls differ, all ranks print the diagnosis and
    abort their calls. A process that neither closes its watchdog then, nor exits, is ended with
    status 1: after 2 s if it shows no sign of communicating, and otherwise after its time-out.
    `hosts_store` says that the store ends with this process.
    """

    def __init__(self, store: Store, rank: int, *, hosts_store: bool = False) -> None:
        self._store, self._rank, self._hosts_store = store, rank, hosts_store
        self._prefix, self._process = fresh_prefix(store, "watchdog", rank), os.getpid()
        self._logs: dict[str, CallLog] = {}
        self._lock = threading.Lock()
        self._cause: str | None = None  # of an alarm that began here
        self._end: str | None = None
        self._reports: dict[int, Report] = {}
        self._published = ""
        self._heard = 0.0  # when the last report came
        self._diagnosis = ""
        self._is_told = False  # whether the program has had the diagnosis raised
        self._alarmed, self._asked, self._diagnosed = (threading.Event() for _ in range(3))
        self._closed, self._stirred = threading.Event(), threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._talker = threading.Thread(target=self._talk, name="watchdog-store", daemon=True)
        self._talker.start()
        self._watcher.start()
        _watchdogs.append(self)

    def log(
        self,
        name: str,
        ranks: Sequence[int],
        timeout: float,
        abort: Callable[[], None],
    ) -> CallLog:
        """Watches another group, whose `ranks` all give it one `name`, such as "group 2".

        `abort` makes its calls fail.
        """
        with self._lock:
            while name in self._logs:
                name += "'"
            log = CallLog(name, ranks, timeout, abort)
            self._logs = self._logs | {name: log}  # a copy, since the threads read it
        return log

    @property
    def has_failed(self) -> bool:
        return self._alarmed.is_set()

    def fail(self, cause: str) -> None:
        """Raises the alarm on all ranks, unless it has been raised."""
        with self._lock:
            if not self._alarmed.is_set():
                self._cause = cause
                self._say(cause)  # now, since a launcher may end this process before the diagnosis
                self._raise_alarm()

    def check(self) -> None:
        """If the job has failed, waits for the diagnosis, and raises it as a `DeviceError`."""
        if self._alarmed.is_set():
            self._is_told = True
            self._diagnosed.wait()
            raise DeviceError(self._diagnosis)

    def settle(self, logs: Sequence[CallLog]) -> None:
        """Waits for the calls that are owed, or for a failure, and abandons the others."""
        self._look()
        while not self.has_failed and any(x.is_owed for log in logs for x in log._pending.copy()):
            time.sleep(0.002)
            self._look()
        if not self.has_failed:
            for log in logs:
                log.abandon()

    def close(self, error: BaseException | None = None) -> None:
        """Leaves the job. It raises a failure that `check` has not raised yet.

        If the program is ending with an `error`, this neither waits for calls nor raises.
        """
        if self._closed.is_set():
            return
        logs = list(self._logs.values())
        self.settle([] if error else logs)
        self._end = f"it raised {type(error).__name__}: {error}" if error else "it has left the job"
        self._stirred.set()
        self._asked.wait(2 * _GRACE)
        with self._lock:
            self._closed.set()
        self._watcher.join()
        self._talker.join(_GRACE)
        _watchdogs.remove(self)
        for log in logs:
            log.abandon()
        if not (error or self._is_told):
            self.check()

    # ---- The thread that watches -------------------------------------------------------------

    def _say(self, text: str) -> None:
        with contextlib.suppress(OSError, ValueError):
            sys.stderr.write(f"device-sdk: rank {self._rank}: {text}\n")
            sys.stderr.flush()

    def _raise_alarm(self) -> None:
        self._alarmed.set()
        self._stirred.set()
        if self._closed.is_set():  # nobody is left to diagnose
            self._diagnosis = self._cause or "another rank has failed"
            self._diagnosed.set()

    def _look(self) -> None:
        with self._lock:
            problems = [log._problem() for log in self._logs.values()]
        if problem := next(filter(None, problems), None):
            self.fail(problem)

    def _watch(self) -> None:
        while not (self._closed.is_set() or self._alarmed.wait(_LOOK)):
            self._look()
        if not self._alarmed.is_set():
            return
        self._heard = time.monotonic()
        while not self._asked.wait(_LOOK) and time.monotonic() < self._heard + _GRACE:
            pass
        reports = {self._rank: self._report()} | self._reports
        causes = [f"on rank {n}, {x['cause']}" for n, x in sorted(reports.items()) if x["cause"]]
        cause = self._cause or next(iter(causes), "another rank has failed")
        lines = [f"the job has failed: {cause}", *findings(reports)[:_SHOWN]]
        if self._rank not in self._reports:
            lines.insert(1, "the job's store does not answer, so no other rank can")
        self._diagnosis = "\n  ".join(lines)
        self._say(self._diagnosis)
        self._diagnosed.set()
        waits = [log.timeout for log in self._logs.values() if log._pending]
        for log in self._logs.values():
            with contextlib.suppress(Error):
                log._abort()
        if self._closed.wait(max([_GRACE, *waits])):
            return
        if not (self._is_told and self._closed.wait(max(x.timeout for x in self._logs.values()))):
            self._say("ending the process, which has not reacted to the failure")
            _end_process()

    # ---- The thread that talks to the store --------------------------------------------------

    def _report(self) -> Report:
        logs = {name: log._report() for name, log in self._logs.items()}
        return Report(cause=self._cause, end=self._end, logs=logs)

    def _add(self, key: str, amount: int) -> int:
        return self._store.add(self._prefix + key, amount)

    def _publish(self, subject: str, text: str) -> None:
        self._store.set(f"{self._prefix}{subject}/{self._rank}", text)
        self._add(f"{subject}/{self._rank}/is", 1)

    def _fetch(self, subject: str, rank: int) -> bytes | None:
        is_set = self._add(f"{subject}/{rank}/is", 0)
        return self._store.get(f"{self._prefix}{subject}/{rank}") if is_set else None

    def _compare(self) -> None:
        """A library may not notice that calls differ. Of two neighbours, the further one does."""
        logs = self._logs
        marks = json.dumps({name: log._history[-1][:2] for name, log in logs.items()})
        if marks == self._published and not any(log._pending for log in logs.values()):
            return
        self._publish("marks", marks)
        self._published = marks
        neighbours = {
            log.ranks[(log.ranks.index(self._rank) + step) % len(log.ranks)]
            for log in logs.values()
            for step in (-1, 1)
        }
        for rank in sorted(neighbours - {self._rank}):
            for name, (count, digest) in json.loads(self._fetch("marks", rank) or "{}").items():
                if name in logs and logs[name]._contradicts(count, digest):
                    self.fail(f"the calls of {name} differ from those of rank {rank}")

    def _ask(self) -> None:
        self._add("alarms", 1)
        self._look()
        self._publish("report", json.dumps(own := self._report()))
        self._reports = {self._rank: own}
        silent = {rank for log in self._logs.values() for rank in log.ranks} - {self._rank}
        while silent and not self._diagnosed.wait(_LOOK):
            for rank in sorted(silent):
                if (report := self._fetch("report", rank)) is not None:
                    self._reports = self._reports | {rank: json.loads(report)}
                    self._heard = time.monotonic()
                    silent.remove(rank)

    def _converse(self) -> None:
        is_last = False
        while not (is_last or self._alarmed.is_set()):
            self._stirred.wait(_TALK)
            alarms = self._add("alarms", 0)
            if is_last := self._end is not None or alarms >= _CLOSING:
                self._published = ""
            if alarms % _CLOSING:
                with self._lock:
                    self._raise_alarm()
            self._compare()
        if self._alarmed.is_set():
            self._ask()
        elif self._end is not None:
            self._publish("report", json.dumps(self._report()))

    def _talk(self) -> None:
        try:
            # Without the store the calls are still watched, and no other rank answers.
            with contextlib.suppress(RuntimeError, OSError):
                self._add("talkers", 1)
                self._converse()
                self._add("talkers", -1)
                self._asked.set()
                if self._hosts_store:
                    self._outlast_talkers()
        finally:
            self._asked.set()

    def _outlast_talkers(self) -> None:
        self._add("alarms", _CLOSING)
        limit = time.monotonic() + _GRACE / 2
        while self._add("talkers", 0) and time.monotonic() < limit:
            time.sleep(0.01)


def _end_process() -> NoReturn:
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
    os._exit(1)


_watchdogs: list[Watchdog] = []


# Registered on import, so that the exit handlers of the application, which come later, run first.
@atexit.register
def _close_all() -> None:
    for watchdog in [each for each in _watchdogs if each._process == os.getpid()]:
        with contextlib.suppress(DeviceError):  # it has been printed
            watchdog.close(getattr(sys, "last_value", None))
        if watchdog.has_failed:
            _end_process()
