import itertools
import threading
import time
from collections import namedtuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import framework_core as fc
from device_sdk import DTypeError, InvalidArgumentError, Stream, get_device
from framework_core import data, random
from framework_core.data import DataLoader


class Numbers:
    """Sample i is i, after `visit(i)`."""

    def __init__(self, count, visit):
        self.count, self.visit = count, visit

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.visit(index)
        return index


def epoch(loader):
    return [batch.tolist() for batch in loader]


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


@given(st.integers(0, 12), st.integers(1, 5), st.booleans(), st.integers(0, 2))
def test_batches_cut_the_data_in_order(count, size, drop_last, workers):
    loader = DataLoader(range(count), size, drop_last=drop_last, workers=workers)
    expected = [list(range(count))[start : start + size] for start in range(0, count, size)]
    expected = [batch for batch in expected if len(batch) == size or not drop_last]
    assert epoch(loader) == epoch(loader) == expected
    assert (len(loader), loader.epoch) == (len(expected), 2)


def test_the_order_depends_on_seed_and_epoch_but_not_on_workers():
    uneven = Numbers(24, lambda i: time.sleep(0.002 * (i % 3 == 0)))
    plain, busy, other = (
        DataLoader(uneven, 2, shuffle=True, seed=seed, workers=workers)
        for seed, workers in ((1, 0), (1, 4), (2, 0))
    )
    first, second = epoch(plain), epoch(plain)
    assert [epoch(busy), epoch(busy)] == [first, second]
    assert second != first != epoch(other)
    assert sorted(itertools.chain(*first)) == list(range(24))


def test_without_a_seed_the_default_generator_decides():
    orders = []
    for seed in (1, 1, 2):
        random.seed(seed)
        orders.append(epoch(DataLoader(range(20), 20, shuffle=True)))
    assert orders[0] == orders[1] != orders[2]


def test_a_replaced_default_generator_decides_the_order(monkeypatch):
    orders = []
    for seed in (1, 1, 2):
        monkeypatch.setattr(random, "default_generator", random.Generator(seed))
        orders.append(epoch(DataLoader(range(20), 20, shuffle=True)))
    assert orders[0] == orders[1] != orders[2]


@given(st.integers(0, 8))
def test_a_restored_loader_carries_on_even_within_an_epoch(taken):
    def batches(loader):
        return (batch.tolist() for _ in itertools.count() for batch in loader)

    loader = DataLoader(range(7), 2, shuffle=True, seed=3, workers=1)
    unbroken = batches(loader)
    list(itertools.islice(unbroken, taken))
    restored = DataLoader(range(7), 2, shuffle=True, seed=99)
    restored.load_state_dict(loader.state_dict())
    assert list(itertools.islice(batches(restored), 6)) == list(itertools.islice(unbroken, 6))


def test_an_abandoned_epoch_is_not_resumed_and_its_workers_end():
    loader = DataLoader(range(50), workers=2)
    assert next(iter(loader)).tolist() == [0]
    wait_until(lambda: not any(t.name.startswith("DataLoader") for t in threading.enumerate()))
    assert len(epoch(loader)) == 50


def test_workers_run_side_by_side_and_only_so_far_ahead():
    seen, meeting = [], threading.Barrier(2, timeout=20)
    dataset = Numbers(100, lambda i: (i < 2 and meeting.wait(), seen.append(i)))
    batches = iter(DataLoader(dataset, workers=2, prefetch_factor=3))
    next(batches)
    wait_until(lambda: len(seen) >= 7)
    time.sleep(0.05)
    assert sorted(seen) == list(range(7))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_samples_exception_arrives_in_its_turn(workers):
    batches = iter(DataLoader(Numbers(9, lambda i: 1 / (i - 5)), 2, workers=workers))
    assert [next(batches).tolist(), next(batches).tolist()] == [[0, 1], [2, 3]]
    with pytest.raises(ZeroDivisionError, match="sample 5"):
        next(batches)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_samples_stop_iteration_does_not_end_the_epoch_quietly(workers):
    with pytest.raises(RuntimeError, match="StopIteration"):
        epoch(DataLoader(Numbers(4, lambda i: next(iter(()))), workers=workers))


def test_uploads_go_to_a_stream_of_their_own_that_the_consumer_follows(monkeypatch):
    device, uploads, waits, wait = get_device(None), [], [], Stream.wait

    def upload(values, device):
        uploads.append(device.current_stream())
        return fc.asarray(values, device=device)

    monkeypatch.setattr(data, "asarray", upload)
    monkeypatch.setattr(Stream, "wait", lambda self, event: (waits.append(self), wait(self, event)))
    rows = np.repeat(np.arange(8.0)[:, None], 100_000, axis=1)
    with device.create_stream() as consumer:
        totals = [fc.sum(batch) for batch in DataLoader(rows, workers=2)]
        assert [total.item() for total in totals] == [100_000 * i for i in range(8)]
    assert waits == [consumer] * 8
    assert len(set(uploads)) == 1
    assert uploads[0] not in (consumer, device.current_stream())


def test_structure_is_kept():
    Pair = namedtuple("Pair", "image name")
    samples = [{"pair": Pair(np.full(2, i, ">f4"), str(i)), "t": fc.asarray(i)} for i in range(2)]
    (batch,) = DataLoader(samples, 2)
    assert (batch["pair"].image.dtype, batch["pair"].image.tolist()) == (
        fc.float32,
        [[0, 0], [1, 1]],
    )
    assert (batch["pair"].name, batch["t"].tolist()) == (["0", "1"], [0, 1])


def test_uneven_samples_need_a_collate_function():
    samples = [np.ones(1), np.ones(2)]
    with pytest.raises(InvalidArgumentError, match="collate"):
        epoch(DataLoader(samples, 2))
    with pytest.raises(InvalidArgumentError, match="fields"):
        epoch(DataLoader([(1, 2), (1, 2, 3)], 2))
    assert epoch(DataLoader(samples, 2, collate=np.concatenate)) == [[1, 1, 1]]


def test_bad_arguments_are_named():
    with pytest.raises(DTypeError, match="__len__"):
        DataLoader(iter([1]))
    for name in ("batch_size", "prefetch_factor"):
        with pytest.raises(InvalidArgumentError, match=name):
            DataLoader([1], **{name: 0})
