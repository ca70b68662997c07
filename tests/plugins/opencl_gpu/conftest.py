import pytest
from device_sdk_opencl_gpu import OpenCLPlugin

from device_sdk.runtime.plugin import Plugin as HostPlugin


@pytest.fixture
def open_device():
    """Opens a device through the host, apart from the process's own."""
    created = []

    def open_device(**options):
        created.append(HostPlugin(OpenCLPlugin().__dsdk_table__()))
        return created[-1].create(options).device()

    yield open_device
    for plugin in created:
        plugin.close()
