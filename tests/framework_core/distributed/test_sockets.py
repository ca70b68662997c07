"""The transport over TCP, with a thread for each rank."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from device_sdk import DeviceError
from device_sdk.host import dtypes
from device_sdk.host.collectives import Kind
from framework_core.distributed import channel
from framework_core.distributed.channel import Channel, Fingerprint, complete
from framework_core.distributed.transports.sockets import SocketTransport

NAMES = (4, 7, 9)
INT32 = dtypes.ALL.index(dtypes.int32)


def on_ranks(function, ranks=range(3)):
    with ThreadPoolExecutor(3) as pool:
        return list(pool.map(function, ranks))


@pytest.fixture(scope="module")
def connect():
    def channels():
        shared, everyone = [b""] * 3, threading.Barrier(3)

        def join(rank):
            def share(own):
                shared[rank] = own
                everyone.wait(30)
                return shared

            return Channel(SocketTransport(NAMES, rank, "127.0.0.1", share, 30), NAMES)

        return on_ranks(join)

    return channels


def run(own, call, values, timeout=30):
    return complete([(own, own.run(call, values.reshape(-1).copy()))], timeout, call)[0]


@pytest.mark.parametrize("length", [0, 1, 7, 30_001])
def test_each_collective_agrees_with_numpy(length, connect, monkeypatch):
    monkeypatch.setattr(channel, "PIECE_BYTES", 50_000)
    channels, every = (
        connect(),
        np.random.default_rng(0).integers(99, size=(3, 3, length), dtype="i4"),
    )
    for kind, given, expected in (
        (Kind.ALL_REDUCE, every[:, 0], [every[:, 0].sum(0)] * 3),
        (Kind.BROADCAST, every[:, 0], [every[1, 0]] * 3),
        (Kind.ALL_GATHER, every[:, 0], [every[:, 0]] * 3),
        (Kind.REDUCE_SCATTER, every, every.sum(0)),
        (Kind.ALL_TO_ALL, every, every.swapaxes(0, 1)),
    ):
        call = Fingerprint(kind, INT32, length, peer=1)
        results = on_ranks(lambda n, call=call, given=given: run(channels[n], call, given[n]))
        np.testing.assert_array_equal(results, expected)


def test_a_late_rank_and_one_that_has_gone_are_named(connect):
    channels, call, x = connect(), Fingerprint(Kind.ALL_REDUCE, INT32, 1), np.ones(1, "i4")

    def wait(rank):
        with pytest.raises(DeviceError, match=r"all_reduce\(int32\[1\], sum\) timed out.* rank 9$"):
            run(channels[rank], call, x, timeout=1)

    on_ranks(wait, [0, 1])
    channels[1].transport.abort()
    with pytest.raises(DeviceError, match="rank 7 has closed its connection"):
        run(channels[0], Fingerprint(Kind.RECEIVE, INT32, 1, peer=1), x)


def test_a_connection_without_the_secret_is_closed(connect):
    address, port, _ = connect()[0].transport._contacts[0]
    with socket.create_connection((address, port), 30) as stranger:
        stranger.sendall(bytes(20))
        assert stranger.recv(1) == b""
