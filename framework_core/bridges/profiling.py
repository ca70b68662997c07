"""The device's part in a framework's own profiler: a profile of the SDK's, as plain records."""

import time
import warnings

from device_sdk.host import Error
from device_sdk.host.tools import profile

#: Whether it is a copy; its name and bytes; the thread, start and end of the call that queued it;
#: and its own start, end, card and stream. Times are of the wall clock, in nanoseconds.
Record = tuple[bool, str, int, int, int, int, int, int, int, int]


class Tracer:
    """The framework starts it, stops it, and then collects."""

    def __init__(self, plugin: str, framework: str) -> None:
        self._name, self._framework = plugin, framework
        self._profile = profile()
        self._is_running = False
        self.offset = 0  # of the wall clock from the monotonic one
        self._records: list[Record] = []

    def start(self) -> None:
        self.stop()
        self._profile, self._records = profile(), []
        try:
            self.offset = time.time_ns() - time.monotonic_ns()
            self._profile.__enter__()
        except Error as error:
            warnings.warn(
                f"{self._framework}'s profile gets no device times: {error}", stacklevel=2
            )
        else:
            self._is_running = True

    def stop(self) -> None:
        if not self._is_running:
            return
        self._is_running = False
        self._profile.__exit__(None)
        events = [x for x in self._profile.events if (x.device or "").startswith(self._name + ":")]
        calls = {(x.device, x.correlation_id): x for x in events if x.thread and x.correlation_id}
        began = self._profile.began + self.offset
        timed = {x.name for x in self._profile.devices if x.timing == "device"}
        for work in events:
            call = calls.get((work.device, work.correlation_id))
            # Where a plugin has no profiler, the time in its calls is all that is known.
            kinds = ("kernel", "copy") if work.device in timed else ("launch", "copy call")
            if call and call.thread and work.device and work.kind in kinds:
                card = int(work.device.rpartition(":")[2].split()[0])
                a, b, c, d = (began + x for x in (call.start, call.end, work.start, work.end))
                what = work.kind == kinds[1], work.name, call.bytes
                self._records.append((*what, call.thread, a, b, c, d, card, work.stream or 0))

    def collect(self) -> list[Record]:
        records, self._records = self._records, []
        return records
