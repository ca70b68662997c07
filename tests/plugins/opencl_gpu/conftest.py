import pyopencl as cl
import pytest
from device_sdk_opencl_gpu import OpenCLPlugin
from plugins.opencl_gpu.driver import Driver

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


@pytest.fixture
def driver():
    return Driver(variant="cpu")


@pytest.fixture
def stall(driver):
    """Holds up the driver's stream until the returned function is called."""
    gate = cl.UserEvent(driver.device.context)
    driver.stream.last = cl.enqueue_barrier(driver.stream.queue, wait_for=[gate])

    def release():
        if gate.command_execution_status != cl.command_execution_status.COMPLETE:
            gate.set_status(cl.command_execution_status.COMPLETE)

    yield release
    release()
