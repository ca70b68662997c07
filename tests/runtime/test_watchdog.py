"""The diagnosis of a failed job. Ranks are threads, and their calls are only logged."""

import threading

import pytest
from support.stores import MemoryStore, together

from device_sdk import DeviceError, OutOfRangeError
from device_sdk.host.collectives import Watchdog
from device_sdk.runtime import watchdog

SUM, MAX = "all_reduce(float32[4], sum)", "all_reduce(float32[4], max)"
PATIENT = 600


class Rank:
    def __init__(self, store, rank, ranks, timeout):
        self.watchdog, self.aborted = Watchdog(store, rank), threading.Event()
        self.log = self.watchdog.log("group 0", ranks, timeout, self.aborted.set)

    def finish(self, *texts):
        for text in texts:
            self.log.add(text).is_done = lambda: True

    def diagnosis(self):
        assert self.aborted.wait(60)
        with pytest.raises(DeviceError) as raised:
            self.watchdog.check()
        return str(raised.value)


@pytest.fixture
def ended(monkeypatch):
    monkeypatch.setattr(watchdog, "_end_process", (event := threading.Event()).set)
    monkeypatch.setattr(watchdog, "_TALK", 0.02)
    monkeypatch.setattr(watchdog, "_LOOK", 0.01)
    return event


@pytest.fixture
def start(ended):
    made = []

    def start(count, timeout=PATIENT, *, absent=0, store=None):
        store = store or MemoryStore()
        made.extend(Rank(store, rank, range(count + absent), timeout) for rank in range(count))
        return made[-count:]

    yield start
    together(*(rank.watchdog.close for rank in made))


def failing(error):
    def is_done():
        raise error

    return is_done


def test_a_sound_job_ends_quietly(start, capsys):
    ranks = start(3)
    for rank in ranks:
        rank.finish(SUM, MAX)
        rank.log.add(SUM).is_done = failing(OutOfRangeError("of another op"))
    assert together(*(rank.watchdog.close for rank in ranks)) == [None] * 3
    assert not any(rank.aborted.is_set() for rank in ranks)
    assert capsys.readouterr().err == ""


def test_a_rank_that_hangs_is_named_and_ended(start, ended, capsys):
    *others, late = start(3, timeout=0.5)
    late.finish(SUM)
    for rank in others:
        rank.finish(SUM)
        rank.log.add(MAX)
    finding = f"rank 2 has not called {MAX}, which is call 2 of group 0: it hangs or is busy"
    for rank in others:
        assert "timed out after 0.5 s" in rank.diagnosis()
        assert finding in rank.diagnosis()
        rank.watchdog.close()
    assert ended.wait(60)
    assert "rank 2: ending the process" in capsys.readouterr().err


def test_a_rank_that_does_not_answer_is_named(start):
    (rank,) = start(1, absent=1)
    rank.finish(SUM)
    rank.log.add(MAX).is_done = failing(DeviceError("error 17"))
    assert f"{MAX}, which is call 2 of group 0, failed: error 17" in rank.diagnosis()
    assert f"rank 1 is missing from {MAX}" in rank.diagnosis()
    assert "store" not in rank.diagnosis()


def test_a_store_that_blocks_holds_nothing_up(start):
    (rank,) = start(1, timeout=0.05, absent=1, store=(store := MemoryStore()))
    with store.lock:
        rank.log.add(SUM)
        assert "the job's store does not answer" in rank.diagnosis()


def test_calls_that_differ_are_found_although_they_finish(start):
    ranks = start(4)
    for number, rank in enumerate(ranks):
        rank.finish(*[SUM] * 500, MAX if number == 2 else SUM, *[SUM] * 100 * number)
    for rank in ranks:
        assert f"disagree about call 501 of group 0: rank 2 called {MAX}" in rank.diagnosis()


def test_the_last_rank_to_leave_finds_a_difference_in_the_last_call(start):
    first, last = start(2)
    first.finish(SUM)
    first.watchdog.close()
    last.finish(MAX)
    with pytest.raises(DeviceError, match="disagree about call 1 of group 0"):
        last.watchdog.close()


def test_a_rank_that_has_raised_says_so(start):
    waiter, quitter = start(2, timeout=0.05)
    quitter.watchdog.close(ValueError("no data"))
    waiter.log.add(SUM)
    assert "call 1 of group 0: it raised ValueError: no data" in waiter.diagnosis()


def test_the_first_cause_comes_before_the_ranks_that_it_holds_up(start):
    first, middle, _ = ranks = start(3)
    near = [rank.watchdog.log("group 1", [0, 1], 0.2, lambda: None) for rank in ranks[:2]]
    middle.watchdog.log("group 2", [1, 2], PATIENT, lambda: None).add(MAX)
    ranks[2].watchdog.log("group 2", [1, 2], PATIENT, lambda: None)
    near[0].add(SUM)
    _, cause, effect = first.diagnosis().splitlines()
    assert f"rank 2 has not called {MAX}, which is call 1 of group 2: it hangs" in cause
    assert f"rank 1 has not called {SUM}, which is call 1 of group 1: it waits in {MAX}" in effect


def test_a_call_that_nobody_is_owed_is_abandoned_at_the_end(start):
    (rank,) = start(1)
    rank.log.add("recv").is_owed = False
    rank.watchdog.close()
    assert rank.aborted.is_set()
