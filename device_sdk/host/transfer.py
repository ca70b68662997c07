"""Moves arrays between the host and devices, whatever their strides."""

from device_sdk.runtime.transfer import Uploader, from_host, read, to_device, write

__all__ = ["Uploader", "from_host", "read", "to_device", "write"]
