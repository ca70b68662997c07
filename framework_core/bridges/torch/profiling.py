"""The device's part in `torch.profiler`. shim/profiler.h calls it, and reads its records."""

import ctypes
from typing import Any

from framework_core.bridges.profiling import Tracer

_NUMBERS = "is_copy thread queued returned start end device stream moment"


class _Work(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), *((name, ctypes.c_int64) for name in _NUMBERS.split()))


class Profiler:
    def __init__(self, plugin: str) -> None:
        self._tracer = Tracer(plugin, "PyTorch")
        self._work: Any = None

    def start_profile(self, _: int) -> int:
        self._tracer.start()
        return 0

    def stop_profile(self, _: int) -> int:
        """The address of the records, which end with one that has no name."""
        self._tracer.stop()
        work = [
            _Work(name.encode(), is_copy, thread, queued, *rest, queued - self._tracer.offset)
            for is_copy, name, _, thread, queued, *rest in self._tracer.collect()
        ]
        self._work = (_Work * (len(work) + 1))(*work)
        return ctypes.addressof(self._work)
