"""Runs one case in several processes. The worker is rank 0, and the others are forks of it."""

import contextlib
import functools
import gc
import json
import select
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TextIO

from device_sdk.conformance.harness.context import Context
from device_sdk.conformance.harness.process import Worker, WorkerDied
from device_sdk.conformance.harness.registry import CASES, Case
from device_sdk.conformance.harness.result import CaseFailed, CaseUnsupported
from device_sdk.conformance.harness.waivers import Config
from device_sdk.errors import Error

AREA = "collectives"
SIZES = (2, 3)
ABSENT = "the plugin has no collectives"
_forks: list[Worker] = []  # the ranks from 1 on


class WrongResult(CaseFailed):
    """Raised on every rank at once, with no work in flight. So the processes can go on."""

    taints_worker = False


class Team:
    """One rank's line to the others, which does not pass through the plugin."""

    def __init__(self, context: Context, rank: int) -> None:
        self.context, self.rank, self.size = context, rank, 0
        #: By the number of ranks: what cases keep for later ones, and what releases that.
        self.kept: dict[int, tuple[Any, contextlib.ExitStack]] = {}

    def exchange(self, value: Any = None) -> list[Any]:
        """Waits for every rank, and returns their values."""
        raise NotImplementedError

    def look_for_failures(self, seconds: float = 0) -> None:
        """Rank 0 raises if another has failed, so as not to wait for it in vain."""

    def forget(self) -> None:
        """Releases what is kept for this number of ranks."""
        if kept := self.kept.pop(self.size, None):
            kept[1].close()

    def forget_all(self) -> None:
        while self.kept:
            self.kept.popitem()[1][1].close()

    def play(self, case: str, size: int) -> None:
        self.size = size
        self.context.start(case)
        try:
            RANK_CASES[case](self)
        except WrongResult:
            self.forget()  # the plugin may have lost step
            raise


class _Leader(Team):
    def __init__(self, context: Context) -> None:
        super().__init__(context, 0)
        self._used = 0  # how many of them have had a case
        self._early: dict[int, Any] = {}  # messages that have been read, but not yet awaited

    @contextlib.contextmanager
    def _talking_to(self, rank: int) -> Iterator[Worker]:
        try:
            yield _forks[rank - 1]
        except WorkerDied as death:
            message = f"rank {rank} of {self.size}: {death}"
            raise _PeerFailed(message, death.fault, death.details) from None

    def _read(self, rank: int) -> Any:
        with self._talking_to(rank) as peer:
            message = peer.receive()
        if "failed" in message:
            raise _PeerFailed(f"rank {rank} of {self.size}: {message['failed']}", message["fault"])
        return message

    def _await(self, key: str) -> list[Any]:
        values = []
        for rank in range(1, self.size):
            message = self._early.pop(rank, None) or self._read(rank)
            if key not in message:
                raise CaseFailed(f"rank {rank} took another course: {message}")
            values.append(message[key])
        return values

    def exchange(self, value: Any = None) -> list[Any]:
        values = [value, *self._await("value")]
        for peer in _forks[: self.size - 1]:
            peer.send(values)
        return values

    def look_for_failures(self, seconds: float = 0) -> None:
        for rank, peer in enumerate(_forks[: self.size - 1], 1):
            if rank not in self._early and peer.has_answered(seconds):
                self._early[rank] = self._read(rank)

    def run(self, case: str, size: int) -> None:
        self.size, self._used = size, max(self._used, size - 1)
        with self._ending_on_failure():
            for peer in _forks[: size - 1]:
                peer.send([case, size])
            self.exchange()
            try:
                self.play(case, size)
            except (CaseUnsupported, WrongResult):
                self._await("ended")
                raise
            self._await("ended")

    @contextlib.contextmanager
    def _ending_on_failure(self) -> Iterator[None]:
        try:
            try:
                yield
            except (WrongResult, _PeerFailed):
                raise
            except CaseFailed as failure:
                self.look_for_failures(0.05)  # which would be the cause
                message = f"rank 0 of {self.size}: {failure}"
                raise CaseFailed(message, failure.fault, failure.details) from None
        except (CaseUnsupported, WrongResult):
            raise
        except BaseException:
            self._end()
            raise

    def dismiss(self) -> None:
        """Every rank releases what it has kept, and the others exit."""
        self.size = self._used + 1
        with self._ending_on_failure():
            for peer in _forks[: self._used]:
                peer.send(None)
            self.forget_all()
            self._await("ended")
            for rank in range(1, self.size):
                with self._talking_to(rank) as peer:
                    peer.finish()
        self._end()

    def _end(self) -> None:
        self._early, self._used = {}, 0
        while _forks:
            _forks.pop().close()


