"""This rank's groups. They meet through Paddle's store, and a watchdog follows their calls."""

import contextlib
import functools
import os
import socket
import threading
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from device_sdk.host import Device, DeviceError, InvalidArgumentError, dtypes
from device_sdk.host.backends import Backend
from device_sdk.host.collectives import CallLog, Collective, Kind, LoggedCall, Rendezvous, Watchdog
from framework_core.bridges.paddle.distributed import launching
from framework_core.distributed.channel import Channel, Fingerprint
from framework_core.distributed.groups import Group, assign
from framework_core.distributed.staging import Staging
from framework_core.distributed.transports.sockets import SocketTransport


def _send_promptly(port: int) -> None:
    """Paddle's store writes a message in pieces, so Nagle's algorithm delays each call by 40 ms."""
    kind = socket.SOCK_STREAM | socket.SOCK_NONBLOCK  # with which Python leaves its mode alone
    for file in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if not file.is_socket():
                continue
            with socket.socket(socket.AF_INET, kind, 0, os.dup(int(file.name))) as found:
                if found.getsockname()[1:2] == (port,) or found.getpeername()[1:2] == (port,):
                    found.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


class _Store:
    """A connection of its own, since Paddle's takes one thread at a time and has no lock."""

    def __init__(self, core: ModuleType) -> None:
        core.create_or_get_global_tcp_store()  # which rank 0 serves
        self.host, port = launching.store_address()
        self._client = core.TCPStore(self.host, port, is_master=False, world_size=0)
        self._lock = threading.Lock()
        _send_promptly(port)

    def _call(self, method: str, *arguments: object) -> Any:
        with self._lock:
            try:
                return getattr(self._client, method)(*arguments)
            except (ValueError, OSError, SystemError) as error:
                raise DeviceError("rank 0, which serves the job's store, has gone") from error

    def set(self, key: str, value: str, /) -> None:
        self._call("set", key, value)

    def get(self, key: str, /) -> bytes:
        return bytes(self._call("get", key))

    def add(self, key: str, amount: int, /) -> int:
        return int(self._call("add", key, amount))


class WatchedGroup(Group):
    """Construction joins the other ranks, which must give the same `name`."""

    def __init__(
        self, name: str, ranks: Sequence[int], device: Device, store: _Store, watchdog: Watchdog
    ) -> None:
        super().__init__(ranks, own := launching.rank())
        self.name, self.device, self._watchdog = name, device, watchdog
        self._timeout = timeout = launching.timeout()
        meeting = Rendezvous(
            store, name, ranks, own, timeout, server=store.host, check=watchdog.check
        )
        self._communicator = meeting.join(device)
        self._transport = SocketTransport(
            ranks, self.rank, meeting.place()[1], meeting.share, timeout
        )
        if self._communicator is None:
            self._transport.connect_all()
        self._staging = Staging(Channel(self._transport, ranks), self.size, timeout)
        self._log = watchdog.log(name, ranks, timeout, self._abort)
        self._message_logs: dict[tuple[int, int], CallLog] = {}

    def _abort(self) -> None:
        self._transport.abort()
        if self._communicator is not None:
            self._communicator.abort()

    def _logged(self, collective: Collective) -> LoggedCall:
        """A send and its receive are the same call, in a log of those two ranks."""
        kind, src, dst, reduction, peer = collective
        like = dst if src is None else src
        assert like is not None
        if kind not in (Kind.SEND, Kind.RECEIVE):
            length = like.size // (
                self.size if kind in (Kind.REDUCE_SCATTER, Kind.ALL_TO_ALL) else 1
            )
            call = Fingerprint(
                kind, dtypes.ALL.index(like.dtype), length, reduction, self.ranks[peer]
            )
            return self._log.add(str(call))
        own, other = self.ranks[self.rank], self.ranks[peer]
        pair = (own, other) if kind is Kind.SEND else (other, own)
        if pair not in self._message_logs:
            name = f"the messages from rank {pair[0]} to rank {pair[1]} in {self.name}"
            self._message_logs[pair] = self._watchdog.log(name, pair, self._timeout, self._abort)
        return self._message_logs[pair].add(f"send or recv({like.dtype}[{like.size}])")

    def _run(self, *collectives: Collective, made_of_messages: str = "") -> None:
        """`made_of_messages` names the collective that these sends and receives are, if any."""
        self._watchdog.check()
        calls = [self._log.add(made_of_messages)] if made_of_messages else []
        calls += map(self._logged, collectives)
        try:
            if collectives:
                super()._run(*collectives)
            is_done = self.device.current_stream().record().query
        except Exception as error:  # the other ranks would take the next call for this one
            self._watchdog.fail(f"{calls[0].text} failed in {self.name}: {error}")
            self._watchdog.check()
            raise
        for call in calls:
            call.is_done = is_done

    def exchange(self, messages: Sequence[Collective], name: str = "") -> None:
        """Sends and receives, all at once. Those of this rank with itself are copies."""
        own = [x for x in messages if x.peer == self.rank]
        sources, targets = (
            [x.src for x in own if x.src is not None],
            [x.dst for x in own if x.dst is not None],
        )
        if [(x.dtype, x.size) for x in sources] != [(x.dtype, x.size) for x in targets]:
            raise InvalidArgumentError(
                f"rank {self.ranks[self.rank]} must receive what it sends to itself, in one batch"
            )
        for source, target in zip(sources, targets, strict=True):
            assign(target, source)
        others = [x for x in messages if x.peer != self.rank]
        if others or name:
            self._run(*others, made_of_messages=name)


class Job:
    def __init__(self, core: ModuleType, plugin: Backend) -> None:
        self._core, self.plugin = core, plugin
        self._groups: dict[str, WatchedGroup] = {}

    def is_ours(self) -> bool:
        """Whether Paddle's groups are for the plugin, and not for another custom device."""
        return bool(self._core.get_all_custom_device_type()[0] == self.plugin.name)

    @functools.cached_property
    def _store(self) -> _Store:
        return _Store(self._core)

    @functools.cached_property
    def _watchdog(self) -> Watchdog:
        return Watchdog(self._store, launching.rank(), hosts_store=not launching.rank())

    def group(self, name: str, ranks: Sequence[int], device: Device) -> WatchedGroup:
        """It lasts as long as the job."""
        name = f"{name} (ranks {', '.join(map(str, ranks))})"
        if name not in self._groups:
            try:
                self._groups[name] = WatchedGroup(name, ranks, device, self._store, self._watchdog)
            except DeviceError as error:
                raise DeviceError(f"making {name} failed: {error}") from None
        return self._groups[name]
