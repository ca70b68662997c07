"""The Python side of the host: discovery, devices, planning and dispatch."""
