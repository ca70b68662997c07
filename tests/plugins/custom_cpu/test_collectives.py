"""Collectives in shared memory and over TCP. The conformance suite checks the general rules.

Where nobody has to die the ranks are threads, which start quickly."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.stores import MemoryStore, together

import framework_core as fc
from device_sdk import Error, UnsupportedError
from device_sdk.profiler import profile
from device_sdk.runtime.collectives import (
    Collective,
    Communicator,
    Kind,
    Reduction,
    create_unique_id,
)
from device_sdk.runtime.rendezvous import Rendezvous

#: Longer than pytest allows a test, so that a failure cannot have come from the time-out.
PATIENT = 100_000
UFUNCS = [np.add, np.multiply, np.minimum, np.maximum]
DTYPES = ["bool", "int8", "uint16", "uint32", "int64", "float16", "float32", "float64"]


class Rank:
    def __init__(self, device, communicator):
        self.device, self.communicator = device, communicator

    def array(self, values, dtype=None):
        return fc.asarray(np.array(values, dtype), device=self.device)

    def start(self, kind, count=4, dtype="float32", **fields):
        x = self.array(np.ones(count), dtype)
        self.communicator.launch(Collective(kind, x, x, **fields))
        return x

    def failure(self):
        with pytest.raises(Error) as raised:
            self.device.synchronize()
        return str(raised.value)


def over_tcp(store, rank, count, address="127.0.0.1"):
    """What a communicator needs to take each rank for a machine."""
    share = Rendezvous(store, "test", range(count), rank, PATIENT).share
    return {"machine_count": count, "address": address, "share": share}


@pytest.fixture
def remote():
    return False


both_transports = pytest.mark.parametrize("remote", [False, True], ids=["memory", "tcp"])


@pytest.fixture
def connect(create_plugin, remote):
    """Joins ranks, each with a device of its own."""
    with contextlib.ExitStack() as stack:

        def connect(count, timeout=PATIENT, plugins=None):
            plugins = plugins or [create_plugin(devices=count, threads=1)] * count
            devices = [plugin.device(rank) for rank, plugin in enumerate(plugins)]
            name, store = create_unique_id(devices[0]), MemoryStore()

            def join(rank):
                how = over_tcp(store, rank, count) if remote else {}
                return Communicator(devices[rank], name, rank, count, timeout=timeout, **how)

            communicators = together(*(partial(join, rank) for rank in range(count)))
            for communicator in communicators:
                stack.enter_context(communicator)
                stack.callback(communicator.abort)
            return list(map(Rank, devices, communicators))

        yield connect


def all_reduce(ranks, terms):
    arrays = [rank.array(term) for rank, term in zip(ranks, terms, strict=True)]
    for rank, x in zip(ranks, arrays, strict=True):
        rank.communicator.launch(Collective(Kind.ALL_REDUCE, x, x))
    return [x.numpy() for x in arrays]


# ---- Data --------------------------------------------------------------------------------------


@st.composite
def calls(draw):
    """Sizes lie around the edges of cache lines, of slots and of their pieces."""
    dtype = np.dtype(draw(st.sampled_from(DTYPES)))
    edge = draw(st.sampled_from([0, 64, 192, 4096, 52416, 65536, 87360, 131072, 262144, 600000]))
    count = max(0, edge // dtype.itemsize + draw(st.integers(-1, 1)))
    kind = draw(st.sampled_from([kind for kind in Kind if kind != Kind.RECEIVE]))
    return kind, dtype, count, draw(st.sampled_from(Reduction)), draw(st.integers(0, 59))


def prepare(ranks, call, rng):
    """For each rank its collectives, and pairs of an array and what it must hold afterwards."""
    kind, dtype, count, reduction, number = call
    n, root, in_place = len(ranks), number % len(ranks), number >= 30
    scatters = kind in (Kind.REDUCE_SCATTER, Kind.ALL_TO_ALL)
    values = rng.integers(0, 4, (n, n, count) if scatters else (n, count), np.uint8).astype(dtype)
    total = UFUNCS[reduction].reduce(values, dtype=dtype)
    shift = 1 + number % (n - 1)
    for i, rank in enumerate(ranks):
        expected = {
            Kind.BROADCAST: values[root],
            Kind.ALL_GATHER: values,
            Kind.SEND: values[i - shift],
        }.get(kind, total)
        if scatters:
            expected = values[:, i] if kind == Kind.ALL_TO_ALL else total[i]
        src, dst = rank.array(values[i]), rank.array(np.full_like(expected, 77))
        if kind == Kind.SEND:
            receive = Collective(Kind.RECEIVE, None, dst, peer=(i - shift) % n)
            yield [receive, Collective(kind, src, None, peer=(i + shift) % n)], dst, expected
            continue
        if in_place and kind == Kind.ALL_GATHER:
            dst[i, ...] = src
            src = dst[i, ...]
        elif in_place and kind != Kind.ALL_TO_ALL:
            dst = src[i, ...] if scatters else src
        if kind == Kind.REDUCE and i != root:
            expected = dst.numpy().copy()
        yield [Collective(kind, src, dst, reduction, root)], dst, expected


@pytest.mark.parametrize("count", [2, 3, 5])
@both_transports
def test_groups_of_any_calls_match_numpy(connect, count):
    ranks = connect(count)

    @settings(max_examples=25, suppress_health_check=[HealthCheck.too_slow])
    @given(st.lists(calls(), min_size=1, max_size=4))
    def check(group):
        rng = np.random.default_rng(0)
        sides = list(zip(*(prepare(ranks, call, rng) for call in group), strict=True))
        for rank, side in zip(ranks, sides, strict=True):
            rank.communicator.launch(*(each for collectives, *_ in side for each in collectives))
        for side in sides:
            for _, dst, expected in side:
                assert dst.numpy().tobytes() == expected.tobytes()

    check()


@pytest.mark.parametrize(
    ("dtype", "terms", "total"),
    [
        (np.float16, [2048, 1, 1], 2050),
        (np.float16, [60000, 60000, -60000], 60000),
        (ml_dtypes.bfloat16, [256, 1, 1], 258),
    ],
)
def test_half_types_are_accumulated_in_float32(connect, dtype, terms, total):
    for result in all_reduce(connect(3), [np.full(1001, term, dtype) for term in terms]):
        assert set(result.astype(float)) == {total}


@pytest.mark.parametrize(("dtype", "bits"), [(np.float16, np.uint16), (np.float32, np.uint32)])
def test_ranks_on_different_instruction_sets_get_the_same_bits(connect, create_plugin, dtype, bits):
    plugins = [create_plugin(devices=3, simd=simd) for simd in ("auto", "portable", "auto")]
    terms = np.random.default_rng(0).integers(0, np.iinfo(bits).max, (3, 9001), bits).view(dtype)
    results = all_reduce(connect(3, plugins=plugins), terms)
    assert np.isnan(results[0]).any()
    assert len({result.tobytes() for result in results}) == 1


@pytest.mark.parametrize("receives_first", [True, False])
@both_transports
def test_a_send_in_a_group_may_be_received_outside_it(connect, receives_first):
    a, b = connect(2)
    message = np.arange(300_000, dtype=np.int32)
    x, y, inbox = a.array([1]), b.array([2]), b.array(np.zeros_like(message))
    send = Collective(Kind.SEND, a.array(message), None, peer=1)
    a.communicator.launch(Collective(Kind.ALL_REDUCE, x, x), send)
    steps = [Collective(Kind.ALL_REDUCE, y, y), Collective(Kind.RECEIVE, None, inbox, peer=0)]
    for step in steps[:: -1 if receives_first else 1]:
        b.communicator.launch(step)
    np.testing.assert_array_equal(inbox.numpy(), message)
    assert (int(x[0]), int(y[0])) == (3, 3)


def test_a_launch_returns_before_the_other_ranks_arrive_and_is_traced(connect):
    a, b = connect(2)
    with profile(a.device) as recorded:
        doubled = a.start(Kind.ALL_REDUCE) * 2
        assert not a.device.current_stream().synchronize(0.06)
        b.start(Kind.ALL_REDUCE)
        assert doubled.numpy().tolist() == [4] * 4
    (collective,) = (event for event in recorded.events if event.kind == "collective")
    (product,) = (event for event in recorded.events if event.kind == "kernel")
    assert collective.name == "all_reduce"
    assert collective.start < collective.end <= product.start


# ---- Limits ------------------------------------------------------------------------------------


def segments(process="self"):
    """The sizes of a process's mappings of segments."""
    pattern = r"^(\w+)-(\w+) rw-s .* /memfd:custom_cpu \(deleted\)$"
    found = re.findall(pattern, Path(f"/proc/{process}/maps").read_text(), re.MULTILINE)
    return [int(end, 16) - int(start, 16) for start, end in found]


