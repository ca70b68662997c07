"""A simulated plugin of four devices, of which those in BROKEN cannot be opened."""

import os

from memory_plugin import RamPlugin

from device_sdk import PluginLoadError
from device_sdk.plugin import DeviceInfo, DeviceType


class plugin(RamPlugin):
    def discover(self, config):
        return [DeviceInfo(f"Card {n}", type=DeviceType.SIMULATED) for n in range(4)]

    def open(self, index, config):
        if str(index) in os.environ["BROKEN"]:
            raise PluginLoadError(f"card {index} is on fire")
        return super().open(index, config)
