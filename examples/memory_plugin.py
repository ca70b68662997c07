"""A complete plugin with memory and no kernel: every model runs on it, through host fallback.

device-sdk check examples/memory_plugin.py
"""

from device_sdk.plugin import Config, Device, DeviceInfo, DeviceType, Plugin, Submission


class RamDevice(Device[bytearray]):
    def allocate(self, size: int) -> bytearray:
        return bytearray(size)

    def upload(self, dst: bytearray, offset: int, src: memoryview, on: Submission) -> None:
        dst[offset : offset + len(src)] = src

    def download(self, dst: memoryview, src: bytearray, offset: int, on: Submission) -> None:
        dst[:] = memoryview(src)[offset : offset + len(dst)]


class RamPlugin(Plugin):
    name = "ram"
    version = "1.0"
    device_class = RamDevice

    def discover(self, config: Config) -> list[DeviceInfo]:
        return [DeviceInfo("Host memory", type=DeviceType.SIMULATED, max_allocation=2**32)]


plugin = RamPlugin