@pytest.mark.parametrize(("count", "mebibytes"), [(2, 1.6), (8, 12), (64, 18)])
def test_shared_memory_is_bounded_and_goes_with_the_communicator(connect, count, mebibytes):
    ranks = connect(count)
    terms = np.arange(count * 40_000, dtype=np.int32).reshape(count, -1)
    for result in all_reduce(ranks, terms):
        np.testing.assert_array_equal(result, terms.sum(0))
    assert len(segments()) == count
    assert max(segments()) <= mebibytes * 2**20
    for rank in ranks:
        rank.communicator.close()
    assert segments() == []


@pytest.mark.parametrize(
    ("count", "machines", "reason"), [(65, 1, "at most 64 ranks"), (2, 2, "on 2 machines")]
)
def test_ranks_that_it_cannot_connect_are_declined(create_plugin, count, machines, reason):
    device = create_plugin().device(0)
    name = create_unique_id(device)
    with pytest.raises(UnsupportedError, match=reason):
        Communicator(device, name, 0, count, timeout=PATIENT, machine_count=machines)


# ---- Failures among living ranks ---------------------------------------------------------------


@pytest.mark.parametrize(
    ("kind", "fields", "text"),
    [
        (Kind.ALL_REDUCE, {"count": 0}, "all_reduce(sum) of 0 float32"),
        (Kind.ALL_REDUCE, {"dtype": "int32"}, "all_reduce(sum) of 4 int32"),
        (Kind.ALL_REDUCE, {"reduction": Reduction.MAX}, "all_reduce(max) of 4 float32"),
        (Kind.BROADCAST, {"peer": 2}, "broadcast of 4 float32 from rank 2"),
    ],
)
@both_transports
def test_every_rank_is_told_how_two_disagree(connect, kind, fields, text):
    ranks = connect(3)
    ranks[0].start(Kind.ALL_REDUCE)
    ranks[1].start(kind, **fields)
    for rank in ranks:
        if rank is ranks[2]:
            rank.start(Kind.ALL_REDUCE)
        failure = rank.failure()
        assert "the ranks disagree" in failure
        assert text in failure
        assert "all_reduce(sum) of 4 float32" in failure


