"""A transport over TCP, for a job that MPI has not started.

A connection carries one rank's messages to another, and is made when it is first needed. A thread
reads each into memory, so a send never waits for the program on the other side.
"""

import contextlib
import hmac
import json
import secrets
import socket
import struct
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Sequence

import numpy as np

from device_sdk.host import HostArray
from framework_core.distributed.transports import Lane, Request, Transport

_SECRET_BYTES = 16
_GREETING = struct.Struct(f"!{_SECRET_BYTES}sI")  # the listener's secret, and the caller's rank
_HEADER = struct.Struct("!BQ")  # a message's lane and length
_LONGEST_NAP = 0.05  # seconds


def _read(connection: socket.socket, size: int) -> HostArray:
    data = np.empty(size, np.uint8)
    rest = data.data
    while rest:
        if not (count := connection.recv_into(rest)):
            raise ConnectionError("the connection has closed")
        rest = rest[count:]
    return data


class SocketTransport(Transport):
    """The ranks construct it together. Each listens on its `address`, for as long as it lives.

    `names` are their numbers in the job. `share` takes this rank's bytes, and gives every rank's.
    """

    errors = (OSError,)

    def __init__(
        self,
        names: Sequence[int],
        rank: int,
        address: str,
        share: Callable[[bytes], Sequence[bytes]],
        timeout: float,
    ) -> None:
        self._names, self.rank, self.size = names, rank, len(names)
        self._timeout = min(timeout, threading.TIMEOUT_MAX)
        self._secret = secrets.token_bytes(_SECRET_BYTES)
        self._outgoing: dict[int, socket.socket] = {}
        self._arrived: dict[tuple[int, int], deque[HostArray]] = defaultdict(deque)
        self._gone: set[int] = set()
        self._stirred, self._is_aborted = threading.Event(), False
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        listener = socket.create_server((address, 0), family=family, backlog=socket.SOMAXCONN)
        threading.Thread(target=self._listen, args=[listener], daemon=True).start()
        own = json.dumps([address, listener.getsockname()[1], self._secret.hex()])
        self._contacts = [json.loads(each) for each in share(own.encode())]

    def connect_all(self) -> None:
        """From now on, every other rank notices at once if this one ends."""
        for peer in self._others():
            self._connection(peer)

    def abort(self) -> None:
        """Makes all transfers fail. Any thread may call it."""
        self._is_aborted = True
        self._stirred.set()
        for connection in list(self._outgoing.values()):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def _listen(self, listener: socket.socket) -> None:
        while True:
            with contextlib.suppress(ConnectionError):
                connection = listener.accept()[0]
                threading.Thread(target=self._collect, args=[connection], daemon=True).start()

    def _collect(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):
            connection.settimeout(self._timeout)
            secret, peer = _GREETING.unpack(_read(connection, _GREETING.size).data)
            if not hmac.compare_digest(secret, self._secret):
                return
            connection.settimeout(None)
            try:
                while True:
                    lane, size = _HEADER.unpack(_read(connection, _HEADER.size).data)
                    self._arrived[peer, lane].append(_read(connection, size))
                    self._stirred.set()
            finally:
                self._gone.add(peer)
                self._stirred.set()

    def _connection(self, peer: int) -> socket.socket:
        if peer not in self._outgoing:
            address, port, secret = self._contacts[peer]
            connection = socket.create_connection((address, port), self._timeout)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.sendall(_GREETING.pack(bytes.fromhex(secret), self.rank))
            self._outgoing[peer] = connection
        return self._outgoing[peer]

    def send(self, data: HostArray, peer: int, lane: Lane, *, meets: bool = False) -> Request:
        try:
            connection = self._connection(peer)
            connection.sendall(_HEADER.pack(lane, data.nbytes))
            connection.sendall(data.data)
        except OSError as error:
            raise ConnectionError(f"rank {self._names[peer]} cannot be reached: {error}") from None
        return Request(lambda: True, peer)

    def receive(self, data: HostArray, peer: int, lane: Lane) -> Request:
        def is_done() -> bool:
            is_gone = peer in self._gone  # before the look, since its last message may just arrive
            if messages := self._arrived[peer, lane]:
                data[...] = messages.popleft()
                return True
            if self._is_aborted:
                raise ConnectionError("it was aborted")
            if is_gone:
                raise ConnectionError(f"rank {self._names[peer]} has closed its connection")
            return False

        return Request(is_done, peer)

    def idle(self, seconds: float) -> None:
        self._stirred.wait(_LONGEST_NAP)
        self._stirred.clear()
