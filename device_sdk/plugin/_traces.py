"""What a device tells the profiler."""

import enum
from dataclasses import KW_ONLY, dataclass

from device_sdk.abi import C


class TraceKind(enum.IntEnum):
    KERNEL = C.DSDK_TRACE_KERNEL  # work of a launch: at least one record for each
    COPY = C.DSDK_TRACE_COPY  # an upload, download, copy or fill: at least one record for each
    RANGE = C.DSDK_TRACE_RANGE  # any span of the vendor's choosing
    COUNTER = C.DSDK_TRACE_COUNTER  # a quantity's `value` at `start`


@dataclass(frozen=True, slots=True)
class TraceRecord:
    """A piece of work, and when it ran, in ticks of the device's clock."""

    kind: TraceKind
    start: int
    end: int
    _: KW_ONLY
    correlation_id: int = 0  # of the call that queued the work, or 0 for none
    name: str | None = None  # a kernel or a copy without one is named by the host
    value: float = 0.0
