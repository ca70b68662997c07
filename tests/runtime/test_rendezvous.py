"""Ranks that meet through a store. They are threads."""

import itertools
import threading
from functools import partial

import numpy as np
import pytest
from plugin.queued_plugin import QueuedPlugin
from support.linked import LinkedDevice, LinkedPlugin
from support.stores import MemoryStore, together

import framework_core as fc
from device_sdk import DeviceError, InvalidArgumentError, get_device
from device_sdk.host.collectives import Collective, Kind, Rendezvous
from device_sdk.runtime import rendezvous
from device_sdk.runtime.plugin import Plugin

RANKS = (7, 2, 4)


def meet(action, ranks=RANKS, store=None, timeout=30):
    store = store or MemoryStore()
    meetings = [Rendezvous(store, "group", ranks, rank, timeout) for rank in ranks]
    return together(*(partial(action, *pair) for pair in zip(meetings, ranks, strict=True)))


@pytest.fixture
def device_of(tmp_path, monkeypatch):
    monkeypatch.setenv("LINKED_FOLDER", str(tmp_path))
    monkeypatch.setattr(rendezvous, "_joining", threading.Semaphore(9))  # as if in processes
    made = []

    def device_of(kind):
        made.append(Plugin(kind().__dsdk_table__()).create({}))
        return made[-1].device()

    yield device_of
    for plugin in made:
        plugin.close()


@pytest.fixture
def on_machines(monkeypatch):
    """Every rank takes itself for a machine. Nothing listens on the addresses that are given."""

    def on_machines(toward):
        numbers = itertools.count()
        monkeypatch.setattr(rendezvous, "_machine", lambda: str(next(numbers)))
        monkeypatch.setattr(rendezvous, "_address_toward", toward)

    return on_machines


def test_a_name_can_be_used_again_in_one_store():
    store = MemoryStore()
    for size in (0, 3, 1):
        shared = meet(lambda meeting, rank, n=size: meeting.share(bytes([rank] * n)), store=store)
        assert shared == [[bytes([rank] * size) for rank in RANKS]] * 3


def test_the_absent_are_named():
    with pytest.raises(DeviceError, match=r"rank 7, rank 4 did not join rank 2 in 0\.01 s"):
        Rendezvous(MemoryStore(), "group", RANKS, 2, 0.01).share(b"")


def test_a_communicator_reduces_and_names_ranks_as_the_job_does():
    device = get_device("custom_cpu")
    communicators = meet(lambda meeting, _: meeting.join(device))
    assert [each.rank for each in communicators] == [0, 1, 2]

    def all_reduce(communicator, count):
        with device.create_stream():
            x = fc.asarray(np.full(count, communicator.rank), device=device)
            communicator.launch(Collective(Kind.ALL_REDUCE, x, x))
            return x.tolist()

    assert together(*(partial(all_reduce, x, 2) for x in communicators)) == [[3, 3]] * 3
    failure, _ = together(partial(all_reduce, communicators[0], 2), communicators[2].abort)
    assert "rank 4 aborted" in str(failure)
    for communicator in communicators:
        communicator.close()


@pytest.mark.parametrize(
    ("kinds", "unreachable"),
    [([QueuedPlugin] * 3, ""), ([LinkedPlugin, QueuedPlugin, LinkedPlugin], ""), (None, "1")],
)
def test_no_rank_gets_a_communicator_unless_all_do(device_of, monkeypatch, kinds, unreachable):
    monkeypatch.setenv("LINKED_UNREACHABLE", unreachable)
    devices = dict(zip(RANKS, map(device_of, kinds or [LinkedPlugin] * 3), strict=True))
    assert meet(lambda meeting, rank: meeting.join(devices[rank])) == [None] * 3


def test_a_python_plugin_can_publish_its_endpoints(device_of, on_machines):
    seen = {}

    class Device(LinkedDevice):
        def create_communicator(self, membership):
            seen[membership.rank] = membership, membership.share(b"port %d" % membership.rank)
            return super().create_communicator(membership)

    on_machines(lambda host: "192.0.2.1")
    kind = type("Sharing", (LinkedPlugin,), {"device_class": Device})
    devices = {rank: device_of(kind) for rank in RANKS}
    assert all(meet(lambda meeting, rank: meeting.join(devices[rank])))
    membership, shared = seen[1]
    assert shared == [b"port 0", b"port 1", b"port 2"]
    assert (membership.job_ranks, membership.machine_count) == (RANKS, 3)
    assert membership.address == "192.0.2.1"
    with pytest.raises(InvalidArgumentError, match="only during create_communicator"):
        membership.share(b"")


def test_one_machine_needs_only_loopback(monkeypatch):
    monkeypatch.setattr(rendezvous, "_address_toward", lambda host: "192.0.2.1")
    assert meet(lambda meeting, _: meeting.place()) == [(1, "127.0.0.1")] * 3


def test_a_machine_that_knows_itself_as_loopback_takes_its_route_to_the_others(on_machines):
    known = iter(["127.0.1.1", "192.0.2.2"])
    on_machines(lambda host: "192.0.2.1" if host == "192.0.2.2" else next(known))
    places = meet(lambda meeting, _: meeting.place(), ranks=(0, 1))
    assert sorted(places) == [(2, "192.0.2.1"), (2, "192.0.2.2")]


@pytest.mark.parametrize(
    ("interface", "text"),
    [("lo", "know only their loopback addresses"), ("none0", "'none0', which has no IPv4 address")],
)
def test_machines_without_a_network_are_told_what_to_set(on_machines, monkeypatch, interface, text):
    on_machines(None)
    monkeypatch.setenv("DEVICE_SDK_INTERFACE", interface)
    for error in meet(lambda meeting, _: meeting.place()):
        assert text in str(error)
        assert "DEVICE_SDK_INTERFACE" in str(error)
