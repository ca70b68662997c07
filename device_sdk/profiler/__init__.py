"""Where the time goes: `with profile() as p: ...`, then `p.table()` or `p.write_trace(path)`."""

from device_sdk.profiler.records import DeviceSummary, Event
from device_sdk.profiler.session import Profile, ProfilerError, profile
from device_sdk.profiler.spans import annotate
from device_sdk.profiler.summary import OpSummary, RangeSummary

__all__ = [
    "DeviceSummary",
    "Event",
    "OpSummary",
    "Profile",
    "ProfilerError",
    "RangeSummary",
    "annotate",
    "profile",
]
