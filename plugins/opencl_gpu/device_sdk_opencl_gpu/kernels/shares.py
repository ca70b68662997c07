"""Keeps every work-item short. A GPU's driver kills a kernel that runs for seconds."""

from device_sdk_opencl_gpu.kernels.space import ceil_div
from device_sdk_opencl_gpu.runtime.profile import Profile

_LONGEST_LOOP = 4096  # turns that are harmless in a launch of any width
_SHORTEST_SHARE = 256  # terms that are worth a second launch
_LONGEST_SHARE = 4096  # terms, past which rounding errors and time call for more shares
_SHARES_TO_FILL = 256  # at most, for the sole purpose of keeping the device busy
_MOST_SHARES = 4096
_MOST_PARTIALS = 2**24


def serializes(profile: Profile, items: int, turns: int) -> bool:
    """Whether a GPU's work-items would each loop more times than there are items."""
    return profile.variant == "gpu" and turns > max(items, _LONGEST_LOOP)


def split(profile: Profile, items: int, outputs: int, terms: int) -> tuple[int, int]:
    """The terms in each share of a sum, and the number of shares, none of which is empty.

    Each share takes `items` work-items, and a partial result for each of the `outputs`.
    """
    wanted = max(min(profile.parallelism // items, _SHARES_TO_FILL), terms // _LONGEST_SHARE)
    count = min(wanted, terms // _SHORTEST_SHARE, _MOST_SHARES, _MOST_PARTIALS // outputs)
    share = max(ceil_div(terms, max(count, 1)), 1)
    return share, max(ceil_div(terms, share), 1)
