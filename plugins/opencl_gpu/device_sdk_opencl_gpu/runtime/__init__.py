"""Devices, memory, streams and programs, on pyopencl."""
