"""The OpenCL backend: the reference for a plugin in Python, and for real device memory."""

from collections.abc import Sequence
from typing import Any

from device_sdk import PluginLoadError
from device_sdk.plugin import Config, Device, DeviceInfo, Plugin, Threading
from device_sdk_opencl_gpu.runtime import environment, health
from device_sdk_opencl_gpu.runtime.options import OPTIONS, Settings

__all__ = ["OpenCLPlugin"]


class OpenCLPlugin(Plugin):
    name = "opencl_gpu"
    version = "0.1.0"
    threading = Threading.CONCURRENT
    options = OPTIONS

    def discover(self, config: Config) -> Sequence[DeviceInfo]:
        wanted = Settings.parse(config.options).device
        health.require_room_to_load()
        environment.prepare()
        # Importing pyopencl loads the drivers' loader, which may be absent.
        try:
            from device_sdk_opencl_gpu.kernels import KERNELS
            from device_sdk_opencl_gpu.kernels.chains import ChainCompiler
            from device_sdk_opencl_gpu.runtime import discovery
            from device_sdk_opencl_gpu.runtime.device import OpenCLDevice
        except ImportError as error:
            raise PluginLoadError(
                f"pyopencl cannot be loaded: {error}. Run: pip install --force-reinstall pyopencl"
            ) from error

        self.device_class, self.kernels, self.compiler = OpenCLDevice, KERNELS, ChainCompiler()
        self._found = discovery.find_devices(wanted)
        return [found.describe() for found in self._found]

    def open(self, index: int, config: Config) -> Device[Any]:
        from device_sdk_opencl_gpu.kernels import tuning
        from device_sdk_opencl_gpu.runtime.device import OpenCLDevice

        settings = Settings.parse(config.options)
        device = OpenCLDevice(self._found[index], settings, config.cache_dir, self.host)
        tuning.choose_tiles(device, settings.tune)
        return device