class _PeerFailed(CaseFailed):
    pass


class _Follower(Team):
    def __init__(self, context: Context, rank: int, answers: TextIO, orders: TextIO) -> None:
        super().__init__(context, rank)
        self._answers, self._orders = answers, orders

    def _say(self, **message: Any) -> None:
        print(json.dumps(message), file=self._answers)

    def exchange(self, value: Any = None) -> list[Any]:
        self._say(value=value)
        values: list[Any] = json.loads(self._orders.readline())
        return values

    def serve(self) -> None:
        try:
            while task := json.loads(self._orders.readline()):
                self.exchange()
                ending = "passed"
                try:
                    self.play(*task)
                except (CaseUnsupported, WrongResult) as shared:
                    ending = str(shared)
                self._say(ended=ending)
            self.forget_all()
            self._say(ended="dismissed")
        except (CaseFailed, Error) as failure:
            self._say(failed=str(failure), fault=getattr(failure, "fault", ""))
            self._orders.read()  # its work may still be running, so it waits to be killed


def fork(settings: Mapping[str, Any], answers: int) -> int:
    """Makes the other ranks, before the plugin is loaded. Each process gets its own rank back."""
    gc.freeze()  # so that a collection does not copy their pages
    for rank in range(1, max(SIZES)):
        if not (peer := Worker.fork(settings["timeout"], answers, _forks)):
            return rank
        _forks.append(peer)
    return 0


def follow(settings: Mapping[str, Any], rank: int, answers: TextIO) -> None:
    with open(0, closefd=False) as orders:  # sys.stdin may hold what rank 0 was sent
        select.select([orders], [], [])  # a rank that is never needed loads no plugin
        _Follower(Context(settings, Config()), rank, answers, orders).serve()


RankCase = Callable[[Team], None]
RANK_CASES: dict[str, RankCase] = {}


@functools.cache
def _leader(context: Context) -> _Leader:
    return _Leader(context)


@functools.cache
def _has_extension(context: Context) -> bool:
    with context.driver() as driver:
        return driver.extension("COLLECTIVE") is not None


def require_extension(context: Context) -> None:
    if not _has_extension(context):
        raise CaseUnsupported(ABSENT)


def dismiss(context: Context) -> None:
    _leader(context).dismiss()


def register(
    name: str, function: RankCase, sizes: Sequence[int], *, quick: bool, last: bool = False
) -> None:
    """The case runs `function` on every rank, for each number of ranks that the plugin takes.

    The `last` one also dismisses the ranks.
    """
    case = f"{AREA}/{name}"

    def lead(context: Context) -> None:
        require_extension(context)
        passed, declined = [], CaseUnsupported()
        for size in sizes:
            try:
                _leader(context).run(case, size)
                passed.append(str(size))
            except CaseUnsupported as reason:
                declined = reason
        if last:
            dismiss(context)
        if not passed:
            raise declined
        context.route = f"{' and '.join(passed)} ranks"

    lead.__doc__ = function.__doc__
    RANK_CASES[case], CASES[case] = function, Case(lead, quick, timeout_factor=2)


def rank_case(*sizes: int, quick: bool = True) -> Callable[[RankCase], RankCase]:
    """Registers a function as the case `collectives/NAME`. Its docstring says what must hold."""

    def decorate(function: RankCase) -> RankCase:
        register(function.__name__, function, sizes or SIZES, quick=quick)
        return function

    return decorate
