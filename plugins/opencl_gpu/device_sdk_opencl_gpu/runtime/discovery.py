"""Finds the devices of all platforms, without opening any."""

import uuid
from dataclasses import dataclass

import pyopencl as cl

from device_sdk import PluginLoadError
from device_sdk.plugin import DeviceInfo, DeviceType

_NO_RUNTIME = (
    "no OpenCL runtime was found. Install your GPU's driver, or to run on the CPU: "
    'pip install "device-sdk[pocl]" (where that has no wheel: apt install pocl-opencl-icd)'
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
        is_cpu, is_gpu = (
            self.device.type & cl.device_type.CPU,
            self.device.type & cl.device_type.GPU,
        )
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
        )


def find_devices(wanted: str) -> list[Found]:
    """GPUs first. `wanted` is a type or a part of a name, and may be empty."""
    found: list[Found] = []
    for platform_index, devices in enumerate(_devices_by_platform()):
        for index, device in enumerate(devices):
            name = Found(device, (platform_index, index), 0).name
            twin = sum(other.name == name for other in found)
            found.append(Found(device, (platform_index, index), twin))
    if not found:
        raise PluginLoadError(_NO_RUNTIME)

    word = wanted.upper()
    if word in DeviceType.__members__:
        chosen = [each for each in found if each.type.name == word]
    else:
        chosen = [each for each in found if word in each.name.upper()]
    if not chosen:
        listed = "; ".join(f"{each.name}, {each.type.name.lower()}" for each in found)
        raise PluginLoadError(f"no device matches the option device={wanted}. There are: {listed}")
    return sorted(chosen, key=lambda each: _ORDER.index(each.type))


def _devices_by_platform() -> list[list[cl.Device]]:
    """A platform whose hardware is absent fails, and must not hide the others."""
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        return []
    listed = []
    for platform in platforms:
        try:
            listed.append(list(platform.get_devices()))
        except cl.Error:
            listed.append([])
    return listed
