"""The host's side of the collectives extension, through plugins that are written in Python."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from plugin.queued_plugin import QueuedDevice, QueuedPlugin
from support.linked import LinkedDevice, LinkedPlugin
from support.spy import Spy, is_a

import device_sdk as sdk
import framework_core as fc
from device_sdk import plugin as api
from device_sdk import profiler
from device_sdk.abi import C
from device_sdk.runtime.collectives import (
    Collective,
    Communicator,
    Kind,
    Reduction,
    create_unique_id,
)
from device_sdk.runtime.plugin import Plugin


class Recorder(api.Communicator):
    """Moves nothing. A group waits on its stream for a permit, and then says that it ran."""

    def __init__(self, membership):
        self.membership, self.groups, self.ran = membership, [], []
        self.permits, self.closed, self.threads = threading.Semaphore(100), 0, set()

    def launch(self, group, on):
        self.groups.append(group)
        self.threads.add(threading.get_ident())
        number = len(self.groups)
        on.stream.submit(lambda: self.run(number), on.correlation_id)

    def run(self, number):
        if number == 1:
            assert self.permits.acquire(timeout=30)
        self.ran.append(number)

    def hold_first(self):
        self.permits = threading.Semaphore(0)

    def abort(self):
        self.permits.release()

    def close(self):
        self.closed += 1


class RecordingDevice(LinkedDevice):
    latest = None

    def create_communicator(self, membership):
        RecordingDevice.latest = Recorder(membership)
        return RecordingDevice.latest


class RecordingPlugin(LinkedPlugin):
    device_class = RecordingDevice


@pytest.fixture
def create():
    made = []

    def create(kind):
        made.append(Plugin(kind().__dsdk_table__()).create({}))
        return made[-1]

    yield create
    for plugin in made:
        plugin.close()


@pytest.fixture
def joined(create):
    """Rank 1 of 3, its device, and what the plugin saw."""
    device = create(RecordingPlugin).device()
    communicator = Communicator(device, create_unique_id(device), 1, 3, timeout=5, machine_count=2)
    return communicator, device, RecordingDevice.latest


def floats(device, count, dtype=np.float32):
    return fc.asarray(np.arange(count).astype(dtype), device=device)


def all_reduce(x, reduction=Reduction.SUM):
    return Collective(Kind.ALL_REDUCE, x, x, reduction)


def on_two_ranks(devices, work):
    unique_id = create_unique_id(devices[0])

    def rank(number):
        with Communicator(devices[number], unique_id, number, 2, timeout=60) as communicator:
            return work(communicator)

    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(rank, range(2)))


def test_the_numbers_are_the_headers():
    assert all(getattr(C, f"DSDK_COLLECTIVE_{kind.name}") == kind for kind in Kind)
    assert all(getattr(C, f"DSDK_REDUCTION_{each.name}") == each for each in Reduction)


@pytest.mark.parametrize(
    "slot", ["create_unique_id", "create_communicator", "destroy_communicator", "launch", "abort"]
)
def test_every_slot_is_mandatory(slot):
    with pytest.raises(sdk.PluginLoadError, match=f"slot {slot} of its collective table"):
        Spy(LinkedPlugin().__dsdk_table__(), without=[slot]).create()


@pytest.mark.parametrize("size", [0, 65537])
def test_the_size_of_an_id_is_bounded(size):
    def edit(table):
        if is_a(table, "dsdk_collective_table"):
            table.unique_id_bytes = size

    with pytest.raises(sdk.PluginLoadError, match=f"is {size}, not from 1 to 65536"):
        Spy(LinkedPlugin().__dsdk_table__(), edit=edit).create()


def test_the_extension_is_optional_but_comes_whole(create):
    device = create(QueuedPlugin).device()
    assert "collectives" not in device._plugin.features
    for call in (create_unique_id, lambda device: Communicator(device, b"x", 0, 2, timeout=1)):
        with pytest.raises(sdk.UnsupportedError, match="no collectives extension"):
            call(device)

    class Half(QueuedDevice):
        def create_unique_id(self):
            return b"id"

    with pytest.raises(sdk.PluginLoadError, match="also needs create_communicator"):
        create(type("HalfPlugin", (QueuedPlugin,), {"device_class": Half}))


def test_list_shows_the_extension():
    offered = {plugin.name: plugin.extensions for plugin in sdk.list_plugins()}
    assert "collectives" in offered["custom_cpu"]
    assert "collectives" not in offered["opencl_gpu"]


def test_the_plugin_is_told_its_place(joined):
    _, device, seen = joined
    place = seen.membership
    assert (place.rank, place.rank_count, place.machine_count, place.timeout) == (1, 3, 2, 5)
    assert len(place.unique_id) == 16
    with pytest.raises(ValueError, match="bytes, not 2"):
        Communicator(device, b"id", 0, 2, timeout=1)
    for rank, count in ((2, 2), (-1, 2), (0, 1)):
        with pytest.raises(ValueError, match=f"no rank {rank} of {count}"):
            Communicator(device, create_unique_id(device), rank, count, timeout=1)


def test_arrays_become_records_as_the_header_describes_them(joined):
    communicator, device, seen = joined
    x, y, z = floats(device, 6), floats(device, 8), floats(device, 2, np.complex128)
    communicator.launch(Collective(Kind.ALL_GATHER, x[2:4], x, Reduction.MAX, 2))
    communicator.launch(Collective(Kind.REDUCE, y[1:], y[1:], Reduction.MIN, 2), all_reduce(z))
    communicator.launch(Collective(Kind.BROADCAST, x, x, peer=0), all_reduce(y[:0]))

    def facts(c):
        return c.kind, c.dtype, c.count, c.reduction, c.peer, c.src and c.src[1], c.dst and c.dst[1]

    assert [[facts(c) for c in group] for group in seen.groups] == [
        [(Kind.ALL_GATHER, "f4", 2, 0, 0, 8, 0)],
        [(Kind.REDUCE, "f4", 7, 2, 2, 4, None), (Kind.ALL_REDUCE, "f8", 4, 0, 0, 0, 0)],
        [(Kind.BROADCAST, "f4", 6, 0, 0, None, 0), (Kind.ALL_REDUCE, "f4", 0, 0, 0, None, None)],
    ]
    assert (x._writes, y._writes, z._writes) == (3, 1, 2)  # one each is the upload


def test_what_the_header_rules_out_never_reaches_the_plugin(joined):
    communicator, device, seen = joined
    x, frozen = floats(device, 6), floats(device, 6)
    frozen._freeze()
    for text, *group in (
        ("dense", all_reduce(x[::2])),
        ("constant", all_reduce(frozen)),
        ("another device", all_reduce(floats(device._plugin.device(1), 6))),
        ("lacks an array", Collective(Kind.REDUCE, x, None, peer=1)),
        ("sizes", Collective(Kind.REDUCE_SCATTER, x[:4], floats(device, 1))),
        ("two dtypes", Collective(Kind.ALL_REDUCE, x, floats(device, 6, np.int32))),
        ("not in place", Collective(Kind.ALL_REDUCE, x[1:], x[:-1])),
        ("not in place", Collective(Kind.ALL_GATHER, x[:2], x)),
        ("not in place", Collective(Kind.ALL_TO_ALL, x, x)),
        ("does not exist", Collective(Kind.SEND, x, None, peer=3)),
        ("own rank", Collective(Kind.SEND, x, None, peer=1)),
        ("unknown kind", Collective(8, x, x)),
        ("unknown reduction", all_reduce(x, 4)),
        ("another of its group", Collective(Kind.SEND, x, None), all_reduce(x[:1])),
        ("at most 4096", *[Collective(Kind.SEND, x, None)] * 4097),
    ):
        with pytest.raises(sdk.InvalidArgumentError, match=text):
            communicator.launch(*group)
    with pytest.raises(sdk.UnsupportedError, match="only sums complex"):
        communicator.launch(all_reduce(floats(device, 2, np.complex64), Reduction.PRODUCT))
    assert seen.groups == []


def test_groups_keep_their_order_across_streams(joined):
    communicator, device, seen = joined
    x, y = floats(device, 1), floats(device, 1)
    seen.hold_first()
    communicator.launch(all_reduce(x))
    with device.create_stream() as side:
        communicator.launch(all_reduce(y))
    assert not side.synchronize(0.05)
    seen.permits.release()
    side.synchronize()
    assert seen.ran == [1, 2]


def test_operands_and_the_communicator_outlive_their_work(create):
    device = create(RecordingPlugin).device()
    communicator = Communicator(device, create_unique_id(device), 0, 2, timeout=5)
    seen, x, y = RecordingDevice.latest, floats(device, 99), floats(device, 99)
    device.synchronize()
    blocks = {x._block, y._block}
    seen.hold_first()
    with device.create_stream():
        communicator.launch(Collective(Kind.ALL_REDUCE, x, y))
    del communicator, x, y
    others = [floats(device, 99) for _ in range(3)]
    device.current_stream().synchronize()
    assert not seen.closed
    assert blocks.isdisjoint(x._block for x in others)
    seen.permits.release()
    device.synchronize()
    assert seen.closed == 1


def test_closing_waits_and_destroys_once(joined):
    communicator, device, seen = joined
    seen.hold_first()
    communicator.launch(all_reduce(x := floats(device, 1)))
    threading.Timer(0.02, communicator.abort).start()
    communicator.close()
    assert (seen.ran, seen.closed) == ([1], 1)
    communicator.abort()
    communicator.close()
    with pytest.raises(ValueError, match="closed"):
        communicator.launch(all_reduce(x))
    device._plugin.close()
    assert seen.closed == 1


def test_a_dedicated_thread_makes_these_calls_too(create):
    kind = type("Dedicated", (RecordingPlugin,), {"threading": api.Threading.DEDICATED})
    device = create(kind).device()
    communicator = Communicator(device, create_unique_id(device), 0, 2, timeout=5)
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(communicator.launch, [all_reduce(floats(device, 1)) for _ in range(9)]))
    communicator.launch(all_reduce(floats(device, 1)))
    assert len(RecordingDevice.latest.threads) == 1
    assert threading.get_ident() not in RecordingDevice.latest.threads


def test_a_python_plugin_reduces_and_declines(create, tmp_path, monkeypatch):
    monkeypatch.setenv("LINKED_FOLDER", str(tmp_path))
    plugin = create(LinkedPlugin)

    def work(communicator):
        x = fc.asarray(np.float32([9, 1, 5 * communicator.rank]), device=communicator.device)
        if communicator.rank:
            with pytest.raises(sdk.UnsupportedError, match="only float32"):
                communicator.launch(all_reduce(floats(communicator.device, 1, np.int32)))
        communicator.launch(all_reduce(x[1:]))
        return x.tolist(), communicator.digest

    first, second = on_two_ranks([plugin.device(0), plugin.device(1)], work)
    assert first == second
    assert first[0] == [9, 2, 5]


def test_a_failure_names_the_collective_and_closing_a_plugin_aborts(create, tmp_path, monkeypatch):
    monkeypatch.setenv("LINKED_FOLDER", str(tmp_path))
    device = create(LinkedPlugin).device()
    communicator = Communicator(device, create_unique_id(device), 0, 2, timeout=0.05)
    communicator.launch(all_reduce(floats(device, 1)))
    with pytest.raises(sdk.DeviceError, match=r"all_reduce, queued earlier, failed: .* aborted"):
        device._plugin.close()


def test_a_trace_shows_the_call_and_the_work(spy):
    plugin = spy().create(devices="2")
    devices = [plugin.device(0), plugin.device(1)]

    def work(communicator):
        x, y, peer = *(floats(communicator.device, 4) for _ in "xy"), 1 - communicator.rank
        communicator.launch(all_reduce(x))
        communicator.launch(
            Collective(Kind.SEND, x, None, peer=peer), Collective(Kind.RECEIVE, None, y, peer=peer)
        )

    with profiler.profile(*devices) as trace:
        on_two_ranks(devices, work)
    events = [event for event in trace.events if event.device == "custom_cpu:1"]
    calls, done = ([e for e in events if e.kind == kind] for kind in ("launch", "collective"))
    assert [(e.name, e.bytes) for e in calls] == [("all_reduce", 32), ("exchange", 32)]
    assert {(e.name, e.correlation_id) for e in done} == {(e.name, e.correlation_id) for e in calls}


def test_a_join_that_runs_out_of_memory_is_not_tried_again(spy):
    """The other ranks would not be there for a second attempt."""

    def hook(slot, arguments, proceed):
        return C.DSDK_OUT_OF_MEMORY if slot == "create_communicator" else proceed()

    watcher = spy(hook=hook)
    device = watcher.create().device()
    with pytest.raises(MemoryError):
        Communicator(device, create_unique_id(device), 0, 2, timeout=1)
    assert watcher.calls.count("create_communicator") == 1


def test_a_stream_that_waits_through_another_does_not_hold_up_the_host(joined):
    communicator, device, recorder = joined
    recorder.permits = threading.Semaphore(0)
    first, second, third = (device.create_stream() for _ in range(3))
    x = floats(device, 2)
    device.synchronize()
    with first:
        communicator.launch(all_reduce(x))
    second.wait(first)
    third.wait(second)
    timer = threading.Timer(10, recorder.permits.release)  # lets a host that blocks go on
    timer.start()
    with third:
        x._upload(bytes(8))
    assert recorder.ran == []
    timer.cancel()
    recorder.permits.release()
    assert x.tolist() == [0, 0]