@both_transports
def test_a_receive_of_another_size_writes_nothing(connect):
    a, b = connect(2)
    a.communicator.launch(Collective(Kind.SEND, a.array([7] * 5, "float32"), None, peer=1))
    inbox = b.start(Kind.RECEIVE, peer=0)
    assert "receive of 4 float32 from rank 0, and rank 0 send of 5 float32" in b.failure()
    with pytest.raises(Error, match="the ranks disagree"):
        inbox.numpy()
    inbox._salvage()
    assert inbox.numpy().tolist() == [1] * 4


@pytest.mark.parametrize("kind", [Kind.RECEIVE, Kind.ALL_REDUCE])
def test_ranks_that_wait_for_each_other_fail_before_the_time_out(connect, kind):
    a, b = connect(2)
    a.start(Kind.RECEIVE, peer=1)
    b.start(kind, peer=0)
    for rank in (a, b):
        assert "all wait for each other" in rank.failure()


@both_transports
def test_the_time_out_names_the_missing_rank_and_fails_later_calls(connect):
    a, b, late = connect(3, timeout=1)
    for rank in (a, b):
        rank.start(Kind.ALL_REDUCE)
    expected = "waited for rank 2 past the time-out of 1 s, in all_reduce(sum) of 4 float32"
    assert expected in a.failure()
    assert expected in b.failure()
    late.start(Kind.ALL_REDUCE)
    assert expected in late.failure()


