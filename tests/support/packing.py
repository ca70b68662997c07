"""Constants, and the memory that a plugin takes for its packed copies of them."""

from support.layouts import place


def frozen(values, device, layout="rows"):
    tensor = place(values, layout, device)
    tensor._freeze()
    return tensor


def packed_bytes(device):
    """What the plugin has in use beyond the host's own allocations."""
    device.synchronize()
    free, total = device.memory_capacity()
    return total - free - device.memory_stats().reserved
