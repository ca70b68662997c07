"""Ranks meet through a key-value store, and join a plugin's communicator."""

import contextlib
import fcntl
import ipaddress
import json
import os
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

from device_sdk.errors import DeviceError, InvalidArgumentError, UnsupportedError
from device_sdk.runtime.collectives import Communicator, create_unique_id
from device_sdk.runtime.device import Device

_INTERFACE = "DEVICE_SDK_INTERFACE"
_LOOPBACK = "127.0.0.1"
_SIOCGIFADDR = 0x8915
_LONGEST_NAP = 0.02  # seconds
_joining = threading.Lock()


class Store(Protocol):
    """What all ranks can reach, as PyTorch's and Paddle's stores. Any thread may call.

    `get` is only asked for keys that are set, so no call needs to wait for another rank.
    """

    def set(self, key: str, value: str, /) -> None: ...
    def get(self, key: str, /) -> bytes: ...
    def add(self, key: str, amount: int, /) -> int:
        """Adds to a counter, which starts at 0, and returns the sum."""


def fresh_prefix(store: Store, name: str, rank: int) -> str:
    """For keys that no earlier use of the name has left in the store."""
    return f"device_sdk/{name}/{store.add(f'device_sdk/{name}/uses/{rank}', 1)}/"


def _machine() -> str:
    """Network namespaces count as machines, since not even Unix sockets connect them."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot} {Path('/proc/self/ns/net').stat().st_ino}"


def _address_toward(host: str) -> str:
    """This machine's address on its route to the host, or else loopback. Nothing is sent."""
    with contextlib.suppress(OSError):
        # A name may have both kinds of address, and the ranks must all choose the same kind.
        family, kind, _, _, target = min(socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM))
        with socket.socket(family, kind) as probe:
            probe.connect(target)
            return str(probe.getsockname()[0])
    return _LOOPBACK


def _address_of(interface: str) -> str:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            answer = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("40s", interface.encode()))
        except OSError as error:
            known = ", ".join(name for _, name in socket.if_nameindex())
            raise InvalidArgumentError(
                f"{_INTERFACE} is {interface!r}, which has no IPv4 address ({error.strerror}). "
                f"This machine has {known}."
            ) from None
    return socket.inet_ntoa(answer[20:24])


class Rendezvous:
    """The meeting of some of a job's ranks. All of them make the same calls of it, in order.

    `ranks` are their numbers in the job, among which is `own`. `name` tells the meeting from all
    others in the store. `server` is the store's host, if it has one. While a rank waits, it calls
    `check`, which may raise. After `timeout` seconds a `DeviceError` names the absent ranks.
    """

    def __init__(
        self,
        store: Store,
        name: str,
        ranks: Sequence[int],
        own: int,
        timeout: float,
        *,
        server: str | None = None,
        check: Callable[[], None] = lambda: None,
    ) -> None:
        if own not in ranks or len(set(ranks)) != len(ranks):
            raise InvalidArgumentError(f"rank {own} cannot meet the ranks {list(ranks)}")
        self._store, self._ranks, self._own = store, list(ranks), own
        self._timeout, self._server, self._check = timeout, server, check
        self._steps = 0
        #: Keys that start with this are free for the caller too, unless a digit follows.
        self.prefix = fresh_prefix(store, name, own)

    def _next_key(self) -> str:
        self._steps += 1
        return f"{self.prefix}{self._steps}"

    def _await(self, key: str, count: int) -> None:
        start = time.monotonic()
        while self._store.add(key, 0) < count:
            self._check()
            if (waited := time.monotonic() - start) > self._timeout:
                absent = [x for x in self._ranks if not self._store.add(f"{key}/{x}/is", 0)]
                names = ", ".join(f"rank {x}" for x in absent if x != self._own) or "a rank"
                raise DeviceError(f"{names} did not join rank {self._own} in {self._timeout:g} s")
            time.sleep(min(2e-4 + waited / 8, _LONGEST_NAP))

    def _arrive(self, key: str) -> int:
        self._store.add(f"{key}/{self._own}/is", 1)
        return self._store.add(key, 1)

    def _gather(self, value: Any) -> list[Any]:
        """The last to arrive collects the values, so that each other rank reads one key."""
        store, key = self._store, self._next_key()
        store.set(f"{key}/{self._own}", json.dumps(value))
        if self._arrive(key) == len(self._ranks):
            values = (store.get(f"{key}/{rank}").decode() for rank in self._ranks)
            store.set(f"{key}/all", f"[{','.join(values)}]")
            store.add(key, 1)
        self._await(key, len(self._ranks) + 1)
        return list(json.loads(store.get(f"{key}/all")))

    def share(self, data: bytes) -> list[bytes]:
        """Every rank's few bytes."""
        return [bytes.fromhex(text) for text in self._gather(data.hex())]

    def place(self) -> tuple[int, str]:
        """The number of machines, and the IP address at which the other ranks reach this one."""
        interface = os.environ.get(_INTERFACE)
        toward = self._server or socket.gethostname()
        address = _address_of(interface) if interface else _address_toward(toward)
        machines, addresses = zip(*self._gather([_machine(), address]), strict=True)
        if len(set(machines)) == 1:
            return 1, _LOOPBACK
        outward = [x for x in addresses if not ipaddress.ip_address(x).is_loopback]
        if not outward:
            raise DeviceError(
                "the ranks are on several machines, and know only their loopback addresses. Name "
                f"the network that connects them, as in {_INTERFACE}=eth0."
            )
        # The store's own machine may know its name only as a loopback address.
        return len(set(machines)), address if address in outward else _address_toward(outward[0])

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        """A plugin that takes one call at a time can join one communicator at a time. Processes
        take their locks in the order of their ranks, so no two meetings wait for each other."""
        key = self._next_key()
        self._await(key, sorted(self._ranks).index(self._own))
        with _joining:
            self._arrive(key)
            yield

    def join(self, device: Device) -> Communicator | None:
        """None, on every rank, if a rank's plugin is another, has no collectives or declines."""
        plugin = device._plugin
        plugins = self._gather(f"{plugin.name} {plugin.version} {'collectives' in plugin.features}")
        if len(set(plugins)) > 1 or "collectives" not in plugin.features or len(plugins) == 1:
            return None
        machine_count, address = self.place()
        rank, count = self._ranks.index(self._own), len(self._ranks)
        communicator, unique_id = None, None
        with contextlib.nullcontext() if plugin.threading == "concurrent" else self._alone():
            with contextlib.suppress(UnsupportedError):
                unique_id = None if rank else create_unique_id(device).hex()
            if (unique_id := self._gather(unique_id)[0]) is None:
                return None
            verdicts = self._steps + 2**32  # however often each rank's plugin has shared
            with contextlib.suppress(UnsupportedError):
                communicator = Communicator(
                    *(device, bytes.fromhex(unique_id), rank, count),
                    timeout=self._timeout,
                    machine_count=machine_count,
                    job_ranks=self._ranks,
                    address=address,
                    share=self.share,
                )
        self._steps = verdicts
        if all(self._gather(communicator is not None)):
            return communicator
        if communicator is not None:
            communicator.close()
        return None