@both_transports
def test_an_abort_wakes_every_rank(connect):
    *waiting, quitter = connect(3)
    for rank in waiting:
        rank.start(Kind.ALL_REDUCE, count=100_000)
    quitter.communicator.abort()
    for rank in waiting:
        assert "rank 2 aborted" in rank.failure()


@pytest.mark.parametrize(
    ("places", "timeout", "text"),
    [
        ([(0, 2), (1, 3)], PATIENT, "rank 0 counts 2 ranks, rank 1 3"),
        ([(0, 3), (1, 3)], 0.5, "rank 2 did not join within the time-out"),
        ([(1, 2)], 0.05, "rank 0 did not join within the time-out"),
    ],
)
def test_all_who_join_learn_why_it_failed(create_plugin, places, timeout, text):
    device = create_plugin().device(0)
    name = create_unique_id(device)
    files = len(list(Path("/proc/self/fd").iterdir()))
    joins = (lambda p=p: Communicator(device, name, *p, timeout=timeout) for p in places)
    for outcome in together(*joins):
        assert text in str(outcome)
    assert segments() == []
    assert len(list(Path("/proc/self/fd").iterdir())) <= files


# ---- Between machines --------------------------------------------------------------------------


@pytest.mark.parametrize("remote", [True])
@pytest.mark.parametrize("kind", [kind for kind in Kind if kind != Kind.RECEIVE])
def test_calls_of_several_rounds_pass_through_sockets(connect, kind):
    ranks = connect(3)
    call = kind, np.dtype("int64"), 600_001, Reduction.SUM, 31
    sides = list(prepare(ranks, call, np.random.default_rng(0)))
    for rank, (collectives, *_) in zip(ranks, sides, strict=True):
        rank.communicator.launch(*collectives)
    for _, dst, expected in sides:
        assert dst.numpy().tobytes() == expected.tobytes()


@pytest.mark.parametrize("remote", [True])
def test_a_rank_may_leave_after_its_share_and_is_missed_later(connect):
    a, b = connect(2)
    a.start(Kind.SEND, count=5000, peer=1)
    a.communicator.close()
    inbox = b.array(np.zeros(5000), "float32")
    b.communicator.launch(Collective(Kind.RECEIVE, None, inbox, peer=0))
    assert set(inbox.tolist()) == {1}
    b.start(Kind.ALL_REDUCE)
    assert "rank 0 has died or left, and rank 1 waits in all_reduce(sum)" in b.failure()


def listeners():
    """The IPv4 addresses and ports on which this process listens."""
    files = set()
    for file in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            files.add(str(file.readlink()))
    rows = [line.split() for line in Path("/proc/self/net/tcp").read_text().splitlines()[1:]]
    places = [x[1].split(":") for x in rows if x[3] == "0A" and f"socket:[{x[9]}]" in files]
    return {(socket.inet_ntoa(bytes.fromhex(ip)[::-1]), int(port, 16)) for ip, port in places}


def test_a_rank_listens_on_its_address_until_those_with_the_id_have_joined(create_plugin):
    device, before = create_plugin().device(0), listeners()
    name, store = create_unique_id(device), MemoryStore()
    with contextlib.ExitStack() as stack:

        def join(rank, name, **how):
            return stack.enter_context(Communicator(device, name, rank, 2, timeout=PATIENT, **how))

        def others():
            how = over_tcp(store, 1, 2)
            endpoints = []

            def share(own):
                endpoints[:] = endpoints or how["share"](own)
                return endpoints

            with pytest.raises(Error, match="rank 0 did not admit rank 1"):
                join(1, name[:-1] + bytes([name[-1] ^ 1]), **how | {"share": share})
            (place,) = listeners() - before
            assert place[0] == "127.0.0.2"
            silent, talker = (stack.enter_context(socket.create_connection(place)) for _ in "ab")
            talker.sendall(b"hello")
            assert talker.recv(1) == b""
            joined = join(1, name, **how | {"share": share})
            assert silent.recv(1) == b""
            return joined

        ranks = together(lambda: join(0, name, **over_tcp(store, 0, 2, "127.0.0.2")), others)
        assert [communicator.rank for communicator in ranks] == [0, 1]
        assert listeners() == before


