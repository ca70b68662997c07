"""What all the process groups of a job share: the store, and the watchdog."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist

from device_sdk.host import DeviceError
from device_sdk.host.collectives import Rendezvous, Watchdog


def server_of(store: Any) -> str | None:
    inner = getattr(store, "_underlying_non_prefix_store", store)
    return inner.host if isinstance(inner, dist.TCPStore) else None


class _PollingStore(dist.Store):  # type: ignore[misc]
    """Its waits hold up no other thread, and end when `check` raises."""

    def __init__(self, store: Any, check: Callable[[], None]) -> None:
        super().__init__()
        self._store, self._check = store, check

    def set(self, key: str, value: bytes) -> None:
        self._store.set(key, value)

    def get(self, key: str) -> Any:
        self.wait([key])
        return self._store.get(key)

    def wait(self, keys: list[str], timeout: object = None) -> None:
        while not self._store.check(keys):
            self._check()
            time.sleep(0.005)


class Job:
    """It starts nothing until a call has tensors on the device."""

    def __init__(self, store: Any, rank: int) -> None:
        self.rank, self._given = rank, store
        self._lock = threading.Lock()
        self._store: Any = None
        self._watchdog: Watchdog | None = None

    @property
    def watchdog(self) -> Watchdog:
        with self._lock:
            if self._watchdog is None:
                # A connection of its own, since the program's may be waiting for a key.
                self._store = self._given.clone()
                is_agents = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
                is_host = self.rank == 0 and server_of(self._given) is not None and not is_agents
                self._watchdog = Watchdog(self._store, self.rank, hosts_store=is_host)
            return self._watchdog

    def meet(
        self, name: str, ranks: Sequence[int], timeout: float, check: Callable[[], None]
    ) -> Rendezvous:
        server = server_of(self._given)
        return Rendezvous(self._store, name, ranks, self.rank, timeout, server=server, check=check)

    def store_at(self, prefix: str, check: Callable[[], None]) -> Any:
        """For a library that waits for keys. Keep it for as long as the library lives."""
        return _PollingStore(dist.PrefixStore(prefix, self._store), check)

    def check(self) -> None:
        try:
            if self._watchdog is not None:
                self._watchdog.check()
        except DeviceError as error:
            raise dist.DistBackendError(str(error)) from None

    def close(self, error: BaseException | None) -> None:
        try:
            if self._watchdog is not None:
                self._watchdog.close(error)
        except DeviceError as failure:
            raise dist.DistBackendError(str(failure)) from None
