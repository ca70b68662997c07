"""Finds the devices of all platforms, without opening any."""

import uuid
from dataclasses import dataclass

import pyopencl as cl

from device_sdk import PluginLoadError
from device_sdk.plugin import DeviceInfo, DeviceType
from device_sdk_opencl_gpu.runtime import environment
from device_sdk_opencl_gpu.runtime.profile import has_float64

_NO_RUNTIME = (
    f"no OpenCL device was found. Install your GPU's driver. For the CPU, {environment.INSTALL}"
)
_ORDER = (DeviceType.GPU, DeviceType.ACCELERATOR, DeviceType.CPU, DeviceType.SIMULATED)


@dataclass(frozen=True)
class Found:
    device: cl.Device
    place: tuple[int, int]  # the platform's index, and the device's within it
    twin: int  # tells apart devices of one name

    @property
    def name(self) -> str:
        return f"{self.device.name.strip()} ({self.device.platform.name.strip()})"

    @property
    def type(self) -> DeviceType:
        is_cpu = self.device.type & cl.device_type.CPU
        is_gpu = self.device.type & cl.device_type.GPU
        if is_cpu and is_gpu:  # only a simulator claims to be both
            return DeviceType.SIMULATED
        return DeviceType.GPU if is_gpu else DeviceType.CPU if is_cpu else DeviceType.ACCELERATOR

    @property
    def identity(self) -> str:
        """All that decides whether a program binary fits."""
        device = self.device
        return "\n".join(
            [self.name, device.version, device.driver_version, device.platform.version]
        )

    def describe(self) -> DeviceInfo:
        device = self.device
        return DeviceInfo(
            self.name,
            type=self.type,
            driver_version=device.driver_version.strip(),
            uuid=uuid.uuid5(uuid.NAMESPACE_OID, f"opencl:{self.name}:{self.twin}"),
            alignment=max(device.mem_base_addr_align // 8, 1),
            max_allocation=device.max_mem_alloc_size,
            flushes_subnormals=not device.single_fp_config & cl.device_fp_config.DENORM,
            has_float64=has_float64(device),
        )


def find_devices(wanted: str) -> list[Found]:
    """GPUs first. `wanted` is a type or a part of a name, and may be empty."""
    found, problems = working_devices()
    if not found:
        raise PluginLoadError("\n".join([_NO_RUNTIME, *environment.advice(), *problems]))

    word = wanted.upper()
    if word in DeviceType.__members__:
        chosen = [each for each in found if each.type.name == word]
    else:
        chosen = [each for each in found if word in each.name.upper()]
    if not chosen:
        listed = "; ".join(f"{each.name}, {each.type.name.lower()}" for each in found)
        message = f"no device matches the option device={wanted}. There are: {listed}"
        raise PluginLoadError("\n".join([message, *environment.advice(), *problems]))
    return sorted(chosen, key=lambda each: _ORDER.index(each.type))


def working_devices() -> tuple[list[Found], list[str]]:
    """A platform or a device that fails must not hide the others. Also gives each failure."""
    found: list[Found] = []
    problems: list[str] = []
    try:
        platforms = cl.get_platforms()
    except cl.Error:  # there is none
        platforms = []
    for platform_index, platform in enumerate(platforms):
        label = f"platform {platform_index}"
        try:
            label = f"the platform {platform.name}"
            devices = list(platform.get_devices())
        except cl.Error as error:
            problems.append(f"Listing the devices of {label} failed: {error}")
            continue
        if not devices:
            problems.append(f"There is no device on {label}")
        for index, device in enumerate(devices):
            try:
                name = Found(device, (platform_index, index), 0).describe().name
            except cl.Error as error:
                problems.append(f"Device {index} of {label} failed: {error}")
            else:
                twin = sum(other.name == name for other in found)
                found.append(Found(device, (platform_index, index), twin))
    return found, problems