def test_an_address_that_cannot_be_used_is_an_error_on_every_rank(create_plugin):
    device = create_plugin().device(0)
    name, store = create_unique_id(device), MemoryStore()
    joins = (
        partial(Communicator, device, name, n, 2, timeout=PATIENT, **over_tcp(store, n, 2, "name"))
        for n in range(2)
    )
    for outcome in together(*joins):
        assert "rank 0 cannot listen on its address" in str(outcome)


@pytest.mark.parametrize(("ranks", "devices"), [("3", 3), ("0", 1), ("many", 1)])
def test_torchruns_ranks_get_a_device_each(create_plugin, monkeypatch, ranks, devices):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", ranks)
    assert create_plugin().device_count == devices
    assert create_plugin(devices=2).device_count == 2


# ---- Processes ---------------------------------------------------------------------------------

RANK = """
import os, resource, sys
import device_sdk
from device_sdk.runtime.collectives import Communicator
device = device_sdk.get_device("custom_cpu")
{before}
try:
    communicator = Communicator(device, {name!r}, {rank}, {count}, timeout={timeout})
    {after}
    print("joined", flush=True)
except device_sdk.Error as error:
    print(error, flush=True)
sys.stdin.read()
"""


@pytest.fixture
def job(create_plugin):
    """Ranks of one communicator, in this process and in others."""
    stack = contextlib.ExitStack()

    class Job:
        device = create_plugin(threads=1).device(0)
        name = create_unique_id(device)

        def spawn(self, rank, count, before="", after="", timeout=PATIENT):
            source = RANK.format(name=self.name, **locals())
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            process = stack.enter_context(
                subprocess.Popen([sys.executable, "-P", "-c", source], **pipes)
            )
            stack.callback(process.kill)
            return process

        def join(self, rank, count, timeout=PATIENT):
            communicator = Communicator(self.device, self.name, rank, count, timeout=timeout)
            return Rank(self.device, stack.enter_context(communicator))

        def is_named(self):
            return f"@custom_cpu-{self.name[:16].hex()}" in Path("/proc/net/unix").read_text()

    with stack:
        yield Job()


def wait_until(condition):
    while not condition():
        time.sleep(0.005)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_rank_is_noticed_although_its_forked_child_lives(job, victim):
    process = job.spawn(victim, 2, after="os.fork() or os._exit(len(sys.stdin.read()))")
    survivor = job.join(1 - victim, 2)
    assert process.stdout.readline() == "joined\n"
    survivor.start(Kind.ALL_REDUCE)
    process.send_signal(signal.SIGSTOP)
    assert not survivor.device.current_stream().synchronize(0.15)
    process.kill()
    assert f"rank {victim} has died or left" in survivor.failure()


@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_killed_while_joining_is_noticed_and_leaves_nothing(job, victim):
    process = job.spawn(victim, 3)

    def kill():
        wait_until(lambda: segments(process.pid) and segments())
        assert job.is_named()
        process.kill()
        process.wait()

    failure, _ = together(lambda: job.join(1 - victim, 3), kill)
    assert re.search(f"(rank {victim}|a rank) ended while the ranks were joining", str(failure))
    assert (job.is_named(), segments()) == (False, [])


@pytest.mark.heavy
def test_shared_memory_that_cannot_be_had_is_an_error_on_every_rank(job):
    process = job.spawn(0, 2, before="resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))")
    text = r"rank 0 cannot allocate \d+ bytes of shared memory"
    with pytest.raises(MemoryError, match=text):
        job.join(1, 2)
    assert re.search(text, process.stdout.readline())


@pytest.mark.heavy
def test_two_processes_cannot_have_one_rank(job):
    for _ in range(2):
        job.spawn(1, 3)
    with pytest.raises(Error, match="two processes joined as rank 1"):
        job.join(0, 3)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
@pytest.mark.heavy
def test_a_rank_of_another_user_is_not_admitted(job):
    stranger = job.spawn(1, 2, before="os.setuid(65534)")

    def after_the_stranger():
        assert "rank 0 belongs to another user" in stranger.stdout.readline()
        assert segments(stranger.pid) == []
        return job.join(1, 2)

    ranks = together(lambda: job.join(0, 2), after_the_stranger)
    assert [rank.communicator.rank for rank in ranks] == [0, 1]
